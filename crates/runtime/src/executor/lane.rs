//! Where a lane and its steps stand, and which bytes that means.

use allfold_device::{Area, Span};

use super::{
    Program, Run,
    steps::{Extent, MessageRef},
};

#[derive(Clone, Copy, Default)]
pub(super) struct Lane {
    pub index: usize,
    pub segment: usize,
    pub round: usize,
    /// The bytes of an element, and of a segment, in that round.
    pub element_bytes: usize,
    pub segment_bytes: usize,
    pub open_sends: usize,
    pub open_writes: usize,
    /// The send of the next round that a reduction has already made.
    pub forwarded: Option<usize>,
}

/// How far a step has come in its lane's segment.
#[derive(Clone, Copy, Default)]
pub(super) struct Cursor {
    pub extent: usize,
    pub offset: usize,
    pub bytes_left: usize,
    pub done: bool,
    /// For a send that has gone by reference: how many references the peer must release before it is done.
    pub awaited: Option<u32>,
}

impl Lane {
    /// The sequence number of `message` in this lane's segment, on a link with `per_segment` messages.
    #[inline]
    pub(super) fn sequence(&self, program: &Program, message: MessageRef, per_segment: usize) -> usize {
        let batch_start = self.segment - self.index;
        let batch_width = program.lanes.min(program.segments - batch_start);
        batch_start * per_segment + message.index * batch_width + self.index
    }

    #[inline]
    pub(super) fn bytes_of(&self, extent: &Extent) -> usize {
        extent.len.saturating_sub(self.segment * self.segment_bytes).min(self.segment_bytes)
    }

    /// Moves `cursor`, which has bytes left, past the extents that it has used up.
    #[inline]
    pub(super) fn seek(&self, extents: &[Extent], cursor: &mut Cursor) {
        while cursor.offset == self.bytes_of(&extents[cursor.extent]) {
            (cursor.extent, cursor.offset) = (cursor.extent + 1, 0);
        }
    }

    /// The contiguous bytes at `cursor`, up to `limit`.
    #[inline]
    pub(super) fn span(&self, run: &Run, extents: &[Extent], cursor: &Cursor, limit: usize) -> Span {
        let (program, extent) = (run.program, &extents[cursor.extent]);
        let len = limit.min(self.bytes_of(extent) - cursor.offset);
        let start = match extent.area {
            Area::Scratch => self.index * program.lane_scratch,
            _ => self.segment * self.segment_bytes,
        };
        let offset = start + extent.offset + cursor.offset;
        within_one_buffer(Span { area: extent.area, offset, len }, run.output_ends)
    }
}

/// The start of `span` that lies in one buffer, where several with these `ends` may stand in for the output.
#[inline]
pub(crate) fn within_one_buffer(span: Span, ends: &[usize]) -> Span {
    let Span { area, offset, len } = span;
    if ends.is_empty() || area != Area::Output(0) {
        return span;
    }
    let buffer = ends.partition_point(|&end| end <= offset);
    let buffer_start = buffer.checked_sub(1).map_or(0, |before| ends[before]);
    Span { area: Area::Output(buffer), offset: offset - buffer_start, len: len.min(ends[buffer] - offset) }
}

impl Cursor {
    #[inline]
    pub(super) fn advance(&mut self, bytes: usize) {
        self.offset += bytes;
        self.bytes_left -= bytes;
    }
}
