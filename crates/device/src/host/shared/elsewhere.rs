//! On systems whose ranks share no memory, a shared buffer is an ordinary one.
#![allow(unsafe_code)]

use std::{
    alloc::{self, Layout},
    io,
    ptr::NonNull,
};

/// No value of this type can exist.
pub enum Mapping {}

impl Mapping {
    /// It is never called.
    pub fn get(&self, _: u64, _: usize) -> Option<&[u8]> {
        match *self {}
    }
}

/// No value of this type can exist.
pub enum Process {}

impl Process {
    /// It is never called.
    pub fn is_readable(&self) -> bool {
        match *self {}
    }
}

pub struct Allocation(NonNull<u8>, Layout);

// SAFETY: the memory belongs to no thread.
unsafe impl Send for Allocation {}
// SAFETY: it gives out only a pointer.
unsafe impl Sync for Allocation {}

impl Allocation {
    pub fn new(bytes: usize) -> io::Result<Self> {
        let layout =
            Layout::from_size_align(bytes.max(1), super::buffer::ALIGNMENT).map_err(io::Error::other)?;
        // SAFETY: the size is not zero.
        let start = NonNull::new(unsafe { alloc::alloc_zeroed(layout) });
        Ok(Self(start.ok_or(io::ErrorKind::OutOfMemory)?, layout))
    }

    pub fn start(&self) -> NonNull<u8> {
        self.0
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: it was allocated with this layout.
        unsafe { alloc::dealloc(self.0.as_ptr(), self.1) };
    }
}
