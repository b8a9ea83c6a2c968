//! What a rank knows of a group: the first cause of failure, and who has left.

use std::{
    collections::{HashMap, VecDeque},
    sync::atomic::{AtomicU64, Ordering},
};

use crate::executor::Signature;
use allfold_transport::Transport;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::{Error, ErrorKind, error::Cause};
use crate::{
    control::{ControlMessage, GroupEvent},
    describe,
    shrink::Ballot,
};

/// How many calls a rank remembers in each group.
const HISTORY: usize = 16;

/// A cause has to fit a control message, and may quote an abort's reason or a panic of any length.
const MAX_CAUSE_BYTES: usize = 8 << 10;

/// The first cause of a group's failure.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Failure {
    pub cause: Cause,
    /// The first collective that cannot complete. A slow rank may still finish earlier ones.
    pub from_call: u64,
}

/// What a member had done when it left.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Departure {
    /// The collectives that it made.
    pub calls: u64,
    /// The messages that it sent to this rank.
    pub messages: u64,
    pub panicked: bool,
}

/// The part of a group that control messages reach, on any thread.
pub struct Health {
    pub id: u64,
    pub name: String,
    /// Ranks of the world, by position.
    pub members: Vec<usize>,
    pub position: usize,
    /// The first collective that a failure or a departure rules out.
    ruled_out_from: AtomicU64,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    calls: u64,
    /// One past the last collective, unless the thread that called it has returned before its end.
    occupied_until: u64,
    history: VecDeque<Signature>,
    failure: Option<Failure>,
    departures: HashMap<usize, Departure>,
    /// How many collectives each member has entered, by its answer to the last query.
    answers: HashMap<usize, u64>,
    ballots: HashMap<usize, Ballot>,
}

impl Health {
    pub(crate) fn new(id: u64, name: String, members: Vec<usize>, position: usize) -> Self {
        let state = Mutex::new(State { history: VecDeque::with_capacity(HISTORY), ..State::default() });
        Self { id, name, members, position, ruled_out_from: AtomicU64::new(u64::MAX), state }
    }

    /// This rank's number in the world.
    pub(crate) fn own_rank(&self) -> usize {
        self.members[self.position]
    }

    pub(crate) fn peers(&self) -> impl Iterator<Item = usize> {
        self.members.iter().copied().filter(|&rank| rank != self.own_rank())
    }

    /// Records a collective, and returns its number. If an earlier one below the second number has
    /// not ended, its caller is still inside it.
    #[inline(always)]
    pub(crate) fn enter(&self, signature: Signature) -> (u64, u64) {
        let mut state = self.state.lock();
        if state.history.len() == HISTORY {
            state.history.pop_front();
        }
        state.history.push_back(signature);
        state.calls += 1;
        let calls = state.calls;
        (calls - 1, std::mem::replace(&mut state.occupied_until, calls))
    }

    /// Notes that the thread that started the non-blocking collective `number` is about to return.
    pub(crate) fn vacate(&self, number: u64) {
        let mut state = self.state.lock();
        if state.occupied_until == number + 1 {
            state.occupied_until = 0;
        }
    }

    /// The collectives that this rank has entered.
    pub(crate) fn calls(&self) -> u64 {
        self.state.lock().calls
    }

    pub fn recent_calls(&self) -> Vec<String> {
        let state = self.state.lock();
        let numbers = state.calls - state.history.len() as u64..;
        numbers
            .zip(&state.history)
            .map(|(number, call)| format!("call {number}: {}", describe::call(call)))
            .collect()
    }

    /// Whether collective `number` is ruled out.
    #[inline]
    pub(crate) fn is_ruled_out(&self, number: u64) -> bool {
        number >= self.ruled_out_from.load(Ordering::Acquire)
    }

    /// Whether the group has failed, or a member has left.
    #[inline]
    pub(crate) fn is_disturbed(&self) -> bool {
        self.is_ruled_out(u64::MAX - 1)
    }

    /// What rules out the earliest collective, once [`Health::is_ruled_out`].
    pub(crate) fn first_cause(&self) -> Option<Cause> {
        let state = self.state.lock();
        let first_to_leave =
            state.departures.iter().min_by_key(|(rank, departure)| (departure.calls, **rank));
        let left = first_to_leave.map(|(&rank, departure)| left(rank, departure.panicked));
        state.failure.as_ref().map(|failure| failure.cause.clone()).or(left)
    }

    pub(crate) fn failure(&self) -> Option<Failure> {
        self.state.lock().failure.clone()
    }

    pub(crate) fn departure(&self, rank: usize) -> Option<Departure> {
        self.state.lock().departures.get(&rank).copied()
    }

    /// The cause of needing `rank` after it has left.
    pub(crate) fn left(&self, rank: usize) -> Cause {
        left(rank, self.departure(rank).is_some_and(|departure| departure.panicked))
    }

    /// Whether the loss of `rank` matters, which it does not once the rank has left.
    pub(crate) fn misses(&self, rank: usize) -> bool {
        self.members.contains(&rank) && self.departure(rank).is_none()
    }

    /// Fails the group for a cause that this rank found, tells the others, and returns the first cause.
    pub(crate) fn fail(&self, transport: &dyn Transport, mut failure: Failure) -> Error {
        let message = &mut failure.cause.message;
        message.truncate(message.floor_char_boundary(MAX_CAUSE_BYTES));
        let (first, has_changed) = self.record(failure);
        if has_changed {
            self.tell_all(transport, &GroupEvent::Failed(first.clone()));
        }
        transport.doorbell().ring();
        Error::after(first.cause, self.recent_calls())
    }

    /// Keeps the first cause and the earliest call, and tells whether either changed.
    pub(crate) fn record(&self, failure: Failure) -> (Failure, bool) {
        let mut state = self.state.lock();
        let (from_call, is_first) = (failure.from_call, state.failure.is_none());
        let has_changed = state.failure.as_ref().is_none_or(|known| from_call < known.from_call);
        let known = state.failure.get_or_insert(failure);
        known.from_call = known.from_call.min(from_call);
        self.ruled_out_from.fetch_min(from_call.min(u64::MAX - 1), Ordering::Release);
        let known = known.clone();
        drop(state);
        if is_first {
            tracing::warn!(target: "allfold", rank = self.own_rank(), "{}", known.cause.message);
        }
        (known, has_changed)
    }

    pub(crate) fn record_departure(&self, rank: usize, departure: Departure) {
        self.state.lock().departures.insert(rank, departure);
        self.ruled_out_from.fetch_min(departure.calls, Ordering::Release);
    }

    /// Asks every member how many collectives it has entered.
    pub(crate) fn query_progress(&self, transport: &dyn Transport) {
        self.state.lock().answers.clear();
        self.tell_all(transport, &GroupEvent::ProgressQuery);
    }

    pub(crate) fn record_answer(&self, rank: usize, calls: u64) {
        self.state.lock().answers.insert(rank, calls);
    }

    /// The members that have not entered collective `number`, and those that have not answered.
    pub(crate) fn absentees(&self, number: u64) -> (Vec<usize>, Vec<usize>) {
        let answers = &self.state.lock().answers;
        let absent = self.peers().filter(|rank| answers.get(rank).is_some_and(|&calls| calls <= number));
        (absent.collect(), self.peers().filter(|rank| !answers.contains_key(rank)).collect())
    }

    pub(crate) fn record_ballot(&self, rank: usize, ballot: Ballot) {
        self.state.lock().ballots.insert(rank, ballot);
    }

    /// The latest ballot of each member that is shrinking the group.
    pub(crate) fn ballots(&self) -> HashMap<usize, Ballot> {
        self.state.lock().ballots.clone()
    }

    pub(crate) fn tell_all(&self, transport: &dyn Transport, event: &GroupEvent) {
        let message = ControlMessage { group: self.id, event: event.clone() };
        self.peers().for_each(|peer| message.send(transport, peer));
    }
}

fn left(rank: usize, panicked: bool) -> Cause {
    let how = if panicked { "panicked" } else { "left" };
    Cause::new(ErrorKind::Left, format!("rank {rank} {how}"), [rank])
}
