//! Blocks go straight to their owners, as with direct, but to one partner a round: no rank has more
//! than one message coming in.

use crate::{
    builder::{Builder, Operand},
    group::{Blocks, Group},
};

/// In round `k`, each rank sends the rank `k` ahead its block, and adds a share to its own.
///
/// `p - 1` rounds; each rank sends `(p - 1) / p` of the buffer.
pub fn reduce_scatter(schedule: &mut Builder, group: Group, blocks: &Blocks) {
    for distance in 1..group.size() {
        schedule
            .round()
            .send(group.ahead(distance), blocks.of(group.ahead(distance)))
            .receive_reduce(group.behind(distance), blocks.of(group.own()));
    }
}

/// The same messages, but each rank keeps the shares as they come, and folds them all at once with
/// the last.
///
/// `p - 1` rounds; each rank sends `(p - 1) / p` of the buffer, and keeps `p - 2` blocks.
pub fn reduce_scatter_in_rank_order(schedule: &mut Builder, group: Group, blocks: &Blocks) {
    let (size, own) = (group.size(), blocks.of(group.own()));
    let mut shares = vec![schedule.held(&own); size];
    for distance in 1..size {
        let (sender, index) = (group.behind(distance), (group.index() + size - distance) % size);
        let round = schedule.round().send(group.ahead(distance), blocks.of(group.ahead(distance)));
        if distance < size - 1 {
            shares[index] = round.receive(sender, &own).held(&own);
        } else {
            shares[index] = Operand::Peer(sender);
            round.fold_operands(std::mem::take(&mut shares), &own);
        }
    }
}

/// In round `k`, each rank sends its block to the rank `k` ahead.
///
/// `p - 1` rounds; each rank sends `(p - 1) / p` of the buffer.
pub fn all_gather(schedule: &mut Builder, group: Group, blocks: &Blocks) {
    for distance in 1..group.size() {
        schedule
            .round()
            .send(group.ahead(distance), blocks.of(group.own()))
            .receive(group.behind(distance), blocks.of(group.behind(distance)));
    }
}

/// In round `k`, the ranks whose indices add up to `k` swap blocks. A block leaves as its successor
/// arrives, so a call in place holds back two blocks, where shifting by `k` would hold back `p / 2`.
///
/// `p` rounds, of which each rank sits out one; each rank sends `(p - 1) / p` of its buffer.
pub fn all_to_all(schedule: &mut Builder, group: Group) {
    for sum in 0..group.size() {
        let partner = group.at(sum + group.size() - group.index());
        if partner != group.own() {
            schedule.round().send(partner, [partner]).receive(partner, [partner]);
        }
    }
}
