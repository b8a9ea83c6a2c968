//! Makes the one connection between two ranks, and picks their link. Nothing blocks.
//!
//! Either rank may dial, or both at once, at several addresses. On each new connection the dialer
//! says `Hello`, and is answered so. The higher rank keeps the first on which that has happened:
//!
//! | The connection is | It carries | The higher rank then |
//! |---|---|---|
//! | A Unix socket, if they can share memory | Each rank's segment, ahead of its `Hello` | Selects `shm` |
//! | QUIC | | Selects `quic`, or first makes a TCP connection in the same way and selects `tcp` |

use std::{
    collections::BTreeMap,
    io,
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use mio::{Registry, Token};

use super::{Message, dialer::Dialer, peers::PeerTable};
use crate::{
    error::{explain, is_out_of_files},
    links::{
        LinkKind::{self, Quic, Shm, Tcp},
        shm::{self, Memory, Segment},
    },
    sockets::{
        Connection, End, quic,
        system::{Acceptor, SystemSocket, connect_tcp},
    },
};

/// A rank in the table is known to listen. If it is slow to answer, more dialing only slows it more.
const ROUND_PAUSE: Duration = Duration::from_secs(10);

/// How many connections may wait to say who they are. A rank that is dropped for them dials again.
const MAX_STRANGERS: usize = 256;

/// How long a TCP connection is tried if there is another link, and if there is none.
const TCP_TRIAL: Duration = Duration::from_secs(1);
const TCP_LIMIT: Duration = Duration::from_secs(10);

/// How long a rank of this host may refuse to connect. That is time for its goodbye to spread.
const REFUSAL_LIMIT: Duration = Duration::from_millis(1500);

/// When to try again after this process had no descriptor to spare.
const SHORTAGE_RETRY: Duration = Duration::from_millis(2);

/// The sockets at which a rank accepts connections, beside its QUIC endpoint.
#[derive(Default)]
pub(crate) struct Acceptors {
    pub local: Option<Acceptor>,
    pub tcp: Option<Acceptor>,
}

/// What the data of a new connection travels on.
pub(super) enum Carrier {
    Shm(Segment),
    Quic(Arc<quic::Connection>),
    Tcp(SystemSocket),
}

pub(super) enum Outcome {
    Connected(usize, Connection, Carrier),
    /// The peer answered with this in place of connecting.
    Refused(usize, Message),
    /// The peer could not be reached in this time.
    Failed(usize, Duration),
}

pub(super) struct Connector {
    table: Arc<PeerTable>,
    endpoint: Arc<quic::Endpoint>,
    memory: Option<Arc<Memory>>,
    acceptors: Acceptors,
    /// The acceptors' token, once they are registered.
    accept_token: Option<Token>,
    is_shrunk: bool,
    /// Oldest first.
    candidates: BTreeMap<Token, Candidate>,
    attempts: BTreeMap<usize, Attempt>,
    /// How the system has refused this process a socket, and when first and last, with no
    /// connection made since.
    pub shortage: Option<(String, Instant, Instant)>,
    /// Whether something was put off for that.
    must_retry: bool,
}

/// A connection that is not yet a pair's.
struct Candidate {
    connection: Connection,
    /// The link that it would lead to; for QUIC, if not to TCP.
    kind: LinkKind,
    socket: Option<SystemSocket>,
    segment: Option<Segment>,
    /// Known from the start if this rank dialed, and otherwise from the `Hello`.
    peer: Option<usize>,
    has_sent_hello: bool,
    has_hello: bool,
}

/// This rank's part in connecting to one peer.
#[derive(Default)]
struct Attempt {
    candidates: Vec<Token>,
    dialing: Option<Dialing>,
    /// The QUIC connection that the higher rank has kept, while it dials TCP.
    kept: Option<Connection>,
    /// The TCP connection that the lower rank has accepted.
    tcp: Option<SystemSocket>,
}

struct Dialing {
    kind: LinkKind,
    dialer: Dialer,
    /// When to give up, and after how long that is.
    limit: Option<(Instant, Duration)>,
}

impl Connector {
    pub fn new(
        table: Arc<PeerTable>,
        endpoint: Arc<quic::Endpoint>,
        memory: Option<Arc<Memory>>,
        acceptors: Acceptors,
        is_shrunk: bool,
    ) -> Self {
        let (accept_token, candidates, attempts, shortage, must_retry) = Default::default();
        Self {
            table,
            endpoint,
            memory,
            acceptors,
            accept_token,
            is_shrunk,
            candidates,
            attempts,
            shortage,
            must_retry,
        }
    }

    /// Has the reactor dial `peer`.
    pub fn dial(&mut self, peer: usize) {
        let kind = if self.table.shares_memory(peer) == Some(false) { Quic } else { Shm };
        let dialing = self.dialing(peer, kind);
        self.attempts.entry(peer).or_default().dialing.get_or_insert(dialing);
        self.endpoint.reactor.wake();
    }

    /// Gives up on `peer`, whom `last_message` tells why.
    pub fn cancel(&mut self, peer: usize, last_message: Option<&Message>) {
        let Some(attempt) = self.attempts.remove(&peer) else { return };
        let candidates = attempt.candidates.iter().filter_map(|token| self.candidates.remove(token));
        let greeted = candidates.filter(|candidate| candidate.has_sent_hello && candidate.kind != Tcp);
        for connection in greeted.map(|candidate| candidate.connection).chain(attempt.kept) {
            if let Some(message) = last_message {
                connection.close_with(message);
            }
        }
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
        let Some(Dialing { kind, dialer, .. }) = self.attempts.get(&peer).and_then(|a| a.dialing.as_ref())
        else {
            return "it was to dial this rank, and UDP must be open for that".into();
        };
        let tried = match kind {
            Quic => dialer.to_string(),
            Shm => format!("tried its socket on this host ({})", dialer.last_answer()),
            Tcp => format!(
                "tried TCP at {} ({}); both TCP and UDP must be open between the hosts (ALLFOLD_PORT fixes the \
                 port of both)",
                dialer.addresses(),
                dialer.last_answer()
            ),
        };
        self.shortage.iter().fold(tried, |tried, (shortage, ..)| format!("{tried}; {shortage}"))
    }

    /// Accepts and dials what is due. Gives the candidates to advance, and the attempts that ended.
    pub fn poll(&mut self, ready: &[Token], registry: &Registry) -> (Vec<Token>, Vec<Outcome>) {
        let (now, reactor) = (Instant::now(), self.endpoint.reactor.clone());
        let must_retry = std::mem::take(&mut self.must_retry);
        let mut tokens = Vec::from_iter(self.candidates.keys().copied().filter(|_| must_retry));
        for quic in self.endpoint.accept() {
            tokens.push(self.add(Connection::over_quic(quic, &reactor), Quic, None, None));
        }
        if must_retry || self.accept_token.is_none_or(|token| ready.contains(&token)) {
            self.accept(registry, &mut tokens).unwrap_or_else(|error| self.note_shortage(&error));
        }
        let outcomes = self.peers().into_iter().filter_map(|peer| self.redial(peer, now, registry)).collect();
        (tokens, outcomes)
    }

    pub fn owns(&self, token: Token) -> bool {
        self.candidates.contains_key(&token)
    }

    /// Reads what has come on a candidate. `refusal` gives what to answer a peer that may not connect.
    pub fn advance(&mut self, token: Token, refusal: impl Fn(usize) -> Option<Message>) -> Option<Outcome> {
        let mut candidate = self.candidates.remove(&token)?;
        let end = loop {
            match (self.next_message(&mut candidate), candidate.peer) {
                (Ok(None), _) => {
                    self.candidates.insert(token, candidate);
                    return None;
                }
                (Ok(Some(Message::Hello { rank, token: proof })), dialed)
                    if dialed.is_none_or(|peer| peer == rank)
                        && !candidate.has_hello
                        && self.table.is_proof(rank, candidate.kind, &proof) =>
                {
                    (candidate.peer, candidate.has_hello) = (Some(rank), true);
                    if let Some(message) = refusal(rank) {
                        self.refuse(candidate, &message);
                        return None;
                    } else if self.table.get(rank).link_kind.get().is_some() {
                        break End::HungUp;
                    } else if let Err(end) = self.greet(&mut candidate, rank) {
                        break end;
                    }
                    let attempt = self.attempts.entry(rank).or_default();
                    attempt.candidates.extend(dialed.is_none().then_some(token));
                    if rank < self.table.rank {
                        return self.select(rank, candidate);
                    } else if candidate.kind == Tcp {
                        attempt.tcp = candidate.socket;
                        return None;
                    }
                }
                (Ok(Some(Message::Select(kind))), Some(peer)) if candidate.has_hello => {
                    let tcp = self.attempts.get_mut(&peer).and_then(|attempt| attempt.tcp.take());
                    let carrier = match kind {
                        Shm => candidate.segment.take().map(Carrier::Shm),
                        Quic => candidate.connection.quic.clone().map(Carrier::Quic),
                        Tcp => tcp.map(Carrier::Tcp),
                    };
                    let Some(carrier) = carrier else { break End::Broke(format!("it selected {kind}")) };
                    self.cancel(peer, None);
                    return Some(Outcome::Connected(peer, candidate.connection, carrier));
                }
                (Ok(Some(message @ (Message::Gone | Message::Lost(..)))), Some(peer))
                    if candidate.kind != Tcp =>
                {
                    return Some(Outcome::Refused(peer, message));
                }
                (Ok(Some(_)), _) => break End::Broke("it is another program".into()),
                (Err(end), _) => break end,
            }
        };
        self.forget(candidate.peer?, token, end);
        None
    }

    /// Says `Hello` if this rank dialed, and gives the next message.
    fn next_message(&mut self, candidate: &mut Candidate) -> Result<Option<Message>, End> {
        if let Some(peer) = candidate.peer
            && candidate.connection.quic.as_ref().is_none_or(|quic| quic.is_authenticated())
        {
            self.greet(candidate, peer)?;
        }
        if let (Shm, None, Some(socket), Some(memory)) =
            (candidate.kind, &candidate.segment, &candidate.socket, &self.memory)
        {
            match memory.receive_segment(socket) {
                Ok(Some(segment)) => candidate.segment = Some(segment),
                Ok(None) => return Ok(None),
                Err(error) if is_out_of_files(&error) => {
                    self.note_shortage(&error);
                    return Ok(None);
                }
                Err(error) => return Err(End::Failed(error.to_string())),
            }
        }
        candidate.connection.receive()
    }

    /// Says `Hello`, unless that is done.
    fn greet(&self, candidate: &mut Candidate, peer: usize) -> Result<(), End> {
        if !candidate.has_sent_hello {
            self.send_segment(candidate).map_err(|error| End::Failed(explain(&error)))?;
            let (rank, kind) = (self.table.rank, candidate.kind);
            candidate.connection.send(&Message::Hello { rank, token: self.table.token(rank, peer, kind) });
            candidate.has_sent_hello = true;
        }
        Ok(())
    }

    fn send_segment(&self, candidate: &Candidate) -> io::Result<()> {
        match (candidate.kind, &candidate.socket, &self.memory) {
            (Shm, Some(socket), Some(memory)) if !candidate.has_sent_hello => memory.send_segment(socket),
            _ => Ok(()),
        }
    }

    fn refuse(&self, candidate: Candidate, message: &Message) {
        if candidate.kind != Tcp && self.send_segment(&candidate).is_ok() {
            candidate.connection.close_with(message);
        }
    }

    /// What the higher rank does with a connection on which both have said `Hello`.
    fn select(&mut self, peer: usize, candidate: Candidate) -> Option<Outcome> {
        let kept = self.attempts.get_mut(&peer).and_then(|attempt| attempt.kept.take());
        let links = self.table.socket_links(peer);
        let (connection, carrier) = match (candidate.kind, kept) {
            (Tcp, kept) => (kept?, Carrier::Tcp(candidate.socket?)),
            (_, Some(kept)) => {
                self.attempts.entry(peer).or_default().kept = Some(kept);
                return None;
            }
            (Shm, None) => (candidate.connection, Carrier::Shm(candidate.segment?)),
            (Quic, None) if links.first() == Some(&Tcp) => {
                let mut address = candidate.connection.quic.as_ref()?.remote_address();
                address.set_port(self.table.get(peer).info.tcp_port);
                let limit = if links.len() > 1 { TCP_TRIAL } else { TCP_LIMIT };
                let dialer = Dialer::new(vec![address], ROUND_PAUSE);
                let dialing =
                    Some(Dialing { kind: Tcp, dialer, limit: Some((Instant::now() + limit, limit)) });
                self.cancel(peer, None);
                self.attempts.insert(
                    peer,
                    Attempt { dialing, kept: Some(candidate.connection), ..Attempt::default() },
                );
                self.endpoint.reactor.wake();
                return None;
            }
            (Quic, None) => {
                let quic = candidate.connection.quic.clone()?;
                (candidate.connection, Carrier::Quic(quic))
            }
        };
        Some(self.finish(peer, connection, carrier))
    }

    fn finish(&mut self, peer: usize, connection: Connection, carrier: Carrier) -> Outcome {
        connection.send(&Message::Select(carrier.kind()));
        self.cancel(peer, None);
        Outcome::Connected(peer, connection, carrier)
    }

    /// Takes in that a candidate has ended.
    fn forget(&mut self, peer: usize, token: Token, end: End) {
        let Some(attempt) = self.attempts.get_mut(&peer) else { return };
        attempt.candidates.retain(|&other| other != token);
        match &mut attempt.dialing {
            Some(dialing) => dialing.dialer.failed(end),
            None if attempt.candidates.is_empty() => drop(self.attempts.remove(&peer)),
            None => {}
        }
        self.endpoint.reactor.wake();
    }

    fn dialing(&self, peer: usize, kind: LinkKind) -> Dialing {
        let mut addresses = self.table.get(peer).info.contact.addresses.clone();
        // A Unix socket has one name.
        addresses.truncate(if kind == Shm { 1 } else { usize::MAX });
        Dialing { kind, dialer: Dialer::new(addresses, ROUND_PAUSE), limit: None }
    }

    /// Dials `peer` if that is due, or gives up.
    fn redial(&mut self, peer: usize, now: Instant, registry: &Registry) -> Option<Outcome> {
        let is_answered =
            self.candidates_of(peer).any(|candidate| candidate.has_hello || candidate.kind == Shm);
        let attempt = self.attempts.get_mut(&peer).filter(|_| !is_answered)?;
        let Dialing { kind, dialer, limit } = attempt.dialing.as_mut()?;
        if let Some((_, time)) = limit.filter(|(end, _)| *end <= now) {
            let quic = attempt.kept.as_ref().and_then(|kept| kept.quic.clone());
            return Some(match quic.filter(|_| self.table.socket_links(peer).contains(&Quic)) {
                Some(quic) => {
                    let kept = attempt.kept.take()?;
                    self.finish(peer, kept, Carrier::Quic(quic))
                }
                None => Outcome::Failed(peer, time),
            });
        }
        let (kind, address) = (*kind, dialer.next(now));
        self.endpoint.reactor.wake_by(limit.map_or(dialer.due, |(end, _)| end.min(dialer.due)));
        match self.connect(peer, kind, address?, registry) {
            Ok(Some(token)) => {
                self.attempts.get_mut(&peer)?.candidates.push(token);
                self.endpoint.reactor.signal(token);
            }
            Ok(None) if kind == Shm => self.not_on_this_host(peer, now),
            Ok(None) => {}
            Err(error) => {
                if is_out_of_files(&error) {
                    self.note_shortage(&error);
                }
                self.forget(peer, Token(0), End::Failed(explain(&error)));
            }
        }
        None
    }

    fn not_on_this_host(&mut self, peer: usize, now: Instant) {
        let is_elsewhere =
            self.table.shares_memory(peer).is_none() && !self.table.socket_links(peer).is_empty();
        let over_quic = self.dialing(peer, Quic);
        if let Some(dialing) = self.attempts.get_mut(&peer).and_then(|attempt| attempt.dialing.as_mut()) {
            if is_elsewhere {
                *dialing = over_quic;
            } else {
                dialing.limit.get_or_insert((now + REFUSAL_LIMIT, REFUSAL_LIMIT));
                dialing.dialer.failed(End::Failed("it is gone, or shares no memory with this rank".into()));
            }
        }
        self.endpoint.reactor.wake();
    }

    fn connect(
        &mut self,
        peer: usize,
        kind: LinkKind,
        address: SocketAddr,
        registry: &Registry,
    ) -> io::Result<Option<Token>> {
        let id = self.table.get(peer).info.contact.id;
        let socket = match kind {
            Shm => shm::connect(id)?,
            Tcp => Some(connect_tcp(address, self.is_shrunk)?),
            Quic => {
                let connection = self.endpoint.dial(address, id);
                let connection = connection.map(|quic| Connection::over_quic(quic, &self.endpoint.reactor));
                return Ok(connection.map(|connection| self.add(connection, Quic, None, Some(peer))));
            }
        };
        socket.map(|socket| self.add_socket(socket, kind, Some(peer), registry)).transpose()
    }

    fn accept(&mut self, registry: &Registry, tokens: &mut Vec<Token>) -> io::Result<()> {
        if self.accept_token.is_none() {
            let token = *self.accept_token.insert(self.endpoint.reactor.token());
            for acceptor in self.acceptors.local.iter_mut().chain(&mut self.acceptors.tcp) {
                acceptor.register(registry, token)?;
            }
        }
        // One of each at a time, so that those who hang up at once hold no descriptors meanwhile.
        let local = self.acceptors.local.as_ref().map_or(Ok(None), shm::accept)?;
        let tcp = self.acceptors.tcp.as_ref().map_or(Ok(None), Acceptor::accept);
        for (kind, socket) in [(Shm, Ok(local)), (Tcp, tcp)] {
            if let Some(socket) = socket? {
                tokens.push(self.add_socket(socket, kind, None, registry)?);
                self.accept_token.iter().for_each(|&token| self.endpoint.reactor.signal(token));
            }
        }
        Ok(())
    }

    fn add_socket(
        &mut self,
        socket: socket2::Socket,
        kind: LinkKind,
        peer: Option<usize>,
        registry: &Registry,
    ) -> io::Result<Token> {
        let token = self.endpoint.reactor.token();
        let socket = SystemSocket::new(socket, registry, token)?;
        let connection = Connection::over(socket.clone(), token, &self.endpoint.reactor);
        Ok(self.add(connection, kind, Some(socket), peer))
    }

    fn add(
        &mut self,
        connection: Connection,
        kind: LinkKind,
        socket: Option<SystemSocket>,
        peer: Option<usize>,
    ) -> Token {
        if self.candidates.len() >= MAX_STRANGERS && self.strangers().nth(MAX_STRANGERS - 1).is_some() {
            self.drop_a_stranger();
        }
        let token = connection.token;
        let candidate = Candidate {
            connection,
            kind,
            socket,
            segment: None,
            peer,
            has_sent_hello: false,
            has_hello: false,
        };
        self.candidates.insert(token, candidate);
        token
    }

    fn candidates_of(&self, peer: usize) -> impl Iterator<Item = &Candidate> {
        let tokens = self.attempts.get(&peer).into_iter().flat_map(|attempt| &attempt.candidates);
        tokens.filter_map(|token| self.candidates.get(token))
    }

    /// The TCP connections that have not said who they are, oldest first. Anyone can make those.
    fn strangers(&self) -> impl Iterator<Item = Token> {
        self.candidates.iter().filter(|(_, c)| c.kind == Tcp && c.peer.is_none()).map(|(&token, _)| token)
    }

    fn drop_a_stranger(&mut self) {
        let oldest = self.strangers().next();
        oldest.and_then(|token| self.candidates.remove(&token));
    }

    fn note_shortage(&mut self, error: &io::Error) {
        let (now, rank) = (Instant::now(), self.table.rank);
        let text = format!("rank {rank} cannot connect: {}", explain(error));
        self.shortage.get_or_insert((text, now, now)).2 = now;
        self.must_retry = true;
        self.drop_a_stranger();
        self.endpoint.reactor.wake_by(now + SHORTAGE_RETRY);
    }
}

impl Carrier {
    pub fn kind(&self) -> LinkKind {
        match self {
            Self::Shm(_) => Shm,
            Self::Quic(_) => Quic,
            Self::Tcp(_) => Tcp,
        }
    }
}
