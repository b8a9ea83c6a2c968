//! The buffers of one call, and where its spans are in them.

use smallvec::SmallVec;

use super::{
    context::Context,
    pool::STORAGE,
    region::{Place, Region},
    step::Source,
};
use crate::{Area, Operand, Result, Sharing, Span, check, error::invalid};

pub struct Areas<'a> {
    context: &'a Context,
    input: Option<&'a Region>,
    outputs: SmallVec<[&'a Region; 1]>,
    scratch_bytes: usize,
    /// A failure to grow it is reported by the first step that needs it.
    scratch: Result<Option<wgpu::Buffer>>,
}

impl<'a> Areas<'a> {
    pub fn new(
        context: &'a Context,
        input: Option<&'a Region>,
        outputs: SmallVec<[&'a Region; 1]>,
        scratch_bytes: usize,
    ) -> Result<Self> {
        let mut areas = Self { context, input, outputs, scratch_bytes: 0, scratch: Ok(None) };
        areas.grow_scratch(scratch_bytes);
        areas.scratch()?;
        Ok(areas)
    }

    pub fn place(&self, span: Span) -> Result<Place<'_>> {
        let area = match span.area {
            Area::Input => self.input.map(|region| (region.start(), region.len)),
            Area::Output(index) => self.outputs.get(index).map(|region| (region.start(), region.len)),
            Area::Scratch => self.scratch()?.map(|start| (start, self.scratch_bytes as u64)),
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

    fn scratch(&self) -> Result<Option<Place<'_>>> {
        let buffer = self.scratch.as_ref().map_err(Clone::clone)?;
        Ok(buffer.as_ref().map(|buffer| Place { buffer, offset: 0 }))
    }

    fn return_scratch(&mut self) {
        if let Ok(Some(buffer)) = std::mem::replace(&mut self.scratch, Ok(None)) {
            self.context.pool.give(buffer, None);
        }
    }
}

/// wgpu has no pool to show, so its bytes always pass through the link. It takes part for the larger
/// segments, on which the ranks agree first.
impl Sharing for Areas<'_> {
    fn grow_scratch(&mut self, bytes: usize) {
        if bytes > self.scratch_bytes {
            self.return_scratch();
            self.scratch_bytes = bytes;
            self.scratch = self.context.borrow_buffer(STORAGE, bytes as u64).map(Some);
        }
    }

    fn export(&mut self) -> Option<(Span, &[u8])> {
        None
    }

    fn set_lent(&mut self, _: bool) {}

    fn import(&mut self, _: &[u8]) -> Option<Span> {
        None
    }

    fn mark(&mut self) -> Result<u64> {
        Err(no_pool())
    }

    fn has_passed(&mut self, _: u64) -> Result<bool> {
        Err(no_pool())
    }
}

fn no_pool() -> crate::DeviceError {
    invalid("a wgpu device has no pool whose work could be marked")
}

impl Drop for Areas<'_> {
    fn drop(&mut self) {
        self.return_scratch();
    }
}
