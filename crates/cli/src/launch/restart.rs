//! Whether and when a failed rank is started again.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::{Duration, Instant},
};

const FIRST_DELAY: Duration = Duration::from_millis(100);
const LONGEST_DELAY: Duration = Duration::from_secs(5);
/// A process that worked this long clears its rank's count, so that a long job never uses it up.
const GOOD_RUN: Duration = Duration::from_secs(60);

pub struct Restarts {
    /// How many restarts in a row a rank gets.
    pub limit: u32,
    counts: BTreeMap<usize, u32>,
    pending: BTreeSet<(Instant, usize)>,
}

impl Restarts {
    pub fn new(limit: u32) -> Self {
        Self { limit, counts: BTreeMap::new(), pending: BTreeSet::new() }
    }

    /// Plans the restart of `rank`, which failed after it had `worked` so long. Gives the restart's
    /// number and delay, or `None` past the limit.
    pub fn plan(&mut self, rank: usize, worked: Duration, now: Instant) -> Option<(u32, Duration)> {
        let count = self.counts.entry(rank).or_default();
        if worked >= GOOD_RUN {
            *count = 0;
        }
        if *count == self.limit {
            return None;
        }
        let delay = (FIRST_DELAY * 2u32.saturating_pow(*count)).min(LONGEST_DELAY);
        *count += 1;
        self.pending.insert((now + delay, rank));
        Some((*count, delay))
    }

    /// When the next restart is due.
    pub fn next(&self) -> Option<Instant> {
        self.pending.first().map(|&(due, _)| due)
    }

    /// Takes a rank whose delay is over.
    pub fn take_due(&mut self, now: Instant) -> Option<usize> {
        self.next().filter(|&due| due <= now)?;
        self.pending.pop_first().map(|(_, rank)| rank)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_delay_doubles_up_to_a_cap_and_the_limit_holds() {
        let (mut restarts, now) = (Restarts::new(100), Instant::now());
        let plans = (0..200).filter_map(|_| restarts.plan(0, Duration::ZERO, now));
        let delays: Vec<_> = plans.map(|(_, delay)| delay.as_millis()).collect();
        assert_eq!(delays[..6], [100, 200, 400, 800, 1600, 3200]);
        assert_eq!(delays[6..], [5000; 94]);
    }

    #[test]
    fn a_good_run_clears_the_count_of_its_own_rank() {
        let (mut restarts, now) = (Restarts::new(1), Instant::now());
        for rank in [0, 1] {
            assert_eq!(restarts.plan(rank, Duration::ZERO, now), Some((1, FIRST_DELAY)));
        }
        assert_eq!(restarts.plan(0, GOOD_RUN, now), Some((1, FIRST_DELAY)));
        assert_eq!(restarts.plan(1, GOOD_RUN - FIRST_DELAY, now), None);
        assert_eq!(Restarts::new(0).plan(0, GOOD_RUN, now), None);
    }

    #[test]
    fn ranks_are_due_once_and_in_order_of_time() {
        let (mut restarts, now) = (Restarts::new(1), Instant::now());
        restarts.plan(0, Duration::ZERO, now + FIRST_DELAY);
        restarts.plan(1, Duration::ZERO, now);
        assert_eq!(restarts.next(), Some(now + FIRST_DELAY));
        assert_eq!(restarts.take_due(now), None);
        assert_eq!([(); 3].map(|()| restarts.take_due(now + LONGEST_DELAY)), [Some(1), Some(0), None]);
    }
}
