//! Turns connections into ranks: each side states its version and hands over its card.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    net::SocketAddr,
    sync::Arc,
};

use super::{
    failed,
    message::{Card, Message, Version, decode, encode},
};
use crate::{
    Link, Result,
    quic::{ConnectionId, Endpoint, Signals},
};

/// A connection whose other end holds the secret.
struct Guest {
    address: SocketAddr,
    /// Known from the start if this rank called, and otherwise from the card.
    rank: Option<usize>,
    has_our_version: bool,
}

/// Another rank of the world.
pub(crate) struct Peer {
    pub connection: ConnectionId,
    pub signals: Arc<Signals>,
    /// Such as `rank 2 (10.0.0.7, pid 411)`.
    pub name: String,
    pub(super) address: SocketAddr,
    pub(super) card: Card,
}

/// Everyone that this rank is connected to.
pub(super) struct Guests<'a> {
    endpoint: &'a Endpoint,
    pub own: Card,
    guests: HashMap<ConnectionId, Guest>,
    /// Connections that this rank hung up on, whose earlier news may still be waiting.
    dismissed: HashSet<ConnectionId>,
    /// Those that have introduced themselves, by rank.
    pub peers: BTreeMap<usize, Peer>,
}

impl<'a> Guests<'a> {
    pub fn new(endpoint: &'a Endpoint, own: Card) -> Self {
        Self { endpoint, own, guests: HashMap::new(), dismissed: HashSet::new(), peers: BTreeMap::new() }
    }

    /// Introduces this rank on a new connection, which leads to `called` if this rank made it.
    pub fn greet(&mut self, id: ConnectionId, called: Option<usize>) {
        if self.dismissed.contains(&id) {
            return;
        }
        let Some(address) = self.endpoint.remote_address(id) else { return };
        self.guests.insert(id, Guest { address, rank: called, has_our_version: false });
        if called.is_some() {
            self.endpoint.adopt(id, None);
        }
        self.endpoint.send(id, &encode(&Version::OURS));
        self.endpoint.send(id, &encode(&Message::Hello(self.own.clone())));
    }

    /// Reads a message. One that is no part of an introduction is passed on, with its sender's rank.
    pub fn hear<'m>(&mut self, id: ConnectionId, bytes: &'m [u8]) -> Result<Option<(usize, Message<'m>)>> {
        let Some(guest) = self.guests.get_mut(&id) else { return Ok(None) };
        let address = guest.address;
        if !guest.has_our_version
            && let Some(version) = decode(bytes)
        {
            check_version(self.own.rank, address, &version)?;
            guest.has_our_version = true;
            return Ok(None);
        }
        match (decode(bytes).filter(|_| guest.has_our_version), guest.rank) {
            (Some(Message::Hello(card)), called) if called.is_none_or(|rank| rank == card.rank) => {
                guest.rank = Some(card.rank);
                self.admit(id, address, card).map(|()| None)
            }
            (Some(message), Some(rank)) if self.peers.contains_key(&rank) => Ok(Some((rank, message))),
            (_, Some(rank)) => Err(failed(format!("rank {rank} ({address}) sent a malformed message"))),
            // A caller that is no rank yet cannot end set-up with junk.
            (_, None) => {
                self.dismiss(id);
                Ok(None)
            }
        }
    }

    /// Hangs up on a connection that leads to no rank, and ignores what it has said.
    pub fn dismiss(&mut self, id: ConnectionId) {
        self.guests.remove(&id);
        self.dismissed.insert(id);
        self.endpoint.hang_up(id);
    }

    /// Forgets a connection, and names the rank that had introduced itself on it, if any.
    pub fn part(&mut self, id: ConnectionId) -> Option<String> {
        self.dismissed.remove(&id);
        let rank = self.guests.remove(&id)?.rank?;
        Some(self.peers.get(&rank)?.name.clone())
    }

    pub fn rank_of(&self, id: ConnectionId) -> Option<usize> {
        self.guests.get(&id)?.rank
    }

    pub fn are_all_here(&self) -> bool {
        self.peers.len() + 1 == self.own.world_size
    }

    /// The other ranks that have not introduced themselves.
    pub fn absent(&self) -> impl Iterator<Item = usize> {
        (0..self.own.world_size).filter(|rank| *rank != self.own.rank && !self.peers.contains_key(rank))
    }

    pub fn tell(&self, rank: usize, message: &Message) {
        if let Some(peer) = self.peers.get(&rank) {
            self.endpoint.send(peer.connection, &encode(message));
        }
    }

    pub fn tell_all(&self, message: &Message) {
        let bytes = encode(message);
        self.guests.keys().for_each(|&id| self.endpoint.send(id, &bytes));
    }

    fn admit(&mut self, id: ConnectionId, address: SocketAddr, card: Card) -> Result<()> {
        let (own, rank) = (&self.own, card.rank);
        let name = format!("rank {rank} ({}, pid {})", address.ip(), card.process.pid);
        if card.world_size != own.world_size {
            let mut sizes = [(own.rank, own.world_size), (rank, card.world_size)];
            sizes.sort_unstable();
            let [(a, a_size), (b, b_size)] = sizes;
            return Err(failed(format!(
                "the world sizes differ: rank {a} has WORLD_SIZE {a_size} but rank {b} has {b_size}"
            )));
        }
        if rank >= own.world_size || card.max_payload.is_some_and(|bytes| bytes < Link::MIN_PAYLOAD) {
            return Err(failed(format!("{name} sent impossible settings")));
        }
        if card.wants_tcp != own.wants_tcp {
            let (with, without) = if own.wants_tcp { (own.rank, rank) } else { (rank, own.rank) };
            return Err(failed(format!(
                "ALLFOLD_TRANSPORT is tcp on rank {with} but not on rank {without}: give all ranks the same"
            )));
        }
        if rank == own.rank || self.peers.contains_key(&rank) {
            let first = self.peers.get(&rank).map_or("this process", |peer| &peer.name);
            return Err(failed(format!("two processes claim rank {rank}: {first} and {name}")));
        }
        let signals = self.endpoint.adopt(id, own.process.watchable(&card.process));
        let signals = signals.ok_or_else(|| failed(format!("{name} hung up during set-up")))?;
        self.peers.insert(rank, Peer { connection: id, signals, name, address, card });
        Ok(())
    }
}

fn check_version(rank: usize, address: SocketAddr, theirs: &Version) -> Result<()> {
    let show = |version: &Version| format!("allfold {:.40} (wire version {})", version.release, version.wire);
    if theirs.wire == Version::OURS.wire {
        return Ok(());
    }
    let (ours, theirs) = (show(&Version::OURS), show(theirs));
    Err(failed(format!(
        "incompatible versions: rank {rank} runs {ours} but the rank at {address} runs {theirs}"
    )))
}
