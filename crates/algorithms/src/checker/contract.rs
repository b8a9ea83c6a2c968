//! What a call gives each rank and asks of it, in elements and with no word about blocks.

use std::ops::Range;

use crate::{Call, Collective, Counts};

/// A stretch of a caller's buffer.
#[derive(Clone)]
pub struct Region {
    pub range: Range<usize>,
    /// Where its first element lies in the whole array; for an all-to-all, in the sender's.
    pub start: usize,
}

impl Region {
    /// Where `range` of the buffer lies in the whole array, if it is inside this region.
    pub fn locate(&self, range: &Range<usize>) -> Option<Range<usize>> {
        (self.range.start <= range.start && range.end <= self.range.end).then(|| {
            let start = self.start + range.start - self.range.start;
            start..start + range.len()
        })
    }
}

/// A stretch of the output that must be filled.
pub struct Demand {
    pub region: Region,
    /// The rank whose data belongs there; `None` for a reduction.
    pub from: Option<usize>,
}

pub struct Contract {
    pub in_place: bool,
    /// This rank's data: in its input, or in place in its output.
    pub origin: Region,
    /// In the buffer's order, none of them empty.
    pub demands: Vec<Demand>,
    /// A reduction is of this many ranks' shares, from rank 0.
    pub shares: usize,
}

impl Contract {
    /// The demand that `range` of the output is part of.
    pub fn demand_at(&self, range: &Range<usize>) -> Option<usize> {
        let index = self.demands.partition_point(|demand| demand.region.range.end <= range.start);
        self.demands.get(index)?.region.locate(range).map(|_| index)
    }
}

pub fn of_all(calls: &[Call]) -> Vec<Contract> {
    let parts: Vec<_> = calls.iter().map(|call| parts(call, calls.len(), false)).collect();
    calls.iter().enumerate().map(|(rank, call)| of_rank(rank, call, &parts)).collect()
}

/// Each rank's block in a whole input, or in a whole `output`.
fn parts(call: &Call, size: usize, output: bool) -> Vec<Range<usize>> {
    let mut end = 0;
    let next = |rank: usize| {
        let start = end;
        end += match &call.counts {
            Counts::Equal(count) => *count,
            Counts::PerRank(counts) => counts[rank],
            Counts::PerPair { receive, .. } if output => receive[rank],
            Counts::PerPair { send, .. } => send[rank],
        };
        start..end
    };
    (0..size).map(next).collect()
}

fn of_rank(rank: usize, call: &Call, input_parts: &[Vec<Range<usize>>]) -> Contract {
    use Collective::*;
    let (size, is_root, blocks) = (input_parts.len(), rank == call.root, &input_parts[rank]);
    let nothing = Region { range: 0..0, start: 0 };
    // The one count of an all-reduce, a reduce, a broadcast or a scan is that of its buffer.
    let buffer = Region { range: blocks[0].clone(), start: 0 };
    let whole = Region { range: 0..blocks[size - 1].end, start: 0 };
    let in_whole = call.in_place && (is_root || !matches!(call.collective, Gather | Scatter));
    let block = &blocks[rank];
    let own = Region { range: if in_whole { block.clone() } else { 0..block.len() }, start: block.start };

    let origin = match call.collective {
        AllReduce | Reduce | Scan | ExclusiveScan => buffer.clone(),
        Broadcast if is_root => buffer.clone(),
        ReduceScatter | AllToAll => whole,
        Scatter if is_root => whole,
        AllGather | AllGatherV | Gather => own.clone(),
        Broadcast | Scatter | Barrier => nothing,
    };
    let from_each = |start: &dyn Fn(usize) -> usize| {
        let demand =
            |(from, range)| Demand { region: Region { range, start: start(from) }, from: Some(from) };
        parts(call, size, true).into_iter().enumerate().map(demand).collect()
    };
    let mut demands: Vec<Demand> = match call.collective {
        Reduce | Gather if !is_root => Vec::new(),
        ExclusiveScan if rank == 0 => Vec::new(),
        AllReduce | Reduce | Scan | ExclusiveScan => vec![Demand { region: buffer, from: None }],
        Broadcast => vec![Demand { region: buffer, from: Some(call.root) }],
        ReduceScatter => vec![Demand { region: own, from: None }],
        Scatter => vec![Demand { region: own, from: Some(call.root) }],
        AllGather | AllGatherV | Gather => from_each(&|from| blocks[from].start),
        AllToAll => from_each(&|from| input_parts[from][rank].start),
        Barrier => Vec::new(),
    };
    demands.retain(|demand| !demand.region.range.is_empty());
    let shares = match call.collective {
        Scan => rank + 1,
        ExclusiveScan => rank,
        _ => size,
    };
    Contract { in_place: call.in_place, origin, demands, shares }
}
