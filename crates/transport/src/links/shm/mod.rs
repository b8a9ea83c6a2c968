//! Links through shared memory, between ranks of one user on one Linux host.
//!
//! Each rank makes one *segment*, a sealed `memfd` that holds its doorbell and one inbound *ring*
//! for each other rank of its host. Two ranks swap segments when they connect, over a Unix socket.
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

use self::layout::Layout;
#[cfg(test)]
pub(crate) use self::tests::pinned_layout;
pub(crate) use self::{
    segment::Segment,
    socket::{accept, connect, listen},
};
use super::TerminalError;
use crate::{Doorbell, Link, sockets::system::SystemSocket};

/// One rank's segment, and which ring of which segment serves each pair.
pub(crate) struct Memory {
    rank: usize,
    /// The ranks that have a segment on this host, this one too, in order.
    ranks: Vec<usize>,
    segment: Arc<Segment>,
    file: OwnedFd,
}

impl Memory {
    /// All of `ranks` must give the same list and `max_payload`, which shrinks the links for tests.
    pub fn new(rank: usize, ranks: Vec<usize>, max_payload: Option<usize>) -> io::Result<Self> {
        let (segment, file) = Segment::create(Layout::new(ranks.len() - 1, max_payload))?;
        Ok(Self { rank, ranks, segment: Arc::new(segment), file })
    }

    /// This rank's bell, which its local peers ring too.
    pub fn doorbell(&self) -> Doorbell {
        Doorbell::on(self.segment.clone())
    }

    /// The `max_payload` and the `window` of every link.
    pub fn link_sizes(&self) -> (usize, usize) {
        let layout = self.segment.layout();
        (layout.shape.max_payload as usize, layout.window as usize)
    }

    /// Sends this rank's segment, as the first byte on `socket`.
    pub fn send_segment(&self, socket: &SystemSocket) -> io::Result<()> {
        socket::send_file(socket.descriptor(), self.file.as_fd())
    }

    /// Maps the segment that comes first on `socket`, once it has come.
    pub fn receive_segment(&self, socket: &SystemSocket) -> io::Result<Option<Segment>> {
        let file = socket::receive_file(socket.descriptor())?;
        file.map(|file| Segment::map(&file, self.segment.layout())).transpose()
    }

    /// The link to `peer`, which is one of the ranks. It must be made only once.
    pub fn link(&self, peer: usize, segment: Segment, error: TerminalError) -> Link {
        let ring = |owner: usize, sender: usize| {
            (self.ranks.partition_point(|&rank| rank < sender) - usize::from(owner < sender)) as u32
        };
        let (inbound, outbound) = (ring(self.rank, peer), ring(peer, self.rank));
        link::open(peer, (&self.segment, inbound), (&Arc::new(segment), outbound), error)
    }
}
