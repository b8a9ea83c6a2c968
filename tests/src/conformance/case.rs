//! One collective call, described alike on every rank.

use std::ops::Range;

use allfold::{Algorithm, Collective, DType, ReduceOp};

/// The collectives that take an operation.
pub(super) const REDUCTIONS: [Collective; 5] = {
    use Collective::*;
    [AllReduce, Reduce, ReduceScatter, Scan, ExclusiveScan]
};

/// One collective call. Every rank can derive all ranks' inputs from it.
#[derive(Clone, Debug)]
pub struct Case {
    /// The collective.
    pub collective: Collective,
    /// Its lengths.
    pub counts: Counts,
    /// Where its result goes.
    pub form: Form,
    /// The root, if the collective has one.
    pub root: usize,
    /// The type of the elements.
    pub dtype: DType,
    /// The operation, if the collective reduces. A pre-multiplied sum gets a factor for each rank.
    pub op: ReduceOp,
    /// Whether a pre-multiplied sum's factor is in a buffer.
    pub factor_in_buffer: bool,
    /// What the inputs are like.
    pub values: Values,
    /// Selects the inputs, so that what an earlier call left behind is never right.
    pub seed: u64,
    /// Whether the call goes through `Work`.
    pub non_blocking: bool,
    /// Whether the call is in reproducible mode.
    pub reproducible: bool,
    /// The forced algorithm.
    pub algorithm: Option<Algorithm>,
    /// The forced number of channels.
    pub channels: Option<usize>,
    /// The forced size of a segment.
    pub segment_bytes: Option<usize>,
}

/// The lengths of a [`Case`], in elements.
#[derive(Clone, Debug)]
pub enum Counts {
    /// The buffer of an all-reduce, a reduce, a broadcast or a scan; each block otherwise.
    Equal(usize),
    /// Each rank's block of a reduce-scatter, an all-gather-v, a gather or a scatter.
    PerRank(Vec<usize>),
    /// What each rank of an all-to-all sends to each rank.
    PerPair(Vec<Vec<usize>>),
}

/// Where the result of a [`Case`] goes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    /// Into the buffer that holds the input.
    InPlace,
    /// Into an output.
    Into,
    /// Into a new buffer.
    New,
    /// In place, in a buffer that is cut into several.
    Coalesced,
}

/// What the floats that a [`Case`] reduces are like.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Values {
    /// No order of reducing them rounds, in worlds of up to 12.
    Exact,
    /// They use all their bits, so the order shows.
    Rounding,
}

impl Case {
    /// A blocking call in place on `i32`, which sums if it reduces, with the planner's choices.
    pub fn new(collective: Collective, counts: Counts) -> Self {
        Self {
            collective,
            counts,
            form: Form::InPlace,
            root: 0,
            dtype: DType::I32,
            op: ReduceOp::Sum,
            factor_in_buffer: false,
            values: Values::Exact,
            seed: 0,
            non_blocking: false,
            reproducible: false,
            algorithm: None,
            channels: None,
            segment_bytes: None,
        }
    }

    /// The forms that the API has for this collective with such counts.
    pub fn forms(&self) -> &'static [Form] {
        use Collective::{AllGatherV, AllReduce, Barrier, Broadcast, Gather, Reduce, ReduceScatter};
        match (self.collective, &self.counts) {
            (Barrier, _) => &[Form::InPlace],
            (AllReduce, _) => &[Form::InPlace, Form::Into, Form::Coalesced],
            (Reduce | ReduceScatter | Broadcast | AllGatherV | Gather, _) => {
                &[Form::InPlace, Form::Into, Form::New]
            }
            (_, Counts::PerPair(_)) => &[Form::Into, Form::New],
            _ => &[Form::InPlace, Form::Into],
        }
    }

    pub(super) fn reduces(&self) -> bool {
        REDUCTIONS.contains(&self.collective)
    }

    /// The elements of `owner`'s block in the whole array that `rank` holds.
    pub(super) fn block(&self, rank: usize, owner: usize) -> Range<usize> {
        let counts = match &self.counts {
            Counts::Equal(count) => return owner * count..(owner + 1) * count,
            Counts::PerRank(counts) => counts,
            Counts::PerPair(counts) => &counts[rank],
        };
        let start = counts[..owner].iter().sum();
        start..start + counts[owner]
    }

    pub(super) fn bytes(&self, elements: Range<usize>) -> Range<usize> {
        elements.start * self.dtype.size()..elements.end * self.dtype.size()
    }
}
