//! The two halves of a connection to one peer.

use crate::{Leases, Result};

/// The fixed-size start of every frame. A link carries it unchanged and never looks inside.
#[derive(Clone, Copy, Debug, PartialEq, Eq, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(transparent)]
pub struct Header([u8; Header::BYTES]);

impl Header {
    /// The size of a header. It may change between versions.
    pub const BYTES: usize = 40;

    /// The header that [`Header::as_bytes`] gave these bytes for.
    #[inline]
    pub fn from_bytes(bytes: [u8; Self::BYTES]) -> Self {
        Self(bytes)
    }

    /// The header as it travels.
    #[inline]
    pub fn as_bytes(&self) -> &[u8; Self::BYTES] {
        &self.0
    }
}

/// A received frame, in the link's own memory. The payload may be empty and needs no alignment.
pub type Frame<'a> = (&'a Header, &'a [u8]);

/// The outgoing half of a [`Link`]. No method may block.
pub trait Sender: Send {
    /// Lends exactly `len` bytes for the next frame's payload, or `None` while the link is full.
    ///
    /// `len` is at most the link's `max_payload`, and an empty link always has room. After `None`,
    /// the transport rings this rank's doorbell when room appears. A slot that is not committed
    /// is forgotten. Fails if the peer has left or is lost.
    fn reserve(&mut self, len: usize) -> Result<Option<&mut [u8]>>;

    /// Sends the slot that was last reserved. It must arrive with no further call from this rank.
    fn commit(&mut self, header: &Header) -> Result<()>;

    /// Reserves a slot, copies `payload` into it and commits it. Tells whether there was room.
    fn send(&mut self, header: &Header, payload: &[u8]) -> Result<bool> {
        let Some(slot) = self.reserve(payload.len())? else { return Ok(false) };
        slot.copy_from_slice(payload);
        self.commit(header).map(|()| true)
    }

    /// The leases on what this rank lends the peer, once a slot has been reserved. Only allfold's own
    /// links within a host have any.
    #[doc(hidden)]
    fn leases(&self) -> Option<Leases> {
        None
    }
}

/// The incoming half of a [`Link`]. No method may block.
pub trait Receiver: Send {
    /// Whether a frame is waiting. The transport rings this rank's doorbell when one arrives.
    ///
    /// Fails if the peer is lost, or has left and all that it sent has been released.
    fn poll(&mut self) -> Result<bool>;

    /// The oldest frame. Called only after [`Receiver::poll`] found one.
    fn frame(&self) -> Frame<'_>;

    /// Drops the oldest frame, which makes room for the sender.
    fn release(&mut self);

    /// What the peer's [`Sender::leases`] gives, once a frame has come.
    #[doc(hidden)]
    fn leases(&self) -> Option<Leases> {
        None
    }
}

/// A reliable, ordered and bounded queue of frames to one peer, and one back.
#[non_exhaustive]
pub struct Link {
    /// The outgoing half.
    pub sender: Box<dyn Sender>,
    /// The incoming half.
    pub receiver: Box<dyn Receiver>,
    /// The largest payload that `sender` takes.
    pub max_payload: usize,
    /// The bytes that one group may have on the way to the peer. Both ends must give the same,
    /// unless both give 4 MiB or more.
    pub window: usize,
    /// Whether [`Sender::send`] spares the copy into a slot.
    pub(crate) sends_in_place: bool,
}

impl Link {
    /// The least `max_payload` that a link may have.
    pub const MIN_PAYLOAD: usize = 64;

    pub(crate) const WINDOW: usize = 4 << 20;

    /// A link whose frames carry up to `max_payload` bytes, with a window of 4 MiB.
    pub fn new(sender: impl Sender + 'static, receiver: impl Receiver + 'static, max_payload: usize) -> Self {
        Self {
            sender: Box::new(sender),
            receiver: Box::new(receiver),
            max_payload,
            window: Self::WINDOW,
            sends_in_place: false,
        }
    }
}
