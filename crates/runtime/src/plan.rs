//! A collective that has passed every check and has its program.

use crate::executor::{IpcExecutor, Program, Run, Signature};
use allfold_algorithms::{Algorithm, Call, Collective, Counts, Scaling, build};
use allfold_device::{DType, ElementType, Queue, ReduceOp};
use allfold_planner::{Choice, Overrides, Planner};

use crate::{
    ActiveCall, CallName, Group, Shape,
    describe::{self, Reducer},
    digest,
};
use crate::{Result, error::not_applicable};

/// All that a collective's plan depends on beside its [`Shape`], as its caller gave it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct PlanKey {
    /// The elements of the input, which an in-place call lacks.
    pub input: Option<usize>,
    pub output: usize,
    pub element: ElementType,
    pub reducer: Reducer,
    pub reproducible: bool,
    pub overrides: Overrides,
}

impl PlanKey {
    /// The key of a call that reduces nothing.
    pub fn moving(input: Option<usize>, output: usize, element: ElementType, overrides: Overrides) -> Self {
        Self { input, output, element, reducer: Reducer::NONE, reproducible: false, overrides }
    }
}

pub struct CachedPlan {
    pub algorithm: Algorithm,
    pub signature: Signature,
    pub scratch_bytes: usize,
    program: Program,
    /// The same in segments for GPUs, if the call is long enough to go from device to device.
    ipc_program: Option<Program>,
    /// What an average multiplies each share by, and divides the sum by.
    factor: Option<f64>,
    divisor: Option<f64>,
    /// Whether ranks whose devices round differently would end with different bits.
    may_diverge: bool,
}

/// What one run adds to a plan that many share.
#[derive(Default)]
pub struct CallArguments {
    /// The factor of a pre-multiplied sum, unless it is on the device.
    pub factor: Option<f64>,
    /// What an average divides by in place of the number of ranks, if each holds a sum already.
    pub shares: Option<f64>,
    /// Where each output ends, in bytes, if there are several.
    pub output_ends: Vec<usize>,
}

impl CachedPlan {
    /// Checks `key`, and builds this rank's program for it.
    pub(crate) fn new(group: &Group, planner: &Planner, shape: &Shape, key: &PlanKey) -> Result<Self> {
        let (PlanKey { input, output, reducer, .. }, collective) = (key, shape.collective);
        // Ranks that name different element types are still at the same barrier.
        let element = if collective == Collective::Barrier { DType::U8.into() } else { key.element };
        let op = reducer.op();
        op.map_or(Ok(()), |op| op.check(element))?;
        let counts = shape.resolve(group.position(), group.size(), *input, *output)?;
        let (count, form, per_rank): (usize, usize, &[usize]) = match &counts {
            Counts::Equal(count) => (*count, 0, &[]),
            Counts::PerRank(counts) => (counts.iter().sum(), 1, counts),
            Counts::PerPair { .. } => (input.unwrap_or(*output), 2, &[]),
        };
        let is_float = matches!(element, ElementType::Builtin(dtype) if dtype.is_float());
        // Built-in reductions of integers give the same in any order.
        let order_matters = *reducer == Reducer::KERNEL || (op.is_some() && is_float);
        let scaling = match op {
            Some(ReduceOp::PremulSum(_)) => Scaling::Always,
            Some(ReduceOp::Avg) if element == DType::F16.into() => Scaling::IfPartial,
            _ => Scaling::Never,
        };
        let (root, reproducible) = (shape.root, key.reproducible && order_matters);
        let call = Call {
            collective,
            counts: counts.clone(),
            root,
            in_place: input.is_none(),
            scaling,
            reproducible,
        };

        let Choice { method, segment, lanes } = choose(group, planner, &call, element.size(), key.overrides)?;
        let schedule = build(&call, method, group.position(), planner.hosts()).map_err(not_applicable)?;
        let members = &group.health.members;
        let program =
            Program::bind(&schedule, &call, members, group.position(), element.size(), segment, lanes);
        let forced_bytes = key.overrides.segment_bytes;
        let bytes = whole_array(collective, &counts, count, group.size()).saturating_mul(element.size());
        let is_long = bytes >= forced_bytes.unwrap_or(usize::MAX).clamp(1, IpcExecutor::LEAST_CALL_BYTES);
        // Hosts are numbered from 0 with no gaps.
        let some_share_a_host = !planner.hosts().contains(&(group.size() - 1));
        let ipc_program = (is_long && some_share_a_host).then(|| {
            let segment =
                forced_bytes.map_or(IpcExecutor::segment(group.size(), element.size()), |_| segment);
            Program::bind(&schedule, &call, members, group.position(), element.size(), segment, 1)
        });

        let ranks = group.size() as f64;
        let (factor, divisor) = match op {
            // A power of two keeps partial sums in range without rounding the shares.
            Some(ReduceOp::Avg) if program.scales() => {
                let factor = (group.size().next_power_of_two() as f64).recip();
                (Some(factor), Some(ranks * factor))
            }
            Some(ReduceOp::Avg) => (None, Some(ranks)),
            _ => (None, None),
        };
        let settings =
            [form, method.bulk.into(), method.channels, segment, lanes, forced_bytes.is_some().into()];
        let hashed = settings.iter().chain(per_rank).chain(planner.hosts()).map(|&word| word as u64);
        let mut signature = describe::signature(CallName::Single(collective), element, count);
        (signature.op, signature.root, signature.digest) = (reducer.0, root as u32, digest(0, hashed) as u32);
        signature.algorithm = method.algorithm as u8;
        signature.flags = if reproducible { Signature::REPRODUCIBLE } else { 0 };
        Ok(Self {
            algorithm: method.algorithm,
            signature,
            scratch_bytes: program.scratch_bytes(),
            program,
            ipc_program,
            factor,
            divisor,
            may_diverge: schedule.redundant && order_matters && collective == Collective::AllReduce,
        })
    }

    /// Runs the plan within the `active` call, whose frames show `signature`.
    pub async fn run(
        &self,
        active: &mut ActiveCall<'_>,
        signature: Signature,
        arguments: &CallArguments,
        queue: &mut dyn Queue,
    ) -> Result<()> {
        let mut run = self.prepare(active, signature, arguments);
        if signature.name == CallName::Single(Collective::Barrier).code() && queue.is_staged() {
            active.settle(queue).await?;
        }
        let met_inexact_device = if let Some(program) = &self.ipc_program
            && queue.sharing().is_some()
            && let Some(met) = active.run_ipc(Run { program, ..run }, queue).await?
        {
            met
        } else {
            active.run(&mut run, queue).await?
        };
        if met_inexact_device && self.may_diverge {
            converge(active, run, queue).await?;
        }
        Ok(())
    }

    /// [`CachedPlan::run`] on this thread, for a device that is not staged.
    #[inline(always)]
    pub fn run_now(
        &self,
        active: &mut ActiveCall<'_>,
        arguments: &CallArguments,
        queue: &mut dyn Queue,
    ) -> Result<()> {
        let mut run = self.prepare(active, self.signature, arguments);
        if active.run_now(&mut run, queue)? && self.may_diverge {
            active.group.block_on(converge(active, run, queue))?;
        }
        Ok(())
    }

    #[inline(always)]
    fn prepare<'a, 't: 'a>(
        &'a self,
        active: &ActiveCall<'t>,
        mut signature: Signature,
        arguments: &'a CallArguments,
    ) -> Run<'a> {
        let CallArguments { factor, shares, output_ends } = arguments;
        if !output_ends.is_empty() {
            signature.digest =
                digest(signature.digest.into(), output_ends.iter().map(|&end| end as u64)) as u32;
        }
        let names = Some(&active.options.names).filter(|names| !names.is_empty());
        if let Some(names) = names.filter(|names| !names.label.is_empty()) {
            signature.digest = digest(signature.digest.into(), [names.label_hash()]) as u32;
            signature.flags |= Signature::LABELLED;
        }
        Run {
            program: &self.program,
            stream: active.group.stream,
            names,
            signature,
            factor: self.factor.or(*factor),
            divisor: shares.map(|shares| shares * self.factor.unwrap_or(1.0)).or(self.divisor),
            output_ends,
        }
    }
}

/// Gives every rank the bits that the first one found in `run`.
async fn converge(active: &mut ActiveCall<'_>, run: Run<'_>, queue: &mut dyn Queue) -> Result<()> {
    // A tree moves the output in place, and needs no scratch.
    let overrides = Overrides { algorithm: Some(Algorithm::Tree), ..Overrides::default() };
    let Signature { element, element_bytes, count, .. } = run.signature;
    let element = describe::element(element, element_bytes);
    let key = PlanKey::moving(None, count as usize, element, overrides);
    let broadcast = active.require(active.group.plan(&Shape::of(Collective::Broadcast), &key))?;
    active.run(&mut Run { program: &broadcast.program, ..run }, queue).await.map(drop)
}

/// The elements of the call's whole array, of which `count` are in its signature. Ranks whose own
/// buffers differ, as in a gather, find the same.
fn whole_array(collective: Collective, counts: &Counts, count: usize, ranks: usize) -> usize {
    match (collective, counts) {
        (Collective::AllReduce | Collective::Reduce | Collective::Broadcast, _) => count,
        (_, Counts::Equal(_)) => count.saturating_mul(ranks),
        _ => count,
    }
}

/// The call's own algorithm is required. The communicator's holds only for calls that it applies to.
fn choose(
    group: &Group,
    planner: &Planner,
    call: &Call,
    element_bytes: usize,
    overrides: Overrides,
) -> Result<Choice> {
    let algorithm = overrides.algorithm.or(group.engine.settings.algorithm);
    let preferred = planner.choose(call, element_bytes, Overrides { algorithm, ..overrides });
    preferred.or_else(|_| planner.choose(call, element_bytes, overrides)).map_err(not_applicable)
}
