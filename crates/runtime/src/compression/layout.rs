//! Which of the caller's values the executor's blocks stand for.

use std::ops::Range;

use allfold_device::{Encoding, Span};

/// How a compressed call is cut up, on one rank. Each member owns a *part*, which starts a new block.
pub(crate) struct Layout {
    /// Of the caller's values, and of those that cross between hosts.
    pub(super) stored: Encoding,
    pub(super) sent: Encoding,
    pub(super) parts: Vec<Part>,
    /// The blocks of one part that are in flight at once.
    pub(super) window: usize,
    /// The value with which the output starts.
    pub(super) output_start: usize,
    /// Whether this rank sums with others of its host first.
    pub(super) shares_host: bool,
    /// Whether results are sent on, as in an all-reduce.
    pub(super) sends_results: bool,
}

pub(super) struct Part {
    pub first_block: usize,
    pub values: Range<usize>,
    /// Its number among the parts that this rank folds, and so has to keep blocks of.
    pub slot: Option<usize>,
}

/// Whole blocks of one part.
pub(super) struct Piece {
    pub blocks: usize,
    /// The caller's values in them. Zeros fill up a part's last block.
    pub values: Range<usize>,
    /// Where they are among the blocks that this rank keeps, if it does.
    pub kept: Option<usize>,
}

impl Piece {
    /// The values in its blocks, with those zeros.
    pub fn len(&self) -> usize {
        self.blocks * Encoding::BLOCK
    }

    /// The same blocks, `at_once` at a time.
    pub fn tiles(&self, at_once: usize) -> impl Iterator<Item = Self> {
        (0..self.blocks).step_by(at_once).map(move |first| {
            let (blocks, start) =
                (at_once.min(self.blocks - first), self.values.start + first * Encoding::BLOCK);
            let values = start..self.values.end.min(start + blocks * Encoding::BLOCK);
            Self { blocks, values, kept: self.kept.map(|kept| kept + first) }
        })
    }
}

impl Layout {
    /// What `span` covers, in an area whose blocks have this `encoding`.
    pub(super) fn piece(&self, span: Span, encoding: Encoding) -> Piece {
        let (first, blocks) = (span.offset / encoding.block_bytes(), span.len / encoding.block_bytes());
        let part = &self.parts[self.parts.partition_point(|part| part.first_block <= first) - 1];
        let within = first - part.first_block;
        let start = part.values.start + within * Encoding::BLOCK;
        Piece {
            blocks,
            values: start..part.values.end.min(start + blocks * Encoding::BLOCK),
            kept: part.slot.map(|slot| slot * self.window + within % self.window),
        }
    }
}
