//! Whole worlds on loopback, whose ranks are threads.

use std::{
    io::{Read, Write},
    net::{self, Ipv4Addr},
    sync::{Arc, mpsc},
    thread,
    time::{Duration, Instant},
};

use super::{Message, neighbours};
use crate::{
    Config, Event, Link, MemoryStore, Result, Store, Transport, TransportErrorKind, bootstrap, connect,
    links::checks::{TIMEOUT, sleep_until, stream, try_receive, try_send, wait_for, wake},
    sockets::{MAX_STRIPES, encode, record},
};

const LINKS: &[&str] =
    if cfg!(target_os = "linux") { &["shm", "tls", "quic", "tcp"] } else { &["tls", "quic", "tcp"] };
const TCP_PAYLOAD: usize = crate::links::socket::MAX_PAYLOAD;

/// Among eight ranks, these two are no neighbours.
const STRANGERS: [usize; 2] = [2, 5];

type Rank = Box<dyn Transport>;

fn on_all_ranks<R: Send>(size: usize, links: &str, run: impl Fn(usize, Config) -> R + Sync) -> Vec<R> {
    let store: Arc<dyn Store> = Arc::new(MemoryStore::new());
    let join = |rank| {
        let mut config = Config { rank: Some(rank), world_size: Some(size), ..Config::default() };
        (config.store, config.transport) = (Some(store.clone()), Some(links.parse().unwrap()));
        (config.timeout, config.liveness) = (Some(TIMEOUT), Some(TIMEOUT));
        run(rank, config)
    };
    thread::scope(|scope| {
        let threads = Vec::from_iter((0..size).map(|rank| scope.spawn(move || join(rank))));
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

fn try_world(size: usize, links: &str, adjust: impl Fn(usize, &mut Config) + Sync) -> Vec<Result<Rank>> {
    on_all_ranks(size, links, |rank, mut config| {
        adjust(rank, &mut config);
        connect(&config)
    })
}

fn world(size: usize, links: &str, adjust: impl Fn(usize, &mut Config) + Sync) -> Vec<Rank> {
    try_world(size, links, adjust).into_iter().map(Result::unwrap).collect()
}

/// Two ranks and their links, with the smallest buffers if `max_payload` is given.
fn pair(links: &str, max_payload: Option<usize>) -> [(Rank, Link); 2] {
    let mut ranks = world(2, links, |_, config| config.max_payload = max_payload);
    [1, 0].map(|peer| {
        let rank = ranks.remove(0);
        let link = rank.open(peer).unwrap();
        (rank, link)
    })
}

fn events(rank: &Rank) -> mpsc::Receiver<Event> {
    let (events, heard) = mpsc::channel();
    rank.listen(Arc::new(move |event| drop(events.send(event))));
    heard
}

fn first_loss(events: &mpsc::Receiver<Event>) -> (usize, String) {
    loop {
        if let Event::Lost(rank, error) = events.recv_timeout(TIMEOUT).unwrap() {
            return (rank, error.to_string());
        }
    }
}

/// A port that is free for UDP, and held for TCP.
fn tcp_port() -> (net::TcpListener, u16) {
    let taken = (0..100).map(|_| net::TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).unwrap());
    let taken = { taken }.find(|taken| net::UdpSocket::bind(taken.local_addr().unwrap()).is_ok()).unwrap();
    let port = taken.local_addr().unwrap().port();
    (taken, port)
}

#[test]
fn a_rank_starts_with_its_neighbours_and_connects_to_others_on_first_use() {
    assert_eq!(neighbours(2, 8), [0, 1, 3, 4, 6]);
    for links in LINKS {
        // The lower dials, the higher, and both at once.
        for dialers in [&STRANGERS[..1], &STRANGERS[1..], &STRANGERS] {
            let (ranks, [a, b]) = (world(8, links, |_, _| ()), STRANGERS);
            assert!((0..8).all(|peer| ranks[a].is_connected(peer) == neighbours(a, 8).contains(&peer)));
            dialers.iter().for_each(|&rank| ranks[rank].watch(a + b - rank));
            sleep_until(ranks[a].doorbell(), || ranks[a].is_connected(b));
            let (mut from, mut to) = (ranks[b].open(a).unwrap(), ranks[a].open(b).unwrap());
            stream((&mut from, ranks[b].doorbell()), (&mut to, ranks[a].doorbell()), 10, |_| 100);
            assert_eq!([ranks[a].link_name(b), ranks[b].link_name(a)], [*links; 2]);
        }
    }
}

#[cfg(target_os = "linux")]
#[test]
fn each_pair_uses_the_first_link_that_works() {
    let ranks = world(8, "shm,tcp", |rank, config| config.host = Some((rank % 2).to_string()));
    for (a, b, name) in [(0, 2, "shm"), (0, 1, "tcp"), (2, 5, "tcp")] {
        assert_eq!(ranks[a].link_name(b), name);
        let (mut from, mut to) = (ranks[a].open(b).unwrap(), ranks[b].open(a).unwrap());
        stream((&mut from, ranks[a].doorbell()), (&mut to, ranks[b].doorbell()), 10, |_| 100);
        assert_eq!(ranks[b].link_name(a), name);
    }
}

#[test]
fn a_leaver_delivers_to_a_rank_that_never_opened_the_link() {
    for links in LINKS {
        for [a, b] in [STRANGERS, [STRANGERS[1], STRANGERS[0]]] {
            let ranks = world(8, links, |_, _| ());
            let mut from = ranks[a].open(b).unwrap();
            sleep_until(ranks[a].doorbell(), || try_send(&mut from, 7, 1000).unwrap());
            ranks[a].close(TIMEOUT);
            let mut to = ranks[b].open(a).unwrap();
            assert!(try_receive(&mut to, 7, 1000).unwrap());
            assert_eq!(to.receiver.poll().unwrap_err().kind(), TransportErrorKind::Left(a));
        }
    }
}

#[test]
fn a_goodbye_and_a_loss_reach_a_rank_that_was_never_connected() {
    for (links, says_goodbye) in LINKS.iter().flat_map(|links| [(links, true), (links, false)]) {
        let (mut ranks, [a, b]) = (world(8, links, |_, _| ()), STRANGERS);
        let gone = ranks.remove(b);
        if says_goodbye {
            gone.close(TIMEOUT);
        }
        drop(gone);
        let mut link = ranks[a].open(b).unwrap();
        sleep_until(ranks[a].doorbell(), || link.receiver.poll().is_err());
        let kind = if says_goodbye { TransportErrorKind::Left(b) } else { TransportErrorKind::Lost(b) };
        assert_eq!(link.receiver.poll().unwrap_err().kind(), kind);
    }
}

#[test]
fn a_rank_that_cannot_be_dialed_is_asked_to_dial_back() {
    let silent = net::UdpSocket::bind((Ipv4Addr::LOCALHOST, 0)).unwrap();
    let ranks = world(8, "quic", |rank, config| {
        config.advertise = (rank == 7).then(|| silent.local_addr().unwrap().to_string());
    });
    let mut link = ranks[2].open(7).unwrap();
    sleep_until(ranks[2].doorbell(), || try_send(&mut link, 0, 8).unwrap());
}

#[test]
fn frames_of_any_size_wake_a_sleeping_peer() {
    for (links, max_payload) in LINKS.iter().flat_map(|links| [(links, None), (links, Some(20_000))]) {
        let [(a, mut from), (b, mut to)] = pair(links, max_payload);
        let most = from.max_payload;
        let len_of = |number: u64| [0, 1, most, 4093, most - 1][number as usize % 5];
        stream((&mut from, a.doorbell()), (&mut to, b.doorbell()), 200, len_of);
    }
}

#[test]
fn large_frames_spread_over_more_connections_and_keep_their_order() {
    let sizes = [None, Some(Link::MIN_PAYLOAD), Some(20_000)];
    for ((links, cores), max_payload) in
        [("tcp", 1), ("tls", 1), ("tls", 8)].into_iter().flat_map(|l| sizes.map(|s| (l, s)))
    {
        for sender in 0..2 {
            let worlds = on_all_ranks(2, links, |rank, config| {
                bootstrap::run(&Config { max_payload, cores: Some(cores), ..config }, rank, 2).unwrap()
            });
            let (a, b) = (&worlds[sender], &worlds[1 - sender]);
            let most = max_payload.unwrap_or(TCP_PAYLOAD);
            let [mut from, mut to] = [(a, 1 - sender), (b, sender)].map(|(world, peer)| {
                let peer = world.control.table.get(peer);
                peer.link.open(&peer.error, most)
            });
            let count = || a.control.with(|_, sessions| sessions.open[&(1 - sender)].data.len()).unwrap();
            let mut send = |frames, len_of: &(dyn Fn(u64) -> usize + Sync)| {
                stream((&mut from, &a.doorbell), (&mut to, &b.doorbell), frames, len_of);
            };
            send(50, &|_| 8);
            assert_eq!(count(), 1);
            send(20, &|_| most);
            wait_for(|| (count() == MAX_STRIPES).then_some(()));
            send(60, &|number| [most, 0, most, most, 9, 1, most - 1][number as usize % 7]);

            // A goodbye waits for what is on every connection.
            let last = (0..12).take_while(|&number| try_send(&mut from, number, most).unwrap()).count();
            a.control.close(TIMEOUT);
            (0..last as u64).for_each(|number| assert!(try_receive(&mut to, number, most).unwrap()));
            assert_eq!(to.receiver.poll().unwrap_err().kind(), TransportErrorKind::Left(sender));
            b.control.stop();
        }
    }
}

#[test]
fn a_goodbye_wakes_a_sleeper() {
    for links in LINKS {
        let [(a, _from), (b, mut to)] = pair(links, None);
        wake(|| sleep_until(b.doorbell(), || to.receiver.poll().is_err()), || a.close(TIMEOUT));
    }
}

#[test]
fn a_frame_that_overfills_the_socket_arrives_with_no_further_call() {
    let [(a, mut from), (b, mut to)] = pair("tcp", Some(TCP_PAYLOAD));
    a.poll();
    assert!(try_send(&mut from, 7, TCP_PAYLOAD).unwrap());
    assert!(!try_send(&mut from, 8, 0).unwrap(), "the socket took it all");
    sleep_until(b.doorbell(), || try_receive(&mut to, 7, TCP_PAYLOAD).unwrap());
}

#[test]
fn a_goodbye_delivers_all_to_a_peer_that_is_not_reading() {
    for (links, max_payload) in LINKS.iter().flat_map(|links| [(links, None), (links, Some(TCP_PAYLOAD))]) {
        let [(a, mut from), (_b, mut to)] = pair(links, max_payload);
        // Unread data makes the leaver's socket reset the connection when it closes.
        assert!(try_send(&mut to, 0, 100).unwrap());
        let len = from.max_payload;
        let count = (0..200).take_while(|&number| try_send(&mut from, number, len).unwrap()).count();
        let started = Instant::now();
        a.close(TIMEOUT);
        assert!(started.elapsed() < TIMEOUT);
        drop((a, from));
        (0..count as u64).for_each(|number| assert!(try_receive(&mut to, number, len).unwrap()));
        assert_eq!(to.receiver.poll().unwrap_err().kind(), TransportErrorKind::Left(0));
        assert_eq!(to.sender.reserve(1).unwrap_err().kind(), TransportErrorKind::Left(0));
    }
}

#[test]
fn strangers_at_the_tcp_port_are_refused_and_delay_nobody() {
    let ([a, b], port) = (STRANGERS, tcp_port().1);
    let ranks = world(8, "tcp", |rank, config| config.port = (rank == a).then_some(port));
    let mut strangers =
        Vec::from_iter((0..260).map(|_| net::TcpStream::connect((Ipv4Addr::LOCALHOST, port)).unwrap()));
    let forged = encode(&Message::Hello { rank: b, token: [0; 16], data: Some(1) });
    strangers[257].write_all(&[&record::prefix(forged.len(), None)[..], &forged].concat()).unwrap();
    strangers[258].write_all(&[0xff; 16]).unwrap();
    strangers[259].write_all(b"half").unwrap();

    let (mut from, mut to) = (ranks[a].open(b).unwrap(), ranks[b].open(a).unwrap());
    stream((&mut from, ranks[a].doorbell()), (&mut to, ranks[b].doorbell()), 10, |_| 100);
    // The oldest made room for the others.
    for stranger in [0, 257, 258].map(|index| &strangers[index]) {
        stranger.set_read_timeout(Some(TIMEOUT)).unwrap();
        // An alert of TLS has 7 bytes.
        let heard = { stranger }.read_to_end(&mut Vec::new()).map_err(|error| error.kind());
        assert!(matches!(heard, Ok(0 | 7) | Err(std::io::ErrorKind::ConnectionReset)), "{heard:?}");
    }
}

#[test]
fn a_dialer_does_not_take_an_impostor_for_its_peer_and_tries_the_next_link() {
    let (impostor, advertised) = tcp_port();
    let relay = net::UdpSocket::bind(impostor.local_addr().unwrap()).unwrap();
    relay.set_read_timeout(Some(Duration::from_millis(20))).unwrap();
    let port = tcp_port().1;
    thread::scope(|scope| {
        let ranks = scope.spawn(|| {
            world(2, "tcp,quic", |rank, config| {
                config.port = (rank == 0).then_some(port);
                config.advertise = (rank == 0).then(|| format!("127.0.0.1:{advertised}"));
            })
        });
        scope.spawn(|| {
            impostor.set_nonblocking(true).unwrap();
            let forged = encode(&Message::Hello { rank: 0, token: [0; 16], data: Some(1) });
            let mut socket = wait_for(|| impostor.accept().ok()).0;
            socket.write_all(&[&record::prefix(forged.len(), None)[..], &forged].concat()).unwrap();
        });
        // UDP gets through to rank 0, and TCP does not.
        let (mut packet, mut dialer, root) = (vec![0; 1 << 16], None, (Ipv4Addr::LOCALHOST, port).into());
        while !ranks.is_finished() {
            if let Ok((len, from)) = relay.recv_from(&mut packet) {
                let to = if from == root {
                    dialer
                } else {
                    dialer = Some(from);
                    Some(root)
                };
                to.inspect(|to| drop(relay.send_to(&packet[..len], to)));
            }
        }
        let ranks = ranks.join().unwrap();
        assert_eq!([ranks[0].link_name(1), ranks[1].link_name(0)], ["quic"; 2]);
    });
}

#[test]
fn ranks_that_disagree_on_tcp_are_both_told() {
    for outcome in try_world(2, "tcp", |rank, config| drop(config.transport.take_if(|_| rank == 0))) {
        let error = outcome.err().unwrap().to_string();
        assert!(error.contains("ALLFOLD_TRANSPORT is tcp on rank 1 but not on rank 0"), "{error}");
    }
}

#[test]
fn a_fixed_port_that_is_taken_is_named() {
    let (_taken, port) = tcp_port();
    for outcome in try_world(2, "tcp", |rank, config| config.port = (rank == 0).then_some(port)) {
        let error = outcome.err().unwrap().to_string();
        assert!(error.contains(&format!("TCP port {port} (ALLFOLD_PORT) is taken")), "{error}");
    }
}

#[test]
fn by_default_a_taken_tcp_port_leaves_quic() {
    let (_taken, port) = tcp_port();
    let ranks = world(2, "tls,quic", |rank, config| config.port = (rank == 0).then_some(port));
    assert_eq!([ranks[0].link_name(1), ranks[1].link_name(0)], ["quic"; 2]);
}

#[test]
fn a_record_that_is_too_long_loses_its_sender() {
    let [(_a, mut wide), (b, mut link)] = pair("tcp", None);
    let events = events(&b);
    assert!(try_send(&mut wide, 0, TCP_PAYLOAD + 1).unwrap());
    sleep_until(b.doorbell(), || link.receiver.poll().is_err());
    let (rank, error) = first_loss(&events);
    assert!(rank == 0 && error.contains("broke the protocol: it sent a record of"), "{error}");
}

/// Runs `check` on rank 1, once rank 0 has dropped their TCP connection and kept the QUIC one.
fn with_a_broken_connection(check: impl FnOnce(&Rank)) {
    let ranks = on_all_ranks(2, "tcp", |rank, config| match rank {
        0 => (Some(bootstrap::run(&config, 0, 2).unwrap().control), None),
        _ => (None, Some(connect(&Config { liveness: Some(Duration::from_secs(3)), ..config }).unwrap())),
    });
    let (alive, transport) = (ranks[0].0.as_ref().unwrap(), ranks[1].1.as_ref().unwrap());
    alive.with(|_, sessions| sessions.open.get_mut(&1).unwrap().data.remove(0).stream.close());
    check(transport);
    alive.stop();
}

#[test]
fn a_connection_that_breaks_while_its_peer_lives_is_reported() {
    with_a_broken_connection(|transport| {
        let mut link = transport.open(0).unwrap();
        sleep_until(transport.doorbell(), || link.receiver.poll().is_err());
        let error = link.receiver.poll().unwrap_err();
        assert_eq!(error.kind(), TransportErrorKind::Lost(0));
        assert!(error.to_string().contains("can no longer be reached over TCP"), "{error}");
    });
}

#[test]
#[cfg(target_os = "linux")]
fn a_reset_connection_that_is_only_written_to_is_reported() {
    with_a_broken_connection(|transport| {
        let (events, mut link) = (events(transport), transport.open(0).unwrap());
        assert!(try_send(&mut link, 0, 8).unwrap());
        let (rank, error) = first_loss(&events);
        assert!(rank == 0 && error.contains("can no longer be reached over TCP"), "{error}");
    });
}
