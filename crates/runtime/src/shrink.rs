//! How the survivors of a failed group agree on who they are.
//!
//! Each rank tells the others whom it *suspects*: the members that it would go on without. It adds
//! every suspect that it hears of, and stops listening to its own. It decides when all that it
//! does not suspect name exactly the same ones, or when one of them has decided.
//!
//! Suspects are only ever added, so two ranks decide differently only if one of them suspects the
//! other. That one tells the other that it has left the other's group, unless their link is lost.
//! There is no leader, so it does not matter who dies, or when.

use std::{
    collections::{BTreeSet, HashMap},
    future::poll_fn,
    sync::atomic::Ordering,
    task::Poll,
    time::Duration,
};

use serde::{Deserialize, Serialize};

use crate::{Error, ErrorKind, Result, error::Cause};
use crate::{
    Group,
    control::{ControlMessage, GroupEvent},
    deadline::Deadline,
    describe, digest,
    health::Departure,
};

/// Ranks of the world.
type Suspects = BTreeSet<usize>;

/// A rank's latest word on who goes on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Ballot {
    Proposal(Suspects),
    Decision(Suspects),
    /// The rank does not go on. If that is for want of ranks, these are the ones that it misses.
    Withdrawal(Suspects),
}

/// The group that follows a failed one.
pub struct Successor {
    pub id: u64,
    /// Ranks of the world, in their old order.
    pub members: Vec<usize>,
}

impl Group {
    /// Fails this group, if nothing else has, and agrees with its other survivors on the next.
    pub fn shrink(&self, min_ranks: usize) -> Result<Successor> {
        let (health, rank) = (&self.health, self.health.own_rank());
        if self.has_shrunk.swap(true, Ordering::Relaxed) {
            return Err(Error::invalid(format!("group {:?} has been shrunk already", health.name)));
        }
        let aborts = self.aborts.load(Ordering::Relaxed);
        // This rank makes no more calls, so nobody may wait for it in one.
        self.fail_now(Cause::new(ErrorKind::Aborted, format!("rank {rank} is shrinking it"), [rank]));
        let timeout =
            health.failure().map(|failure| failure.cause).filter(|cause| cause.kind == ErrorKind::Timeout);
        let settings = &self.engine.settings;
        let mut election = Election {
            group: self,
            min_ranks,
            aborts,
            proposals: Vec::new(),
            missed: Suspects::new(),
            stragglers: timeout.map_or(Vec::new(), |cause| cause.ranks),
            stragglers_deadline: Deadline::new(settings.liveness),
            entry_deadline: Deadline::new(settings.timeout),
            deadline: Deadline::new(settings.timeout.saturating_add(settings.liveness)),
        };
        let outcome = self.block_on(poll_fn(|_| election.poll()));
        election.announce(outcome.as_ref().ok());
        let context = format_args!("shrinking group {:?}", health.name);
        match outcome {
            Ok(suspects) => Ok(self.without(&suspects)),
            Err(cause) => Err(Error::after(cause.within(context), health.recent_calls())),
        }
    }

    fn without(&self, suspects: &Suspects) -> Successor {
        let members: Vec<_> =
            self.health.members.iter().copied().filter(|rank| !suspects.contains(rank)).collect();
        let words = members.iter().map(|&rank| rank as u64);
        Successor { id: digest(self.health.id, [2].into_iter().chain(words)), members }
    }
}

struct Election<'a> {
    group: &'a Group,
    min_ranks: usize,
    /// How often this rank had aborted the group before.
    aborts: u64,
    /// All that this rank has proposed, each with more suspects than the last.
    proposals: Vec<Suspects>,
    /// The ranks without which too few are left, once that is so.
    missed: Suspects,
    /// The ranks that made the group time out, and so have had a whole deadline already.
    stragglers: Vec<usize>,
    stragglers_deadline: Deadline,
    /// When a member that has not called `shrink` is left behind.
    entry_deadline: Deadline,
    deadline: Deadline,
}

impl Election<'_> {
    fn poll(&mut self) -> Poll<Result<Suspects, Cause>> {
        let (health, engine) = (&self.group.health, &self.group.engine);
        let rank = health.own_rank();
        if self.group.aborts.load(Ordering::Relaxed) != self.aborts {
            return Poll::Ready(Err(Cause::new(ErrorKind::Aborted, format!("rank {rank} aborted"), [rank])));
        }
        // Before the ballots, so that a decision is seen if the goodbye that followed it is.
        let mut gone = engine.registry.lost();
        gone.extend(health.peers().filter(|&peer| health.departure(peer).is_some()));
        let (ballots, now) = (health.ballots(), engine.now());
        let mut suspects = self.proposals.last().cloned().unwrap_or_default();
        if let Some(outcome) = self.follow(&ballots, &suspects) {
            return Poll::Ready(outcome);
        }

        let absent = self.overdue(now).into_iter().filter(|peer| !ballots.contains_key(peer));
        gone.extend(absent);
        suspects.extend(health.peers().filter(|peer| gone.contains(peer)));
        for peer in health.peers() {
            match ballots.get(&peer) {
                _ if suspects.contains(&peer) => {}
                Some(Ballot::Proposal(theirs)) if theirs.contains(&rank) => {
                    return Poll::Ready(Err(self.left_behind_by(peer)));
                }
                Some(Ballot::Proposal(theirs)) => suspects.extend(theirs),
                Some(Ballot::Withdrawal(_)) => drop(suspects.insert(peer)),
                Some(Ballot::Decision(_)) | None => {}
            }
        }

        if self.proposals.last() != Some(&suspects) {
            self.check_quorum(&suspects, &ballots)?;
            self.proposals.push(suspects.clone());
            health.tell_all(&*engine.transport, &GroupEvent::Ballot(Ballot::Proposal(suspects.clone())));
        }
        let agrees =
            |peer: &usize| matches!(ballots.get(peer), Some(Ballot::Proposal(theirs)) if *theirs == suspects);
        let awaited: Vec<_> =
            health.peers().filter(|peer| !suspects.contains(peer) && !agrees(peer)).collect();
        if awaited.is_empty() {
            Poll::Ready(Ok(suspects))
        } else if self.deadline.has_ended(now) {
            let message = format!("{} did not answer in time", describe::ranks(&awaited));
            Poll::Ready(Err(Cause::new(ErrorKind::Timeout, message, awaited)))
        } else {
            Poll::Pending
        }
    }

    /// The outcome, if another rank's decision settles it.
    fn follow(
        &self,
        ballots: &HashMap<usize, Ballot>,
        suspects: &Suspects,
    ) -> Option<Result<Suspects, Cause>> {
        let health = &self.group.health;
        health.peers().find_map(|peer| match ballots.get(&peer)? {
            Ballot::Decision(theirs) if theirs.contains(&health.own_rank()) => {
                Some(Err(self.left_behind_by(peer)))
            }
            Ballot::Decision(theirs) if !suspects.contains(&peer) => Some(Ok(theirs.clone())),
            _ => None,
        })
    }

    /// The members whose time to call `shrink` is up.
    fn overdue(&mut self, now: Duration) -> Vec<usize> {
        match (self.entry_deadline.has_ended(now), self.stragglers_deadline.has_ended(now)) {
            (true, _) => self.group.health.peers().collect(),
            (_, true) => self.stragglers.clone(),
            _ => Vec::new(),
        }
    }

    fn check_quorum(&mut self, suspects: &Suspects, ballots: &HashMap<usize, Ballot>) -> Result<(), Cause> {
        let (group, needed) = (self.group, self.min_ranks);
        let left_without = |ranks: &Suspects| group.without(ranks).members.len();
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

    fn left_behind_by(&self, peer: usize) -> Cause {
        let rank = self.group.health.own_rank();
        Cause::new(ErrorKind::Lost, format!("rank {peer} has gone on without rank {rank}"), [rank])
    }

    /// Tells the members how this rank ended, and leaves any group that some may have formed with it.
    fn announce(&self, decision: Option<&Suspects>) {
        let (health, transport) = (&self.group.health, &*self.group.engine.transport);
        let ballot =
            decision.cloned().map_or_else(|| Ballot::Withdrawal(self.missed.clone()), Ballot::Decision);
        health.tell_all(transport, &GroupEvent::Ballot(ballot));
        let stays_with = |peer: &usize| decision.is_some_and(|suspects| !suspects.contains(peer));
        for proposal in &self.proposals {
            let event = GroupEvent::Left(Departure { calls: 0, messages: 0, panicked: false });
            let message = ControlMessage { group: self.group.without(proposal).id, event };
            for peer in health.peers().filter(|peer| !proposal.contains(peer) && !stays_with(peer)) {
                message.send(transport, peer);
            }
        }
    }
}
