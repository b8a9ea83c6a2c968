//! What links and reductions cost: every number that the planner can be tuned by.

use crate::LinkClass;

/// The largest time or rate that a profile file can give.
pub(crate) const MAX_COST: u64 = 1_000_000_000_000;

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
