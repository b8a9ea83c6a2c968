//! Everything goes straight to the rank that needs it, in one round. Every reduction is one fold in
//! the group's order.

use crate::{
    builder::Builder,
    group::{Blocks, Group},
};

/// Every rank sends all it has to every other, and all make the same fold.
///
/// 1 round; each rank sends `(p - 1) n`.
pub fn all_reduce(schedule: &mut Builder, group: Group, blocks: &[usize]) {
    let round = schedule.round();
    for peer in group.others() {
        round.send(peer, blocks);
    }
    round.fold(group.members(), blocks);
}

/// Each block goes to its owner, who folds all shares of it.
///
/// 1 round; each rank sends `(p - 1) / p` of the buffer.
pub fn reduce_scatter(schedule: &mut Builder, group: Group, blocks: &Blocks) {
    let round = schedule.round();
    for peer in group.others() {
        round.send(peer, blocks.of(peer));
    }
    round.fold(group.members(), blocks.of(group.own()));
}

/// Each owner sends its block to everyone.
///
/// 1 round; each rank sends `(p - 1) / p` of the buffer.
pub fn all_gather(schedule: &mut Builder, group: Group, blocks: &Blocks) {
    let (round, own) = (schedule.round(), blocks.of(group.own()));
    for peer in group.others() {
        round.send(peer, &own);
    }
    for peer in group.others().rev() {
        round.receive(peer, blocks.of(peer));
    }
}

/// Each pair swaps the blocks that bear each other's number.
///
/// 1 round; each rank sends `(p - 1) / p` of its buffer.
pub fn all_to_all(schedule: &mut Builder, group: Group) {
    let round = schedule.round();
    for peer in group.others() {
        round.send(peer, [peer]);
    }
    for peer in group.others().rev() {
        round.receive(peer, [peer]);
    }
}

/// The root folds everyone's buffer.
///
/// 1 round; the root receives `(p - 1) n`.
pub fn reduce(schedule: &mut Builder, group: Group, root: usize, blocks: &[usize]) {
    if group.own() == root {
        schedule.round().fold(group.members(), blocks);
    } else {
        schedule.round().send(root, blocks);
    }
}

/// The root sends its buffer to everyone.
///
/// 1 round; the root sends `(p - 1) n`.
pub fn broadcast(schedule: &mut Builder, group: Group, root: usize, blocks: &[usize]) {
    scatter(schedule, group, root, &Blocks::new(|_| blocks.to_vec()));
}

/// Each owner sends its block to the root.
///
/// 1 round; the root receives `(p - 1) / p` of the buffer.
pub fn gather(schedule: &mut Builder, group: Group, root: usize, blocks: &Blocks) {
    let round = schedule.round();
    if group.own() == root {
        for peer in group.others() {
            round.receive(peer, blocks.of(peer));
        }
    } else {
        round.send(root, blocks.of(group.own()));
    }
}

/// The root sends each block to its owner.
///
/// 1 round; the root sends `(p - 1) / p` of the buffer.
pub fn scatter(schedule: &mut Builder, group: Group, root: usize, blocks: &Blocks) {
    let round = schedule.round();
    if group.own() == root {
        for peer in group.others() {
            round.send(peer, blocks.of(peer));
        }
    } else {
        round.receive(root, blocks.of(group.own()));
    }
}

/// Everyone signals everyone.
///
/// 1 round of `p - 1` signals a rank.
pub fn barrier(schedule: &mut Builder, group: Group) {
    let round = schedule.round();
    for peer in group.others() {
        round.signal(peer);
    }
    for peer in group.others().rev() {
        round.await_signal(peer);
    }
}
