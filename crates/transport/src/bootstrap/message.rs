//! What a rank and rank 0 tell each other during set-up, and what rank 0 leaves in a store.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::cores::Cores;
use crate::{
    WIRE_VERSION, admission,
    control::{
        host::Process,
        peers::{Contact, PeerInfo},
    },
};

/// The first message on a connection, in each direction. Its encoding never changes.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Version {
    pub wire: u32,
    pub release: String,
}

impl Version {
    pub fn ours() -> Self {
        Self { wire: WIRE_VERSION, release: env!("CARGO_PKG_VERSION").into() }
    }
}

/// What rank 0 leaves in a store. Its encoding never changes, so that any versions get to compare.
#[derive(Serialize, Deserialize)]
pub(crate) struct Posting {
    pub contact: Contact,
    /// The secret that rank 0 made up. One that was given never enters a store.
    pub secret: Option<String>,
}

/// How a rank introduces itself to rank 0.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Join {
    pub rank: usize,
    pub world_size: usize,
    pub info: PeerInfo,
    /// Whether the user chose the addresses, so that none is to be added.
    pub is_advertised: bool,
    pub cores: Cores,
    /// A hash of its profile, if it has one.
    pub profile: Option<u64>,
    pub max_payload: Option<usize>,
}

/// What all ranks of a job have alike.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct JobInfo {
    /// What ranks prove to each other that they are of this job with.
    pub key: String,
    /// The least that any rank asked for.
    pub max_payload: Option<usize>,
}

/// What set-up has found out about where the ranks are.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Layout {
    /// What each rank said in its `Ready`.
    pub domains: Vec<u64>,
    /// The longest round trip between rank 0 and another host.
    pub round_trip: Duration,
}

/// Every message after the [`Version`].
#[derive(Serialize, Deserialize)]
pub(crate) enum Message {
    Join(Box<Join>),
    /// Rank 0's answer.
    Welcome(Process),
    /// From rank 0: the ranks that it still waits for, in words.
    Absent(String),
    /// From rank 0, once all have come: the next few entries of the peer table.
    Peers(JobInfo, Vec<PeerInfo>),
    /// To rank 0: this rank is connected to its neighbours, and shares memory with this lowest rank.
    Ready(u64),
    /// From rank 0: set-up is over.
    Go(Layout),
    /// This rank ended set-up, for this reason.
    Abort(usize, String),
    /// From rank 0, which listened only on loopback: set-up starts again, with all listening widely.
    Restart,
    /// Asks for a [`Message::Pong`], where there is no QUIC to answer.
    Ping,
    /// The answer.
    Pong,
    /// All that is said in a job that can grow.
    Admission(admission::message::Message),
}
