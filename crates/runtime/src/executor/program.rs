//! A schedule bound to sizes and ranks, ready to run any number of times.

use std::collections::HashMap;

use allfold_algorithms::{Chunk, Counts, Layout, Place, Plan, Round, Source, Step};
use allfold_device::Area;
use allfold_transport::mux::{Endpoint, Stream};

use super::{
    moves::Move,
    steps::{Action, BoundRound, Extent, Input, MessageRef, SendStep, WriteStep},
};

/// Scratch slots start on cache lines, and on offsets that GPUs can bind.
const SLOT_ALIGNMENT: usize = 256;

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
}

/// One rank's schedule for one call, bound to sizes and to ranks of the world.
pub(crate) struct Program {
    pub(super) rounds: Vec<BoundRound>,
    /// The same steps as a plain list, if they are all short.
    pub(super) moves: Option<Vec<Move>>,
    pub(super) partners: Vec<Partner>,
    pub(super) element_bytes: usize,
    pub(super) segment_bytes: usize,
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
        segment: usize,
        lanes: usize,
    ) -> Self {
        let steps = || plan.schedule.rounds.iter().flatten();
        let mut longest = 0;
        let mut slot_lens = Vec::new();
        for chunk in steps().flat_map(chunks) {
            let len = plan.layout.range(*chunk).len();
            longest = longest.max(len);
            if let Place::Scratch(slot) = chunk.place {
                slot_lens.resize(slot_lens.len().max(slot + 1), 0);
                slot_lens[slot] = len.min(segment).max(slot_lens[slot]);
            }
        }
        let mut lane_scratch = 0;
        let slot_offsets = slot_lens.into_iter().map(|len| {
            let offset = lane_scratch;
            lane_scratch += (len * element_bytes).next_multiple_of(SLOT_ALIGNMENT);
            offset
        });
        let mut binder = Binder {
            layout: &plan.layout,
            counts,
            stream,
            members,
            element_bytes,
            slot_offsets: slot_offsets.collect(),
            partners: Vec::new(),
            partner_of: HashMap::new(),
        };
        let mut rounds: Vec<_> = plan.schedule.rounds.iter().map(|round| binder.round(round)).collect();
        find_forwards(&mut rounds);

        let size = members.len();
        let mut neighbour = |distance| (size > 1).then(|| binder.partner((position + distance) % size));
        let (successor, predecessor) = (neighbour(1), neighbour(size - 1));
        let first_sends = rounds.first().map_or(&[][..], |round| &round.sends);
        let segments = longest.div_ceil(segment).max(1);
        Self {
            probe: successor
                .filter(|&partner| first_sends.iter().all(|send| send.message.partner != partner)),
            successor,
            predecessor,
            moves: (segments == 1).then(|| Move::list(&rounds)).flatten(),
            widest_round: plan.schedule.rounds.iter().map(Vec::len).max().unwrap_or(0),
            rounds,
            partners: binder.partners,
            element_bytes,
            segment_bytes: segment.min(longest) * element_bytes,
            segments,
            lanes: lanes.min(segments),
            lane_scratch,
            scales: steps().any(|step| matches!(step, Step::Scale { .. })),
        }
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

/// Every chunk that `step` touches.
fn chunks(step: &Step) -> Vec<&Chunk> {
    fn local(source: &Source) -> &[Chunk] {
        match source {
            Source::Local(chunks) => chunks,
            Source::Peer(_) => &[],
        }
    }
    match step {
        Step::Send { from, .. } => from.iter().collect(),
        Step::Copy { to, from } => to.iter().chain(local(from)).collect(),
        Step::Reduce { to, operands, .. } => to.iter().chain(operands.iter().flat_map(local)).collect(),
        Step::Scale { to, from } => to.iter().chain(from).collect(),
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

struct Binder<'a> {
    layout: &'a Layout,
    counts: &'a Counts<'a>,
    stream: &'a Stream,
    members: &'a [usize],
    element_bytes: usize,
    slot_offsets: Vec<usize>,
    partners: Vec<Partner>,
    partner_of: HashMap<usize, usize>,
}

impl Binder<'_> {
    fn round(&mut self, round: &Round) -> BoundRound {
        let mut bound = BoundRound::default();
        for step in round {
            let (action, to, inputs) = match step {
                Step::Send { peer, from } => {
                    let partner = self.partner(*peer);
                    let message = MessageRef { partner, index: self.partners[partner].sends, operand: 0 };
                    self.partners[partner].sends += 1;
                    bound.sends.push(SendStep { message, from: self.extents(from) });
                    bound.communicates = true;
                    continue;
                }
                Step::Copy { to, from } => (Action::Copy, to, vec![self.input(from, &mut 0)]),
                Step::Scale { to, from } => (Action::Scale, to, vec![Input::Local(self.extents(from))]),
                Step::Reduce { to, operands, completes } => {
                    let mut received = 0;
                    let inputs = operands.iter().map(|operand| self.input(operand, &mut received)).collect();
                    (Action::Reduce { completes: *completes }, to, inputs)
                }
            };
            bound.communicates |= inputs.iter().any(|input| matches!(input, Input::Remote(_)));
            bound.writes.push(WriteStep { action, to: self.extents(to), inputs, forward: None });
        }
        bound
    }

    fn input(&mut self, source: &Source, received: &mut usize) -> Input {
        match source {
            Source::Local(chunks) => Input::Local(self.extents(chunks)),
            Source::Peer(peer) => {
                let partner = self.partner(*peer);
                let index = self.partners[partner].receives;
                self.partners[partner].receives += 1;
                *received += 1;
                Input::Remote(MessageRef { partner, index, operand: *received - 1 })
            }
        }
    }

    fn extents(&self, chunks: &[Chunk]) -> Vec<Extent> {
        let extents = chunks.iter().map(|&chunk| {
            let range = self.layout.range(chunk);
            let (area, offset) = match chunk.place {
                Place::Input => (Area::Input, range.start * self.element_bytes),
                Place::Output => (Area::Output(0), range.start * self.element_bytes),
                Place::Scratch(slot) => (Area::Scratch, self.slot_offsets[slot]),
            };
            Extent { area, offset, len: range.len() * self.element_bytes }
        });
        extents.filter(|extent| extent.len > 0).collect()
    }

    fn partner(&mut self, position: usize) -> usize {
        *self.partner_of.entry(position).or_insert_with(|| {
            let pair_counts = match self.counts {
                Counts::PerPair { send, receive } => Some((send[position] as u64, receive[position] as u64)),
                _ => None,
            };
            let rank = self.members[position];
            self.partners.push(Partner {
                endpoint: self.stream.to(rank),
                rank,
                sends: 0,
                receives: 0,
                pair_counts,
            });
            self.partners.len() - 1
        })
    }
}
