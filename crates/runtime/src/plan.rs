//! From a collective's shape and lengths to this rank's program.

use std::sync::OnceLock;

use allfold_algorithms::{Algorithm, Call, Collective, Counts, Scaling, build};
use allfold_device::{Codec, DType, ElementType, ReduceOp};
use allfold_planner::{Buffers, Candidate, Choice, Overrides, Planner};
use allfold_transport::mux::Stream;

use crate::{
    Descriptor, Options, Result,
    compression::{self, Compressed},
    describe::{self, CallName, Reducer},
    digest::digest,
    engine::Engine,
    error::not_applicable,
    executor::{Lending, Program},
    health::Health,
    references::{LEAST_DEVICE_BYTES, LEAST_SHARED_BYTES, LEAST_SINGLE_COPY_BYTES},
    shape::Shape,
    signature::Signature,
};

/// The group for which a plan is made.
#[derive(Clone, Copy)]
pub(crate) struct Context<'a> {
    pub engine: &'a Engine,
    pub health: &'a Health,
    pub stream: &'a Stream,
}

/// All that a collective's plan depends on beside its [`Shape`], as its caller gave it.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct PlanKey {
    /// The elements of the input, which an in-place call lacks.
    pub input: Option<usize>,
    pub output: usize,
    pub element: ElementType,
    pub reducer: Reducer,
    pub reproducible: bool,
    pub codec: Option<Codec>,
    pub overrides: Overrides,
}

impl PlanKey {
    #[inline(always)]
    pub fn of(descriptor: &Descriptor) -> Self {
        let Descriptor { input, output, reducer, .. } = *descriptor;
        let Options { element, reproducible, codec, overrides, .. } = *descriptor.options;
        Self { input, output, element, reducer, reproducible, codec, overrides }
    }

    /// The type that is reduced: the element's, or that of its numbers if it is an array.
    pub fn number(&self) -> ElementType {
        self.reducer.scalar().map_or(self.element, Into::into)
    }

    pub fn values_per_element(&self) -> usize {
        self.element.size() / self.number().size()
    }
}

/// A collective that has passed every check, with this rank's program for it.
pub struct CachedPlan {
    /// The algorithm that was chosen.
    pub algorithm: Algorithm,
    /// The scratch that the queue must have.
    pub scratch_bytes: usize,
    pub(crate) signature: Signature,
    pub(crate) program: Program,
    /// What the program's elements stand for, if they are compressed.
    pub(crate) compressed: Option<Box<compression::Layout>>,
    /// Whether the call is long enough to be planned anew if all its ranks have the same kind of buffers.
    pub(crate) is_negotiable: bool,
    /// Whether that is worth asking of shared buffers. Tokens between hosts would cost more than they gain.
    pub(crate) suits_shared_buffers: bool,
    /// Those plans, by kind, once they have been needed.
    pub(crate) others: [OnceLock<Box<CachedPlan>>; 4],
    /// Whether ranks that have agreed on this plan keep to it for the same signature. Then it must suit any
    /// device's queue as that was begun, and each rank's signature must tell the whole call.
    pub(crate) is_lasting: bool,
    /// What an average multiplies each share by, and divides the sum by.
    pub(crate) factor: Option<f64>,
    pub(crate) divisor: Option<f64>,
    /// Whether ranks whose devices round differently would end with different bits.
    pub(crate) may_diverge: bool,
}

impl CachedPlan {
    /// Checks `key`, and builds this rank's program for it.
    pub(crate) fn new(context: Context, planner: &Planner, shape: &Shape, key: &PlanKey) -> Result<Self> {
        let Health { members, position, .. } = context.health;
        let (position, size) = (*position, members.len());
        let (PlanKey { input, output, reducer, .. }, collective) = (key, shape.collective);
        // Ranks that name different element types or codecs are still at the same barrier.
        let is_barrier = collective == Collective::Barrier;
        let (element, codec) = if is_barrier { (DType::U8.into(), None) } else { (key.element, key.codec) };
        let op = reducer.op();
        let number = key.number();
        op.map_or(Ok(()), |op| shape.check_op(op, number))?;
        let counts = shape.resolve(position, size, *input, *output)?;
        let (count, form, per_rank): (usize, usize, &[usize]) = match &counts {
            Counts::Equal(count) => (*count, 0, &[]),
            Counts::PerRank(counts) => (counts.iter().sum(), 1, counts),
            Counts::PerPair { .. } => (input.unwrap_or(*output), 2, &[]),
        };
        let sign = |algorithm: Algorithm, settings: &[usize], flags: u8| {
            let hashed = [&[form], settings, per_rank, planner.hosts()].concat();
            let mut signature = describe::signature(CallName::Single(collective), element, count);
            signature.digest = digest(0, hashed.into_iter().map(|word| word as u64)) as u32;
            (signature.op, signature.root, signature.algorithm) =
                (reducer.0, shape.root as u32, algorithm as u8);
            signature.flags = flags | codec.map_or(0, Signature::flag_of);
            signature
        };
        if let Some(codec) = codec
            && let Some(compressed) = Compressed::new(context, planner, (shape, key, &counts), codec)?
        {
            let Compressed { algorithm, program, layout, settings } = compressed;
            return Ok(Self {
                compressed: Some(Box::new(layout)),
                divisor: (op == Some(ReduceOp::Avg)).then_some(size as f64),
                ..Self::plain(algorithm, sign(algorithm, &settings, 0), program)
            });
        }
        let is_float = matches!(number, ElementType::Builtin(dtype) if dtype.is_float());
        // Built-in reductions of integers give the same in any order.
        let order_matters = *reducer == Reducer::KERNEL || (op.is_some() && is_float);
        let scaling = match op {
            Some(ReduceOp::PremulSum(_)) => Scaling::Always,
            Some(ReduceOp::Avg) if number == DType::F16.into() => Scaling::IfPartial,
            _ => Scaling::Never,
        };
        let (root, reproducible) = (shape.root, key.reproducible && order_matters);
        // Within a host a codec is not used, but its bound holds: partial sums of halves would break it.
        let folds_once = reproducible || (codec.is_some() && number.size() < size_of::<f32>());
        let call = Call {
            collective,
            counts: counts.clone(),
            root,
            in_place: input.is_none(),
            scaling,
            reproducible: folds_once,
        };

        let Candidate { choice: Choice { method, segment, lanes }, scratch_slots, .. } =
            choose(context.engine, planner, &call, element.size(), key.overrides)?;
        let schedule = build(&call, method, position, planner.hosts()).map_err(not_applicable)?;
        let place = (context.stream, &members[..], position);
        let (forced_bytes, buffers) = (key.overrides.segment_bytes, planner.buffers());
        // A forced segment lets short calls take the paths of long ones.
        let least = |bytes: usize| forced_bytes.map_or(bytes, |forced| forced.clamp(1, bytes));
        let lending = Lending {
            hosts: planner.hosts(),
            least_bytes: if buffers == Buffers::Any { least(LEAST_SHARED_BYTES) } else { 1 },
            least_single_copy_bytes: least(LEAST_SINGLE_COPY_BYTES),
            uses_pools: buffers.are_on_gpus(),
        };
        let program =
            Program::bind(&schedule, &call.counts, place, element.size(), (segment, lanes), &lending);
        let bytes = whole_array(collective, &counts, count, size).saturating_mul(element.size());
        let some_share_a_host = planner.topology().host_count() < size;

        let ranks = size as f64;
        let (factor, divisor) = match op {
            // A power of two keeps partial sums in range without rounding the shares.
            Some(ReduceOp::Avg) if program.scales() => {
                let factor = (size.next_power_of_two() as f64).recip();
                (Some(factor), Some(ranks * factor))
            }
            Some(ReduceOp::Avg) => (None, Some(ranks)),
            _ => (None, None),
        };
        let settings = [method.bulk.into(), method.channels, segment, lanes, forced_bytes.is_some().into()];
        let signature =
            sign(method.algorithm, &settings, if reproducible { Signature::REPRODUCIBLE } else { 0 });
        Ok(Self {
            suits_shared_buffers: program.may_lend && planner.topology().host_count() == 1,
            is_negotiable: bytes >= least(LEAST_DEVICE_BYTES) && some_share_a_host,
            is_lasting: buffers.are_on_gpus()
                && scratch_slots == 0
                && !matches!(counts, Counts::PerPair { .. }),
            factor,
            divisor,
            may_diverge: schedule.redundant && order_matters && collective == Collective::AllReduce,
            ..Self::plain(method.algorithm, signature, program)
        })
    }

    /// A plan that only runs `program`.
    fn plain(algorithm: Algorithm, signature: Signature, program: Program) -> Self {
        Self {
            algorithm,
            scratch_bytes: program.scratch_bytes(),
            signature,
            program,
            compressed: None,
            is_negotiable: false,
            suits_shared_buffers: false,
            others: Default::default(),
            is_lasting: false,
            factor: None,
            divisor: None,
            may_diverge: false,
        }
    }
}

/// The elements of the call's whole array, of which `count` are in its signature. Ranks whose own
/// buffers differ, as in a gather, find the same.
fn whole_array(collective: Collective, counts: &Counts, count: usize, ranks: usize) -> usize {
    match (collective, counts) {
        (_, Counts::Equal(_)) if !collective.counts_whole_buffer() => count.saturating_mul(ranks),
        _ => count,
    }
}

/// The call's own algorithm is required. The communicator's holds only for calls that it applies to.
fn choose(
    engine: &Engine,
    planner: &Planner,
    call: &Call,
    element_bytes: usize,
    overrides: Overrides,
) -> Result<Candidate> {
    let algorithm = overrides.algorithm.or(engine.settings.algorithm);
    let best =
        |overrides| planner.candidates_with(call, element_bytes, overrides).map(|candidates| candidates[0]);
    best(Overrides { algorithm, ..overrides }).or_else(|_| best(overrides)).map_err(not_applicable)
}
