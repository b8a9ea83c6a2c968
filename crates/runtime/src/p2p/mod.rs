//! Sends and receives between two ranks, matched by tag.
//!
//! A small message is *eager*: it travels at once, and waits at the receiver if it is unexpected. A
//! large one sends a *request to send*, and its bytes follow the receiver's *clear to send*. Eager
//! messages that nobody has received use up credit, without which small ones ask first too. So tags
//! can be taken in any order, at any size, in bounded memory.

mod ipc;
mod matcher;
mod transfer;

use allfold_transport::mux::FrameInfo;
use bytemuck::{Pod, Zeroable};

pub use matcher::TagMatcher;
pub use transfer::{Contents, Transfer, TransferFault};

/// The largest message that travels before its receive is posted.
pub const EAGER_BYTES: usize = 16 << 10;

/// The cost of a rank's messages that may wait unmatched at one peer, in one group.
const EAGER_CREDIT: u64 = 256 << 10;

/// What a waiting message costs beyond its bytes.
const MESSAGE_COST: u64 = 64;

/// A whole small message.
const EAGER: u8 = 1;
/// The announcement of message `id`.
const REQUEST_TO_SEND: u8 = 2;
/// Asks for the bytes of message `id`.
const CLEAR_TO_SEND: u8 = 3;
/// Some bytes of message `id`.
const DATA: u8 = 4;
/// Gives `count` of the eager credit back.
const CREDIT: u8 = 5;
/// The sender's device has put `count` pieces of message `id` in its pool.
const PIECES_WRITTEN: u8 = 6;
/// The receiver's device has taken `count` pieces of message `id` from that pool.
const PIECES_READ: u8 = 7;
/// The label and type name of the messages that follow.
const NAMES: u8 = 8;

/// What every point-to-point frame says about itself.
#[derive(Clone, Copy, Default, Pod, Zeroable)]
#[repr(C, packed(4))]
struct MessageHeader {
    kind: u8,
    element: u8,
    element_bytes: u16,
    /// The sender's name for the message.
    id: u64,
    tag: u64,
    count: u64,
}

impl MessageHeader {
    fn info(self) -> FrameInfo {
        bytemuck::cast(self)
    }

    fn contents(self) -> Contents {
        Contents { element: self.element, element_bytes: self.element_bytes, count: self.count }
    }
}
