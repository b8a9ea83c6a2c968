//! A process's connections at the bootstrap address, and what their other ends have said.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use mio::Token;

use super::{
    message::{Message, Request, Welcome},
    server::Server,
};
use crate::{
    Config, DEFAULT_LIVENESS, Result, TransportError,
    bootstrap::{
        failed,
        joiner::QUIC_HEAD_START,
        message::Message::Admission,
        root::{PEERS_PER_MESSAGE, add_seen_address},
        session::{Input, Session},
    },
    control::{check_interval, dialer::Dialer, host::Process},
    error::explain,
    sockets::{Connection, End, Protocol, ProtocolId},
};

/// How long a dial may go unanswered. A later one has begun by then.
const DIAL_LIMIT: Duration = Duration::from_secs(3);

pub(super) struct Agent {
    /// Before `server`, so that they hang up while its sockets are open.
    pub peers: BTreeMap<Token, Peer>,
    pub server: Server,
    pub own: Request,
    pub status: Status,
    /// Set while this process wants a connection to the server.
    pub dialer: Option<Dialer>,
    /// Why this process cannot be admitted where it has dialed.
    pub refusal: Option<TransportError>,
    pub liveness: Duration,
    last_check: Instant,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Status {
    Waiting,
    /// It still waits, and has met a member.
    HasMetJob,
    Member,
}

pub(super) struct Peer {
    session: Session,
    pub is_dialed: bool,
    since: Instant,
    /// Its request, until that is answered.
    pub request: Option<Request>,
    pub has_met_job: bool,
    /// Its id, once it has said that it is a member.
    pub member: Option<ProtocolId>,
    /// As much of a welcome as it has sent.
    pub welcome: Option<Welcome>,
}

impl Agent {
    pub fn new(config: &Config, server: Server, own: Request) -> Self {
        let (peers, dialer, refusal) = Default::default();
        let (status, liveness) = (Status::Waiting, config.liveness.unwrap_or(DEFAULT_LIVENESS));
        Self { peers, server, own, status, dialer, refusal, liveness, last_check: Instant::now() }
    }

    /// Tells every connection of a new status.
    pub fn set_status(&mut self, status: Status) {
        if std::mem::replace(&mut self.status, status) != status {
            self.peers
                .values()
                .filter(|peer| peer.is_open())
                .for_each(|peer| peer.introduce(&self.own, status));
        }
    }

    /// The connection that this process has dialed, once it is answered.
    pub fn answer(&self) -> Option<&Peer> {
        self.peers.values().find(|peer| peer.is_dialed && peer.is_open())
    }

    /// Starts to dial the server anew, every `pause` until it answers.
    pub fn dial(&mut self, pause: Duration) {
        self.hang_up();
        let Some(target) = &self.server.target else { return };
        let has_tcp = self.own.join.info.links.iter().any(|kind| kind.is_over_tcp());
        let ways = [(Protocol::Quic, Duration::ZERO), (Protocol::Tls, QUIC_HEAD_START)];
        let add = |dialer: Dialer, &(protocol, delay)| {
            dialer.with(protocol, target.addresses.clone(), delay, pause..=pause)
        };
        self.dialer = Some(ways[..1 + usize::from(has_tcp)].iter().fold(Dialer::default(), add));
    }

    /// Ends the connection to the server, and the attempts at one.
    pub fn hang_up(&mut self) {
        self.dialer = None;
        self.peers.retain(|_, peer| !peer.is_dialed);
    }

    /// [`Server::bind`], unless a new endpoint would end a connection. Tells whether this took the port.
    pub fn bind(&mut self, takes_over: bool) -> Result<bool> {
        if !self.server.has_port() && self.peers.values().any(Peer::is_open)
            || !self.server.bind(takes_over)?
        {
            return Ok(false);
        }
        self.peers.clear();
        self.dialer.iter_mut().for_each(|dialer| dialer.hurry(Protocol::Quic));
        Ok(true)
    }

    /// Sends and receives, and waits at most `longest` if nothing has come and the caller has no news either.
    pub fn exchange(&mut self, longest: Duration, has_news: impl FnOnce() -> bool) {
        self.redial();
        let due = self.dialer.as_ref().filter(|_| self.answer().is_none()).and_then(Dialer::due);
        let longest = due.map_or(longest, |due| due.saturating_duration_since(Instant::now()).min(longest));
        self.server.endpoint.reactor.has_run.clone().sleep_unless(longest, || self.read_all() || has_news());
    }

    /// Grants the requests of those whom `welcome` lists.
    pub fn send_welcome(&mut self, welcome: &Welcome, is_present: impl Fn(usize) -> bool) {
        for peer in self.peers.values_mut() {
            if peer
                .request
                .take_if(|request| welcome.rank_of(request.id()).is_some_and(&is_present))
                .is_some()
            {
                peer.send(Message::Welcome(welcome.roster.clone(), welcome.job.clone()));
                welcome
                    .entries
                    .chunks(PEERS_PER_MESSAGE)
                    .for_each(|part| peer.send(Message::Entries(part.to_vec())));
            }
        }
    }

    /// Refuses the requests of those that could not be in a job with this process.
    pub fn refuse_misfits(&mut self) {
        for peer in self.peers.values_mut() {
            if let Some(reason) = peer.request.as_ref().and_then(|request| self.own.objection_to(request)) {
                peer.request = None;
                peer.send(Message::Refusal(reason));
            }
        }
    }

    fn redial(&mut self) {
        let is_answered = self.answer().is_some();
        self.peers.retain(|_, peer| match (peer.process(), peer.is_dialed && !peer.is_open()) {
            (Some(_), _) => true,
            (None, true) => !is_answered && peer.since.elapsed() < DIAL_LIMIT,
            // Heartbeats begin only with the introduction.
            (None, false) => peer.since.elapsed() < self.liveness.max(DIAL_LIMIT),
        });
        let (Some(dialer), Some(target), false) = (&mut self.dialer, &self.server.target, is_answered) else {
            return;
        };
        let Some((protocol, address)) = dialer.next(Instant::now()) else { return };
        match self.server.endpoint.dial(protocol, address, target.id, false) {
            Ok(connection) => self.peers.extend(connection.map(|it| (it.token, Peer::new(it, true)))),
            Err(error) => dialer.failed(protocol, End::Failed(explain(&error))),
        }
    }

    /// Tells whether anything has come.
    fn read_all(&mut self) -> bool {
        self.peers
            .extend(self.server.endpoint.accept().into_iter().map(|it| (it.token, Peer::new(it, false))));
        let elapsed =
            Some(self.last_check.elapsed()).filter(|elapsed| *elapsed >= check_interval(self.liveness));
        if elapsed.is_some() {
            self.last_check = Instant::now();
        }
        let (Self { peers, server, own, status, liveness, dialer, refusal, .. }, mut has_news) =
            (self, false);
        peers.retain(|_, peer| {
            let ending =
                elapsed.and_then(|elapsed| peer.session.check(&own.join.info.process, elapsed, *liveness));
            loop {
                let input = peer.session.read("this process");
                has_news |= !matches!(input, Ok(None)) || ending.is_some();
                let error = match input {
                    Ok(None) => return ending.is_none(),
                    Ok(Some(Input::Greeted)) => {
                        peer.introduce(own, *status);
                        continue;
                    }
                    Ok(Some(Input::Message(Admission(Message::Refusal(reason))))) => {
                        *refusal = Some(failed(format!("the job refuses this process: {reason}")));
                        return false;
                    }
                    Ok(Some(Input::Message(Admission(message)))) => {
                        peer.record(message, own);
                        continue;
                    }
                    Ok(Some(Input::Message(_))) => None,
                    Ok(Some(Input::Ended(_, End::WrongSecret))) if !server.is_secret_posted => Some(failed(
                        "wrong secret: ALLFOLD_SECRET is not that of the process at the job's address",
                    )),
                    Ok(Some(Input::Ended(protocol, end))) => {
                        dialer
                            .iter_mut()
                            .filter(|_| peer.is_dialed)
                            .for_each(|it| it.failed(protocol, end.clone()));
                        None
                    }
                    Err(other_version) => Some(other_version),
                };
                *refusal = refusal.take().or(error.filter(|_| peer.is_dialed));
                return false;
            }
        });
        has_news
    }
}

impl Peer {
    fn new(connection: Connection, is_dialed: bool) -> Self {
        let (request, has_met_job, member, welcome) = Default::default();
        Self {
            session: Session::new(connection),
            is_dialed,
            since: Instant::now(),
            request,
            has_met_job,
            member,
            welcome,
        }
    }

    /// Whether both ends have proved that they hold the secret.
    pub fn is_open(&self) -> bool {
        self.session.has_version
    }

    /// Its process, once it has introduced itself.
    pub fn process(&self) -> Option<Process> {
        self.session.member.as_ref().map(|(_, process)| *process)
    }

    pub fn is_over_tcp(&self) -> bool {
        self.session.connection.protocol() == Protocol::Tls
    }

    fn send(&self, message: Message) {
        self.session.connection.send(&Admission(message));
    }

    fn introduce(&self, own: &Request, status: Status) {
        if status == Status::HasMetJob {
            self.send(Message::HasMetJob);
        }
        self.send(match status {
            Status::Member => Message::Member(own.id(), own.join.info.process),
            _ => Message::Request(Box::new(own.clone())),
        });
    }

    fn record(&mut self, message: Message, own: &Request) {
        let session = &mut self.session;
        match message {
            // A process may repeat its request while the answer is on its way.
            Message::Request(mut request) if session.member.is_none() => {
                session.member = Some((String::new(), request.join.info.process.verified()));
                let port = request.join.info.contact.addresses.first().map_or(0, |address| address.port());
                session.address.inspect(|seen| add_seen_address(&mut request.join, (seen.ip(), port).into()));
                let is_afar = request.join.info.host != own.join.info.host;
                request.round_trip = session.connection.round_trip().filter(|_| is_afar).unwrap_or_default();
                self.request = Some(*request);
            }
            Message::Request(_) | Message::Refusal(_) => {}
            Message::HasMetJob => self.has_met_job = true,
            Message::Member(id, process) => {
                session.member = Some((String::new(), process.verified()));
                (self.member, self.request) = (Some(id), None);
            }
            Message::Welcome(roster, job) => {
                self.welcome = Some(Welcome { roster, job, entries: Vec::new() })
            }
            Message::Entries(entries) => {
                let has_room =
                    |it: &&mut Welcome| it.entries.len() + entries.len() <= it.roster.members.len();
                if let Some(welcome) = self.welcome.as_mut().filter(has_room) {
                    welcome.entries.extend(entries);
                }
            }
        }
    }
}
