//! Device memory for work on the user's own streams, which later calls use again.

use cudarc::driver::CudaEvent;
use parking_lot::Mutex;

use super::{
    device::Cuda,
    driver::{self, Region},
};
use crate::Result;

/// Sizes are powers of two from this one, so that few kinds pile up.
const MIN_BYTES: usize = 1 << 20;

/// The blocks of one context that no call holds. They are never freed.
#[derive(Default)]
pub struct ScratchList(Mutex<Vec<Block>>);

struct Block {
    region: Region,
    /// The handle of the stream that used it last, and the end of that work.
    stream: usize,
    used: CudaEvent,
}

/// A block for the work that a device's stream is given until this is dropped.
pub struct Scratch<'a> {
    device: &'a Cuda,
    block: Option<Block>,
}

impl<'a> Scratch<'a> {
    /// At least `bytes`. A stream takes its own block at once, and another's only when that is idle, so
    /// that unrelated streams never wait for each other.
    pub fn take(device: &'a Cuda, bytes: usize) -> Result<Self> {
        let handle = device.stream.cu_stream().addr();
        let fits =
            |block: &Block| block.region.len >= bytes && (block.stream == handle || block.used.is_complete());
        let mut spare = device.gpu.local_scratch.0.lock();
        let block = match spare.iter().rposition(fits) {
            Some(index) => {
                // A new stream can have the handle of one that was destroyed.
                device.stream.wait(&spare[index].used)?;
                Block { stream: handle, ..spare.swap_remove(index) }
            }
            None => {
                drop(spare);
                let used = device.stream.context().new_event(None)?;
                let (slice, region) =
                    driver::allocate(&device.stream, bytes.max(MIN_BYTES).next_power_of_two())?;
                slice.leak();
                Block { region, stream: handle, used }
            }
        };
        Ok(Self { device, block: Some(block) })
    }

    pub fn region(&self) -> Region {
        self.block.as_ref().map_or(Region::default(), |block| block.region)
    }
}

impl Drop for Scratch<'_> {
    fn drop(&mut self) {
        let marked = self.block.take().filter(|block| block.used.record(&self.device.stream).is_ok());
        self.device.gpu.local_scratch.0.lock().extend(marked);
    }
}
