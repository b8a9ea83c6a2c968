//! What a profile file holds: costs, measured choices, and the cluster that they are for.

mod read;
mod write;

use std::{collections::BTreeMap, fmt};

use allfold_algorithms::{Algorithm, Collective, Method};

pub use read::ProfileError;

use crate::{LinkClass, LinkProfile, Profile, Topology, counted, profile::MAX_COST};

/// The newest format that can be read, and the one that is written.
const VERSION: u64 = 1;

/// A profile file's contents. It parses from that text, and shows as it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tuning {
    /// The jobs that it is for.
    pub cluster: Cluster,
    /// The costs, for every group of such a job.
    pub profile: Profile,
    /// Choices that override the costs, in groups that are like the whole job.
    pub rules: Vec<(Collective, Rules)>,
}

/// What to take for one collective, from each size of the whole array up to the next. `None` leaves
/// it to the costs.
pub type Rules = BTreeMap<u64, Option<Form>>;

/// An algorithm in one of its forms.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Form {
    /// The algorithm.
    pub algorithm: Algorithm,
    /// As in [`Method::bulk`].
    pub bulk: bool,
}

impl From<Method> for Form {
    fn from(Method { algorithm, bulk, .. }: Method) -> Self {
        Self { algorithm, bulk }
    }
}

impl fmt::Display for Form {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.algorithm, if self.bulk { " bulk" } else { "" })
    }
}

/// What a job runs on, as far as that changes costs. What is `None` can be anything.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Cluster {
    /// The ranks on each host, the most first.
    pub hosts: Option<Vec<usize>>,
    /// The links between the ranks of one host.
    pub within_host: Option<LinkClass>,
    /// The name of the links that are not shared memory.
    pub network: Option<String>,
    /// As [`Topology::shared_cores`], with 0 where each rank has a core.
    pub shared_cores: Option<usize>,
}

impl Cluster {
    /// All that `topology` tells.
    pub fn of(topology: &Topology) -> Self {
        Self {
            hosts: Some(topology.host_sizes()),
            within_host: Some(topology.within_host()),
            network: None,
            shared_cores: Some(topology.shared_cores().unwrap_or(0)),
        }
    }

    /// The first key that both give and that differs, with the value here and the one in `other`,
    /// as a message shows them.
    pub fn difference(&self, other: &Self) -> Option<(&'static str, String, String)> {
        // By default a pair takes whichever of these works, so a profile must serve both.
        let is_encrypted = |link: &str| matches!(link, "tls" | "quic");
        let pairs = self.entries().into_iter().zip(other.entries());
        pairs
            .filter_map(|((key, here), (_, there))| Some((key, here?, there?)))
            .find(|(_, here, there)| here != there && !(is_encrypted(here) && is_encrypted(there)))
            .map(|(key, here, there)| (key, self.explain(key, here), other.explain(key, there)))
    }

    /// `hosts = 2` is one host of two ranks, which nobody would guess.
    fn explain(&self, key: &str, value: String) -> String {
        let Some(hosts) = self.hosts.as_ref().filter(|_| key == "hosts") else { return value };
        format!("{value} ({} on {})", counted(hosts.iter().sum(), "rank"), counted(hosts.len(), "host"))
    }

    fn entries(&self) -> [(&'static str, Option<String>); 4] {
        let run = |run: &[usize]| match run.len() {
            1 => run[0].to_string(),
            hosts => format!("{} x {hosts}", run[0]),
        };
        let runs = |hosts: &[usize]| Vec::from_iter(hosts.chunk_by(|a, b| a == b).map(run)).join(", ");
        [
            ("hosts", self.hosts.as_deref().map(runs)),
            ("within_host", self.within_host.map(|class| class.to_string())),
            ("network", self.network.clone()),
            ("shared_cores", self.shared_cores.map(|cores| cores.to_string())),
        ]
    }
}

/// One number of a link's section.
struct Key {
    name: &'static str,
    range: std::ops::RangeInclusive<u64>,
    get: fn(&LinkProfile) -> u64,
    set: fn(&mut LinkProfile, u64),
}

macro_rules! keys {
    ($($name:ident: $range:expr,)*) => {
        &[$(Key {
            name: stringify!($name),
            range: $range,
            get: |link| link.$name as _,
            set: |link, value| link.$name = value as _,
        }),*]
    };
}

const LINK_KEYS: &[Key] = keys! {
    latency_ns: 0..=MAX_COST,
    overhead_ns: 0..=MAX_COST,
    switch_ns: 0..=MAX_COST,
    bytes_per_us: 1..=MAX_COST,
    reduce_bytes_per_us: 1..=MAX_COST,
    segment_bytes: 1 << 10..=64 << 20,
    lanes: 1..=crate::window::MAX_LANES as u64,
};
