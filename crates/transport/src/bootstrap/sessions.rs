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
    message::Message,
    session::{Input, Session},
};
use crate::{
    Config, DEFAULT_LIVENESS, Result, TransportError,
    control::{check_interval, host::Process, peers::MAX_ADDRESSES},
    sockets::{Connection, Endpoint, Protocol, ProtocolId},
};

/// The longest wait between two looks at the interrupt.
pub(crate) const INTERRUPT_INTERVAL: Duration = Duration::from_millis(50);

/// How long a failed rank stays to pass on the cause.
const ABORT_TIMEOUT: Duration = Duration::from_millis(250);

/// How many of its dials over TCP a rank keeps waiting. The system would never give one up.
const MAX_TCP_DIALS: usize = 2 * MAX_ADDRESSES;

pub(super) struct Sessions<'a> {
    pub config: &'a Config,
    pub rank: usize,
    pub endpoint: &'a Arc<Endpoint>,
    /// Whether incoming connections are for set-up, and not for the control plane.
    pub is_accepting: bool,
    /// Whether the error that ends this attempt asks for another, which listens widely.
    pub must_restart: bool,
    process: Process,
    started: Instant,
    last_check: Instant,
    open: BTreeMap<Token, Session>,
    inputs: VecDeque<(Token, Input)>,
    /// The rank that ended set-up and its reason, if it was another.
    abort: Option<(usize, String)>,
}

impl<'a> Sessions<'a> {
    pub fn new(
        config: &'a Config,
        rank: usize,
        endpoint: &'a Arc<Endpoint>,
        process: Process,
        started: Instant,
    ) -> Self {
        let (is_accepting, must_restart, open, inputs, abort) = Default::default();
        Self {
            config,
            rank,
            endpoint,
            is_accepting,
            must_restart,
            process,
            started,
            last_check: Instant::now(),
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

    pub fn add(&mut self, connection: Connection) {
        let is_waiting = |session: &Session| session.address.is_none() && session.connection.quic().is_none();
        if self.rank != 0
            && let Some((&oldest, _)) =
                self.open.iter().rev().filter(|(_, s)| is_waiting(s)).nth(MAX_TCP_DIALS)
        {
            self.open.remove(&oldest);
        }
        self.open.insert(connection.token, Session::new(connection));
    }

    /// Hangs up on the connections that fail `keep`, and ignores what they have said.
    pub fn retain(&mut self, keep: impl Fn(Token) -> bool) {
        self.open.retain(|&token, _| keep(token));
    }

    /// Takes the other end of `token` for a rank called `name`, whose end then fails set-up.
    pub fn admit(&mut self, token: Token, name: String, process: Process) {
        self.open.entry(token).and_modify(|session| session.member = Some((name, process.verified())));
    }

    /// Where the packets of a connection that has just given an input come from.
    pub fn address(&self, token: Token) -> SocketAddr {
        self.open[&token].address.expect("it is authenticated")
    }

    /// What carries a connection that is open.
    pub fn protocol(&self, token: Token) -> Option<Protocol> {
        self.open.get(&token).map(|session| session.connection.protocol())
    }

    pub fn round_trip(&self, token: Token) -> Option<Duration> {
        self.open.get(&token)?.connection.round_trip()
    }

    /// Whether a rank has come over TLS, as it does only where QUIC got no answer.
    pub fn has_member_over_tls(&self) -> bool {
        self.open.values().any(|session| session.member.is_some() && session.connection.quic().is_none())
    }

    pub fn send(&self, token: Token, message: &Message) {
        self.open.get(&token).inspect(|session| session.connection.send(message));
    }

    pub fn send_to_all(&self, message: &Message) {
        let greeted = self.open.values().filter(|session| session.address.is_some());
        greeted.for_each(|session| session.connection.send(message));
    }

    /// See [`Config::expired`].
    pub fn expired(&self) -> Option<String> {
        self.config.expired(self.started)
    }

    /// The next input, if any comes by `wake` or before the reactor has other news.
    pub fn next(
        &mut self,
        wake: Option<Instant>,
        has_news: impl FnOnce() -> bool,
    ) -> Result<Option<(Token, Input)>> {
        self.config.check_interrupt()?;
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
                (Input::Message(Message::Restart), _) if self.rank != 0 => return Err(self.restart()),
                (Input::Ended(_, end), Some((name, _))) => {
                    return Err(failed(format!("during set-up, {name} {end}")));
                }
                (Input::Ended(..), None) => drop(self.open.remove(&token)),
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
        self.open.retain(|_, session| session.address.is_some());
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

    /// The error that ends this attempt for another.
    pub fn restart(&mut self) -> TransportError {
        self.must_restart = true;
        failed("rank 0 listened only on loopback, but a rank is on another host")
    }

    /// Tells everyone the first cause of the failure.
    pub fn abort(&mut self, error: &TransportError) {
        let (rank, reason) = self.abort.take().unwrap_or_else(|| (self.rank, error.to_string()));
        // Rank 0 passes it on, and the others have nobody to pass it to.
        if self.rank == 0 || (rank == self.rank && !self.must_restart) {
            self.send_to_all(&if self.must_restart {
                Message::Restart
            } else {
                Message::Abort(rank, reason)
            });
            self.linger(ABORT_TIMEOUT);
        }
    }

    fn read_all(&mut self) -> Result<()> {
        if self.is_accepting {
            self.endpoint.accept().into_iter().for_each(|connection| self.add(connection));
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
                self.endpoint.quic.catch_up();
            }
            while let Some(input) = session
                .read(format_args!("rank {}", self.rank))?
                .or(end.clone().map(|end| session.ended(end)))
            {
                session.has_ended = matches!(input, Input::Ended(..));
                self.inputs.push_back((token, input));
                if session.has_ended {
                    break;
                }
            }
        }
        Ok(())
    }
}
