//! From a schedule's chunks and positions to bytes and partners.

use std::collections::HashMap;

use allfold_algorithms::{Chunk, Counts, Layout, Place, Plan, Round, Source, Step};
use allfold_device::Area;
use allfold_transport::mux::Stream;

use super::{
    program::{Lending, Partner},
    steps::{Action, BoundRound, Extent, Input, MessageRef, SendStep, WriteStep},
};

/// Scratch slots start on cache lines, and on offsets that GPUs can bind.
const SLOT_ALIGNMENT: usize = 256;

pub(super) struct Binder<'a> {
    /// The elements of the longest chunk, and the bytes of one lane's scratch.
    pub longest: usize,
    pub lane_scratch: usize,
    layout: &'a Layout,
    counts: &'a Counts<'a>,
    stream: &'a Stream,
    members: &'a [usize],
    element_bytes: usize,
    slot_offsets: Vec<usize>,
    pub partners: Vec<Partner>,
    partner_of: HashMap<usize, usize>,
    lending: &'a Lending<'a>,
    host: usize,
    /// How many partners this rank may lend to, and the bytes of the longest such message.
    pub readers: usize,
    pub longest_lent: usize,
    last_writes: HashMap<Chunk, usize>,
}

impl<'a> Binder<'a> {
    pub fn new(
        plan: &'a Plan,
        counts: &'a Counts,
        (stream, members, position): (&'a Stream, &'a [usize], usize),
        element_bytes: usize,
        segment: usize,
        lending: &'a Lending,
    ) -> Self {
        let mut longest = 0;
        let mut slot_lens = Vec::new();
        for chunk in plan.schedule.rounds.iter().flatten().flat_map(chunks) {
            let len = plan.layout.range(*chunk).len();
            longest = longest.max(len);
            if let Place::Scratch(slot) = chunk.place {
                slot_lens.resize(slot_lens.len().max(slot + 1), 0);
                slot_lens[slot] = len.min(segment).max(slot_lens[slot]);
            }
        }
        let mut lane_scratch = 0;
        let slot_offsets = slot_lens
            .into_iter()
            .map(|len| {
                let offset = lane_scratch;
                lane_scratch += (len * element_bytes).next_multiple_of(SLOT_ALIGNMENT);
                offset
            })
            .collect();
        Self {
            layout: &plan.layout,
            counts,
            stream,
            members,
            element_bytes,
            slot_offsets,
            longest,
            lane_scratch,
            partners: Vec::new(),
            partner_of: HashMap::new(),
            lending,
            host: lending.hosts[position],
            readers: 0,
            longest_lent: 0,
            last_writes: last_writes(&plan.schedule.rounds),
        }
    }

    pub fn round(&mut self, index: usize, round: &Round) -> BoundRound {
        let mut bound = BoundRound { element_bytes: self.element_bytes, ..BoundRound::default() };
        for step in round {
            let (action, to, inputs) = match step {
                Step::Send { peer, from } => {
                    let partner = self.partner(*peer);
                    let message = MessageRef { partner, index: self.partners[partner].sends, operand: 0 };
                    self.partners[partner].sends += 1;
                    if let Some(bytes) = self.lent_bytes(*peer, from) {
                        self.longest_lent = self.longest_lent.max(bytes);
                        if self.partners[partner].reader.is_none() {
                            self.partners[partner].reader = Some(self.readers);
                            self.readers += 1;
                        }
                    }
                    // Scratch serves the lane's next segment too.
                    let is_overwritten = from.iter().any(|chunk| {
                        matches!(chunk.place, Place::Scratch(_)) || self.last_writes.get(chunk) > Some(&index)
                    });
                    bound.sends.push(SendStep { message, from: self.extents(from), is_overwritten });
                    bound.communicates = true;
                    continue;
                }
                Step::Copy { to, from } => (Action::Copy, to, vec![self.input(from, to, &mut 0)]),
                Step::Scale { to, from } => (Action::Scale, to, vec![Input::Local(self.extents(from))]),
                Step::Reduce { to, operands, completes } => {
                    let mut received = 0;
                    let inputs =
                        operands.iter().map(|operand| self.input(operand, to, &mut received)).collect();
                    (Action::Reduce { completes: *completes }, to, inputs)
                }
            };
            bound.communicates |= inputs.iter().any(|input| matches!(input, Input::Remote(_)));
            bound.writes.push(WriteStep { action, to: self.extents(to), inputs, forward: None });
        }
        bound
    }

    fn input(&mut self, source: &Source, to: &[Chunk], received: &mut usize) -> Input {
        match source {
            Source::Local(chunks) => Input::Local(self.extents(chunks)),
            Source::Peer(peer) => {
                let partner = self.partner(*peer);
                let index = self.partners[partner].receives;
                self.partners[partner].receives += 1;
                let bytes = self.lent_bytes(*peer, to).unwrap_or(0);
                self.partners[partner].longest_borrowed = self.partners[partner].longest_borrowed.max(bytes);
                *received += 1;
                Input::Remote(MessageRef { partner, index, operand: *received - 1 })
            }
        }
    }

    /// The length of a message of `chunks` to or from `peer`, if it may go by reference.
    fn lent_bytes(&self, peer: usize, chunks: &[Chunk]) -> Option<usize> {
        let bytes = chunks.iter().map(|&chunk| self.layout.range(chunk).len() * self.element_bytes).sum();
        (self.lending.hosts[peer] == self.host && bytes >= self.lending.least_bytes).then_some(bytes)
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

    pub fn partner(&mut self, position: usize) -> usize {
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
                reader: None,
                longest_borrowed: 0,
            });
            self.partners.len() - 1
        })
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

/// The last round that writes each chunk.
fn last_writes(rounds: &[Round]) -> HashMap<Chunk, usize> {
    let mut last = HashMap::new();
    for (index, round) in rounds.iter().enumerate() {
        for step in round {
            if let Step::Copy { to, .. } | Step::Reduce { to, .. } | Step::Scale { to, .. } = step {
                last.extend(to.iter().map(|&chunk| (chunk, index)));
            }
        }
    }
    last
}
