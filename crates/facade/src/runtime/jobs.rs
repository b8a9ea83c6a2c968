//! A group's jobs, checked and built once for each distinct call.

use std::{collections::HashMap, sync::Arc};

use allfold_algorithms::Collective;
use allfold_planner::{Planner, Topology, Tuning};
use allfold_transport::Site;
use parking_lot::Mutex;

use super::{Group, Job, Order, Shape};
use crate::{Result, profile};

/// A program whose sizes never repeat must not grow without end.
const CACHED_JOBS: usize = 512;

pub(crate) struct Jobs {
    cache: Mutex<Cache>,
}

struct Cache {
    /// Comparing with the last call is much quicker than hashing.
    last: Option<Last>,
    all: HashMap<(Shape<'static>, Order), Arc<Job>>,
    planner: Planner,
}

/// A call with no list of counts, and its job.
struct Last {
    collective: Collective,
    root: usize,
    order: Order,
    job: Arc<Job>,
}

impl Cache {
    fn new(topology: Topology, tuning: &Tuning) -> Self {
        Self { last: None, all: HashMap::new(), planner: Planner::tuned(topology, tuning) }
    }

    #[inline(never)]
    fn look_up(&mut self, group: &Group, shape: &Shape, order: Order) -> Result<Arc<Job>> {
        let all: &HashMap<(Shape, Order), _> = &self.all;
        let job = match all.get(&(shape.borrowed(), order)) {
            Some(job) => job.clone(),
            None => {
                let job = Arc::new(Job::new(group, &self.planner, shape, &order)?);
                if self.all.len() == CACHED_JOBS {
                    self.all.clear();
                }
                self.all.insert((shape.to_static(), order), job.clone());
                job
            }
        };
        if shape.counts.is_none() {
            self.last =
                Some(Last { collective: shape.collective, root: shape.root, order, job: job.clone() });
        }
        Ok(job)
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

    #[inline(always)]
    pub fn get(&self, group: &Group, shape: &Shape, order: &Order) -> Result<Arc<Job>> {
        let mut cache = self.cache.lock();
        if let Some(last) = &cache.last
            && shape.counts.is_none()
            && (last.collective, last.root) == (shape.collective, shape.root)
            && last.order == *order
        {
            return Ok(last.job.clone());
        }
        cache.look_up(group, shape, *order)
    }
}
