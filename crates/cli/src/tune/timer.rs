//! Times several ways to make one call, in turns, so that a drifting machine treats them alike.

use std::time::{Duration, Instant};

use allfold::{Collective, Communicator, Host, ReduceOp};
use allfold_planner::{Form, Profile, Tuning};
use anyhow::{Context, Result, bail};

/// How long a batch of calls should take.
const BATCH_SECONDS: f64 = 0.002;
const MAX_CALLS_PER_BATCH: f64 = 1000.0;
const NOISE_FACTOR: f64 = 1.1;

/// An algorithm, with the segments and lanes that it runs in.
#[derive(Clone, Copy)]
pub struct Variant {
    pub form: Form,
    pub profile: Profile,
}

/// A call's time on the slowest rank, over the rounds.
#[derive(Clone, Copy)]
pub struct Timing {
    pub best: Duration,
    pub median: Duration,
}

impl Timing {
    /// Whether even its best round was well behind a typical one of `other`, so that it is not noise.
    pub fn clearly_loses_to(self, other: Self) -> bool {
        self.best > other.median.mul_f64(NOISE_FACTOR)
    }
}

/// One rank's buffers. They hold zeros, whose sums neither overflow nor go subnormal.
pub struct Timer {
    input: Vec<f32>,
    output: Vec<f32>,
    rounds: usize,
}

impl Timer {
    pub fn new(most_elements: usize, rounds: usize) -> Result<Self> {
        let buffer = || -> Result<Vec<f32>> {
            let mut buffer = Vec::new();
            buffer.try_reserve_exact(most_elements).context("there is not enough memory for --max-size")?;
            // Writing gives each page its own memory, as real data has.
            buffer.resize(most_elements, std::hint::black_box(0.0));
            Ok(buffer)
        };
        Ok(Self { input: buffer()?, output: buffer()?, rounds })
    }

    /// Each variant's timing, which is the same on all ranks. `count` is as in
    /// [`Counts::Equal`](allfold_algorithms::Counts::Equal).
    pub fn compare(
        &mut self,
        group: &Communicator,
        collective: Collective,
        count: usize,
        variants: &[Variant],
    ) -> Result<Vec<Timing>> {
        // The first round only finds out how many calls make a batch.
        let mut rounds = vec![vec![BATCH_SECONDS; variants.len()]];
        for _ in 0..=self.rounds {
            let mut seconds = rounds[rounds.len() - 1].clone();
            for (variant, seconds) in variants.iter().zip(&mut seconds) {
                let calls = (BATCH_SECONDS / *seconds).clamp(1.0, MAX_CALLS_PER_BATCH) as usize;
                *seconds = self.time_batch(group, collective, count, variant, calls)?;
            }
            group.retune(&Tuning::default());
            group.on(&Host).all_reduce(&mut seconds, ReduceOp::Max)?;
            rounds.push(seconds);
        }
        let timing = |variant: usize| {
            let mut seconds: Vec<f64> = rounds[2..].iter().map(|round| round[variant]).collect();
            seconds.sort_by(f64::total_cmp);
            let [best, median] =
                [0, (seconds.len() - 1) / 2].map(|place| Duration::from_secs_f64(seconds[place]));
            Timing { best, median }
        };
        Ok((0..variants.len()).map(timing).collect())
    }

    fn time_batch(
        &mut self,
        group: &Communicator,
        collective: Collective,
        count: usize,
        &Variant { form, profile }: &Variant,
        calls: usize,
    ) -> Result<f64> {
        let rules = vec![(collective, [(0, Some(form))].into())];
        group.retune(&Tuning { profile, rules, ..Tuning::default() });
        // The first call builds the schedule and opens links.
        self.call(group, collective, count, form)?;
        group.barrier()?;
        let start = Instant::now();
        for _ in 0..calls {
            self.call(group, collective, count, form)?;
        }
        Ok(start.elapsed().as_secs_f64() / calls as f64)
    }

    /// In place or not as `allfold bench` does it, and whatever the environment prefers.
    fn call(&mut self, group: &Communicator, collective: Collective, count: usize, form: Form) -> Result<()> {
        use Collective::*;
        let calls = group.on(&Host).algorithm(form.algorithm).reproducible(false);
        let (input, output, sum) = (&self.input, &mut self.output, ReduceOp::Sum);
        let (all, at_root) = (count * group.world_size(), |count| if group.rank() == 0 { count } else { 0 });
        match collective {
            AllReduce => calls.all_reduce(&mut output[..count], sum),
            Reduce => calls.reduce_into(&input[..count], &mut output[..at_root(count)], sum, 0),
            ReduceScatter => calls.reduce_scatter_into(&input[..all], &mut output[..count], sum),
            Broadcast => calls.broadcast(&mut output[..count], 0),
            AllGather => calls.all_gather_into(&input[..count], &mut output[..all]),
            Gather => calls.gather_into(&input[..count], &mut output[..at_root(all)], 0),
            Scatter => calls.scatter_into(&input[..at_root(all)], &mut output[..count], 0),
            AllToAll => calls.all_to_all_into(&input[..all], &mut output[..all]),
            Barrier => calls.barrier(),
            Scan => calls.scan(&mut output[..count], sum),
            ExclusiveScan => calls.exclusive_scan(&mut output[..count], sum),
            _ => bail!("{collective} cannot be measured"),
        }?;
        Ok(())
    }
}
