//! A group's plans, checked and built once for each distinct call.

use std::{collections::HashMap, sync::Arc};

use allfold_algorithms::Collective;
use allfold_planner::{Buffers, Overrides, Planner, Tuning};

use crate::{
    Descriptor, Options, Result,
    plan::{CachedPlan, Context, PlanKey},
    profile::topology,
    shape::Shape,
    signature::Signature,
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
    /// The calls for which all ranks have agreed on their plans for GPUs. It is the same on every rank.
    agreed: HashMap<(Signature, Overrides), Buffers>,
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
                let plan = Arc::new(CachedPlan::new(context, self.planner(context), shape, &key)?);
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

    fn planner(&mut self, context: Context) -> &Planner {
        self.planner.get_or_insert_with(|| planner(context, &context.engine.settings.tuning))
    }

    /// What the ranks have agreed to plan `plan`'s call for, if they have in an earlier one.
    pub fn agreed(&self, plan: &CachedPlan, options: &Options) -> Option<Buffers> {
        self.agreed.get(&(plan.signature, options.overrides)).copied()
    }

    /// The plan for `buffers` in place of `plan`, which every rank now takes.
    pub fn agree<'a>(
        &mut self,
        context: Context,
        plan: &'a CachedPlan,
        call: &Descriptor,
        buffers: Buffers,
    ) -> Result<&'a CachedPlan> {
        let place = &plan.others[buffers as usize];
        let other = match place.get() {
            Some(made) => made,
            None => {
                let planner = self.planner(context).with_buffers(buffers);
                let made = CachedPlan::new(context, &planner, call.shape, &PlanKey::of(call))?;
                place.get_or_init(|| Box::new(made))
            }
        };
        if other.is_lasting
            && self.agreed.insert((plan.signature, call.options.overrides), buffers).is_none()
            && self.agreed.len() > CACHED_PLANS
        {
            self.agreed.clear();
        }
        Ok(other)
    }
}

fn planner(context: Context, tuning: &Tuning) -> Planner {
    Planner::tuned(topology(context.engine.sites(&context.health.members)), tuning)
}
