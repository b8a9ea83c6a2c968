//! A rank's established connections: the real [`Connections`], and the links that they give.
//!
//! There is one way to drain and close, whatever the link. The leaver ends its data streams and says
//! `Goodbye`. Its peer reads them to the end, whether or not a call is waiting for the data,
//! and answers by hanging up. Shared memory has no stream: what was sent is there already.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, VecDeque},
    sync::Arc,
    time::Duration,
};

use mio::Token;

use super::{
    Connections, Message,
    connector::{Connector, Data},
    host::Process,
    message::DataId,
    peers::PeerTable,
};
use crate::{
    Event, TransportError,
    links::{LinkKind, socket},
    reactor::Reactor,
    sockets::{Connection, End, Pool, Stream, Stripes, Workers, system::SystemSocket},
};

/// A TCP connection is not taken to be dead before it has tried this often.
const MIN_RETRIES: u8 = 3;

pub(super) struct Sessions {
    pub connector: Connector,
    /// By rank.
    pub open: BTreeMap<usize, Session>,
    pub ranks: HashMap<Token, usize>,
    /// The peers that have said goodbye, and whose data is still coming.
    pub draining: BTreeSet<usize>,
    pub events: VecDeque<Event>,
    pub is_leaving: bool,
    table: Arc<PeerTable>,
    reactor: Arc<Reactor>,
    pool: Arc<Pool>,
    workers: Option<Arc<Workers>>,
    shrunk_to: Option<usize>,
}

pub(super) struct Session {
    pub connection: Connection,
    pub process: Process,
    kind: LinkKind,
    stripes: Option<Arc<Stripes>>,
    /// The same streams, in the same order.
    pub data: Vec<DataStream>,
}

pub(super) struct DataStream {
    pub stream: Arc<Stream>,
    tcp: Option<SystemSocket>,
    /// How often it had retried at the last look.
    retries: u8,
    /// How long it has been broken or has got nothing through, while the peer answered heartbeats.
    broken_for: Duration,
}

impl Sessions {
    pub fn new(connector: Connector, table: Arc<PeerTable>, cores: usize, shrunk_to: Option<usize>) -> Self {
        let (open, ranks, draining, events, is_leaving, pool) = Default::default();
        let (reactor, workers) = (connector.settings.endpoint.reactor.clone(), Workers::for_cores(cores));
        Self {
            connector,
            open,
            ranks,
            draining,
            events,
            is_leaving,
            table,
            reactor,
            pool,
            workers,
            shrunk_to,
        }
    }

    /// Keeps `connection` as that of `rank`, and makes its link.
    pub fn add(&mut self, rank: usize, connection: Connection, data: Data) {
        let (peer, kind) = (self.table.get(rank), data.kind());
        let process = if kind == LinkKind::Shm { peer.info.process } else { peer.info.process.verified() };
        let mut session = Session { connection, process, kind, stripes: None, data: Vec::new() };
        let link = match data {
            Data::Shm((inbound, theirs)) => {
                let memory = self.connector.memory().expect("only memory maps a segment");
                memory.link(rank, inbound, theirs, peer.error.clone())
            }
            data => {
                let first = match (data, session.connection.quic()) {
                    (Data::Tcp(_, data), _) => DataStream::over_tcp(data, kind),
                    (_, quic) => {
                        let stream = quic.expect("only QUIC selects it").data_stream();
                        DataStream::new(Stream::new(stream, &self.reactor), None)
                    }
                };
                let dialer =
                    (kind.is_over_tcp() && rank < self.table.rank).then_some(session.connection.token);
                let stripes = session.stripes.insert(Stripes::new(first.stream.clone(), dialer)).clone();
                session.data.push(first);
                let workers = self.workers.clone().filter(|_| kind == LinkKind::Tls);
                socket::open(stripes, peer.error.clone(), self.pool.clone(), workers, self.shrunk_to)
            }
        };
        // Two links on one ring would be unsound.
        assert!(peer.link_kind.set(kind).is_ok(), "rank {rank} connects once");
        peer.link.fill(link);
        self.connector.shortage = None;
        self.ranks.insert(session.connection.token, rank);
        self.open.insert(rank, session);
        self.reactor.ring();
    }

    /// Dials more data connections to `rank`, if its link has asked for them.
    pub fn dial_stripes(&mut self, rank: usize) -> Option<()> {
        let session = self.open.get(&rank).filter(|_| !self.is_leaving)?;
        session.stripes.as_ref().filter(|stripes| stripes.wants_more() && session.data.len() == 1)?;
        self.connector.dial_stripes(rank, session.data[0].tcp.as_ref()?.remote_address()?);
        Some(())
    }

    /// Gives the link to `rank` the data connection `id`: one that this rank has `dialed`, which the
    /// peer is told, or else one that the peer has. `None` if the link can have no such connection.
    pub fn add_stripe(&mut self, rank: usize, id: DataId, dialed: Option<Connection>) -> Option<()> {
        let session = self.open.get_mut(&rank).filter(|session| session.kind.is_over_tcp())?;
        dialed.as_ref().inspect(|_| session.connection.send(&Message::Stripe(id)));
        let data =
            DataStream::over_tcp(dialed.or_else(|| self.connector.take_offered(rank, id))?, session.kind);
        session.stripes.as_ref()?.push(data.stream.clone()).then_some(())?;
        if self.is_leaving {
            data.stream.finish();
        }
        session.data.push(data);
        self.reactor.ring();
        Some(())
    }

    /// Ends each data stream after what was committed to it, and says so.
    pub fn say_goodbye(&mut self) {
        self.is_leaving = true;
        for peer in self.connector.peers() {
            self.connector.cancel(peer, Some(&Message::Gone));
        }
        for Session { connection, data, .. } in self.open.values() {
            data.iter().for_each(|data| data.stream.finish());
            connection.send(&Message::Goodbye);
        }
    }

    /// Reads ahead what `rank` has sent, and tells whether that was the last.
    pub fn drain(&self, rank: usize) -> bool {
        let streams = || self.open.get(&rank).into_iter().flat_map(|session| &session.data);
        streams().for_each(|data| data.stream.drain());
        streams().all(|data| data.stream.end() == Some(Ok(())))
    }

    /// The links that have been broken for `liveness`. Until then a goodbye or a death may explain
    /// it, and so may an outage while the peer `is_silent`.
    pub fn severed(
        &mut self,
        elapsed: Duration,
        liveness: Duration,
        is_silent: impl Fn(usize) -> bool,
    ) -> Vec<(usize, End)> {
        let check = |(&rank, session): (&usize, &mut Session)| {
            let elapsed = (!is_silent(rank)).then_some(elapsed.min(liveness / 4));
            Some((rank, session.data.iter_mut().find_map(|data| data.check(elapsed, liveness))?))
        };
        self.open.iter_mut().filter_map(check).collect()
    }
}

impl DataStream {
    fn new(stream: Arc<Stream>, tcp: Option<SystemSocket>) -> Self {
        Self { stream, tcp, retries: 0, broken_for: Duration::ZERO }
    }

    fn over_tcp(connection: Connection, kind: LinkKind) -> Self {
        let (stream, socket) = connection.into_stream(kind != LinkKind::Tcp);
        Self::new(stream, Some(socket))
    }

    /// Takes in that `elapsed` has passed with the peer answering, or with `None` that it has not.
    fn check(&mut self, elapsed: Option<Duration>, liveness: Duration) -> Option<End> {
        let state = self.tcp.as_ref().map(SystemSocket::state).unwrap_or_default();
        let retries = state.retries;
        let is_stalled = retries >= std::mem::replace(&mut self.retries, retries).max(1);
        let reason = match self.stream.end() {
            Some(Err(broke @ End::Broke(_))) => return Some(broke),
            Some(Err(End::Failed(reason))) => Some(reason),
            Some(_) => Some("the other end closed it".into()),
            // A connection that this end only writes to shows no end.
            None => state.is_closed.then(|| "the connection was reset".into()),
        };
        let elapsed = elapsed.filter(|_| is_stalled || reason.is_some());
        self.broken_for = elapsed.map_or(Duration::ZERO, |elapsed| self.broken_for + elapsed);
        let stall =
            || "heartbeats get through but data does not, as when the path drops large packets".into();
        let reason = reason.or_else(|| (retries >= MIN_RETRIES).then(stall));
        reason.filter(|_| self.broken_for >= liveness).map(End::Severed)
    }
}

impl Connections for Sessions {
    fn dial(&mut self, peer: usize) {
        self.connector.dial(peer);
    }

    fn send(&mut self, peer: usize, message: &Message) {
        let Some(Session { connection, .. }) = self.open.get(&peer) else { return };
        match message {
            Message::Ping | Message::Pong => connection.send_heartbeat(message),
            _ => connection.send(message),
        }
    }

    fn hang_up(&mut self, peer: usize, error: Option<TransportError>, last_message: Option<&Message>) {
        if let Some(error) = error {
            self.table.get(peer).error.get_or_init(|| error);
            self.reactor.ring();
        }
        self.connector.hang_up(peer, last_message);
        self.draining.remove(&peer);
        let Some(Session { connection, data, .. }) = self.open.remove(&peer) else { return };
        self.ranks.remove(&connection.token);
        data.iter().for_each(|data| data.stream.close());
        if let Some(message) = last_message {
            connection.close_with(message);
        }
    }

    fn heard(&self, peer: usize) -> u64 {
        self.open.get(&peer).map_or(0, |session| session.connection.heard())
    }

    fn take_link_use(&mut self, peer: usize) -> bool {
        let data = self.open.get(&peer).into_iter().flat_map(|session| &session.data);
        data.filter(|data| data.stream.take_use() || data.retries > 0).count() > 0
            || self.draining.contains(&peer)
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
