//! One call's work on a device, in bytes.

use crate::{DeviceError, DeviceErrorKind, Result, Sharing};

/// One of a call's buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Area {
    /// The input, which is never written.
    Input,
    /// The output with this index.
    Output(usize),
    /// Memory that the device provides for the call.
    Scratch,
}

/// Whole elements of one buffer, counted in bytes. It is never empty.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Span {
    /// The buffer.
    pub area: Area,
    /// The first byte.
    pub offset: usize,
    /// The number of bytes.
    pub len: usize,
}

/// Elements to read, as long as the destination.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Operand<'a> {
    /// On the device: the destination itself, or wholly apart from it.
    Local(Span),
    /// From a peer: in a link's memory, at any alignment, and only until the method returns. A
    /// `bool` among them may be any byte; all but zero are `true`.
    Remote(&'a [u8]),
}

/// The two or more operands of a reduction, in order.
#[derive(Clone, Copy)]
pub struct Operands<'a> {
    count: usize,
    get: &'a dyn Fn(usize) -> Operand<'a>,
}

impl<'a> Operands<'a> {
    /// The operands `get(0)` to `get(count - 1)`.
    #[inline]
    pub fn new(count: usize, get: &'a dyn Fn(usize) -> Operand<'a>) -> Self {
        Self { count, get }
    }

    /// The operands, first to last.
    #[inline]
    pub fn iter(&self) -> impl ExactSizeIterator<Item = Operand<'a>> + Clone + use<'a> {
        (0..self.count).map(self.get)
    }
}

/// A device's own name for a download in flight.
pub type Download = u64;

/// The work of one call on a device. No method may block.
///
/// Work takes effect in the order in which it is enqueued, at once or later. A device whose work is
/// done at once, in host memory, implements [`Queue::memory`]; any other is *staged*, and
/// implements [`Queue::is_staged`], the three download methods and [`Queue::is_finished`]. A queue may be dropped with work in flight, when
/// its call fails.
pub trait Queue: Send {
    /// Enqueues `to = from`.
    fn copy(&mut self, to: Span, from: Operand<'_>) -> Result<()>;

    /// Enqueues `to = ((a ∘ b) ∘ c) ∘ …` over `operands`, divided by `divisor` if there is one.
    ///
    /// `f16` and `bf16` are folded and divided in `f32`, and rounded once. An `f16` average that is
    /// finite in `f32` is kept within `f16`'s finite range. A float result that is NaN is the
    /// type's `NAN` constant, so that ranks that repeat a reduction agree to the bit.
    fn reduce(&mut self, to: Span, operands: Operands<'_>, divisor: Option<f64>) -> Result<()>;

    /// Enqueues `to = from × factor` on floats, with the bound factor buffer if `factor` is `None`.
    /// `f16`, `bf16` and `f32` are multiplied in `f32`. `from` may be `to`.
    fn scale(&mut self, to: Span, from: Span, factor: Option<f64>) -> Result<()>;

    /// Whether work completes later, and memory is reached through downloads.
    fn is_staged(&self) -> bool {
        false
    }

    /// Whether reductions give the same bits as on the host. If not, a result that several ranks
    /// would each compute is taken from one of them.
    fn is_exact(&self) -> bool {
        true
    }

    /// The bytes of `span`, on a device that is not staged.
    fn memory(&self, span: Span) -> Option<&[u8]> {
        let _ = span;
        None
    }

    /// [`Queue::reduce`], with a copy of the result in `slot`. Only for devices that have
    /// [`Queue::memory`], which can override it to make one pass of the two.
    fn reduce_and_forward(
        &mut self,
        to: Span,
        operands: Operands<'_>,
        divisor: Option<f64>,
        slot: &mut [u8],
    ) -> Result<()> {
        self.reduce(to, operands, divisor)?;
        slot.copy_from_slice(self.memory(to).ok_or_else(unreachable_memory)?);
        Ok(())
    }

    /// Enqueues a copy of `from` into a staging buffer. A few for each peer are in flight at most.
    fn start_download(&mut self, from: Span) -> Result<Download> {
        let _ = from;
        Err(unreachable_memory())
    }

    /// The staged bytes, once they have arrived.
    fn poll_download(&mut self, download: Download) -> Result<Option<&[u8]>> {
        let _ = download;
        Err(unreachable_memory())
    }

    /// Frees the staging buffer of a download that has arrived.
    fn end_download(&mut self, download: Download) {
        let _ = download;
    }

    /// Whether the device takes more remote operands now. It must get room again by itself.
    fn has_room(&mut self) -> Result<bool> {
        Ok(true)
    }

    /// Submits the work that is enqueued, and tells whether all of it has completed.
    fn is_finished(&mut self) -> Result<bool> {
        Ok(true)
    }

    /// How peers read this device's memory directly. Only allfold's own devices have a way.
    #[doc(hidden)]
    fn sharing(&mut self) -> Option<&mut dyn Sharing> {
        None
    }
}

fn unreachable_memory() -> DeviceError {
    DeviceError::new(
        DeviceErrorKind::Unsupported,
        "the device's queue implements neither `memory` nor downloads",
    )
}
