//! Each rank's values, and their reduction worked out without the library.
//!
//! Floats are chosen so that every partial result is exact in their type. The right answer then
//! does not depend on the algorithm or on the number of ranks, and is compared bit for bit, unless
//! the call is compressed.

use std::ops::Range;

use allfold::{DType, ReduceOp, bf16, bytemuck::pod_read_unaligned, f16};

use super::pattern::Origin;

/// Values repeat after this many positions, so that filling and checking run at memory speed. It is
/// a prime, so no block or segment that lands in the wrong place is likely to look right.
const PERIOD: usize = 4099;

/// At each position this many ranks at most, a different run of them each time, have floats other
/// than the operation's identity. More could overflow an `f16` product or round a `bf16` sum.
const CONTRIBUTORS: usize = 8;

/// The values of all ranks for one type and operation.
pub struct Values {
    pub dtype: DType,
    /// `None` for a call that only moves elements.
    pub op: Option<ReduceOp>,
    pub ranks: usize,
    /// Whether results may be off by the error bound of compression.
    pub is_rounded: bool,
}

/// The factor of `rank` in a pre-multiplied sum.
pub fn factor(rank: usize) -> f64 {
    if rank.is_multiple_of(2) { 0.5 } else { 1.0 }
}

impl Values {
    /// Fills `buffer` with the values of `rank`.
    pub fn fill(&self, buffer: &mut [u8], rank: usize) {
        let period = self.first_period(Origin::Rank(rank), 0..buffer.len() / self.dtype.size());
        for chunk in buffer.chunks_mut(period.len().max(1)) {
            chunk.copy_from_slice(&period[..chunk.len()]);
        }
    }

    /// The number of elements of `buffer` that are not those of `origin` at `positions`.
    pub fn count_wrong(&self, buffer: &[u8], origin: Origin, positions: Range<usize>) -> u64 {
        let (period, size) = (self.first_period(origin, positions), self.dtype.size());
        let chunks = buffer.chunks(period.len().max(1)).filter(|chunk| !period.starts_with(chunk));
        let elements = chunks.flat_map(|chunk| chunk.chunks(size).zip(period.chunks(size)));
        let is_near =
            |found, right| self.is_rounded && (self.read(found) - self.read(right)).abs() <= self.bound();
        elements.filter(|&(found, right)| found != right && !is_near(found, right)).count() as u64
    }

    /// The error bound of a compressed call, where every block has the largest values that it can.
    fn bound(&self) -> f64 {
        let (largest, ranks) = (self.largest_share() as f64, self.ranks as f64);
        let sum = largest * self.ranks.min(CONTRIBUTORS) as f64;
        let storing = if self.dtype.size() == 2 { sum / 256.0 } else { 0.0 };
        let divisor = if self.op == Some(ReduceOp::Avg) { ranks } else { 1.0 };
        ((ranks * largest + sum) / 250.0 + storing) / divisor
    }

    fn read(&self, float: &[u8]) -> f64 {
        match self.dtype {
            DType::F16 => pod_read_unaligned::<f16>(float).into(),
            DType::Bf16 => pod_read_unaligned::<bf16>(float).into(),
            DType::F32 => pod_read_unaligned::<f32>(float).into(),
            _ => pod_read_unaligned(float),
        }
    }

    /// The float type holds every integer up to this.
    fn largest_exact(&self) -> u64 {
        match self.dtype {
            DType::Bf16 => 1 << 8,
            DType::F16 => 1 << 11,
            _ => 1 << 24,
        }
    }

    /// Of a sum. It takes half the range, because a pre-multiplied sum has halves.
    fn largest_share(&self) -> u64 {
        self.largest_exact() / 2 / self.ranks.min(CONTRIBUTORS) as u64
    }

    fn first_period(&self, origin: Origin, positions: Range<usize>) -> Vec<u8> {
        let mut bytes = Vec::new();
        for position in positions.take(PERIOD).map(|position| position % PERIOD) {
            let bits = match (origin, self.dtype.is_float()) {
                (Origin::Rank(rank), true) => self.float_bits(self.float(rank, position)),
                (Origin::Rank(rank), false) => self.integer(rank, position),
                (Origin::Reduction, true) => self.float_bits(self.reduced_float(position)),
                (Origin::Reduction, false) => self.reduced_integer(position),
            };
            match self.dtype.size() {
                1 => bytes.push(bits as u8),
                2 => bytes.extend((bits as u16).to_ne_bytes()),
                4 => bytes.extend((bits as u32).to_ne_bytes()),
                _ => bytes.extend(bits.to_ne_bytes()),
            }
        }
        bytes
    }

    fn float(&self, rank: usize, position: usize) -> f64 {
        let random = random(rank, position, 0);
        let sign = if random >> 63 == 0 { 1.0 } else { -1.0 };
        let up_to = |largest: u64| sign * (1 + random % largest) as f64;
        let place = (rank + position) % self.ranks;
        match self.op {
            None | Some(ReduceOp::Min | ReduceOp::Max) => up_to(self.largest_exact()),
            Some(ReduceOp::Prod) if place == 0 => up_to(15),
            Some(ReduceOp::Prod) if place < CONTRIBUTORS => sign * [0.5, 1.0, 2.0][random as usize % 3],
            Some(ReduceOp::Prod) => 1.0,
            Some(_) if place < CONTRIBUTORS => up_to(self.largest_share()),
            Some(_) => 0.0,
        }
    }

    fn reduced_float(&self, position: usize) -> f64 {
        let values = (0..self.ranks).map(|rank| self.float(rank, position));
        match self.op {
            Some(ReduceOp::Avg) => values.sum::<f64>() / self.ranks as f64,
            Some(ReduceOp::Prod) => values.product(),
            Some(ReduceOp::Min) => values.fold(f64::INFINITY, f64::min),
            Some(ReduceOp::Max) => values.fold(f64::NEG_INFINITY, f64::max),
            Some(ReduceOp::PremulSum(_)) => {
                values.enumerate().map(|(rank, value)| value * factor(rank)).sum()
            }
            _ => values.sum(),
        }
    }

    fn float_bits(&self, value: f64) -> u64 {
        match self.dtype {
            DType::F16 => f16::from_f32(value as f32).to_bits().into(),
            DType::Bf16 => bf16::from_f32(value as f32).to_bits().into(),
            DType::F32 => (value as f32).to_bits().into(),
            _ => value.to_bits(),
        }
    }

    /// An integer or a `bool`, in the low bits.
    fn integer(&self, rank: usize, position: usize) -> u64 {
        // Each bit is set on about one rank, or else every *or* would be all ones.
        let draws = 0..=self.ranks.ilog2();
        let sparse = || draws.map(|draw| random(rank, position, draw)).fold(u64::MAX, |all, bits| all & bits);
        let bits = match self.integer_op() {
            Some(ReduceOp::Bor) => sparse(),
            Some(ReduceOp::Band) => !sparse(),
            // Odd, or else a long product would be zero.
            Some(ReduceOp::Prod) => random(rank, position, 0) | 1,
            _ => random(rank, position, 0),
        };
        if self.dtype == DType::Bool { bits & 1 } else { bits }
    }

    fn reduced_integer(&self, position: usize) -> u64 {
        let is_signed = matches!(self.dtype, DType::I8 | DType::I16 | DType::I32 | DType::I64);
        // At the top of the word and with the sign flipped, integers sort as unsigned ones.
        let order = |bits: &u64| (bits << (64 - 8 * self.dtype.size())) ^ (u64::from(is_signed) << 63);
        let values = (0..self.ranks).map(|rank| self.integer(rank, position));
        let reduced = match self.integer_op() {
            Some(ReduceOp::Prod) => values.reduce(u64::wrapping_mul),
            Some(ReduceOp::Min) => values.min_by_key(order),
            Some(ReduceOp::Max) => values.max_by_key(order),
            Some(ReduceOp::Band) => values.reduce(|left, right| left & right),
            Some(ReduceOp::Bor) => values.reduce(|left, right| left | right),
            Some(ReduceOp::Bxor) => values.reduce(|left, right| left ^ right),
            _ => values.reduce(u64::wrapping_add),
        };
        reduced.expect("a world has a rank")
    }

    /// The operation, with those on `bool` as their bitwise equals.
    fn integer_op(&self) -> Option<ReduceOp> {
        match (self.dtype, self.op?) {
            (DType::Bool, ReduceOp::Sum | ReduceOp::Max) => Some(ReduceOp::Bor),
            (DType::Bool, ReduceOp::Prod | ReduceOp::Min) => Some(ReduceOp::Band),
            _ => self.op,
        }
    }
}

/// Well-mixed bits, the same in every process.
fn random(rank: usize, position: usize, draw: u32) -> u64 {
    let seed = ((rank * PERIOD + position + 1) as u64) << 8 | u64::from(draw);
    (0..3).fold(seed, |bits, _| {
        let product = bits.wrapping_mul(0x9e37_79b9_7f4a_7c15);
        product ^ (product >> 32)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    const COUNT: usize = 2 * PERIOD + 5;

    fn filled(values: &Values, rank: usize) -> Vec<u8> {
        let mut buffer = vec![0; COUNT * values.dtype.size()];
        values.fill(&mut buffer, rank);
        buffer
    }

    #[test]
    fn each_wrong_element_is_counted() {
        let values = Values { dtype: DType::I32, op: None, ranks: 2, is_rounded: false };
        let mut buffer = filled(&values, 1);
        assert_eq!(values.count_wrong(&buffer, Origin::Rank(1), 0..COUNT), 0);
        for byte in [0, 1, 4 * PERIOD, 4 * COUNT - 1] {
            buffer[byte] ^= 1;
        }
        assert_eq!(values.count_wrong(&buffer, Origin::Rank(1), 0..COUNT), 3);
    }

    #[test]
    fn another_rank_a_shift_and_a_skipped_reduction_are_noticed() {
        for (&dtype, &op) in
            DType::ALL.iter().flat_map(|dtype| ReduceOp::ALL.iter().map(move |op| (dtype, op)))
        {
            if op.check(dtype).is_err() {
                continue;
            }
            let is_rounded = dtype.is_float() && op == ReduceOp::Avg;
            let values = Values { dtype, op: Some(op), ranks: 3, is_rounded };
            let buffer = filled(&values, 1);
            for (origin, start) in [(Origin::Rank(2), 0), (Origin::Rank(1), 1024), (Origin::Reduction, 0)] {
                let wrong = values.count_wrong(&buffer, origin, start..start + COUNT);
                assert!(wrong > COUNT as u64 / 5, "{op} of {dtype}: only {wrong} differ");
            }
        }
    }

    #[test]
    fn a_sum_that_rounds_at_every_step_is_still_exact_for_many_ranks() {
        let values =
            Values { dtype: DType::Bf16, op: Some(ReduceOp::PremulSum(1.0)), ranks: 300, is_rounded: false };
        for position in 0..PERIOD {
            let shares =
                (0..300).rev().map(|rank| bf16::from_f64(values.float(rank, position) * factor(rank)));
            let sum = shares.fold(bf16::ZERO, |sum, share| sum + share);
            assert_eq!(sum.to_f64(), values.reduced_float(position));
        }
    }
}
