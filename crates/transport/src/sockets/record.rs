//! How a stream of bytes is cut into records, each a prefix with its length, and that many bytes.
//!
//! A frame travels as one record: its header, then its payload. The last byte of a prefix may say
//! that the link goes on in another of its streams.

use std::ops::RangeInclusive;

use crate::{Frame, Header};

/// The size of the prefix that starts a record.
pub(crate) const PREFIX_BYTES: usize = 8;

/// The bytes of a frame's record that are not payload.
///
/// On AMD processors, Linux copies 15 times slower if the destination's offset in its page is 1 to 31
/// bytes past the source's. A payload often goes from offset 0, 16 or 64 to this one.
pub(crate) const OVERHEAD: usize = PREFIX_BYTES + Header::BYTES;

// So a payload is also as aligned as the allocation that holds its record.
const _: () = assert!(OVERHEAD >= 16 + 32 && OVERHEAD.is_multiple_of(16));

/// What goes before a record of `len` bytes, after which the link may move to `next_stripe`.
pub(crate) fn prefix(len: usize, next_stripe: Option<usize>) -> [u8; PREFIX_BYTES] {
    let mut prefix = (len as u64).to_le_bytes();
    prefix[PREFIX_BYTES - 1] = next_stripe.map_or(0, |stripe| stripe as u8 + 1);
    prefix
}

pub(crate) fn next_stripe(prefix: &[u8]) -> Option<usize> {
    usize::from(prefix[PREFIX_BYTES - 1]).checked_sub(1)
}

/// The length of a record that is too short or too long.
#[derive(Debug, PartialEq, thiserror::Error)]
#[error("it sent a record of {0} bytes")]
pub(crate) struct BadLength(pub usize);

/// The length of the record after `prefix`, if it is one of `lengths`.
pub(crate) fn length(
    prefix: [u8; PREFIX_BYTES],
    lengths: &RangeInclusive<usize>,
) -> Result<usize, BadLength> {
    let len = usize::try_from(u64::from_le_bytes(prefix) << 8 >> 8).unwrap_or(usize::MAX);
    if lengths.contains(&len) { Ok(len) } else { Err(BadLength(len)) }
}

/// The lengths of the records that hold frames.
pub(crate) fn frame_lengths(max_payload: usize) -> RangeInclusive<usize> {
    Header::BYTES..=Header::BYTES + max_payload
}

/// The frame in a record whose length is one of [`frame_lengths`].
pub(crate) fn frame(record: &[u8]) -> Frame<'_> {
    let (header, payload) = record.split_at(Header::BYTES);
    (bytemuck::from_bytes(header), payload)
}

/// What goes before a payload of `len` bytes.
pub(crate) fn head(header: &Header, len: usize, next_stripe: Option<usize>) -> [u8; OVERHEAD] {
    let mut head = [0; OVERHEAD];
    head[..PREFIX_BYTES].copy_from_slice(&prefix(Header::BYTES + len, next_stripe));
    head[PREFIX_BYTES..].copy_from_slice(header.as_bytes());
    head
}
