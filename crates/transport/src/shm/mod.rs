//! Links through shared memory, between ranks of one user on one Linux host.
//!
//! Each rank makes one *segment*, a sealed `memfd` that holds its doorbell and one inbound *ring*
//! for each local peer. An [`Invitation`] finds those peers and swaps segments with them, which
//! gives a [`Mesh`]. Nothing here notices a death: the mesh's owner reports it with [`Mesh::fail`].
//!
//! A peer is trusted not to write to a frame that it has sent. It is not trusted for bounds.

mod invitation;
mod layout;
mod link;
mod meeting;
mod ring;
mod segment;
mod socket;
#[cfg(test)]
mod tests;

use std::{
    process,
    sync::{Arc, atomic},
};

pub(crate) use invitation::{Invitation, Offer};
use link::Peer;
use segment::Segment;

use crate::{Doorbell, Link, TransportError};

/// One rank's shared memory with all its local peers. Dropping it says no goodbye.
pub(crate) struct Mesh {
    segment: Arc<Segment>,
    doorbell: Doorbell,
    /// By rank.
    peers: Vec<Option<Arc<Peer>>>,
    process: u32,
}

impl Mesh {
    fn new(segment: Arc<Segment>, peers: Vec<Option<Arc<Peer>>>) -> Self {
        Self { doorbell: Doorbell::on(segment.clone()), segment, peers, process: process::id() }
    }

    /// Whether this rank and `peer` share memory. The peer gives the same answer.
    pub(crate) fn reaches(&self, peer: usize) -> bool {
        self.peer(peer).is_some()
    }

    /// The link to a peer that this mesh reaches, once. It may outlive the mesh.
    pub(crate) fn open(&self, peer: usize) -> Link {
        self.peer(peer).expect("only a peer that the mesh reaches is opened").open()
    }

    /// This rank's bell, which its local peers ring too.
    pub(crate) fn doorbell(&self) -> &Doorbell {
        &self.doorbell
    }

    /// Makes the link to `peer`, if there is one, fail with its first `cause`: a goodbye after the
    /// frames that are waiting, anything else at once.
    pub(crate) fn fail(&self, peer: usize, cause: TransportError) {
        if let Some(peer) = self.peer(peer) {
            peer.fail(cause);
        }
        self.doorbell.ring();
    }

    /// Says goodbye; peers can still read what was sent. In a forked child it does nothing.
    pub(crate) fn close(&self) {
        if process::id() == self.process {
            self.segment.goodbye().say();
            self.peers.iter().flatten().for_each(|peer| peer.ring());
        }
    }

    fn peer(&self, rank: usize) -> Option<&Arc<Peer>> {
        self.peers.get(rank)?.as_ref()
    }
}
