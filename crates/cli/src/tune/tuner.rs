//! What is measured, and the profile that follows from it.

use std::{iter::successors, time::Duration};

use allfold::{
    Collective::{self, AllGather, AllGatherV, AllReduce, Barrier},
    Communicator,
};
use allfold_algorithms::{Call, Counts, Method};
use allfold_planner::{
    ByteSize, Cluster, Fit, Form, Overrides, Planner, Profile, Rules, Sample, Topology, Tuning, fit,
};
use anyhow::Result;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

use super::{
    Args,
    timer::{Timer, Timing, Variant},
};
use crate::plan::equal_call;

const ELEMENT_BYTES: usize = size_of::<f32>();
const SMALLEST_BYTES: usize = 16;
/// From one size to the next. A rule starts half way between, at half its size.
const SIZE_FACTOR: usize = 4;
/// A method that is predicted to be this many times slower than the best, and slow, is not tried.
const MAX_SLOWDOWN: u32 = 10;
const SLOW: Duration = Duration::from_millis(1);

const SEGMENT_BYTES: [usize; 4] = [16 << 10, 64 << 10, 256 << 10, 1 << 20];
const LANES: [usize; 4] = [1, 2, 4, 8];

/// The times of the methods of one call.
struct Comparison {
    call: Call<'static>,
    bytes: usize,
    times: Vec<(Method, Timing)>,
}

/// All that was measured.
pub struct Measurements {
    cluster: Cluster,
    /// The built-in costs, with the fastest segments and lanes.
    start: Profile,
    /// The whole job, then rank 0's host if that has links of its own.
    groups: Vec<(Topology, Vec<Comparison>)>,
}

/// Takes the measurements. All ranks run it together.
pub struct Tuner {
    timer: Timer,
    sizes: Vec<usize>,
    profile: Profile,
    bar: ProgressBar,
}

impl Tuner {
    pub fn run(args: &Args, world: &Communicator) -> Result<Measurements> {
        let (topology, cluster) = world.surroundings();
        let smaller = |size: &usize| Some(size / SIZE_FACTOR).filter(|&size| size >= SMALLEST_BYTES);
        let mut sizes: Vec<_> = successors(Some(args.max_size), smaller).collect();
        sizes.reverse();
        // All-gather-v takes the rules of all-gather.
        let measured =
            |&collective: &Collective| if collective == AllGatherV { AllGather } else { collective };
        let asked = if args.collectives.is_empty() { Collective::ALL } else { &args.collectives };
        let is_asked = |&collective: &Collective| {
            collective == AllReduce || asked.iter().map(measured).any(|asked| asked == collective)
        };
        let collectives: Vec<_> = Collective::ALL.iter().copied().filter(is_asked).collect();

        let first_host: Vec<_> =
            (0..world.world_size()).filter(|&rank| topology.hosts()[rank] == 0).collect();
        let has_own_links = topology.slowest() != topology.within_host() && first_host.len() > 1;
        let host =
            (has_own_links && first_host.contains(&world.rank())).then(|| world.group("host", &first_host));
        let host = host.transpose()?;

        let bar = if world.rank() == 0 { ProgressBar::no_length() } else { ProgressBar::hidden() };
        let style = ProgressStyle::with_template("{msg:28} {wide_bar} {percent:>3}% {elapsed}")?;
        let mut tuner = Self {
            timer: Timer::new(args.max_size / ELEMENT_BYTES, args.rounds.get())?,
            sizes,
            profile: Profile::default(),
            bar: bar.with_style(style).with_finish(ProgressFinish::AndClear),
        };
        let calls = |group: &Communicator, collectives| tuner.calls(group.world_size(), collectives).len();
        let host_steps = host.as_ref().map_or(0, |host| 1 + calls(host, &[AllReduce]));
        tuner.bar.set_length((1 + calls(world, &collectives) + host_steps) as u64);

        let mut groups = Vec::new();
        if let Some(host) = &host {
            tuner.find_window(host)?;
            groups.push(tuner.comparisons(host, &[AllReduce])?);
        }
        // Only the slowest links' segments and lanes are used from here on, so the ranks still agree.
        tuner.find_window(world)?;
        groups.insert(0, tuner.comparisons(world, &collectives)?);
        Ok(Measurements { cluster, start: tuner.profile, groups })
    }

    /// Each call to measure, with the bytes of its whole array.
    fn calls(&self, ranks: usize, collectives: &[Collective]) -> Vec<(Call<'static>, usize)> {
        let at_each_size = |&collective| {
            self.sizes.iter().map(move |&size| equal_call(collective, size, ELEMENT_BYTES, ranks))
        };
        let mut calls: Vec<_> = collectives.iter().flat_map(at_each_size).collect();
        calls.retain(|(call, bytes)| *bytes > 0 || call.collective == Barrier);
        calls.dedup();
        calls
    }

    /// Finds the segments and lanes that make the largest all-reduce fastest.
    fn find_window(&mut self, group: &Communicator) -> Result<()> {
        self.bar.set_message("segments and lanes");
        let (topology, _) = group.surroundings();
        let largest = self.sizes[self.sizes.len() - 1];
        let (call, _) = equal_call(AllReduce, largest, ELEMENT_BYTES, group.world_size());
        let choose = |profile, overrides| {
            Planner::new(topology.clone(), profile).choose(&call, ELEMENT_BYTES, overrides)
        };
        let form = choose(Profile::default(), Overrides::default())?.method.into();
        let class = topology.slowest();

        let mut variants = vec![Variant { form, profile: self.profile }];
        for (segment_bytes, lanes) in
            SEGMENT_BYTES.into_iter().flat_map(|bytes| LANES.map(|lanes| (bytes, lanes)))
        {
            // A window that this call cannot fill says nothing of longer ones.
            if segment_bytes * lanes * group.world_size() <= largest {
                let mut profile = self.profile;
                let link = profile.link_mut(class);
                (link.segment_bytes, link.lanes) = (segment_bytes, lanes);
                variants.push(Variant { form, profile });
            }
        }
        let times = self.timer.compare(group, AllReduce, largest / ELEMENT_BYTES, &variants)?;
        let fastest = (0..variants.len()).min_by_key(|&variant| times[variant].median).unwrap_or(0);
        if times[0].clearly_loses_to(times[fastest]) {
            self.profile = variants[fastest].profile;
        }
        self.bar.inc(1);
        Ok(())
    }

    fn comparisons(
        &mut self,
        group: &Communicator,
        collectives: &[Collective],
    ) -> Result<(Topology, Vec<Comparison>)> {
        let (topology, _) = group.surroundings();
        let planner = Planner::new(topology.clone(), self.profile);
        let mut comparisons = Vec::new();
        for (call, bytes) in self.calls(group.world_size(), collectives) {
            self.bar.set_message(format!("{} of {}", call.collective, ByteSize(bytes as u64)));
            let candidates = planner.candidates(&call, ELEMENT_BYTES);
            let limit = candidates[0].time.saturating_mul(MAX_SLOWDOWN).max(SLOW);
            let worth_trying = candidates.iter().filter(|candidate| candidate.time <= limit);
            let methods: Vec<_> = worth_trying.map(|candidate| candidate.choice.method).collect();
            let variant = |&method: &Method| Variant { form: method.into(), profile: self.profile };
            let variants: Vec<_> = methods.iter().map(variant).collect();
            let Counts::Equal(count) = call.counts else { unreachable!("the blocks are equal") };
            let times = self.timer.compare(group, call.collective, count, &variants)?;
            comparisons.push(Comparison { call, bytes, times: methods.into_iter().zip(times).collect() });
            self.bar.inc(1);
        }
        Ok((topology, comparisons))
    }
}

impl Measurements {
    /// The costs that best predict the all-reduces. Those are in place and wait for every rank, so
    /// their times hold no copy that the model leaves out, and no overlap of one call with the next.
    pub fn fit(&self) -> Fit {
        let mut samples = Vec::new();
        for (topology, comparisons) in &self.groups {
            for Comparison { call, times, .. } in
                comparisons.iter().filter(|comparison| comparison.call.collective == AllReduce)
            {
                let sample = |&(method, Timing { median: time, .. })| Sample {
                    topology,
                    call: call.clone(),
                    element_bytes: ELEMENT_BYTES,
                    method,
                    time,
                };
                samples.extend(times.iter().map(sample));
            }
        }
        fit(self.start, &samples)
    }

    /// A profile with these costs, and a rule wherever they would choose clearly worse than was measured.
    pub fn tuning(&self, profile: Profile) -> Tuning {
        let (topology, comparisons) = &self.groups[0];
        let planner = Planner::new(topology.clone(), profile);
        let mut all_rules = Vec::new();
        for comparisons in comparisons.chunk_by(|a, b| a.call.collective == b.call.collective) {
            let (collective, rules) = (comparisons[0].call.collective, rules(&planner, comparisons));
            if !rules.is_empty() {
                all_rules.push((collective, rules.clone()));
                all_rules.extend((collective == AllGather).then_some((AllGatherV, rules)));
            }
        }
        Tuning { cluster: self.cluster.clone(), profile, rules: all_rules }
    }
}

/// The rules for the comparisons of one collective, from the smallest size up.
fn rules(planner: &Planner, comparisons: &[Comparison]) -> Rules {
    let (mut rules, mut current) = (Rules::new(), None);
    for (index, Comparison { call, bytes, times }) in comparisons.iter().enumerate() {
        let Some(&(fastest, least)) = times.iter().min_by_key(|(_, time)| time.median) else { continue };
        let is_good = |form| {
            times.iter().any(|&(method, time)| form == Form::from(method) && !time.clearly_loses_to(least))
        };
        let predicted = planner.candidates(call, ELEMENT_BYTES)[0].choice.method;
        let wanted = match current {
            _ if is_good(predicted.into()) => None,
            Some(form) if is_good(form) => current,
            _ => Some(fastest.into()),
        };
        if wanted != current {
            rules.insert(if index == 0 { 0 } else { (bytes / SIZE_FACTOR.isqrt()) as u64 }, wanted);
            current = wanted;
        }
    }
    rules
}

#[cfg(test)]
mod tests {
    use allfold::Algorithm::{self, Direct, Pairwise};
    use allfold_planner::LinkClass;

    use super::*;

    #[test]
    fn rules_cover_only_the_sizes_where_the_prediction_clearly_lost() {
        let planner = Planner::new(Topology::cluster(&[4], LinkClass::SharedMemory), Profile::default());
        let method = |algorithm| Method { algorithm, bulk: false, channels: 1 };
        let timing = |best, median| Timing {
            best: Duration::from_micros(best),
            median: Duration::from_micros(median),
        };
        let comparison = |bytes, direct| {
            let (call, bytes) = equal_call(Collective::AllToAll, bytes, ELEMENT_BYTES, 4);
            assert_eq!(planner.candidates(&call, ELEMENT_BYTES)[0].choice.method, method(Direct));
            Comparison {
                call,
                bytes,
                times: vec![(method(Direct), direct), (method(Pairwise), timing(95, 100))],
            }
        };
        let (close, noisy, slow) = (timing(105, 105), timing(100, 300), timing(120, 150));
        let comparisons = [
            comparison(64, close),
            comparison(256, noisy),
            comparison(1024, slow),
            comparison(4096, slow),
            comparison(16384, close),
        ];
        let found: Vec<(u64, Option<Algorithm>)> = rules(&planner, &comparisons)
            .into_iter()
            .map(|(bytes, form)| (bytes, form.map(|form| form.algorithm)))
            .collect();
        assert_eq!(found, [(512, Some(Pairwise)), (8192, None)]);
    }
}
