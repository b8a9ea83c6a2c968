//! How much of a call is in flight at once: segments, lanes, and the scratch memory they take.

use std::time::Duration;

use allfold_algorithms::{Algorithm, Call, Collective, Counts, Method};

use crate::LinkProfile;

pub(crate) const MAX_LANES: usize = 64;

/// The link's own lanes, or as many more as keep it busy through a long `round_trip`.
pub(crate) fn lanes(link: &LinkProfile, round_trip: Duration) -> usize {
    let on_the_way = round_trip.as_micros().saturating_mul(link.bytes_per_us.into());
    let needed = on_the_way / link.segment_bytes.max(1) as u128;
    link.lanes.max(needed.clamp(1, MAX_LANES as u128) as usize)
}

/// An upper bound on the scratch slots of any rank's schedule, in place or not. The data is cut into
/// `blocks`.
pub(crate) fn scratch_slots(call: &Call, method: Method, hosts: &[usize], blocks: usize) -> usize {
    use {Algorithm as A, Collective as C};
    let ranks = hosts.len();
    // Scaled shares wait in scratch, unless they can take the place of a result.
    let scaled = if method.scales(call, hosts) && call.collective != C::AllReduce { blocks } else { 0 };
    match (call.collective, method.algorithm) {
        (C::AllReduce | C::ReduceScatter, A::Pairwise) if call.reproducible => scaled + ranks,
        (C::AllReduce, _) if method.is_redundant(call, hosts) => 2,
        (C::Scan | C::ExclusiveScan, _) => 2,
        (C::Reduce, _) => scaled.max(1),
        (C::ReduceScatter, A::Ring) => scaled.max(2 * method.channels),
        (C::ReduceScatter, A::Circulant) => scaled.max(ranks / 2),
        (C::ReduceScatter, A::RecursiveHalving | A::Hierarchical) => ranks,
        (C::Gather | C::Scatter, A::Tree) => ranks / 2,
        (C::AllToAll, _) if matches!(call.counts, Counts::PerPair { .. }) => 0,
        (C::AllToAll, A::Direct) => ranks - 1,
        (C::AllToAll, A::Pairwise) => 2,
        (C::AllToAll, _) => 2 * ranks,
        _ => scaled,
    }
}

/// The size of a call's segments, and how many run at once.
#[derive(Clone, Copy)]
pub(crate) struct Window {
    /// Elements of each chunk.
    pub segment: usize,
    pub lanes: usize,
}

impl Window {
    /// Shrinks the window until `slots` scratch slots a lane hold at most `budget` elements.
    pub fn within(self, budget: usize, slots: usize) -> Self {
        let Some(per_slot) = budget.checked_div(slots) else { return self };
        let lanes = self.lanes.min(per_slot).max(1);
        // A power of two keeps segments aligned for vector kernels.
        let fitting = 1 << (per_slot / lanes).max(1).ilog2();
        Self { segment: if self.segment <= per_slot / lanes { self.segment } else { fitting }, lanes }
    }

    /// Shrinks the window to what chunks of at most `longest` elements can fill.
    pub fn filled_by(self, longest: usize) -> Self {
        let segment = self.segment.min(longest).max(1);
        Self { segment, lanes: self.lanes.min(longest.div_ceil(segment)).max(1) }
    }
}
