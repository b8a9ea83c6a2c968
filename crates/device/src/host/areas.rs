//! From spans to slices: one destination to write, and everything else to read.

use smallvec::SmallVec;

use super::{invalid, scratch::Scratch};
use crate::{Area, DeviceError, Operand, Result, Span};

/// The buffers of one call.
pub struct Areas<'a> {
    pub input: &'a [u8],
    pub outputs: SmallVec<[&'a mut [u8]; 1]>,
    pub scratch: Scratch,
}

/// What can be read while a destination is being written.
pub struct Sources<'s, 'a> {
    to: Span,
    /// The destination's own area, on either side of it.
    before: &'s [u8],
    after: &'s [u8],
    /// The other areas.
    input: &'s [u8],
    earlier_outputs: &'s [&'a mut [u8]],
    later_outputs: &'s [&'a mut [u8]],
    scratch: &'s [u8],
}

/// An operand's bytes, or `None` if it is the destination itself.
pub type Source<'s> = Option<&'s [u8]>;

impl<'a> Areas<'a> {
    /// The bytes of `span`, if it lies within its area.
    #[inline]
    pub fn get(&self, span: Span) -> Option<&[u8]> {
        let area: &[u8] = match span.area {
            Area::Input => self.input,
            Area::Output(index) => self.outputs.get(index)?,
            Area::Scratch => &self.scratch,
        };
        area.get(span.offset..)?.get(..span.len)
    }

    /// The bytes of `to` for writing, and all the others for reading.
    #[inline(always)]
    pub fn split(&mut self, to: Span) -> Result<(&mut [u8], Sources<'_, 'a>)> {
        let (area, earlier_outputs, later_outputs, scratch): (&mut [u8], &[_], &[_], &[u8]) = match to.area {
            Area::Output(index) => match self.outputs.split_at_mut_checked(index) {
                Some((earlier, [output, later @ ..])) => (output, earlier, later, &self.scratch),
                _ => return Err(unwritable(to)),
            },
            Area::Scratch => (&mut self.scratch, &self.outputs, &[], &[]),
            Area::Input => return Err(unwritable(to)),
        };
        let (before, rest) = area.split_at_mut_checked(to.offset).ok_or_else(|| unwritable(to))?;
        let (bytes, after) = rest.split_at_mut_checked(to.len).ok_or_else(|| unwritable(to))?;
        Ok((bytes, Sources { to, before, after, input: self.input, earlier_outputs, later_outputs, scratch }))
    }
}

impl<'s> Sources<'s, '_> {
    /// Finds `operand`, which must be as long as the destination, and be it or lie apart from it.
    #[inline(always)]
    pub fn get(&self, operand: Operand<'s>) -> Result<Source<'s>> {
        let bytes = match operand {
            Operand::Remote(bytes) => bytes,
            Operand::Local(span) if span == self.to => return Ok(None),
            Operand::Local(span) => self.apart(span).ok_or_else(|| unreadable(span, self.to))?,
        };
        if bytes.len() != self.to.len {
            return Err(wrong_length(bytes.len(), self.to.len));
        }
        Ok(Some(bytes))
    }

    #[inline]
    fn apart(&self, span: Span) -> Option<&'s [u8]> {
        let (bytes, offset): (&[u8], usize) = match span.area {
            area if area == self.to.area => match span.offset.checked_sub(self.to.offset + self.to.len) {
                Some(offset) => (self.after, offset),
                None => (self.before, span.offset),
            },
            Area::Input => (self.input, span.offset),
            Area::Scratch => (self.scratch, span.offset),
            Area::Output(index) => match index.checked_sub(self.earlier_outputs.len() + 1) {
                Some(later) => (self.later_outputs.get(later)?, span.offset),
                None => (self.earlier_outputs.get(index)?, span.offset),
            },
        };
        bytes.get(offset..)?.get(..span.len)
    }
}

#[cold]
fn unwritable(to: Span) -> DeviceError {
    invalid(format_args!("{to:?} is not within the call's outputs or scratch"))
}

#[cold]
fn unreadable(span: Span, to: Span) -> DeviceError {
    invalid(format_args!("{span:?} is outside the call's buffers, or overlaps part of {to:?}"))
}

#[cold]
pub fn wrong_length(found: usize, destination: usize) -> DeviceError {
    invalid(format_args!("{found} bytes do not match a destination of {destination} bytes"))
}
