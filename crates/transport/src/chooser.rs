//! Picks the quicker of two ways to copy between ranks, by timing both.
//!
//! Which that is depends on whether their cores share a cache. Threads move, and a virtual machine hides its
//! caches, so no look at the system can tell.

use std::time::Duration;

/// The slower way is tried again once in this many turns.
const RETRY_EVERY: u32 = 64;

/// What the usual way and the other have cost of late.
pub struct Chooser {
    turns: u32,
    /// The other way is taken while it costs less than this many hundredths of the usual one.
    percent: u64,
    /// The last two costs of each, of which the lower counts: an interrupt or a page fault may slow one.
    costs: [[Cost; 2]; 2],
}

/// Picoseconds for each byte.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cost(u32);

impl Cost {
    /// That of a way that has not been timed.
    pub const UNKNOWN: Self = Self(u32::MAX);
    /// A copy of this many bytes or fewer tells little.
    pub const UNTIMED_BYTES: usize = 16 << 10;

    /// That of a copy of `bytes` that took `time`.
    pub fn new(bytes: usize, time: Duration) -> Self {
        let picoseconds = (time.as_nanos() as u64).saturating_mul(1000);
        let cost = (bytes > Self::UNTIMED_BYTES).then(|| picoseconds / bytes as u64);
        cost.and_then(|cost| cost.try_into().ok()).map_or(Self::UNKNOWN, Self)
    }
}

impl Chooser {
    /// Between ordinary stores and those that pass the cache. To take a line back from a distant cache costs
    /// more than to write it to memory. But its next reader has to fetch it from there, so that must save much.
    pub fn for_streaming() -> Self {
        Self::new(55)
    }

    /// Between a copy out of a link and a single copy by the system, which also spares the sender one.
    pub fn for_single_copy() -> Self {
        Self::new(150)
    }

    fn new(percent: u64) -> Self {
        Self { turns: 0, percent, costs: [[Cost::UNKNOWN; 2]; 2] }
    }

    /// Whether the other way is the better one.
    pub fn prefers_other(&self) -> bool {
        let [usual, other] = self.costs.map(|[last, earlier]| u64::from(last.min(earlier).0));
        100 * other < self.percent * usual
    }

    /// Whether the next turn takes the other way. The first few take each in turn.
    pub fn takes_other(&self) -> bool {
        match self.turns {
            ..4 => self.turns.is_multiple_of(2),
            _ => self.prefers_other() != self.turns.is_multiple_of(RETRY_EVERY),
        }
    }

    /// Ends a turn.
    pub fn record(&mut self, took_other: bool, cost: Cost) {
        let costs = &mut self.costs[usize::from(took_other)];
        (*costs, self.turns) = ([cost, costs[0]], self.turns.wrapping_add(1));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_quicker_way_is_taken_and_a_change_is_followed_but_not_an_outlier() {
        let mut chooser = Chooser::new(150);
        // Of 128 turns, those that take the other way, which always takes 100 µs.
        let others = [40, 150, 150, 40, 40].map(|usual| {
            let turn = |&number: &u32| {
                let is_other = chooser.takes_other();
                let micros = if is_other { 100 } else { usual } * if number == 20 { 50 } else { 1 };
                chooser.record(is_other, Cost::new(1 << 20, Duration::from_micros(micros)));
                is_other
            };
            (0..128).filter(turn).count()
        });
        assert_eq!(others, [3, 125, 126, 1, 2]);
    }
}
