//! The one parser of records. A socket's bytes land here so that each record is in one piece.

use std::ops::RangeInclusive;

use super::record::{self, BadLength, PREFIX_BYTES};

const PAGE: usize = 4 << 10;

/// A buffer with room for two records. A read may fill the first half with any number of records,
/// but goes past it only to finish one, and to get the next one's length.
///
/// It starts empty and grows with the records, so that a quiet peer costs little.
pub(crate) struct Inbox {
    buffer: Vec<u8>,
    /// Where an empty inbox starts: a page, as do the system's own buffers. See [`record::OVERHEAD`].
    origin: usize,
    /// The unread bytes are `buffer[start..end]`.
    start: usize,
    end: usize,
    /// The size of each half.
    half: usize,
    lengths: RangeInclusive<usize>,
    /// The size of the oldest record with its prefix, once its length has come.
    oldest: Option<usize>,
}

impl Inbox {
    /// Accepts records of these `lengths`.
    pub fn new(lengths: RangeInclusive<usize>) -> Self {
        Self { buffer: Vec::new(), origin: 0, start: 0, end: 0, half: 0, lengths, oldest: None }
    }

    /// Whether all of the oldest record is here.
    #[inline]
    pub fn has_record(&mut self) -> Result<bool, BadLength> {
        if self.oldest.is_none()
            && let Some(&prefix) = self.buffer[self.start..self.end].first_chunk()
        {
            self.oldest = Some(PREFIX_BYTES + record::length(prefix, &self.lengths)?);
        }
        Ok(self.oldest.is_some_and(|len| self.start + len <= self.end))
    }

    /// Where to read to, after [`Inbox::has_record`] said no. It is never empty.
    #[inline]
    pub fn room(&mut self) -> &mut [u8] {
        let wanted = self.oldest.unwrap_or(0) + PREFIX_BYTES;
        if wanted > self.half {
            self.grow(wanted);
        }
        &mut self.buffer[self.end..(self.start + wanted).max(self.origin + self.half)]
    }

    /// [`Inbox::room`] that ends with the oldest record, if the link moves to another stream after it.
    /// Such records have `shortest_last` bytes or more, so no read passes one before it is known.
    #[inline]
    pub fn room_in_stripe(&mut self, shortest_last: usize) -> &mut [u8] {
        let end = match self.oldest {
            Some(len) if self.next_stripe().is_some() => len,
            oldest => oldest.unwrap_or(0) + shortest_last,
        };
        let len = self.start + end - self.end;
        let room = self.room();
        room.split_at_mut(len.min(room.len())).0
    }

    /// The stream that the link moves to after the oldest record, whose prefix has come.
    #[inline]
    pub fn next_stripe(&self) -> Option<usize> {
        record::next_stripe(&self.buffer[self.start..])
    }

    /// Takes in that `count` bytes of [`Inbox::room`] were filled.
    pub fn fill(&mut self, count: usize) {
        self.end += count;
    }

    /// The oldest record, without its prefix.
    #[inline]
    pub fn record(&self) -> &[u8] {
        &self.buffer[self.start..][PREFIX_BYTES..self.oldest.expect("a record was found")]
    }

    #[inline]
    pub fn release(&mut self) {
        self.start += self.oldest.take().expect("a record was found");
        if self.end - self.start <= PREFIX_BYTES {
            self.buffer.copy_within(self.start..self.end, self.origin);
            (self.start, self.end) = (self.origin, self.origin + self.end - self.start);
        }
    }

    #[cold]
    fn grow(&mut self, wanted: usize) {
        let longest = self.lengths.end() + 2 * PREFIX_BYTES;
        self.half = (2 * wanted).max(PAGE).min(longest);
        let old = std::mem::replace(&mut self.buffer, vec![0; PAGE + 2 * self.half]);
        let unread = &old[self.start..self.end];
        self.origin = self.buffer.as_ptr().addr().wrapping_neg() % PAGE;
        (self.start, self.end) = (self.origin, self.origin + unread.len());
        self.buffer[self.start..self.end].copy_from_slice(unread);
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;
    use crate::links::checks::seeded;

    proptest! {
        #![proptest_config(seeded(512))]

        #[test]
        fn records_survive_any_cut(
            longest in prop_oneof![Just(100usize), Just(5 * PAGE)],
            lens in vec(prop_oneof![0..100usize, 0..6 * PAGE], 0..12),
            cuts in vec(prop_oneof![1..300usize, 1..9 * PAGE], 1..5),
        ) {
            let bytes = |len: usize| (0..len.min(longest)).map(|at| (at + len) as u8).collect();
            let records: Vec<Vec<u8>> = lens.into_iter().map(bytes).collect();
            let stream: Vec<u8> = records.iter().flat_map(|r| [&record::prefix(r.len(), None)[..], r].concat()).collect();
            let (mut inbox, mut rest, mut found) = (Inbox::new(0..=longest), &stream[..], Vec::new());
            for &cut in cuts.iter().cycle() {
                while inbox.has_record().unwrap() {
                    found.push(inbox.record().to_vec());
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
        let mut inbox = Inbox::new(0..=64);
        for _ in 0..2 {
            assert_eq!(inbox.room().as_ptr().addr() % PAGE, 0);
            inbox.room()[..PREFIX_BYTES].copy_from_slice(&record::prefix(40, None));
            inbox.fill(PREFIX_BYTES + 40);
            assert_eq!(inbox.has_record(), Ok(true));
            inbox.release();
        }
    }

    #[test]
    fn a_bad_length_is_refused_before_room_is_made_for_it() {
        for len in [0, 39, (1 << 20) + 1, usize::MAX >> 8] {
            let mut inbox = Inbox::new(40..=1 << 20);
            inbox.room()[..PREFIX_BYTES].copy_from_slice(&record::prefix(len, None));
            inbox.fill(PREFIX_BYTES);
            assert_eq!(inbox.has_record(), Err(BadLength(len)));
            assert_eq!(inbox.half, PAGE);
        }
    }
}
