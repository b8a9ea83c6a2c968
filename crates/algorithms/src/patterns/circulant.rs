//! The fewest rounds and the fewest bytes at once, for any number of ranks (Träff 2024,
//! arXiv 2410.14234).

use std::{iter::successors, ops::Range};

use crate::{
    builder::Builder,
    group::{Blocks, Group},
};

/// Each rank holds partial results for a span of owners that starts with itself, at first all `p`.
/// In each round it hands the far half of the span to the rank where that half starts.
///
/// `log p` rounds; each rank sends `(p - 1) / p` of the buffer.
pub fn reduce_scatter(schedule: &mut Builder, group: Group, blocks: &Blocks) {
    let ahead = |distances: Range<usize>| blocks.of_all(distances.map(|distance| group.ahead(distance)));
    for span in spans(group.size()) {
        let skip = span.div_ceil(2);
        schedule
            .round()
            .send(group.ahead(skip), ahead(skip..span))
            .receive_reduce(group.behind(skip), ahead(0..span - skip));
    }
}

/// The reduce-scatter run backwards: the span grows until it covers everyone.
///
/// `log p` rounds; each rank sends `(p - 1) / p` of the buffer.
pub fn all_gather(schedule: &mut Builder, group: Group, blocks: &Blocks) {
    let ahead = |distances: Range<usize>| blocks.of_all(distances.map(|distance| group.ahead(distance)));
    for span in spans(group.size()).into_iter().rev() {
        let skip = span.div_ceil(2);
        schedule
            .round()
            .send(group.behind(skip), ahead(0..span - skip))
            .receive(group.ahead(skip), ahead(skip..span));
    }
}

/// `size`, halved and rounded up again and again, down to 2.
fn spans(size: usize) -> Vec<usize> {
    successors(Some(size), |span| Some(span.div_ceil(2))).take_while(|&span| span > 1).collect()
}
