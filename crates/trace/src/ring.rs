//! The mapped slots of a file, which grows until it is full and then wraps round.

use std::{
    fs::File,
    io::{self, Write},
    sync::atomic::{
        AtomicU64,
        Ordering::{Relaxed, Release},
        fence,
    },
};

use memmap2::{MmapOptions, MmapRaw};

use crate::{HEADER_BYTES, SLOT_BYTES, SLOT_WORDS};

/// How much the file grows at a time.
static ZEROS: [u8; 128 << 10] = [0; _];

pub(crate) type Slot = [AtomicU64; SLOT_WORDS];

pub(crate) struct Ring {
    map: MmapRaw,
    /// `None` once it grows no more.
    file: Option<File>,
    /// How many slots the file holds.
    len: usize,
    next: usize,
    /// That of the last slot that was written.
    pub sequence: u64,
}

impl Ring {
    /// `file` holds just the header, and may grow to `max_bytes`.
    pub fn new(file: File, max_bytes: usize) -> io::Result<Self> {
        let map = MmapOptions::new().len(max_bytes).map_raw(&file)?;
        let mut ring = Self { map, file: Some(file), len: 0, next: 0, sequence: 0 };
        ring.grow().map(|()| ring)
    }

    pub fn len(&self) -> usize {
        self.len
    }

    #[allow(unsafe_code)]
    #[inline]
    pub fn slot(&self, index: usize) -> &Slot {
        assert!(index < self.len);
        // SAFETY: `grow` has kept `len` slots within the mapping and the file, which nobody may truncate.
        // They are aligned, any bits
        // are valid, and all access is atomic.
        unsafe { &*self.map.as_ptr().add(HEADER_BYTES + index * SLOT_BYTES).cast() }
    }

    /// Fills the next slot, and gives its index. A kill at any moment leaves it whole or marked empty.
    #[inline]
    pub fn push(&mut self, kind: u8, body: [u64; SLOT_WORDS - 1]) -> usize {
        if self.next == self.len && self.grow().is_err() {
            (self.file, self.next) = (None, 0);
        }
        let index = self.next;
        (self.next, self.sequence) = (index + 1, self.sequence + 1);
        let [tag, words @ ..] = self.slot(index);
        tag.store(0, Relaxed);
        fence(Release);
        words.iter().zip(body).for_each(|(word, value)| word.store(value.to_le(), Relaxed));
        tag.store(self::tag(self.sequence, kind), Release);
        index
    }

    /// Writes real zeros: a store to a hole would kill the process if the disk were full.
    #[cold]
    fn grow(&mut self) -> io::Result<()> {
        let room = self.map.len() - HEADER_BYTES - self.len * SLOT_BYTES;
        let file = self.file.as_mut().filter(|_| room >= SLOT_BYTES).ok_or(io::ErrorKind::FileTooLarge)?;
        let zeros = &ZEROS[..room.min(ZEROS.len())];
        file.write_all(zeros)?;
        self.len += zeros.len() / SLOT_BYTES;
        Ok(())
    }
}

/// Word 0 of a slot, as it lies in the file.
#[inline]
pub(crate) fn tag(sequence: u64, kind: u8) -> u64 {
    (sequence << 8 | u64::from(kind)).to_le()
}
