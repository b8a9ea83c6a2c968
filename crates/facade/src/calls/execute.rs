//! From a caller's typed buffers to the runtime's descriptor and a device's queue.

use std::sync::Arc;

use allfold_algorithms::Algorithm;
use allfold_device::{Bindings, Combine, Element, RankDevice, Scoped};
use allfold_runtime::{ActiveCall, CachedPlan, Descriptor, Shape};

use super::{CollectiveStats, DeviceCollective};
use crate::{Error, Reduction, Result};

/// A collective, apart from its buffers.
pub(super) struct Operation<'a, 'r, T: Element, D: RankDevice<T>> {
    /// What an average divides by, if not by the number of ranks.
    pub shares: Option<f64>,
    pub shape: Shape<'a>,
    pub reduction: Option<Reduction<'r, T, D>>,
}

impl<'a, 'r, T: Element, D: RankDevice<T>> Operation<'a, 'r, T, D> {
    #[inline]
    pub fn moving(shape: Shape<'a>) -> Self {
        Self { shape, shares: None, reduction: None }
    }

    #[inline]
    pub fn reducing(shape: Shape<'a>, reduction: impl Into<Reduction<'r, T, D>>) -> Self {
        Self { shape, shares: None, reduction: Some(reduction.into()) }
    }

    pub fn into_static(self) -> Operation<'static, 'r, T, D> {
        Operation { shape: self.shape.to_static(), shares: self.shares, reduction: self.reduction }
    }
}

impl<T: Element, D: RankDevice<T>> DeviceCollective<'_, T, D> {
    /// The elements in `buffer`, of the type that the options name.
    #[inline]
    pub(super) fn count(&self, buffer: &D::Buffer) -> Result<usize> {
        self.options.count(self.device.len(buffer) * size_of::<T>())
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

    /// The queue of a call. Every caller drops it before the buffers' borrow ends.
    #[inline(always)]
    pub(super) fn begin<'b>(
        &'b self,
        bindings: Bindings<'b, D::Buffer, D::Kernel>,
    ) -> allfold_device::Result<D::Queue<'b>> {
        self.device.begin_scoped(bindings, Scoped)
    }

    /// Fails if the device would refuse `input`. In a later phase, that would fail the group.
    pub(super) fn check_input(&self, input: &D::Buffer) -> Result<()> {
        Ok(self.begin(self.bind(Some(input), None)).map(drop)?)
    }

    /// Describes a call, checks it, and adds what it needs of the device to `bindings`. Nothing is sent.
    #[inline(always)]
    fn check<'b>(
        &'b self,
        operation: &'b Operation<'_, '_, T, D>,
        bindings: &mut Bindings<'b, D::Buffer, D::Kernel>,
    ) -> Result<(Arc<CachedPlan>, Descriptor<'b>)> {
        let mut descriptor = Descriptor::new(&operation.shape, &self.options, None, 0);
        for buffer in bindings.outputs.iter() {
            descriptor.output += self.count(buffer)?;
            if bindings.outputs.len() > 1 {
                descriptor.output_ends.push(descriptor.output * self.options.element.size());
            }
        }
        descriptor.input = bindings.input.map(|input| self.count(input)).transpose()?;
        if let Some(reduction) = &operation.reduction {
            (bindings.combine, bindings.factor) = (reduction.combine(), reduction.factor());
            (descriptor.reducer, descriptor.factor) = (reduction.reducer(), reduction.scalar_factor());
            descriptor.shares = operation.shares;
            if let (Some(scalar), Some(Combine::Op(_))) = (self.options.scalar, &bindings.combine) {
                (bindings.element, descriptor.reducer) =
                    (scalar.into(), descriptor.reducer.on_arrays_of(scalar));
            }
        }
        let plan = self.group.plan(&descriptor)?;
        bindings.scratch_bytes = plan.scratch_bytes;
        if let Some(factor) = bindings.factor {
            if self.options.scalar.is_some() {
                return Err(operation
                    .shape
                    .refuse("the factor of elements that are arrays must be a number".to_owned()));
            }
            operation.shape.expect("factor", self.count(factor)?, Some(1))?;
        }
        Ok((plan, descriptor))
    }

    /// Checks and runs one collective.
    pub(super) async fn execute<'b>(
        &'b self,
        operation: &'b Operation<'_, '_, T, D>,
        mut bindings: Bindings<'b, D::Buffer, D::Kernel>,
    ) -> Result<CollectiveStats> {
        let (plan, descriptor) = self.check(operation, &mut bindings)?;
        let counters = self.group.run(&plan, &descriptor, &mut self.begin(bindings)?).await?;
        Ok(CollectiveStats::new(plan.algorithm, counters))
    }

    /// [`Self::execute`] on this thread, without a second future to copy the buffers into.
    #[inline]
    pub(super) fn execute_now<'b>(
        &'b self,
        operation: &'b Operation<'_, '_, T, D>,
        mut bindings: Bindings<'b, D::Buffer, D::Kernel>,
    ) -> Result<CollectiveStats> {
        let (plan, descriptor) = self.check(operation, &mut bindings)?;
        // Borrowed where it lies: `?` would copy it.
        let counters = match self.begin(bindings) {
            Ok(ref mut queue) => self.group.block_on(self.group.run(&plan, &descriptor, queue))?,
            Err(error) => return Err(error.into()),
        };
        Ok(CollectiveStats::new(plan.algorithm, counters))
    }

    /// Fails if the checks or the device would refuse the collective. Nothing is sent or changed.
    pub(super) fn dry_run<'b>(
        &'b self,
        operation: &'b Operation<'_, '_, T, D>,
        mut bindings: Bindings<'b, D::Buffer, D::Kernel>,
    ) -> Result<()> {
        self.check(operation, &mut bindings)?;
        Ok(self.begin(bindings).map(drop)?)
    }

    /// Runs one collective as the next phase of `call`.
    pub(super) async fn phase(
        &self,
        call: &mut ActiveCall<'_>,
        operation: Operation<'_, '_, T, D>,
        input: &D::Buffer,
        output: &mut D::Buffer,
    ) -> Result<Algorithm> {
        let mut bindings = self.bind(Some(input), Some(output));
        let (plan, descriptor) = call.require(self.check(&operation, &mut bindings))?;
        let mut queue = call.require(self.begin(bindings))?;
        call.run(&plan, &descriptor, &mut queue).await?;
        Ok(plan.algorithm)
    }
}
