//! One rank's state in one group, from its creation to its departure.

use std::{
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    task::{Context, Poll, Waker},
    time::Duration,
};

use crate::{
    executor::{Executor, IpcExecutor},
    p2p::TagMatcher,
};
use allfold_transport::mux::Stream;
use parking_lot::Mutex;

use crate::{
    CachedPlan, Engine, PlanKey, Shape, control::Failure, health::Health, plan_cache::PlanCache,
    progress::InFlight,
};
use crate::{Error, ErrorKind, Result, error::Cause};

/// How long the calls of a failed group may take to notice, before its communicator goes anyway.
const UNWIND: Duration = Duration::from_millis(40);

pub struct Group {
    pub engine: Arc<Engine>,
    pub health: Arc<Health>,
    pub in_flight: InFlight,
    /// The number of the collective whose turn it is.
    pub(crate) serving: AtomicU64,
    /// Counts this rank's aborts, which end a shrink although the group has failed already.
    pub(crate) aborts: AtomicU64,
    pub(crate) has_shrunk: AtomicBool,
    pub(crate) stream: Stream,
    /// Counts this rank's sends and receives.
    pub(crate) transfers: AtomicU64,
    // Each of these is locked before the engine's `mux`.
    pub(crate) executor: Mutex<Executor>,
    pub(crate) ipc_executor: Mutex<IpcExecutor>,
    pub(crate) matcher: Mutex<TagMatcher>,
    pub plans: PlanCache,
}

impl Group {
    /// The group that its `members`, this rank at `position`, all know as `id`.
    pub fn new(engine: Arc<Engine>, id: u64, name: &str, members: Vec<usize>, position: usize) -> Self {
        let plans = PlanCache::new(members.iter().map(|&rank| engine.sites[rank]), &engine.settings.tuning);
        let health = Arc::new(Health::new(id, name.to_owned(), members, position));
        engine.registry.add(&*engine.transport, &health);
        let mut mux = engine.mux.lock();
        let (stream, matcher) = (mux.stream(id), TagMatcher::new(mux.stream(!id)));
        drop(mux);
        Self {
            engine,
            health,
            in_flight: InFlight::default(),
            serving: AtomicU64::new(0),
            aborts: AtomicU64::new(0),
            has_shrunk: AtomicBool::new(false),
            stream,
            transfers: AtomicU64::new(0),
            executor: Mutex::default(),
            ipc_executor: Mutex::default(),
            matcher: Mutex::new(matcher),
            plans,
        }
    }

    #[inline]
    pub fn size(&self) -> usize {
        self.health.members.len()
    }

    #[inline]
    pub fn position(&self) -> usize {
        self.health.position
    }

    #[inline(always)]
    pub fn plan(&self, shape: &Shape, key: &PlanKey) -> Result<Arc<CachedPlan>> {
        self.plans.get(self, shape, key)
    }

    /// Runs `call` on this thread.
    #[inline]
    pub fn block_on<F: Future>(&self, call: F) -> F::Output {
        let mut call = pin!(call);
        let mut output = None;
        let mut is_done = || match call.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(value) => {
                output = Some(value);
                true
            }
            Poll::Pending => false,
        };
        self.engine.wait_until(Some(self), &mut is_done);
        output.expect("the wait ends with an output")
    }

    /// Fails the group from collective `from_call` on, and returns its first cause.
    pub(crate) fn fail(&self, cause: Cause, from_call: u64) -> Error {
        self.health.fail(&*self.engine.transport, Failure { cause, from_call })
    }

    /// Fails every call that has not ended on this rank.
    pub(crate) fn fail_now(&self, cause: Cause) -> Error {
        let cause = cause.within(format_args!("group {:?}", self.health.name));
        self.fail(cause, self.serving.load(Ordering::Acquire))
    }

    pub fn abort(&self, reason: &str) {
        let rank = self.health.own_rank();
        self.aborts.fetch_add(1, Ordering::Relaxed);
        self.fail_now(Cause::new(ErrorKind::Aborted, format!("rank {rank} aborted: {reason}"), [rank]));
    }

    pub fn has_failed(&self) -> bool {
        self.health.failure().is_some()
    }

    /// Lets the calls in flight end within `timeout`, and tells the members that this rank is gone.
    pub fn leave(&self, timeout: Duration, panicked: bool) {
        // A failed group's earlier calls could still complete, but not quickly.
        if self.has_failed() || !self.in_flight.wait(timeout) {
            let how = if panicked { "it panicked" } else { "its communicator was dropped" };
            self.abort(&format!("{how} with a call in flight"));
            self.in_flight.wait(UNWIND);
        }
        // A call that is stuck in a device holds the matcher, and no receive of a failed group needs the counts.
        let has_failed = self.has_failed();
        let messages = |peer| if has_failed { 0 } else { self.matcher.lock().messages_sent(peer) };
        self.health.leave(&*self.engine.transport, panicked, messages);
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        self.engine.registry.remove(&self.health);
        let mut mux = self.engine.mux.lock();
        mux.close(self.stream);
        mux.close(self.matcher.get_mut().stream());
    }
}
