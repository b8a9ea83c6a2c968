//! One rank's state in one group, from its creation to its departure.

use std::{
    pin::{Pin, pin},
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    task::{Context, Poll, Waker},
    time::Duration,
};

use allfold_device::ElementType;
use allfold_planner::{Cluster, Overrides, Topology, Tuning};
use allfold_transport::{log, mux::Stream};
use parking_lot::Mutex;
use tracing::Level;

use crate::{
    Error, ErrorKind, Result,
    compression::Workspace,
    control::Failure,
    descriptor::{Descriptor, Options},
    engine::Engine,
    error::Cause,
    executor::Executor,
    health::Health,
    names::Names,
    p2p::TagMatcher,
    plan::{self, CachedPlan, PlanKey},
    plan_cache::PlanCache,
    profile,
    progress::{InFlight, Sequencer, Task},
    references::Imports,
    wait::Deadline,
};

/// How long the calls of a failed group may take to notice, before its communicator goes anyway.
const UNWIND: Duration = Duration::from_millis(40);

/// One rank's part in a group, which its calls share.
pub struct Group {
    pub(crate) engine: Arc<Engine>,
    pub(crate) health: Arc<Health>,
    in_flight: InFlight,
    /// Whether the log wants a line for each call.
    pub(crate) is_logged: bool,
    /// Whether the log or a trace wants each call.
    pub(crate) is_observed: bool,
    /// Counts this rank's aborts, which end a shrink although the group has failed already.
    pub(crate) aborts: AtomicU64,
    pub(crate) has_shrunk: AtomicBool,
    /// The stream of its collectives.
    stream: Stream,
    pub(crate) executor: Mutex<Executor>,
    imports: Imports,
    pub(crate) matcher: TagMatcher,
    pub(crate) plans: Mutex<PlanCache>,
    pub(crate) compression: Mutex<Workspace>,
}

impl Group {
    /// The group that its `members`, this rank at `position`, all know as `id`.
    pub(crate) fn new(
        engine: Arc<Engine>,
        id: u64,
        name: &str,
        members: Vec<usize>,
        position: usize,
        also_needs: Arc<[usize]>,
    ) -> Self {
        let health = Arc::new(Health::new(id, name.to_owned(), members, position, also_needs));
        engine.registry.add(&*engine.transport, &health);
        let imports = Imports::default();
        engine.monitor.add(&health);
        let is_logged = log::is_enabled(Level::DEBUG);
        Self {
            health,
            in_flight: InFlight::default(),
            is_logged,
            is_observed: is_logged || engine.monitor.recorder.is_some(),
            aborts: AtomicU64::new(0),
            has_shrunk: AtomicBool::new(false),
            stream: engine.mux.stream(id),
            executor: Mutex::new(Executor::new(imports.clone())),
            matcher: TagMatcher::new(
                engine.mux.stream(!id),
                engine.transport.doorbell().clone(),
                imports.clone(),
            ),
            imports,
            plans: Mutex::default(),
            compression: Mutex::default(),
            engine,
        }
    }

    /// The number of members.
    #[inline]
    pub fn size(&self) -> usize {
        self.health.members.len()
    }

    /// This rank's number in the group.
    #[inline]
    pub fn position(&self) -> usize {
        self.health.position
    }

    /// Each member's number in the world.
    #[inline]
    pub fn members(&self) -> &[usize] {
        &self.health.members
    }

    /// The name that errors show.
    pub fn name(&self) -> &str {
        &self.health.name
    }

    /// The kind of link to another member.
    pub fn link_to(&self, position: usize) -> Option<&'static str> {
        let peer = self.members().get(position).filter(|_| position != self.position())?;
        Some(self.engine.transport.link_name(*peer))
    }

    /// This rank's last collectives, oldest first.
    pub fn recent_calls(&self) -> Vec<String> {
        self.health.recent_calls()
    }

    /// The options of a blocking call whose caller sets none.
    #[inline]
    pub fn options(&self, element: ElementType) -> Options<'static> {
        let (settings, overrides, names) = (&self.engine.settings, Overrides::default(), Names::default());
        let (timeout, reproducible) = (settings.timeout, settings.reproducible);
        let (scalar, codec, feedback) = (None, None, None);
        Options {
            element,
            scalar,
            timeout,
            reproducible,
            codec,
            feedback,
            overrides,
            names,
            is_blocking: true,
        }
    }

    /// Checks a collective, and finds its plan. Nothing is sent.
    #[inline(always)]
    pub fn plan(&self, descriptor: &Descriptor) -> Result<Arc<CachedPlan>> {
        let (shape, key) = (descriptor.shape, PlanKey::of(descriptor));
        let mut plans = self.plans.lock();
        match plans.last(shape, &key) {
            Some(plan) => Ok(plan.clone()),
            None => plans.look_up(self.plan_context(), shape, key),
        }
    }

    pub(crate) fn plan_context(&self) -> plan::Context<'_> {
        plan::Context { engine: &self.engine, health: &self.health, stream: &self.stream }
    }

    /// The group as its planner sees it, and as a profile names it.
    pub fn surroundings(&self) -> (Topology, Cluster) {
        let topology = profile::topology(self.engine.sites(self.members()));
        let cluster = profile::cluster(&*self.engine.transport, &topology);
        (topology, cluster)
    }

    /// Forgets all plans, and makes new ones by `tuning`.
    pub fn retune(&self, tuning: &Tuning) {
        *self.plans.lock() = PlanCache::tuned(self.plan_context(), tuning);
    }

    /// Runs `call` on this thread.
    #[inline(always)]
    pub fn block_on<F: Future>(&self, call: F) -> F::Output {
        let mut call = pin!(call);
        // A short call ends in its first poll.
        match call.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(output) => output,
            Poll::Pending => self.wait_for(call),
        }
    }

    #[inline(never)]
    fn wait_for<R>(&self, mut call: Pin<&mut dyn Future<Output = R>>) -> R {
        let mut output = None;
        self.engine.waiter.wait_until(Some(&|| self.quit("it was interrupted")), &mut || {
            if let Poll::Ready(value) = call.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
                output = Some(value);
            }
            output.is_some()
        });
        output.expect("the wait ends with an output")
    }

    /// Counts a non-blocking call in, and makes sure that there is a thread for it.
    pub fn begin_task(&self) -> Result<()> {
        self.engine.progress.start(|| {
            let engine = self.engine.clone();
            move || engine.progress.run(&engine.waiter)
        })?;
        self.in_flight.enter();
        Ok(())
    }

    /// Runs `call` on the progress thread, after a first poll on this one. It follows
    /// [`Group::begin_task`], and calls [`Group::end_task`] before it gives its buffers back.
    pub fn submit(self: &Arc<Self>, call: Pin<Box<dyn Future<Output = ()> + Send>>) {
        self.engine.progress.submit(Task { call, group: self.clone() }, &self.engine.waiter);
    }

    /// Counts a non-blocking call out.
    pub fn end_task(&self) {
        self.in_flight.leave();
    }

    /// Fails the group from collective `from_call` on, and returns its first cause.
    pub(crate) fn fail(&self, cause: Cause, from_call: u64) -> Error {
        let error = self.health.fail(&*self.engine.transport, Failure { cause, from_call });
        self.imports.clear();
        error
    }

    /// Fails every call that has not ended on this rank.
    pub(crate) fn fail_now(&self, cause: Cause) -> Error {
        let cause = cause.within(format_args!("group {:?}", self.health.name));
        self.fail(cause, self.health.serving.load(Ordering::Acquire))
    }

    /// Fails the group on every rank.
    pub fn abort(&self, reason: &str) {
        self.abort_as(ErrorKind::Aborted, reason);
    }

    /// [`Group::abort`] by a rank that is about to leave. A job that can grow takes that as any other leaving.
    pub fn quit(&self, reason: &str) {
        let can_grow = self.engine.transport.admission().is_some();
        self.abort_as(if can_grow { ErrorKind::Left } else { ErrorKind::Aborted }, reason);
    }

    fn abort_as(&self, kind: ErrorKind, reason: &str) {
        let rank = self.health.own_rank();
        self.aborts.fetch_add(1, Ordering::Relaxed);
        self.fail_now(Cause::new(kind, format!("rank {rank} aborted: {reason}"), [rank]));
    }

    /// The deadline of a call whose caller sets none.
    pub fn timeout(&self) -> Duration {
        self.engine.settings.timeout
    }

    /// Whether it has failed, or a member has left it.
    pub fn is_disturbed(&self) -> bool {
        self.health.is_disturbed()
    }

    /// The time on the rank's clock.
    pub fn now(&self) -> Duration {
        self.engine.waiter.tick()
    }

    /// Waits for `span` on the rank's clock, or until the group is disturbed.
    pub fn pause(&self, span: Duration) {
        let mut deadline = Deadline::new(span);
        let has_ended = || deadline.has_ended(&self.engine.waiter) || self.is_disturbed();
        self.engine.waiter.wait_until(Some(&|| self.quit("it was interrupted")), &mut { has_ended });
    }

    pub(crate) fn has_failed(&self) -> bool {
        self.health.failure().is_some()
    }

    /// Lets the calls in flight end within `timeout`, and tells the members that this rank is gone.
    pub(crate) fn leave(&self, timeout: Duration, panicked: bool) {
        // A failed group's earlier calls could still complete, but not quickly.
        if self.has_failed() || !self.in_flight.wait(timeout) {
            let how = if panicked { "it panicked" } else { "its communicator was dropped" };
            self.quit(&format!("{how} with a call in flight"));
            self.in_flight.wait(UNWIND);
        }
        self.health.leave(&*self.engine.transport, panicked, |peer| self.matcher.messages_sent(peer));
    }
}

impl Sequencer for Group {
    fn id(&self) -> u64 {
        self.health.id
    }

    fn status(&self) -> (u64, bool) {
        self.health.status()
    }

    fn serving(&self) -> u64 {
        self.health.serving.load(Ordering::Acquire)
    }

    fn show_woken_requests(&self, each: &mut dyn FnMut(u64)) {
        self.matcher.show_woken(each);
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        self.engine.registry.remove(&self.health);
        self.engine.monitor.remove(&self.health);
    }
}
