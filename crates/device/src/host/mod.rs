//! The device for buffers in ordinary memory. Its work is done at once, on the calling thread.

mod areas;
mod builtin;
mod cast;
mod custom;
mod kernels;
mod local;
mod queue;
mod scratch;
mod shared;
#[cfg(target_os = "linux")]
mod sharing;
#[cfg(test)]
mod tests;

pub use custom::HostKernel;
pub use kernels::{BULK_BYTES, Encoding, copy_bytes, stream_bytes};
pub use queue::HostQueue;
pub use shared::{Mapping, Process, SharedBuffer};
#[cfg(target_os = "linux")]
pub use sharing::{export_host_memory, locate_host_memory};

use crate::{Bindings, DeviceError, DeviceErrorKind, Element, RankDevice, Result};
use kernels::Level;

/// Buffers in ordinary memory, reduced by the widest vector instructions that the processor has.
#[derive(Clone, Copy, Debug, Default)]
pub struct Host;

impl<T: Element> RankDevice<T> for Host {
    type Buffer = [T];
    type Owned = Vec<T>;
    type Kernel = HostKernel<T>;
    type Queue<'a> = HostQueue<'a>;

    #[inline]
    fn len(&self, buffer: &[T]) -> usize {
        buffer.len()
    }

    fn allocate(&self, len: usize) -> Result<Vec<T>> {
        bytemuck::try_zeroed_vec(len).map_err(|()| {
            let message = format!("cannot allocate {len} elements of {} in host memory", T::TYPE);
            DeviceError::new(DeviceErrorKind::Failed, message)
        })
    }

    #[inline(always)]
    fn begin<'a>(&'a self, bindings: Bindings<'a, [T], HostKernel<T>>) -> Result<HostQueue<'a>> {
        HostQueue::new(bindings, Level::best())
    }
}

#[cold]
fn invalid(message: std::fmt::Arguments<'_>) -> DeviceError {
    DeviceError::new(DeviceErrorKind::InvalidArgument, message.to_string())
}
