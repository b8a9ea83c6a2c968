//! Makes the connections between two ranks, and picks their link. Nothing blocks.
//!
//! Either rank may dial for control, or both at once: by a Unix socket if they can share memory, and
//! otherwise by QUIC or else TLS, at several addresses. On each new connection the dialer says
//! `Hello`, and is answered so. The higher rank keeps the first on which that has happened, and
//! selects the link. For `tls` and `tcp` it first makes a data connection in the same way, and later
//! perhaps more.

mod dialing;

use std::{
    collections::BTreeMap,
    io,
    sync::Arc,
    time::{Duration, Instant},
};

use mio::Token;

use self::dialing::Dialing;
use super::{Message, candidate::Candidate, message::DataId, peers::PeerTable};
use crate::{
    error::explain,
    links::{
        LinkKind,
        shm::{self, Memory, PeerMemory, Segment},
    },
    sockets::{
        Connection, End, Endpoint, MAX_STRIPES, Protocol,
        system::{Acceptor, SystemSocket},
    },
};

/// When to try again after this process had no descriptor to spare.
const SHORTAGE_RETRY: Duration = Duration::from_millis(2);

/// How many data connections a rank has beyond each link's first: enough for 16 peers.
const MAX_EXTRA_STRIPES: usize = 16 * (MAX_STRIPES - 1);

/// What the data of a new pair travels on.
pub(super) enum Data {
    Shm((Segment, PeerMemory)),
    Quic,
    Tcp(LinkKind, Connection),
}

pub(super) enum Outcome {
    Connected(usize, Connection, Data),
    /// A further data connection that this rank has dialed.
    Stripe(usize, DataId, Connection),
    /// The peer answered with this in place of connecting.
    Refused(usize, Message),
    /// The peer could not be reached in this time.
    Failed(usize, Duration),
}

/// What set-up has prepared or found out.
pub(crate) struct Settings {
    pub endpoint: Arc<Endpoint>,
    /// This rank's shared memory, and the socket at which it hands that out.
    pub memory: Option<(Arc<Memory>, Acceptor)>,
    pub liveness: Duration,
    /// Set-up had to use TLS, so QUIC gets no head start.
    pub is_udp_closed: bool,
}

pub(super) struct Connector {
    table: Arc<PeerTable>,
    pub settings: Settings,
    /// What the acceptor of shared memory signals.
    accept_token: Token,
    candidates: BTreeMap<Token, Candidate>,
    attempts: BTreeMap<usize, Attempt>,
    /// The data connections that higher ranks have made, until they say which they use.
    offered: BTreeMap<(usize, DataId), Connection>,
    /// By peer, towards [`MAX_EXTRA_STRIPES`].
    extra_stripes: BTreeMap<usize, usize>,
    /// Whether TCP has ever worked, once it has been tried.
    is_tcp_open: Option<bool>,
    /// How the system has refused this process a socket, and when first and last, with no
    /// connection made since.
    pub shortage: Option<(String, Instant, Instant)>,
    /// Whether something was put off for that.
    must_retry: bool,
}

/// This rank's part in connecting to one peer.
#[derive(Default)]
struct Attempt {
    candidates: Vec<Token>,
    dialing: Option<Dialing>,
    /// The control connection that the higher rank has kept, while it dials for this link.
    kept: Option<(Connection, LinkKind)>,
}

impl Connector {
    pub fn new(table: Arc<PeerTable>, mut settings: Settings) -> io::Result<Self> {
        let accept_token = settings.endpoint.reactor.token();
        if let Some((_, acceptor)) = &mut settings.memory {
            acceptor.register(&settings.endpoint.reactor, accept_token)?;
        }
        let (candidates, attempts, offered, extra_stripes, is_tcp_open, shortage) = Default::default();
        Ok(Self {
            table,
            settings,
            accept_token,
            candidates,
            attempts,
            offered,
            extra_stripes,
            is_tcp_open,
            shortage,
            // The acceptor may signal before the reactor knows of this.
            must_retry: true,
        })
    }

    pub fn memory(&self) -> Option<&Memory> {
        self.settings.memory.as_ref().map(|(memory, _)| &**memory)
    }

    /// The data connection that `peer` has made as `id`.
    pub fn take_offered(&mut self, peer: usize, id: DataId) -> Option<Connection> {
        self.offered.remove(&(peer, id))
    }

    /// Gives up on connecting to `peer`, whom `last_message` tells why.
    pub fn cancel(&mut self, peer: usize, last_message: Option<&Message>) {
        let Some(attempt) = self.attempts.remove(&peer) else { return };
        let candidates = attempt.candidates.iter().filter_map(|token| self.candidates.remove(token));
        let greeted = candidates.filter(|candidate| candidate.has_sent_hello && candidate.data.is_none());
        for connection in greeted.map(|candidate| candidate.connection).chain(attempt.kept.map(|kept| kept.0))
        {
            if let Some(message) = last_message {
                connection.close_with(message);
            }
        }
    }

    /// [`Connector::cancel`] for a peer that will use none of its connections either.
    pub fn hang_up(&mut self, peer: usize, last_message: Option<&Message>) {
        self.cancel(peer, last_message);
        self.offered.retain(|&(other, _), _| other != peer);
        self.extra_stripes.remove(&peer);
    }

    /// The peers to which a connection is being made.
    pub fn peers(&self) -> Vec<usize> {
        self.attempts.keys().copied().collect()
    }

    pub fn is_half_open(&self, peer: usize) -> bool {
        self.candidates_of(peer).any(|candidate| candidate.has_sent_hello)
    }

    /// What was tried to reach `peer`, and what to check.
    pub fn describe(&self, peer: usize) -> String {
        let Some(dialing) = self.attempts.get(&peer).and_then(|attempt| attempt.dialing.as_ref()) else {
            return "it was to dial this rank, and TCP or UDP must be open for that".into();
        };
        self.shortage
            .iter()
            .fold(dialing.dialer.to_string(), |tried, (shortage, ..)| format!("{tried}; {shortage}"))
    }

    /// Accepts and dials what is due. Gives the candidates to advance, and the attempts that ended.
    pub fn poll(&mut self, ready: &[Token]) -> (Vec<Token>, Vec<Outcome>) {
        let (now, must_retry) = (Instant::now(), std::mem::take(&mut self.must_retry));
        let mut tokens = Vec::from_iter(self.candidates.keys().copied().filter(|_| must_retry));
        let mut accepted = self.settings.endpoint.accept();
        if must_retry || ready.contains(&self.accept_token) {
            match self.accept_on_this_host() {
                Ok(connection) => accepted.extend(connection),
                Err(error) => self.note_shortage(&error),
            }
        }
        self.settings.endpoint.tcp.take_error().inspect(|error| self.note_shortage(error));
        tokens.extend(accepted.iter().map(|connection| connection.token));
        self.candidates.extend(accepted.into_iter().map(|new| (new.token, Candidate::new(new, None, None))));
        let outcomes = self.peers().into_iter().filter_map(|peer| self.redial(peer, now)).collect();
        (tokens, outcomes)
    }

    pub fn owns(&self, token: Token) -> bool {
        self.candidates.contains_key(&token)
    }

    /// Reads what has come on a candidate. `refusal` gives what to answer a peer that may not connect.
    pub fn advance(&mut self, token: Token, refusal: impl Fn(usize) -> Option<Message>) -> Option<Outcome> {
        let mut candidate = self.candidates.remove(&token)?;
        let end = loop {
            let message = candidate.receive(&self.table, self.memory()).unwrap_or_else(|error| {
                self.note_shortage(&error);
                Ok(None)
            });
            match (message, candidate.peer) {
                (Ok(None), _) => {
                    self.candidates.insert(token, candidate);
                    return None;
                }
                (Ok(Some(Message::Hello { rank, token: proof, data })), dialed)
                    if dialed.is_none_or(|peer| (peer, candidate.data) == (rank, data))
                        && !candidate.has_hello
                        && (data.is_none() || candidate.connection.protocol() == Protocol::Tls)
                        && self.table.is_proof(rank, &proof) =>
                {
                    (candidate.peer, candidate.data, candidate.has_hello) = (Some(rank), data, true);
                    let is_connected = self.table.get(rank).link_kind.get().is_some();
                    // `Gone` says that no data was sent, and might overtake the `Select` of a link that has some.
                    let is_spare = is_connected && data.is_none();
                    if let Some(message) = refusal(rank).filter(|it| !(is_spare && *it == Message::Gone)) {
                        candidate.refuse(self.memory(), &message);
                        return None;
                    } else if is_connected
                        && !(data.is_some() && (dialed.is_some() || self.count_stripe(rank)))
                    {
                        break End::HungUp;
                    } else if let Err(end) = candidate.greet(&self.table, self.memory(), rank) {
                        break end;
                    }
                    match (data, dialed) {
                        (Some(id), None) => {
                            return self.offered.insert((rank, id), candidate.connection).and(None);
                        }
                        (Some(id), Some(_)) => return self.use_for_data(rank, id, candidate.connection),
                        (None, _) if rank < self.table.rank => return self.select(rank, candidate),
                        (None, None) => self.attempts.entry(rank).or_default().candidates.push(token),
                        (None, Some(_)) => {}
                    }
                }
                (Ok(Some(Message::Select(kind, id))), Some(peer)) if candidate.has_hello => {
                    let data = match (kind, id) {
                        (LinkKind::Shm, _) => candidate.take_rings().map(Data::Shm),
                        _ if !self.table.socket_links(peer).contains(&kind) => None,
                        (LinkKind::Quic, _) => candidate.connection.quic().map(|_| Data::Quic),
                        (_, id) => {
                            id.and_then(|id| self.take_offered(peer, id)).map(|data| Data::Tcp(kind, data))
                        }
                    };
                    let Some(data) = data else { break End::Broke(format!("it selected {kind}")) };
                    self.cancel(peer, None);
                    return Some(Outcome::Connected(peer, candidate.connection, data));
                }
                (Ok(Some(message @ (Message::Gone | Message::Lost(..)))), Some(peer)) => {
                    return Some(Outcome::Refused(peer, message));
                }
                (Ok(Some(_)), _) => break End::Broke("it is another program".into()),
                (Err(end), _) => break end,
            }
        };
        self.forget(candidate.peer?, token, Some((candidate.connection.protocol(), end)));
        None
    }

    /// What the higher rank does with a control connection on which both have said `Hello`.
    fn select(&mut self, peer: usize, mut candidate: Candidate) -> Option<Outcome> {
        let (rings, connection) = (candidate.take_rings(), candidate.connection);
        if self.attempts.get(&peer).is_some_and(|attempt| attempt.kept.is_some()) {
            return None;
        } else if let Some(rings) = rings {
            return Some(self.finish(peer, connection, Data::Shm(rings), None));
        }
        let mut links = self.table.socket_links(peer);
        links.retain(|&kind| kind != LinkKind::Quic || connection.quic().is_some());
        let kind = *links.first()?;
        if kind == LinkKind::Quic {
            return Some(self.finish(peer, connection, Data::Quic, None));
        }
        let dialing = Some(self.dialing_for_data(peer, &connection, links.contains(&LinkKind::Quic))?);
        self.cancel(peer, None);
        self.attempts
            .insert(peer, Attempt { dialing, kept: Some((connection, kind)), candidates: Vec::new() });
        self.settings.endpoint.reactor.wake();
        None
    }

    /// What the higher rank does with a data connection on which both have said `Hello`.
    fn use_for_data(&mut self, peer: usize, id: DataId, data: Connection) -> Option<Outcome> {
        self.is_tcp_open = Some(true);
        if let Some((connection, kind)) = self.attempts.get_mut(&peer)?.kept.take() {
            return Some(self.finish(peer, connection, Data::Tcp(kind, data), Some(id)));
        }
        self.forget(peer, data.token, None);
        Some(Outcome::Stripe(peer, id, data))
    }

    fn finish(&mut self, peer: usize, connection: Connection, data: Data, id: Option<DataId>) -> Outcome {
        connection.send(&Message::Select(data.kind(), id));
        self.cancel(peer, None);
        Outcome::Connected(peer, connection, data)
    }

    /// Counts one more of the link's connections, if there is room for it.
    fn count_stripe(&mut self, peer: usize) -> bool {
        let has_room = self.extra_stripes.values().sum::<usize>() < MAX_EXTRA_STRIPES;
        *self.extra_stripes.entry(peer).or_default() += usize::from(has_room);
        has_room
    }

    /// Takes in that a candidate is one no more, and how it failed if it did.
    fn forget(&mut self, peer: usize, token: Token, failure: Option<(Protocol, End)>) {
        let Some(attempt) = self.attempts.get_mut(&peer) else { return };
        attempt.candidates.retain(|&other| other != token);
        match (&mut attempt.dialing, failure) {
            (Some(dialing), Some((protocol, end))) => dialing.dialer.failed(protocol, end),
            (None, _) if attempt.candidates.is_empty() => drop(self.attempts.remove(&peer)),
            _ => {}
        }
        self.settings.endpoint.reactor.wake();
    }

    /// Takes one at a time, so that those who hang up at once hold no descriptors meanwhile.
    fn accept_on_this_host(&self) -> io::Result<Option<Connection>> {
        let Some((_, acceptor)) = &self.settings.memory else { return Ok(None) };
        let Some(socket) = shm::accept(acceptor)? else { return Ok(None) };
        self.settings.endpoint.reactor.signal(self.accept_token);
        self.over_unix(socket).map(Some)
    }

    fn over_unix(&self, socket: socket2::Socket) -> io::Result<Connection> {
        let reactor = &self.settings.endpoint.reactor;
        Ok(Connection::over_unix(SystemSocket::new(socket, reactor)?, reactor))
    }

    fn candidates_of(&self, peer: usize) -> impl Iterator<Item = &Candidate> {
        let tokens = self.attempts.get(&peer).into_iter().flat_map(|attempt| &attempt.candidates);
        tokens.filter_map(|token| self.candidates.get(token))
    }

    fn note_shortage(&mut self, error: &io::Error) {
        let (now, rank) = (Instant::now(), self.table.rank);
        let text = format!("rank {rank} cannot connect: {}", explain(error));
        self.shortage.get_or_insert((text, now, now)).2 = now;
        self.must_retry = true;
        self.settings.endpoint.reactor.wake_by(now + SHORTAGE_RETRY);
    }
}

impl Data {
    pub fn kind(&self) -> LinkKind {
        match self {
            Self::Shm(_) => LinkKind::Shm,
            Self::Quic => LinkKind::Quic,
            Self::Tcp(kind, _) => *kind,
        }
    }
}
