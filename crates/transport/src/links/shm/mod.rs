//! Links through shared memory, between ranks of one user on one Linux host.
//!
//! A *segment* is a sealed `memfd`. A rank has one for its doorbell, and makes one for each inbound
//! *ring*, so a ring's memory goes with its link. Two ranks swap them as they connect, over a Unix socket.
//! Nothing here notices a goodbye or a death: the control plane does.
//!
//! A peer is trusted not to write to a frame that it has sent. It is not trusted for bounds.

mod layout;
mod link;
mod ring;
mod segment;
mod socket;
#[cfg(test)]
mod tests;

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
    sync::{Arc, atomic},
};

#[cfg(test)]
pub(crate) use self::tests::pinned_layout;
use self::{layout::Layout, segment::FRONT_BYTES};
pub(crate) use self::{
    segment::Segment,
    socket::{accept, connect, listen},
};
use super::TerminalError;
use crate::{Doorbell, Link, sockets::system::SystemSocket};

/// One rank's doorbell, and the size of its rings.
pub(crate) struct Memory {
    layout: Layout,
    doorbell: Arc<Segment>,
    file: OwnedFd,
}

/// What a peer has sent of its memory.
pub(crate) struct PeerMemory {
    doorbell: Segment,
    ring: Segment,
}

impl Memory {
    /// Sizes the rings for this many `peers`. All ranks of a host must give the same count and
    /// `max_payload`, which shrinks the links for tests.
    pub fn new(peers: usize, max_payload: Option<usize>) -> io::Result<Self> {
        let (doorbell, file) = Segment::create(FRONT_BYTES)?;
        Ok(Self { layout: Layout::new(peers, max_payload), doorbell: Arc::new(doorbell), file })
    }

    /// This rank's bell, which its local peers ring too.
    pub fn doorbell(&self) -> Doorbell {
        Doorbell::on(self.doorbell.clone())
    }

    /// The `max_payload` and the `window` of every link.
    pub fn link_sizes(&self) -> (usize, usize) {
        (self.layout.shape.max_payload as usize, self.layout.window as usize)
    }

    /// Makes an inbound ring, and sends the doorbell and it as the first two bytes on `socket`.
    pub fn send(&self, socket: &SystemSocket) -> io::Result<Segment> {
        let (ring, file) = Segment::create(self.layout.bytes())?;
        [&self.file, &file]
            .iter()
            .try_for_each(|file| socket::send_file(socket.descriptor(), file.as_fd()))?;
        Ok(ring)
    }

    /// Maps what comes first on `socket`, once it has come; the `doorbell` waits there meanwhile. Taking
    /// one file at a time needs only one descriptor to spare.
    pub fn receive(
        &self,
        socket: &SystemSocket,
        doorbell: &mut Option<Segment>,
    ) -> io::Result<Option<PeerMemory>> {
        let next = |bytes| {
            socket::receive_file(socket.descriptor())?.map(|file| Segment::map(&file, bytes)).transpose()
        };
        if doorbell.is_none() {
            *doorbell = next(FRONT_BYTES)?;
        }
        let ring = if doorbell.is_some() { next(self.layout.bytes())? } else { None };
        Ok(ring.and_then(|ring| Some(PeerMemory { doorbell: doorbell.take()?, ring })))
    }

    /// The link to `peer`, which was sent `inbound` and has sent `theirs`.
    pub fn link(&self, peer: usize, inbound: Segment, theirs: PeerMemory, error: TerminalError) -> Link {
        link::open(peer, self.layout, inbound, theirs, error)
    }
}
