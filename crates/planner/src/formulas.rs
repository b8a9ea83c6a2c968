//! Each method's work in closed form, so that pricing it needs no schedule.
//!
//! Rounds and bytes are exact for equal blocks on regular groups, and upper bounds otherwise. What
//! crosses between hosts is an estimate.

use std::iter::successors;

use allfold_algorithms::{Algorithm, Collective, Method};

use crate::{Topology, stage::Stage};

/// A call's sizes in bytes, and the group that makes it.
pub(crate) struct Formulas<'a> {
    pub topology: &'a Topology,
    /// The whole buffer.
    pub whole: u128,
    /// The largest part that it is cut into.
    pub part: u128,
    pub reproducible: bool,
}

fn log_up(count: u128) -> u128 {
    count.next_power_of_two().ilog2().into()
}

fn log_down(count: u128) -> u128 {
    count.ilog2().into()
}

/// A reduce-scatter is an all-gather run backwards, and a reduce a broadcast, with reductions added.
fn backwards(stages: Vec<Stage>, peers_per_step: u128) -> Vec<Stage> {
    stages.into_iter().rev().map(|stage| stage.reversed().reducing(peers_per_step)).collect()
}

impl Formulas<'_> {
    /// The stages of a `method` that applies to `collective`.
    pub fn stages(&self, collective: Collective, method: Method) -> Vec<Stage> {
        use {Algorithm as A, Collective as C};
        let (ranks, whole) = (self.ranks(), self.whole);
        if ranks == 1 {
            return Vec::new();
        }
        match (collective, method.algorithm) {
            (C::AllReduce | C::Scan | C::ExclusiveScan, A::Direct) if !method.bulk => {
                vec![self.all_pairs(whole).reducing(ranks - 1).copying(whole)]
            }
            (C::AllReduce, A::RecursiveDoubling) => {
                self.doubling_whole(ranks, |distance| self.flows_by_bit(distance))
            }
            (C::AllReduce, A::RecursiveHalving) => {
                let spread =
                    [self.doubling_parts(), self.surplus(ranks, whole, self.flows_to_surplus())].concat();
                let spread = self.with_partners(spread, log_up(ranks));
                [backwards(spread.clone(), 1), spread].concat()
            }
            (C::AllReduce, A::Tree) => {
                self.with_partners([self.reduce(method), self.broadcast(method)].concat(), 3)
            }
            (C::AllReduce, A::Hierarchical) if !method.bulk => {
                let hand_round = Stage::fan_out(self.largest_host() - 1, whole);
                let collect = hand_round.reversed().reducing(self.largest_host() - 1);
                [vec![collect], self.doubling_whole(self.hosts(), |_| 1), vec![hand_round]].concat()
            }
            (C::AllReduce, _) => [self.reduce_scatter(method), self.all_gather(method)].concat(),
            (C::ReduceScatter, _) => self.reduce_scatter(method),
            (C::AllGather | C::AllGatherV, _) => self.all_gather(method),
            (C::Reduce, _) => self.reduce(method),
            (C::Broadcast, _) => self.broadcast(method),
            (C::Gather, _) => vec![self.scatter(method).reversed()],
            (C::Scatter, _) => vec![self.scatter(method)],
            (C::AllToAll, A::Pairwise) => {
                let rounds = if ranks == 2 { 1 } else { ranks };
                vec![Stage { rounds, ..self.pairwise() }]
            }
            (C::AllToAll, A::Bruck) => {
                let hop = |distance| self.shift(distance, ranks / 2 * self.part);
                (0..log_up(ranks)).map(|exponent| hop(1 << exponent)).collect()
            }
            (C::Barrier, A::Dissemination) => {
                (0..log_up(ranks)).map(|exponent| self.shift(1 << exponent, 0)).collect()
            }
            (C::Scan, _) => self.scan(method, ranks),
            (C::ExclusiveScan, _) => [vec![self.shift(1, whole)], self.scan(method, ranks - 1)].concat(),
            // What is left is the direct all-to-all and barrier.
            _ => vec![self.all_pairs(self.part)],
        }
    }

    fn all_gather(&self, method: Method) -> Vec<Stage> {
        let ranks = self.ranks();
        let stages = match method.algorithm {
            Algorithm::Ring => return vec![self.ring(method.channels as u128)],
            Algorithm::Pairwise => vec![self.pairwise()],
            Algorithm::RecursiveDoubling | Algorithm::RecursiveHalving => {
                let flows = self.flows_to_surplus();
                let collect =
                    self.surplus(ranks, self.part, flows).into_iter().map(Stage::reversed).collect();
                [collect, self.doubling_parts(), self.surplus(ranks, self.whole, flows)].concat()
            }
            Algorithm::Circulant => {
                circulant(ranks).map(|(skip, count)| self.shift(skip, self.run_of(count))).collect()
            }
            Algorithm::Bruck => {
                let distances = (0..log_up(ranks)).map(|exponent| 1 << exponent);
                distances
                    .map(|distance| self.shift(distance, self.run_of(distance.min(ranks - distance))))
                    .collect()
            }
            Algorithm::Hierarchical => [self.along_rails(), vec![self.between_rails()]].concat(),
            Algorithm::Broadcast => {
                let depth = log_up(ranks);
                let stage = Stage::exchange(ranks * depth, ((ranks - 1) * self.part).min(depth * self.whole));
                let flows = self.flows_by_distance(ranks / 2);
                vec![Stage { relays: depth, messages: ranks - 1, ..stage }.leaving_host(flows, self.whole)]
            }
            _ => vec![self.all_pairs(self.part)],
        };
        self.with_partners(stages, log_up(ranks))
    }

    fn reduce_scatter(&self, method: Method) -> Vec<Stage> {
        let peers = self.ranks() - 1;
        match method.algorithm {
            Algorithm::Direct => backwards(self.all_gather(method), peers),
            Algorithm::Pairwise if self.reproducible => {
                vec![self.pairwise().reducing(peers).copying((peers - 1) * self.part)]
            }
            Algorithm::Hierarchical => {
                let within = self.between_rails().reducing(self.largest_host() - 1);
                [vec![within], backwards(self.along_rails(), 1)].concat()
            }
            _ => backwards(self.all_gather(method), 1),
        }
    }

    fn broadcast(&self, method: Method) -> Vec<Stage> {
        let (ranks, hosts, whole) = (self.ranks(), self.hosts(), self.whole);
        let hand_round = Stage::fan_out(self.largest_host() - 1, whole);
        match (method.algorithm, method.bulk) {
            (Algorithm::Ring, _) => vec![self.chain(ranks)],
            (Algorithm::Tree, false) => {
                // A run of ranks that starts at the root sends to the same run at each larger distance.
                let remote_hops = log_up(hosts).min(log_down(ranks));
                let flows =
                    if self.topology.is_contiguous() { log_up(hosts) } else { self.ranks_elsewhere() };
                vec![Stage { remote_hops, ..binomial(ranks, whole).leaving_host(flows, whole) }]
            }
            (Algorithm::Tree, true) => {
                let flows = (2 * self.largest_host()).min(self.ranks_elsewhere());
                vec![binary(ranks, whole).leaving_host(flows, whole)]
            }
            (Algorithm::Hierarchical, false) => {
                vec![binomial(hosts, whole).leaving_host(log_up(hosts), whole), hand_round]
            }
            (Algorithm::Hierarchical, true) if hosts > 1 => {
                let tree = binary(hosts, self.run_of(self.most_rails()));
                let tree = Stage { messages: tree.messages * self.most_rails(), all_messages: None, ..tree };
                let most = |(size, _)| (size - 1) * self.run_of(self.largest_host().div_ceil(size));
                let share = self.within_hosts(self.topology.sizes().map(most).max().unwrap_or(0));
                vec![hand_round, tree.leaving_host((hosts - 1).min(2), whole), share]
            }
            _ => vec![Stage::fan_out(ranks - 1, whole).leaving_host(self.ranks_elsewhere(), whole)],
        }
    }

    fn reduce(&self, method: Method) -> Vec<Stage> {
        let peers = self.ranks() - 1;
        match (method.algorithm, method.bulk) {
            (Algorithm::Direct, false) => backwards(self.broadcast(method), peers),
            (Algorithm::Direct, true) => {
                [self.reduce_scatter(method), vec![self.scatter(method).reversed()]].concat()
            }
            (Algorithm::Tree, true) => backwards(self.broadcast(method), peers.min(2)),
            _ => backwards(self.broadcast(method), 1),
        }
    }

    /// The inclusive scan among `members`, along a chain or by doubling.
    fn scan(&self, method: Method, members: u128) -> Vec<Stage> {
        let round = |exponent: u128| self.shift(1 << exponent, self.whole).reducing(1);
        match method.algorithm {
            Algorithm::Ring if members > 1 => vec![self.chain(members).reducing(1)],
            _ => (0..log_up(members)).map(round).collect(),
        }
    }

    /// The whole buffer passes from each of `members` to the next.
    fn chain(&self, members: u128) -> Stage {
        let (links, hosts) = (members - 1, self.hosts());
        let link = Stage::exchange(links, self.whole).leaving_host(hosts.min(2) - 1, self.whole);
        Stage { relays: links, messages: 1, remote_hops: links.min(hosts - 1), ..link }.in_all(links)
    }

    fn scatter(&self, method: Method) -> Stage {
        let ranks = self.ranks();
        let direct = Stage::fan_out(ranks - 1, self.part).leaving_host(self.ranks_elsewhere(), self.part);
        if method.algorithm == Algorithm::Direct {
            return direct;
        }
        let Stage { rounds, hops, messages, .. } = binomial(ranks, 0);
        // The root's largest child must take in half of the buffer before it passes any on.
        Stage {
            rounds,
            hops,
            messages,
            peers: messages,
            remote_hops: log_up(self.hosts()).min(hops),
            ..direct
        }
        .copying(self.whole / 2)
    }

    /// `stages`, in the course of which a rank swaps with at least `peers` others.
    fn with_partners(&self, stages: Vec<Stage>, peers: u128) -> Vec<Stage> {
        let local = peers.min(self.largest_host() - 1);
        stages.into_iter().map(|stage| Stage { partners: stage.partners.max(local), ..stage }).collect()
    }

    /// Every rank sends `bytes` to every other at once.
    fn all_pairs(&self, bytes: u128) -> Stage {
        let peers = self.ranks() - 1;
        let flows = self.topology.sizes().map(|(size, _)| size * (self.ranks() - size)).max().unwrap_or(0);
        let partners = self.largest_host() - 1;
        Stage { messages: peers, peers, partners, ..Stage::exchange(1, peers * bytes) }
            .leaving_host(flows, bytes)
    }

    fn pairwise(&self) -> Stage {
        let (stage, rounds) = (self.all_pairs(self.part), self.ranks() - 1);
        Stage { rounds, hops: rounds, remote_hops: stage.remote_hops * rounds, ..stage }
    }

    /// Rings go host by host. Two channels leave a host once each; those with longer strides, more often.
    fn ring(&self, channels: u128) -> Stage {
        let (rounds, hosts) = (self.ranks() - 1, self.hosts());
        let exits = if hosts == 1 { 0 } else { channels.div_ceil(4).min(self.largest_host()) };
        let stage = Stage::exchange(rounds, self.run_of(rounds)).leaving_host(exits, self.run_of(rounds));
        Stage { messages: rounds * channels, remote_hops: (exits * hosts).min(rounds), ..stage }
    }

    /// Every rank sends `bytes` to the one `distance` ahead.
    fn shift(&self, distance: u128, bytes: u128) -> Stage {
        Stage::exchange(1, bytes).leaving_host(self.flows_by_distance(distance), bytes)
    }

    /// The all-reduce by recursive doubling among `members`.
    fn doubling_whole(&self, members: u128, flows: impl Fn(u128) -> u128) -> Vec<Stage> {
        let whole = self.whole;
        let round = Stage::exchange(1, whole).reducing(1).in_all(1 << log_down(members));
        let swap = |exponent: u128| round.leaving_host(flows(1 << exponent), whole);
        let mut swaps: Vec<_> = (0..log_down(members)).map(swap).collect();
        // In place, a lone swap cannot land in the buffer that it sends.
        if let [only] = &mut swaps[..] {
            *only = only.copying(whole);
        }
        let hand_back = self.surplus(members, whole, flows(1));
        [backwards(hand_back.clone(), 1), swaps, hand_back].concat()
    }

    /// The leaders' all-gather by recursive doubling. The first leaders hold a surplus rank's part too.
    fn doubling_parts(&self) -> Vec<Stage> {
        let surplus = self.ranks() - (1 << log_down(self.ranks()));
        let swap = |distance: u128| {
            let bytes = self.run_of(distance + distance.min(surplus));
            Stage::exchange(1, bytes)
                .in_all(self.ranks() - surplus)
                .leaving_host(self.flows_by_bit(distance), bytes)
        };
        (0..log_down(self.ranks())).map(|exponent| swap(1 << exponent)).collect()
    }

    /// Leaders send `bytes` to their surplus ranks, if `members` leaves any.
    fn surplus(&self, members: u128, bytes: u128, flows: u128) -> Vec<Stage> {
        let surplus = members - (1 << log_down(members));
        Vec::from_iter(
            (surplus > 0).then(|| Stage::fan_out(1, bytes).in_all(surplus).leaving_host(flows, bytes)),
        )
    }

    /// The circulant all-gather between hosts, on all rails at once.
    fn along_rails(&self) -> Vec<Stage> {
        let round = |(_, count)| {
            let stage = Stage::exchange(1, self.run_of(count * self.most_rails()));
            Stage { messages: self.most_rails(), ..stage }
                .leaving_host(1, self.run_of(count * self.largest_host()))
        };
        circulant(self.hosts()).map(round).collect()
    }

    /// The ranks of each host swap what their rails carry.
    fn between_rails(&self) -> Stage {
        let carried =
            |size: u128| self.topology.sizes().map(|(other, count)| other.div_ceil(size) * count).sum();
        let bytes = self.topology.sizes().map(|(size, _)| (size - 1) * self.run_of(carried(size)));
        self.within_hosts(bytes.max().unwrap_or(0))
    }

    /// Every rank sends `bytes` in all to the others of its host.
    fn within_hosts(&self, bytes: u128) -> Stage {
        let peers = self.largest_host() - 1;
        Stage { messages: peers, peers, partners: peers, ..Stage::exchange(peers.min(1), bytes) }
    }

    /// The most bytes in `count` parts.
    fn run_of(&self, count: u128) -> u128 {
        (count * self.part).min(self.whole)
    }

    fn ranks(&self) -> u128 {
        self.topology.hosts().len() as u128
    }

    fn hosts(&self) -> u128 {
        self.topology.host_count() as u128
    }

    fn smallest_host(&self) -> u128 {
        self.topology.sizes().next().map_or(1, |(size, _)| size)
    }

    fn largest_host(&self) -> u128 {
        self.topology.sizes().last().map_or(1, |(size, _)| size)
    }

    /// The most rails through one rank.
    fn most_rails(&self) -> u128 {
        self.largest_host().div_ceil(self.smallest_host())
    }

    /// The most ranks that are not on a root's host.
    fn ranks_elsewhere(&self) -> u128 {
        self.ranks() - self.smallest_host()
    }

    /// How many ranks of a host find the rank `distance` ahead on another.
    fn flows_by_distance(&self, distance: u128) -> u128 {
        let most = self.largest_host().min(self.ranks() - self.largest_host());
        if self.topology.is_contiguous() { most.min(distance).min(self.ranks() - distance) } else { most }
    }

    /// How many ranks of a host find the rank whose index differs by the bit `distance` on another.
    fn flows_by_bit(&self, distance: u128) -> u128 {
        let aligned = self.topology.is_contiguous()
            && self.ranks().is_power_of_two()
            && self.topology.sizes().all(|(size, _)| size % (2 * distance) == 0);
        if aligned { 0 } else { self.flows_by_distance(distance) }
    }

    fn flows_to_surplus(&self) -> u128 {
        self.flows_by_distance(1)
    }
}

/// The rounds of the circulant all-gather among `members`: the distance, and the parts that are sent.
fn circulant(members: u128) -> impl Iterator<Item = (u128, u128)> {
    let spans = successors(Some(members), |span| Some(span.div_ceil(2))).take_while(|&span| span > 1);
    spans.map(|span| (span.div_ceil(2), span / 2))
}

/// A broadcast of `bytes` down a binomial tree, as its root sees it.
fn binomial(members: u128, bytes: u128) -> Stage {
    Stage { rounds: log_up(members), hops: log_down(members), ..Stage::fan_out(log_up(members), bytes) }
        .in_all(members - 1)
}

/// A broadcast of `bytes` down a binary tree, as an inner rank sees it, if there is one.
fn binary(members: u128, bytes: u128) -> Stage {
    let depth = log_down(members);
    let received = if depth > 1 { bytes } else { 0 };
    Stage {
        rounds: depth,
        hops: depth,
        relays: depth,
        received,
        ..Stage::fan_out((members - 1).min(2), bytes).in_all(members - 1)
    }
}
