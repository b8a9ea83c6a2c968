//! Temporary memory that a thread keeps between calls.

use std::{
    cell::RefCell,
    mem,
    ops::{Deref, DerefMut, Range},
};

use crate::{DeviceError, DeviceErrorKind, Result};

/// A thread keeps this many allocations: one for each call that it is likely to have in flight.
const KEPT_ALLOCATIONS: usize = 4;
/// Larger allocations go back to the system, so that one unusual call does not pin its memory.
const LARGEST_KEPT: usize = 64 << 20;
const CACHE_LINE: usize = 64;

thread_local! {
    static POOL: RefCell<[Vec<u8>; KEPT_ALLOCATIONS]> =
        const { RefCell::new([const { Vec::new() }; KEPT_ALLOCATIONS]) };
}

/// Bytes with arbitrary contents, which return to the thread's pool when dropped.
#[derive(Default)]
pub struct Scratch {
    allocation: Vec<u8>,
    used: Range<usize>,
}

impl Scratch {
    /// `len` bytes that start on a cache line, and on a multiple of `align` (a power of two).
    #[inline]
    pub fn new(len: usize, align: usize) -> Result<Self> {
        if len == 0 { Ok(Self::default()) } else { Self::from_pool(len, align.max(CACHE_LINE)) }
    }

    #[inline]
    fn from_pool(len: usize, align: usize) -> Result<Self> {
        let needed = len.saturating_add(align);
        let kept = POOL.try_with(|pool| {
            let mut pool = pool.borrow_mut();
            pool.iter_mut().find(|kept| kept.len() >= needed).map(mem::take)
        });
        let allocation = match kept {
            Ok(Some(allocation)) => allocation,
            _ => allocate(needed)?,
        };
        let start = allocation.as_ptr().addr().wrapping_neg() & (align - 1);
        Ok(Self { allocation, used: start..start + len })
    }

    #[inline]
    fn return_to_pool(&mut self) {
        // The pool is gone if the thread is ending; the allocation is then simply freed.
        let _ = POOL.try_with(|pool| {
            // Keeping the larger at each place leaves the smallest to be freed.
            for kept in pool.borrow_mut().iter_mut() {
                if kept.len() < self.allocation.len() {
                    mem::swap(kept, &mut self.allocation);
                }
                if self.allocation.is_empty() {
                    break;
                }
            }
        });
    }
}

#[cold]
fn allocate(len: usize) -> Result<Vec<u8>> {
    bytemuck::try_zeroed_vec(len).map_err(|()| {
        DeviceError::new(DeviceErrorKind::Failed, format!("cannot allocate {len} bytes of scratch memory"))
    })
}

impl Drop for Scratch {
    #[inline]
    fn drop(&mut self) {
        if (1..=LARGEST_KEPT).contains(&self.allocation.len()) {
            self.return_to_pool();
        }
    }
}

impl Deref for Scratch {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.allocation[self.used.clone()]
    }
}

impl DerefMut for Scratch {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.allocation[self.used.clone()]
    }
}
