//! The calls on a device's buffers, each written once for its blocking and non-blocking forms.

mod collectives;
mod execute;
mod local;
mod location;
mod messages;
mod non_blocking;
mod objects;
mod options;
mod returning;
mod scope;
mod sparse;
mod values;

use std::{marker::PhantomData, sync::Arc};

use allfold_algorithms::Algorithm;
use allfold_device::{DType, Element, ElementType, RankDevice, Route};
use allfold_runtime::{Counters, Group, Options};

pub use local::Local;
pub use messages::{Message, Received};
pub use non_blocking::NonBlocking;
pub use options::CallOptions;
pub use returning::Gathered;
pub use scope::{Scope, scope};
pub use sparse::Sparse;

/// A group's calls on one device's buffers of `T`, from [`Communicator::on`](crate::Communicator::on).
///
/// Each call returns when this rank's part is done. Its arguments are checked first, and if they
/// are wrong nothing is sent or changed. Ranks and roots are numbered within the group, counts are
/// in elements, and blocks lie in rank order with no gaps.
///
/// A plain name works in place, `_into` from an input to an output, `_v` with a count for each
/// rank, and `_new` returns a new buffer. What is not a result is never changed. On the host, `_value`
/// takes one element and returns one, and `_object` moves serde values.
///
/// Options are builder methods, which every rank must set alike, except the timeout. [`CallOptions`]
/// holds them for several element types.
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
    /// The same calls, with these options, returning [`Work`](crate::Work) at once.
    pub fn non_blocking(self) -> NonBlocking<'a, T, D> {
        NonBlocking(self, ())
    }

    /// [`non_blocking`](Self::non_blocking) calls that may borrow their buffers until `scope` ends.
    pub fn scoped<'s, 'scope, 'env>(
        self,
        scope: &'s Scope<'scope, 'env>,
    ) -> NonBlocking<'a, T, D, &'s Scope<'scope, 'env>> {
        NonBlocking(self, scope)
    }
}

impl<D: RankDevice<u8>> DeviceCollective<'_, u8, D> {
    /// Reads the bytes of every buffer as elements of a type that is named at run time.
    ///
    /// Counts are then in those elements, and ranks that use the Rust type can be in the same call.
    pub fn as_type(mut self, element: impl Into<ElementType>) -> Self {
        (self.options.element, self.options.names.element, self.options.scalar) = (element.into(), "", None);
        self
    }

    /// For bindings: [`as_type`](Self::as_type) for a struct with this `name`, or an array of `scalar`.
    #[doc(hidden)]
    pub fn as_plain(self, bytes: usize, name: &'static str, scalar: Option<DType>) -> Self {
        let mut plain = self.as_type(ElementType::Plain(bytes));
        (plain.options.names.element, plain.options.scalar) = (name, scalar);
        plain
    }
}
