//! Scans: each rank gets the fold of the ranks up to itself, or of those before it.

use crate::{builder::Builder, group::Group};

/// Every rank sends its buffer to all after it, and folds the first `count` ranks' in one step.
///
/// 1 round; the first rank sends `(p - 1) n`.
pub fn direct(schedule: &mut Builder, group: Group, count: usize, blocks: &[usize]) {
    let round = schedule.round();
    for peer in group.members().skip(group.index() + 1) {
        round.send(peer, blocks);
    }
    if count == 1 && group.index() > 0 {
        round.receive(group.at(0), blocks);
    } else {
        round.fold(group.members().take(count), blocks);
    }
}

/// The fold so far travels along the ranks, and each adds its share.
///
/// `p - 1` rounds, through which segments follow each other; each rank sends `n`.
pub fn chain(schedule: &mut Builder, group: Group, blocks: &[usize]) {
    if group.index() > 0 {
        schedule.round().receive_reduce(group.previous(), blocks);
    }
    if group.index() + 1 < group.size() {
        schedule.round().send(group.next(), blocks);
    }
}

/// After the round at distance `d`, a rank holds the fold of the `2 d` ranks that end with itself.
///
/// `log p` rounds; each rank sends up to `n` in each.
pub fn doubling(schedule: &mut Builder, group: Group, blocks: &[usize]) {
    for distance in group.doubling_distances() {
        let round = schedule.round();
        if group.index() + distance < group.size() {
            round.send(group.ahead(distance), blocks);
        }
        if group.index() >= distance {
            round.receive_reduce(group.behind(distance), blocks);
        }
    }
}

/// Every rank hands its buffer to the next, and all but the first then make an `inclusive` scan.
///
/// One round more than that, in which each rank sends `n`.
pub fn exclusive(
    schedule: &mut Builder,
    group: Group,
    blocks: &[usize],
    inclusive: fn(&mut Builder, Group, &[usize]),
) {
    let (round, rest) = (schedule.round(), Vec::from_iter(group.members().skip(1)));
    if group.index() + 1 < group.size() {
        round.send(group.next(), blocks);
    }
    if let Some(rest) = Group::containing(group.own(), &rest) {
        round.receive(group.previous(), blocks);
        inclusive(schedule, rest, blocks);
    }
}
