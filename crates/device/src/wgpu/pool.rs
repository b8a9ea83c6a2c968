//! Staging and scratch buffers, kept from one step and one call to the next.

use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use parking_lot::Mutex;
use wgpu::{BufferAsyncError, BufferUsages};

use super::{
    context::{Context, create_buffer},
    failed,
};
use crate::{DeviceError, Result};

/// Written by the host. It is mapped whenever the pool lends it.
pub const UPLOAD: BufferUsages = BufferUsages::MAP_WRITE.union(BufferUsages::COPY_SRC);
/// Read by the host.
pub const READBACK: BufferUsages = BufferUsages::MAP_READ.union(BufferUsages::COPY_DST);
/// On the device. The queue orders its uses, so it may go back once its work has been submitted.
pub const STORAGE: BufferUsages =
    BufferUsages::STORAGE.union(BufferUsages::COPY_SRC).union(BufferUsages::COPY_DST);

const SMALLEST_BYTES: u64 = 4 << 10;
/// The most that a device keeps between calls. The buffers that have been idle longest go first.
const KEPT_BYTES: u64 = 128 << 20;

/// The outcome of mapping a buffer, which comes when the work that uses the buffer has completed.
#[derive(Clone, Default)]
pub struct Mapping(Arc<OnceLock<Result<(), BufferAsyncError>>>);

impl Mapping {
    pub fn callback(&self) -> impl FnOnce(Result<(), BufferAsyncError>) + Send + use<> {
        let outcome = self.0.clone();
        move |result| drop(outcome.set(result))
    }

    pub fn is_done(&self) -> Result<bool> {
        match self.0.get() {
            Some(Err(_)) => Err(lost()),
            outcome => Ok(outcome.is_some()),
        }
    }
}

/// wgpu reports the loss of a device only to a callback that belongs to its owner. Here it shows as
/// a staging buffer that cannot be mapped.
pub fn lost() -> DeviceError {
    failed("the wgpu device was lost or destroyed")
}

#[derive(Default)]
pub struct Pool {
    idle: Mutex<Vec<(wgpu::Buffer, Option<Mapping>)>>,
    /// Numbers the buffers' labels, so that a debugger shows how well they are reused.
    made: AtomicU64,
}

impl Pool {
    /// Keeps `buffer`, to be lent again once `mapping` is done.
    pub fn give(&self, buffer: wgpu::Buffer, mapping: Option<Mapping>) {
        let mut idle = self.idle.lock();
        idle.push((buffer, mapping));
        let mut bytes: u64 = idle.iter().map(|(buffer, _)| buffer.size()).sum();
        while bytes > KEPT_BYTES {
            bytes -= idle.remove(0).0.size();
        }
    }

    fn take(&self, usage: BufferUsages, size: u64) -> Option<wgpu::Buffer> {
        let mut idle = self.idle.lock();
        let found = idle.iter().rposition(|(buffer, mapping)| {
            let is_ready = || mapping.as_ref().is_none_or(|mapping| mapping.is_done().unwrap_or(false));
            buffer.size() == size && buffer.usage() == usage && is_ready()
        })?;
        Some(idle.remove(found).0)
    }
}

impl Context {
    /// A buffer of `bytes` or more, with any contents.
    pub fn borrow_buffer(&self, usage: BufferUsages, bytes: u64) -> Result<wgpu::Buffer> {
        let class = bytes.max(SMALLEST_BYTES).next_power_of_two();
        let size = if class <= self.limits.buffer_bytes { class } else { bytes.next_multiple_of(4) };
        match self.pool.take(usage, size) {
            Some(buffer) => Ok(buffer),
            None => {
                let label = format!("allfold staging {}", self.pool.made.fetch_add(1, Relaxed));
                create_buffer(&self.device, &label, size, usage)
            }
        }
    }
}
