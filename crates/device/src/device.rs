//! The typed edge of a device.

use std::{
    borrow::BorrowMut,
    ops::{Deref, DerefMut},
};

use smallvec::SmallVec;

use crate::{Element, ElementType, Queue, ReduceOp, Result};

/// Where one rank's buffers of `T` live, and what reduces them.
pub trait RankDevice<T: Element>: Send + Sync {
    /// What callers pass to a collective.
    type Buffer: ?Sized + Send + Sync;
    /// What [`RankDevice::allocate`] returns.
    type Owned: BorrowMut<Self::Buffer> + Send + 'static;
    /// A user's own reduction.
    type Kernel: Send + Sync;
    /// The work of one call.
    type Queue<'a>: Queue
    where
        Self: 'a;

    /// The number of `T` in `buffer`.
    fn len(&self, buffer: &Self::Buffer) -> usize;

    /// A new buffer of `len` zeros.
    fn allocate(&self, len: usize) -> Result<Self::Owned>;

    /// Starts a call on these buffers, after the work that the user has already given the device.
    ///
    /// Nothing has been sent yet, so this is the place to refuse a type or an operation.
    fn begin<'a>(&'a self, bindings: Bindings<'a, Self::Buffer, Self::Kernel>) -> Result<Self::Queue<'a>>;

    /// [`RankDevice::begin`] for allfold's own calls, which can leave it to the queue's `Drop` to keep
    /// work from outliving the buffers.
    #[doc(hidden)]
    #[inline(always)]
    fn begin_scoped<'a>(
        &'a self,
        bindings: Bindings<'a, Self::Buffer, Self::Kernel>,
        _: Scoped,
    ) -> Result<Self::Queue<'a>> {
        self.begin(bindings)
    }
}

/// The promise never to forget a queue. The facade does not export it, so users can neither call nor
/// override what takes it.
#[doc(hidden)]
pub struct Scoped;

/// The buffers and the reduction of one call.
#[non_exhaustive]
pub struct Bindings<'a, B: ?Sized, K> {
    /// The type of the elements: `T`'s own, that of its numbers when a [`ReduceOp`] combines arrays, or
    /// any type when `T` is `u8`.
    pub element: ElementType,
    /// The buffer behind [`Area::Input`](crate::Area::Input).
    pub input: Option<&'a B>,
    /// The buffers behind [`Area::Output`](crate::Area::Output). In-place calls read them too.
    pub outputs: Outputs<'a, B>,
    /// The size of [`Area::Scratch`](crate::Area::Scratch). Its first contents do not matter.
    pub scratch_bytes: usize,
    /// What [`Queue::reduce`] does, if the call reduces.
    pub combine: Option<Combine<'a, K>>,
    /// The one-element buffer that [`Queue::scale`] multiplies by when it is given no number.
    pub factor: Option<&'a B>,
}

impl<'a, B: ?Sized, K> Bindings<'a, B, K> {
    /// A call that only moves elements, with no scratch.
    #[inline]
    pub fn new(
        element: ElementType,
        input: Option<&'a B>,
        outputs: impl IntoIterator<Item = &'a mut B>,
    ) -> Self {
        let mut each = outputs.into_iter();
        let mut outputs =
            Outputs(each.next().map_or_else(SmallVec::new, |first| SmallVec::from_buf([first])));
        each.for_each(|output| outputs.0.push(output));
        Self { element, input, outputs, scratch_bytes: 0, combine: None, factor: None }
    }
}

/// The writable buffers of a call, as a slice.
pub struct Outputs<'a, B: ?Sized>(SmallVec<[&'a mut B; 1]>);

impl<'a, B: ?Sized> Deref for Outputs<'a, B> {
    type Target = [&'a mut B];

    #[inline]
    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl<B: ?Sized> DerefMut for Outputs<'_, B> {
    #[inline]
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}

impl<'a, B: ?Sized> Outputs<'a, B> {
    /// The buffers, for as long as the call lasts.
    #[inline]
    pub fn into_buffers(self) -> impl ExactSizeIterator<Item = &'a mut B> {
        self.0.into_iter()
    }
}

/// How a call combines elements.
#[non_exhaustive]
pub enum Combine<'a, K> {
    /// A built-in operation that is defined for the element type. To [`Queue::reduce`], average and
    /// pre-multiplied sum are sums: the division and the factor are asked for apart.
    Op(ReduceOp),
    /// The user's kernel.
    Kernel(&'a K),
}
