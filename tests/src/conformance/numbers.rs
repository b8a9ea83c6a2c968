//! The inputs of a case, and the design's arithmetic, one element at a time.
//!
//! An element is held as its bits, in the low end of a `u64`.

use allfold::{DType, ReduceOp, bf16, f16};

use super::{Case, Values};
use crate::Random;

/// Whether the design defines `op` on `dtype`.
pub fn is_defined(op: ReduceOp, dtype: DType) -> bool {
    match op {
        ReduceOp::Avg | ReduceOp::PremulSum(_) => epsilon(dtype).is_some(),
        ReduceOp::Band | ReduceOp::Bor | ReduceOp::Bxor => epsilon(dtype).is_none(),
        _ => true,
    }
}

/// The gap between 1 and the next number, if `dtype` is a float.
pub fn epsilon(dtype: DType) -> Option<f64> {
    match dtype {
        DType::F16 => Some(f16::EPSILON.into()),
        DType::Bf16 => Some(bf16::EPSILON.into()),
        DType::F32 => Some(f32::EPSILON.into()),
        DType::F64 => Some(f64::EPSILON),
        _ => None,
    }
}

pub fn from_float(dtype: DType, value: f64) -> u64 {
    match dtype {
        DType::F16 => f16::from_f32(value as f32).to_bits().into(),
        DType::Bf16 => bf16::from_f32(value as f32).to_bits().into(),
        DType::F32 => (value as f32).to_bits().into(),
        _ => value.to_bits(),
    }
}

pub fn to_float(dtype: DType, bits: u64) -> f64 {
    match dtype {
        DType::F16 => f16::from_bits(bits as u16).into(),
        DType::Bf16 => bf16::from_bits(bits as u16).into(),
        DType::F32 => f32::from_bits(bits as u32).into(),
        _ => f64::from_bits(bits),
    }
}

pub fn to_bytes(dtype: DType, elements: impl IntoIterator<Item = u64>) -> Vec<u8> {
    let mut bytes = Vec::new();
    elements.into_iter().for_each(|bits| bytes.extend_from_slice(&bits.to_le_bytes()[..dtype.size()]));
    bytes
}

pub fn from_bytes(element: &[u8]) -> u64 {
    element.iter().rfold(0, |bits, &byte| bits << 8 | u64::from(byte))
}

/// `rank`'s factor in a pre-multiplied sum: a power of two, so that scaling never rounds.
pub fn factor(rank: usize) -> f64 {
    [0.5, 2.0, -1.0, 1.0, -0.5][rank % 5]
}

/// The element at `position` of `rank`'s input.
pub fn input(case: &Case, rank: usize, position: usize) -> u64 {
    let mut random = Random::new(&[case.seed, rank as u64, position as u64]);
    if case.reduces() && epsilon(case.dtype).is_some() {
        return from_float(case.dtype, float_input(case, &mut random));
    }
    // Evenly random bits would nearly always reduce to all zeros or all ones.
    let mut lopsided = || {
        let mostly = Random::new(&[case.seed, position as u64]).bits();
        mostly ^ (random.bits() & random.bits() & random.bits())
    };
    match (case.dtype, case.op) {
        (DType::Bool, _) => lopsided() & 1,
        (_, ReduceOp::Band | ReduceOp::Bor) => lopsided(),
        (_, ReduceOp::Prod) => random.bits() | 1,
        _ => random.bits(),
    }
}

fn float_input(case: &Case, random: &mut Random) -> f64 {
    let sign = random.pick(&[1.0, -1.0]);
    match (case.values, case.op) {
        (Values::Rounding, _) => sign * (0.5 + 1.5 * random.bits() as f64 / u64::MAX as f64),
        (_, ReduceOp::Prod) => sign * random.pick(&[0.5, 1.0, 2.0]),
        (_, ReduceOp::Min | ReduceOp::Max) => match random.below(40) {
            0 => f64::NAN,
            1 => sign * f64::INFINITY,
            2..20 => sign * 0.0,
            magnitude => sign * magnitude as f64,
        },
        _ => sign * (1 + random.below(5)) as f64,
    }
}

/// The left fold of `shares`, which are in rank order.
pub fn reduce(dtype: DType, op: ReduceOp, shares: impl ExactSizeIterator<Item = u64>) -> u64 {
    if epsilon(dtype).is_none() {
        return shares.reduce(|a, b| combine_integers(dtype, op, a, b)).expect("a rank");
    }
    // Rounding the f64 result of one operation on two f32 gives the f32 result.
    let round = |value: f64| if dtype == DType::F64 { value } else { f64::from(value as f32) };
    let ranks = shares.len() as f64;
    let scale = |rank| if matches!(op, ReduceOp::PremulSum(_)) { factor(rank) } else { 1.0 };
    let shares = shares.enumerate().map(|(rank, bits)| to_float(dtype, bits) * scale(rank));
    let fold = shares.reduce(|a, b| round(combine_floats(op, a, b))).expect("a rank");
    from_float(dtype, if op == ReduceOp::Avg { round(fold / ranks) } else { fold })
}

fn combine_floats(op: ReduceOp, a: f64, b: f64) -> f64 {
    match op {
        _ if a.is_nan() || b.is_nan() => f64::NAN,
        ReduceOp::Min => std::cmp::min_by(a, b, f64::total_cmp),
        ReduceOp::Max => std::cmp::max_by(a, b, f64::total_cmp),
        ReduceOp::Prod => a * b,
        _ => a + b,
    }
}

/// Bits above the type's width may be anything, in the operands and in the result.
fn combine_integers(dtype: DType, op: ReduceOp, a: u64, b: u64) -> u64 {
    let is_signed = matches!(dtype, DType::I8 | DType::I16 | DType::I32 | DType::I64);
    let order = |bits: &u64| (bits << (64 - 8 * dtype.size())) ^ (u64::from(is_signed) << 63);
    match op {
        ReduceOp::Sum if dtype == DType::Bool => a | b,
        ReduceOp::Sum => a.wrapping_add(b),
        ReduceOp::Prod => a.wrapping_mul(b),
        ReduceOp::Min => std::cmp::min_by_key(a, b, order),
        ReduceOp::Max => std::cmp::max_by_key(a, b, order),
        ReduceOp::Band => a & b,
        ReduceOp::Bor => a | b,
        ReduceOp::Bxor => a ^ b,
        _ => panic!("{op} is not defined on {dtype}"),
    }
}
