//! The handshake on its own, and whole worlds of two on loopback.

use std::{
    io::{Read, Write},
    net::{self, Ipv4Addr, SocketAddr},
    sync::{Arc, mpsc},
    thread,
    time::{Duration, Instant},
};

use super::{Handshakes, MAX_PAYLOAD};
use crate::{
    Config, Event, Link, MemoryStore, Result, Store, Transport, TransportErrorKind, TransportKind, connect,
    link_checks::{PATIENCE, sleep_until, stream, try_receive, try_send},
    rendezvous,
};

const ANY_PORT: SocketAddr = SocketAddr::new(net::IpAddr::V4(Ipv4Addr::LOCALHOST), 0);

fn meet(adjust: impl Fn(usize, &mut Config) + Sync) -> [Result<Box<dyn Transport>>; 2] {
    on_both_ranks(|rank, mut config| {
        adjust(rank, &mut config);
        connect(&config)
    })
}

fn on_both_ranks<R: Send>(run: impl Fn(usize, Config) -> R + Sync) -> [R; 2] {
    let store: Arc<dyn Store> = Arc::new(MemoryStore::new());
    let join = |rank| {
        let mut config = Config { rank: Some(rank), world_size: Some(2), ..Config::default() };
        (config.store, config.transport) = (Some(store.clone()), Some(TransportKind::Tcp));
        (config.timeout, config.liveness) = (Some(PATIENCE), Some(PATIENCE));
        run(rank, config)
    };
    thread::scope(|scope| [0, 1].map(|rank| scope.spawn(move || join(rank))).map(|rank| rank.join().unwrap()))
}

/// Two ranks and their links, with 4 KiB socket buffers if `max_payload` is given.
fn pair(max_payload: Option<usize>) -> [(Box<dyn Transport>, Link); 2] {
    meet(|_, config| config.max_payload = max_payload).map(|transport| {
        let transport = transport.unwrap();
        let link = transport.open(1 - transport.rank()).unwrap();
        (transport, link)
    })
}

fn advance_until(sides: &mut [&mut Handshakes], is_done: impl Fn(&[&mut Handshakes]) -> bool) {
    let started = Instant::now();
    while !is_done(sides) {
        assert!(started.elapsed() < PATIENCE);
        for side in &mut *sides {
            side.advance().unwrap();
            side.wait(Duration::from_millis(1));
        }
    }
}

#[test]
fn frames_of_any_size_wake_a_sleeping_peer() {
    for max_payload in [None, Some(20_000)] {
        let [(a, mut from), (b, mut to)] = pair(max_payload);
        assert_eq!(a.link_name(1), "tcp");
        let most = from.max_payload;
        let len_of = |number: u64| [0, 1, most, 4093, most - 1][number as usize % 5];
        stream((&mut from, a.doorbell()), (&mut to, b.doorbell()), 200, len_of);
    }
}

#[test]
fn a_frame_that_overfills_the_socket_arrives_with_no_further_call() {
    let [(a, mut from), (b, mut to)] = pair(Some(MAX_PAYLOAD));
    a.poll();
    assert!(try_send(&mut from, 7, MAX_PAYLOAD).unwrap());
    assert!(!try_send(&mut from, 8, 0).unwrap(), "the socket took it all");
    sleep_until(b.doorbell(), || try_receive(&mut to, 7, MAX_PAYLOAD).unwrap());
}

#[test]
fn a_goodbye_delivers_all_to_a_peer_that_is_not_reading() {
    for max_payload in [None, Some(MAX_PAYLOAD)] {
        let [(a, mut from), (_b, mut to)] = pair(max_payload);
        // Unread data makes the leaver's socket reset the connection when it closes.
        assert!(try_send(&mut to, 0, 100).unwrap());
        let count = (0..).take_while(|&number| try_send(&mut from, number, MAX_PAYLOAD).unwrap()).count();
        let started = Instant::now();
        a.close(PATIENCE);
        assert!(started.elapsed() < PATIENCE);
        drop((a, from));
        (0..count as u64).for_each(|number| assert!(try_receive(&mut to, number, MAX_PAYLOAD).unwrap()));
        assert_eq!(to.receiver.poll().unwrap_err().kind(), TransportErrorKind::Left(0));
        assert_eq!(to.sender.reserve(1).unwrap_err().kind(), TransportErrorKind::Left(0));
    }
}

#[test]
fn strangers_are_refused_and_the_listener_closes_after_the_last_rank() {
    let (mut host, mut caller) = (Handshakes::new(false).unwrap(), Handshakes::new(false).unwrap());
    let port = host.listen(ANY_PORT).unwrap();
    let ticket = host.invite(1, port).unwrap();
    let dial = || net::TcpStream::connect((Ipv4Addr::LOCALHOST, port));
    let mut strangers: Vec<_> = (0..100).map(|_| dial().unwrap()).collect();
    strangers[97].write_all(&[0; 16]).unwrap();
    strangers[98].write_all(b"half").unwrap();
    strangers.pop();
    caller.call(0, ANY_PORT, ticket);
    advance_until(&mut [&mut host, &mut caller], |sides| sides.iter().all(|side| side.sockets.len() == 1));
    assert_eq!(host.sockets[&1].peer_addr().unwrap(), caller.sockets[&0].local_addr().unwrap());
    for mut stranger in strangers {
        stranger.set_read_timeout(Some(PATIENCE)).unwrap();
        let heard = stranger.read(&mut [0]).map_err(|error| error.kind());
        assert!(matches!(heard, Ok(0) | Err(std::io::ErrorKind::ConnectionReset)), "{heard:?}");
    }
    assert!(!host.is_listening());
}

#[test]
fn a_caller_does_not_take_an_impostor_for_its_peer() {
    let impostor = net::TcpListener::bind(ANY_PORT).unwrap();
    let ticket = Handshakes::new(false).unwrap().invite(1, impostor.local_addr().unwrap().port()).unwrap();
    let mut caller = Handshakes::new(false).unwrap();
    caller.call(0, ANY_PORT, ticket);
    caller.advance().unwrap();
    let (mut socket, _) = impostor.accept().unwrap();
    socket.write_all(&[0; 16]).unwrap();
    advance_until(&mut [&mut caller], |sides| sides[0].unanswered().unwrap().1.contains("another program"));
    assert!(caller.sockets.is_empty());
}

#[test]
fn ranks_that_disagree_on_tcp_are_both_told() {
    for outcome in meet(|rank, config| config.transport = config.transport.filter(|_| rank == 1)) {
        let error = outcome.err().unwrap().to_string();
        assert!(error.contains("ALLFOLD_TRANSPORT is tcp on rank 1 but not on rank 0"), "{error}");
    }
}

#[test]
fn a_fixed_port_that_is_taken_is_named() {
    // The port must be free for UDP.
    let taken = (0..100).map(|_| net::TcpListener::bind(ANY_PORT).unwrap());
    let taken = { taken }.find(|taken| net::UdpSocket::bind(taken.local_addr().unwrap()).is_ok()).unwrap();
    let port = taken.local_addr().unwrap().port();
    for outcome in meet(|rank, config| config.port = (rank == 0).then_some(port)) {
        let error = outcome.err().unwrap().to_string();
        assert!(error.contains(&format!("TCP port {port} (ALLFOLD_PORT) is taken")), "{error}");
    }
}

#[test]
fn a_record_that_is_too_long_loses_its_sender() {
    let [(_a, mut wide), (b, mut link)] = pair(None);
    let (events, heard) = mpsc::channel();
    b.listen(Arc::new(move |event| drop(events.send(event))));
    assert!(try_send(&mut wide, 0, MAX_PAYLOAD + 1).unwrap());
    sleep_until(b.doorbell(), || link.receiver.poll().is_err());
    let Ok(Event::Lost(0, error)) = heard.recv_timeout(PATIENCE) else { panic!("no loss was reported") };
    assert!(error.to_string().contains("broke the protocol: it sent a record of"), "{error}");
}

#[test]
fn a_connection_that_breaks_while_its_peer_lives_is_reported() {
    let [(_alive, _), (_, transport)] = on_both_ranks(|rank, config| match rank {
        // This drops the TCP connection, and keeps the QUIC one.
        0 => (Some(rendezvous::meet(&config, 0, 2).unwrap().0), None),
        _ => (None, Some(connect(&Config { liveness: Some(Duration::from_secs(3)), ..config }).unwrap())),
    });
    let transport = transport.unwrap();
    let mut link = transport.open(0).unwrap();
    sleep_until(transport.doorbell(), || link.receiver.poll().is_err());
    let error = link.receiver.poll().unwrap_err();
    assert_eq!(error.kind(), TransportErrorKind::Lost(0));
    assert!(error.to_string().contains("can no longer be reached over TCP"), "{error}");
}
