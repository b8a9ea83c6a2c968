//! What one rank does in one collective, before sizes are known.
//!
//! A buffer is cut into *blocks*. A *chunk* is one block's worth of one buffer. The executor runs
//! a schedule once for each *segment*, which is the same range of elements of every chunk.

use std::ops::Range;

/// The buffer that holds a chunk.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Place {
    /// The caller's input, never written. An in-place call has none, and reads its output.
    Input,
    /// The caller's output.
    Output,
    /// The scratch slot with this number, which is as large as the largest chunk put in it.
    Scratch(usize),
}

/// One block's worth of a buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Chunk {
    /// The buffer.
    pub place: Place,
    /// An index into the [`Layout`].
    pub block: usize,
}

/// Where a step reads from.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    /// This rank's chunks, one for each chunk of the destination, and as long.
    Local(Vec<Chunk>),
    /// The next message from the member at this position.
    Peer(usize),
}

/// One action. Peers are positions in the group, never this rank's own.
///
/// Messages between two ranks match in the order of their rounds and steps. One with no elements
/// still travels, as a signal.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Step {
    /// Sends chunks as one message.
    Send {
        /// The receiver.
        peer: usize,
        /// The chunks, in order.
        from: Vec<Chunk>,
    },
    /// Receives a message, or copies locally.
    Copy {
        /// The destination.
        to: Vec<Chunk>,
        /// The origin.
        from: Source,
    },
    /// Folds two or more operands from the left, in one pass.
    ///
    /// It advances only while all its peers' messages do, and names a peer at most once.
    Reduce {
        /// The destination. Each chunk may be the matching chunk of an operand.
        to: Vec<Chunk>,
        /// The operands, in order.
        operands: Vec<Source>,
        /// Whether the result holds every share that is due to it, which is when an average divides.
        completes: bool,
    },
    /// Multiplies this rank's own share by the call's factor.
    Scale {
        /// The destination. Each chunk may be the matching chunk of `from`.
        to: Vec<Chunk>,
        /// The origin.
        from: Vec<Chunk>,
    },
}

/// Steps that progress together. No step's write overlaps another step's access.
pub type Round = Vec<Step>;

/// One rank's part in a collective. A round starts when this rank's previous one has ended; ranks
/// need not have the same number.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Schedule {
    /// The rounds, none of them empty.
    pub rounds: Vec<Round>,
}

/// The elements of the caller's buffers that each block covers.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Layout {
    /// By block, for [`Place::Input`]. A scratch chunk has the length given here.
    pub input: Vec<Range<usize>>,
    /// By block, for [`Place::Output`].
    pub output: Vec<Range<usize>>,
}

impl Layout {
    /// The elements that `chunk` covers in its buffer or scratch slot.
    pub fn range(&self, chunk: Chunk) -> Range<usize> {
        match chunk.place {
            Place::Input => self.input[chunk.block].clone(),
            Place::Output => self.output[chunk.block].clone(),
            Place::Scratch(_) => 0..self.input[chunk.block].len(),
        }
    }
}
