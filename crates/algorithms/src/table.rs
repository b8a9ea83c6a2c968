//! The one table of what each algorithm serves, and under which conditions.
//!
//! Nothing here looks at a rank's position or at `in_place`, so all ranks get the same answers.

use crate::{
    Algorithm, Call,
    Collective::{self, *},
    Counts, Method, Scaling,
    hosts::{Hosts, host_count},
};

/// The most rings that can share a call.
pub const MAX_CHANNELS: usize = 64;

struct Row {
    algorithm: Algorithm,
    serves: &'static [Collective],
    /// Where it has a second form, for long buffers.
    bulk_form: &'static [Collective],
    /// Where it can run on several channels.
    channels: &'static [Collective],
    /// Whether it does with counts that only each pair of ranks knows.
    per_pair: bool,
    /// Whether, with three ranks or more, it reduces each element by one step in rank order.
    folds_once: fn(&Call, Method, &[usize]) -> bool,
}

const fn row(algorithm: Algorithm, serves: &'static [Collective]) -> Row {
    Row { algorithm, serves, bulk_form: &[], channels: &[], per_pair: false, folds_once: |_, _, _| false }
}

/// Among equally fast algorithms, the planner takes the first.
const TABLE: &[Row] = &[
    Row {
        bulk_form: &[AllReduce, Reduce],
        per_pair: true,
        folds_once: |_, _, _| true,
        ..row(Algorithm::Direct, Collective::ALL)
    },
    Row {
        channels: &[AllReduce, ReduceScatter, AllGather, AllGatherV],
        ..row(
            Algorithm::Ring,
            &[AllReduce, Reduce, ReduceScatter, Broadcast, AllGather, AllGatherV, Scan, ExclusiveScan],
        )
    },
    Row {
        per_pair: true,
        folds_once: |call, _, _| call.reproducible,
        ..row(Algorithm::Pairwise, &[AllReduce, ReduceScatter, AllGather, AllGatherV, AllToAll])
    },
    row(Algorithm::RecursiveDoubling, &[AllReduce, AllGather, AllGatherV, Scan, ExclusiveScan]),
    row(Algorithm::RecursiveHalving, &[AllReduce, ReduceScatter]),
    row(Algorithm::Circulant, &[AllReduce, ReduceScatter, AllGather, AllGatherV]),
    Row {
        bulk_form: &[AllReduce, Reduce, Broadcast],
        // A binary tree of three is a root that folds its two leaves.
        folds_once: |_, method, hosts| method.bulk && hosts.len() == 3,
        ..row(Algorithm::Tree, &[AllReduce, Reduce, Broadcast, Gather, Scatter])
    },
    Row {
        bulk_form: &[AllReduce, Broadcast],
        folds_once: |_, _, hosts| host_count(hosts) == 1,
        ..row(Algorithm::Hierarchical, &[AllReduce, ReduceScatter, Broadcast, AllGather, AllGatherV])
    },
    row(Algorithm::Bruck, &[AllGather, AllGatherV, AllToAll]),
    row(Algorithm::Broadcast, &[AllGather, AllGatherV]),
    row(Algorithm::Dissemination, &[Barrier]),
];

fn row_of(algorithm: Algorithm) -> &'static Row {
    TABLE.iter().find(|row| row.algorithm == algorithm).expect("the table has every algorithm")
}

/// A method that cannot carry out a call. The message says why, and what can.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct NotApplicable(String);

impl Collective {
    /// Whether it combines the ranks' values, and does not only move them.
    pub fn reduces(self) -> bool {
        matches!(self, AllReduce | Reduce | ReduceScatter) || self.is_scan()
    }

    /// Whether its count is that of the whole buffer, and not of one rank's block.
    #[doc(hidden)]
    pub fn counts_whole_buffer(self) -> bool {
        matches!(self, AllReduce | Reduce | Broadcast) || self.is_scan()
    }

    /// Whether it is one of the two scans.
    #[doc(hidden)]
    pub fn is_scan(self) -> bool {
        matches!(self, Scan | ExclusiveScan)
    }
}

impl Method {
    /// Every method that applies to `call` among members on `hosts`, with `channels` for those
    /// that can use them. There is always one.
    ///
    /// # Errors
    ///
    /// If `channels` is 0 or above [`MAX_CHANNELS`].
    pub fn all_for(call: &Call, hosts: &[usize], channels: usize) -> Result<Vec<Self>, NotApplicable> {
        if !(1..=MAX_CHANNELS).contains(&channels) {
            return Err(NotApplicable(format!("a call takes 1 to {MAX_CHANNELS} channels, not {channels}")));
        }
        let forms = |row: &Row| [false, true].map(|bulk| Self { algorithm: row.algorithm, bulk, channels });
        let mut methods: Vec<_> = TABLE.iter().flat_map(forms).map(|method| method.fitted_to(call)).collect();
        methods.dedup();
        methods.retain(|method| method.obstacle(call, hosts).is_none());
        Ok(methods)
    }

    /// This method, without the settings that its algorithm does not have for `call`.
    ///
    /// # Errors
    ///
    /// If it does not apply to `call` among members on `hosts`.
    pub fn validated(self, call: &Call, hosts: &[usize]) -> Result<Self, NotApplicable> {
        let method = self.fitted_to(call);
        let obstacle = method.obstacle(call, hosts);
        if obstacle.is_none() && (1..=MAX_CHANNELS).contains(&method.channels) {
            return Ok(method);
        }
        let others = Self::all_for(call, hosts, method.channels)?;
        let mut names: Vec<_> = others.iter().map(|other| other.algorithm.to_string()).collect();
        names.dedup();
        Err(NotApplicable(format!(
            "the algorithm {} does not apply to {}{}; those that do are {}",
            self.algorithm,
            call.collective,
            obstacle.unwrap_or_default(),
            names.join(", ")
        )))
    }

    /// The number of parts that it cuts the data of `call` into. Each part is one block a channel.
    pub fn parts(self, call: &Call, hosts: &[usize]) -> usize {
        match (call.collective, self.algorithm, self.bulk) {
            (AllReduce, Algorithm::Direct | Algorithm::Hierarchical, false) => 1,
            (AllReduce, Algorithm::RecursiveDoubling | Algorithm::Tree, _) => 1,
            (Reduce, Algorithm::Direct, true) => hosts.len(),
            (Broadcast, Algorithm::Hierarchical, true) => Hosts::new(hosts).largest(),
            (Reduce | Broadcast | Scan | ExclusiveScan, ..) => 1,
            _ => hosts.len(),
        }
    }

    /// Whether its schedules for `call` start by scaling each rank's share.
    pub fn scales(self, call: &Call, hosts: &[usize]) -> bool {
        call.collective.reduces()
            && match call.scaling {
                Scaling::Never => false,
                Scaling::Always => true,
                Scaling::IfPartial => !call.collective.is_scan() && !self.folds_once(call, hosts),
            }
    }

    /// Whether more than one rank computes the same result of `call`.
    pub fn is_redundant(self, call: &Call, hosts: &[usize]) -> bool {
        call.collective == AllReduce
            && match self.algorithm {
                Algorithm::Direct => !self.bulk && hosts.len() > 1,
                Algorithm::RecursiveDoubling => hosts.len() > 1,
                Algorithm::Hierarchical => !self.bulk && host_count(hosts) > 1,
                _ => false,
            }
    }

    fn folds_once(self, call: &Call, hosts: &[usize]) -> bool {
        hosts.len() <= 2 || (row_of(self.algorithm).folds_once)(call, self, hosts)
    }

    fn fitted_to(self, call: &Call) -> Self {
        let row = row_of(self.algorithm);
        Self {
            bulk: self.bulk && row.bulk_form.contains(&call.collective),
            channels: if row.channels.contains(&call.collective) { self.channels } else { 1 },
            ..self
        }
    }

    /// What rules this method out, as words to follow the collective's name.
    fn obstacle(self, call: &Call, hosts: &[usize]) -> Option<&'static str> {
        let row = row_of(self.algorithm);
        if !row.serves.contains(&call.collective) {
            Some("")
        } else if matches!(call.counts, Counts::PerPair { .. }) && !row.per_pair {
            Some(" with counts for each pair of ranks")
        } else if call.reproducible && call.collective.reduces() && !self.folds_once(call, hosts) {
            Some(" in reproducible mode, as it does not fold in rank order")
        } else {
            None
        }
    }
}
