//! Set-up with peers that the public API cannot make: they hold the secret, but are no ranks of ours.

use std::{
    net::{Ipv4Addr, SocketAddr},
    sync::Arc,
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use super::{
    board::Board,
    message::{Contact, Posting, Version, decode, encode},
};
use crate::{
    Config, MemoryStore, Result, TransportErrorKind, connect,
    quic::{ConnectionId, Door, Endpoint, News, Socket},
};

const SECRET: &str = "sixteen letters!";
const PATIENCE: Duration = Duration::from_secs(30);
const DOOR: Door = Door(7);
const LATER_VERSION: Version = Version { wire: 999, release: "9.8.7" };

/// Starts `rank` of a world of two.
fn start(rank: usize, store: &MemoryStore, change: impl FnOnce(&mut Config)) -> JoinHandle<Result<()>> {
    let mut config = Config {
        rank: Some(rank),
        world_size: Some(2),
        secret: Some(SECRET.into()),
        timeout: Some(PATIENCE),
        store: Some(Arc::new(store.clone())),
        ..Config::default()
    };
    change(&mut config);
    thread::spawn(move || connect(&config).map(|transport| transport.close(PATIENCE)))
}

fn wait_for_rank_0(store: &MemoryStore) -> Contact {
    let (mut board, started) = (Board::new(Arc::new(store.clone())), Instant::now());
    loop {
        if let Some(posting) = board.look(Instant::now()).unwrap() {
            return posting.contact;
        }
        assert!(started.elapsed() < PATIENCE, "rank 0 did not come");
        thread::sleep(Duration::from_millis(1));
    }
}

/// A bare endpoint that holds the secret.
struct Stranger {
    endpoint: Endpoint,
    address: SocketAddr,
}

impl Stranger {
    fn new() -> Self {
        let socket = Socket::bind((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
        let address = socket.address();
        let endpoint = Endpoint::start(socket, PATIENCE, None).unwrap();
        endpoint.set_identity(SECRET, DOOR).unwrap();
        Self { endpoint, address }
    }

    /// The next news that `is_wanted`.
    fn wait_for(&self, is_wanted: impl Fn(&News) -> bool) -> (ConnectionId, News) {
        let deadline = Instant::now() + PATIENCE;
        loop {
            assert!(Instant::now() < deadline, "the news did not come");
            if let Some(found) = self.endpoint.next_news(deadline).filter(|(_, news)| is_wanted(news)) {
                return found;
            }
        }
    }

    fn connected(&self) -> ConnectionId {
        self.wait_for(|news| matches!(news, News::Connected)).0
    }

    fn call(&self, contact: &Contact) -> ConnectionId {
        self.endpoint.dial(contact.addresses[0], contact.door).unwrap();
        self.connected()
    }

    /// States a later version on `id`, and checks that both sides can name both versions.
    fn clash_with(&self, rank: JoinHandle<Result<()>>, id: ConnectionId) {
        self.endpoint.send(id, &encode(&LATER_VERSION));
        let (_, News::Message(first)) = self.wait_for(|news| matches!(news, News::Message(_))) else {
            return;
        };
        assert_eq!(decode(&first), Some(Version::OURS));

        let error = rank.join().unwrap().unwrap_err();
        let ours = format!("allfold {} (wire version {})", Version::OURS.release, Version::OURS.wire);
        let theirs = format!("{} runs allfold 9.8.7 (wire version 999)", self.address);
        assert_eq!(error.kind(), TransportErrorKind::Setup);
        assert!(error.to_string().contains(&ours) && error.to_string().ends_with(&theirs), "{error}");
    }
}

#[test]
fn rank_0_refuses_another_wire_version_by_name() {
    let (store, stranger) = (MemoryStore::new(), Stranger::new());
    let rank = start(0, &store, |_| ());
    stranger.clash_with(rank, stranger.call(&wait_for_rank_0(&store)));
}

#[test]
fn a_joiner_refuses_another_wire_version_by_name() {
    let (store, stranger) = (MemoryStore::new(), Stranger::new());
    let contact = Contact { door: DOOR, addresses: vec![stranger.address] };
    Board::new(Arc::new(store.clone())).post(&Posting { contact, secret: None }).unwrap();
    stranger.clash_with(start(1, &store, |_| ()), stranger.connected());
}

#[test]
fn callers_that_close_stay_silent_or_send_junk_do_not_stop_set_up() {
    let store = MemoryStore::new();
    let first = start(0, &store, |_| ());
    let contact = wait_for_rank_0(&store);
    let has_ended = |news: &News| matches!(news, News::Ended(_));

    let [closing, silent] = [Stranger::new(), Stranger::new()];
    closing.endpoint.hang_up(closing.call(&contact));
    silent.call(&contact);
    for messages in [vec![vec![0xff; 9]], vec![encode(&Version::OURS), vec![0xff; 9]]] {
        let babbler = Stranger::new();
        let id = babbler.call(&contact);
        messages.iter().for_each(|message| babbler.endpoint.send(id, message));
        babbler.wait_for(has_ended);
    }

    start(1, &store, |_| ()).join().unwrap().unwrap();
    first.join().unwrap().unwrap();
    silent.wait_for(has_ended);
}

#[test]
fn a_call_that_is_dropped_before_the_introduction_is_made_again() {
    let (store, stranger) = (MemoryStore::new(), Stranger::new());
    let contact = Contact { door: DOOR, addresses: vec![stranger.address] };
    Board::new(Arc::new(store.clone())).post(&Posting { contact, secret: None }).unwrap();
    let joiner = start(1, &store, |_| ());
    let greeted = || stranger.wait_for(|news| matches!(news, News::Message(_))).0;
    let first = greeted();
    stranger.endpoint.hang_up(first);
    while greeted() == first {}

    start(0, &store, |_| ()).join().unwrap().unwrap();
    joiner.join().unwrap().unwrap();
}

#[test]
fn two_calls_that_both_get_through_are_one_peer() {
    let (store, detour) = (MemoryStore::new(), MemoryStore::new());
    let first = start(0, &store, |_| ());
    let mut contact = wait_for_rank_0(&store);
    contact.addresses = vec![contact.addresses[0]; 4];
    Board::new(Arc::new(detour.clone())).post(&Posting { contact, secret: None }).unwrap();
    // The joiner is slow to read its news, so each call is answered before the first one wins.
    let dawdle = || {
        thread::sleep(Duration::from_millis(40));
        false
    };
    start(1, &detour, |config| config.interrupt = Some(Arc::new(dawdle))).join().unwrap().unwrap();
    first.join().unwrap().unwrap();
}
