//! Puts records together from the pieces in which a stream arrives.

use std::ops::RangeInclusive;

use bytes::{Buf, Bytes};

use crate::record::{self, BadLength, PREFIX_BYTES};

/// Puts one record at a time together from the pieces in which it arrives.
pub(crate) struct Assembler {
    lengths: RangeInclusive<usize>,
    prefix: [u8; PREFIX_BYTES],
    prefix_filled: usize,
    /// The record, if it came in one piece and so needed no copy.
    whole: Option<Bytes>,
    gathered: Vec<u8>,
}

impl Assembler {
    /// Accepts records of these `lengths`, and never holds more than the longest.
    pub fn new(lengths: RangeInclusive<usize>) -> Self {
        Self { lengths, prefix: [0; PREFIX_BYTES], prefix_filled: 0, whole: None, gathered: Vec::new() }
    }

    /// Takes from `piece` what belongs to the current record. `false` means that it took it all,
    /// and the record needs more.
    pub fn feed(&mut self, piece: &mut Bytes) -> Result<bool, BadLength> {
        let count = piece.len().min(PREFIX_BYTES - self.prefix_filled);
        piece.copy_to_slice(&mut self.prefix[self.prefix_filled..][..count]);
        self.prefix_filled += count;
        if self.prefix_filled < PREFIX_BYTES {
            return Ok(false);
        }
        let len = record::length(self.prefix, &self.lengths)?;
        let missing = len - self.record().len();
        if missing == len && piece.len() >= len {
            self.whole = Some(piece.split_to(len));
        } else {
            let count = piece.len().min(missing);
            self.gathered.reserve_exact(missing);
            self.gathered.extend_from_slice(&piece[..count]);
            piece.advance(count);
        }
        Ok(self.record().len() == len)
    }

    /// The record, once [`Assembler::feed`] has completed it.
    pub fn record(&self) -> &[u8] {
        self.whole.as_deref().unwrap_or(&self.gathered)
    }

    /// Moves on to the next record.
    pub fn clear(&mut self) {
        self.prefix_filled = 0;
        self.whole = None;
        self.gathered.clear();
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;
    use crate::record::prefix;

    proptest! {
        #[test]
        fn records_survive_any_cut(records in vec(vec(any::<u8>(), 0..=40), 0..8), cut in 1..60usize) {
            let stream: Vec<u8> = records.iter().flat_map(|r| [&prefix(r.len())[..], r].concat()).collect();
            let mut assembler = Assembler::new(0..=40);
            let mut found = Vec::new();
            for mut piece in stream.chunks(cut).map(Bytes::copy_from_slice) {
                while assembler.feed(&mut piece).unwrap() {
                    found.push(assembler.record().to_vec());
                    assembler.clear();
                }
            }
            prop_assert_eq!(found, records);
        }
    }

    #[test]
    fn a_bad_length_is_refused_before_any_allocation() {
        for len in [0, 7, 41, usize::MAX] {
            let mut assembler = Assembler::new(8..=40);
            assert_eq!(assembler.feed(&mut Bytes::copy_from_slice(&prefix(len))), Err(BadLength(len)));
            assert_eq!(assembler.gathered.capacity(), 0);
        }
    }
}
