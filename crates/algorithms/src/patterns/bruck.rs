//! Doubling distances round a circle, forwarding what has arrived (Bruck and others, 1997).

use std::ops::Range;

use crate::{
    builder::Builder,
    group::{Blocks, Group},
};

/// Each rank has the blocks of a run of owners that starts with itself, and doubles that run by
/// taking over the run of the rank just past its end.
///
/// `log p` rounds; each rank sends `(p - 1) / p` of the buffer.
pub fn all_gather(schedule: &mut Builder, group: Group, blocks: &Blocks) {
    let ahead = |distances: Range<usize>| blocks.of_all(distances.map(|distance| group.ahead(distance)));
    for distance in group.doubling_distances() {
        let count = distance.min(group.size() - distance);
        schedule
            .round()
            .send(group.behind(distance), ahead(0..count))
            .receive(group.ahead(distance), ahead(distance..distance + count));
    }
}

/// A block that must go `k` ranks ahead makes one hop for each bit of `k`. On the way it takes the
/// place of the block that its carrier had for the rank `k` ahead, which makes the same hops.
///
/// `log p` rounds; each rank sends up to half of its buffer in each.
pub fn all_to_all(schedule: &mut Builder, group: Group) {
    let size = group.size();
    for distance in group.doubling_distances() {
        let hopping: Vec<usize> = (1..size).filter(|k| k & distance != 0).map(|k| group.ahead(k)).collect();
        schedule.round().send(group.ahead(distance), &hopping).receive(group.behind(distance), &hopping);
    }
    // What stands in for the rank `k` ahead came from the rank `k` behind.
    schedule.renumber(|block| (2 * group.own() + size - block) % size);
}
