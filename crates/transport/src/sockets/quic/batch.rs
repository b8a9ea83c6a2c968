//! The memory that packets are read into. Quinn decrypts them there, and keeps what it needs.

use std::{collections::VecDeque, io::IoSliceMut};

use bytes::BytesMut;
use quinn_udp::RecvMeta;

const READS_PER_CALL: usize = 8;
const SLOT_BYTES: usize = 1 << 16;

/// A shorter read is copied out, so that it pins no whole slot.
const MIN_LENT: usize = SLOT_BYTES / 2;

/// Enough slots for a link's usual window. Further ones are freed after use.
const MAX_LENT: usize = 64;

/// Room for what one system call reads.
pub(super) struct Batch {
    slots: [BytesMut; READS_PER_CALL],
    reads: [RecvMeta; READS_PER_CALL],
    /// The unused ends of slots that were given away, oldest first.
    lent: VecDeque<BytesMut>,
}

impl Batch {
    pub fn new() -> Self {
        let slots = std::array::from_fn(|_| BytesMut::zeroed(SLOT_BYTES));
        Self { slots, reads: Default::default(), lent: VecDeque::new() }
    }

    pub fn room(&mut self) -> ([IoSliceMut<'_>; READS_PER_CALL], &mut [RecvMeta]) {
        (self.slots.each_mut().map(|slot| IoSliceMut::new(slot)), &mut self.reads)
    }

    /// One read: a datagram, or several of `stride` bytes from one sender.
    pub fn take(&mut self, index: usize) -> (RecvMeta, BytesMut) {
        let read = self.reads[index];
        if read.len < MIN_LENT {
            return (read, BytesMut::from(&self.slots[index][..read.len]));
        }
        let spare = self.spare();
        let mut slot = std::mem::replace(&mut self.slots[index], spare);
        let datagrams = slot.split_to(read.len);
        slot.clear();
        if self.lent.len() == MAX_LENT {
            self.lent.pop_front();
        }
        self.lent.push_back(slot);
        (read, datagrams)
    }

    /// The newest slot that quinn has finished with, which is the likeliest to be in cache.
    #[allow(unsafe_code)]
    fn spare(&mut self) -> BytesMut {
        let free = self.lent.iter_mut().rposition(|slot| slot.try_reclaim(SLOT_BYTES));
        let Some(mut slot) = free.and_then(|index| self.lent.remove(index)) else {
            return BytesMut::zeroed(SLOT_BYTES);
        };
        // SAFETY: `try_reclaim` never allocates, so this is all of a slot that was made zeroed.
        unsafe { slot.set_len(SLOT_BYTES) };
        slot
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(batch: &mut Batch, value: u8, len: usize) -> BytesMut {
        let (mut slots, reads) = batch.room();
        assert_eq!(slots[0].len(), SLOT_BYTES);
        slots[0].fill(value);
        reads[0].len = len;
        batch.take(0).1
    }

    #[test]
    fn a_slot_is_used_again_only_once_its_packets_are_dropped() {
        let mut batch = Batch::new();
        let lens = [1, MIN_LENT, SLOT_BYTES].into_iter().cycle();
        let held: Vec<_> = (0..200).zip(lens).map(|(value, len)| read(&mut batch, value, len)).collect();
        assert!((0..).zip(&held).all(|(value, bytes)| bytes.iter().all(|&byte| byte == value)));
        drop(held);
        let places: Vec<_> = (0..4).map(|_| read(&mut batch, 0, MIN_LENT).as_ptr()).collect();
        assert_eq!(places[..2], places[2..]);
    }
}
