//! The device for buffers on any GPU that wgpu drives.
//!
//! All work is one of two things: a copy between buffers, or a dispatch of the one shader, which
//! folds operands into destinations at any byte offsets. `step` turns a request into those, `batch`
//! gathers them into one submission, and `stream` follows the submissions of a call.

mod adapters;
mod batch;
mod buffer;
mod context;
mod custom;
mod local;
mod pool;
mod queue;
mod reducer;
mod shader;
mod step;
mod stream;

use std::{fmt, sync::Arc};

pub use buffer::WgpuBuffer;
use context::Context;
pub use custom::WgpuKernel;
pub use queue::WgpuQueue;

use crate::{Bindings, DeviceError, DeviceErrorKind, Element, RankDevice, Result};

/// Buffers on a wgpu device, reduced there by compute shaders.
///
/// A call runs after the work that has been submitted to the device's queue. Clones share their
/// shaders and staging buffers, so make one `Wgpu` for each `wgpu::Device`, and keep it.
#[derive(Clone)]
pub struct Wgpu {
    context: Arc<Context>,
    /// Whether local collectives wait, because the user did not supply the queue.
    waits: bool,
}

impl Wgpu {
    /// Works on your own device and its queue, within their limits and features.
    ///
    /// Local collectives return once they are in `queue`, without waiting for it.
    pub fn new(device: &wgpu::Device, queue: &wgpu::Queue) -> Result<Self> {
        if device.queue() != *queue {
            return Err(invalid("the wgpu queue belongs to another device"));
        }
        Ok(Self { context: Arc::new(Context::new(device.clone(), queue.clone())?), waits: false })
    }

    /// The device that buffers must be made on.
    pub fn device(&self) -> &wgpu::Device {
        &self.context.device
    }

    /// The queue that calls submit their work to.
    pub fn queue(&self) -> &wgpu::Queue {
        &self.context.queue
    }
}

impl fmt::Debug for Wgpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Wgpu").field(&self.device().adapter_info().name).finish()
    }
}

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

fn invalid(message: impl Into<String>) -> DeviceError {
    DeviceError::new(DeviceErrorKind::InvalidArgument, message)
}

fn unsupported(message: impl Into<String>) -> DeviceError {
    DeviceError::new(DeviceErrorKind::Unsupported, message)
}

fn failed(message: impl Into<String>) -> DeviceError {
    DeviceError::new(DeviceErrorKind::Failed, message)
}
