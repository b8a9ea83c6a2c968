//! A part of an algorithm as amounts of work, and the time that work takes.

use crate::{Buffers, LinkClass, LinkProfile, Profile, Topology};

const PICOSECONDS_PER_NS: u128 = 1_000;
const PICOSECONDS_PER_US: u128 = 1_000_000;

/// Each further link that a rank fills and drains at once pushes the others out of its cache. This many
/// double the cost of a byte, which by then comes from memory.
const LINKS_PAST_CACHE: u128 = 8;

/// A message through shared memory costs this many times more once other ranks have had its rank's core.
const COLD_MESSAGE_FACTOR: u128 = 5;

/// What each end spends on a new connection: mapping a peer's memory, or a TLS handshake.
const SHARED_MEMORY_CONNECTION_NS: u128 = 100_000;
const NETWORK_CONNECTION_NS: u128 = 1_000_000;

/// How many calls are taken to share the cost of a connection. Ranks must plan alike, so a plan cannot
/// depend on which connections a rank has already.
const CALLS_PER_CONNECTION: u128 = 100;

/// One or more rounds, for the whole buffer, as the busiest rank sees them. Amounts are bytes.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Stage {
    /// Rounds from the first rank's start to the last one's end.
    pub rounds: u128,
    /// Links that data crosses one after another. Fewer than the rounds where a rank sends in several.
    pub hops: u128,
    /// How many of the hops are between hosts.
    pub remote_hops: u128,
    /// Ranks that do this work one after another, as in a chain. They overlap on different segments.
    pub relays: u128,
    /// Messages for each segment.
    pub messages: u128,
    /// The messages of all ranks together, if not all are as busy as the busiest.
    pub all_messages: Option<u128>,
    /// The peers on its own host that every rank swaps data with.
    pub partners: u128,
    /// The peers anywhere that the busiest rank needs a link to.
    pub peers: u128,
    pub sent: u128,
    pub received: u128,
    /// What all the ranks of the busiest host send to other hosts, or receive from them.
    pub crossing: u128,
    /// What reductions and local copies read and write.
    pub touched: u128,
}

impl Stage {
    /// No work.
    pub const IDLE: Self = Self {
        rounds: 0,
        hops: 0,
        remote_hops: 0,
        relays: 1,
        messages: 0,
        all_messages: None,
        partners: 1,
        peers: 1,
        sent: 0,
        received: 0,
        crossing: 0,
        touched: 0,
    };

    /// `rounds` rounds of one message each way within a host, which carry `bytes` in all.
    pub fn exchange(rounds: u128, bytes: u128) -> Self {
        Self { rounds, hops: rounds, messages: rounds, sent: bytes, received: bytes, ..Self::IDLE }
    }

    /// One round in which a rank sends `bytes` to each of `peers` within its host.
    pub fn fan_out(peers: u128, bytes: u128) -> Self {
        Self { messages: peers, peers, received: 0, ..Self::exchange(peers.min(1), peers * bytes) }
            .in_all(peers)
    }

    /// The same, where all ranks together send only `messages`.
    pub fn in_all(self, messages: u128) -> Self {
        Self { all_messages: Some(messages), ..self }
    }

    /// The same with `flows` of a host's messages, of `bytes` each, going to other hosts.
    pub fn leaving_host(self, flows: u128, bytes: u128) -> Self {
        Self { remote_hops: if flows > 0 { self.hops } else { 0 }, crossing: flows * bytes, ..self }
    }

    /// The same messages in the other direction.
    pub fn reversed(self) -> Self {
        Self { sent: self.received, received: self.sent, ..self }
    }

    /// The same, with what arrives reduced by steps that take `peers` messages each. Such a step also
    /// reads the rank's own share and writes a result.
    pub fn reducing(self, peers: u128) -> Self {
        Self { touched: self.touched + self.received + 2 * self.received / peers.max(1), ..self }
    }

    fn link_class(&self, topology: &Topology) -> LinkClass {
        if self.remote_hops > 0 { LinkClass::Network } else { topology.within_host() }
    }

    /// The same, with a local copy of `bytes`.
    pub fn copying(self, bytes: u128) -> Self {
        Self { touched: self.touched + 2 * bytes, ..self }
    }
}

/// How a buffer passes through its stages.
#[derive(Clone, Copy)]
pub(crate) struct Pipelining {
    pub segments: u128,
    pub lanes: u128,
    /// Whether a rank is done with a segment once it has passed it on, and waits for no answer.
    pub one_way: bool,
}

/// The nanoseconds that `stages` take: the first segment's whole trip, then the others at the pace
/// of the busiest rank, or of the lanes if those are too few to cover a trip.
///
/// Where ranks share cores, a hop also waits for the turns of the others on its core, and the cores
/// must get through the work of all ranks.
pub(crate) fn nanoseconds(
    stages: &[Stage],
    pipelining: Pipelining,
    profile: &Profile,
    topology: &Topology,
) -> u128 {
    let (near, far) = (profile.link(topology.within_host()), &profile.network);
    let neighbours = topology.sizes().last().map_or(1, |(size, _)| size);
    let cores = topology.shared_cores().map(|cores| cores as u128);
    let latency = |link: &LinkProfile, hops: u128| {
        let turns = cores.map_or(0, |cores| u128::from(link.switch_ns) * neighbours / cores);
        hops * (u128::from(link.latency_ns) + turns) * PICOSECONDS_PER_NS
    };
    let per_segment = |bytes: u128, rate: u64| {
        bytes.saturating_mul(PICOSECONDS_PER_US) / (u128::from(rate.max(1)) * pipelining.segments)
    };
    let (mut trip, mut busy, mut cores_busy) = (0u128, 0u128, 0u128);
    for stage in stages {
        let class = stage.link_class(topology);
        let link = profile.link(class);
        let others = if topology.buffers == Buffers::Any { stage.partners.saturating_sub(1) } else { 0 };
        let crowding = LINKS_PAST_CACHE + others.min(LINKS_PAST_CACHE);
        let copying = per_segment(stage.sent.max(stage.received), near.bytes_per_us).saturating_mul(crowding)
            / LINKS_PAST_CACHE;
        let coldness =
            if cores.is_some() && class == LinkClass::SharedMemory { COLD_MESSAGE_FACTOR } else { 1 };
        let computing = coldness * stage.messages * u128::from(link.overhead_ns) * PICOSECONDS_PER_NS
            + per_segment(stage.touched, link.reduce_bytes_per_us);
        let work = computing + copying.max(per_segment(stage.crossing, far.bytes_per_us));
        let each_core = cores.map_or(0, |cores| {
            let own = stage.messages.max(1);
            let all = stage.all_messages.unwrap_or(u128::MAX).min(own * neighbours);
            (computing + copying).saturating_mul(all) / (own * cores)
        });
        trip += latency(far, stage.remote_hops) + latency(near, stage.hops - stage.remote_hops);
        trip += each_core.max(stage.relays * work);
        busy += work;
        cores_busy += each_core;
    }
    let pace = busy.max(cores_busy).max(if pipelining.one_way { 0 } else { trip / pipelining.lanes });
    trip.saturating_add(pace.saturating_mul(pipelining.segments - 1)) / PICOSECONDS_PER_NS
}

/// A call's share of the nanoseconds that it takes to connect to the peers of `stages`.
///
/// A rank is connected from the start to those a power of two away, which is all that most stages need.
pub(crate) fn connecting_nanoseconds(stages: &[Stage], topology: &Topology) -> u128 {
    let neighbours = 2 * u128::from(topology.hosts().len().next_power_of_two().ilog2()) + 1;
    let sharers = topology.sizes().last().map_or(1, |(size, _)| size);
    let turns = topology.shared_cores().map_or(1, |cores| sharers / cores as u128);
    let cost = |stage: &Stage| {
        let link = stage.link_class(topology);
        let each =
            if link == LinkClass::Network { NETWORK_CONNECTION_NS } else { SHARED_MEMORY_CONNECTION_NS };
        stage.peers.saturating_sub(neighbours) * each
    };
    stages.iter().map(cost).max().unwrap_or(0) * turns / CALLS_PER_CONNECTION
}
