//! The connections between rank 0 and the others during set-up, and the wait for them.

use std::{
    collections::{BTreeMap, VecDeque},
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use mio::Token;

use super::{
    failed,
    message::{Message, Version},
};
use crate::{
    Config, DEFAULT_LIVENESS, DEFAULT_TIMEOUT, Result, TransportError,
    control::{
        check_interval,
        heartbeat::{Heartbeat, Verdict},
        host::Process,
    },
    sockets::{Connection, End, ProtocolId, Seconds, quic},
};

/// The longest wait between two looks at the interrupt.
const INTERRUPT_INTERVAL: Duration = Duration::from_millis(50);

/// How long a failed rank stays to pass on the cause.
const ABORT_TIMEOUT: Duration = Duration::from_millis(250);

pub(super) enum Input {
    /// The peer has proved that it holds the secret.
    Authenticated,
    Message(Message),
    /// A connection has ended on which no rank had introduced itself.
    Ended(End),
}

pub(super) struct Sessions<'a> {
    pub config: &'a Config,
    pub rank: usize,
    pub endpoint: &'a Arc<quic::Endpoint>,
    /// Whether incoming connections are for set-up, and not for the control plane.
    pub is_accepting: bool,
    process: Process,
    started: Instant,
    last_check: Instant,
    open: BTreeMap<Token, Session>,
    inputs: VecDeque<(Token, Input)>,
    /// The rank that ended set-up and its reason, if it was another.
    abort: Option<(usize, String)>,
}

struct Session {
    connection: Connection,
    quic: Arc<quic::Connection>,
    is_authenticated: bool,
    has_version: bool,
    has_ended: bool,
    /// The rank that has introduced itself, by name.
    member: Option<(String, Process)>,
    heartbeat: Heartbeat,
}

impl<'a> Sessions<'a> {
    pub fn new(
        config: &'a Config,
        rank: usize,
        endpoint: &'a Arc<quic::Endpoint>,
        process: Process,
        started: Instant,
    ) -> Self {
        let (is_accepting, open, inputs, abort) = Default::default();
        Self {
            config,
            rank,
            endpoint,
            is_accepting,
            process,
            started,
            last_check: started,
            open,
            inputs,
            abort,
        }
    }

    /// Keys TLS from the given secret, or else from `otherwise`, and accepts connections as `id`.
    pub fn set_identity(&self, otherwise: &str, id: ProtocolId) -> Result<()> {
        let outcome = self.endpoint.set_identity(self.config.secret.as_deref().unwrap_or(otherwise), id);
        outcome.map_err(|error| failed(format!("cannot set up TLS: {error}")))
    }

    pub fn add(&mut self, quic: Arc<quic::Connection>) {
        let connection = Connection::over_quic(quic.clone(), &self.endpoint.reactor);
        let (is_authenticated, has_version, has_ended, member, heartbeat) = Default::default();
        let session =
            Session { connection, quic, is_authenticated, has_version, has_ended, member, heartbeat };
        self.open.insert(session.connection.token, session);
    }

    /// Hangs up on the connections that fail `keep`, and ignores what they have said.
    pub fn retain(&mut self, keep: impl Fn(Token) -> bool) {
        self.open.retain(|&token, _| keep(token));
    }

    /// Takes the other end of `token` for a rank called `name`, whose end then fails set-up.
    pub fn admit(&mut self, token: Token, name: String, process: Process) {
        self.open.entry(token).and_modify(|session| session.member = Some((name, process)));
    }

    /// Where the packets of a connection that has just given an input come from.
    pub fn address(&self, token: Token) -> SocketAddr {
        self.open[&token].quic.remote_address()
    }

    pub fn send(&self, token: Token, message: &Message) {
        self.open.get(&token).inspect(|session| session.connection.send(message));
    }

    pub fn send_to_all(&self, message: &Message) {
        let greeted = self.open.values().filter(|session| session.is_authenticated);
        greeted.for_each(|session| session.connection.send(message));
    }

    /// Once the time is up, how much there was, as in `within 5 s`.
    pub fn expired(&self) -> Option<String> {
        let timeout = self.config.timeout.unwrap_or(DEFAULT_TIMEOUT);
        (self.started.elapsed() >= timeout)
            .then(|| format!("within {} ({})", Seconds(timeout), self.config.timeout_name()))
    }

    /// The next input, if any comes by `wake` or before the reactor has other news.
    pub fn next(
        &mut self,
        wake: Option<Instant>,
        has_news: impl FnOnce() -> bool,
    ) -> Result<Option<(Token, Input)>> {
        if self.config.interrupt.as_ref().is_some_and(|interrupt| interrupt()) {
            return Err(failed("set-up was interrupted"));
        }
        if self.inputs.is_empty() {
            let left = wake.map_or(INTERRUPT_INTERVAL, |wake| wake.saturating_duration_since(Instant::now()));
            let (bell, mut outcome) = (self.endpoint.reactor.has_run.clone(), Ok(()));
            bell.sleep_unless(left.min(INTERRUPT_INTERVAL), || {
                outcome = self.read_all();
                outcome.is_err() || !self.inputs.is_empty() || has_news()
            });
            outcome?;
        }
        while let Some((token, input)) = self.inputs.pop_front() {
            let Some(session) = self.open.get(&token) else { continue };
            match (&input, &session.member) {
                (Input::Message(Message::Abort(rank, reason)), _) => {
                    self.abort = Some((*rank, reason.clone()));
                    return Err(failed(format!("rank {rank} ended set-up: {reason}")));
                }
                (Input::Ended(end), Some((name, _))) => {
                    return Err(failed(format!("during set-up, {name} {end}")));
                }
                (Input::Ended(_), None) => drop(self.open.remove(&token)),
                _ => {}
            }
            return Ok(Some((token, input)));
        }
        Ok(None)
    }

    /// Waits at most `timeout` until every peer has hung up, which shows that it has all that was sent.
    pub fn linger(&mut self, timeout: Duration) {
        let (started, bell) = (Instant::now(), self.endpoint.reactor.has_run.clone());
        self.is_accepting = false;
        self.open.retain(|_, session| session.is_authenticated);
        let mut are_gone = || {
            let _ = self.read_all();
            self.open.values().all(|session| session.has_ended)
        };
        while !are_gone()
            && let Some(left) = timeout.checked_sub(started.elapsed())
        {
            bell.sleep_unless(left.min(INTERRUPT_INTERVAL), &mut are_gone);
        }
    }

    /// Tells everyone the first cause of the failure.
    pub fn abort(&mut self, error: &TransportError) {
        let (rank, reason) = self.abort.take().unwrap_or_else(|| (self.rank, error.to_string()));
        // Rank 0 passes it on, and the others have nobody to pass it to.
        if rank == self.rank || self.rank == 0 {
            self.send_to_all(&Message::Abort(rank, reason));
            self.linger(ABORT_TIMEOUT);
        }
    }

    fn read_all(&mut self) -> Result<()> {
        if self.is_accepting {
            self.endpoint.accept().into_iter().for_each(|quic| self.add(quic));
        }
        let (liveness, elapsed) =
            (self.config.liveness.unwrap_or(DEFAULT_LIVENESS), self.last_check.elapsed());
        let is_check_due = elapsed >= check_interval(liveness);
        if is_check_due {
            self.last_check = Instant::now();
        }
        for (&token, session) in self.open.iter_mut().filter(|(_, session)| !session.has_ended) {
            let end = is_check_due.then(|| session.check(&self.process, elapsed, liveness)).flatten();
            if end.is_some() {
                // Its last words may be a cause.
                self.endpoint.catch_up();
            }
            while let Some(input) = session.read(self.rank)?.or(end.clone().map(Input::Ended)) {
                session.has_ended = matches!(input, Input::Ended(_));
                self.inputs.push_back((token, input));
                if session.has_ended {
                    break;
                }
            }
        }
        Ok(())
    }
}

impl Session {
    fn read(&mut self, rank: usize) -> Result<Option<Input>> {
        if !self.is_authenticated && self.quic.is_authenticated() {
            self.is_authenticated = true;
            self.connection.send(&Version::ours());
            return Ok(Some(Input::Authenticated));
        }
        if !self.has_version {
            match self.connection.receive() {
                Ok(Some(theirs)) => check_version(rank, self.quic.remote_address(), &theirs)?,
                Ok(None) => return Ok(None),
                Err(end) => return Ok(Some(Input::Ended(end))),
            }
            self.has_version = true;
            // The handshake may have ended since the look above.
            return self.read(rank);
        }
        Ok(self
            .connection
            .receive()
            .map_or_else(|end| Some(Input::Ended(end)), |next| next.map(Input::Message)))
    }

    /// How the member has ended, if it has.
    fn check(&mut self, own: &Process, elapsed: Duration, liveness: Duration) -> Option<End> {
        if own.has_seen_exit_of(&self.member.as_ref()?.1) {
            return Some(End::Exited);
        }
        match self.heartbeat.check(self.connection.heard(), elapsed, liveness) {
            Verdict::Silent => return Some(End::Silent(liveness)),
            Verdict::Quiet => self.quic.ping(),
            Verdict::Alive => {}
        }
        None
    }
}

fn check_version(rank: usize, address: SocketAddr, theirs: &Version) -> Result<()> {
    let show = |version: &Version| format!("allfold {:.40} (wire version {})", version.release, version.wire);
    if theirs.wire == Version::ours().wire {
        return Ok(());
    }
    let (ours, theirs) = (show(&Version::ours()), show(theirs));
    Err(failed(format!(
        "incompatible versions: rank {rank} runs {ours} but the rank at {address} runs {theirs}"
    )))
}
