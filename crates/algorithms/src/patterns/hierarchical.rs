//! Within hosts, then between them, then within them, so that data enters each of the `h` hosts once.
//!
//! Short buffers go through one *leader* a host. Long ones are spread over *rails*, so that all of a
//! host's ranks share the traffic: rail `k` joins the `k`th rank of every host, and a host with too
//! few ranks starts again at its first.
//!
//! ```text
//!            host A   host B
//!   rail 0     0 ------ 3
//!   rail 1     1 ------ 4
//!   rail 2     2 ------ 3
//! ```

use super::{
    direct, recursive,
    tree::{self, Shape},
};
use crate::{
    builder::Builder,
    group::{Blocks, Group},
    hosts::Hosts,
};

/// What each rail does along itself.
pub type Along = fn(&mut Builder, Group, &Blocks);

/// Each host reduces every block onto the rail of its owner; then each rail reduces `along` itself.
///
/// One round more than `along`; each of `h` equal hosts sends `(h - 1) / h` of the buffer to the others.
pub fn reduce_scatter(schedule: &mut Builder, hosts: &Hosts, own: usize, along: Along) {
    direct::reduce_scatter(schedule, Group::new(own, hosts.around(own)), &carried_by_rails(hosts));
    on_own_rails(schedule, hosts, own, |schedule, rail, group| {
        along(schedule, group, &owned_on(rail, hosts))
    });
}

/// Each rail gathers the blocks of its owners; then the ranks of each host share them.
///
/// One round more than `along`; each of `h` equal hosts sends `(h - 1) / h` of the buffer to the others.
pub fn all_gather(schedule: &mut Builder, hosts: &Hosts, own: usize, along: Along) {
    on_own_rails(schedule, hosts, own, |schedule, rail, group| {
        along(schedule, group, &owned_on(rail, hosts))
    });
    direct::all_gather(schedule, Group::new(own, hosts.around(own)), &carried_by_rails(hosts));
}

/// Each leader folds its host's buffers, the leaders all-reduce by recursive doubling, and each hands
/// the result round its host.
///
/// `2 + log h` rounds for a power of two; each leader sends `n` to another host in `log h` of them.
pub fn all_reduce_by_leaders(schedule: &mut Builder, hosts: &Hosts, own: usize, blocks: &[usize]) {
    let host = Group::new(own, hosts.around(own));
    direct::reduce(schedule, host, host.at(0), blocks);
    if let Some(leaders) = Group::containing(own, &rail_members(0, hosts)) {
        recursive::all_reduce_by_doubling(schedule, leaders, blocks);
    }
    direct::broadcast(schedule, host, host.at(0), blocks);
}

/// The buffer goes down a binomial tree of leaders, who hand it round their hosts. The leaders are
/// the root's rail.
///
/// `log h + 1` rounds; the root sends `n` to another host in all but the last.
pub fn broadcast_by_leaders(
    schedule: &mut Builder,
    hosts: &Hosts,
    own: usize,
    root: usize,
    blocks: &[usize],
) {
    let (host, rail) = (Group::new(own, hosts.around(own)), hosts.local_index(root));
    if let Some(leaders) = Group::containing(own, &rail_members(rail, hosts)) {
        tree::broadcast(schedule, leaders.rooted_at(root), Shape::Binomial, blocks);
    }
    direct::broadcast(schedule, host, host.at(rail), blocks);
}

/// The buffer is one block a rail. It goes round the root's host, each block goes down a binary tree
/// along its rail, and the ranks of each other host share them.
///
/// At most `2 + log h` rounds, through which segments follow each other; a host sends at most `2 n`.
pub fn broadcast_by_rails(schedule: &mut Builder, hosts: &Hosts, own: usize, root: usize) {
    let (host, source) = (Group::new(own, hosts.around(own)), hosts.around(root));
    let on_source = source.contains(&own);
    if on_source {
        direct::broadcast(schedule, host, root, &Vec::from_iter(0..hosts.largest()));
    }
    on_own_rails(schedule, hosts, own, |schedule, rail, group| {
        tree::broadcast(schedule, group.rooted_at(source[rail % source.len()]), Shape::Binary, &[rail]);
    });
    if !on_source {
        direct::all_gather(schedule, host, &Blocks::new(|member| rails_through(member, hosts).collect()));
    }
}

fn on_own_rails(
    schedule: &mut Builder,
    hosts: &Hosts,
    own: usize,
    append: impl Fn(&mut Builder, usize, Group),
) {
    schedule.side_by_side(rails_through(own, hosts), |schedule, rail| {
        append(schedule, rail, Group::new(own, &rail_members(rail, hosts)));
    });
}

fn rails_through(member: usize, hosts: &Hosts) -> impl Iterator<Item = usize> + use<> {
    (hosts.local_index(member)..hosts.largest()).step_by(hosts.around(member).len())
}

fn rail_members(rail: usize, hosts: &Hosts) -> Vec<usize> {
    hosts.iter().map(|host| host[rail % host.len()]).collect()
}

/// A member's own block travels on the first rail through it.
fn owned_on(rail: usize, hosts: &Hosts) -> Blocks<'_> {
    Blocks::new(move |member| if hosts.local_index(member) == rail { vec![member] } else { Vec::new() })
}

/// For its host, a member carries the blocks of all the rails through it.
fn carried_by_rails(hosts: &Hosts) -> Blocks<'_> {
    let owners_on = move |rail: usize| hosts.iter().filter_map(move |host| host.get(rail).copied());
    Blocks::new(move |member| rails_through(member, hosts).flat_map(owners_on).collect())
}
