//! From a caller's arguments to a program running on a device.

use std::sync::Arc;

use allfold_algorithms::Algorithm;
use allfold_device::{Bindings, Element, Queue, RankDevice};
use allfold_runtime::executor::Signature;

use super::{CollectiveStats, DeviceCollective, Options};
use crate::{
    Error, ErrorKind, Reduction, Result,
    runtime::{ActiveCall, CachedPlan, CallArguments, CallOptions, Group, PlanKey, Reducer, Shape},
};

/// The largest element, which is what a frame of every built-in link can carry.
const MAX_ELEMENT_BYTES: usize = 16 << 10;

/// A collective, apart from its buffers.
pub(super) struct Operation<'a, 'r, T: Element, D: RankDevice<T>> {
    pub shape: Shape<'a>,
    pub reduction: Option<Reduction<'r, T, D>>,
}

impl<'a, 'r, T: Element, D: RankDevice<T>> Operation<'a, 'r, T, D> {
    #[inline]
    pub fn moving(shape: Shape<'a>) -> Self {
        Self { shape, reduction: None }
    }

    #[inline]
    pub fn reducing(shape: Shape<'a>, reduction: impl Into<Reduction<'r, T, D>>) -> Self {
        Self { shape, reduction: Some(reduction.into()) }
    }

    pub fn into_static(self) -> Operation<'static, 'r, T, D> {
        Operation { shape: self.shape.to_static(), reduction: self.reduction }
    }
}

/// A collective that is ready to run.
struct Checked {
    plan: Arc<CachedPlan>,
    arguments: CallArguments,
}

impl Checked {
    /// Runs the collective as a call of its own.
    async fn run(
        &self,
        group: &Group,
        options: &CallOptions<'_>,
        queue: &mut dyn Queue,
    ) -> Result<CollectiveStats> {
        self.check_exactness(queue)?;
        let mut active = ActiveCall::enter(group, self.plan.signature, options);
        self.plan.run(&mut active, self.plan.signature, &self.arguments, queue).await?;
        Ok(CollectiveStats::new(self.plan.algorithm, active.finish()))
    }

    fn run_now(
        &self,
        group: &Group,
        options: &CallOptions<'_>,
        queue: &mut dyn Queue,
    ) -> Result<CollectiveStats> {
        if queue.is_staged() {
            return group.block_on(self.run(group, options, queue));
        }
        self.check_exactness(queue)?;
        let mut active = ActiveCall::enter(group, self.plan.signature, options);
        self.plan.run_now(&mut active, &self.arguments, queue)?;
        Ok(CollectiveStats::new(self.plan.algorithm, active.finish()))
    }

    #[inline]
    fn check_exactness(&self, queue: &dyn Queue) -> Result<()> {
        let Signature { flags, op, .. } = self.plan.signature;
        // A user's kernel has no host result to equal: it only has to be applied in rank order.
        if flags & Signature::REPRODUCIBLE != 0 && op != Reducer::KERNEL.0 && !queue.is_exact() {
            let reason = "reproducible mode needs a device that rounds as the host does";
            return Err(Error::new(ErrorKind::Unsupported, reason));
        }
        Ok(())
    }
}

impl Options<'_> {
    /// The number of elements in `bytes`.
    #[inline(never)]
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
}

impl<T: Element, D: RankDevice<T>> DeviceCollective<'_, T, D> {
    /// The elements in `buffer`, of the type that the options name.
    #[inline]
    pub(super) fn count(&self, buffer: &D::Buffer) -> Result<usize> {
        let len = self.device.len(buffer);
        let (bytes, size) = (len * size_of::<T>(), self.options.element.size());
        if size.is_power_of_two() && size <= MAX_ELEMENT_BYTES && bytes & (size - 1) == 0 {
            return Ok(bytes >> size.trailing_zeros());
        }
        self.options.count(bytes)
    }

    /// A new buffer of `count` elements, of the type that the options name.
    pub(super) fn allocate(&self, count: Option<usize>) -> Result<D::Owned> {
        let bytes = count.and_then(|count| count.checked_mul(self.options.element.size()));
        let bytes = bytes.ok_or_else(|| Error::invalid("the size of the result overflows"))?;
        Ok(self.device.allocate(bytes / size_of::<T>())?)
    }

    /// The buffers of a call.
    #[inline]
    pub(super) fn bind<'b>(
        &self,
        input: Option<&'b D::Buffer>,
        outputs: impl IntoIterator<Item = &'b mut D::Buffer>,
    ) -> Bindings<'b, D::Buffer, D::Kernel> {
        Bindings::new(self.options.element, input, outputs)
    }

    /// Checks a call, and adds what it needs of the device to `bindings`. Nothing is sent.
    #[inline(always)]
    fn check<'b>(
        &self,
        operation: &'b Operation<'_, '_, T, D>,
        bindings: &mut Bindings<'b, D::Buffer, D::Kernel>,
    ) -> Result<Checked> {
        let Options { element, reproducible, overrides, .. } = self.options;
        let (mut output, mut arguments) = (0, CallArguments::default());
        for buffer in bindings.outputs.iter() {
            output += self.count(buffer)?;
            if bindings.outputs.len() > 1 {
                arguments.output_ends.push(output * element.size());
            }
        }
        let input = bindings.input.map(|input| self.count(input)).transpose()?;
        let reducer = operation.reduction.as_ref().map_or(Reducer::NONE, Reduction::reducer);
        let plan = self
            .group
            .plan(&operation.shape, &PlanKey { input, output, element, reducer, reproducible, overrides })?;
        bindings.scratch_bytes = plan.scratch_bytes;
        if let Some(reduction) = &operation.reduction {
            (bindings.combine, bindings.factor) = (reduction.combine(), reduction.factor());
            arguments.factor = reduction.scalar_factor();
        }
        if let Some(factor) = bindings.factor {
            operation.shape.expect("factor", self.count(factor)?, Some(1))?;
        }
        Ok(Checked { plan, arguments })
    }

    /// Checks one collective, and runs it on this thread.
    #[inline]
    pub(super) fn execute_now<'b>(
        &'b self,
        operation: &'b Operation<'_, '_, T, D>,
        mut bindings: Bindings<'b, D::Buffer, D::Kernel>,
    ) -> Result<CollectiveStats> {
        let checked = self.check(operation, &mut bindings)?;
        // Borrowed where it lies: `?` would copy it.
        match self.device.begin(bindings) {
            Ok(ref mut queue) => checked.run_now(self.group, &self.options.call, queue),
            Err(error) => Err(error.into()),
        }
    }

    /// [`Self::execute_now`], where an average divides by `shares` if there are any.
    pub(super) fn execute_shares_now<'b>(
        &'b self,
        operation: &'b Operation<'_, '_, T, D>,
        mut bindings: Bindings<'b, D::Buffer, D::Kernel>,
        shares: Option<f64>,
    ) -> Result<CollectiveStats> {
        let mut checked = self.check(operation, &mut bindings)?;
        checked.arguments.shares = shares;
        checked.run_now(self.group, &self.options.call, &mut self.device.begin(bindings)?)
    }

    /// Fails if the checks or the device would refuse the collective. Nothing is sent or changed.
    pub(super) fn dry_run<'b>(
        &'b self,
        operation: &'b Operation<'_, '_, T, D>,
        mut bindings: Bindings<'b, D::Buffer, D::Kernel>,
    ) -> Result<()> {
        self.check(operation, &mut bindings)?;
        Ok(self.device.begin(bindings).map(drop)?)
    }

    /// Checks and runs one collective.
    pub(super) async fn execute<'b>(
        &'b self,
        operation: &'b Operation<'_, '_, T, D>,
        mut bindings: Bindings<'b, D::Buffer, D::Kernel>,
    ) -> Result<CollectiveStats> {
        let checked = self.check(operation, &mut bindings)?;
        checked.run(self.group, &self.options.call, &mut self.device.begin(bindings)?).await
    }

    /// Runs one collective as a phase of `active`, which shows ranks `call_signature` if they disagree.
    pub(super) async fn phase(
        &self,
        active: &mut ActiveCall<'_>,
        call_signature: Signature,
        shape: Shape<'_>,
        input: &D::Buffer,
        output: &mut D::Buffer,
    ) -> Result<Algorithm> {
        let operation = Operation::moving(shape);
        let mut bindings = self.bind(Some(input), Some(output));
        let Checked { plan, arguments } = active.require(self.check(&operation, &mut bindings))?;
        let mut queue = active.require(self.device.begin(bindings))?;
        let mut signature = call_signature;
        (signature.algorithm, signature.digest) = (plan.signature.algorithm, plan.signature.digest);
        plan.run(active, signature, &arguments, &mut queue).await?;
        Ok(plan.algorithm)
    }

    /// Runs `call` on this thread.
    #[inline]
    pub(super) fn block_on<R>(&self, call: impl Future<Output = R>) -> R {
        self.group.block_on(call)
    }
}
