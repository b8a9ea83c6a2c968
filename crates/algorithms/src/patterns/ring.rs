//! Blocks travel from neighbour to neighbour.

use crate::{
    builder::Builder,
    group::{Blocks, Group},
};

/// Each block travels once round the ring, gathering every rank's share, and stops at its owner.
///
/// `p - 1` rounds; each rank sends `(p - 1) / p` of the buffer.
pub fn reduce_scatter(schedule: &mut Builder, group: Group, blocks: &Blocks) {
    for step in 1..group.size() {
        schedule
            .round()
            .send(group.next(), blocks.of(group.behind(step)))
            .receive_reduce(group.previous(), blocks.of(group.behind(step + 1)));
    }
}

/// Each block travels once round the ring from its owner.
///
/// `p - 1` rounds; each rank sends `(p - 1) / p` of the buffer.
pub fn all_gather(schedule: &mut Builder, group: Group, blocks: &Blocks) {
    for step in 1..group.size() {
        schedule
            .round()
            .send(group.next(), blocks.of(group.behind(step - 1)))
            .receive(group.previous(), blocks.of(group.behind(step)));
    }
}

/// The buffer travels along a chain that ends at the root, gathering every rank's share.
///
/// `p - 1` rounds, through which segments follow each other; each rank sends `n`.
pub fn reduce(schedule: &mut Builder, group: Group, root: usize, blocks: &[usize]) {
    if group.next() != root {
        schedule.round().receive_reduce(group.next(), blocks);
    }
    if group.own() != root {
        schedule.round().send(group.previous(), blocks);
    }
}

/// The buffer travels along a chain that starts at the root.
///
/// `p - 1` rounds, through which segments follow each other; each rank sends `n`.
pub fn broadcast(schedule: &mut Builder, group: Group, root: usize, blocks: &[usize]) {
    if group.own() != root {
        schedule.round().receive(group.previous(), blocks);
    }
    if group.next() != root {
        schedule.round().send(group.next(), blocks);
    }
}

/// Runs `algorithm` on several rings at once. Each member's part is one block a channel, and each
/// channel visits the members with another stride, so that it uses other links.
pub fn on_channels(
    schedule: &mut Builder,
    group: Group,
    channels: usize,
    algorithm: fn(&mut Builder, Group, &Blocks),
) {
    schedule.side_by_side(strides(group.size()).take(channels).enumerate(), |schedule, (channel, stride)| {
        let order: Vec<usize> = (0..group.size()).map(|step| group.at(step * stride)).collect();
        let blocks = Blocks::new(|position| vec![position * channels + channel]);
        algorithm(schedule, Group::new(group.own(), &order), &blocks);
    });
}

/// The strides that visit all of `size` members, each followed by its reverse, over and over.
fn strides(size: usize) -> impl Iterator<Item = usize> {
    let forward = (1..=(size / 2).max(1)).filter(move |&stride| gcd(stride, size) == 1);
    forward.flat_map(move |stride| [stride, size - stride]).cycle()
}

fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}
