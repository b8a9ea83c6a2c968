//! Partners whose indices differ in one bit: recursive doubling and recursive halving.
//!
//! These need a power of two, `q`. With `p = q + r` ranks, the first `2 r` pair up: the odd one of a
//! pair is *surplus*, hands its data to its even neighbour, the *leader*, and waits for the result.
//! That costs two more rounds.

use super::direct;
use crate::{
    builder::Builder,
    group::{Blocks, Group},
};

/// Partners swap their whole buffers, and both make the same fold.
///
/// `log q` rounds; each rank sends `n` in each.
pub fn all_reduce_by_doubling(schedule: &mut Builder, group: Group, blocks: &[usize]) {
    let teams = Teams::of(group);
    teams.reduce_into_leader(schedule, blocks);
    for distance in teams.distances() {
        let (low, high) = (teams.own & !distance, teams.own | distance);
        schedule
            .round()
            .send(teams.leader(teams.own ^ distance), blocks)
            .fold([teams.leader(low), teams.leader(high)], blocks);
    }
    teams.hand_to_surplus(schedule, &Blocks::new(|_| blocks.to_vec()));
}

/// Rabenseifner's all-reduce: halving, then doubling.
///
/// `2 log q` rounds; each rank sends `2 (q - 1) / q` of the buffer.
pub fn all_reduce_by_halving(schedule: &mut Builder, group: Group, blocks: &Blocks) {
    let (teams, all) = (Teams::of(group), blocks.of_all(group.members()));
    teams.reduce_into_leader(schedule, &all);
    halve(schedule, teams, blocks);
    double(schedule, teams, blocks);
    teams.hand_to_surplus(schedule, &Blocks::new(|_| all.clone()));
}

/// Partners swap half of the blocks they are left with, the farthest first.
///
/// `log q` rounds; each rank sends `(q - 1) / q` of the buffer.
pub fn reduce_scatter(schedule: &mut Builder, group: Group, blocks: &Blocks) {
    let teams = Teams::of(group);
    teams.reduce_into_leader(schedule, &blocks.of_all(group.members()));
    halve(schedule, teams, blocks);
    teams.hand_to_surplus(schedule, blocks);
}

/// Partners swap all the blocks they have, the nearest first.
///
/// `log q` rounds; each rank sends `(q - 1) / q` of the buffer.
pub fn all_gather(schedule: &mut Builder, group: Group, blocks: &Blocks) {
    let teams = Teams::of(group);
    if let Some((leader, surplus)) = teams.pair() {
        direct::gather(schedule, Group::new(group.own(), &[leader, surplus]), leader, blocks);
    }
    double(schedule, teams, blocks);
    let lacking = Blocks::new(|surplus| blocks.of_all(group.members().filter(|&owner| owner != surplus)));
    teams.hand_to_surplus(schedule, &lacking);
}

fn halve(schedule: &mut Builder, teams: Teams, blocks: &Blocks) {
    for distance in teams.distances().rev() {
        let other = teams.own ^ distance;
        schedule
            .round()
            .send(teams.leader(other), blocks.of_all(teams.around(other, distance)))
            .receive_reduce(teams.leader(other), blocks.of_all(teams.around(teams.own, distance)));
    }
}

fn double(schedule: &mut Builder, teams: Teams, blocks: &Blocks) {
    for distance in teams.distances() {
        let other = teams.own ^ distance;
        schedule
            .round()
            .send(teams.leader(other), blocks.of_all(teams.around(teams.own, distance)))
            .receive(teams.leader(other), blocks.of_all(teams.around(other, distance)));
    }
}

/// A group as a power of two of teams, each a leader with or without a surplus rank.
#[derive(Clone, Copy)]
struct Teams<'a> {
    group: Group<'a>,
    /// How many teams, the first ones, have two members.
    pairs: usize,
    /// This rank's team.
    own: usize,
}

impl<'a> Teams<'a> {
    fn of(group: Group<'a>) -> Self {
        let (index, pairs) = (group.index(), group.size() - (1 << group.size().ilog2()));
        Self { group, pairs, own: if index < 2 * pairs { index / 2 } else { index - pairs } }
    }

    fn first_index(self, team: usize) -> usize {
        team + team.min(self.pairs)
    }

    fn leader(self, team: usize) -> usize {
        self.group.at(self.first_index(team))
    }

    /// The leader and the surplus rank of this rank's team, if it has both.
    fn pair(self) -> Option<(usize, usize)> {
        (self.own < self.pairs).then(|| (self.leader(self.own), self.group.at(2 * self.own + 1)))
    }

    /// The distances at which this rank meets other teams, the nearest first: none for a surplus rank.
    fn distances(self) -> impl DoubleEndedIterator<Item = usize> {
        let rounds = if self.leader(self.own) == self.group.own() { self.group.size().ilog2() } else { 0 };
        (0..rounds).map(|exponent| 1 << exponent)
    }

    /// The members of the aligned run of `count` teams that `team` is in.
    fn around(self, team: usize, count: usize) -> impl Iterator<Item = usize> {
        let first = team - team % count;
        (self.first_index(first)..self.first_index(first + count)).map(move |index| self.group.at(index))
    }

    fn reduce_into_leader(self, schedule: &mut Builder, blocks: &[usize]) {
        if let Some((leader, surplus)) = self.pair() {
            direct::reduce(schedule, Group::new(self.group.own(), &[leader, surplus]), leader, blocks);
        }
    }

    fn hand_to_surplus(self, schedule: &mut Builder, blocks: &Blocks) {
        if let Some((leader, surplus)) = self.pair() {
            direct::scatter(schedule, Group::new(self.group.own(), &[leader, surplus]), leader, blocks);
        }
    }
}
