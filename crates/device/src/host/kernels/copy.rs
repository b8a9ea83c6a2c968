//! Bulk copies that are fast at every offset.
//!
//! The C library switches to `rep movsb` at a few kilobytes, which on AMD processors is up to five
//! times slower at some distances between source and destination.
#![allow(unsafe_code)]

/// Shorter copies are the C library's best.
pub const BULK_BYTES: usize = 2 << 10;

/// `to.copy_from_slice(from)`.
#[inline]
pub fn copy_bytes(to: &mut [u8], from: &[u8]) {
    if to.len() < BULK_BYTES { to.copy_from_slice(from) } else { bulk::<false>(to, from) }
}

/// [`copy_bytes`] past the cache, which spares reading a destination that is not in it.
#[inline]
pub fn stream_bytes(to: &mut [u8], from: &[u8]) {
    if to.len() < BULK_BYTES { to.copy_from_slice(from) } else { bulk::<true>(to, from) }
}

fn bulk<const STREAM: bool>(to: &mut [u8], from: &[u8]) {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx") {
        // SAFETY: the processor has AVX.
        return unsafe { with_avx::<STREAM>(to, from) };
    }
    to.copy_from_slice(from);
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx")]
fn with_avx<const STREAM: bool>(to: &mut [u8], from: &[u8]) {
    use std::arch::x86_64::{
        __m256i, _mm_sfence, _mm256_loadu_si256, _mm256_store_si256, _mm256_stream_si256,
    };

    assert_eq!(to.len(), from.len());
    let before_line = to.as_ptr().addr().wrapping_neg() % 64;
    let ((to_head, to), (from_head, from)) = (to.split_at_mut(before_line), from.split_at(before_line));
    let ((to_blocks, to_tail), (from_blocks, from_tail)) =
        (to.as_chunks_mut::<128>(), from.as_chunks::<128>());
    to_head.copy_from_slice(from_head);
    for (to, from) in to_blocks.iter_mut().zip(from_blocks) {
        let (to, from) = (to.as_mut_ptr().cast::<__m256i>(), from.as_ptr().cast::<__m256i>());
        for index in 0..4 {
            // SAFETY: each block holds four vectors, and those of `to` start on a cache line.
            unsafe {
                let vector = _mm256_loadu_si256(from.add(index));
                if STREAM {
                    _mm256_stream_si256(to.add(index), vector);
                } else {
                    _mm256_store_si256(to.add(index), vector);
                }
            }
        }
    }
    if STREAM {
        // Streamed stores are otherwise not ordered with what follows.
        _mm_sfence();
    }
    to_tail.copy_from_slice(from_tail);
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_offset_and_tail_is_copied_and_nothing_else() {
        let source: Vec<u8> = (0..2 * BULK_BYTES).map(|at| (at % 251) as u8).collect();
        for copy in [copy_bytes, stream_bytes] {
            for (offset, len) in
                (0..65).flat_map(|offset| (0..131).map(move |more| (offset, BULK_BYTES - 1 + more)))
            {
                let (mut found, mut expected) = (vec![255; source.len()], vec![255; source.len()]);
                copy(&mut found[offset..][..len], &source[3..][..len]);
                expected[offset..][..len].copy_from_slice(&source[3..][..len]);
                assert!(found == expected, "{len} bytes at {offset}");
            }
        }
    }
}
