//! Finding the rank that keeps the others waiting, and telling that from noise.
//!
//! The job is cut into stretches. A rank's *lateness* in one is the share of its time by which the rank
//! kept others waiting more than the typical rank did. A straggler is late in nearly all stretches, so
//! neither one long pause nor the luck of the scheduler makes one.

use super::{job::Job, waiting::Delay};

const STRETCHES: i64 = 16;

/// Fewer say nothing of habits.
const MIN_STRETCHES: usize = 6;

/// A straggler's lateness, in half of the stretches, and in three quarters.
const MIN_MEDIAN: f64 = 0.03;
const MIN_QUARTILE: f64 = 0.01;

/// How many standard errors its median is at least.
const MIN_SIGNAL: f64 = 3.0;

/// One time slice of a busy host explains less than this.
const MIN_NANOS: f64 = 10e6;

pub struct Lateness {
    /// Where each stretch ends. The first starts at 0.
    pub ends: Vec<i64>,
    /// By rank and stretch.
    pub shares: Vec<Vec<f64>>,
}

impl Lateness {
    pub fn new(job: &Job, mut delays: Vec<Delay>) -> Self {
        delays.sort_unstable_by_key(|delay| delay.time);
        let (ends, mut shares) = (cut(&delays), vec![Vec::new(); job.ranks.len()]);
        let (mut rest, mut from) = (&delays[..], 0);
        for &end in &ends {
            let (stretch, later) = rest.split_at(rest.partition_point(|delay| delay.time <= end));
            let mut sums = vec![None; job.ranks.len()];
            stretch.iter().for_each(|delay| *sums[delay.rank].get_or_insert(0.0) += delay.nanos as f64);
            let typical = quantile(sums.iter().flatten().copied().collect(), 0.5);
            let share = |sum: f64| ((sum - typical) / (end - from).max(1) as f64).clamp(-1.0, 1.0);
            shares.iter_mut().zip(sums).for_each(|(shares, sum)| shares.push(sum.map_or(0.0, share)));
            (rest, from) = (later, end);
        }
        Self { ends, shares }
    }

    /// Each stretch's start and end.
    pub fn stretches(&self) -> impl Iterator<Item = (i64, i64)> {
        [0].iter().chain(&self.ends).copied().zip(self.ends.iter().copied())
    }

    pub fn is_telling(&self) -> bool {
        self.ends.len() >= MIN_STRETCHES
    }

    /// That of the rank at `place`.
    pub fn median(&self, place: usize) -> f64 {
        quantile(self.shares[place].clone(), 0.5)
    }

    /// Its place in the job.
    pub fn straggler(&self) -> Option<usize> {
        let length = quantile(self.stretches().map(|(from, to)| (to - from) as f64).collect(), 0.5);
        let count = self.ends.len() as f64;
        let is_late = |&place: &usize| {
            let [low, median, high] =
                [0.25, 0.5, 0.75].map(|share| quantile(self.shares[place].clone(), share));
            // The standard error of a median is about this.
            let noise = (high - low) / count.sqrt();
            median >= MIN_MEDIAN.max(MIN_SIGNAL * noise)
                && low >= MIN_QUARTILE
                && median * length * count >= MIN_NANOS
        };
        let late = (0..self.shares.len()).filter(|_| self.is_telling()).filter(is_late);
        late.max_by(|&a, &b| self.median(a).total_cmp(&self.median(b)))
    }
}

/// The ends of stretches of about equal length. A few long pauses, as for start-up, do not lengthen them.
fn cut(delays: &[Delay]) -> Vec<i64> {
    let mut times = Vec::from_iter(delays.iter().map(|delay| delay.time));
    times.dedup();
    let mut gaps = Vec::from_iter(times.windows(2).map(|pair| pair[1] - pair[0]));
    gaps.sort_unstable();
    let length = gaps.iter().rev().skip(3).sum::<i64>() / STRETCHES;
    let mut ends: Vec<i64> = Vec::new();
    for time in times {
        if ends.last().is_none_or(|last| time - last >= length) {
            ends.push(time);
        }
    }
    ends
}

/// Between the two nearest values; 0 if there are none.
pub fn quantile(mut values: Vec<f64>, share: f64) -> f64 {
    values.sort_unstable_by(f64::total_cmp);
    let at = share * values.len().saturating_sub(1) as f64;
    let [below, above] = [at.floor(), at.ceil()].map(|at| values.get(at as usize).copied().unwrap_or(0.0));
    below + (above - below) * at.fract()
}
