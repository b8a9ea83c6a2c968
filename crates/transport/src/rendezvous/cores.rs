//! The processors that ranks may use, which tells whether they must take turns.

use std::collections::HashMap;

use serde::{Deserialize, Serialize};

/// One bit for each processor; none where the system does not tell.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Cores(Vec<u64>);

impl Cores {
    /// Those of the calling thread.
    #[cfg(target_os = "linux")]
    pub fn allowed() -> Self {
        use rustix::thread::{CpuSet, sched_getaffinity};
        let Ok(allowed) = sched_getaffinity(None) else { return Self::default() };
        let word = |first: usize| (0..64).map(|bit| u64::from(allowed.is_set(first + bit)) << bit).sum();
        Self((0..CpuSet::MAX_CPU).step_by(64).map(word).collect())
    }

    #[cfg(not(target_os = "linux"))]
    pub fn allowed() -> Self {
        Self::default()
    }

    /// How many the ranks of each host have between them. A launcher may have bound each to its own.
    pub fn by_host<'a>(ranks: impl Iterator<Item = (u64, &'a Self)>) -> HashMap<u64, usize> {
        let mut hosts: HashMap<u64, Vec<u64>> = HashMap::new();
        for (host, Self(words)) in ranks.filter(|(_, cores)| !cores.0.is_empty()) {
            let all = hosts.entry(host).or_default();
            all.resize(all.len().max(words.len()), 0);
            all.iter_mut().zip(words).for_each(|(all, word)| *all |= word);
        }
        let count = |words: &[u64]| words.iter().map(|word| word.count_ones() as usize).sum();
        hosts.into_iter().map(|(host, words)| (host, count(&words))).collect()
    }
}

#[test]
fn a_host_has_the_cores_that_any_of_its_ranks_may_use() {
    let ranks = [(7, vec![0b01]), (7, vec![0b11, 0b1]), (8, vec![0b10]), (8, vec![0b10]), (9, vec![])];
    let ranks = ranks.map(|(host, words)| (host, Cores(words)));
    assert_eq!(Cores::by_host(ranks.iter().map(|(host, cores)| (*host, cores))), [(7, 3), (8, 1)].into());
}
