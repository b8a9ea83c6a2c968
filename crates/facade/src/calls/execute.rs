//! From a caller's arguments to a program running on a device.

use std::sync::Arc;

use allfold_algorithms::{Algorithm, Call, Collective, Counts, Scaling, executor::Signature};
use allfold_device::{Bindings, DType, Element, ElementType, Queue, RankDevice, ReduceOp};
use allfold_planner::Wishes;

use super::{CollectiveStats, DeviceCollective, Options, shape::Shape};
use crate::{
    Error, ErrorKind, Reduction, Result,
    runtime::{CallName, Group, Phase, Prepared, Turn, digest, element_code, op_code},
};

/// The largest element, which is what a frame of every built-in link can carry.
const MAX_ELEMENT_BYTES: usize = 16 << 10;

/// A collective, apart from its buffers.
pub(super) struct Request<'a, 'r, T: Element, D: RankDevice<T>> {
    pub shape: Shape<'a>,
    pub reduction: Option<Reduction<'r, T, D>>,
}

impl<'a, 'r, T: Element, D: RankDevice<T>> Request<'a, 'r, T, D> {
    #[inline]
    pub fn moving(shape: Shape<'a>) -> Self {
        Self { shape, reduction: None }
    }

    #[inline]
    pub fn reducing(shape: Shape<'a>, reduction: impl Into<Reduction<'r, T, D>>) -> Self {
        Self { shape, reduction: Some(reduction.into()) }
    }

    pub fn into_static(self) -> Request<'static, 'r, T, D> {
        Request { shape: self.shape.into_static(), reduction: self.reduction }
    }
}

/// A collective that has passed every check and has its program.
pub(super) struct Job {
    prepared: Arc<Prepared>,
    pub signature: Signature,
    factor: Option<f64>,
    divisor: Option<f64>,
    /// Where each output ends, in bytes, if there are several.
    joints: Vec<usize>,
    /// Whether ranks whose devices round differently would end with different bits.
    may_diverge: bool,
}

impl Options {
    /// The number of elements in `bytes`.
    #[inline]
    fn count(&self, bytes: usize) -> Result<usize> {
        let (element, size) = (self.element, self.element.size());
        if !(1..=MAX_ELEMENT_BYTES).contains(&size) {
            return Err(Error::invalid(format!("an element has 1 to {MAX_ELEMENT_BYTES} bytes, not {size}")));
        }
        if !bytes.is_multiple_of(size) {
            return Err(Error::invalid(format!("a buffer of {bytes} bytes is no whole number of {element}")));
        }
        Ok(bytes / size)
    }

    /// What ranks compare of a call on this element type.
    #[inline]
    pub fn signature(&self, name: CallName, count: usize) -> Signature {
        let mut signature = Signature::default();
        (signature.name, signature.count, signature.op) = (name.code(), count as u64, op_code(None));
        (signature.element, signature.element_bytes) =
            (element_code(self.element), self.element.size() as u16);
        signature
    }

    /// Checks a call and finds its program. `reduction` holds `None` for a user's kernel.
    pub fn plan(
        &self,
        group: &Group,
        shape: &Shape,
        reduction: Option<Option<ReduceOp>>,
        input: Option<usize>,
        output: usize,
    ) -> Result<Job> {
        // Ranks that name different element types are still at the same barrier.
        if shape.collective == Collective::Barrier && self.element != u8::TYPE {
            return Self { element: u8::TYPE, ..*self }.plan(group, shape, reduction, input, output);
        }
        let op = reduction.flatten();
        op.map_or(Ok(()), |op| op.check(self.element))?;
        let counts = shape.resolve(group.position(), group.size(), input, output)?;
        let count = match &counts {
            Counts::Equal(count) => *count,
            Counts::PerRank(counts) => counts.iter().sum(),
            Counts::PerPair { .. } => input.unwrap_or(output),
        };
        let is_float = matches!(self.element, ElementType::Builtin(dtype) if dtype.is_float());
        // Built-in reductions of integers give the same in any order.
        let order_matters = reduction.is_some_and(|op| is_float || op.is_none());
        let scaling = match op {
            Some(ReduceOp::PremulSum(_)) => Scaling::Always,
            Some(ReduceOp::Avg) if self.element == DType::F16.into() => Scaling::IfPartial,
            _ => Scaling::Never,
        };
        let (collective, root, reproducible) =
            (shape.collective, shape.root, self.reproducible && order_matters);
        let call = Call { collective, counts, root, in_place: input.is_none(), scaling, reproducible };
        let prepared = self.choose(group, call)?;

        let ranks = group.size() as f64;
        let (factor, divisor) = match op {
            Some(ReduceOp::PremulSum(factor)) => (Some(factor), None),
            // A power of two keeps partial sums in range without rounding the shares.
            Some(ReduceOp::Avg) if prepared.program.scales() => {
                let factor = (group.size().next_power_of_two() as f64).recip();
                (Some(factor), Some(ranks * factor))
            }
            Some(ReduceOp::Avg) => (None, Some(ranks)),
            _ => (None, None),
        };
        let mut signature = self.signature(CallName::Single(collective), count);
        (signature.op, signature.root, signature.reproducible) =
            (op_code(reduction), root as u32, reproducible.into());
        (signature.algorithm, signature.digest) = (prepared.algorithm as u8, prepared.digest as u32);
        let may_diverge = prepared.redundant && order_matters && collective == Collective::AllReduce;
        Ok(Job { prepared, signature, factor, divisor, joints: Vec::new(), may_diverge })
    }

    /// The call's own wish is an order. The communicator's holds only for calls that it can serve.
    #[inline]
    fn choose(&self, group: &Group, call: Call) -> Result<Arc<Prepared>> {
        if let (None, algorithm @ Some(_)) = (self.wishes.algorithm, group.engine.settings.algorithm) {
            match group.prepare(call.clone(), self.element.size(), Wishes { algorithm, ..self.wishes }) {
                Err(error) if error.kind() == ErrorKind::Unsupported => {}
                outcome => return outcome,
            }
        }
        group.prepare(call, self.element.size(), self.wishes)
    }
}

impl Job {
    pub fn algorithm(&self) -> Algorithm {
        self.prepared.algorithm
    }

    /// Runs the job within `turn`.
    pub async fn run(
        &self,
        group: &Group,
        options: &Options,
        turn: &mut Turn<'_>,
        queue: &mut dyn Queue,
    ) -> Result<()> {
        let Self { prepared, signature, factor, divisor, joints, .. } = self;
        if signature.name == CallName::Single(Collective::Barrier).code() && queue.is_staged() {
            turn.settle(queue).await?;
        }
        let phase =
            |prepared| Phase { prepared, signature: *signature, factor: *factor, divisor: *divisor, joints };
        let met_inexact_device = turn.run(phase(prepared), queue).await?;
        if met_inexact_device && self.may_diverge {
            // A tree moves the output in place, and needs no scratch.
            let wishes = Wishes { algorithm: Some(Algorithm::Tree), ..Wishes::default() };
            let shape = Shape::of(Collective::Broadcast);
            let broadcast =
                Options { wishes, ..*options }.plan(group, &shape, None, None, signature.count as usize);
            let broadcast = turn.require(broadcast)?;
            turn.run(phase(&broadcast.prepared), queue).await?;
        }
        Ok(())
    }
}

impl<T: Element, D: RankDevice<T>> DeviceCollective<'_, T, D> {
    /// The elements in `buffer`, of the type that the options name.
    #[inline]
    pub(super) fn count(&self, buffer: &D::Buffer) -> Result<usize> {
        let len = self.device.len(buffer);
        if self.options.element == T::TYPE && (1..=MAX_ELEMENT_BYTES).contains(&size_of::<T>()) {
            return Ok(len);
        }
        self.options.count(len * size_of::<T>())
    }

    /// A new buffer of `count` elements, of the type that the options name.
    pub(super) fn allocate(&self, count: Option<usize>) -> Result<D::Owned> {
        let bytes = count.and_then(|count| count.checked_mul(self.options.element.size()));
        let bytes = bytes.ok_or_else(|| Error::invalid("the size of the result overflows"))?;
        Ok(self.device.allocate(bytes / size_of::<T>())?)
    }

    /// Checks a call, and binds its buffers on the device. Nothing is sent.
    #[inline]
    pub(super) fn begin<'b>(
        &'b self,
        request: &'b Request<'_, '_, T, D>,
        input: Option<&'b D::Buffer>,
        outputs: impl IntoIterator<Item = &'b mut D::Buffer>,
    ) -> Result<(Job, D::Queue<'b>)> {
        let reduction = request.reduction.as_ref();
        let mut bindings = Bindings::new(self.options.element, input, outputs);
        let (mut output, mut joints) = (0, Vec::new());
        for buffer in bindings.outputs.iter() {
            output += self.count(buffer)?;
            if bindings.outputs.len() > 1 {
                joints.push(output * self.options.element.size());
            }
        }
        let input = input.map(|input| self.count(input)).transpose()?;
        let mut job =
            self.options.plan(self.group, &request.shape, reduction.map(Reduction::op), input, output)?;
        job.signature.digest = digest(job.prepared.digest, joints.iter().map(|&end| end as u64)) as u32;
        job.joints = joints;

        bindings.scratch_bytes = job.prepared.program.scratch_bytes();
        bindings.combine = reduction.and_then(Reduction::combine);
        bindings.factor = reduction.and_then(Reduction::factor);
        if let Some(factor) = bindings.factor {
            request.shape.expect("factor", self.count(factor)?, Some(1))?;
            job.factor = None;
        }
        Ok((job, self.device.begin(bindings)?))
    }

    /// Checks and runs one collective.
    #[inline]
    pub(super) async fn execute<'b>(
        &'b self,
        request: &'b Request<'_, '_, T, D>,
        input: Option<&'b D::Buffer>,
        output: Option<&'b mut D::Buffer>,
    ) -> Result<CollectiveStats> {
        let (job, mut queue) = self.begin(request, input, output)?;
        self.run(&job, &mut queue).await
    }

    /// Runs `job` as a call of its own.
    #[inline]
    pub(super) async fn run(&self, job: &Job, queue: &mut dyn Queue) -> Result<CollectiveStats> {
        let mut turn = Turn::enter(self.group, job.signature, self.options.timeout);
        job.run(self.group, &self.options, &mut turn, queue).await?;
        Ok(CollectiveStats::new(job.algorithm(), turn.finish()))
    }

    /// Runs one collective as a phase of `turn`, which shows ranks `headline` if they disagree.
    pub(super) async fn phase(
        &self,
        turn: &mut Turn<'_>,
        headline: Signature,
        shape: Shape<'_>,
        input: &D::Buffer,
        output: &mut D::Buffer,
    ) -> Result<Algorithm> {
        let request = Request::moving(shape);
        let (mut job, mut queue) = turn.require(self.begin(&request, Some(input), Some(output)))?;
        let Signature { algorithm, digest, .. } = job.signature;
        job.signature = headline;
        (job.signature.algorithm, job.signature.digest) = (algorithm, digest);
        job.run(self.group, &self.options, turn, &mut queue).await?;
        Ok(job.algorithm())
    }

    /// Runs `call` on this thread.
    #[inline]
    pub(super) fn block_on<R>(&self, call: impl Future<Output = R>) -> R {
        self.group.engine.block_on(call)
    }
}
