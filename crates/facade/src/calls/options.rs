//! What a caller can set for its calls, before or after it names a device and an element type.

use std::{fmt, marker::PhantomData, sync::Arc, time::Duration};

use allfold_algorithms::Algorithm;
use allfold_device::{Codec, Element, ElementType, RankDevice};
use allfold_runtime::{ErrorFeedback, Group, Options};

use super::DeviceCollective;

/// A group with options that serve any device and element type, from
/// [`Communicator::options`](crate::Communicator::options).
///
/// ```
/// use allfold::{Communicator, Host, ReduceOp};
///
/// let world = Communicator::from_env()?;
/// let careful = world.options().reproducible(true).label("epoch");
/// let loss = careful.on(&Host).all_reduce_value(0.25f32, ReduceOp::Sum)?;
/// let samples = careful.on(&Host).all_reduce_value(32usize, ReduceOp::Sum)?;
/// assert_eq!(loss / samples as f32, 0.25 / 32.0);
/// # Ok::<(), allfold::Error>(())
/// ```
#[derive(Clone, Copy)]
#[must_use]
pub struct CallOptions<'a> {
    pub(super) group: &'a Arc<Group>,
    pub(super) options: Options<'a>,
}

macro_rules! setters {
    ($life:lifetime) => {
        /// Sets the deadline of each call, which covers all of it. Passing it fails the group.
        pub fn timeout(mut self, timeout: Duration) -> Self {
            self.options.timeout = timeout;
            self
        }

        /// Labels each call, with a layer's name for example. Ranks compare labels like types and counts,
        /// so calls that look alike but come in another order are a [`Mismatch`](crate::ErrorKind::Mismatch).
        ///
        /// It costs no extra round. A send and its receive compare theirs too. An empty label is none.
        pub fn label(mut self, label: &$life str) -> Self {
            self.options.names.label = label;
            self
        }

        /// Makes each reduction the left fold in rank order, whatever the length, position or link.
        pub fn reproducible(mut self, reproducible: bool) -> Self {
            self.options.reproducible = reproducible;
            self
        }

        /// Rounds what crosses between hosts, so that a slow link carries fewer bytes. It serves sums and
        /// averages of floats in all-reduce and reduce-scatter, and any other call but a barrier is refused.
        ///
        /// Every rank still gets the same bits, and a NaN or an infinity shows where it was. An element's
        /// error is at most 1/250 of the sum of its magnitudes on all ranks and in the sum. For
        /// [`Codec::Int8`] those are the largest in its block of 128. Values are taken as `f32`, and
        /// a magnitude below its least normal number counts as that. `docs/compression.md` has the details.
        pub fn compress(mut self, codec: Codec) -> Self {
            self.options.codec = Some(codec);
            self
        }

        /// [`compress`](Self::compress), where each call adds back what the last one with this `feedback` lost.
        pub fn compress_with_feedback(mut self, codec: Codec, feedback: &$life ErrorFeedback) -> Self {
            (self.options.codec, self.options.feedback) = (Some(codec), Some(feedback));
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
    };
}

impl<'a, T: Element, D: RankDevice<T>> DeviceCollective<'a, T, D> {
    setters!('a);
}

impl<'a> CallOptions<'a> {
    #[inline]
    pub(crate) fn new(group: &'a Arc<Group>) -> Self {
        Self { group, options: group.options(u8::TYPE) }
    }

    setters!('a);

    /// The group's calls on buffers of `device`, with these options.
    #[inline(always)]
    pub fn on<T: Element, D: RankDevice<T>>(self, device: &'a D) -> DeviceCollective<'a, T, D> {
        let Self { group, mut options } = self;
        (options.element, options.scalar) = (T::TYPE, T::SCALAR);
        options.names.element =
            if matches!(T::TYPE, ElementType::Plain(_)) { std::any::type_name::<T>() } else { "" };
        DeviceCollective { group, device, options, element: PhantomData }
    }
}

impl fmt::Debug for CallOptions<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CallOptions").field("group", &self.group.name()).finish_non_exhaustive()
    }
}
