//! A schedule bound to sizes and ranks, ready to run any number of times.

use allfold_algorithms::{Counts, Plan, Step};
use allfold_device::Area;
use allfold_transport::mux::{Endpoint, Stream};

use super::{
    binder::Binder,
    moves::Move,
    steps::{Action, BoundRound, Extent, Input},
};

/// A peer that the program talks to.
pub(super) struct Partner {
    pub endpoint: Endpoint,
    pub rank: usize,
    /// Messages to it, for each segment.
    pub sends: usize,
    /// Messages from it, for each segment.
    pub receives: usize,
    /// The counts to and from it, where only the pair knows them.
    pub pair_counts: Option<(u64, u64)>,
    /// Its number among the partners that this rank may lend to.
    pub reader: Option<usize>,
    /// The longest message that it may lend to this rank, or zero.
    pub longest_borrowed: usize,
}

/// Which messages may go by reference. All ranks must give the same.
pub(crate) struct Lending<'a> {
    /// Each member's host.
    pub hosts: &'a [usize],
    /// A pair lends if it has a message of this many bytes.
    pub least_bytes: usize,
    /// The same for copies by the system.
    pub least_single_copy_bytes: usize,
    /// Whether GPUs lend too. Short segments are quicker to stage than to pass through a pool.
    pub uses_pools: bool,
}

impl<'a> Lending<'a> {
    /// No message goes by reference.
    pub fn none(hosts: &'a [usize]) -> Self {
        Self { hosts, least_bytes: usize::MAX, least_single_copy_bytes: usize::MAX, uses_pools: false }
    }
}

/// One rank's schedule for one call, bound to sizes and to ranks of the world.
pub(crate) struct Program {
    pub(super) rounds: Vec<BoundRound>,
    /// The same steps as a plain list, if they are all short.
    pub(super) moves: Option<Vec<Move>>,
    pub(super) partners: Vec<Partner>,
    /// The elements of each chunk in a segment.
    pub(super) segment: usize,
    pub(super) segments: usize,
    pub(super) lanes: usize,
    pub(super) lane_scratch: usize,
    /// The most steps in a round.
    pub(super) widest_round: usize,
    /// The ring successor, if the first round does not show it our signature anyway.
    pub(super) probe: Option<usize>,
    pub(super) successor: Option<usize>,
    /// The ring predecessor, whose signature is checked in every call.
    pub(super) predecessor: Option<usize>,
    /// Whether references may go to or come from any partner, and to how many they may go.
    pub(crate) may_lend: bool,
    pub(super) readers: usize,
    pub(super) allows_single_copy: bool,
    pub(super) uses_pools: bool,
    scales: bool,
}

impl Program {
    /// Binds `plan`, built for `counts` at `position` among `members`, to run on `stream` with `segment`
    /// elements of each chunk at a time in up to `lanes` lanes. All ranks must give the same last three.
    pub fn bind(
        plan: &Plan,
        counts: &Counts,
        (stream, members, position): (&Stream, &[usize], usize),
        element_bytes: usize,
        (segment, lanes): (usize, usize),
        lending: &Lending,
    ) -> Self {
        let mut binder =
            Binder::new(plan, counts, (stream, members, position), element_bytes, segment, lending);
        let Binder { longest, lane_scratch, .. } = binder;
        let rounds = plan.schedule.rounds.iter().enumerate();
        let mut rounds: Vec<_> = rounds.map(|(index, round)| binder.round(index, round)).collect();
        find_forwards(&mut rounds);

        let size = members.len();
        let mut neighbour = |distance| (size > 1).then(|| binder.partner((position + distance) % size));
        let (successor, predecessor) = (neighbour(1), neighbour(size - 1));
        let first_sends = rounds.first().map_or(&[][..], |round| &round.sends);
        let segments = longest.div_ceil(segment).max(1);
        let may_lend =
            binder.readers > 0 || binder.partners.iter().any(|partner| partner.longest_borrowed > 0);
        Self {
            may_lend,
            readers: binder.readers,
            allows_single_copy: binder.longest_lent >= lending.least_single_copy_bytes,
            uses_pools: lending.uses_pools,
            probe: successor
                .filter(|&partner| first_sends.iter().all(|send| send.message.partner != partner)),
            successor,
            predecessor,
            moves: (segments == 1 && !may_lend).then(|| Move::list(&rounds)).flatten(),
            widest_round: plan.schedule.rounds.iter().map(Vec::len).max().unwrap_or(0),
            rounds,
            partners: binder.partners,
            segment: segment.min(longest),
            segments,
            lanes: lanes.min(segments),
            lane_scratch,
            scales: plan.schedule.rounds.iter().flatten().any(|step| matches!(step, Step::Scale { .. })),
        }
    }

    /// Makes the first round, which has no scratch, work on `area`, where an element has `element_bytes`.
    pub fn rebind_first_round(&mut self, area: Area, element_bytes: usize) {
        let BoundRound { sends, writes, element_bytes: old_bytes, .. } = &mut self.rounds[0];
        let sent = sends.iter_mut().map(|send| &mut send.from);
        let written = writes.iter_mut().flat_map(|write| {
            let read = write.inputs.iter_mut().filter_map(|input| match input {
                Input::Local(extents) => Some(extents),
                Input::Remote(_) => None,
            });
            read.chain([&mut write.to])
        });
        for extent in sent.chain(written).flatten() {
            let [offset, len] = [extent.offset, extent.len].map(|bytes| bytes / *old_bytes * element_bytes);
            *extent = Extent { area, offset, len };
        }
        (*old_bytes, self.moves) = (element_bytes, None);
    }

    /// The scratch that a run needs on the device.
    #[inline]
    pub fn scratch_bytes(&self) -> usize {
        self.lanes * self.lane_scratch
    }

    /// Whether this rank's share is scaled before it is reduced.
    pub fn scales(&self) -> bool {
        self.scales
    }
}

/// Pairs at most one reduction of each round with a send of its result in the next.
fn find_forwards(rounds: &mut [BoundRound]) {
    for next in 1..rounds.len() {
        let (earlier, later) = rounds.split_at_mut(next);
        let reductions =
            earlier[next - 1].writes.iter_mut().filter(|write| matches!(write.action, Action::Reduce { .. }));
        for write in reductions {
            write.forward = later[0].sends.iter().position(|send| send.from == write.to);
            if write.forward.is_some() {
                break;
            }
        }
    }
}
