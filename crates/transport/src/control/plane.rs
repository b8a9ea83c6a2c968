//! The control plane at work: it feeds a rank's [`Membership`] from its sockets, on the reactor.

use std::{
    io,
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use mio::Token;
use parking_lot::{Mutex, MutexGuard};

use super::{
    Connections, Membership, Message, check_interval,
    connector::{Connector, Outcome, Settings},
    peers::PeerTable,
    sessions::Sessions,
};
use crate::{
    Event, Listener, TransportError, TransportErrorKind,
    reactor::{self, Reactor, Service},
    sockets::{End, Endpoint, Protocol},
};

/// How long a rank that is leaving waits for connections, to deliver the notices that need them.
const LAST_DIALS: Duration = Duration::from_millis(250);

/// How long the system may refuse a rank its sockets before set-up fails.
const SHORTAGE_LIMIT: Duration = Duration::from_secs(1);

/// No link takes its lock, but to open.
pub(crate) struct ControlPlane {
    pub table: Arc<PeerTable>,
    pub reactor: Arc<Reactor>,
    liveness: Duration,
    listener: OnceLock<Listener>,
    /// `None` once stopped, so that its sockets close.
    state: Mutex<Option<State>>,
}

struct State {
    membership: Membership,
    sessions: Sessions,
    endpoint: Arc<Endpoint>,
    /// `None` during set-up, which has its own deadline.
    last_tick: Option<Instant>,
}

type Guard<'a> = MutexGuard<'a, Option<State>>;

impl ControlPlane {
    /// Starts connecting this rank to its neighbours in `table`, and accepting any of its ranks.
    pub fn start(
        table: PeerTable,
        settings: Settings,
        cores: usize,
        shrunk_to: Option<usize>,
    ) -> io::Result<Arc<Self>> {
        let (table, endpoint, liveness) = (Arc::new(table), settings.endpoint.clone(), settings.liveness);
        let mut sessions =
            Sessions::new(Connector::new(table.clone(), settings)?, table.clone(), cores, shrunk_to);
        let mut membership = Membership::new(table.rank, table.ranks(), liveness);
        let (host, reactor) = (table.get(table.rank).info.host, endpoint.reactor.clone());
        membership.join(&mut sessions, |rank| table.get(rank).info.host == host);
        let state = Mutex::new(Some(State { membership, sessions, endpoint, last_tick: None }));
        let plane = Arc::new(Self { table, reactor, liveness, listener: OnceLock::new(), state });
        plane.reactor.add(plane.clone());
        Ok(plane)
    }

    /// The first neighbour that is not yet connected, with what was tried. Fails if one never will be.
    pub fn unconnected(&self) -> Result<Option<(usize, String)>, String> {
        let mut guard = self.state.lock();
        let State { membership, sessions, .. } = guard.as_mut().expect("set-up has not stopped");
        for event in &sessions.events {
            if let Event::Lost(_, error) = event {
                return Err(format!("during set-up, {error}"));
            }
        }
        match &sessions.connector.shortage {
            Some((shortage, first, last)) if *last - *first > SHORTAGE_LIMIT => Err(shortage.clone()),
            _ => Ok(membership.unconnected().next().map(|rank| (rank, sessions.attempts(rank)))),
        }
    }

    /// Starts the heartbeats, at the end of set-up.
    pub fn start_ticking(&self) {
        self.state.lock().iter_mut().for_each(|state| state.last_tick = Some(Instant::now()));
        self.reactor.wake();
    }

    /// The round trip to `peer` over a network if that is known, or else the longest that is.
    pub fn round_trip(&self, peer: usize) -> Duration {
        let to = |session: &super::sessions::Session| session.connection.round_trip();
        let known = self.with(|_, sessions| match sessions.open.get(&peer) {
            Some(session) => to(session),
            None => sessions.open.values().filter_map(to).max(),
        });
        known.flatten().unwrap_or_default()
    }

    pub fn notify(&self, peer: usize, notice: &[u8]) {
        self.with(|membership, sessions| membership.notify(sessions, peer, notice));
    }

    pub fn watch(&self, peer: usize) {
        self.with(|membership, sessions| membership.watch(sessions, peer));
    }

    /// Makes the sorted `ranks`, which are all in the table, the job.
    pub fn regroup(&self, ranks: &[usize]) {
        let host = |rank| self.table.get(rank).info.host;
        self.with(|membership, sessions| {
            membership.regroup(sessions, ranks.to_vec(), |rank| host(rank) == host(self.table.rank));
            self.table.retain(ranks);
        });
        self.reactor.wake();
    }

    /// What `look` finds in the membership, unless the plane has stopped.
    pub fn membership<R>(&self, look: impl FnOnce(&Membership) -> R) -> Option<R> {
        self.with(|membership, _| look(membership))
    }

    pub fn listen(&self, listener: Listener) {
        self.listener.get_or_init(|| listener);
        self.reactor.wake();
    }

    /// Says goodbye to every peer, and waits at most `timeout` until all have what was sent.
    pub fn close(&self, timeout: Duration) {
        let started = Instant::now();
        self.reactor.rest();
        self.wait(started, LAST_DIALS.min(timeout / 2), |state| !state.membership.has_queued_notices());
        if let Some(state) = self.lock().as_deref_mut().and_then(Option::as_mut) {
            state.membership.spread_goodbyes(&mut state.sessions);
            state.sessions.say_goodbye();
        }
        self.wait(started, timeout, |state| state.sessions.open.is_empty());
        self.stop();
    }

    /// Hangs up on every peer, and ends the reactor.
    pub fn stop(&self) {
        let Some(mut state) = self.lock().and_then(|mut guard| guard.take()) else { return };
        let closed = TransportError::new(TransportErrorKind::Io, "this rank has closed its connections");
        self.table.all().iter().for_each(|peer| drop(peer.error.set(closed.clone())));
        for rank in Vec::from_iter(state.sessions.open.keys().copied()) {
            state.sessions.hang_up(rank, None, None);
        }
        state.endpoint.stop();
    }

    /// `None` in a forked child.
    fn lock(&self) -> Option<Guard<'_>> {
        (!self.reactor.owner.is_forked()).then(|| self.state.lock())
    }

    pub(super) fn with<R>(&self, action: impl FnOnce(&mut Membership, &mut Sessions) -> R) -> Option<R> {
        let mut guard = self.lock()?;
        guard.as_mut().map(|state| action(&mut state.membership, &mut state.sessions))
    }

    fn wait(&self, started: Instant, timeout: Duration, is_done: impl Fn(&State) -> bool) {
        let is_done = || self.lock().is_none_or(|guard| guard.as_ref().is_none_or(&is_done));
        while !is_done()
            && let Some(left) = timeout.checked_sub(started.elapsed())
        {
            self.reactor.has_run.sleep_unless(left.min(Duration::from_secs(1)), is_done);
        }
    }

    /// Gives the listener its events, with no lock held. `None` means that the plane has stopped.
    ///
    /// This follows every message, so that a cause of failure is passed on ahead of the loss that
    /// comes after it.
    fn deliver<'a>(&self, guard: &'a mut Guard) -> Option<&'a mut State> {
        while let Some(listener) = self.listener.get()
            && let Some(event) = guard.as_mut()?.sessions.events.pop_front()
        {
            MutexGuard::unlocked(guard, || listener(event));
        }
        guard.as_mut()
    }

    /// Handles all that has come from `rank`.
    fn read(&self, guard: &mut Guard, rank: usize, looks_ahead: bool) -> Option<()> {
        loop {
            let state = self.deliver(guard)?;
            let Some(session) = state.sessions.open.get_mut(&rank) else { return Some(()) };
            match session.connection.receive() {
                Ok(None) => return state.sessions.dial_stripes(rank).or(Some(())),
                Ok(Some(Message::Stripe(id))) => {
                    if state.sessions.add_stripe(rank, id, None).is_none() {
                        state.disconnect(rank, Some(End::Broke("it named an unknown connection".into())));
                    }
                }
                Ok(Some(Message::Goodbye)) => drop(state.sessions.draining.insert(rank)),
                Ok(Some(message)) => {
                    // A lost rank's own last words may be waiting, and came first.
                    if let (Message::Lost(lost, _), true) = (&message, looks_ahead)
                        && *lost != rank
                    {
                        self.read(guard, *lost, false)?;
                    }
                    let State { membership, sessions, .. } = guard.as_mut()?;
                    membership.receive(sessions, rank, message);
                }
                Err(end) => {
                    let end = (session.connection.protocol() != Protocol::Unix).then_some(end);
                    state.disconnect(rank, end);
                }
            }
        }
    }

    fn apply(&self, guard: &mut Guard, outcome: Outcome) -> Option<()> {
        let State { membership, sessions, .. } = guard.as_mut()?;
        match outcome {
            Outcome::Connected(rank, connection, data) => {
                sessions.add(rank, connection, data);
                membership.connected(sessions, rank);
                return self.read(guard, rank, true);
            }
            Outcome::Stripe(rank, id, connection) => drop(sessions.add_stripe(rank, id, Some(connection))),
            Outcome::Refused(rank, message) => membership.receive(sessions, rank, message),
            Outcome::Failed(rank, time) => membership.unreachable(sessions, rank, time),
        }
        Some(())
    }

    fn serve(&self, guard: &mut Guard, ready: &[Token]) -> Option<()> {
        let (fresh, outcomes) = guard.as_mut()?.sessions.connector.poll(ready);
        outcomes.into_iter().try_for_each(|outcome| self.apply(guard, outcome))?;
        for &token in
            fresh.iter().chain(ready).filter(|token| ![reactor::WAKER, reactor::UDP].contains(token))
        {
            let State { membership, sessions, .. } = guard.as_mut()?;
            let is_leaving = sessions.is_leaving;
            let refusal = |rank| membership.refusal(rank).or(is_leaving.then_some(Message::Gone));
            if let Some(&rank) = sessions.ranks.get(&token) {
                self.read(guard, rank, true)?;
            } else if !sessions.connector.owns(token) {
                // A data connection, most likely.
                self.reactor.ring();
            } else if let Some(outcome) = sessions.connector.advance(token, refusal) {
                self.apply(guard, outcome)?;
            }
        }
        let State { membership, sessions, .. } = guard.as_mut()?;
        for rank in sessions.draining.clone() {
            if sessions.drain(rank) {
                membership.said_goodbye(sessions, rank);
            }
        }
        self.tick(guard)?;
        self.deliver(guard).map(drop)
    }

    fn tick(&self, guard: &mut Guard) -> Option<()> {
        let (now, interval, state) = (Instant::now(), check_interval(self.liveness), guard.as_mut()?);
        let Some(last_tick) = &mut state.last_tick else { return Some(()) };
        if now < *last_tick + interval {
            self.reactor.wake_by(*last_tick + interval);
            return Some(());
        }
        let elapsed = now - std::mem::replace(last_tick, now);
        self.reactor.wake_by(now + interval);

        let own = self.table.get(self.table.rank).info.process;
        let has_exited = |rank: &usize| {
            state.sessions.open.get(rank).is_some_and(|peer| own.has_seen_exit_of(&peer.process))
        };
        for rank in Vec::from_iter(state.membership.monitored().filter(has_exited)) {
            // Its last words are in the socket by now, and may be a goodbye.
            guard.as_mut()?.endpoint.quic.catch_up();
            self.read(guard, rank, true)?;
            guard.as_mut()?.disconnect(rank, None);
        }
        let State { membership, sessions, .. } = self.deliver(guard)?;
        if !sessions.is_leaving {
            for (rank, end) in sessions.severed(elapsed, self.liveness, |rank| membership.is_silent(rank)) {
                membership.lose(sessions, rank, end);
            }
            membership.tick(sessions, elapsed);
        }
        Some(())
    }
}

impl State {
    /// Takes in that nothing more will come from `rank`: for `end`, or because it has exited.
    fn disconnect(&mut self, rank: usize, end: Option<End>) {
        let Self { membership, sessions, .. } = self;
        let is_draining = sessions.draining.contains(&rank);
        match end {
            _ if !sessions.open.contains_key(&rank) => {}
            _ if is_draining && sessions.drain(rank) => membership.said_goodbye(sessions, rank),
            // That is the answer to this rank's own goodbye.
            _ if sessions.is_leaving => sessions.hang_up(rank, None, None),
            Some(end) => membership.lose(sessions, rank, end),
            None => membership.exited(sessions, rank),
        }
    }
}

impl Service for ControlPlane {
    fn run(&self, ready: &[Token]) {
        self.serve(&mut self.state.lock(), ready);
    }
}
