//! Running a planned collective on a device's queue, as a call of its own or as a phase of one.

use std::{
    future::poll_fn,
    sync::Arc,
    task::{Poll, ready},
};

use allfold_algorithms::{Algorithm, Collective};
use allfold_device::{Bindings, Element, Host, Queue, RankDevice, Route};
use allfold_planner::{Buffers, Overrides};

use crate::{
    ActiveCall, CachedPlan, Counters, Descriptor, Error, ErrorKind, Group, Names, Options, Reducer, Result,
    Shape,
    compression::{self, CodecQueue},
    describe::{self, CallName},
    digest::digest,
    executor::{Negotiation, Run},
    fault::{explain, local_cause},
    outcome::Progress,
    plan::PlanKey,
    references::sharing,
    signature::Signature,
};

impl Group {
    /// Runs a collective that [`Group::plan`] has passed, on the buffers of `queue`.
    #[inline(always)]
    pub async fn run(
        &self,
        plan: &CachedPlan,
        descriptor: &Descriptor<'_>,
        queue: &mut dyn Queue,
    ) -> Result<Counters> {
        if plan.signature.flags & (Signature::REPRODUCIBLE | Signature::CODECS) != 0 {
            check_rounding(plan, descriptor, queue)?;
            if let Some(layout) = &plan.compressed {
                return Box::pin(self.run_compressed(plan, layout, descriptor, queue)).await;
            }
        }
        let mut call = ActiveCall::enter(self, plan.signature, descriptor.options, Some(descriptor));
        let mut phase = Phase::new(&mut call, plan.signature, plan, descriptor);
        // Inside `poll_fn`, which is not inlined, a short call takes 2% more instructions.
        while phase.poll(&mut call, queue)?.is_pending() {
            next_poll().await;
        }
        Ok(call.finish())
    }

    async fn run_compressed(
        &self,
        plan: &CachedPlan,
        layout: &compression::Layout,
        descriptor: &Descriptor<'_>,
        device: &mut dyn Queue,
    ) -> Result<Counters> {
        let route = if device.is_staged() { Route::Staged } else { Route::Link };
        let mut call = ActiveCall::enter(self, plan.signature, descriptor.options, Some(descriptor));
        let mut phase = Phase::new(&mut call, plan.signature, plan, descriptor);
        // The executor's blocks run across coalesced buffers.
        phase.run.output_ends = &[];
        // The workspace is free once the earlier calls have ended.
        poll_fn(|_| call.poll(|_| Ok(Progress::Finished))).await?;
        let mut workspace = std::mem::take(&mut *self.compression.lock());
        let mut queue = CodecQueue::new(device, layout, descriptor, &mut workspace);
        poll_fn(|_| phase.poll(&mut call, &mut queue)).await?;
        queue.finish();
        *self.compression.lock() = workspace;
        call.counters.route = route;
        Ok(call.finish())
    }
}

/// Refuses a reproducible or compressed call for what its plan cannot know.
fn check_rounding(plan: &CachedPlan, descriptor: &Descriptor, queue: &dyn Queue) -> Result<()> {
    let (Signature { flags, op, .. }, options) = (plan.signature, descriptor.options);
    // A user's kernel has no host result to equal: it only has to be applied in rank order.
    if flags & Signature::REPRODUCIBLE != 0 && op != Reducer::KERNEL.0 && !queue.is_exact() {
        let reason = "reproducible mode needs a device that rounds as the host does";
        return Err(Error::new(ErrorKind::Unsupported, reason));
    }
    let key = PlanKey::of(descriptor);
    let values = key.input.unwrap_or(key.output) * key.values_per_element();
    options.feedback.map_or(Ok(()), |feedback| feedback.fit(descriptor.shape, values))
}

/// Is pending once.
fn next_poll() -> impl Future<Output = ()> {
    let mut is_resumed = false;
    poll_fn(move |_| if std::mem::replace(&mut is_resumed, true) { Poll::Ready(()) } else { Poll::Pending })
}

impl ActiveCall<'_> {
    /// Runs a collective that [`Group::plan`] has passed as this call's next phase.
    pub async fn run(
        &mut self,
        plan: &CachedPlan,
        descriptor: &Descriptor<'_>,
        queue: &mut dyn Queue,
    ) -> Result<()> {
        let Signature { algorithm, digest, .. } = plan.signature;
        let mut phase = Phase::new(self, Signature { algorithm, digest, ..self.signature }, plan, descriptor);
        poll_fn(|_| phase.poll(self, queue)).await
    }

    /// Moves this library's own numbers, in host memory, as this call's next phase.
    pub async fn exchange(&mut self, shape: Shape<'_>, input: &[u64], output: &mut [u64]) -> Result<()> {
        let options = Options { element: u64::TYPE, overrides: Overrides::default(), ..*self.options };
        let descriptor = Descriptor::new(&shape, &options, Some(input.len()), output.len());
        let plan = self.require(self.group.plan(&descriptor))?;
        let mut bindings = Bindings::new(u64::TYPE, Some(input), Some(output));
        bindings.scratch_bytes = plan.scratch_bytes;
        let mut queue = self.require(Host.begin(bindings))?;
        self.run(&plan, &descriptor, &mut queue).await
    }

    /// An all-gather or an all-to-all of `counts`, as this call's next phase.
    pub async fn exchange_counts(&mut self, collective: Collective, counts: &[usize]) -> Result<Vec<usize>> {
        let copies = if collective == Collective::AllGather { self.group.size() } else { 1 };
        let input: Vec<u64> = counts.iter().map(|&count| count as u64).collect();
        let mut output = vec![0; input.len() * copies];
        self.exchange(Shape::of(collective), &input, &mut output).await?;
        Ok(output.into_iter().map(|count| usize::try_from(count).unwrap_or(usize::MAX)).collect())
    }

    /// Waits until the device has done all that `queue` has been given, or stands behind.
    pub async fn settle(&mut self, queue: &mut dyn Queue) -> Result<()> {
        poll_fn(|_| self.poll_device(queue)).await
    }

    fn poll_device(&mut self, queue: &mut dyn Queue) -> Poll<Result<()>> {
        let health = &self.group.health;
        self.poll(|_| match queue.is_finished() {
            Ok(finished) => Ok(if finished { Progress::Finished } else { Progress::Busy }),
            Err(error) => Err(local_cause(health, error.into())),
        })
    }
}

/// One planned collective under way.
struct Phase<'a> {
    plan: &'a CachedPlan,
    descriptor: &'a Descriptor<'a>,
    run: Run<'a>,
    stage: Stage,
    /// Whether the stage's executor has been started.
    has_started: bool,
}

enum Stage {
    New,
    /// A barrier waits for its device's earlier work.
    Settling,
    /// A long call finds out whether another plan suits all its ranks.
    Negotiating(Option<Negotiation>),
    Links,
    /// A broadcast gives every rank the first one's bits, since their devices round differently.
    Converging(Arc<CachedPlan>),
}

impl<'a> Phase<'a> {
    #[inline(always)]
    fn new<'c: 'a>(
        call: &mut ActiveCall<'c>,
        mut signature: Signature,
        plan: &'a CachedPlan,
        descriptor: &'a Descriptor<'a>,
    ) -> Self {
        let output_ends = &descriptor.output_ends;
        signature.number = call.next_phase();
        if !output_ends.is_empty() {
            signature.digest =
                digest(signature.digest.into(), output_ends.iter().map(|&end| end as u64)) as u32;
        }
        let names = Some(&call.options.names).filter(|names| !names.is_empty());
        if let Some(names) = names.filter(|names| !names.label.is_empty()) {
            signature.digest = digest(signature.digest.into(), [names.label_hash()]) as u32;
            signature.flags |= Signature::LABELLED;
        }
        let run = Self::run_of(plan, descriptor, signature, names);
        Self { plan, descriptor, run, stage: Stage::New, has_started: false }
    }

    #[inline(always)]
    fn run_of(
        plan: &'a CachedPlan,
        descriptor: &'a Descriptor,
        signature: Signature,
        names: Option<&'a Names>,
    ) -> Run<'a> {
        let Descriptor { factor, shares, output_ends, .. } = descriptor;
        let divisor = shares.map(|shares| shares * plan.factor.unwrap_or(1.0)).or(plan.divisor);
        Run {
            program: &plan.program,
            signature,
            names,
            factor: plan.factor.or(*factor),
            divisor,
            output_ends,
        }
    }

    #[inline(always)]
    fn poll(&mut self, call: &mut ActiveCall, queue: &mut dyn Queue) -> Poll<Result<()>> {
        if matches!(self.stage, Stage::New) && !queue.is_staged() && !self.plan.is_negotiable {
            self.stage = Stage::Links;
        }
        if matches!(self.stage, Stage::Links) {
            let met_inexact_device = ready!(poll_links(call, &self.run, &mut self.has_started, queue))?;
            if !(met_inexact_device && self.plan.may_diverge) {
                return Poll::Ready(Ok(()));
            }
            self.converge(call)?;
        }
        self.poll_rare_stages(call, queue)
    }

    /// Only long calls, and those with a staged device on some rank, come here.
    #[inline(never)]
    fn poll_rare_stages(&mut self, call: &mut ActiveCall, queue: &mut dyn Queue) -> Poll<Result<()>> {
        match &mut self.stage {
            Stage::New if self.run.signature.name == CallName::Single(Collective::Barrier).code() => {
                self.enter(Stage::Settling)
            }
            Stage::New if self.plan.is_negotiable => self.enter(Stage::Negotiating(None)),
            Stage::New | Stage::Links => self.enter(Stage::Links),
            Stage::Settling => {
                ready!(call.poll_device(queue))?;
                self.enter(Stage::Links);
            }
            Stage::Negotiating(negotiation) => {
                let buffers = ready!(poll_negotiation(call, &self.run, self.plan, negotiation, queue))?;
                if buffers != Buffers::Any {
                    self.take_plan_for(buffers, call, queue)?;
                }
                self.enter(Stage::Links);
            }
            Stage::Converging(broadcast) => {
                let run = Run { program: &broadcast.program, ..self.run };
                return poll_links(call, &run, &mut self.has_started, queue).map_ok(drop);
            }
        }
        self.poll(call, queue)
    }

    fn enter(&mut self, stage: Stage) {
        (self.stage, self.has_started) = (stage, false);
    }

    fn take_plan_for(
        &mut self,
        buffers: Buffers,
        call: &mut ActiveCall,
        queue: &mut dyn Queue,
    ) -> Result<()> {
        let plan =
            call.group.plans.lock().agree(call.group.plan_context(), self.plan, self.descriptor, buffers);
        self.plan = call.require(plan)?;
        if self.plan.scratch_bytes > 0 {
            call.require(sharing(queue).and_then(|device| device.grow_scratch(self.plan.scratch_bytes)))?;
        }
        // Ranks whose first plans were equal may still differ in these.
        let (first, new) = (self.run.signature, self.plan.signature);
        let digest = digest(first.digest.into(), [new.digest.into()]) as u32;
        let signature = Signature { algorithm: new.algorithm, digest, ..first };
        self.run = Self::run_of(self.plan, self.descriptor, signature, self.run.names);
        call.counters.algorithm = Some(self.plan.algorithm);
        Ok(())
    }

    #[cold]
    fn converge(&mut self, call: &mut ActiveCall) -> Result<()> {
        // A tree moves the output in place, and needs no scratch.
        let overrides = Overrides { algorithm: Some(Algorithm::Tree), ..Overrides::default() };
        let Signature { element, element_bytes, count, .. } = self.run.signature;
        let element = describe::element(element, element_bytes);
        let options = Options { element, overrides, codec: None, ..*call.options };
        let plan = call.group.plan(&Descriptor::new(
            &Shape::of(Collective::Broadcast),
            &options,
            None,
            count as usize,
        ));
        self.enter(Stage::Converging(call.require(plan)?));
        self.run.signature.number = call.next_phase();
        Ok(())
    }
}

/// Tells for which buffers every rank plans the call of `plan`.
fn poll_negotiation(
    call: &mut ActiveCall,
    run: &Run,
    plan: &CachedPlan,
    negotiation: &mut Option<Negotiation>,
    queue: &mut dyn Queue,
) -> Poll<Result<Buffers>> {
    let (group, options, mut agreed) = (call.group, call.options, Buffers::Any);
    let polled = call.poll(|_| {
        if negotiation.is_none()
            && let Some(earlier) = group.plans.lock().agreed(plan, options)
        {
            agreed = earlier;
            return Ok(Progress::Finished);
        }
        let negotiation = negotiation.get_or_insert_with(|| Negotiation::new(plan, queue, group.size()));
        let progress = negotiation.poll(run).or_else(|fault| explain(&group.health, &options.names, fault));
        agreed = negotiation.outcome();
        progress
    });
    polled.map_ok(|()| agreed)
}

/// Advances `run`, and at its end tells whether a device that rounds in its own way took part.
#[inline(always)]
fn poll_links(
    call: &mut ActiveCall,
    run: &Run,
    has_started: &mut bool,
    queue: &mut dyn Queue,
) -> Poll<Result<bool>> {
    let (group, options, mut met_inexact_device) = (call.group, call.options, false);
    let polled = call.poll(|counters| {
        let mut executor = group.executor.lock();
        if !std::mem::replace(has_started, true) {
            executor.start(
                run,
                queue,
                if options.is_blocking { group.engine.waiter.quick_spins() } else { 0 },
            );
        }
        match executor.poll(run, queue) {
            Ok(Progress::Finished) => {
                *counters += executor.counters();
                met_inexact_device = executor.met_inexact_device();
                Ok(Progress::Finished)
            }
            Ok(progress) => Ok(progress),
            Err(fault) => explain(&group.health, &options.names, fault),
        }
    });
    polled.map_ok(|()| met_inexact_device)
}
