//! The buffers of one call, and where its spans are in them.

use smallvec::SmallVec;

use super::{
    context::Context,
    pool::STORAGE,
    region::{Place, Region},
    step::Source,
};
use crate::{Area, Operand, Result, Sharing, Span, check};

pub struct Areas<'a> {
    context: &'a Context,
    input: Option<&'a Region>,
    outputs: SmallVec<[&'a Region; 1]>,
    scratch_bytes: usize,
    scratch: Option<wgpu::Buffer>,
}

impl<'a> Areas<'a> {
    pub fn new(
        context: &'a Context,
        input: Option<&'a Region>,
        outputs: SmallVec<[&'a Region; 1]>,
        scratch_bytes: usize,
    ) -> Result<Self> {
        let mut areas = Self { context, input, outputs, scratch_bytes: 0, scratch: None };
        areas.grow_scratch(scratch_bytes)?;
        Ok(areas)
    }

    pub fn place(&self, span: Span) -> Result<Place<'_>> {
        let area = match span.area {
            Area::Input => self.input.map(|region| (region.start(), region.len)),
            Area::Output(index) => self.outputs.get(index).map(|region| (region.start(), region.len)),
            Area::Scratch => {
                self.scratch.as_ref().map(|buffer| (Place { buffer, offset: 0 }, self.scratch_bytes as u64))
            }
        };
        match area {
            Some((start, len)) if span.offset.saturating_add(span.len) as u64 <= len => {
                Ok(start.skip(span.offset as u64))
            }
            _ => Err(check::outside(span)),
        }
    }

    pub fn source<'s>(&'s self, operand: Operand<'s>) -> Result<Source<'s>> {
        match operand {
            Operand::Local(span) => self.place(span).map(Source::Device),
            Operand::Remote(bytes) => Ok(Source::Host(bytes)),
        }
    }

    fn return_scratch(&mut self) {
        if let Some(buffer) = self.scratch.take() {
            self.context.pool.give(buffer, None);
        }
    }
}

/// wgpu has no pool to show, so its bytes always pass through the link. It takes part for the larger
/// segments, on which the ranks agree first.
impl Sharing for Areas<'_> {
    fn grow_scratch(&mut self, bytes: usize) -> Result<()> {
        if bytes > self.scratch_bytes {
            self.return_scratch();
            (self.scratch, self.scratch_bytes) =
                (Some(self.context.borrow_buffer(STORAGE, bytes as u64)?), bytes);
        }
        Ok(())
    }
}

impl Drop for Areas<'_> {
    fn drop(&mut self) {
        self.return_scratch();
    }
}
