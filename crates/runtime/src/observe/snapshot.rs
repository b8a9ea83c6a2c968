//! What a rank tells of itself in a survey.

use std::{collections::BTreeMap, time::Duration};

use allfold_transport::Transport;
use serde::{Deserialize, Serialize};

use super::RankSet;
use crate::health::Health;

/// With its envelope, it has to fit a notice.
const MAX_BYTES: usize = 60 << 10;

/// A part of the answer to `allfold status`.
#[derive(Debug, Serialize, Deserialize)]
pub enum Part {
    /// These come first.
    Roll(Roll),
    /// One for each rank that answers.
    Snapshot(Snapshot),
}

/// Some of the job's ranks, as the one that was asked knows them.
#[derive(Debug, Serialize, Deserialize)]
pub struct Roll {
    /// How many ranks all parts list.
    pub total: usize,
    /// Each with its address and process id, and why it is gone if it is.
    pub ranks: Vec<(usize, String, Option<String>)>,
}

/// One rank at one moment.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Snapshot {
    /// Its number in the world.
    pub rank: usize,
    /// The name of its host.
    pub host: String,
    /// Its process.
    pub pid: u32,
    /// The links that it has connected.
    pub links: Vec<Links>,
    /// The payload that its finished calls have sent and received.
    pub bytes: [u64; 2],
    /// The one that it used last comes first.
    pub groups: Vec<GroupState>,
    /// Whether groups were left out, for want of room.
    pub is_cut: bool,
}

/// A rank's links of one kind.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Links {
    /// Such as `shm`.
    pub kind: String,
    /// Why it is not a faster one.
    pub reason: Option<String>,
    /// The other ends.
    pub peers: RankSet,
}

/// One rank's place in one group.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct GroupState {
    /// The same on all members.
    pub id: u64,
    /// The name that errors show.
    pub name: String,
    /// How many collectives it has entered.
    pub entered: u64,
    /// How many of them it has finished.
    pub finished: u64,
    /// The last that it entered.
    pub last_call: Option<String>,
    /// The oldest first.
    pub waits: Vec<Wait>,
    /// The first cause, if the group has failed.
    pub failure: Option<String>,
}

/// A call that waits.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Wait {
    /// As its user wrote it.
    pub call: String,
    /// Its number, if it is a collective.
    pub number: Option<u64>,
    /// The ranks that it may need.
    pub ranks: RankSet,
    /// How long it has waited.
    pub age: Duration,
}

impl Part {
    /// `None` for bytes that no rank of this version sends.
    pub fn decode(bytes: &[u8]) -> Option<Self> {
        postcard::from_bytes(bytes).ok()
    }

    pub(crate) fn encode(&self) -> Vec<u8> {
        postcard::to_stdvec(self).expect("a part is plain data")
    }
}

impl Snapshot {
    /// As a [`Part`], with as many groups as fit.
    pub(crate) fn encode(mut self) -> Vec<u8> {
        loop {
            let bytes = Part::Snapshot(self.clone()).encode();
            if bytes.len() <= MAX_BYTES {
                return bytes;
            } else if self.groups.is_empty() {
                self.links.clear();
            }
            self.groups.sort_by_key(|group| group.waits.is_empty());
            self.groups.truncate(self.groups.len() / 2);
            self.is_cut = true;
        }
    }

    /// Its oldest wait, with that one's group.
    pub fn oldest_wait(&self) -> Option<(&GroupState, &Wait)> {
        let firsts = self.groups.iter().filter_map(|group| Some((group, group.waits.first()?)));
        firsts.max_by_key(|(_, wait)| wait.age)
    }
}

impl Links {
    /// The links to `peers`: those that there are, or that there will be.
    pub(crate) fn to(transport: &dyn Transport, peers: impl Iterator<Item = usize>) -> Vec<Self> {
        let mut alike = BTreeMap::<_, Vec<_>>::new();
        for peer in peers.filter(|&peer| peer != transport.rank()) {
            let reason = transport.inspection().and_then(|it| it.link_reason(peer));
            alike.entry((reason, transport.link_name(peer))).or_default().push(peer);
        }
        let links = |((reason, kind), peers): ((_, &str), _)| Self {
            kind: kind.into(),
            reason,
            peers: RankSet::from_iter(peers),
        };
        alike.into_iter().map(links).collect()
    }
}

impl GroupState {
    pub(crate) fn of(health: &Health, now: Duration) -> Self {
        // In this order, so that a call that ends meanwhile is not both finished and waiting.
        let finished = health.serving.load(std::sync::atomic::Ordering::Acquire);
        let (waits, (entered, last_call)) = (health.activity.waits(health, now), health.last_call());
        let failure = health.failure().map(|failure| failure.cause.message);
        Self { id: health.id, name: health.name.clone(), entered, finished, last_call, waits, failure }
    }

    /// Such as `call 12 in group "world", barrier()`, for a call of this group.
    pub fn name_call(&self, number: Option<u64>, call: &str) -> String {
        match number {
            Some(number) => format!("call {number} in group {:?}, {call}", self.name),
            None => format!("{call} in group {:?}", self.name),
        }
    }

    /// [`GroupState::name_call`] for its last collective.
    pub fn name_last_call(&self) -> Option<String> {
        Some(self.name_call(self.entered.checked_sub(1), self.last_call.as_ref()?))
    }
}

#[test]
fn a_rank_with_too_many_groups_keeps_those_that_wait() {
    let mut groups = vec![GroupState { name: "n".repeat(256), ..GroupState::default() }; 1000];
    groups[999].waits.push(Wait {
        call: "barrier()".into(),
        number: Some(0),
        ranks: RankSet::default(),
        age: Duration::ZERO,
    });
    let bytes = Snapshot { groups, ..Snapshot::default() }.encode();
    let Some(Part::Snapshot(read)) = Part::decode(&bytes) else { panic!("it does not decode") };
    assert!(bytes.len() <= MAX_BYTES && read.is_cut && read.oldest_wait().is_some());
}
