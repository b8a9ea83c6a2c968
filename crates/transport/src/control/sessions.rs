//! A rank's established connections: the real [`Connections`], and the links that they give.
//!
//! There is one way to drain and close, whatever the link. The leaver ends its data stream and says
//! `Goodbye`. Its peer reads the stream to the end, whether or not a call is waiting for the data,
//! and answers by hanging up. Shared memory has no stream: what was sent is there already.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use mio::Token;

use super::{
    Connections, Message,
    connector::{Carrier, Connector},
    peers::PeerTable,
};
use crate::{
    Event, TransportError,
    links::{shm::Memory, socket},
    reactor::Reactor,
    sockets::{Connection, End, Pool, Stream},
};

pub(super) struct Sessions {
    pub connector: Connector,
    /// By rank.
    pub open: BTreeMap<usize, Session>,
    pub ranks: HashMap<Token, usize>,
    /// The peers that have said goodbye, and whose data is still coming.
    pub draining: BTreeSet<usize>,
    pub events: VecDeque<Event>,
    table: Arc<PeerTable>,
    memory: Option<Arc<Memory>>,
    reactor: Arc<Reactor>,
    pool: Arc<Pool>,
    shrunk_to: Option<usize>,
}

pub(super) struct Session {
    pub connection: Connection,
    pub data: Option<Arc<Stream>>,
    /// How long the data stream has been broken, while the control connection says nothing of it.
    broken_for: Duration,
}

impl Sessions {
    pub fn new(
        connector: Connector,
        table: Arc<PeerTable>,
        memory: Option<Arc<Memory>>,
        reactor: Arc<Reactor>,
        shrunk_to: Option<usize>,
    ) -> Self {
        let (open, ranks, draining, events, pool) = Default::default();
        Self { connector, open, ranks, draining, events, table, memory, reactor, pool, shrunk_to }
    }

    /// Keeps `connection` as that of `rank`, and makes its link.
    pub fn add(&mut self, rank: usize, connection: Connection, carrier: Carrier) {
        let (peer, kind) = (self.table.get(rank), carrier.kind());
        let on_socket = |stream: Arc<Stream>| {
            let max_payload = socket::max_payload(kind, self.shrunk_to);
            (socket::open(stream.clone(), peer.error.clone(), self.pool.clone(), max_payload), Some(stream))
        };
        let (link, data) = match (carrier, &self.memory) {
            (Carrier::Shm(segment), Some(memory)) => (memory.link(rank, segment, peer.error.clone()), None),
            (Carrier::Shm(_), None) => unreachable!("only memory maps a segment"),
            (Carrier::Quic(quic), _) => on_socket(Stream::new(quic.data_stream(), &self.reactor)),
            (Carrier::Tcp(socket), _) => on_socket(Stream::new(socket, &self.reactor)),
        };
        // Two links on one ring would be unsound.
        assert!(peer.link_kind.set(kind).is_ok(), "rank {rank} connects once");
        peer.link.fill(link);
        self.connector.shortage = None;
        self.ranks.insert(connection.token, rank);
        self.open.insert(rank, Session { connection, data, broken_for: Duration::ZERO });
        self.reactor.ring();
    }

    /// Ends each data stream after what was committed to it, and says so.
    pub fn say_goodbye(&mut self) {
        for peer in self.connector.peers() {
            self.connector.cancel(peer, Some(&Message::Gone));
        }
        for Session { connection, data, .. } in self.open.values() {
            data.iter().for_each(|data| data.finish());
            connection.send(&Message::Goodbye);
        }
    }

    /// Reads ahead what `rank` has sent, and tells whether that was the last.
    pub fn drain(&self, rank: usize) -> bool {
        self.open.get(&rank).and_then(|session| session.data.as_ref()).is_none_or(|data| {
            data.drain();
            data.end() == Some(Ok(()))
        })
    }

    /// The links that have been broken for `liveness`. Until then, a goodbye or a death may explain it.
    pub fn severed(&mut self, elapsed: Duration, liveness: Duration) -> Vec<(usize, End)> {
        let is_overdue = |(&rank, session): (&usize, &mut Session)| {
            let reason = match session.data.as_ref()?.end()? {
                Err(broke @ End::Broke(_)) => return Some((rank, broke)),
                Err(End::Failed(reason)) => reason,
                _ => "the other end closed it".into(),
            };
            session.broken_for += elapsed.min(liveness / 4);
            (session.broken_for >= liveness).then_some((rank, End::Severed(reason)))
        };
        self.open.iter_mut().filter_map(is_overdue).collect()
    }
}

impl Connections for Sessions {
    fn dial(&mut self, peer: usize) {
        self.connector.dial(peer);
    }

    fn send(&mut self, peer: usize, message: &Message) {
        self.open.get(&peer).inspect(|session| session.connection.send(message));
    }

    fn hang_up(&mut self, peer: usize, error: Option<TransportError>, last_message: Option<&Message>) {
        if let Some(error) = error {
            self.table.get(peer).error.get_or_init(|| error);
            self.reactor.ring();
        }
        self.connector.cancel(peer, last_message);
        self.draining.remove(&peer);
        let Some(Session { connection, data, .. }) = self.open.remove(&peer) else { return };
        self.ranks.remove(&connection.token);
        data.iter().for_each(|data| data.close());
        if let Some(message) = last_message {
            connection.close_with(message);
        }
    }

    fn heard(&self, peer: usize) -> u64 {
        self.open.get(&peer).map_or(0, |session| session.connection.heard())
    }

    fn take_link_use(&mut self, peer: usize) -> bool {
        let data = self.open.get(&peer).and_then(|session| session.data.as_ref());
        data.is_some_and(|data| data.take_use()) || self.draining.contains(&peer)
    }

    fn is_half_open(&self, peer: usize) -> bool {
        self.connector.is_half_open(peer)
    }

    fn name(&self, peer: usize) -> String {
        self.table.get(peer).info.name(peer)
    }

    fn attempts(&self, peer: usize) -> String {
        self.connector.describe(peer)
    }

    fn report(&mut self, event: Event) {
        self.events.push_back(event);
    }
}
