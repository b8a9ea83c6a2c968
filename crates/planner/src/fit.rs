//! Finds the costs under which the model best predicts measured times.

use std::time::Duration;

use allfold_algorithms::{Call, Method};

use crate::{LinkClass, LinkProfile, Planner, Profile, Topology, profile::MAX_COST};

/// The penalty for moving a cost, so that one that no sample depends on keeps its first value.
const REGULARISATION: f64 = 0.01;
/// Errors beyond this logarithm count in proportion and not squared, so that a disturbed time does little harm.
const OUTLIER: f64 = 0.2;
/// The factors by which costs are moved, from coarse to fine.
const STEPS: [f64; 6] = [4.0, 2.0, 1.4, 1.15, 1.05, 1.02];
const MAX_SWEEPS_PER_STEP: usize = 12;

const COSTS: [fn(&mut LinkProfile) -> &mut u64; 5] = [
    |link| &mut link.latency_ns,
    |link| &mut link.overhead_ns,
    |link| &mut link.switch_ns,
    |link| &mut link.bytes_per_us,
    |link| &mut link.reduce_bytes_per_us,
];

/// The measured time of one method for one call.
#[derive(Clone, Debug)]
pub struct Sample<'a> {
    /// The group that made the call.
    pub topology: &'a Topology,
    /// The call.
    pub call: Call<'a>,
    /// The size of its elements.
    pub element_bytes: usize,
    /// What carried it out.
    pub method: Method,
    /// How long that took.
    pub time: Duration,
}

/// Costs that fit some samples.
#[derive(Clone, Copy, Debug)]
pub struct Fit {
    /// The costs.
    pub profile: Profile,
    /// The median of the larger of prediction and measurement over the smaller; 1 is perfect.
    pub typical_ratio: f64,
}

/// Moves the latencies, overheads and rates of `start` until they predict `samples` as well as they can.
/// Samples of different groups and jobs can be mixed.
pub fn fit(start: Profile, samples: &[Sample]) -> Fit {
    let classes = [LinkClass::SharedMemory, LinkClass::Network];
    let costs: Vec<_> = classes.into_iter().flat_map(|class| COSTS.map(|cost| (class, cost))).collect();
    let loss = |profile: Profile| {
        let value = |mut profile: Profile, index: usize| {
            let (class, cost) = costs[index];
            (*cost(profile.link_mut(class))).max(1) as f64
        };
        let drift = (0..costs.len()).map(|index| (value(profile, index) / value(start, index)).ln().powi(2));
        let misses = errors(profile, samples).map(|error| error.hypot(OUTLIER));
        misses.sum::<f64>() + REGULARISATION * drift.sum::<f64>()
    };
    // Two costs often stand in for each other, and then only trading one for the other gets anywhere.
    let pairs = (0..costs.len()).flat_map(|first| (0..=first).map(move |second| (first, second)));
    let pairs: Vec<_> = pairs.filter(|&(first, second)| costs[first].0 == costs[second].0).collect();

    let (mut best, mut least) = (start, loss(start));
    for step in STEPS {
        for _ in 0..MAX_SWEEPS_PER_STEP {
            let before = least;
            for &(first, second) in &pairs {
                for factors in
                    [[step, step], [step, 1.0 / step], [1.0 / step, step], [1.0 / step, 1.0 / step]]
                {
                    let mut trial = best;
                    for (index, factor) in [first, second].into_iter().zip(factors) {
                        let (class, cost) = costs[index];
                        let cost = cost(trial.link_mut(class));
                        *cost = ((*cost as f64 * factor).round() as u64).clamp(1, MAX_COST);
                    }
                    let loss = loss(trial);
                    if loss < least {
                        (best, least) = (trial, loss);
                    }
                }
            }
            if least == before {
                break;
            }
        }
    }
    let mut errors: Vec<_> = errors(best, samples).map(f64::abs).collect();
    errors.sort_by(f64::total_cmp);
    Fit { profile: best, typical_ratio: errors.get(errors.len() / 2).map_or(1.0, |error| error.exp()) }
}

/// The logarithm of each prediction over its measurement.
fn errors<'a>(profile: Profile, samples: &'a [Sample]) -> impl Iterator<Item = f64> + 'a {
    let nanoseconds = |time: Duration| time.as_nanos().max(1) as f64;
    samples.chunk_by(|a, b| std::ptr::eq(a.topology, b.topology)).flat_map(move |samples| {
        let planner = Planner::new(samples[0].topology.clone(), profile);
        samples.iter().map(move |sample| {
            let predicted = planner.price(&sample.call, sample.element_bytes, sample.method, None).time;
            (nanoseconds(predicted) / nanoseconds(sample.time)).ln()
        })
    })
}
