//! How the survivors of a group agree on who they are, and on whom they admit.
//!
//! Each rank tells the members that it is connected to whom it *suspects*: those that it would go
//! on without. It adds every suspect that it hears of, and stops listening to its own. It then runs
//! a dissemination barrier among the rest, in log N rounds, which ends only if all of them have
//! named exactly the same suspects. It decides when that ends, or when one of them has decided.
//!
//! Suspects are only ever added, so two ranks decide differently only if one of them suspects the
//! other. That one tells the other that it has left the other's group, unless their link is lost.
//! There is no leader, so it does not matter who dies, or when.
//!
//! Newcomers are added and agreed on just as suspects are, so a death cannot leave one half admitted.

use std::{
    collections::BTreeMap,
    future::poll_fn,
    sync::atomic::Ordering,
    task::{Poll, ready},
};

use allfold_transport::{Admission, Requests};

use crate::{
    control::{Ballot, Change, ControlMessage, Departure, GroupEvent, Suspects},
    describe,
    digest::digest,
    error::{Cause, Error, ErrorKind, Result},
    fault::GRACE,
    group::Group,
    health::{Votes, neighbours_among},
    quorum::Quorum,
    wait::Deadline,
};

/// The group that follows another.
pub(crate) struct Successor {
    pub id: u64,
    /// Ranks of the world, in their old order.
    pub members: Vec<usize>,
    /// Those who come after them.
    pub newcomers: Requests,
}

impl Group {
    /// Fails this group, if nothing else has, and agrees with its other survivors on the next.
    ///
    /// `admission` is given if the group is a whole job that can grow, and `offered` if this rank grows it.
    pub(crate) fn regroup(
        &self,
        quorum: &mut Quorum,
        admission: Option<&dyn Admission>,
        offered: Option<Requests>,
    ) -> Result<Successor> {
        let (health, rank) = (&self.health, self.health.own_rank());
        if self.has_shrunk.swap(true, Ordering::Relaxed) {
            return Err(Error::invalid(format!("group {:?} has been shrunk already", health.name)));
        }
        let aborts = self.aborts.load(Ordering::Relaxed);
        // This rank makes no more calls, so nobody may wait for it in one.
        let (kind, verb) =
            if offered.is_some() { (ErrorKind::Left, "growing") } else { (ErrorKind::Aborted, "shrinking") };
        self.fail_now(Cause::new(kind, format!("rank {rank} is {verb} it"), [rank]));
        let timeout =
            health.failure().map(|failure| failure.cause).filter(|cause| cause.kind == ErrorKind::Timeout);
        let settings = &self.engine.settings;
        let mut election = Election {
            group: self,
            quorum,
            admission,
            offered: Change { newcomers: offered.unwrap_or_default(), ..Change::default() },
            aborts,
            proposals: Vec::new(),
            barrier: None,
            neighbours: BTreeMap::new(),
            missed: Suspects::new(),
            stragglers: timeout.map_or(Vec::new(), |cause| cause.ranks),
            stragglers_deadline: Deadline::new(settings.liveness),
            majority_deadline: Deadline::new(settings.liveness),
            entry_deadline: Deadline::new(settings.timeout),
            deadline: Deadline::new(settings.timeout.saturating_add(settings.liveness)),
        };
        let outcome = self.block_on(poll_fn(|_| election.poll()));
        election.announce(outcome.as_ref().ok());
        let context = format_args!("{verb} group {:?}", health.name);
        match outcome {
            Ok(change) => Ok(self.after(&change)),
            Err(cause) => Err(Error::after(cause.within(context), health.recent_calls())),
        }
    }

    fn after(&self, Change { suspects, newcomers }: &Change) -> Successor {
        let members: Vec<_> =
            self.health.members.iter().copied().filter(|rank| !suspects.contains(rank)).collect();
        let words = members.iter().map(|&rank| rank as u64);
        let words =
            words.chain(newcomers.iter().map(|request| digest(0, request.iter().map(|&byte| byte.into()))));
        Successor {
            id: digest(self.health.id, [2].into_iter().chain(words)),
            members,
            newcomers: newcomers.clone(),
        }
    }
}

struct Election<'a> {
    group: &'a Group,
    quorum: &'a mut Quorum,
    admission: Option<&'a dyn Admission>,
    /// The newcomers that wait at this rank.
    offered: Change,
    /// How often this rank had aborted the group before.
    aborts: u64,
    /// All that this rank has proposed, each with more in it than the last.
    proposals: Vec<Change>,
    /// The barrier for the last of them.
    barrier: Option<Barrier>,
    /// This rank's neighbours in the groups that it has proposed, each with its time to send a ballot.
    neighbours: BTreeMap<usize, Deadline>,
    /// The ranks without which too few are left, once that is so.
    missed: Suspects,
    /// The ranks that made the group time out, and so have had a whole deadline already.
    stragglers: Vec<usize>,
    stragglers_deadline: Deadline,
    /// Until then, ranks that are missing from a majority may yet turn out to have ended.
    majority_deadline: Deadline,
    /// When a member that has not called `shrink` is left behind.
    entry_deadline: Deadline,
    deadline: Deadline,
}

impl Election<'_> {
    fn poll(&mut self) -> Poll<Result<Change, Cause>> {
        let (health, engine) = (&self.group.health, &self.group.engine);
        let rank = health.own_rank();
        if self.group.aborts.load(Ordering::Relaxed) != self.aborts {
            return Poll::Ready(Err(Cause::new(ErrorKind::Aborted, format!("rank {rank} aborted"), [rank])));
        }
        if let Some(peer) = self.admission.and_then(Admission::expelled_by) {
            return Poll::Ready(Err(self.left_behind_by(peer)));
        }
        let (gone, Votes { ballots, agreed }) = health.votes();
        let mut change = self.proposals.last().cloned().unwrap_or_default();
        if let Some(outcome) = self.follow(&ballots, &change.suspects) {
            return Poll::Ready(outcome);
        }

        change.merge(&self.offered);
        change.suspects.extend(gone);
        change.suspects.extend(self.overdue().into_iter().filter(|peer| !ballots.contains_key(peer)));
        for (&peer, ballot) in &ballots {
            match ballot {
                _ if change.suspects.contains(&peer) => {}
                Ballot::Proposal(theirs) if theirs.suspects.contains(&rank) => {
                    return Poll::Ready(Err(self.left_behind_by(peer)));
                }
                Ballot::Proposal(theirs) => change.merge(theirs),
                Ballot::Withdrawal(_) => _ = change.suspects.insert(peer),
                Ballot::Decision(_) => {}
            }
        }
        if self.proposals.last() != Some(&change) {
            self.check_quorum(&change.suspects, &ballots)?;
            ready!(self.check_majority(&change.suspects))?;
            self.propose(&change);
        }

        let barrier = self.barrier.as_mut().expect("a proposal was made");
        let Some(awaited) = barrier.advance(self.group, &agreed) else { return Poll::Ready(Ok(change)) };
        if !self.deadline.has_ended(&engine.waiter) {
            return Poll::Pending;
        }
        // A rank in the barrier may only be waiting for another, so one that disagrees is the better guess.
        let agrees =
            |peer: &usize| matches!(ballots.get(peer), Some(Ballot::Proposal(theirs)) if *theirs == change);
        let mut late = neighbours_among(&barrier.group.members, rank);
        late.retain(|peer| !agrees(peer));
        late.extend(late.is_empty().then_some(awaited));
        let message = format!("{} did not answer in time", describe::ranks(&late));
        Poll::Ready(Err(Cause::new(ErrorKind::Timeout, message, late)))
    }

    fn propose(&mut self, change: &Change) {
        let (Group { health, engine, .. }, group) = (self.group, self.group.after(change));
        self.proposals.push(change.clone());
        health.cast(&*engine.transport, Ballot::Proposal(change.clone()));
        for peer in neighbours_among(&group.members, health.own_rank()) {
            // A new connection brings each end the other's ballot.
            engine.transport.watch(peer);
            let time = GRACE.min(engine.settings.liveness / 2);
            self.neighbours.entry(peer).or_insert(Deadline::new(time)).has_ended(&engine.waiter);
        }
        let position = group.members.iter().position(|&rank| rank == health.own_rank());
        self.barrier = position.map(|position| Barrier { group, position, distance: 1, has_sent: false });
    }

    /// The outcome, if another rank's decision settles it.
    fn follow(
        &self,
        ballots: &BTreeMap<usize, Ballot>,
        suspects: &Suspects,
    ) -> Option<Result<Change, Cause>> {
        let health = &self.group.health;
        ballots.iter().find_map(|(&peer, ballot)| match ballot {
            Ballot::Decision(theirs) if theirs.suspects.contains(&health.own_rank()) => {
                Some(Err(self.left_behind_by(peer)))
            }
            Ballot::Decision(theirs) if !suspects.contains(&peer) => Some(Ok(theirs.clone())),
            _ => None,
        })
    }

    /// The neighbours whose time to call `shrink` is up. Others are for their own neighbours to judge.
    fn overdue(&mut self) -> Vec<usize> {
        let waiter = &self.group.engine.waiter;
        let (is_late, straggler_is_late) =
            (self.entry_deadline.has_ended(waiter), self.stragglers_deadline.has_ended(waiter));
        let asked = self
            .neighbours
            .iter_mut()
            .filter_map(|(&peer, deadline)| deadline.has_ended(waiter).then_some(peer));
        let is_overdue = |peer: &usize| is_late || (straggler_is_late && self.stragglers.contains(peer));
        // One that cannot be reached will be lost.
        asked.filter(is_overdue).filter(|&peer| self.group.engine.transport.is_connected(peer)).collect()
    }

    fn check_quorum(&mut self, suspects: &Suspects, ballots: &BTreeMap<usize, Ballot>) -> Result<(), Cause> {
        let (group, needed) = (self.group, self.quorum.min_ranks);
        let left_without =
            |ranks: &Suspects| group.members().iter().filter(|rank| !ranks.contains(rank)).count();
        if left_without(suspects) >= needed {
            return Ok(());
        }
        // A rank that gave up for want of others is not to blame: they are.
        let first_causes = ballots.values().filter_map(|ballot| match ballot {
            Ballot::Withdrawal(missed) if !missed.contains(&group.health.own_rank()) => Some(missed),
            _ => None,
        });
        let first_cause = first_causes.filter(|missed| left_without(missed) < needed).min();
        self.missed = first_cause.unwrap_or(suspects).clone();
        let (left, missing) = (left_without(&self.missed), Vec::from_iter(self.missed.clone()));
        let message = format!(
            "going on without {} would leave {left} of the {needed} ranks needed",
            describe::ranks(&missing)
        );
        Err(Cause::new(ErrorKind::Lost, message, missing))
    }

    /// Pending for as long as it is not known whether those who stay are a majority.
    fn check_majority(&mut self, suspects: &Suspects) -> Poll<Result<(), Cause>> {
        let stays = |rank| self.group.health.has_member(rank) && !suspects.contains(&rank);
        let has_ended = |rank| self.admission.is_some_and(|job| job.has_ended(rank));
        let Some(missing) = self.quorum.missing_majority(stays, has_ended) else {
            return Poll::Ready(Ok(()));
        };
        if !self.majority_deadline.has_ended(&self.group.engine.waiter) {
            return Poll::Pending;
        }
        let message = format!(
            "those left are no majority, and {} may be going on beyond a cut in the network",
            describe::ranks(&missing)
        );
        Poll::Ready(Err(Cause::new(ErrorKind::Lost, message, missing)))
    }

    fn left_behind_by(&self, peer: usize) -> Cause {
        let rank = self.group.health.own_rank();
        Cause::new(ErrorKind::Lost, format!("rank {peer} has gone on without rank {rank}"), [rank])
    }

    /// Tells the members how this rank ended, and leaves any group that some may have formed with it.
    fn announce(&self, decision: Option<&Change>) {
        let (health, transport) = (&self.group.health, &*self.group.engine.transport);
        let ballot =
            decision.cloned().map_or_else(|| Ballot::Withdrawal(self.missed.clone()), Ballot::Decision);
        health.cast(transport, ballot);
        let stays_with = |peer: &usize| decision.is_some_and(|change| !change.suspects.contains(peer));
        let others = Vec::from_iter(health.connected(transport).filter(|peer| !stays_with(peer)));
        for proposal in self
            .proposals
            .iter()
            .filter(|proposal| others.iter().any(|peer| !proposal.suspects.contains(peer)))
        {
            let event = GroupEvent::Left(Departure { calls: 0, messages: 0, panicked: false });
            let members = others.iter().copied().filter(|peer| !proposal.suspects.contains(peer));
            ControlMessage { group: self.group.after(proposal).id, event }.send(transport, members);
        }
    }
}

/// A dissemination barrier among the members of a proposed group.
struct Barrier {
    group: Successor,
    position: usize,
    /// How far the message of the current round goes.
    distance: usize,
    has_sent: bool,
}

impl Barrier {
    /// Runs the rounds that `agreed` allows, and gives the rank that the next one waits for.
    fn advance(&mut self, old: &Group, agreed: &BTreeMap<usize, u64>) -> Option<usize> {
        let Successor { id, members, .. } = &self.group;
        let size = members.len();
        while self.distance < size {
            if !std::mem::replace(&mut self.has_sent, true) {
                let to = members[(self.position + self.distance) % size];
                old.health.send(&*old.engine.transport, GroupEvent::Agreed(*id), [to]);
            }
            let from = members[(self.position + size - self.distance) % size];
            if agreed.get(&from) != Some(id) {
                return Some(from);
            }
            (self.distance, self.has_sent) = (2 * self.distance, false);
        }
        None
    }
}
