//! What a rank knows of a group, and what it tells the other members: the first cause of failure,
//! and who has left.
//!
//! A rank tells only the members that it is connected to, and brings each new connection up to date.
//! That is enough, since a rank that waits for another is connected to it. A failure also goes to
//! the rank's neighbours in the group, and each passes it on, so that it reaches all at once.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use allfold_transport::{Transport, control::neighbours, log};
use parking_lot::Mutex;

use crate::{
    control::{Ballot, ControlMessage, Departure, Failure, GroupEvent},
    describe,
    error::{Cause, Error, ErrorKind},
    observe::Activity,
    signature::Signature,
};

/// How many calls a rank remembers in each group.
const HISTORY: usize = 16;

/// A cause has to fit a control message, and may quote an abort's reason or a panic of any length.
const MAX_CAUSE_BYTES: usize = 8 << 10;

/// The part of a group that control messages reach, on any thread.
pub(crate) struct Health {
    pub id: u64,
    pub name: String,
    /// Ranks of the world, by position.
    pub members: Vec<usize>,
    pub position: usize,
    is_sorted: bool,
    /// The sorted ranks whose loss fails it though they are no members.
    pub also_needs: Arc<[usize]>,
    /// The number of the collective that may run.
    pub serving: AtomicU64,
    pub activity: Activity,
    /// The first collective that a failure or a departure rules out.
    ruled_out_from: AtomicU64,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    calls: u64,
    /// One past the last collective, unless the thread that called it has returned before its end.
    occupied_until: u64,
    /// The last collectives, by their numbers, wrapping.
    history: [Signature; HISTORY],
    failure: Option<Failure>,
    /// The failure has changed since the members were last told.
    must_spread: bool,
    was_logged: bool,
    departures: HashMap<usize, Departure>,
    lost: BTreeSet<usize>,
    /// Once this rank has left: how, and how many messages it had sent to each rank.
    own_departure: Option<(Departure, HashMap<usize, u64>)>,
    has_told_all: bool,
    /// Since a receive from any rank began: the member whose departure this rank is sure to hear of.
    watched: Option<usize>,
    /// How many collectives each member has entered, by its answer to the last query.
    answers: HashMap<usize, u64>,
    lowest_asker: Option<usize>,
    has_new_asker: bool,
    own_ballot: Option<Ballot>,
    votes: Votes,
}

impl State {
    /// One of the last collectives.
    fn describe(&self, number: u64) -> String {
        describe::call(&self.history[number as usize % HISTORY])
    }
}

/// What the members that are shrinking the group have told this rank.
#[derive(Clone, Default)]
pub(crate) struct Votes {
    /// The latest of each.
    pub ballots: BTreeMap<usize, Ballot>,
    /// The id in each one's latest [`GroupEvent::Agreed`].
    pub agreed: BTreeMap<usize, u64>,
}

impl Health {
    pub(crate) fn new(
        id: u64,
        name: String,
        members: Vec<usize>,
        position: usize,
        also_needs: Arc<[usize]>,
    ) -> Self {
        let is_sorted = members.is_sorted();
        Self {
            id,
            name,
            members,
            position,
            is_sorted,
            also_needs,
            serving: AtomicU64::new(0),
            activity: Activity::default(),
            ruled_out_from: AtomicU64::new(u64::MAX),
            state: Mutex::default(),
        }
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
        let number = state.calls;
        (state.history[number as usize % HISTORY], state.calls) = (signature, number + 1);
        (number, std::mem::replace(&mut state.occupied_until, number + 1))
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

    /// [`Health::calls`], and the last of them.
    pub(crate) fn last_call(&self) -> (u64, Option<String>) {
        let state = self.state.lock();
        (state.calls, state.calls.checked_sub(1).map(|number| state.describe(number)))
    }

    pub fn recent_calls(&self) -> Vec<String> {
        let state = self.state.lock();
        let numbers = state.calls.saturating_sub(HISTORY as u64)..state.calls;
        numbers.map(|number| format!("call {number}: {}", state.describe(number))).collect()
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

    /// The first collective that is ruled out, and whether the group has failed. A waiting call has
    /// to look again when either changes.
    pub(crate) fn status(&self) -> (u64, bool) {
        let has_failed = self.is_disturbed() && self.state.lock().failure.is_some();
        (self.ruled_out_from.load(Ordering::Acquire), has_failed)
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

    pub(crate) fn has_member(&self, rank: usize) -> bool {
        if self.is_sorted { self.members.binary_search(&rank).is_ok() } else { self.members.contains(&rank) }
    }

    /// The members that are lost or have left, and then what the others have said of a shrink.
    pub(crate) fn votes(&self) -> (BTreeSet<usize>, Votes) {
        let state = self.state.lock();
        (state.lost.iter().chain(state.departures.keys()).copied().collect(), state.votes.clone())
    }

    pub(crate) fn forget_answers(&self) {
        self.state.lock().answers.clear();
    }

    pub(crate) fn has_all_answers(&self) -> bool {
        self.state.lock().answers.len() + 1 == self.members.len()
    }

    pub(crate) fn lowest_asker(&self) -> Option<usize> {
        self.state.lock().lowest_asker
    }

    /// The members that have not entered collective `number`, and those that have not answered.
    pub(crate) fn absentees(&self, number: u64) -> (Vec<usize>, Vec<usize>) {
        let answers = &self.state.lock().answers;
        let absent = self.peers().filter(|rank| answers.get(rank).is_some_and(|&calls| calls <= number));
        (absent.collect(), self.peers().filter(|rank| !answers.contains_key(rank)).collect())
    }

    /// Takes in what `sender` says. [`Health::react`] has to follow.
    pub(crate) fn record(&self, sender: usize, event: GroupEvent) {
        let state = &mut *self.state.lock();
        match event {
            GroupEvent::Failed(failure) => self.record_failure(state, failure),
            GroupEvent::Left(departure) => self.record_departure(state, sender, departure),
            // It never made the group. Its link tells the collectives that, once what it sent is read.
            GroupEvent::Closed { panicked }
                if self.has_member(sender) && !state.departures.contains_key(&sender) =>
            {
                self.record_departure(
                    state,
                    sender,
                    Departure { calls: u64::MAX - 1, messages: 0, panicked },
                );
            }
            GroupEvent::Asker(rank) if state.lowest_asker.is_none_or(|lowest| rank < lowest) => {
                (state.lowest_asker, state.has_new_asker) = (Some(rank), true);
            }
            GroupEvent::Closed { .. }
            | GroupEvent::Asker(_)
            | GroupEvent::ProgressQuery
            | GroupEvent::Survey(_) => {}
            GroupEvent::Progress(calls) => _ = state.answers.insert(sender, calls),
            GroupEvent::Ballot(ballot) => {
                if state.votes.ballots.get(&sender).is_none_or(|known| ballot.follows(known)) {
                    state.votes.ballots.insert(sender, ballot);
                }
            }
            GroupEvent::Agreed(id) => _ = state.votes.agreed.insert(sender, id),
        }
    }

    /// Takes in that `rank` is lost, which is no matter once either has left. [`Health::react`] has to follow.
    pub(crate) fn record_loss(&self, rank: usize, cause: &Cause) {
        let state = &mut *self.state.lock();
        let is_new = if self.has_member(rank) {
            state.lost.insert(rank)
        } else {
            self.also_needs.binary_search(&rank).is_ok()
        };
        if is_new && state.own_departure.is_none() && !state.departures.contains_key(&rank) {
            let cause = cause.clone().within(format_args!("group {:?}", self.name));
            self.record_failure(state, Failure { cause, from_call: 0 });
        }
    }

    /// Keeps the first cause and the earliest call.
    fn record_failure(&self, state: &mut State, failure: Failure) {
        let from_call = failure.from_call;
        state.must_spread |= state.failure.as_ref().is_none_or(|known| from_call < known.from_call);
        let known = state.failure.get_or_insert(failure);
        known.from_call = known.from_call.min(from_call);
        self.ruled_out_from.fetch_min(from_call.min(u64::MAX - 1), Ordering::Release);
    }

    fn record_departure(&self, state: &mut State, rank: usize, departure: Departure) {
        state.departures.insert(rank, departure);
        self.ruled_out_from.fetch_min(departure.calls, Ordering::Release);
    }

    /// Sends what the things that were recorded call for.
    pub(crate) fn react(&self, transport: &dyn Transport) {
        let mut state = self.state.lock();
        let lacks_watch = state.watched.is_some_and(|rank| state.departures.contains_key(&rank));
        if let (true, Some(failure)) = (std::mem::take(&mut state.must_spread), &state.failure) {
            let is_present =
                |rank: &usize| !state.lost.contains(rank) && !state.departures.contains_key(rank);
            let present = Vec::from_iter(self.members.iter().copied().filter(is_present));
            let (failure, is_first) = (failure.clone(), !std::mem::replace(&mut state.was_logged, true));
            drop(state);
            let message = is_first.then(|| failure.cause.message.clone());
            let mut peers = BTreeSet::from_iter(self.connected(transport));
            peers.extend(neighbours_among(&present, self.own_rank()));
            self.send(transport, GroupEvent::Failed(failure), peers);
            if let Some(message) = message {
                log!(WARN, self.own_rank(), "{message}");
            }
        } else if let (true, Some(rank)) = (std::mem::take(&mut state.has_new_asker), state.lowest_asker) {
            drop(state);
            self.send(transport, GroupEvent::Asker(rank), self.connected(transport));
        } else {
            drop(state);
        }
        if lacks_watch {
            self.watch_a_member(transport);
        }
    }

    /// Makes sure that this rank will learn it if all other members leave, as a receive from any
    /// rank must: it follows one at a time, and connects to it if need be.
    pub(crate) fn watch_a_member(&self, transport: &dyn Transport) {
        let state = self.state.lock();
        if state.watched.is_some_and(|rank| !state.departures.contains_key(&rank))
            || state.own_departure.is_some()
        {
            return;
        }
        let staying = Vec::from_iter(self.peers().filter(|rank| !state.departures.contains_key(rank)));
        drop(state);
        let Some(&rank) = staying.iter().find(|&&rank| transport.is_connected(rank)).or(staying.first())
        else {
            return;
        };
        self.state.lock().watched = Some(rank);
        transport.watch(rank);
        // It may have left meanwhile.
        self.watch_a_member(transport);
    }

    /// Fails the group for a cause that this rank found, tells the others, and returns the first cause.
    pub(crate) fn fail(&self, transport: &dyn Transport, mut failure: Failure) -> Error {
        let message = &mut failure.cause.message;
        message.truncate(message.floor_char_boundary(MAX_CAUSE_BYTES));
        self.record(self.own_rank(), GroupEvent::Failed(failure));
        self.react(transport);
        transport.doorbell().ring();
        Error::after(self.failure().expect("it was just recorded").cause, self.recent_calls())
    }

    /// Tells the members this rank's latest word in a shrink.
    pub(crate) fn cast(&self, transport: &dyn Transport, ballot: Ballot) {
        self.state.lock().own_ballot = Some(ballot.clone());
        self.send(transport, GroupEvent::Ballot(ballot), self.connected(transport));
    }

    /// Tells the members that this rank has left, after `messages` to each.
    pub(crate) fn leave(&self, transport: &dyn Transport, panicked: bool, messages: impl Fn(usize) -> u64) {
        let messages =
            self.connected(transport).map(|peer| (peer, messages(peer))).filter(|(_, count)| *count > 0);
        let departure = (Departure { calls: self.calls(), messages: 0, panicked }, messages.collect());
        self.state.lock().own_departure = Some(departure);
        let peers = Vec::from_iter(self.connected(transport));
        self.state.lock().has_told_all = peers.len() + 1 == self.members.len();
        peers.into_iter().for_each(|peer| self.update(transport, peer));
    }

    /// Whether every member has been told that this rank has left.
    pub(crate) fn has_told_all(&self) -> bool {
        self.state.lock().has_told_all
    }

    /// Tells `peer` all that it should know. The departure goes last, or it could be taken for the cause.
    pub(crate) fn update(&self, transport: &dyn Transport, peer: usize) {
        let state = self.state.lock();
        let departure = state.own_departure.as_ref().map(|(departure, messages)| Departure {
            messages: messages.get(&peer).copied().unwrap_or(0),
            ..*departure
        });
        let (failure, ballot) = (state.failure.clone(), state.own_ballot.clone());
        drop(state);
        let events = [
            failure.map(GroupEvent::Failed),
            ballot.map(GroupEvent::Ballot),
            departure.map(GroupEvent::Left),
        ];
        events.into_iter().flatten().for_each(|event| self.send(transport, event, [peer]));
    }

    pub(crate) fn connected(&self, transport: &dyn Transport) -> impl Iterator<Item = usize> {
        self.peers().filter(|&peer| transport.is_connected(peer))
    }

    pub(crate) fn send(
        &self,
        transport: &dyn Transport,
        event: GroupEvent,
        peers: impl IntoIterator<Item = usize>,
    ) {
        ControlMessage { group: self.id, event }.send(transport, peers);
    }
}

/// The neighbours of `rank` on the ring of `ranks`.
pub(crate) fn neighbours_among(ranks: &[usize], rank: usize) -> Vec<usize> {
    let position = ranks.iter().position(|&other| other == rank);
    position.into_iter().flat_map(|position| neighbours(position, ranks.len())).map(|at| ranks[at]).collect()
}

fn left(rank: usize, panicked: bool) -> Cause {
    let how = if panicked { "panicked" } else { "left" };
    Cause::new(ErrorKind::Left, format!("rank {rank} {how}"), [rank])
}
