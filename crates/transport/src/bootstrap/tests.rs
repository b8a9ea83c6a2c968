//! Set-up with peers that the public API cannot make: they hold the secret, but are no ranks of ours.

use std::{
    net::{Ipv4Addr, SocketAddr},
    sync::Arc,
    thread::{self, JoinHandle},
    time::Duration,
};

use super::{
    message::{Posting, Version},
    store_entry::StoreEntry,
};
use crate::{
    Config, MemoryStore, Result, TransportErrorKind, connect,
    control::peers::Contact,
    links::checks::{TIMEOUT, wait_for},
    sockets::{Connection, Endpoint, Protocol, ProtocolId, quic::Udp},
};

const SECRET: &str = "sixteen letters!";
const ID: ProtocolId = ProtocolId(7);

/// Starts `rank` of a world of two.
fn start(rank: usize, store: &MemoryStore, change: impl FnOnce(&mut Config)) -> JoinHandle<Result<()>> {
    let mut config = Config {
        rank: Some(rank),
        world_size: Some(2),
        secret: Some(SECRET.into()),
        timeout: Some(TIMEOUT),
        store: Some(Arc::new(store.clone())),
        ..Config::default()
    };
    change(&mut config);
    thread::spawn(move || connect(&config).map(|transport| transport.close(TIMEOUT)))
}

fn wait_for_rank_0(store: &MemoryStore) -> Contact {
    let mut entry = StoreEntry::new(Arc::new(store.clone()));
    wait_for(|| entry.look().unwrap()).contact
}

/// A bare endpoint that holds the secret.
struct Stranger {
    endpoint: Arc<Endpoint>,
    address: SocketAddr,
}

impl Stranger {
    fn new() -> Self {
        let udp = Udp::bind((Ipv4Addr::LOCALHOST, 0).into()).unwrap();
        let address = udp.address();
        let endpoint = Endpoint::start(udp, None).unwrap();
        endpoint.set_identity(SECRET, ID).unwrap();
        Self { endpoint, address }
    }

    fn pose_as_rank_0(&self, store: &MemoryStore) {
        let contact = Contact { id: ID, addresses: vec![self.address] };
        StoreEntry::new(Arc::new(store.clone())).post(&Posting { contact, secret: None }).unwrap();
    }

    fn accept(&self) -> Connection {
        wait_for(|| self.endpoint.accept().pop())
    }

    fn dial(&self, contact: &Contact) -> Connection {
        self.dial_by(Protocol::Quic, contact)
    }

    fn dial_by(&self, protocol: Protocol, contact: &Contact) -> Connection {
        let connection =
            self.endpoint.dial(protocol, contact.addresses[0], contact.id, false).unwrap().unwrap();
        wait_for(|| connection.handshake().unwrap().then_some(()));
        connection
    }

    /// States a later version, and checks that both sides can name both versions.
    fn clash_with(&self, rank: JoinHandle<Result<()>>, mut connection: Connection) {
        connection.send(&Version { wire: 999, release: "9.8.7".into() });
        let ours: Version = wait_for(|| connection.receive().unwrap());
        assert_eq!(ours, Version::ours());

        let error = rank.join().unwrap().unwrap_err();
        let ours = format!("allfold {} (wire version {})", ours.release, ours.wire);
        let theirs = format!("{} runs allfold 9.8.7 (wire version 999)", self.address);
        assert_eq!(error.kind(), TransportErrorKind::Setup);
        assert!(error.to_string().contains(&ours) && error.to_string().ends_with(&theirs), "{error}");
    }
}

impl Drop for Stranger {
    fn drop(&mut self) {
        self.endpoint.stop();
    }
}

fn wait_for_the_end(connection: &mut Connection) {
    wait_for(|| connection.receive::<()>().err());
}

#[test]
fn rank_0_refuses_another_wire_version_by_name() {
    let (store, stranger) = (MemoryStore::new(), Stranger::new());
    let rank = start(0, &store, |_| ());
    stranger.clash_with(rank, stranger.dial(&wait_for_rank_0(&store)));
}

#[test]
fn a_joiner_refuses_another_wire_version_by_name() {
    let (store, stranger) = (MemoryStore::new(), Stranger::new());
    stranger.pose_as_rank_0(&store);
    stranger.clash_with(start(1, &store, |_| ()), stranger.accept());
}

#[test]
fn dialers_that_close_stay_silent_or_send_junk_do_not_stop_set_up() {
    let (store, stranger) = (MemoryStore::new(), Stranger::new());
    let first = start(0, &store, |_| ());
    let contact = wait_for_rank_0(&store);

    drop(stranger.dial(&contact));
    let mut silent = stranger.dial(&contact);
    drop(stranger.dial_by(Protocol::Tls, &contact));
    for (protocol, states_version) in
        [Protocol::Quic, Protocol::Tls].into_iter().flat_map(|p| [(p, false), (p, true)])
    {
        let mut babbler = stranger.dial_by(protocol, &contact);
        if states_version {
            babbler.send(&Version::ours());
        }
        babbler.send(&[0xff_u8; 9]);
        wait_for_the_end(&mut babbler);
    }

    start(1, &store, |_| ()).join().unwrap().unwrap();
    first.join().unwrap().unwrap();
    wait_for_the_end(&mut silent);
}

#[test]
fn a_connection_that_is_dropped_before_the_introduction_is_made_again() {
    let (store, stranger) = (MemoryStore::new(), Stranger::new());
    stranger.pose_as_rank_0(&store);
    let joiner = start(1, &store, |_| ());
    drop(stranger.accept());
    let _second = stranger.accept();

    start(0, &store, |_| ()).join().unwrap().unwrap();
    joiner.join().unwrap().unwrap();
}

#[test]
fn two_dials_that_both_get_through_are_one_peer() {
    let (store, detour) = (MemoryStore::new(), MemoryStore::new());
    let first = start(0, &store, |_| ());
    let mut contact = wait_for_rank_0(&store);
    contact.addresses = vec![contact.addresses[0]; 4];
    StoreEntry::new(Arc::new(detour.clone())).post(&Posting { contact, secret: None }).unwrap();
    // The joiner is slow to read its input, so each dial is answered before the first one wins.
    let dawdle = || {
        thread::sleep(Duration::from_millis(40));
        false
    };
    start(1, &detour, |config| config.interrupt = Some(Arc::new(dawdle))).join().unwrap().unwrap();
    first.join().unwrap().unwrap();
}
