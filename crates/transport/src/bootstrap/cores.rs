//! The processors that ranks may use, which tells whether they must take turns.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use serde::{Deserialize, Serialize};

/// Empty where the system does not tell.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Cores {
    /// One bit for each processor that the rank may run on.
    pub allowed: Vec<u64>,
    /// Its control group, and how many cores' worth of time that may take.
    pub quota: (u64, usize),
}

impl Cores {
    /// Those of the calling thread.
    #[cfg(target_os = "linux")]
    pub fn allowed() -> Self {
        use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

        use crate::control::host;

        let Ok(set) = sched_getaffinity(None) else { return Self::default() };
        let word = |first: usize| (0..64).map(|bit| u64::from(set.is_set(first + bit)) << bit).sum();
        let allowed = (0..CpuSet::MAX_CPU).step_by(64).map(word).collect();
        // The standard library gives the lesser of quota and affinity, so a thread that is unbound asks.
        let ask = || {
            let mut all = CpuSet::new();
            (0..CpuSet::MAX_CPU).for_each(|core| all.set(core));
            sched_setaffinity(None, &all).ok()?;
            std::thread::available_parallelism().ok()
        };
        let quota = std::thread::Builder::new().spawn(ask).ok().and_then(|thread| thread.join().ok()?);
        let group = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
        let group = host::hash(&format!("{group} {:?}", host::namespace("cgroup")));
        Self { allowed, quota: (group, quota.map_or(CpuSet::MAX_CPU, usize::from)) }
    }

    #[cfg(not(target_os = "linux"))]
    pub fn allowed() -> Self {
        Self::default()
    }

    /// How many the ranks of each host have between them. A launcher may have bound each to its own.
    pub fn by_host<'a>(ranks: impl Iterator<Item = (u64, &'a Self)>) -> HashMap<u64, usize> {
        let mut hosts: HashMap<u64, (BTreeMap<usize, u64>, BTreeSet<_>)> = HashMap::new();
        for (host, cores) in ranks.filter(|(_, cores)| !cores.allowed.is_empty()) {
            let (words, quotas) = hosts.entry(host).or_default();
            cores.allowed.iter().enumerate().for_each(|(at, word)| *words.entry(at).or_default() |= word);
            quotas.insert(cores.quota);
        }
        let counts = hosts.into_iter().map(|(host, (words, quotas))| {
            let allowed: usize = words.values().map(|word| word.count_ones() as usize).sum();
            (host, allowed.min(quotas.iter().map(|quota| quota.1).fold(0, usize::saturating_add)))
        });
        counts.collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn by_host<const N: usize>(ranks: [(u64, Vec<u64>, (u64, usize)); N]) -> HashMap<u64, usize> {
        let ranks = ranks.map(|(host, allowed, quota)| (host, Cores { allowed, quota }));
        Cores::by_host(ranks.iter().map(|(host, cores)| (*host, cores)))
    }

    #[test]
    fn a_host_has_the_cores_that_any_of_its_ranks_may_use() {
        let ranks = [(7, vec![0b01]), (7, vec![0b11, 0b1]), (8, vec![0b10]), (8, vec![0b10]), (9, vec![])];
        assert_eq!(by_host(ranks.map(|(host, words)| (host, words, (0, 128)))), [(7, 3), (8, 1)].into());
    }

    #[test]
    fn each_control_group_counts_for_its_quota_once() {
        let sixty_four = |host, group| (host, vec![u64::MAX], (group, 2));
        let ranks = [sixty_four(7, 1), sixty_four(7, 1), sixty_four(8, 1), sixty_four(8, 2)];
        assert_eq!(by_host(ranks), [(7, 2), (8, 4)].into());
    }
}
