//! A group's plans, checked and built once for each distinct call.

use std::{collections::HashMap, sync::Arc};

use allfold_algorithms::Collective;
use allfold_planner::{Planner, Topology, Tuning};
use allfold_transport::Site;
use parking_lot::Mutex;

use crate::{CachedPlan, Group, PlanKey, Shape};
use crate::{Result, profile};

/// A program whose sizes never repeat must not grow without end.
const CACHED_PLANS: usize = 512;

pub struct PlanCache {
    cache: Mutex<Cache>,
}

struct Cache {
    /// Comparing with the last call is much quicker than hashing.
    last: Option<Last>,
    all: HashMap<(Shape<'static>, PlanKey), Arc<CachedPlan>>,
    planner: Planner,
}

/// A call with no list of counts, and its plan.
struct Last {
    collective: Collective,
    root: usize,
    key: PlanKey,
    plan: Arc<CachedPlan>,
}

impl Cache {
    fn new(topology: Topology, tuning: &Tuning) -> Self {
        Self { last: None, all: HashMap::new(), planner: Planner::tuned(topology, tuning) }
    }

    #[inline(never)]
    fn look_up(&mut self, group: &Group, shape: &Shape, key: PlanKey) -> Result<Arc<CachedPlan>> {
        let all: &HashMap<(Shape, PlanKey), _> = &self.all;
        let plan = match all.get(&(shape.borrowed(), key)) {
            Some(plan) => plan.clone(),
            None => {
                let plan = Arc::new(CachedPlan::new(group, &self.planner, shape, &key)?);
                if self.all.len() == CACHED_PLANS {
                    self.all.clear();
                }
                self.all.insert((shape.to_static(), key), plan.clone());
                plan
            }
        };
        if shape.counts.is_none() {
            self.last =
                Some(Last { collective: shape.collective, root: shape.root, key, plan: plan.clone() });
        }
        Ok(plan)
    }
}

impl PlanCache {
    /// For a group whose members are at `sites`, by position.
    pub fn new(sites: impl Iterator<Item = Site>, tuning: &Tuning) -> Self {
        Self { cache: Mutex::new(Cache::new(profile::topology(sites), tuning)) }
    }

    /// Forgets all plans, and plans new ones by `tuning`.
    pub fn retune(&self, tuning: &Tuning) {
        let mut cache = self.cache.lock();
        *cache = Cache::new(cache.planner.topology().clone(), tuning);
    }

    #[inline(always)]
    pub fn get(&self, group: &Group, shape: &Shape, key: &PlanKey) -> Result<Arc<CachedPlan>> {
        let mut cache = self.cache.lock();
        if let Some(last) = &cache.last
            && shape.counts.is_none()
            && (last.collective, last.root) == (shape.collective, shape.root)
            && last.key == *key
        {
            return Ok(last.plan.clone());
        }
        cache.look_up(group, shape, *key)
    }
}
