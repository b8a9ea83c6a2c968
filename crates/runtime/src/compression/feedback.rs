//! What rounding has lost, kept for the next call.

use std::{fmt, ops::Range, sync::Arc};

use allfold_device::{Host, RankDevice};
use parking_lot::Mutex;

use crate::{Result, Shape};

/// What this rank's roundings have lost of one buffer, which the next compressed call adds back. Errors then
/// do not pile up over calls, and values too small for the codec still arrive in the end.
///
/// It takes an `f32` of host memory for each value, from its first call, whose length all later ones must
/// have. Clones share that memory. Ranks need not agree on using one.
#[derive(Clone, Default)]
pub struct ErrorFeedback(Arc<Mutex<Vec<f32>>>);

impl ErrorFeedback {
    /// One that has lost nothing yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Refuses a call of `len` values, unless it is the first or as long as that.
    pub(crate) fn fit(&self, shape: &Shape, len: usize) -> Result<()> {
        let mut residual = self.0.lock();
        if residual.is_empty() {
            *residual = Host.allocate(len)?;
        } else if residual.len() != len {
            let earlier = residual.len();
            return Err(shape.refuse(format!(
                "the error feedback is that of a buffer of {earlier} values, not {len}; give each buffer its own"
            )));
        }
        Ok(())
    }

    /// Moves what was lost in `range` into `values`.
    pub(super) fn repay(&self, range: Range<usize>, values: &mut [f32]) {
        for (value, lost) in values.iter_mut().zip(&mut self.0.lock()[range]) {
            *value += std::mem::take(lost);
        }
    }

    /// Keeps `weight` times what `values`, which lie in `range`, lost by being `rounded`.
    pub(super) fn record(&self, range: Range<usize>, values: &[f32], rounded: &[f32], weight: f32) {
        for ((lost, value), rounded) in self.0.lock()[range].iter_mut().zip(values).zip(rounded) {
            let error = (value - rounded) * weight;
            // In a reduce-scatter, only the owner of a NaN or an infinity learns to `forget`.
            *lost = if error.is_finite() { error } else { 0.0 };
        }
    }

    /// Drops all that was lost.
    pub(super) fn forget(&self) {
        self.0.lock().fill(0.0);
    }
}

impl fmt::Debug for ErrorFeedback {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ErrorFeedback").field("len", &self.0.lock().len()).finish()
    }
}
