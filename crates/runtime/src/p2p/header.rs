//! What point-to-point frames say, and the limits of eager messages.

use allfold_transport::mux::FrameInfo;
use bytemuck::{Pod, Zeroable};

/// The largest message that travels before its receive is posted.
pub(super) const EAGER_BYTES: usize = 16 << 10;

/// The cost of a rank's messages that may wait unmatched at one peer, in one group.
pub(super) const EAGER_CREDIT: u64 = 256 << 10;

/// What a waiting message costs beyond its bytes.
pub(super) const MESSAGE_COST: u64 = 64;

/// A whole small message.
pub(super) const EAGER: u8 = 1;
/// Announces the message of send `id`. Any payload is an offer of references.
pub(super) const REQUEST_TO_SEND: u8 = 2;
/// Asks send `id` for its bytes, on behalf of receive `tag`. Unless `count` is zero, it is the latest
/// receipt for the offer, and more follow.
pub(super) const CLEAR_TO_SEND: u8 = 3;
/// Some bytes for receive `id`.
pub(super) const DATA: u8 = 4;
/// Gives `count` of the eager credit back.
pub(super) const CREDIT: u8 = 5;
/// A reference to some bytes for receive `id`.
pub(super) const REFERENCE: u8 = 6;
/// The label and type name of the messages that follow.
pub(super) const NAMES: u8 = 7;

/// What a message holds. Its sender and its receiver must agree on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Contents {
    /// The code of the element type.
    pub element: u8,
    pub element_bytes: u16,
    pub count: u64,
}

impl Contents {
    /// The count of a receive that has yet to learn it from its message.
    pub const ANY_COUNT: u64 = u64::MAX;
}

#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C, packed(4))]
pub(super) struct MessageHeader {
    pub kind: u8,
    pub element: u8,
    pub element_bytes: u16,
    pub id: u64,
    pub tag: u64,
    pub count: u64,
}

impl MessageHeader {
    pub fn info(self) -> FrameInfo {
        bytemuck::cast(self)
    }

    pub fn contents(self) -> Contents {
        Contents { element: self.element, element_bytes: self.element_bytes, count: self.count }
    }
}
