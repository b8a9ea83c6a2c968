//! Cuts a copy or a fold into a long middle that takes a fast way, and the bytes at its ends.

use std::ops::Range;

use super::{
    reducer::{Epilogue, Reducer},
    region::Place,
    source::VECTOR_BYTES,
    step::{Source, Width},
    stream::Stream,
};
use crate::Result;

/// Shorter work is one dispatch on words: it would not repay more commands, or another shader to compile.
const MIN_SPLIT_BYTES: u64 = 16 << 10;

impl Stream<'_> {
    /// Enqueues a copy of `len` bytes to each of `to`, which lie apart from `from` and each other.
    pub fn copy<'p>(&mut self, to: &[Place<'p>], mut from: Source<'p>, len: u64) -> Result<()> {
        for &place in to {
            self.copy_to(place, from, len)?;
            if matches!(from, Source::Host(_)) {
                from = Source::Device(place);
            }
        }
        Ok(())
    }

    fn copy_to(&mut self, to: Place<'_>, from: Source<'_>, len: u64) -> Result<()> {
        // A copy command moves only whole words, and only between different buffers.
        let is_in_line = match from {
            Source::Host(_) => true,
            Source::Device(from) => from.phase() == to.phase() && from.buffer != to.buffer,
        };
        let is_whole = to.phase() == 0 && len.is_multiple_of(4);
        if !is_in_line || (!is_whole && len < MIN_SPLIT_BYTES) {
            return self.fold(&Reducer::copier(self.context)?, &[to], &[from], len, Epilogue::Keep);
        }
        let middle = aligned(to, len, 4);
        self.copy_words(to.skip(middle.start), from.skip(middle.start), middle.end - middle.start)?;
        for end in [0..middle.start, middle.end..len].into_iter().filter(|end| !end.is_empty()) {
            self.copy_to(to.skip(end.start), from.skip(end.start), end.end - end.start)?;
        }
        Ok(())
    }

    fn copy_words(&mut self, to: Place<'_>, from: Source<'_>, len: u64) -> Result<()> {
        match from {
            Source::Device(from) => self.batch(0)?.copy(to, from, len),
            Source::Host(bytes) => {
                let chunk_bytes = self.context.limits.batch_bytes;
                for (index, chunk) in (0..).zip(bytes[..len as usize].chunks(chunk_bytes as usize)) {
                    self.batch(chunk.len() as u64)?.upload(to.skip(index * chunk_bytes), chunk);
                }
            }
        }
        Ok(())
    }

    /// Enqueues a fold of `len` bytes of `from` into each of `to`. An operand is a destination, or
    /// lies apart from them all.
    pub fn fold<'p>(
        &mut self,
        reducer: &Reducer,
        to: &[Place<'p>],
        from: &[Source<'p>],
        len: u64,
        epilogue: Epilogue<'_>,
    ) -> Result<()> {
        let Range { start, end } = whole_vectors(reducer.element_bytes, to[0], from, len).unwrap_or(0..0);
        let parts = [(Width::Word, 0..start), (Width::Vector, start..end), (Width::Word, end..len)];
        parts.into_iter().try_for_each(|part| self.dispatch(reducer, part, to, from, epilogue))
    }
}

/// Those of `len` bytes from `place` that are whole multiples of `alignment` in its buffer.
fn aligned(place: Place<'_>, len: u64, alignment: u64) -> Range<u64> {
    place.offset.wrapping_neg() % alignment..len - (place.offset + len) % alignment
}

/// The part of a fold that can be done on vectors, if that is worth it.
fn whole_vectors(element_bytes: u64, to: Place<'_>, from: &[Source<'_>], len: u64) -> Option<Range<u64>> {
    if len < MIN_SPLIT_BYTES || !matches!(element_bytes, 1 | 2 | 4 | 8) {
        return None;
    }
    let Range { start, end } = aligned(to, len, VECTOR_BYTES);
    // A shifted operand is read to the end of its last vector, which its buffer may not have.
    let overruns = from.iter().any(|source| match source {
        Source::Device(place) => (place.offset + end).next_multiple_of(VECTOR_BYTES) > place.buffer.size(),
        Source::Host(_) => false,
    });
    start.is_multiple_of(element_bytes).then(|| start..if overruns { end - VECTOR_BYTES } else { end })
}
