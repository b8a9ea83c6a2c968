//! The calls on a device's buffers, each written once for its blocking and non-blocking forms.

mod collectives;
mod execute;
mod local;
mod messages;
mod non_blocking;
mod returning;
mod sparse;

use std::{marker::PhantomData, sync::Arc, time::Duration};

use allfold_algorithms::Algorithm;
use allfold_device::{Element, ElementType, RankDevice, Route};
use allfold_runtime::{Counters, Group, Options};

pub use local::Local;
pub use messages::Message;
pub use non_blocking::NonBlocking;
pub use returning::Gathered;
pub use sparse::Sparse;

/// A group's calls on one device's buffers of `T`, from [`Communicator::on`](crate::Communicator::on).
///
/// Each call returns when this rank's part is done. Its arguments are checked first, and if they
/// are wrong nothing is sent or changed. Ranks and roots are numbered within the group, counts are
/// in elements, and blocks lie in rank order with no gaps.
///
/// A plain name works in place, `_into` from an input to an output, `_v` with a count for each
/// rank, and `_new` returns a new buffer. What is not a result is never changed.
///
/// Options are builder methods, which every rank must set alike, except the timeout:
///
/// ```
/// use std::time::Duration;
///
/// use allfold::{Communicator, Host, ReduceOp};
///
/// let world = Communicator::from_env()?;
/// let careful = world.on(&Host).reproducible(true).timeout(Duration::from_secs(30));
/// careful.all_reduce(&mut [0.25f32, 0.5], ReduceOp::Avg)?;
/// # Ok::<(), allfold::Error>(())
/// ```
#[must_use]
pub struct DeviceCollective<'a, T, D> {
    group: &'a Arc<Group>,
    device: &'a D,
    options: Options<'a>,
    element: PhantomData<fn(T) -> T>,
}

/// What one rank did in one call, counted as it happened.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CollectiveStats {
    /// The algorithm that ran; for a call of several phases, the one that moved its elements.
    pub algorithm: Algorithm,
    /// The rounds in which this rank sent or received. A long buffer repeats them for each segment.
    pub steps: u64,
    /// The bytes sent, without headers.
    pub bytes_sent: u64,
    /// The bytes received, without headers.
    pub bytes_received: u64,
    /// The reductions and scalings given to the device.
    pub kernel_launches: u64,
    /// The most direct way that any of the bytes took, to or from this rank.
    pub route: Route,
}

impl CollectiveStats {
    #[inline]
    fn new(planned: Algorithm, counters: Counters) -> Self {
        let Counters { steps, bytes_sent, bytes_received, kernel_launches, route, algorithm } = counters;
        Self {
            algorithm: algorithm.unwrap_or(planned),
            steps,
            bytes_sent,
            bytes_received,
            kernel_launches,
            route,
        }
    }
}

impl<T, D> Clone for DeviceCollective<'_, T, D> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T, D> Copy for DeviceCollective<'_, T, D> {}

impl<'a, T: Element, D: RankDevice<T>> DeviceCollective<'a, T, D> {
    #[inline]
    pub(crate) fn new(group: &'a Arc<Group>, device: &'a D) -> Self {
        let mut options = group.options(T::TYPE);
        if matches!(T::TYPE, ElementType::Plain(_)) {
            options.names.element = std::any::type_name::<T>();
        }
        Self { group, device, options, element: PhantomData }
    }

    /// Sets the deadline of each call, which covers all of it. Passing it fails the group.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.options.timeout = timeout;
        self
    }

    /// Labels each call, with a layer's name for example. Ranks compare labels like types and counts,
    /// so calls that look alike but come in another order are a [`Mismatch`](crate::ErrorKind::Mismatch).
    ///
    /// It costs no extra round. A send and its receive compare theirs too. An empty label is none.
    pub fn label(mut self, label: &'a str) -> Self {
        self.options.names.label = label;
        self
    }

    /// Makes each reduction the left fold in rank order, whatever the length, position or link.
    pub fn reproducible(mut self, reproducible: bool) -> Self {
        self.options.reproducible = reproducible;
        self
    }

    /// Overrides the planner. If `algorithm` does not apply to a call, the error lists those that do.
    pub fn algorithm(mut self, algorithm: Algorithm) -> Self {
        self.options.overrides.algorithm = Some(algorithm);
        self
    }

    /// Sets how many rings, each in another order, share the data of the ring algorithm.
    pub fn channels(mut self, channels: usize) -> Self {
        self.options.overrides.channels = Some(channels);
        self
    }

    /// Sets how many bytes of each block are worked on at a time; one element at least.
    pub fn segment_bytes(mut self, bytes: usize) -> Self {
        self.options.overrides.segment_bytes = Some(bytes);
        self
    }

    /// The same calls, with these options, returning [`Work`](crate::Work) at once.
    pub fn non_blocking(self) -> NonBlocking<'a, T, D> {
        NonBlocking(self)
    }
}

impl<D: RankDevice<u8>> DeviceCollective<'_, u8, D> {
    /// Reads the bytes of every buffer as elements of a type that is named at run time.
    ///
    /// Counts are then in those elements, and ranks that use the Rust type can be in the same call.
    pub fn as_type(mut self, element: impl Into<ElementType>) -> Self {
        self.options.element = element.into();
        self
    }
}
