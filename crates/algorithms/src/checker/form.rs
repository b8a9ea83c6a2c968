//! What can be seen in one rank's plan alone: ill-formed steps, forbidden writes and races.

use std::{collections::HashMap, ops::Range};

use super::{Fault, Site, contract::Contract, ensure};
use crate::{Chunk, Layout, Place, Plan, Source, Step};

/// The chunks that `step` writes.
pub fn writes(step: &Step) -> &[Chunk] {
    match step {
        Step::Send { .. } => &[],
        Step::Copy { to, .. } | Step::Reduce { to, .. } | Step::Scale { to, .. } => to,
    }
}

fn sources(step: &Step) -> &[Source] {
    match step {
        Step::Copy { from, .. } => std::slice::from_ref(from),
        Step::Reduce { operands, .. } => operands,
        Step::Send { .. } | Step::Scale { .. } => &[],
    }
}

/// Each list of chunks that `step` reads.
pub fn reads(step: &Step) -> impl Iterator<Item = &[Chunk]> {
    let only = match step {
        Step::Send { from, .. } | Step::Scale { from, .. } => Some(from.as_slice()),
        Step::Copy { .. } | Step::Reduce { .. } => None,
    };
    only.into_iter().chain(sources(step).iter().filter_map(|source| match source {
        Source::Local(chunks) => Some(chunks.as_slice()),
        Source::Peer(_) => None,
    }))
}

/// The peers that `step` takes a message from.
pub fn senders(step: &Step) -> impl Iterator<Item = usize> {
    sources(step).iter().filter_map(|source| match source {
        Source::Peer(peer) => Some(*peer),
        Source::Local(_) => None,
    })
}

/// Checks that two lists of chunks have the same lengths, one by one.
pub fn check_lengths(from: (&Layout, &[Chunk]), to: (&Layout, &[Chunk])) -> Result<(), Fault> {
    fn lengths<'a>((layout, chunks): (&'a Layout, &'a [Chunk])) -> impl Iterator<Item = usize> + 'a {
        chunks.iter().map(|&chunk| layout.range(chunk).len())
    }
    ensure!(
        lengths(from).eq(lengths(to)),
        LengthMismatch,
        "chunks of {:?} elements go to chunks of {:?}",
        Vec::from_iter(lengths(from)),
        Vec::from_iter(lengths(to))
    );
    Ok(())
}

pub fn check(rank: usize, size: usize, plan: &Plan, contract: &Contract) -> Result<(), Fault> {
    let layout = &plan.layout;
    ensure!(layout.input.len() == layout.output.len(), Malformed, "rank {rank} has two numbers of blocks");
    ensure!(
        !contract.in_place || layout.input == layout.output,
        Malformed,
        "rank {rank} has two layouts in place"
    );
    let mut written = HashMap::new();
    for (round, steps) in plan.schedule.rounds.iter().enumerate() {
        ensure!(!steps.is_empty(), Malformed, "round {round} of rank {rank} is empty");
        written.clear();
        let site = |step| Site { rank, round, step };
        for (index, step) in steps.iter().enumerate() {
            check_peers(step, rank, size)
                .and_then(|()| check_chunks(step, layout, contract))
                .and_then(|()| claim_writes(step, index, &mut written))
                .map_err(|fault| fault.at(site(index)))?;
        }
        for (index, step) in steps.iter().enumerate() {
            check_reads(step, index, &written).map_err(|fault| fault.at(site(index)))?;
        }
    }
    check_blocks_apart(plan).map_err(|fault| fault.on(rank))
}

fn check_peers(step: &Step, rank: usize, size: usize) -> Result<(), Fault> {
    let mut peers: Vec<usize> = senders(step).collect();
    match step {
        Step::Send { peer, .. } => peers.push(*peer),
        Step::Reduce { operands, .. } => {
            ensure!(operands.len() > 1, Malformed, "a reduction needs two operands")
        }
        Step::Copy { .. } | Step::Scale { .. } => {}
    }
    peers.sort_unstable();
    ensure!(
        peers.iter().all(|&peer| peer != rank && peer < size),
        Malformed,
        "{peers:?} are not all other ranks"
    );
    ensure!(peers.is_sorted_by(|a, b| a < b), Malformed, "{peers:?} name a peer twice");
    Ok(())
}

fn check_chunks(step: &Step, layout: &Layout, contract: &Contract) -> Result<(), Fault> {
    for chunk in reads(step).flatten().chain(writes(step)) {
        ensure!(chunk.block < layout.input.len(), Malformed, "{chunk:?} is not in the layout");
        ensure!(!contract.in_place || chunk.place != Place::Input, Malformed, "a call in place has no input");
    }
    for &chunk in writes(step) {
        let range = layout.range(chunk);
        let allowed = match chunk.place {
            Place::Input => false,
            Place::Output => range.is_empty() || contract.demand_at(&range).is_some(),
            Place::Scratch(_) => true,
        };
        ensure!(allowed, ForbiddenWrite, "{chunk:?} is written, and is no result");
    }
    match step {
        Step::Send { .. } => Ok(()),
        _ => reads(step).try_for_each(|chunks| check_lengths((layout, chunks), (layout, writes(step)))),
    }
}

/// Names the memory of a chunk. All chunks in a scratch slot share it.
type Storage = (Place, usize);

fn storage(chunk: Chunk) -> Storage {
    (chunk.place, if matches!(chunk.place, Place::Scratch(_)) { 0 } else { chunk.block })
}

/// For each write of a round: its step, and its index among that step's chunks.
type Written = HashMap<Storage, (usize, usize)>;

fn claim_writes(step: &Step, index: usize, written: &mut Written) -> Result<(), Fault> {
    for (nth, &chunk) in writes(step).iter().enumerate() {
        ensure!(written.insert(storage(chunk), (index, nth)).is_none(), Race, "{chunk:?} is written twice");
    }
    Ok(())
}

fn check_reads(step: &Step, index: usize, written: &Written) -> Result<(), Fault> {
    let may_overwrite = matches!(step, Step::Reduce { .. } | Step::Scale { .. });
    for (nth, &chunk) in reads(step).flat_map(|chunks| chunks.iter().enumerate()) {
        if let Some(&writer) = written.get(&storage(chunk)) {
            let matching = may_overwrite && writer == (index, nth) && writes(step)[nth] == chunk;
            ensure!(matching, Race, "{chunk:?} is read while step {} writes it", writer.0);
        }
    }
    Ok(())
}

/// The rest of the checker tells output chunks apart by their blocks, which must not overlap.
fn check_blocks_apart(plan: &Plan) -> Result<(), Fault> {
    let mut used = vec![false; plan.layout.output.len()];
    for step in plan.schedule.rounds.iter().flatten() {
        for chunk in reads(step).flatten().chain(writes(step)).filter(|chunk| chunk.place == Place::Output) {
            used[chunk.block] = true;
        }
    }
    let ranges = plan.layout.output.iter().zip(used).filter(|(range, used)| *used && !range.is_empty());
    let mut ranges: Vec<&Range<usize>> = ranges.map(|(range, _)| range).collect();
    ranges.sort_unstable_by_key(|range| range.start);
    ensure!(ranges.is_sorted_by(|a, b| a.end <= b.start), Malformed, "the output blocks {ranges:?} overlap");
    Ok(())
}
