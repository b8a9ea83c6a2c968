//! What a caller asks for, and the ways to do it.

use std::{borrow::Cow, fmt, str::FromStr};

/// A name that is none of the known ones.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct UnknownName(String);

macro_rules! named_enum {
    ($(#[$doc:meta])* $enum:ident, $noun:literal { $($(#[$about:meta])* $variant:ident = $name:literal,)* }) => {
        $(#[$doc])*
        ///
        /// It shows as its command-line name, and parses from that in any letter case.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum $enum { $($(#[$about])* $variant,)* }

        impl $enum {
            #[doc = concat!("Every ", $noun, ".")]
            pub const ALL: &[Self] = &[$(Self::$variant),*];
        }

        impl fmt::Display for $enum {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(match self { $(Self::$variant => $name,)* })
            }
        }

        impl FromStr for $enum {
            type Err = UnknownName;

            fn from_str(text: &str) -> Result<Self, UnknownName> {
                match text.trim().to_ascii_lowercase().replace('_', "-").as_str() {
                    $($name => Ok(Self::$variant),)*
                    _ => Err(UnknownName(format!(
                        "unknown {0} {text:?}; the {0}s are {1}", $noun, [$($name),*].join(", ")
                    ))),
                }
            }
        }
    };
}

named_enum! {
    /// A kind of call that every rank of a group makes.
    Collective, "collective" {
        /// Every rank gets the reduction of all ranks' buffers.
        AllReduce = "all-reduce",
        /// The root gets the reduction of all ranks' buffers.
        Reduce = "reduce",
        /// Each rank gets one block of the reduction.
        ReduceScatter = "reduce-scatter",
        /// Every rank gets the root's buffer.
        Broadcast = "broadcast",
        /// Every rank gets all ranks' equal blocks.
        AllGather = "all-gather",
        /// Every rank gets all ranks' blocks, which may differ in length.
        AllGatherV = "all-gather-v",
        /// The root gets all ranks' blocks.
        Gather = "gather",
        /// Each rank gets one block of the root's buffer.
        Scatter = "scatter",
        /// Each rank gets one block from every rank.
        AllToAll = "all-to-all",
        /// No rank returns before all have called.
        Barrier = "barrier",
        /// Each rank gets the reduction of its own buffer and those of the ranks before it.
        Scan = "scan",
        /// Each rank but the first gets the reduction of the buffers of the ranks before it.
        ExclusiveScan = "exclusive-scan",
    }
}

named_enum! {
    /// A pattern of messages that carries out a collective.
    Algorithm, "algorithm" {
        /// Everything goes straight to the rank that needs it, all at once.
        Direct = "direct",
        /// Blocks travel from neighbour to neighbour.
        Ring = "ring",
        /// Blocks go straight to their owners, one partner a round.
        Pairwise = "pairwise",
        /// Partners at doubling distances swap all that they have.
        RecursiveDoubling = "recursive-doubling",
        /// Partners swap half of what they are left with.
        RecursiveHalving = "recursive-halving",
        /// Halving distances round a circle: the fewest rounds and bytes for any number of ranks.
        Circulant = "circulant",
        /// A tree from the root: binomial, or pipelined for long buffers.
        Tree = "tree",
        /// Within hosts, then between them, then within them.
        Hierarchical = "hierarchical",
        /// Doubling distances round a circle, forwarding what has arrived.
        Bruck = "bruck",
        /// One broadcast for each rank's block.
        Broadcast = "broadcast",
        /// Signals at doubling distances.
        Dissemination = "dissemination",
    }
}

/// An algorithm with its settings.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Method {
    /// The algorithm.
    pub algorithm: Algorithm,
    /// Whether to take the form for long buffers, where the algorithm has two: direct all-reduce
    /// and reduce by blocks and not whole; a pipelined tree and not a binomial one; a hierarchical
    /// all-reduce or broadcast through all of a host's ranks and not one leader.
    pub bulk: bool,
    /// The number of rings that share the data; 1 for other algorithms.
    pub channels: usize,
}

/// The lengths of a call, in elements.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Counts<'a> {
    /// The whole buffer of an all-reduce, a reduce, a broadcast or a scan; one rank's block otherwise.
    Equal(usize),
    /// Each rank's block of a reduce-scatter, an all-gather-v, a gather, a scatter or a compressed all-reduce.
    PerRank(Cow<'a, [usize]>),
    /// This rank's blocks of an all-to-all. Other ranks have other counts.
    PerPair {
        /// The elements for each rank.
        send: Cow<'a, [usize]>,
        /// The elements from each rank.
        receive: Cow<'a, [usize]>,
    },
}

impl Counts<'_> {
    /// A copy that borrows nothing.
    pub fn to_static(&self) -> Counts<'static> {
        match self {
            Self::Equal(count) => Counts::Equal(*count),
            Self::PerRank(counts) => Counts::PerRank(counts.to_vec().into()),
            Self::PerPair { send, receive } => {
                Counts::PerPair { send: send.to_vec().into(), receive: receive.to_vec().into() }
            }
        }
    }
}

/// Whether each rank multiplies its share by a factor before it is reduced.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Scaling {
    /// No.
    Never,
    /// Yes: a pre-multiplied sum, in a group of one too.
    Always,
    /// Only if the method stores partial sums, which could overflow: an `f16` average. Either every
    /// rank's schedule scales, or none does. A scan has no average, and never does.
    IfPartial,
}

/// One collective call, as far as its schedule depends on it. Its lengths and root are valid.
///
/// Blocks lie in rank order with no gaps. Out of place, a buffer that holds only this rank's block
/// starts with it. In place there is one buffer, the output, and what is no result stays as it was:
///
/// | Collective | In place |
/// |---|---|
/// | all-reduce, scans, all-to-all (equal counts) | The buffer is replaced |
/// | reduce, broadcast | The root's buffer is the result, or the origin |
/// | reduce-scatter, all-gather(-v) | The buffer is whole; this rank's block is the result, or the origin |
/// | gather, scatter | The root's buffer is whole and its block stays; other ranks' hold one block |
///
/// Ranks may differ in `in_place`: it changes no message.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Call<'a> {
    /// The collective.
    pub collective: Collective,
    /// Its lengths.
    pub counts: Counts<'a>,
    /// The root's position; 0 where there is none.
    pub root: usize,
    /// Whether the output is the input too.
    pub in_place: bool,
    /// Whether shares are scaled first.
    pub scaling: Scaling,
    /// Whether each element must be reduced by one step whose operands are in rank order.
    pub reproducible: bool,
}

impl Call<'_> {
    /// A copy that borrows nothing.
    pub fn to_static(&self) -> Call<'static> {
        Call { counts: self.counts.to_static(), ..*self }
    }
}
