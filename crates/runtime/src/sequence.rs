//! One collective call's place in its group's order, from its entry to its end.

use std::{future::poll_fn, sync::atomic::Ordering, task::Poll, time::Duration};

use crate::executor::{Counters, Names, Progress, Run, Signature};
use allfold_device::Queue;
use allfold_transport::warn_once;

use crate::{Error, ErrorKind, Result, error::Cause};
use crate::{
    Group,
    absentees::Query,
    deadline::{Deadline, GracePeriod, contain, explain, local_cause},
    describe,
    trace::CallSpan,
};

/// The most programs that one call runs. Frames carry the phase with the call's number.
const PHASES: u32 = 8;

/// What a call is given beside its buffers, whatever its plan.
#[derive(Clone, Copy)]
pub struct CallOptions<'a> {
    pub timeout: Duration,
    pub names: Names<'a>,
    /// Whether the caller's thread stays in the call until it ends.
    pub is_blocking: bool,
}

/// A collective call that has been entered. Later calls of its group wait until it is finished.
pub struct ActiveCall<'a> {
    pub(crate) group: &'a Group,
    pub(crate) options: &'a CallOptions<'a>,
    number: u64,
    call_signature: Signature,
    phases: u32,
    deadline: Deadline,
    /// The wait for the members' answers, once the deadline has passed.
    query: Option<Box<Query>>,
    grace: GracePeriod,
    counters: Counters,
    ended: bool,
    _span: CallSpan,
}

/// One program of a call.
struct Phase {
    /// The spins to start the executor with, until that is done.
    unstarted: Option<u32>,
    met_inexact_device: bool,
}

impl<'a> ActiveCall<'a> {
    #[inline(always)]
    pub fn enter(group: &'a Group, call_signature: Signature, options: &'a CallOptions<'a>) -> Self {
        let (number, occupied_until) = group.health.enter(call_signature);
        if group.serving.load(Ordering::Acquire) < occupied_until {
            warn_of_race(group, options);
        }
        Self {
            _span: CallSpan::open(&group.health, Some(number), move || describe::call(&call_signature)),
            group,
            options,
            number,
            call_signature,
            phases: 0,
            deadline: Deadline::new(options.timeout),
            query: None,
            grace: GracePeriod::default(),
            counters: Counters::default(),
            ended: false,
        }
    }

    /// The call's number in its group, which is the same on every member.
    pub fn number(&self) -> u64 {
        self.number
    }

    /// Runs a program, and tells whether a device that rounds in its own way took part.
    pub(crate) async fn run(&mut self, run: &mut Run<'_>, queue: &mut dyn Queue) -> Result<bool> {
        let mut phase = self.next_phase(run, 0);
        poll_fn(|_| self.advance(&mut phase, run, queue)).await?;
        Ok(phase.met_inexact_device)
    }

    /// [`ActiveCall::run`] on this thread. A short call ends in its first poll, with no future around it.
    #[inline(always)]
    pub(crate) fn run_now(&mut self, run: &mut Run<'_>, queue: &mut dyn Queue) -> Result<bool> {
        let group = self.group;
        let mut phase = self.next_phase(run, group.engine.quick_spins());
        match self.advance(&mut phase, run, queue) {
            Poll::Ready(outcome) => outcome?,
            Poll::Pending => group.block_on(poll_fn(|_| self.advance(&mut phase, run, queue)))?,
        }
        Ok(phase.met_inexact_device)
    }

    #[inline]
    fn next_phase(&mut self, run: &mut Run<'_>, spins: u32) -> Phase {
        run.signature.number = (self.number as u32).wrapping_mul(PHASES) + self.phases;
        self.phases += 1;
        Phase { unstarted: Some(spins), met_inexact_device: false }
    }

    #[inline(always)]
    fn advance(&mut self, phase: &mut Phase, run: &Run<'_>, queue: &mut dyn Queue) -> Poll<Result<()>> {
        let names = &self.options.names;
        self.poll(|group, counters| {
            let mut executor = group.executor.lock();
            if let Some(spins) = phase.unstarted.take() {
                executor.start(run, queue, spins);
            }
            let progress = group.engine.with_links(|mux| executor.poll(run, mux, queue));
            if matches!(progress, Ok(Progress::Finished)) {
                *counters += executor.counters();
                phase.met_inexact_device = executor.met_inexact_device();
            }
            progress.map_err(|fault| explain(group, names, fault))
        })
    }

    /// [`ActiveCall::run`] from device to device, or `None` if a rank has a device that cannot.
    pub(crate) async fn run_ipc(&mut self, mut run: Run<'_>, queue: &mut dyn Queue) -> Result<Option<bool>> {
        run.signature.number = (self.number as u32).wrapping_mul(PHASES) + self.phases;
        let (mut started, mut outcome, names) = (false, None, &self.options.names);
        poll_fn(|_| {
            self.poll(|group, _| {
                let mut executor = group.ipc_executor.lock();
                if !std::mem::replace(&mut started, true) {
                    executor.start(&run, &group.health.members, group.position(), queue);
                }
                let progress = group.engine.with_links(|mux| executor.poll(&run, mux, queue));
                outcome = executor.outcome();
                progress.map_err(|fault| explain(group, names, fault))
            })
        })
        .await?;
        let Some((counters, met_inexact_device)) = outcome else { return Ok(None) };
        self.phases += 1;
        self.counters += counters;
        Ok(Some(met_inexact_device))
    }

    /// Waits until the device has done all that `queue` has been given, or stands behind.
    pub async fn settle(&mut self, queue: &mut dyn Queue) -> Result<()> {
        poll_fn(|_| {
            self.poll(|group, _| match queue.is_finished() {
                Ok(finished) => Ok(if finished { Progress::Finished } else { Progress::DeviceBusy }),
                Err(error) => Err(local_cause(group, error.into())),
            })
        })
        .await
    }

    /// `result`, whose error fails the group, since the others are in the call too.
    pub fn require<T>(&mut self, result: Result<T, impl Into<Error>>) -> Result<T> {
        result.map_err(|error| self.fail(local_cause(self.group, error.into())))
    }

    /// Lets the group's next call start, and returns what this one did.
    #[inline]
    pub fn finish(&mut self) -> Counters {
        self.ended = true;
        self.group.serving.store(self.number + 1, Ordering::Release);
        self.group.engine.wake_others();
        self.counters
    }

    #[inline(always)]
    fn poll(
        &mut self,
        step: impl FnOnce(&Group, &mut Counters) -> Result<Progress, Cause>,
    ) -> Poll<Result<()>> {
        let (group, engine) = (self.group, &self.group.engine);
        if group.health.is_ruled_out(self.number)
            && let Some(cause) = group.health.first_cause()
        {
            return Poll::Ready(Err(self.fail(cause)));
        }
        if group.serving.load(Ordering::Acquire) == self.number {
            match contain(group, || step(group, &mut self.counters)) {
                Ok(Progress::Finished) => return Poll::Ready(Ok(())),
                Ok(progress) => engine.report(progress),
                Err(cause) => {
                    if let Some(cause) = self.grace.filter(cause, engine.now()) {
                        return Poll::Ready(Err(self.fail(cause)));
                    }
                }
            }
        }
        if self.deadline.is_new() && !self.options.is_blocking {
            group.health.vacate(self.number);
        }
        if self.deadline.has_ended(engine.now()) { self.time_out().map(Err) } else { Poll::Pending }
    }

    /// Finds out who is holding the call up, and then fails it.
    #[cold]
    fn time_out(&mut self) -> Poll<Error> {
        let (health, engine) = (&self.group.health, &self.group.engine);
        let query = self.query.get_or_insert_with(|| Box::new(Query::start(health, &*engine.transport)));
        let (findings, ranks) =
            std::task::ready!(query.poll(health, &*engine.transport, self.number, engine.now()));
        let call =
            describe::call(&self.call_signature) + &describe::labelled(self.options.names.shown_label());
        let message = self.deadline.timed_out(&call, self.group) + &findings;
        Poll::Ready(self.fail(Cause::new(ErrorKind::Timeout, message, ranks)))
    }

    #[cold]
    fn fail(&mut self, cause: Cause) -> Error {
        self.ended = true;
        let context = format!("call {} in group {:?}", self.number, self.group.health.name);
        self.group.fail(cause.within(context), self.number)
    }
}

/// Two threads are inside calls of `group` at once, so chance decided which came first.
#[cold]
fn warn_of_race(group: &Group, options: &CallOptions) {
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
