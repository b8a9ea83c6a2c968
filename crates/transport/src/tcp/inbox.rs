//! Where a socket's bytes land, so that each frame is in one piece and none is copied again.

use std::ops::RangeInclusive;

use crate::{
    Frame,
    record::{self, BadLength, OVERHEAD, PREFIX_BYTES},
};

const PAGE: usize = 4 << 10;

/// A buffer with room for two frames. A read may fill the first half with any number of frames, but
/// goes past it only to finish one, and to get the next one's length.
pub(super) struct Inbox {
    buffer: Vec<u8>,
    /// Where an empty inbox starts: a page, as do the system's own buffers. See [`OVERHEAD`].
    origin: usize,
    /// The unread bytes are `buffer[start..end]`.
    start: usize,
    end: usize,
    half: usize,
    lengths: RangeInclusive<usize>,
    /// Where the oldest record ends, once its length has come.
    record_end: Option<usize>,
}

impl Inbox {
    pub fn new(max_payload: usize) -> Self {
        let longest = OVERHEAD + max_payload + PREFIX_BYTES;
        let buffer = vec![0; PAGE + 2 * longest];
        let origin = buffer.as_ptr().addr().wrapping_neg() % PAGE;
        Self {
            buffer,
            origin,
            start: origin,
            end: origin,
            half: origin + longest,
            lengths: record::frame_lengths(max_payload),
            record_end: None,
        }
    }

    /// Whether all of the oldest frame is here.
    pub fn has_frame(&mut self) -> Result<bool, BadLength> {
        if self.record_end.is_none()
            && let Some(&prefix) = self.buffer[self.start..self.end].first_chunk()
        {
            self.record_end = Some(self.start + PREFIX_BYTES + record::length(prefix, &self.lengths)?);
        }
        Ok(self.record_end.is_some_and(|end| end <= self.end))
    }

    /// Where to read to, after [`Inbox::has_frame`] said no. It is never empty.
    pub fn room(&mut self) -> &mut [u8] {
        let limit = self.record_end.map_or(0, |end| end + PREFIX_BYTES).max(self.half);
        &mut self.buffer[self.end..limit]
    }

    /// Takes in that `count` bytes of [`Inbox::room`] were filled.
    pub fn fill(&mut self, count: usize) {
        self.end += count;
    }

    pub fn frame(&self) -> Frame<'_> {
        record::frame(&self.buffer[self.start + PREFIX_BYTES..self.record_end.expect("a frame was found")])
    }

    pub fn release(&mut self) {
        self.start = self.record_end.take().expect("a frame was found");
        if self.end - self.start <= PREFIX_BYTES {
            self.buffer.copy_within(self.start..self.end, self.origin);
            (self.start, self.end) = (self.origin, self.origin + self.end - self.start);
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;
    use crate::{Header, link_checks::seeded};

    proptest! {
        #![proptest_config(seeded(512))]

        #[test]
        fn frames_survive_any_cut(records in vec(vec(any::<u8>(), 40..=104), 0..12), cuts in vec(1..300usize, 1..5)) {
            let stream: Vec<u8> = records.iter().flat_map(|r| [&record::prefix(r.len())[..], r].concat()).collect();
            let (mut inbox, mut rest, mut found) = (Inbox::new(64), &stream[..], Vec::new());
            for &cut in cuts.iter().cycle() {
                while inbox.has_frame().unwrap() {
                    let (header, payload) = inbox.frame();
                    found.push([header.as_bytes(), payload].concat());
                    inbox.release();
                }
                prop_assert!(!inbox.room().is_empty());
                if rest.is_empty() {
                    break;
                }
                let count = std::io::Read::read(&mut &rest[..cut.min(rest.len())], inbox.room()).unwrap();
                inbox.fill(count);
                rest = &rest[count..];
            }
            prop_assert_eq!(found, records);
        }
    }

    #[test]
    fn an_empty_inbox_reads_to_the_start_of_a_page() {
        let mut inbox = Inbox::new(64);
        for _ in 0..2 {
            assert_eq!(inbox.room().as_ptr().addr() % PAGE, 0);
            inbox.room()[..OVERHEAD].copy_from_slice(&record::head(&Header::from_bytes([0; _]), 0));
            inbox.fill(OVERHEAD);
            assert_eq!(inbox.has_frame(), Ok(true));
            inbox.release();
        }
    }

    #[test]
    fn a_bad_length_is_refused() {
        for len in [0, Header::BYTES - 1, Header::BYTES + 65, usize::MAX] {
            let mut inbox = Inbox::new(64);
            inbox.room()[..PREFIX_BYTES].copy_from_slice(&record::prefix(len));
            inbox.fill(PREFIX_BYTES);
            assert_eq!(inbox.has_frame(), Err(BadLength(len)));
        }
    }
}
