//! The calls that can be measured, and which elements each one moves where.

use std::{fmt, ops::Range, str::FromStr};

use clap::ValueEnum;

/// A collective, or sends and receives round a ring.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum Pattern {
    AllReduce,
    Reduce,
    ReduceScatter,
    Broadcast,
    AllGather,
    AllGatherV,
    Gather,
    Scatter,
    AllToAll,
    SendRecv,
    Barrier,
}

/// Whose values a part of the output holds.
#[derive(Clone, Copy)]
pub enum Origin {
    Rank(usize),
    Reduction,
}

/// One rank's buffers for one size, counted in elements.
pub struct Layout {
    /// The whole array.
    pub total: usize,
    /// What nccl-tests calls the count: one rank's block where they are equal, or else the whole.
    pub count: usize,
    /// Each rank's block.
    pub blocks: Vec<usize>,
    /// This rank's values.
    pub input: usize,
    /// The right output, piece after piece: whose values, and from which of their positions.
    pub output: Vec<(Origin, Range<usize>)>,
}

impl Pattern {
    pub fn reduces(self) -> bool {
        matches!(self, Self::AllReduce | Self::Reduce | Self::ReduceScatter)
    }

    pub fn has_root(self) -> bool {
        matches!(self, Self::Reduce | Self::Broadcast | Self::Gather | Self::Scatter)
    }

    /// Whether the call has one buffer, as it has in MPI's benchmarks.
    pub fn is_in_place(self) -> bool {
        matches!(self, Self::AllReduce | Self::Broadcast)
    }

    pub fn has_equal_blocks(self) -> bool {
        matches!(self, Self::ReduceScatter | Self::AllGather | Self::Gather | Self::Scatter | Self::AllToAll)
    }

    /// Bus bandwidth over algorithm bandwidth, by nccl-tests' formulas.
    pub fn bus_factor(self, ranks: usize) -> f64 {
        let others = (ranks - 1) as f64 / ranks as f64;
        match self {
            Self::AllReduce => 2.0 * others,
            Self::Reduce | Self::Broadcast | Self::SendRecv => 1.0,
            _ => others,
        }
    }

    /// The layout of an array of at most `elements`, rounded down to equal blocks if they must be.
    pub fn layout(self, elements: usize, rank: usize, ranks: usize, root: usize) -> Layout {
        let block = elements / ranks;
        let (total, count) =
            if self.has_equal_blocks() { (block * ranks, block) } else { (elements, elements) };
        let blocks = if self == Self::AllGatherV { growing_blocks(total, ranks) } else { vec![block; ranks] };
        let own = rank * block..(rank + 1) * block;
        let gathered =
            || blocks.iter().enumerate().map(|(from, len)| (Origin::Rank(from), 0..*len)).collect();
        let (input, output) = match self {
            Self::AllReduce => (total, vec![(Origin::Reduction, 0..total)]),
            Self::Reduce if rank == root => (total, vec![(Origin::Reduction, 0..total)]),
            Self::Reduce => (total, vec![]),
            Self::ReduceScatter => (total, vec![(Origin::Reduction, own)]),
            Self::Broadcast => (total, vec![(Origin::Rank(root), 0..total)]),
            Self::AllGather | Self::AllGatherV => (blocks[rank], gathered()),
            Self::Gather => (block, if rank == root { gathered() } else { vec![] }),
            Self::Scatter => (if rank == root { total } else { 0 }, vec![(Origin::Rank(root), own)]),
            Self::AllToAll => (total, (0..ranks).map(|from| (Origin::Rank(from), own.clone())).collect()),
            Self::SendRecv => (total, vec![(Origin::Rank((rank + ranks - 1) % ranks), 0..total)]),
            Self::Barrier => (0, vec![]),
        };
        Layout { total, count, blocks, input, output }
    }
}

/// Blocks that add up to `total`, in the proportions 1 : 2 : 3 and so on.
fn growing_blocks(total: usize, ranks: usize) -> Vec<usize> {
    let shares = |ranks: usize| (ranks * (ranks + 1) / 2) as u128;
    let start = |rank| (total as u128 * shares(rank) / shares(ranks)) as usize;
    (0..ranks).map(|rank| start(rank + 1) - start(rank)).collect()
}

impl fmt::Display for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.to_possible_value().expect("no variant is skipped").get_name())
    }
}

impl FromStr for Pattern {
    type Err = String;

    /// Also takes other libraries' spellings: `all_reduce`, `AllReduce`, `alltoall`.
    fn from_str(text: &str) -> Result<Self, String> {
        let letters = |name: &str| name.replace(['-', '_'], "").to_ascii_lowercase();
        let names = Self::value_variants().iter().map(Self::to_string);
        let position = names.clone().position(|name| letters(&name) == letters(text));
        position
            .map(|position| Self::value_variants()[position])
            .ok_or_else(|| format!("the collectives are {}", names.collect::<Vec<_>>().join(", ")))
    }
}
