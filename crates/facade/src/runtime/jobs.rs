//! A group's jobs, checked and built once for each distinct call.

use std::{collections::HashMap, sync::Arc};

use allfold_planner::{Planner, Topology, Tuning};
use allfold_transport::Site;
use parking_lot::Mutex;

use super::{Group, Job, Order};
use crate::{Result, profile};

/// A program whose sizes never repeat must not grow without end.
const CACHED_JOBS: usize = 512;

pub(crate) struct Jobs {
    cache: Mutex<Cache>,
}

struct Cache {
    /// Comparing with the last call is much quicker than hashing.
    last: Option<(Order<'static>, Arc<Job>)>,
    all: HashMap<Order<'static>, Arc<Job>>,
    planner: Planner,
}

impl Cache {
    fn new(topology: Topology, tuning: &Tuning) -> Self {
        Self { last: None, all: HashMap::new(), planner: Planner::tuned(topology, tuning) }
    }
}

impl Jobs {
    /// For a group whose members are at `sites`, by position.
    pub fn new(sites: impl Iterator<Item = Site>, tuning: &Tuning) -> Self {
        Self { cache: Mutex::new(Cache::new(profile::topology(sites), tuning)) }
    }

    /// Forgets all jobs, and plans new ones by `tuning`.
    pub fn retune(&self, tuning: &Tuning) {
        let mut cache = self.cache.lock();
        *cache = Cache::new(cache.planner.topology().clone(), tuning);
    }

    #[inline]
    pub fn get(&self, group: &Group, order: &Order) -> Result<Arc<Job>> {
        let mut cache = self.cache.lock();
        match &cache.last {
            Some((last, job)) if last == order => Ok(job.clone()),
            _ => self.look_up(&mut cache, group, order),
        }
    }

    fn look_up(&self, cache: &mut Cache, group: &Group, order: &Order) -> Result<Arc<Job>> {
        let all: &HashMap<Order, _> = &cache.all;
        let job = match all.get(order) {
            Some(job) => job.clone(),
            None => {
                let job = Arc::new(Job::new(group, &cache.planner, order)?);
                if cache.all.len() == CACHED_JOBS {
                    cache.all.clear();
                }
                cache.all.insert(order.to_static(), job.clone());
                job
            }
        };
        // Keeping lists of counts would allocate on every change of call.
        if order.shape.counts.is_none() {
            cache.last = Some((order.to_static(), job.clone()));
        }
        Ok(job)
    }
}

/// A hash that is the same in every build, which the standard library's does not promise.
#[inline]
pub(crate) fn digest(seed: u64, words: impl IntoIterator<Item = u64>) -> u64 {
    // Each step is SplitMix64's.
    words.into_iter().fold(seed, |state, word| {
        let mixed = (state ^ word).wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (mixed ^ (mixed >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ (mixed >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        mixed ^ (mixed >> 31)
    })
}
