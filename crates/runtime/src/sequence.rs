//! One collective call's place in its group's order, from its entry to its end.

use std::{
    sync::atomic::Ordering,
    task::{Poll, ready},
};

use allfold_device::ReduceOp;
use allfold_transport::warn_once;

use crate::{
    Error, ErrorKind, Group, Result,
    absentees::Query,
    describe::{self, CallName, Reducer},
    descriptor::{Descriptor, Options},
    error::Cause,
    fault::{GracePeriod, contain, local_cause},
    observe::Probe,
    outcome::{Counters, Progress},
    progress::{self, Blocker},
    signature::Signature,
    wait::Deadline,
};

/// The most programs that one call runs. Frames carry the phase with the call's number.
const PHASES: u32 = 8;

/// A collective call that has been entered. Later calls of its group wait until it is finished.
pub struct ActiveCall<'a> {
    pub(crate) group: &'a Group,
    pub(crate) options: &'a Options<'a>,
    /// Its number in the group, which is the same on every member.
    pub(crate) number: u64,
    pub(crate) signature: Signature,
    phases: u32,
    deadline: Deadline,
    /// The wait for the members' answers, once the deadline has passed.
    query: Option<Box<Query>>,
    grace: GracePeriod,
    pub(crate) counters: Counters,
    ended: bool,
    probe: Probe,
}

impl<'a> ActiveCall<'a> {
    #[inline(always)]
    pub(crate) fn enter(
        group: &'a Group,
        signature: Signature,
        options: &'a Options<'a>,
        descriptor: Option<&Descriptor>,
    ) -> Self {
        let (number, occupied_until) = group.health.enter(signature);
        if group.health.serving.load(Ordering::Acquire) < occupied_until {
            warn_of_race(group, options);
        }
        let count = move || descriptor.map_or(0, |it| it.output.max(it.input.unwrap_or(0)));
        Self {
            probe: Probe::of_collective(group, number, signature, options, count),
            group,
            options,
            number,
            signature,
            phases: 0,
            deadline: Deadline::new(options.timeout),
            query: None,
            grace: GracePeriod::default(),
            counters: Counters::default(),
            ended: false,
        }
    }

    /// Enters a call of several phases. `count` is compared beside its name and type.
    pub fn enter_composite(group: &'a Group, name: CallName, count: usize, options: &'a Options<'a>) -> Self {
        let mut signature = describe::signature(name, options.element, count);
        // Its phases only move bytes, which each rank then sums as its own numbers.
        if let (CallName::Sparse, Some(scalar)) = (name, options.scalar) {
            signature.op = Reducer::of(ReduceOp::Sum).on_arrays_of(scalar).0;
        }
        Self::enter(group, signature, options, None)
    }

    /// The number in the frames of the call's next program.
    #[inline]
    pub(crate) fn next_phase(&mut self) -> u32 {
        self.phases += 1;
        (self.number as u32).wrapping_mul(PHASES) + self.phases - 1
    }

    /// `result`, whose error fails the group, since the others are in the call too.
    pub fn require<T>(&mut self, result: Result<T, impl Into<Error>>) -> Result<T> {
        result.map_err(|error| self.fail(local_cause(&self.group.health, error.into())))
    }

    /// Lets the group's next call start, and returns what this one did.
    #[inline]
    pub fn finish(&mut self) -> Counters {
        self.ended = true;
        self.probe.finish_collective(self.group, &self.counters);
        self.group.health.serving.store(self.number + 1, Ordering::Release);
        self.group.engine.waiter.wake_others();
        self.counters
    }

    /// Calls `step` if the earlier calls have ended, and minds failures and the deadline.
    #[inline(always)]
    pub(crate) fn poll(
        &mut self,
        step: impl FnOnce(&mut Counters) -> Result<Progress, Cause>,
    ) -> Poll<Result<()>> {
        let (health, waiter) = (&*self.group.health, &self.group.engine.waiter);
        if health.is_ruled_out(self.number)
            && let Some(cause) = health.first_cause()
        {
            return Poll::Ready(Err(self.fail(cause)));
        }
        let may_run = health.serving.load(Ordering::Acquire) == self.number;
        if may_run {
            match contain(health, || step(&mut self.counters)) {
                Ok(Progress::Finished) => return Poll::Ready(Ok(())),
                Ok(progress) => waiter.report(progress),
                Err(cause) => {
                    if let Some(cause) = self.grace.filter(cause, waiter) {
                        return Poll::Ready(Err(self.fail(cause)));
                    }
                }
            }
        }
        self.wait(may_run).map(Err)
    }

    #[inline(never)]
    fn wait(&mut self, may_run: bool) -> Poll<Error> {
        if self.deadline.is_new() && !self.options.is_blocking {
            self.group.health.vacate(self.number);
        }
        if self.deadline.has_ended(&self.group.engine.waiter) {
            return self.time_out();
        }
        if may_run {
            self.probe.wait_in_collective(self.group, self.number, &self.signature, self.options);
        } else if !self.options.is_blocking {
            progress::park(Blocker::EarlierCalls(self.number));
        }
        Poll::Pending
    }

    /// Finds out who is holding the call up, and then fails it.
    #[cold]
    fn time_out(&mut self) -> Poll<Error> {
        let (health, engine) = (&self.group.health, &self.group.engine);
        let query = self.query.get_or_insert_with(|| Box::new(Query::start(health, &*engine.transport)));
        let (findings, ranks) = ready!(query.poll(health, engine, self.number));
        let call = describe::call(&self.signature) + &describe::labelled(self.options.names.shown_label());
        let message = describe::timed_out(&call, health.own_rank(), self.options.timeout) + &findings;
        Poll::Ready(self.fail(Cause::new(ErrorKind::Timeout, message, ranks)))
    }

    #[cold]
    fn fail(&mut self, cause: Cause) -> Error {
        self.ended = true;
        self.probe.end(self.group);
        // An earlier call that is still running keeps its own.
        if self.group.health.serving.load(Ordering::Acquire) == self.number {
            self.group.executor.lock().end_loans();
        }
        let context = format!("call {} in group {:?}", self.number, self.group.health.name);
        self.group.fail(cause.within(context), self.number)
    }
}

/// Two threads are inside calls of `group` at once, so chance decided which came first.
#[cold]
fn warn_of_race(group: &Group, options: &Options) {
    if options.names.label.is_empty() && group.size() > 1 && !group.health.is_disturbed() {
        warn_once(&format!(
            "two threads called collectives of group {:?} at once, so ranks may pair the wrong calls. Give \
             each thread a group of its own, or each call a label",
            group.health.name
        ));
    }
}

impl Drop for ActiveCall<'_> {
    #[inline]
    fn drop(&mut self) {
        // Only a panic between two phases gets here. The others must not wait for the rest.
        if !self.ended {
            let rank = self.group.health.own_rank();
            self.fail(Cause::new(ErrorKind::Aborted, format!("rank {rank} abandoned the call"), [rank]));
        }
    }
}
