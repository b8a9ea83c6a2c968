//! Views of elements as bytes, and of bytes as elements.
//!
//! [`Element`] is sealed: no element has padding, and all but `bool` are valid for any bytes.
#![allow(unsafe_code)]

use std::slice;

use super::kernels::copy_bytes;
use crate::{DType, Element, ElementType};

pub const BOOL: ElementType = ElementType::Builtin(DType::Bool);

/// The bytes of `elements`, for writing.
///
/// # Safety
///
/// If `T` is `bool`, only 0 and 1 may be written.
#[inline]
pub unsafe fn bytes_mut<T: Element>(elements: &mut [T]) -> &mut [u8] {
    // SAFETY: the same memory for the same lifetime, with no padding; the caller keeps it valid.
    unsafe { slice::from_raw_parts_mut(elements.as_mut_ptr().cast(), size_of_val(elements)) }
}

/// `bytes` as elements. Panics unless they are aligned, whole and valid.
pub fn elements<T: Element>(bytes: &[u8]) -> &[T] {
    let count = checked_count::<T>(bytes);
    // SAFETY: `checked_count` found `count` aligned, valid elements there.
    unsafe { slice::from_raw_parts(bytes.as_ptr().cast(), count) }
}

/// [`elements`], for writing.
pub fn elements_mut<T: Element>(bytes: &mut [u8]) -> &mut [T] {
    let count = checked_count::<T>(bytes);
    // SAFETY: `checked_count` found `count` aligned, valid elements there, and writing an element
    // leaves all its bytes initialised.
    unsafe { slice::from_raw_parts_mut(bytes.as_mut_ptr().cast(), count) }
}

/// Copies elements; a `bool` arrives as 0 or 1 whatever its byte was.
#[inline]
pub fn copy_valid(element: ElementType, to: &mut [u8], from: &[u8]) {
    if element == BOOL {
        for (to, from) in to.iter_mut().zip(from) {
            *to = u8::from(*from != 0);
        }
    } else {
        copy_bytes(to, from);
    }
}

fn checked_count<T: Element>(bytes: &[u8]) -> usize {
    assert!(bytes.as_ptr().cast::<T>().is_aligned() && bytes.len().is_multiple_of(size_of::<T>()));
    assert!(T::TYPE != BOOL || bytes.iter().fold(0, |bits, byte| bits | byte) <= 1);
    bytes.len() / size_of::<T>()
}
