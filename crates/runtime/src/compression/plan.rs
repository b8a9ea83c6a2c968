//! Which calls can be compressed, and their programs.

use allfold_algorithms::{
    Algorithm, Call, Chunk, Collective, Counts, Place, Plan, Scaling, Source, Step, build_for_compression,
};
use allfold_device::{Codec, ElementType, Encoding, ReduceOp};
use allfold_planner::{LinkClass, Planner};

use super::{
    EXACT_SHARES,
    layout::{Layout, Part},
};
use crate::{
    Result, Shape,
    executor::{Lending, Program},
    plan::{Context, PlanKey},
};

/// Why `what` cannot take `codec`.
pub(crate) fn refusal(codec: Codec, what: impl std::fmt::Display) -> String {
    format!(
        "{codec} compression serves sums and averages of floats in all_reduce and reduce_scatter, not {what}"
    )
}

/// One rank's part in a compressed call.
pub(crate) struct Compressed {
    pub algorithm: Algorithm,
    pub program: Program,
    pub layout: Layout,
    /// What all ranks must have alike, beside the call and the hosts.
    pub settings: [usize; 2],
}

impl Compressed {
    /// Plans a call that has these `counts`, unless nothing crosses a network.
    pub fn new(
        context: Context,
        planner: &Planner,
        (shape, key, counts): (&Shape, &PlanKey, &Counts),
        codec: Codec,
    ) -> Result<Option<Self>> {
        let (stored, sent) = (check(shape, key, codec)?, Encoding::from(codec));
        let (members, position) = (&context.health.members[..], context.health.position);
        let Some(hosts) = hosts(planner) else { return Ok(None) };
        let sends_results = shape.collective == Collective::AllReduce;
        let (total, per_element) = (key.input.unwrap_or(key.output), key.values_per_element());
        // An all-reduce is cut between blocks, and a reduce-scatter where its caller says.
        let lens: Vec<usize> = match counts {
            _ if sends_results => cut_between_blocks(total * per_element, members.len()),
            Counts::PerRank(counts) => counts.iter().map(|count| count * per_element).collect(),
            _ => vec![total / members.len() * per_element; members.len()],
        };
        let call = Call {
            collective: shape.collective,
            counts: Counts::PerRank(lens.iter().map(|len| len.div_ceil(Encoding::BLOCK)).collect()),
            root: 0,
            in_place: false,
            scaling: Scaling::Never,
            reproducible: false,
        };
        let mut plan = build_for_compression(&call, position, &hosts);
        let slots = assign_areas(&mut plan);
        let mut end = 0;
        let parts = plan.layout.input.iter().zip(slots).zip(lens).map(|((blocks, slot), len)| {
            end += len;
            Part { first_block: blocks.start, values: end - len..end, slot }
        });
        let parts: Vec<Part> = parts.collect();
        let longest = plan.layout.input.iter().map(ExactSizeIterator::len).max().unwrap_or(0);
        let some_share_a_host = (2..members.len()).contains(&planner.topology().host_count());
        // A rank that is alone has a frame on its way to each other rank, and keeps only its own results.
        let scratch_slots = if some_share_a_host { most_kept(planner, sent) } else { members.len() };
        let (segment, lanes) =
            planner.window(longest, sent.block_bytes(), scratch_slots, key.overrides.segment_bytes);

        let (place, lending) = ((context.stream, members, position), Lending::none(&hosts));
        let mut program =
            Program::bind(&plan, &call.counts, place, sent.block_bytes(), (segment, lanes), &lending);
        let shares_host = hosts.iter().filter(|&&host| host == hosts[position]).count() > 1;
        if shares_host {
            program.rebind_first_round(EXACT_SHARES, Encoding::F32.block_bytes());
        }
        let output_start =
            if sends_results || key.input.is_none() { 0 } else { parts[position].values.start };
        let window = segment * lanes;
        Ok(Some(Self {
            algorithm: if some_share_a_host { Algorithm::Hierarchical } else { Algorithm::Direct },
            program,
            layout: Layout { stored, sent, parts, window, output_start, shares_host, sends_results },
            settings: [segment, lanes],
        }))
    }
}

/// Refuses what cannot be compressed, on any hosts, and tells how the caller's values are stored.
fn check(shape: &Shape, key: &PlanKey, codec: Codec) -> Result<Encoding> {
    let number = key.number();
    let stored = match number {
        ElementType::Builtin(dtype) => Encoding::of(dtype),
        _ => None,
    };
    let reason = match (key.reducer.op(), stored, key.overrides.algorithm) {
        _ if !matches!(shape.collective, Collective::AllReduce | Collective::ReduceScatter) => {
            refusal(codec, "this call")
        }
        (None, ..) => refusal(codec, "a kernel"),
        (Some(op), ..) if !matches!(op, ReduceOp::Sum | ReduceOp::Avg) => refusal(codec, op),
        (_, None, _) => refusal(codec, number),
        _ if key.reproducible => {
            format!("{codec} compression rounds, so it cannot be used in reproducible mode")
        }
        (.., Some(algorithm)) => {
            format!("{codec} compression has its own algorithm, so {algorithm} cannot be set")
        }
        (_, Some(stored), None) => return Ok(stored),
    };
    Err(shape.refuse(reason))
}

/// The values in each of `parts`, among which the blocks of `total` values are shared evenly.
fn cut_between_blocks(total: usize, parts: usize) -> Vec<usize> {
    let blocks = total.div_ceil(Encoding::BLOCK);
    let start = |part: usize| total.min((blocks / parts * part + part.min(blocks % parts)) * Encoding::BLOCK);
    (0..parts).map(|part| start(part + 1) - start(part)).collect()
}

/// Each member's host, if anything crosses a network. On one host, that is so if its ranks use sockets.
fn hosts(planner: &Planner) -> Option<Vec<usize>> {
    let (topology, size) = (planner.topology(), planner.hosts().len());
    match topology.host_count() {
        1 => (size > 1 && topology.within_host() == LinkClass::Network).then(|| (0..size).collect()),
        _ => Some(planner.hosts().to_vec()),
    }
}

/// The most that any rank keeps for each block of a segment, counted in encoded blocks: a sum and a result
/// for each part on its rails.
fn most_kept(planner: &Planner, sent: Encoding) -> usize {
    let sizes = planner.topology().host_sizes();
    let smallest_shared = sizes.iter().rfind(|&&size| size > 1).unwrap_or(&1);
    let parts = sizes[0].div_ceil(*smallest_shared) * sizes.len();
    parts.min(planner.hosts().len()) * (Encoding::F32.block_bytes().div_ceil(sent.block_bytes()) + 1)
}

/// Puts results in the output, and all else in the input, each where its part lies. It gives a slot to
/// each part that this rank folds.
fn assign_areas(plan: &mut Plan) -> Vec<Option<usize>> {
    plan.layout.output = plan.layout.input.clone();
    let mut places = vec![Place::Input; plan.layout.input.len()];
    let (mut slots, mut unused) = (vec![None; places.len()], 0..);
    let place = |chunks: &mut [Chunk], places: &[Place]| {
        chunks.iter_mut().for_each(|chunk| chunk.place = places[chunk.block]);
    };
    for step in plan.schedule.rounds.iter_mut().flatten() {
        let (to, is_result) = match step {
            Step::Send { from, .. } => (from, false),
            Step::Copy { to, .. } => (to, true),
            Step::Reduce { to, operands, completes } => {
                for operand in operands {
                    if let Source::Local(chunks) = operand {
                        place(chunks, &places);
                    }
                }
                for chunk in &*to {
                    slots[chunk.block] = slots[chunk.block].or_else(|| unused.next());
                }
                (to, *completes)
            }
            Step::Scale { .. } => unreachable!("shares are not scaled"),
        };
        if is_result {
            to.iter().for_each(|chunk| places[chunk.block] = Place::Output);
        }
        place(to, &places);
    }
    slots
}
