//! What the members of an elastic job do between steps. Rust and Python both run this.

use std::{ops::Range, time::Duration};

use allfold_runtime::Quorum;

use super::{
    State,
    state::{self, Description},
    sync::{self, Progress},
};
use crate::{Communicator, Error, ErrorKind, Host, ReduceOp, Result};

/// How often a job that has too few ranks looks for newcomers.
const WAIT_INTERVAL: Duration = Duration::from_millis(20);

/// Agreeing makes every rank wait for the slowest, so members with quick steps agree on several at once.
const AGREED_TIME: Duration = Duration::from_millis(100);
const MAX_AGREED_STEPS: u128 = 16;

/// An [`Elastic`](crate::Elastic) without its communicator, which bindings hold in their own way.
pub struct Steps {
    min_ranks: usize,
    quorum: Quorum,
    needs_majority: bool,
    progress: Progress,
    stage: Stage,
    /// How long the job has had too few ranks.
    waited: Duration,
    /// The steps that the members last agreed to take, and when.
    agreed: (Range<u64>, Duration),
}

/// What the caller of [`Steps::next`] is to do.
pub enum Next {
    /// Take this communicator in place of the last, and ask again.
    Group(Communicator),
    /// Take this step.
    Step(u64),
    /// End the loop.
    End,
}

#[derive(Clone, Copy, PartialEq)]
enum Stage {
    /// The group has failed, or has newcomers to admit.
    MustRegroup,
    /// The members' states may differ.
    MustSync,
    /// The members may have yet to agree that they take the next step.
    MustAgree,
    /// They have agreed that all of them are done.
    Done,
    Ready,
    InStep,
    /// An error has ended this rank's part.
    Failed,
}

impl Steps {
    /// Refuses an impossible `min_ranks`, before anything waits.
    pub fn check(min_ranks: Option<usize>) -> Result<Option<usize>> {
        if min_ranks == Some(0) { Err(Error::invalid("min_ranks is at least 1")) } else { Ok(min_ranks) }
    }

    /// The steps of the job that `world` has just started or joined.
    pub fn new(world: &Communicator, min_ranks: Option<usize>) -> Result<Self> {
        let first_size = world.0.admission().map(|admission| admission.roster().first_size);
        if let (None, Some(needed @ 2..)) = (first_size, min_ranks) {
            let fault = format!(
                "min_ranks is {needed}, but nobody can join: MASTER_ADDR and MASTER_PORT are not set"
            );
            return Err(Error::new(ErrorKind::Config, fault));
        }
        let majority = first_size.unwrap_or(1) / 2 + 1;
        let mut steps = Self {
            min_ranks: min_ranks.unwrap_or(majority),
            quorum: Quorum::of(1),
            needs_majority: min_ranks.is_none_or(|count| count >= majority.max(2)),
            progress: if world.newcomers() == 0 { Progress::Initial } else { Progress::Nothing },
            stage: Stage::MustSync,
            waited: Duration::ZERO,
            agreed: Default::default(),
        };
        steps.enter_group(world);
        Ok(steps)
    }

    /// See [`Elastic::next_step`](crate::Elastic::next_step).
    pub fn next(&mut self, world: &Communicator, state: &mut dyn State, count: u64) -> Result<Next> {
        loop {
            let is_done = matches!(self.progress, Progress::Steps(done) if done >= count);
            let outcome = match (self.stage, self.progress) {
                (Stage::InStep, _) => return Err(Error::invalid("the last step has not been ended")),
                (Stage::Failed, _) => {
                    return Err(Error::invalid("an earlier error has put this rank out of the job"));
                }
                (Stage::Ready, Progress::Steps(done)) if !is_done => {
                    (self.stage, self.waited) = (Stage::InStep, Duration::ZERO);
                    return Ok(Next::Step(done));
                }
                // The others have a higher count, as this rank's next loop may.
                (Stage::Ready, _) => return Ok(Next::End),
                (Stage::Done, _) if is_done => return Ok(Next::End),
                (Stage::MustRegroup, _) => {
                    self.stage = Stage::Failed;
                    let next = Communicator(world.0.grow(&mut self.quorum)?);
                    self.enter_group(&next);
                    return Ok(Next::Group(next));
                }
                (Stage::MustSync, _) => self.sync(world, state),
                (Stage::MustAgree, Progress::Steps(done)) if !is_done && self.agreed.0.contains(&done) => {
                    Ok(Stage::Ready)
                }
                (Stage::MustAgree | Stage::Done, Progress::Steps(done)) => self.agree(world, done, count),
                (_, Progress::Nothing | Progress::Initial) => {
                    unreachable!("a sync ends with the job's state")
                }
            };
            self.go_on(world, outcome)?;
        }
    }

    /// See [`Elastic::end_step`](crate::Elastic::end_step).
    pub fn end(&mut self, world: &Communicator, outcome: Result<()>) -> Result<()> {
        let (Stage::InStep, Progress::Steps(done)) = (self.stage, self.progress) else {
            return Err(Error::invalid("no step has begun"));
        };
        self.progress = Progress::Steps(done + u64::from(outcome.is_ok()));
        self.go_on(world, outcome.map(|()| Stage::MustAgree))
    }

    /// Goes on to the `next` stage, or regroups if the error is another rank's loss.
    fn go_on(&mut self, world: &Communicator, next: Result<Stage>) -> Result<()> {
        let is_loss = |error: &Error| {
            let is_own = error.ranks() == [world.global_ranks()[world.rank()]];
            matches!(error.kind(), ErrorKind::Lost | ErrorKind::Left)
                && !is_own
                && world.0.group.is_disturbed()
        };
        // The regrouping leaves out a newcomer that is busy with something else.
        let is_late_newcomer = |error: &Error| {
            let (members, newcomers) = world.global_ranks().split_at(world.world_size() - world.newcomers());
            let names_only_newcomers =
                !error.ranks().is_empty() && error.ranks().iter().all(|rank| newcomers.contains(rank));
            error.kind() == ErrorKind::Timeout && world.rank() < members.len() && names_only_newcomers
        };
        let was_syncing = std::mem::replace(&mut self.stage, Stage::Failed) == Stage::MustSync;
        self.stage = match next {
            Err(error) if is_loss(&error) || (was_syncing && is_late_newcomer(&error)) => Stage::MustRegroup,
            next => next?,
        };
        Ok(())
    }

    fn enter_group(&mut self, world: &Communicator) {
        (self.stage, self.agreed) = (Stage::MustSync, Default::default());
        if self.needs_majority {
            self.quorum.add_group(world.global_ranks());
        }
    }

    fn sync(&mut self, world: &Communicator, state: &mut dyn State) -> Result<Stage> {
        let mut description: Description = state::describe(state)?;
        description.push(("min_ranks".into(), self.min_ranks.to_string()));
        let members = sync::gather(world, self.progress, &description)?;
        self.quorum.forget_earlier_groups();
        let are_alike = sync::advance(world, &members, &description, &mut self.progress, state)?;
        Ok(if are_alike { Stage::MustAgree } else { Stage::MustSync })
    }

    /// What all members do next. At the end, this keeps a rank from leaving before all have the last state.
    fn agree(&mut self, world: &Communicator, done: u64, count: u64) -> Result<Stage> {
        let (group, size) = (&world.0.group, world.world_size());
        let has_requests = world.0.admission().is_some_and(|admission| !admission.requests().is_empty());
        let (last, since) = std::mem::take(&mut self.agreed);
        let taken = u128::from(last.end.min(done) - last.start);
        let steps = AGREED_TIME.as_nanos() * taken / (group.now() - since).as_nanos().max(1);
        let end = count.min(done + steps.clamp(1, MAX_AGREED_STEPS) as u64);
        // The maximum of the complements gives the earliest end.
        let mut words =
            [(done < count).into(), has_requests.into(), (self.waited >= group.timeout()).into(), !end];
        world.on(&Host).label("between steps").all_reduce(&mut words, ReduceOp::Max)?;
        match [0, 1, 2].map(|flag| words[flag] != 0) {
            [false, ..] => Ok(Stage::Done),
            [_, true, _] => Ok(Stage::MustRegroup),
            _ if size >= self.min_ranks => {
                self.agreed = (done..done.max(!words[3]), group.now());
                Ok(Stage::Ready)
            }
            [.., true] => {
                let (needed, seconds) = (self.min_ranks, group.timeout().as_secs_f64());
                let fault = format!(
                    "the job has {size} of the {needed} ranks needed, and no other came within {seconds} s"
                );
                Err(Error::new(ErrorKind::Timeout, fault))
            }
            _ => {
                group.pause(WAIT_INTERVAL);
                self.waited += WAIT_INTERVAL;
                Ok(Stage::MustAgree)
            }
        }
    }
}
