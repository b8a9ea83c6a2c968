//! Where a group's members are.

use std::{
    collections::{BTreeMap, HashMap},
    time::Duration,
};

/// A kind of link, as far as costs go. Profiles hold the names of its variants.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display, strum::EnumIter, strum::EnumString)]
#[strum(serialize_all = "kebab-case")]
pub enum LinkClass {
    /// Memory that both ranks map.
    SharedMemory,
    /// Sockets. Ranks on different hosts always use these.
    Network,
}

/// What is known of the buffers of all members.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Buffers {
    /// Nothing, so bytes are taken to be copied through links.
    Any,
    /// The members of a host read each other's where they lie.
    Shared,
    /// They are on GPUs, which may read each other's.
    Gpu,
    /// They are on GPUs, of which some reach their peers only through the host.
    Staged,
}

impl Buffers {
    /// Whether they are all on GPUs.
    pub fn are_on_gpus(self) -> bool {
        matches!(self, Self::Gpu | Self::Staged)
    }
}

/// The host of each member of a group, and the links within a host.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Topology {
    hosts: Vec<usize>,
    within_host: LinkClass,
    /// How many hosts there are of each size.
    sizes: BTreeMap<usize, usize>,
    /// Whether each host's members have consecutive positions.
    contiguous: bool,
    shared_cores: Option<usize>,
    /// Between hosts. Zero if it is not known, or there is only one.
    pub(crate) round_trip: Duration,
    pub(crate) buffers: Buffers,
}

impl Topology {
    /// Members with the same number in `hosts` share a host. Any numbers will do.
    ///
    /// # Panics
    ///
    /// If there is no member.
    pub fn new(mut hosts: Vec<usize>, within_host: LinkClass) -> Self {
        assert!(!hosts.is_empty(), "a group has at least one member");
        let mut numbers = HashMap::new();
        for host in &mut hosts {
            let unused = numbers.len();
            *host = *numbers.entry(*host).or_insert(unused);
        }
        let mut members = vec![0; numbers.len()];
        for &host in &hosts {
            members[host] += 1;
        }
        let mut sizes = BTreeMap::new();
        for size in members {
            *sizes.entry(size).or_default() += 1;
        }
        Self {
            contiguous: hosts.is_sorted(),
            hosts,
            within_host,
            sizes,
            shared_cores: None,
            round_trip: Duration::ZERO,
            buffers: Buffers::Any,
        }
    }

    /// The same, where the members of each host may use `cores(host)` cores between them, if that is known.
    /// Hosts are numbered as in [`hosts`](Self::hosts).
    pub fn with_cores(self, cores: impl Fn(usize) -> Option<usize>) -> Self {
        let mut members = vec![0; self.host_count()];
        self.hosts.iter().for_each(|&host| members[host] += 1);
        let too_few = |(host, members)| cores(host).filter(|cores| (1..members).contains(cores));
        Self { shared_cores: members.into_iter().enumerate().filter_map(too_few).min(), ..self }
    }

    /// The same, where a round trip between hosts takes this long.
    pub fn with_round_trip(self, round_trip: Duration) -> Self {
        if self.host_count() > 1 { Self { round_trip, ..self } } else { self }
    }

    /// The same, where every member has such `buffers`. GPUs do not wait for cores.
    pub(crate) fn with_buffers(self, buffers: Buffers) -> Self {
        Self { buffers, shared_cores: self.shared_cores.filter(|_| !buffers.are_on_gpus()), ..self }
    }

    /// A cluster whose hosts have these numbers of ranks, numbered host by host.
    ///
    /// # Panics
    ///
    /// If there is no rank.
    pub fn cluster(host_sizes: &[usize], within_host: LinkClass) -> Self {
        let hosts = host_sizes.iter().enumerate().flat_map(|(host, &size)| std::iter::repeat_n(host, size));
        Self::new(hosts.collect(), within_host)
    }

    /// Each member's host, numbered from 0 in order of first appearance.
    pub fn hosts(&self) -> &[usize] {
        &self.hosts
    }

    /// The number of hosts.
    pub fn host_count(&self) -> usize {
        self.sizes.values().sum()
    }

    /// The links between the members of one host.
    pub fn within_host(&self) -> LinkClass {
        self.within_host
    }

    /// The members on each host, the most first.
    pub fn host_sizes(&self) -> Vec<usize> {
        self.sizes.iter().rev().flat_map(|(&size, &count)| std::iter::repeat_n(size, count)).collect()
    }

    /// The fewest cores of a host whose members outnumber its cores, if there is one.
    pub fn shared_cores(&self) -> Option<usize> {
        self.shared_cores
    }

    /// The slowest links in the group.
    pub fn slowest(&self) -> LinkClass {
        if self.host_count() > 1 { LinkClass::Network } else { self.within_host }
    }

    /// Each size that a host has, from the smallest, with the number of such hosts.
    pub(crate) fn sizes(&self) -> impl Iterator<Item = (u128, u128)> {
        self.sizes.iter().map(|(&size, &count)| (size as u128, count as u128))
    }

    pub(crate) fn is_contiguous(&self) -> bool {
        self.contiguous
    }
}
