//! The buffer that users hold.
#![allow(unsafe_code)]

use std::{
    borrow::{Borrow, BorrowMut},
    fmt, io,
    marker::PhantomData,
    ops::{Deref, DerefMut},
    slice,
};

use super::Allocation;
use crate::{DeviceError, DeviceErrorKind, Element, Result};

/// What every allocation starts on: the smallest page.
pub const ALIGNMENT: usize = 4096;

/// Host memory that the other ranks of its host read where it lies, which spares calls a copy.
///
/// It is a slice in every other way, and any part of it will do as a buffer. Peers can never write to it.
pub struct SharedBuffer<T> {
    allocation: Allocation,
    len: usize,
    element: PhantomData<T>,
}

impl<T: Element> SharedBuffer<T> {
    #[doc(hidden)]
    pub fn zeroed(len: usize) -> Result<Self> {
        const { assert!(align_of::<T>() <= ALIGNMENT) };
        let bytes = len.checked_mul(size_of::<T>()).filter(|&bytes| isize::try_from(bytes).is_ok());
        let allocation = bytes.ok_or(io::Error::other("the size overflows")).and_then(Allocation::new);
        let allocation = allocation.map_err(|error| {
            let message = format!("cannot allocate {len} elements of {} in shared memory: {error}", T::TYPE);
            DeviceError::new(DeviceErrorKind::Failed, message)
        })?;
        Ok(Self { allocation, len, element: PhantomData })
    }
}

impl<T> Deref for SharedBuffer<T> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        // SAFETY: the allocation holds this many aligned elements, of a type for which zeros are valid.
        unsafe { slice::from_raw_parts(self.allocation.start().as_ptr().cast(), self.len) }
    }
}

impl<T> DerefMut for SharedBuffer<T> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as above, and peers read it only during a call that has borrowed it.
        unsafe { slice::from_raw_parts_mut(self.allocation.start().as_ptr().cast(), self.len) }
    }
}

impl<T> Borrow<[T]> for SharedBuffer<T> {
    fn borrow(&self) -> &[T] {
        self
    }
}

impl<T> BorrowMut<[T]> for SharedBuffer<T> {
    fn borrow_mut(&mut self) -> &mut [T] {
        self
    }
}

impl<T: fmt::Debug> fmt::Debug for SharedBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        <[T]>::fmt(self, f)
    }
}
