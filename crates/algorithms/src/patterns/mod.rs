//! The algorithms. Each appends one rank's steps to a schedule.
//!
//! In their costs, `p` is the number of ranks, `n` the whole buffer, and `log` rounds up, to base 2.

pub(crate) mod bruck;
pub(crate) mod circulant;
pub(crate) mod direct;
pub(crate) mod dissemination;
pub(crate) mod hierarchical;
pub(crate) mod pairwise;
pub(crate) mod recursive;
pub(crate) mod ring;
pub(crate) mod scan;
pub(crate) mod tree;
