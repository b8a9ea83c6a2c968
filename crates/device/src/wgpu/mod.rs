//! The device for buffers on any GPU that wgpu drives.
//!
//! All work is one of two things: a copy between buffers, or a dispatch of a shader, which folds
//! operands into destinations at any byte offsets. `split` cuts a request into those, `step` lays out
//! a dispatch, `batch` gathers them into one submission, and `stream` follows the submissions of a call.

mod adapters;
mod areas;
mod batch;
mod buffer;
mod context;
mod custom;
mod device;
mod errors;
mod local;
mod pool;
mod queue;
mod reducer;
mod region;
mod shader;
mod source;
mod split;
mod step;
mod stream;
#[cfg(test)]
mod tests;

pub use buffer::WgpuBuffer;
pub use custom::WgpuKernel;
pub use device::Wgpu;
pub use queue::WgpuQueue;

use crate::{Bindings, Element, RankDevice, Result};

impl<T: Element> RankDevice<T> for Wgpu {
    type Buffer = WgpuBuffer<T>;
    type Owned = WgpuBuffer<T>;
    type Kernel = WgpuKernel<T>;
    type Queue<'a> = WgpuQueue<'a>;

    fn len(&self, buffer: &WgpuBuffer<T>) -> usize {
        buffer.len()
    }

    fn allocate(&self, len: usize) -> Result<WgpuBuffer<T>> {
        WgpuBuffer::zeroed(&self.context, len)
    }

    fn begin<'a>(&'a self, bindings: Bindings<'a, WgpuBuffer<T>, WgpuKernel<T>>) -> Result<WgpuQueue<'a>> {
        WgpuQueue::new(&self.context, bindings)
    }
}
