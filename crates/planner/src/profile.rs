//! What links and reductions cost: every number that the planner can be tuned by.

use crate::{Buffers, LinkClass};

/// The largest time or rate that a profile file can give.
pub(crate) const MAX_COST: u64 = 1_000_000_000_000;

/// What it takes a host to learn that its GPU's work has ended, and to launch the next. Each hop has one.
const DEVICE_WAIT_NS: u64 = 15_000;
const NVLINK_BYTES_PER_US: u64 = 150_000;
/// One segment of all ranks' chunks together. Two rounds of two such fill a GPU's pool.
const DEVICE_SEGMENTS_BYTES: usize = 16 << 20;

/// The costs of one class of link. A rate of 0 counts as 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct LinkProfile {
    /// Nanoseconds from sending a message until its receiver can act on it.
    pub latency_ns: u64,
    /// Nanoseconds that a rank is busy for each message, whatever its length.
    pub overhead_ns: u64,
    /// Nanoseconds for a waiting rank to look for messages and hand its core to another rank.
    pub switch_ns: u64,
    /// Bytes a microsecond (MB/s) in each direction. Within a host each rank gets this much; between
    /// hosts, the ranks of a host share it.
    pub bytes_per_us: u64,
    /// Bytes a microsecond that a reduction or a local copy touches: each operand and the result count.
    pub reduce_bytes_per_us: u64,
    /// The bytes of each chunk in one segment.
    pub segment_bytes: usize,
    /// The segments in flight.
    pub lanes: usize,
}

/// The costs of a job. All ranks must have the same, which is why these are integers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Profile {
    /// Between ranks that share memory.
    pub shared_memory: LinkProfile,
    /// Between all others.
    pub network: LinkProfile,
    /// The most scratch memory that one call may take on one rank. Segments shrink to fit.
    pub scratch_bytes: usize,
}

impl Profile {
    /// The costs among `ranks` that all have such `buffers`.
    pub(crate) fn with_buffers(self, buffers: Buffers, ranks: usize) -> Self {
        match buffers {
            Buffers::Any => self,
            Buffers::Shared => self.for_shared_buffers(),
            Buffers::Gpu => self.for_gpus(ranks, NVLINK_BYTES_PER_US),
            Buffers::Staged => self.for_gpus(ranks, self.shared_memory.bytes_per_us),
        }
    }

    /// No slots have to fit the cache, and a peer's bytes are quicker to read once they have left its own.
    fn for_shared_buffers(mut self) -> Self {
        let link = &mut self.shared_memory;
        link.segment_bytes = link.segment_bytes.max(512 << 10);
        // An offer, its answer and a receipt go with each message.
        link.overhead_ns = link.overhead_ns.saturating_mul(4);
        self
    }

    /// Estimates, for GPUs of one host that reach each other at this rate.
    fn for_gpus(self, ranks: usize, bytes_per_us: u64) -> Self {
        let segment_bytes = (DEVICE_SEGMENTS_BYTES / ranks.next_power_of_two()).max(256 << 10);
        let reduce_bytes_per_us = 1_000_000;
        let within_host = LinkProfile {
            latency_ns: DEVICE_WAIT_NS,
            // The host launches a message's work while the GPU does the last one's.
            overhead_ns: 0,
            switch_ns: 0,
            bytes_per_us,
            reduce_bytes_per_us,
            segment_bytes,
            lanes: 2,
        };
        let network = LinkProfile {
            latency_ns: self.network.latency_ns.saturating_add(DEVICE_WAIT_NS),
            reduce_bytes_per_us,
            segment_bytes: segment_bytes.max(self.network.segment_bytes),
            ..self.network
        };
        Self { shared_memory: within_host, network, ..self }
    }

    /// The costs of `class`.
    pub fn link(&self, class: LinkClass) -> &LinkProfile {
        match class {
            LinkClass::SharedMemory => &self.shared_memory,
            LinkClass::Network => &self.network,
        }
    }

    /// The costs of `class`, to change them.
    pub fn link_mut(&mut self, class: LinkClass) -> &mut LinkProfile {
        match class {
            LinkClass::SharedMemory => &mut self.shared_memory,
            LinkClass::Network => &mut self.network,
        }
    }
}

impl Default for Profile {
    fn default() -> Self {
        // A segment is in the cache when it is reduced, whichever link it came by.
        let reduce_bytes_per_us = 100_000;
        Self {
            // Two ranks swap whole buffers, and so save a round, until the 3.5 bytes more that they
            // touch for each byte cost as much: up to (latency + overhead) * reduce rate / 3.5 = 17 kB.
            shared_memory: LinkProfile {
                latency_ns: 500,
                overhead_ns: 100,
                switch_ns: 1_500,
                bytes_per_us: 12_000,
                reduce_bytes_per_us,
                // Both lanes' chunks and their slots in the link fit a core's second-level cache.
                segment_bytes: 64 << 10,
                lanes: 2,
            },
            // A 10 Gbit/s LAN, with a system call and encryption for each message.
            network: LinkProfile {
                latency_ns: 25_000,
                overhead_ns: 5_000,
                switch_ns: 3_000,
                bytes_per_us: 1_250,
                reduce_bytes_per_us,
                // 2 MiB in flight keep such a link busy through a round trip of over a millisecond.
                segment_bytes: 256 << 10,
                lanes: 8,
            },
            scratch_bytes: 16 << 20,
        }
    }
}
