//! The peer table: who the ranks are, how to reach them, and the state of each one's link.

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    sync::{Arc, OnceLock},
};

use aws_lc_rs::{constant_time::verify_slices_are_equal, hmac};
use parking_lot::RwLock;
use serde::{Deserialize, Serialize};

use super::{host::Process, message::HelloToken};
use crate::{
    Site, TransportError, TransportErrorKind,
    links::{LinkKind, TerminalError, deferred::Slot},
    sockets::ProtocolId,
};

/// The most addresses that a rank publishes, and that a peer tries.
pub(crate) const MAX_ADDRESSES: usize = 16;

/// How to dial a rank.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Contact {
    pub id: ProtocolId,
    /// The likeliest first.
    pub addresses: Vec<SocketAddr>,
}

/// What every rank knows of another.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct PeerInfo {
    pub contact: Contact,
    pub host: u64,
    /// How many cores the ranks of its host may use between them.
    pub cores: Option<usize>,
    pub process: Process,
    /// The links that it takes, the best first.
    pub links: Vec<LinkKind>,
    /// Where it accepts TCP, if any of its links needs that.
    pub tcp_port: u16,
}

impl PeerInfo {
    /// Whether both would share memory, if it turns out that they can.
    pub fn would_share_with(&self, other: &Self) -> bool {
        self.host == other.host && [self, other].iter().all(|info| info.links.first() == Some(&LinkKind::Shm))
    }

    /// Such as `rank 2 (10.0.0.7, pid 411)`.
    pub fn name(&self, rank: usize) -> String {
        format!("rank {rank} ({})", self.location())
    }

    /// Such as `10.0.0.7, pid 411`.
    pub fn location(&self) -> String {
        let address = self.contact.addresses.first().map_or("no address".into(), |at| at.ip().to_string());
        format!("{address}, pid {}", self.process.pid)
    }
}

#[derive(Default)]
pub(crate) struct Peer {
    pub info: PeerInfo,
    /// Equal for ranks that share memory. Set-up ends by telling this, and the site.
    pub domain: OnceLock<u64>,
    pub site: OnceLock<Site>,
    /// Set once it has connected.
    pub link_kind: OnceLock<LinkKind>,
    pub link: Arc<Slot>,
    pub error: TerminalError,
}

/// The ranks of the job. A number is never used twice.
pub(crate) struct PeerTable {
    pub rank: usize,
    peers: RwLock<BTreeMap<usize, Arc<Peer>>>,
    key: hmac::Key,
}

impl PeerTable {
    /// An empty table for `rank`. Every rank of the job has the same `key`, and nobody else.
    pub fn new(rank: usize, key: &[u8]) -> Self {
        Self { rank, peers: RwLock::default(), key: hmac::Key::new(hmac::HMAC_SHA256, key) }
    }

    pub fn insert(&self, rank: usize, peer: Peer) {
        self.peers.write().insert(rank, Arc::new(peer));
    }

    /// Forgets all but the sorted `ranks`.
    pub fn retain(&self, ranks: &[usize]) {
        self.peers.write().retain(|rank, _| ranks.binary_search(rank).is_ok());
    }

    pub fn has(&self, rank: usize) -> bool {
        self.peers.read().contains_key(&rank)
    }

    /// In order.
    pub fn ranks(&self) -> Vec<usize> {
        self.peers.read().keys().copied().collect()
    }

    /// The entry of `rank`. That of a forgotten rank holds only an error.
    pub fn get(&self, rank: usize) -> Arc<Peer> {
        self.peers.read().get(&rank).cloned().unwrap_or_else(|| {
            let error =
                TransportError::new(TransportErrorKind::Lost(rank), format!("rank {rank} is out of the job"));
            Arc::new(Peer { error: Arc::new(error.into()), ..Peer::default() })
        })
    }

    /// In the order of their ranks.
    pub fn all(&self) -> Vec<Arc<Peer>> {
        self.peers.read().values().cloned().collect()
    }

    /// Whether this rank and `rank` share memory; `None` if only trying can tell as yet.
    pub fn shares_memory(&self, rank: usize) -> Option<bool> {
        let (own, other) = (self.get(self.rank), self.get(rank));
        if !own.info.would_share_with(&other.info) {
            return Some(false);
        }
        Some(own.domain.get()? == other.domain.get()?)
    }

    /// The socket links that this rank and `rank` both take, in the order of the higher, who dials.
    pub fn socket_links(&self, rank: usize) -> Vec<LinkKind> {
        let (lower, higher) = (self.get(rank.min(self.rank)), self.get(rank.max(self.rank)));
        let is_common = |kind: &LinkKind| *kind != LinkKind::Shm && lower.info.links.contains(kind);
        higher.info.links.iter().copied().filter(is_common).collect()
    }

    /// The links that may come to serve `rank`, the likeliest first.
    pub fn possible_links(&self, rank: usize) -> Vec<LinkKind> {
        match self.get(rank).link_kind.get() {
            Some(&kind) => vec![kind],
            None if self.shares_memory(rank) == Some(true) => vec![LinkKind::Shm],
            None => self.socket_links(rank),
        }
    }

    /// Why the link to `rank` is not a faster one, unless it is the fastest.
    pub fn link_reason(&self, rank: usize) -> Option<String> {
        let (own, other) = (self.get(self.rank), self.get(rank));
        let kind = *self.possible_links(rank).first()?;
        let no_shm = match kind {
            LinkKind::Shm => return None,
            _ if own.info.host != other.info.host => "on another host",
            _ if own.info.would_share_with(&other.info) => "of another user, or in another container",
            _ => "not first in ALLFOLD_TRANSPORT at both ends",
        };
        let no_tls = match (kind, self.socket_links(rank).first()) {
            (LinkKind::Quic, Some(LinkKind::Quic)) => {
                "; no tls: not before quic in ALLFOLD_TRANSPORT at both ends"
            }
            (LinkKind::Quic, _) => "; no tls: TCP got no answer",
            _ => "",
        };
        Some(format!("no shm: {no_shm}{no_tls}"))
    }

    /// Tells the job from others, and gives nothing of its key away.
    pub fn job_id(&self) -> u64 {
        u64::from_le_bytes(*hmac::sign(&self.key, b"job").as_ref().first_chunk().expect("a tag has 32 bytes"))
    }

    /// What `from` shows to `to`, since a job may have no secret.
    pub fn token(&self, from: usize, to: usize) -> HelloToken {
        // The two sides of a cut network may give one number to different newcomers.
        let [from_id, to_id] = [from, to].map(|rank| self.get(rank).info.contact.id.0);
        let tag = hmac::sign(&self.key, format!("{from} {from_id} {to} {to_id}").as_bytes());
        *tag.as_ref().first_chunk().expect("a tag has 32 bytes")
    }

    /// Whether `token` shows this rank that it comes from `rank`.
    pub fn is_proof(&self, rank: usize, token: &HelloToken) -> bool {
        self.has(rank) && verify_slices_are_equal(token, &self.token(rank, self.rank)).is_ok()
    }

    /// How many cores this rank has to itself, if its host's are shared out evenly.
    pub fn own_cores(&self) -> usize {
        let own = &self.get(self.rank).info;
        own.cores.unwrap_or(1) / self.peers.read().values().filter(|peer| peer.info.host == own.host).count()
    }
}
