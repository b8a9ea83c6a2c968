//! A wgpu device with its queue.

use std::{fmt, sync::Arc};

use super::context::Context;
use crate::{Result, error::invalid};

/// Buffers on a wgpu device, reduced there by compute shaders.
///
/// A call runs after the work that has been submitted to the device's queue. Clones share their
/// shaders and staging buffers, so make one `Wgpu` for each `wgpu::Device`, and keep it.
#[derive(Clone)]
pub struct Wgpu {
    pub(super) context: Arc<Context>,
    /// Whether local collectives wait, because the user did not supply the queue.
    pub(super) is_blocking: bool,
}

impl Wgpu {
    /// Works on your own device and its queue, within their limits and features.
    ///
    /// Local collectives return once they are in `queue`, without waiting for it.
    pub fn new(device: &wgpu::Device, queue: &wgpu::Queue) -> Result<Self> {
        if device.queue() != *queue {
            return Err(invalid("the wgpu queue belongs to another device"));
        }
        Ok(Self { context: Arc::new(Context::new(device.clone(), queue.clone())?), is_blocking: false })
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
