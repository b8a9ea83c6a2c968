//! What members and waiting processes tell each other at the bootstrap address.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::Roster;
use crate::{
    Site,
    bootstrap::message::Join,
    control::{
        host::Process,
        peers::{Peer, PeerInfo},
    },
    links::LinkKind,
    sockets::ProtocolId,
};

#[derive(Serialize, Deserialize)]
pub(crate) enum Message {
    /// The sender wants to be admitted.
    Request(Box<Request>),
    /// The sender has met a running job, and takes no part in starting another.
    HasMetJob,
    /// The sender is a member.
    Member(ProtocolId, Process),
    /// The request is refused, for this reason.
    Refusal(String),
    /// The request is granted. The table follows.
    Welcome(Roster, JobInfo),
    /// The next few entries of the table.
    Entries(Vec<Entry>),
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Request {
    pub join: Join,
    /// Equal for processes that can share memory.
    pub domain: u64,
    /// The settings that all members have alike, in words.
    pub terms: String,
    /// As the receiver has measured it, if that is on another host.
    pub round_trip: Duration,
}

/// What all members have alike, for the life of the job.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct JobInfo {
    /// What ranks prove to each other that they are of this job with.
    pub key: String,
    /// How many peers the rings in shared memory are sized for.
    pub peers_on_host: usize,
    pub max_payload: Option<usize>,
}

/// What every member knows of another.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Entry {
    pub info: PeerInfo,
    pub domain: u64,
    /// Whether it shares memory with all the members that its host had when it came.
    pub shares_memory: bool,
    pub round_trip: Duration,
}

/// All that a process is told when it is admitted.
#[derive(Clone)]
pub(super) struct Welcome {
    pub roster: Roster,
    pub job: JobInfo,
    /// One for each member.
    pub entries: Vec<Entry>,
}

impl Request {
    pub fn id(&self) -> ProtocolId {
        self.join.info.contact.id
    }

    /// Why `other` cannot be in one job with the sender of this, if it cannot.
    pub fn objection_to(&self, other: &Self) -> Option<String> {
        let (ours, theirs) = (&self.join.info, &other.join.info);
        let has_link = (self.domain == other.domain && ours.would_share_with(theirs))
            || ours.links.iter().any(|kind| *kind != LinkKind::Shm && theirs.links.contains(kind));
        if self.terms != other.terms {
            return Some(format!("it has {}, but this process has {}", self.terms, other.terms));
        }
        (!has_link).then(|| {
            "this process shares no memory with it, and ALLFOLD_TRANSPORT allows no other link".into()
        })
    }
}

impl Entry {
    /// The entry of a process that comes after those of `earlier`. Its host has `cores`, if it is the first there.
    pub fn new(request: &Request, earlier: &[Self], cores: Option<usize>) -> Self {
        let (Request { domain, round_trip, .. }, info) = (request, &request.join.info);
        let on_its_host = || earlier.iter().filter(|entry| entry.info.host == info.host);
        let shares_memory =
            on_its_host().all(|entry| entry.domain == *domain && entry.info.would_share_with(info));
        let cores = on_its_host().next().map_or(cores, |entry| entry.info.cores);
        Self {
            info: PeerInfo { cores, ..info.clone() },
            domain: *domain,
            shares_memory,
            round_trip: *round_trip,
        }
    }

    pub fn to_peer(&self) -> Peer {
        let Self { info, domain, shares_memory, round_trip } = self.clone();
        let site = Site { cores: info.cores, round_trip, ..Site::new(info.host, shares_memory) };
        Peer { info, domain: domain.into(), site: site.into(), ..Peer::default() }
    }
}

impl Welcome {
    /// The rank of the member that answers as `id`.
    pub fn rank_of(&self, id: ProtocolId) -> Option<usize> {
        let position = self.entries.iter().position(|entry| entry.info.contact.id == id)?;
        self.roster.members.get(position).copied()
    }
}
