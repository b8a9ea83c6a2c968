//! The rules for numbers, one element at a time, sharing no code with the kernels.

use half::{bf16, f16};

use crate::{DType, ReduceOp};

/// The bits of each element of `bytes`.
pub fn decode(dtype: DType, bytes: &[u8]) -> Vec<u64> {
    let bits = |element: &[u8]| match dtype.size() {
        1 => element[0].into(),
        2 => bytemuck::pod_read_unaligned::<u16>(element).into(),
        4 => bytemuck::pod_read_unaligned::<u32>(element).into(),
        _ => bytemuck::pod_read_unaligned::<u64>(element),
    };
    bytes.chunks(dtype.size()).map(bits).collect()
}

/// Elements made of the low bits of each of `elements`.
pub fn encode(dtype: DType, elements: &[u64]) -> Vec<u8> {
    let mut bytes = Vec::new();
    for &bits in elements {
        match dtype.size() {
            1 => bytes.push(bits as u8),
            2 => bytes.extend((bits as u16).to_ne_bytes()),
            4 => bytes.extend((bits as u32).to_ne_bytes()),
            _ => bytes.extend(bits.to_ne_bytes()),
        }
    }
    bytes
}

/// The bits of the left fold of `operands`.
pub fn reduce(dtype: DType, op: ReduceOp, operands: &[u64], divisor: Option<f64>) -> u64 {
    match dtype {
        DType::Bool => reduce_bools(op, operands).into(),
        _ if dtype.is_float() => reduce_floats(dtype, op, operands, divisor),
        _ => reduce_integers(dtype, op, operands),
    }
}

pub fn scale(dtype: DType, bits: u64, factor: f64) -> u64 {
    float_bits(
        dtype,
        to_working_precision(dtype, float_value(dtype, bits) * to_working_precision(dtype, factor)),
    )
}

fn reduce_bools(op: ReduceOp, operands: &[u64]) -> bool {
    let trues = operands.iter().filter(|byte| **byte != 0).count();
    match op {
        ReduceOp::Prod | ReduceOp::Min | ReduceOp::Band => trues == operands.len(),
        ReduceOp::Bxor => trues % 2 == 1,
        _ => trues > 0,
    }
}

fn reduce_integers(dtype: DType, op: ReduceOp, operands: &[u64]) -> u64 {
    let unused_bits = 64 - 8 * dtype.size();
    let value = |bits: &u64| match dtype {
        DType::I8 | DType::I16 | DType::I32 | DType::I64 => {
            ((bits << unused_bits) as i64 >> unused_bits).into()
        }
        _ => i128::from(*bits),
    };
    let folded = operands.iter().map(value).reduce(|left, right| match op {
        ReduceOp::Prod => left.wrapping_mul(right),
        ReduceOp::Min => left.min(right),
        ReduceOp::Max => left.max(right),
        ReduceOp::Band => left & right,
        ReduceOp::Bor => left | right,
        ReduceOp::Bxor => left ^ right,
        _ => left + right,
    });
    folded.unwrap() as u64 & (u64::MAX >> unused_bits)
}

fn reduce_floats(dtype: DType, op: ReduceOp, operands: &[u64], divisor: Option<f64>) -> u64 {
    let round = |value| to_working_precision(dtype, value);
    let folded = operands.iter().map(|bits| float_value(dtype, *bits)).reduce(|left, right| match op {
        _ if left.is_nan() || right.is_nan() => f64::NAN,
        ReduceOp::Prod => round(left * right),
        ReduceOp::Min => std::cmp::min_by(left, right, f64::total_cmp),
        ReduceOp::Max => std::cmp::max_by(left, right, f64::total_cmp),
        _ => round(left + right),
    });
    let mut result = round(folded.unwrap() / round(divisor.unwrap_or(1.0)));
    if dtype == DType::F16 && result.is_finite() && (op == ReduceOp::Avg || divisor.is_some()) {
        result = result.clamp(f16::MIN.into(), f16::MAX.into());
    }
    float_bits(dtype, result)
}

/// `f64` has over twice `f32`'s digits, so rounding its result gives exactly what `f32` computes.
fn to_working_precision(dtype: DType, value: f64) -> f64 {
    if dtype == DType::F64 { value } else { (value as f32).into() }
}

fn float_value(dtype: DType, bits: u64) -> f64 {
    match dtype {
        DType::F16 => f16::from_bits(bits as u16).into(),
        DType::Bf16 => bf16::from_bits(bits as u16).into(),
        DType::F32 => f32::from_bits(bits as u32).into(),
        _ => f64::from_bits(bits),
    }
}

pub fn float_bits(dtype: DType, value: f64) -> u64 {
    match (dtype, value.is_nan()) {
        (DType::F16, true) => f16::NAN.to_bits().into(),
        (DType::F16, false) => f16::from_f32(value as f32).to_bits().into(),
        (DType::Bf16, true) => bf16::NAN.to_bits().into(),
        (DType::Bf16, false) => bf16::from_f32(value as f32).to_bits().into(),
        (DType::F32, true) => f32::NAN.to_bits().into(),
        (DType::F32, false) => (value as f32).to_bits().into(),
        (_, true) => f64::NAN.to_bits(),
        (_, false) => value.to_bits(),
    }
}
