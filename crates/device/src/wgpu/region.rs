//! Byte ranges of wgpu buffers.

use super::context::Context;
use crate::{Result, error::invalid};

/// A user's view of a buffer, in bytes.
pub struct Region {
    pub device: wgpu::Device,
    pub buffer: wgpu::Buffer,
    pub offset: u64,
    pub len: u64,
}

/// A byte of a buffer, where an operand or a destination starts.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Place<'a> {
    pub buffer: &'a wgpu::Buffer,
    pub offset: u64,
}

impl Place<'_> {
    pub fn skip(self, bytes: u64) -> Self {
        Self { offset: self.offset + bytes, ..self }
    }

    /// How far into its word it is.
    pub fn phase(self) -> u64 {
        self.offset % 4
    }

    /// The start and the length of the whole words around `len` bytes from here.
    pub fn words(self, len: u64) -> (Self, u64) {
        (Self { offset: self.offset - self.phase(), ..self }, (self.phase() + len).next_multiple_of(4))
    }
}

impl Region {
    pub fn start(&self) -> Place<'_> {
        Place { buffer: &self.buffer, offset: self.offset }
    }

    pub fn check_device(&self, context: &Context) -> Result<()> {
        if self.device == context.device {
            Ok(())
        } else {
            Err(invalid("a buffer is on another wgpu device"))
        }
    }

    /// Views are handles, so `&mut` does not rule out two of the same bytes.
    pub fn check_apart<'a>(regions: impl Iterator<Item = &'a Self>) -> Result<()> {
        let mut regions: smallvec::SmallVec<[&Self; 4]> = regions.filter(|region| region.len > 0).collect();
        regions.sort_unstable_by_key(|region| (&region.buffer, region.offset));
        let overlaps = |pair: &[&Self]| {
            pair[0].buffer == pair[1].buffer && pair[0].offset + pair[0].len > pair[1].offset
        };
        if regions.windows(2).any(overlaps) {
            return Err(invalid("two of the call's views overlap in their wgpu buffer"));
        }
        Ok(())
    }
}
