//! Who may touch which part of a ring, and when. One ring carries one direction of a link.
//!
//! Each frame takes the next *cell*, a cache line that holds its *stamp* (number and length), its
//! header and a tiny payload. A larger payload takes the next whole lines of a separate byte ring,
//! and skips to the start rather than be split. Both ends work out that place from the lengths.
//!
//! `tests/model.rs` compiles this file against loom's atomics.

use super::atomic::{AtomicU32, AtomicU64, Ordering, fence};

/// The size of a cell, and the alignment of payloads in the byte ring.
pub const LINE: usize = 64;
/// The largest payload that travels in its cell.
pub const INLINE_PAYLOAD: usize = 16;

/// The size of a ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    /// A power of two.
    pub cells: u32,
    /// The size of the byte ring: a power of two.
    pub bytes: u32,
    /// At most half of `bytes`, so that an empty ring has room wherever it stands.
    pub max_payload: u32,
}

impl Shape {
    #[inline]
    fn cell(&self, at: Cursor) -> usize {
        (at.frames & (self.cells - 1)) as usize
    }

    /// The place of a frame of `len` bytes, at most `max_payload`, that follows `at`.
    #[inline]
    fn place(&self, at: Cursor, len: u32) -> Slot {
        let mut slot = Slot { cell: self.cell(at), offset: 0, len: len as usize, end: at };
        slot.end.frames = at.frames.wrapping_add(1);
        if !slot.is_inline() {
            let size = len.next_multiple_of(LINE as u32);
            let before_wrap = self.bytes - (at.bytes & (self.bytes - 1));
            let start = at.bytes.wrapping_add(if size > before_wrap { before_wrap } else { 0 });
            slot.offset = (start & (self.bytes - 1)) as usize;
            slot.end.bytes = start.wrapping_add(size);
        }
        slot
    }
}

/// Where one frame lies.
#[derive(Clone, Copy)]
pub struct Slot {
    pub cell: usize,
    /// Into the byte ring, unless the payload is inline.
    pub offset: usize,
    pub len: usize,
    end: Cursor,
}

impl Slot {
    #[inline]
    pub fn is_inline(&self) -> bool {
        self.len <= INLINE_PAYLOAD
    }
}

/// How much has passed through a ring. Both counts wrap.
#[derive(Clone, Copy, Default)]
struct Cursor {
    frames: u32,
    bytes: u32,
}

#[inline]
fn pack(high: u32, low: u32) -> u64 {
    u64::from(high) << 32 | u64::from(low)
}

#[inline]
fn unpack(word: u64) -> (u32, u32) {
    ((word >> 32) as u32, word as u32)
}

/// Keeps a word apart from its neighbours: processors fetch cache lines in pairs.
#[derive(Default)]
#[repr(C, align(128))]
pub struct Apart<T>(pub T);

/// The words by which a receiver gives room back. All zeros at first.
#[derive(Default)]
#[repr(C)]
pub struct Progress {
    released: Apart<AtomicU64>,
    wants_room: Apart<AtomicU32>,
}

/// What one end of a ring shares with the other.
pub trait Shared {
    fn shape(&self) -> Shape;
    fn stamp(&self, cell: usize) -> &AtomicU64;
    fn progress(&self) -> &Progress;
    fn ring_peer(&self);
}

/// The sending end.
#[derive(Default)]
pub struct Producer {
    published: Cursor,
    /// The receiver's progress when it was last read.
    released: Cursor,
}

impl Producer {
    /// The next frame's slot, which is this end's alone until it is published. After `None`, the
    /// receiver's next release rings this end.
    #[inline]
    pub fn reserve(&mut self, shared: &impl Shared, len: usize) -> Option<Slot> {
        let shape = shared.shape();
        assert!(len <= shape.max_payload as usize, "a payload is too large for its link");
        let slot = shape.place(self.published, len as u32);
        (self.has_room(shape, slot.end) || self.ask_for_room(shared, slot.end)).then_some(slot)
    }

    /// Hands the slot that was last reserved to the receiver.
    #[inline]
    pub fn publish(&mut self, shared: &impl Shared, slot: Slot) {
        shared.stamp(slot.cell).store(pack(slot.end.frames, slot.len as u32), Ordering::Release);
        self.published = slot.end;
        shared.ring_peer();
    }

    #[inline]
    fn has_room(&self, shape: Shape, end: Cursor) -> bool {
        end.frames.wrapping_sub(self.released.frames) <= shape.cells
            && end.bytes.wrapping_sub(self.released.bytes) <= shape.bytes
    }

    #[inline(never)]
    fn ask_for_room(&mut self, shared: &impl Shared, end: Cursor) -> bool {
        if self.finds_room(shared, end) {
            return true;
        }
        shared.progress().wants_room.0.swap(1, Ordering::Relaxed);
        // Pairs with the fence in `release`: either this sees the room, or that sees the request.
        fence(Ordering::SeqCst);
        self.finds_room(shared, end)
    }

    fn finds_room(&mut self, shared: &impl Shared, end: Cursor) -> bool {
        let (frames, bytes) = unpack(shared.progress().released.0.load(Ordering::Acquire));
        self.released = Cursor { frames, bytes };
        self.has_room(shared.shape(), end)
    }
}

/// What the receiving end finds.
pub enum Found {
    /// The sender leaves this slot alone until it is released.
    Frame(Slot),
    Nothing,
    /// The stamp gives this length, which no sender may use.
    Oversized(u32),
}

/// The receiving end.
#[derive(Default)]
pub struct Consumer {
    released: Cursor,
}

impl Consumer {
    #[inline]
    pub fn poll(&self, shared: &impl Shared) -> Found {
        let shape = shared.shape();
        let (number, len) = unpack(shared.stamp(shape.cell(self.released)).load(Ordering::Acquire));
        if number != self.released.frames.wrapping_add(1) {
            Found::Nothing
        } else if len > shape.max_payload {
            Found::Oversized(len)
        } else {
            Found::Frame(shape.place(self.released, len))
        }
    }

    /// Hands the slot that was last found back to the sender.
    #[inline]
    pub fn release(&mut self, shared: &impl Shared, slot: Slot) {
        let Progress { released, wants_room } = shared.progress();
        self.released = slot.end;
        released.0.store(pack(slot.end.frames, slot.end.bytes), Ordering::Release);
        fence(Ordering::SeqCst);
        if wants_room.0.load(Ordering::Relaxed) != 0 {
            wants_room.0.swap(0, Ordering::Relaxed);
            shared.ring_peer();
        }
    }
}
