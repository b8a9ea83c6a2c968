//! Staging and scratch buffers, kept from one step and one call to the next.

use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicU64, Ordering::Relaxed},
};

use parking_lot::Mutex;
use wgpu::{BufferAsyncError, BufferUsages};

use super::errors::{checked, lost};
use crate::Result;

/// Written by the host. It is mapped whenever the pool lends it.
pub const UPLOAD: BufferUsages = BufferUsages::MAP_WRITE.union(BufferUsages::COPY_SRC);
/// Read by the host.
pub const READBACK: BufferUsages = BufferUsages::MAP_READ.union(BufferUsages::COPY_DST);
/// On the device. The queue orders its uses, so it may go back once its work has been submitted.
pub const STORAGE: BufferUsages =
    BufferUsages::STORAGE.union(BufferUsages::COPY_SRC).union(BufferUsages::COPY_DST);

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

    /// An idle buffer of exactly this size, or else a new one.
    pub fn take_or_create(
        &self,
        device: &wgpu::Device,
        usage: BufferUsages,
        size: u64,
    ) -> Result<wgpu::Buffer> {
        match self.take(usage, size) {
            Some(buffer) => Ok(buffer),
            None => {
                let label = format!("allfold staging {}", self.made.fetch_add(1, Relaxed));
                create_buffer(device, &label, size, usage)
            }
        }
    }
}

/// A buffer of zeros, mapped if it is for uploads.
pub fn create_buffer(
    device: &wgpu::Device,
    label: &str,
    size: u64,
    usage: BufferUsages,
) -> Result<wgpu::Buffer> {
    let mapped_at_creation = usage.contains(BufferUsages::MAP_WRITE);
    let descriptor = wgpu::BufferDescriptor { label: Some(label), size, usage, mapped_at_creation };
    checked(device, || device.create_buffer(&descriptor))
}
