//! A user's own reduction.

use std::{
    any::Any,
    fmt,
    marker::PhantomData,
    panic::{AssertUnwindSafe, catch_unwind},
};

use super::{
    areas::Sources,
    builtin::tiles,
    cast::{self, BOOL, copy_valid},
    scratch::Scratch,
};
use crate::{DeviceError, DeviceErrorKind, Element, ElementType, Operand, Operands, Result};

/// The most that a kernel sees at once, unless one element is larger.
const TILE_BYTES: usize = 8 << 10;

/// A user's own reduction on [`Host`](super::Host).
///
/// It holds up the rank's other calls while it runs, so it should neither block nor make calls itself.
///
/// ```
/// use allfold_device::HostKernel;
///
/// let saturating_sum = HostKernel::new(|accumulated: &mut [u8], next: &[u8]| {
///     for (sum, value) in accumulated.iter_mut().zip(next) {
///         *sum = sum.saturating_add(*value);
///     }
/// });
/// ```
pub struct HostKernel<T> {
    pub(super) untyped: UntypedKernel,
    element: PhantomData<fn(&mut [T])>,
}

impl<T: Element> HostKernel<T> {
    /// A reduction that sets `accumulated[i] = accumulated[i] ∘ next[i]` for every `i`.
    ///
    /// The two slices have the same length, and are any run of whole elements of the buffer. A
    /// panic in `combine` fails the call.
    pub fn new(combine: impl Fn(&mut [T], &[T]) + Send + Sync + 'static) -> Self {
        let combine = Box::new(move |accumulated: &mut [u8], next: &[u8]| {
            combine(cast::elements_mut(accumulated), cast::elements(next));
        });
        Self { untyped: UntypedKernel { combine, align: align_of::<T>() }, element: PhantomData }
    }
}

impl<T: Element> fmt::Debug for HostKernel<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "HostKernel<{}>", T::TYPE)
    }
}

type CombineBytes = dyn Fn(&mut [u8], &[u8]) + Send + Sync;

/// A [`HostKernel`] on bytes, which must be valid elements at a multiple of `align`.
pub struct UntypedKernel {
    combine: Box<CombineBytes>,
    align: usize,
}

impl UntypedKernel {
    /// Folds `operands` from the left. The kernel accumulates in a tile of its own, so any operand
    /// may be the destination, at any alignment.
    pub fn fold(
        &self,
        element: ElementType,
        to: &mut [u8],
        sources: &Sources<'_, '_>,
        operands: Operands<'_>,
        mut slot: Option<&mut [u8]>,
    ) -> Result<()> {
        let tile_len = (TILE_BYTES / element.size()).max(1) * element.size();
        let longest = tile_len.min(to.len());
        let mut staging = Scratch::new(2 * longest, self.align)?;
        let (accumulated, staged) = staging.split_at_mut(longest);

        for range in tiles(to.len(), tile_len) {
            let (accumulated, staged) = (&mut accumulated[..range.len()], &mut staged[..range.len()]);
            for (position, operand) in operands.iter().enumerate() {
                let bytes = &sources.get(operand)?.unwrap_or(to)[range.clone()];
                // A peer's bytes may change under the kernel, if that peer fails.
                let is_usable = element != BOOL && matches!(operand, Operand::Local(_));
                if position == 0 {
                    copy_valid(element, accumulated, bytes);
                } else if is_usable && bytes.as_ptr().addr().is_multiple_of(self.align) {
                    self.call(accumulated, bytes)?;
                } else {
                    copy_valid(element, staged, bytes);
                    self.call(accumulated, staged)?;
                }
            }
            copy_valid(element, &mut to[range.clone()], accumulated);
            if let Some(slot) = &mut slot {
                slot[range.clone()].copy_from_slice(&to[range]);
            }
        }
        Ok(())
    }

    fn call(&self, accumulated: &mut [u8], next: &[u8]) -> Result<()> {
        // Unwind safety: a half-written tile is never copied out.
        catch_unwind(AssertUnwindSafe(|| (self.combine)(accumulated, next))).map_err(|panic| {
            let message = format!("the reduction kernel panicked: {}", panic_message(&*panic));
            DeviceError::new(DeviceErrorKind::Failed, message)
        })
    }
}

fn panic_message(panic: &(dyn Any + Send)) -> &str {
    let owned = panic.downcast_ref::<String>().map(String::as_str);
    owned.or_else(|| panic.downcast_ref::<&str>().copied()).unwrap_or("no message")
}
