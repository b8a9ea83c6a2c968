//! One GPU's part of a local collective: a reduce-scatter, and then an all-gather.
//!
//! A *shard* is the same range of every buffer. Its owner copies that range from the other GPUs, folds
//! it, and copies the result back, so each of `p` GPUs moves `2 (p - 1) / p` of a buffer, all at once.
//! They copy because stream-ordered memory is closed to a peer's kernels, and not every pair of GPUs
//! has peer access at all.
#![allow(unsafe_code)]

use std::{ops::Range, ptr};

use super::{
    device::Cuda,
    driver::{self, Region},
    launch::{Epilogue, Fold},
    parameters::PACK_BYTES,
    scratch::Scratch,
};
use crate::Result;

/// A shorter shard would take longer to enqueue than to copy.
const MIN_SHARD_BYTES: usize = 1 << 20;
/// How much of a buffer on another GPU is brought over at a time, and how much of all of them.
const PIECE_BYTES: usize = 8 << 20;
const SCRATCH_BYTES: usize = 64 << 20;

/// A buffer of the call.
pub struct Member<'a> {
    pub device: &'a Cuda,
    pub region: Region,
    pub is_read: bool,
    pub is_written: bool,
}

impl Member<'_> {
    fn is_on(&self, device: &Cuda) -> bool {
        ptr::eq(self.device.gpu, device.gpu)
    }
}

pub struct Shard<'a> {
    pub owner: &'a Cuda,
    members: &'a [Member<'a>],
    bytes: Range<usize>,
    piece_len: usize,
    /// A slot for each source on another GPU, if there is any.
    scratch: Option<Scratch<'a>>,
}

impl<'a> Shard<'a> {
    /// At most one for each GPU, the root's first, with all the memory that they need.
    pub fn split(
        members: &'a [Member<'a>],
        root: usize,
        element_bytes: usize,
        needs_root: bool,
    ) -> Result<Vec<Self>> {
        let len = members[root].region.len;
        let most = if needs_root { 1 } else { len / MIN_SHARD_BYTES };
        let mut owners = vec![members[root].device];
        for member in members {
            if owners.len() < most && !owners.iter().any(|owner| member.is_on(owner)) {
                owners.push(member.device);
            }
        }
        // Whole elements, which keep the buffers' alignment.
        let unit = element_bytes * PACK_BYTES;
        let shard_len = len.div_ceil(owners.len()).next_multiple_of(unit);
        let shard = |(start, owner): (usize, &'a Cuda)| {
            let bytes = start..len.min(start + shard_len);
            let slots = members.iter().filter(|member| member.is_read && !member.is_on(owner)).count();
            if slots == 0 {
                return Ok(Self { owner, members, piece_len: bytes.len(), bytes, scratch: None });
            }
            let longest = PIECE_BYTES.min(SCRATCH_BYTES / slots) / element_bytes;
            let longest = if longest < PACK_BYTES { longest.max(1) } else { longest - longest % PACK_BYTES };
            let piece_len = bytes.len().min(longest * element_bytes);
            let scratch = Scratch::take(owner, slots * piece_len.next_multiple_of(PACK_BYTES))?;
            Ok(Self { owner, members, bytes, piece_len, scratch: Some(scratch) })
        };
        (0..len).step_by(shard_len).zip(owners).map(shard).collect()
    }

    /// Enqueues the work on the owner's stream. Buffers on its GPU take one pass.
    ///
    /// # Safety
    ///
    /// The members' regions and the factor's must be valid for it.
    pub unsafe fn enqueue(&self, fold: Fold, epilogue: Epilogue) -> Result<()> {
        let Cuda { gpu, stream, .. } = self.owner;
        let remote = || self.members.iter().filter(|member| !member.is_on(self.owner));
        remote().for_each(|member| _ = driver::enable_peer_access(&gpu.context, &member.device.gpu.context));
        let scratch = self.scratch.as_ref().map_or(Region::default(), Scratch::region);
        let stride = self.piece_len.next_multiple_of(PACK_BYTES);

        for offset in self.bytes.clone().step_by(self.piece_len) {
            let len = self.piece_len.min(self.bytes.end - offset);
            let piece = |member: &Member| member.region.part(offset, len).expect("equally long buffers");
            let mut slots = (0..).map_while(|index| scratch.part(index * stride, len)).peekable();
            let first_slot = slots.peek().map(|slot| slot.address);
            let mut addresses = Vec::new();
            for member in self.members.iter().filter(|member| member.is_read) {
                let mut source = piece(member);
                if !member.is_on(self.owner) {
                    let from = (&*member.device.gpu.context, source);
                    source = slots.next().expect("a slot for each");
                    // SAFETY: the caller's promise, and the scratch is this stream's until it is dropped.
                    unsafe { driver::copy_between(stream, (&gpu.context, source), from) }?;
                }
                addresses.push(source.address);
            }
            let sources = addresses.len();
            let written_here =
                self.members.iter().filter(|member| member.is_written && member.is_on(self.owner));
            addresses.extend(written_here.map(|member| piece(member).address));
            if addresses.len() == sources {
                addresses.extend(first_slot);
            }
            // Only the root of a broadcast has nothing to write here, and its one source is the result.
            if addresses.len() > sources {
                // SAFETY: as above.
                unsafe { fold.launch(stream, &addresses, sources, len, epilogue) }?;
            }
            let result = (&*gpu.context, Region { address: addresses[addresses.len() - 1], len });
            for member in remote().filter(|member| member.is_written) {
                // SAFETY: as above.
                unsafe { driver::copy_between(stream, (&member.device.gpu.context, piece(member)), result) }?;
            }
        }
        Ok(())
    }
}
