//! From a call and a method to one rank's schedule.

use crate::{
    Algorithm, Call, Collective, Layout, Method, NotApplicable, Schedule,
    builder::Builder,
    cut::Cut,
    group::{Blocks, Group},
    hosts::Hosts,
    patterns::{
        bruck, circulant, direct, dissemination, hierarchical, pairwise, recursive, ring, scan, tree,
    },
    placement::place,
};

/// All that one rank needs to carry out a call.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Plan {
    /// Its steps.
    pub schedule: Schedule,
    /// Its blocks. All ranks have the same lengths, except with counts for each pair. A block that
    /// is not in one of the caller's buffers still has a range there, which gives only its length.
    pub layout: Layout,
    /// Whether more than one rank computes the same result, so that their devices must round alike.
    /// It is the same on all ranks.
    pub redundant: bool,
}

/// The plan of the member at `position`. `hosts` gives each member's host, numbered from 0 with no
/// gaps. Settings of `method` that its algorithm does not have are ignored.
///
/// # Errors
///
/// If `method` does not apply to `call`; it then applies on no rank.
///
/// # Panics
///
/// If `position`, the root or the number of counts does not fit the number of members.
pub fn build(call: &Call, method: Method, position: usize, hosts: &[usize]) -> Result<Plan, NotApplicable> {
    let method = method.validated(call, hosts)?;
    let everyone: Vec<usize> = (0..hosts.len()).collect();
    let task = Task { call, method, world: Group::new(position, &everyone), hosts: Hosts::new(hosts) };
    let Cut { layout, origins, results } =
        Cut::new(call, position, method.parts(call, hosts), method.channels);

    let mut schedule = Builder::new(position, layout.input.len(), origins.clone());
    if method.scales(call, hosts) {
        schedule.round().scale(&Vec::from_iter(origins));
    }
    task.append_to(&mut schedule);
    let schedule = place(schedule.finish(&Vec::from_iter(results)), layout.input.len(), call.in_place);
    Ok(Plan { schedule, layout, redundant: method.is_redundant(call, hosts) })
}

/// The plan of an all-reduce or a reduce-scatter that rounds whatever crosses between `hosts`. Each host
/// sums its shares, in the first round, and sends the sum straight to its owner, who sends the result
/// straight back. So a value crosses twice at most.
pub fn build_for_compression(call: &Call, position: usize, hosts: &[usize]) -> Plan {
    let Cut { layout, origins, results } = Cut::new(call, position, hosts.len(), 1);
    let (mut schedule, hosts) = (Builder::new(position, layout.input.len(), origins), Hosts::new(hosts));
    hierarchical::reduce_scatter(&mut schedule, &hosts, position, direct::reduce_scatter);
    if call.collective == Collective::AllReduce {
        hierarchical::all_gather(&mut schedule, &hosts, position, direct::all_gather);
    }
    let schedule = place(schedule.finish(&Vec::from_iter(results)), layout.input.len(), call.in_place);
    Plan { schedule, layout, redundant: false }
}

/// The blocks of a buffer that is not cut.
const WHOLE: &[usize] = &[0];

struct Task<'a> {
    call: &'a Call<'a>,
    method: Method,
    world: Group<'a>,
    hosts: Hosts,
}

impl Task<'_> {
    fn append_to(&self, schedule: &mut Builder) {
        use {Algorithm as A, Collective as C};
        let Self { call, method, world, ref hosts } = *self;
        let (own, root, blocks) = (world.own(), call.root, &Blocks::by_position());
        let shape = if method.bulk { tree::Shape::Binary } else { tree::Shape::Binomial };
        match (call.collective, method.algorithm) {
            (C::AllReduce, A::Direct) if !method.bulk => direct::all_reduce(schedule, world, WHOLE),
            (C::AllReduce, A::RecursiveDoubling) => recursive::all_reduce_by_doubling(schedule, world, WHOLE),
            (C::AllReduce, A::RecursiveHalving) => recursive::all_reduce_by_halving(schedule, world, blocks),
            (C::AllReduce, A::Tree) => {
                tree::reduce(schedule, world, shape, WHOLE);
                tree::broadcast(schedule, world, shape, WHOLE);
            }
            (C::AllReduce, A::Hierarchical) if !method.bulk => {
                hierarchical::all_reduce_by_leaders(schedule, hosts, own, WHOLE);
            }
            (C::AllReduce, _) => {
                self.reduce_scatter(schedule);
                self.all_gather(schedule);
            }
            (C::ReduceScatter, _) => self.reduce_scatter(schedule),
            (C::AllGather | C::AllGatherV, _) => self.all_gather(schedule),

            (C::Reduce, A::Direct) if !method.bulk => direct::reduce(schedule, world, root, WHOLE),
            (C::Reduce, A::Direct) => {
                direct::reduce_scatter(schedule, world, blocks);
                schedule.complete(&blocks.of(own));
                direct::gather(schedule, world, root, blocks);
            }
            (C::Reduce, A::Ring) => ring::reduce(schedule, Group::new(own, &hosts.in_order()), root, WHOLE),
            (C::Reduce, A::Tree) => tree::reduce(schedule, world.rooted_at(root), shape, WHOLE),

            (C::Broadcast, A::Direct) => direct::broadcast(schedule, world, root, WHOLE),
            (C::Broadcast, A::Ring) => {
                ring::broadcast(schedule, Group::new(own, &hosts.in_order()), root, WHOLE)
            }
            (C::Broadcast, A::Tree) => tree::broadcast(schedule, world.rooted_at(root), shape, WHOLE),
            (C::Broadcast, A::Hierarchical) if !method.bulk => {
                hierarchical::broadcast_by_leaders(schedule, hosts, own, root, WHOLE);
            }
            (C::Broadcast, A::Hierarchical) => hierarchical::broadcast_by_rails(schedule, hosts, own, root),

            (C::Gather, A::Direct) => direct::gather(schedule, world, root, blocks),
            (C::Gather, A::Tree) => tree::gather(schedule, world.rooted_at(root), blocks),
            (C::Scatter, A::Direct) => direct::scatter(schedule, world, root, blocks),
            (C::Scatter, A::Tree) => tree::scatter(schedule, world.rooted_at(root), blocks),

            (C::AllToAll, A::Direct) => direct::all_to_all(schedule, world),
            (C::AllToAll, A::Pairwise) => pairwise::all_to_all(schedule, world),
            (C::AllToAll, A::Bruck) => bruck::all_to_all(schedule, world),

            (C::Barrier, A::Direct) => direct::barrier(schedule, world),
            (C::Barrier, A::Dissemination) => dissemination::barrier(schedule, world),

            (C::Scan, A::Direct) => scan::direct(schedule, world, own + 1, WHOLE),
            (C::Scan, A::Ring) => scan::chain(schedule, world, WHOLE),
            (C::Scan, A::RecursiveDoubling) => scan::doubling(schedule, world, WHOLE),
            (C::ExclusiveScan, A::Direct) => scan::direct(schedule, world, own, WHOLE),
            (C::ExclusiveScan, A::Ring) => scan::exclusive(schedule, world, WHOLE, scan::chain),
            (C::ExclusiveScan, A::RecursiveDoubling) => {
                scan::exclusive(schedule, world, WHOLE, scan::doubling)
            }
            (collective, algorithm) => unreachable!("the table offers no {algorithm} {collective}"),
        }
    }

    fn reduce_scatter(&self, schedule: &mut Builder) {
        let (world, blocks) = (self.world, &Blocks::by_position());
        match self.method.algorithm {
            Algorithm::Direct => direct::reduce_scatter(schedule, world, blocks),
            Algorithm::Ring => self.on_channels(schedule, ring::reduce_scatter),
            Algorithm::Pairwise if self.call.reproducible => {
                pairwise::reduce_scatter_in_rank_order(schedule, world, blocks);
            }
            Algorithm::Pairwise => pairwise::reduce_scatter(schedule, world, blocks),
            Algorithm::RecursiveHalving => recursive::reduce_scatter(schedule, world, blocks),
            Algorithm::Circulant => circulant::reduce_scatter(schedule, world, blocks),
            Algorithm::Hierarchical => {
                hierarchical::reduce_scatter(schedule, &self.hosts, world.own(), circulant::reduce_scatter)
            }
            algorithm => unreachable!("the table offers no {algorithm} reduce-scatter"),
        }
    }

    fn all_gather(&self, schedule: &mut Builder) {
        let (world, blocks) = (self.world, &Blocks::by_position());
        match self.method.algorithm {
            Algorithm::Direct => direct::all_gather(schedule, world, blocks),
            Algorithm::Ring => self.on_channels(schedule, ring::all_gather),
            Algorithm::Pairwise => pairwise::all_gather(schedule, world, blocks),
            Algorithm::RecursiveDoubling => recursive::all_gather(schedule, world, blocks),
            Algorithm::Circulant => circulant::all_gather(schedule, world, blocks),
            Algorithm::Hierarchical => {
                hierarchical::all_gather(schedule, &self.hosts, world.own(), circulant::all_gather)
            }
            Algorithm::Bruck => bruck::all_gather(schedule, world, blocks),
            Algorithm::Broadcast => tree::all_gather(schedule, world, blocks),
            algorithm => unreachable!("the table offers no {algorithm} all-gather"),
        }
    }

    fn on_channels(&self, schedule: &mut Builder, algorithm: fn(&mut Builder, Group, &Blocks)) {
        let order = self.hosts.in_order();
        ring::on_channels(schedule, Group::new(self.world.own(), &order), self.method.channels, algorithm);
    }
}
