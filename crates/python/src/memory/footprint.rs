//! Which bytes an array may touch. Another may lie in its gaps, as the columns of a grid do in each other's.

use super::Region;

/// The first `run` bytes of every `period` in `region`. A period of zero is all of it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Footprint {
    pub region: Region,
    run: usize,
    period: usize,
}

impl From<Region> for Footprint {
    #[inline]
    fn from(region: Region) -> Self {
        Self { region, run: region.bytes, period: 0 }
    }
}

impl Footprint {
    /// That of runs of `run` bytes, from `first` along `axes`: each a length and a step in bytes.
    pub fn of_runs(first: usize, run: usize, axes: &[(usize, isize)]) -> Self {
        let reaches = axes.iter().map(|&(len, step)| (len - 1) as isize * step);
        let address = first.wrapping_add_signed(reaches.clone().filter(|&reach| reach < 0).sum());
        let region = Region { address, bytes: run + reaches.map(isize::unsigned_abs).sum::<usize>() };
        Self { region, run, period: axes.iter().map(|(_, step)| step.unsigned_abs()).fold(0, gcd) }
    }

    /// False only if the two surely share no byte.
    #[inline]
    pub fn may_overlap(self, other: Self) -> bool {
        self.region.overlaps(other.region) && !self.interleaves(other)
    }

    fn interleaves(self, other: Self) -> bool {
        let (first, second) = (self.min(other), self.max(other));
        let period = gcd(first.period, second.period);
        let offset = (second.region.address - first.region.address).checked_rem(period);
        offset.is_some_and(|offset| first.run <= offset && second.run <= period - offset)
    }
}

fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}
