//! A job's answers, put together. This is also what `--json` prints.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

use allfold_runtime::observe::{Holdup, Links, Part, Snapshot, holdups};
use allfold_transport::status::Client;
use anyhow::{Context, Result};
use serde::{Serialize, Serializer};

#[derive(Serialize)]
pub struct Job {
    /// That of one of its ranks, if the job is on this host.
    pub command: Option<String>,
    /// The ranks that others wait for, and that wait for nobody.
    pub behind: BTreeSet<usize>,
    #[serde(serialize_with = "sentences")]
    pub holdups: Vec<Holdup>,
    pub ranks: Vec<Rank>,
}

#[derive(Default, Serialize)]
pub struct Rank {
    pub rank: usize,
    pub state: State,
    /// Its address and process id, as the other ranks know them.
    pub location: String,
    pub host: Option<String>,
    pub pid: Option<u32>,
    #[serde(serialize_with = "links")]
    pub links: Vec<Links>,
    pub bytes_sent: Option<u64>,
    pub bytes_received: Option<u64>,
    /// The call that it is in, or else its last collective, with that one's group and number.
    pub call: Option<String>,
    pub group: Option<String>,
    pub number: Option<u64>,
    /// How long the call has waited.
    pub age_s: Option<f64>,
    /// Why it is gone, or why its group has failed.
    pub cause: Option<String>,
}

/// In the order in which they are shown.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    #[default]
    NoAnswer,
    Failed,
    BetweenCalls,
    InCall,
    Gone,
}

impl Job {
    /// Reads until every rank has answered, or none has for `timeout`.
    pub fn collect(mut client: Client, command: Option<String>, timeout: Duration) -> Result<Self> {
        let (mut ranks, mut snapshots, mut delays) = (BTreeMap::new(), BTreeMap::new(), BTreeMap::new());
        let (mut total, mut awaited) = (usize::MAX, BTreeSet::new());
        while (ranks.len() < total || !awaited.is_empty())
            && let Some(bytes) = client.next(Instant::now() + timeout)?
        {
            match Part::decode(&bytes).context("the job's answer is malformed")? {
                Part::Roll(roll) => {
                    total = roll.total;
                    for (rank, location, cause) in roll.ranks {
                        awaited.extend(cause.is_none().then_some(rank));
                        let state = if cause.is_some() { State::Gone } else { State::NoAnswer };
                        ranks.insert(rank, Rank { rank, state, location, cause, ..Rank::default() });
                    }
                }
                Part::Snapshot(snapshot) => {
                    awaited.remove(&snapshot.rank);
                    delays.insert(snapshot.rank, client.elapsed());
                    ranks.entry(snapshot.rank).or_default().fill(&snapshot);
                    snapshots.insert(snapshot.rank, snapshot);
                }
            }
        }
        // Snapshots are taken at different moments. Only a wait that is older than all can blame anyone.
        let holdups = holdups(&snapshots, |rank, wait| wait.age > delays[&rank]);
        let behind = holdups.iter().flat_map(|holdup| holdup.causes.iter()).collect();
        Ok(Self { command, behind, holdups, ranks: ranks.into_values().collect() })
    }
}

impl Rank {
    fn fill(&mut self, snapshot: &Snapshot) {
        let Snapshot { rank, host, pid, links, bytes: [sent, received], groups, .. } = snapshot;
        (self.rank, self.host, self.pid, self.links) = (*rank, Some(host.clone()), Some(*pid), links.clone());
        (self.bytes_sent, self.bytes_received) = (Some(*sent), Some(*received));
        let running = groups.iter().find(|group| group.entered > group.finished && group.failure.is_none());
        let group = if let Some((group, wait)) = snapshot.oldest_wait() {
            (self.state, self.age_s) = (State::InCall, Some(wait.age.as_secs_f64()));
            (self.call, self.number) = (Some(wait.call.clone()), wait.number);
            Some(group)
        } else {
            let group = running.or(groups.first());
            self.cause = group.and_then(|group| group.failure.clone());
            self.state = match (running, &self.cause) {
                (Some(_), _) => State::InCall,
                (None, Some(_)) => State::Failed,
                (None, None) => State::BetweenCalls,
            };
            self.call = group.and_then(|group| group.last_call.clone());
            self.number = group.and_then(|group| group.entered.checked_sub(1));
            group
        };
        self.group = group.map(|group| group.name.clone());
    }
}

fn sentences<S: Serializer>(holdups: &[Holdup], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(holdups.iter().map(ToString::to_string))
}

fn links<S: Serializer>(links: &[Links], serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_seq(links.iter().map(|Links { kind, reason, peers }| {
        serde_json::json!({ "kind": kind, "peers": Vec::from_iter(peers.iter()), "reason": reason })
    }))
}
