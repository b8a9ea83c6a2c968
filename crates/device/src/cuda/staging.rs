//! Pinned blocks that carry bytes between links and the GPU, and are used again and again.
#![allow(unsafe_code)]

use std::{collections::VecDeque, sync::Arc};

use cudarc::driver::CudaContext;

use super::{
    driver::{Pinned, Region},
    parameters::PACK_BYTES,
    timeline::Timeline,
};
use crate::Result;

const MIN_BLOCK_BYTES: usize = 64 << 10;
const UPLOAD_BLOCK_BYTES: usize = 1 << 20;
/// Full blocks that the GPU may be behind by.
const UPLOAD_BLOCKS: usize = 8;

/// Blocks that no work uses.
pub struct Blocks {
    context: Arc<CudaContext>,
    spare: Vec<Pinned>,
}

impl Blocks {
    pub fn new(context: Arc<CudaContext>) -> Self {
        Self { context, spare: Vec::new() }
    }

    /// A block of `len` bytes or more. Sizes are powers of two, so that few kinds pile up.
    pub fn take(&mut self, len: usize) -> Result<Pinned> {
        let len = len.max(MIN_BLOCK_BYTES).next_power_of_two();
        match self.spare.iter().rposition(|block| block.region().len == len) {
            Some(index) => Ok(self.spare.swap_remove(index)),
            None => Pinned::new(&self.context, len),
        }
    }

    /// # Safety
    ///
    /// No work in flight may use the block.
    pub unsafe fn give_back(&mut self, block: Pinned) {
        self.spare.push(block);
    }
}

/// Bytes from peers, packed one after another into blocks for the GPU to read.
#[derive(Default)]
pub struct Uploads {
    /// The block being filled, and how much of it is used.
    open: Option<(Pinned, usize)>,
    /// Blocks that have filled up since the last [`Uploads::seal`], whose work is yet to be enqueued.
    full: Vec<Pinned>,
    /// Full blocks, each with the mark after which the GPU has read it.
    sealed: VecDeque<(Pinned, u64)>,
}

impl Uploads {
    /// Copies `bytes` to a place that is aligned as `destination` is, for 128-bit accesses to both.
    /// It is valid for the work that is enqueued before the next [`Uploads::seal`].
    pub fn stage(&mut self, blocks: &mut Blocks, bytes: &[u8], destination: Region) -> Result<Region> {
        let skew = destination.address as usize % PACK_BYTES;
        let needed = skew + bytes.len();
        let filled = self.open.take_if(|(block, used)| *used + needed > block.region().len);
        self.full.extend(filled.map(|(block, _)| block));
        let (block, used) = match &mut self.open {
            Some(open) => open,
            none => none.insert((blocks.take(needed.max(UPLOAD_BLOCK_BYTES))?, 0)),
        };
        // SAFETY: no work used the block when it was taken, and later work only what lies before `used`.
        let region = unsafe { block.write(*used + skew, bytes) };
        *used = (*used + needed).next_multiple_of(PACK_BYTES);
        Ok(region)
    }

    /// Notes that the work on all staged bytes has been enqueued on `work`.
    pub fn seal(&mut self, work: &mut Timeline) -> Result<()> {
        if !self.full.is_empty() {
            let mark = work.mark()?;
            self.sealed.extend(self.full.drain(..).map(|block| (block, mark)));
        }
        Ok(())
    }

    /// Takes back the blocks that the GPU has read, and tells whether it keeps up.
    pub fn has_room(&mut self, blocks: &mut Blocks, work: &mut Timeline) -> Result<bool> {
        while let Some(&(_, mark)) = self.sealed.front()
            && work.has_passed(mark)?
        {
            blocks.spare.extend(self.sealed.pop_front().map(|(block, _)| block));
        }
        Ok(self.sealed.len() < UPLOAD_BLOCKS)
    }

    /// Takes back every block.
    ///
    /// # Safety
    ///
    /// All work on staged bytes must have completed.
    pub unsafe fn clear(&mut self, blocks: &mut Blocks) {
        blocks.spare.append(&mut self.full);
        blocks.spare.extend(
            self.sealed
                .drain(..)
                .chain(self.open.take().map(|(block, _)| (block, 0)))
                .map(|(block, _)| block),
        );
    }
}
