//! Collectives over several buffers of one process, with no communicator.

use std::time::Duration;

use crate::{Combine, Element, RankDevice, Result};

/// A device that can reduce and broadcast among buffers of one process, on one GPU or several.
pub trait LocalDevice<T: Element>: RankDevice<T> + Sized {
    /// Runs `call`, after the work that the user has already given each of its devices.
    ///
    /// Buffers that share a device take one fused pass. A device that was made from the user's
    /// stream or queue is not waited for: the results are ordered before the user's later work on
    /// it. Any other device has finished when this returns. A refusal changes no buffer.
    fn run_local(call: LocalCall<'_, T, Self>) -> Result<()>;
}

/// Which buffers of a [`LocalCall`] are read, and which get the result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LocalCollective {
    /// The root's buffer gets the reduction of all. The others stay.
    Reduce,
    /// Every other buffer gets a copy of the root's.
    Broadcast,
    /// Every buffer gets the same bits: the reduction of all.
    AllReduce,
}

/// One local collective. Its lengths, its root and its operation have been checked.
///
/// A reduction is the left fold in the order of `buffers`, then multiplied by the factor or divided
/// by the divisor, with the rules of [`Queue::reduce`](crate::Queue::reduce): `f16` and `bf16` are
/// rounded once, at the end.
#[non_exhaustive]
pub struct LocalCall<'a, T: Element, D: RankDevice<T>> {
    /// What to do.
    pub collective: LocalCollective,
    /// One buffer or more, each with the device that it is on. They are equally long, and not empty.
    /// A reduction of only one has a factor.
    pub buffers: Vec<(&'a D, &'a mut D::Buffer)>,
    /// The index of the root's buffer. A user's kernel is for its device, in an all-reduce too.
    pub root: usize,
    /// The reduction, unless this is a broadcast. Average and pre-multiplied sum are sums.
    pub combine: Option<Combine<'a, D::Kernel>>,
    /// What a float result is divided by.
    pub divisor: Option<f64>,
    /// What a float result is multiplied by. A call with a divisor has none.
    pub factor: Option<Factor<'a, D::Buffer>>,
    /// The longest that the call may wait for its devices.
    pub timeout: Duration,
}

/// The factor of a pre-multiplied sum.
pub enum Factor<'a, B: ?Sized> {
    /// This number.
    Number(f64),
    /// The one element of this buffer, which is on the root's device.
    Buffer(&'a B),
}

impl<'a, T: Element, D: RankDevice<T>> LocalCall<'a, T, D> {
    /// A call with no reduction yet.
    pub fn new(
        collective: LocalCollective,
        buffers: Vec<(&'a D, &'a mut D::Buffer)>,
        root: usize,
        timeout: Duration,
    ) -> Self {
        Self { collective, buffers, root, combine: None, divisor: None, factor: None, timeout }
    }
}
