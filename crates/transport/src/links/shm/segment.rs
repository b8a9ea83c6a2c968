//! A piece of shared memory, mapped into this process.

#![allow(unsafe_code)]

use std::{
    cell::UnsafeCell,
    io,
    os::fd::OwnedFd,
    ptr,
    sync::{
        Arc,
        atomic::{AtomicU32, AtomicU64},
    },
    time::Duration,
};

use rustix::{
    fs::{self, MemfdFlags, SealFlags},
    mm::{self, MapFlags, ProtFlags},
    thread::futex::{self, Timespec, WakeOp, WakeOpCmp},
};

use super::{
    layout::Layout,
    ring::{Apart, INLINE_PAYLOAD, LINE, Progress, Shape, Slot},
};
use crate::{Frame, Header, Leases, doorbell::Futex, lease};

/// The size of a doorbell's segment.
pub const FRONT_BYTES: usize = 4096;

#[repr(C)]
struct Front {
    bell: Apart<AtomicU32>,
}

#[repr(C, align(64))]
struct Cell {
    stamp: AtomicU64,
    header: UnsafeCell<Header>,
    inline: UnsafeCell<InlinePayload>,
}

/// Aligned for every element type, as payloads in the byte ring are.
#[derive(Clone, Copy, Default)]
#[repr(C, align(16))]
pub struct InlinePayload(pub [u8; INLINE_PAYLOAD]);

const _: () = assert!(size_of::<Cell>() == LINE && size_of::<Front>() <= FRONT_BYTES);

/// A doorbell or a ring. It holds no descriptor.
pub struct Segment {
    base: *mut u8,
    /// At least the size of a [`Front`].
    bytes: usize,
}

// SAFETY: the mapping belongs to no thread.
unsafe impl Send for Segment {}
// SAFETY: a shared segment gives access to atomics only.
unsafe impl Sync for Segment {}

impl Segment {
    /// A zeroed segment, and the file through which peers can map it.
    pub fn create(bytes: usize) -> io::Result<(Self, OwnedFd)> {
        let file = fs::memfd_create("allfold", MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?;
        fs::ftruncate(&file, bytes as u64)?;
        fs::fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        Ok((Self::map(&file, bytes)?, file))
    }

    /// Maps `file` if it has this many `bytes` and cannot shrink, which would turn reads into bus errors.
    pub fn map(file: &OwnedFd, bytes: usize) -> io::Result<Self> {
        if !(bytes >= size_of::<Front>()
            && fs::fcntl_get_seals(file)?.contains(SealFlags::SHRINK)
            && fs::fstat(file)?.st_size as u64 == bytes as u64)
        {
            return Err(io::Error::other(format!("the memory is not a sealed file of {bytes} bytes")));
        }
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel picks the address, so no existing memory is replaced.
        let base = unsafe { mm::mmap(ptr::null_mut(), bytes, access, MapFlags::SHARED, file, 0)? };
        Ok(Self { base: base.cast(), bytes })
    }

    #[inline]
    fn front(&self) -> &Front {
        // SAFETY: the mapping starts on a page and has room for a `Front`, which is all atomics.
        unsafe { &*self.base.cast() }
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        // SAFETY: this is the whole mapping, and whatever points into it borrows or owns `self`.
        let _ = unsafe { mm::munmap(self.base.cast(), self.bytes) };
    }
}

impl Futex for Segment {
    #[inline]
    fn word(&self) -> &AtomicU32 {
        &self.front().bell.0
    }

    fn wait(&self, expected: u32, timeout: Duration) {
        let timeout = Timespec::try_from(timeout).ok();
        // A changed word, a signal and the timeout all just end the sleep.
        let _ = futex::wait(self.word(), futex::Flags::empty(), expected, timeout.as_ref());
    }

    #[cold]
    fn advance_and_wake(&self) {
        let (word, all) = (self.word(), i32::MAX as u32);
        // It fails only for a bad address.
        let _ = futex::wake_op(word, futex::Flags::empty(), all, 0, word, WakeOp::Add, WakeOpCmp::Eq, 1, 0);
    }
}

/// The ring in a segment. Every access is checked against its bounds.
pub struct RingMemory {
    progress: *const Progress,
    cells: *const Cell,
    bytes: *mut u8,
    shape: Shape,
    mapping: Arc<RingSegment>,
}

/// A segment that has the size of a valid layout.
struct RingSegment(Segment);

impl lease::Table for RingSegment {
    fn words(&self) -> &lease::Words {
        let Segment { base, bytes } = self.0;
        // SAFETY: a valid layout puts them, aligned, at the end of the mapping, and they are atomics.
        unsafe { &*base.add(bytes - size_of::<lease::Words>()).cast() }
    }
}

// SAFETY: the pointers are into the mapping that it keeps alive, which belongs to no thread.
unsafe impl Send for RingMemory {}

impl RingMemory {
    pub fn new(segment: Segment, layout: Layout) -> Self {
        assert!(layout.is_valid() && layout.bytes() == segment.bytes);
        let progress = segment.base.cast::<Progress>();
        let cells = progress.wrapping_add(1).cast::<Cell>();
        let bytes = cells.wrapping_add(layout.shape.cells as usize).cast();
        Self { progress, cells, bytes, shape: layout.shape, mapping: Arc::new(RingSegment(segment)) }
    }

    pub fn leases(&self) -> Leases {
        Leases(self.mapping.clone())
    }

    #[inline]
    pub fn shape(&self) -> Shape {
        self.shape
    }

    #[inline]
    pub fn progress(&self) -> &Progress {
        // SAFETY: a valid layout puts it, aligned, inside the mapping, and it is all atomics.
        unsafe { &*self.progress }
    }

    #[inline]
    pub fn stamp(&self, cell: usize) -> &AtomicU64 {
        &self.cell(cell).stamp
    }

    /// # Safety
    /// `slot` is reserved by this ring's only producer, and stays so while the result lives.
    #[inline]
    pub unsafe fn payload_mut(&mut self, slot: Slot) -> &mut [u8] {
        // SAFETY: the bytes are in bounds, and the caller has them to itself.
        unsafe { &mut *self.in_byte_ring(slot) }
    }

    /// # Safety
    /// `slot` is reserved by this ring's only producer.
    #[inline]
    pub unsafe fn fill_cell(&mut self, slot: Slot, header: &Header, inline: &InlinePayload) {
        let cell = self.cell(slot.cell);
        // SAFETY: the caller has these fields to itself.
        unsafe {
            *cell.header.get() = *header;
            *cell.inline.get() = *inline;
        }
    }

    /// # Safety
    /// `slot` was found by this ring's only consumer, and is not released while the result lives.
    #[inline]
    pub unsafe fn frame(&self, slot: Slot) -> Frame<'_> {
        let cell = self.cell(slot.cell);
        // SAFETY: it is all in bounds, any bytes are valid, and the producer now leaves them alone.
        unsafe {
            let inline = &*cell.inline.get();
            let payload = if slot.is_inline() { &inline.0[..slot.len] } else { &*self.in_byte_ring(slot) };
            (&*cell.header.get(), payload)
        }
    }

    /// Hints that as many bytes as `slot` has will be written just after it.
    #[inline]
    pub fn claim_after(&self, slot: Slot) {
        let start = slot.offset + slot.len.next_multiple_of(LINE);
        for offset in (start..(start + slot.len).min(self.shape.bytes as usize)).step_by(LINE) {
            prefetch_for_writing(self.bytes.wrapping_add(offset));
        }
    }

    #[inline]
    fn cell(&self, cell: usize) -> &Cell {
        assert!(cell < self.shape.cells as usize);
        // SAFETY: a valid layout puts the cells, aligned, inside the mapping. Each field may change
        // behind a shared reference.
        unsafe { &*self.cells.add(cell) }
    }

    #[inline]
    fn in_byte_ring(&self, slot: Slot) -> *mut [u8] {
        assert!(slot.offset + slot.len <= self.shape.bytes as usize);
        ptr::slice_from_raw_parts_mut(self.bytes.wrapping_add(slot.offset), slot.len)
    }
}

#[inline(always)]
fn prefetch_for_writing(address: *const u8) {
    // SAFETY: a prefetch is only a hint, which never faults and changes no memory.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    let _ = address;
}
