//! A group's plans, checked and built once for each distinct call.

use std::{collections::HashMap, sync::Arc};

use allfold_algorithms::Collective;
use allfold_planner::{Planner, Tuning};

use crate::{
    Result,
    plan::{CachedPlan, Context, PlanKey},
    profile::topology,
    shape::Shape,
};

/// A program whose sizes never repeat must not grow without end.
const CACHED_PLANS: usize = 512;

#[derive(Default)]
pub(crate) struct PlanCache {
    /// Comparing with the last call is much quicker than hashing.
    last: Option<Last>,
    all: HashMap<(Shape<'static>, PlanKey), Arc<CachedPlan>>,
    /// Made by the first collective, since it takes memory for every member.
    planner: Option<Planner>,
}

/// A call with no list of counts, and its plan.
struct Last {
    collective: Collective,
    root: usize,
    key: PlanKey,
    plan: Arc<CachedPlan>,
}

impl PlanCache {
    /// An empty cache that plans by `tuning`.
    pub fn tuned(context: Context, tuning: &Tuning) -> Self {
        Self { planner: Some(planner(context, tuning)), ..Self::default() }
    }

    /// The plan of the last call, if this one is the same.
    #[inline(always)]
    pub fn last(&self, shape: &Shape, key: &PlanKey) -> Option<&Arc<CachedPlan>> {
        let last = self.last.as_ref().filter(|_| shape.counts.is_none())?;
        ((last.collective, last.root) == (shape.collective, shape.root) && last.key == *key)
            .then_some(&last.plan)
    }

    #[inline(never)]
    pub fn look_up(&mut self, context: Context, shape: &Shape, key: PlanKey) -> Result<Arc<CachedPlan>> {
        let all: &HashMap<(Shape, PlanKey), _> = &self.all;
        let plan = match all.get(&(shape.borrowed(), key)) {
            Some(plan) => plan.clone(),
            None => {
                let planner =
                    self.planner.get_or_insert_with(|| planner(context, &context.engine.settings.tuning));
                let plan = Arc::new(CachedPlan::new(context, planner, shape, &key)?);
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

fn planner(context: Context, tuning: &Tuning) -> Planner {
    Planner::tuned(topology(context.engine.sites(&context.health.members)), tuning)
}
