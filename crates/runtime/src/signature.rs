//! What every frame says about its call.

use allfold_device::Codec;
use allfold_transport::mux::FrameInfo;
use bytemuck::{Pod, Zeroable};

/// A call as ranks compare it. The executor checks that all of it is equal, and gives meaning only
/// to `number` and `count`; the caller chooses the codes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Pod, Zeroable)]
#[repr(C, packed(4))]
pub(crate) struct Signature {
    /// The executor's own marks, which are not compared.
    pub(crate) marks: u8,
    /// The call's name.
    pub name: u8,
    /// The element type.
    pub element: u8,
    /// The reduction.
    pub op: u8,
    /// The algorithm.
    pub algorithm: u8,
    /// [`Signature::REPRODUCIBLE`], [`Signature::LABELLED`] and [`Signature::CODECS`].
    pub flags: u8,
    /// The size of an element.
    pub element_bytes: u16,
    /// Tells the call from those before and after it in its group, wrapping.
    pub number: u32,
    /// The root.
    pub root: u32,
    /// A hash of what has no field: the label, the counts of blocks, and options that change the schedule.
    pub digest: u32,
    /// The number of elements.
    pub count: u64,
}

/// Marks a frame of a message.
pub(crate) const DATA: u8 = 1;
/// Marks a frame that only shows the signature.
pub(crate) const PROBE: u8 = 2;
/// Marks a frame whose sender is, or has heard of, a device that rounds in its own way.
pub(crate) const INEXACT: u8 = 4;
/// Marks a frame that offers references.
pub(crate) const OFFER: u8 = 8;
/// Marks a frame of a message that describes its bytes in place of carrying them.
pub(crate) const REFERENCE: u8 = 16;
/// Marks a token that has passed a GPU with no pools.
pub(crate) const STAGED: u8 = 32;
/// Marks a token whose sender is on a GPU. Any other's has shared buffers.
pub(crate) const ON_GPU: u8 = 64;
/// Marks a probe that is a token, which asks whether all ranks have the same kind of buffers.
pub(crate) const NEGOTIATION: u8 = 128;

/// The bits of a frame info's first word that hold the marks. Whole words are much quicker than fields.
const MARKS: u32 = u32::from_ne_bytes([u8::MAX, 0, 0, 0]);

/// The first of a frame info's two words that hold the count.
const COUNT: usize = std::mem::offset_of!(Signature, count) / size_of::<u32>();

impl Signature {
    /// The flag of a reproducible call.
    pub const REPRODUCIBLE: u8 = 1;
    /// The flag of a call that has a label.
    pub const LABELLED: u8 = 2;
    /// The flags of all codecs.
    pub const CODECS: u8 = Self::flag_of(Codec::Bf16) | Self::flag_of(Codec::Int8);

    /// The flag of a call that is compressed by `codec`.
    pub const fn flag_of(codec: Codec) -> u8 {
        4 << codec as u8
    }

    /// This signature with `marks`, and with `pair_count` for its count if there is one.
    #[inline]
    pub(crate) fn info(&self, pair_count: Option<u64>, marks: u8) -> FrameInfo {
        let mut info: FrameInfo = *bytemuck::cast_ref(self);
        if let Some(count) = pair_count {
            [info[COUNT], info[COUNT + 1]] = bytemuck::cast(count);
        }
        info[0] |= u32::from_ne_bytes([marks, 0, 0, 0]);
        info
    }

    /// The marks of `info`, if the rest of it equals `unmarked`.
    #[inline(always)]
    pub(crate) fn marks_if_equal(info: &FrameInfo, unmarked: &FrameInfo) -> Option<u8> {
        let rest = info[1..].iter().zip(&unmarked[1..]).fold(0, |bits, (a, b)| bits | (a ^ b));
        (rest | ((info[0] & !MARKS) ^ unmarked[0]) == 0).then(|| (info[0] & MARKS).to_ne_bytes()[0])
    }
}
