//! The promises about numbers, with their results written out.

use half::{bf16, f16};

use super::{Level, Place, Reduction};
use crate::{Element, ElementType, ReduceOp};

/// Checks the bits at every position, in the vector loop and in its tail.
#[track_caller]
fn assert_reduces<T: Element>(op: ReduceOp, values: &[T], expected: T) {
    let ElementType::Builtin(dtype) = T::TYPE else { panic!("not a built-in type") };
    let divisor = (op == ReduceOp::Avg).then_some(values.len() as f64);
    for level in Level::available() {
        for count in [1, 8, 33, 130] {
            let repeated = |value| bytemuck::bytes_of(value).repeat(count);
            let operands: Vec<_> = values.iter().map(|value| (Place::Remote, repeated(value))).collect();
            let result = Reduction { divisor, ..Reduction::new(dtype, op) }.run(level, &operands);
            assert_eq!(result, repeated(&expected), "{op} of {count} × {dtype}");
        }
    }
}

#[test]
fn min_and_max_keep_nan() {
    for op in [ReduceOp::Min, ReduceOp::Max] {
        assert_reduces(op, &[1.0, f32::NAN, 3.0, 4.0], f32::NAN);
        assert_reduces(op, &[-f64::NAN, f64::INFINITY], f64::NAN);
        assert_reduces(op, &[f16::ONE, -f16::NAN], f16::NAN);
    }
}

#[test]
fn negative_zero_is_below_positive_zero() {
    for zeros in [[0.0_f32, -0.0], [-0.0, 0.0]] {
        assert_reduces(ReduceOp::Min, &zeros, -0.0);
        assert_reduces(ReduceOp::Max, &zeros, 0.0);
    }
}

#[test]
fn every_nan_result_is_the_same() {
    assert_reduces(ReduceOp::Sum, &[f32::INFINITY, f32::NEG_INFINITY], f32::NAN);
    assert_reduces(ReduceOp::Prod, &[bf16::from_bits(0xffff), bf16::ONE], bf16::NAN);
}

#[test]
fn integers_wrap() {
    assert_reduces(ReduceOp::Sum, &[16384_i16, 16384], -32768);
    assert_reduces(ReduceOp::Prod, &[16_u8, 17], 16);
}

#[test]
fn unsigned_extremes_are_ordered_as_unsigned() {
    assert_reduces(ReduceOp::Min, &[0, u64::MAX], 0);
    assert_reduces(ReduceOp::Max, &[0, u64::MAX], u64::MAX);
}

#[test]
fn an_f16_average_never_overflows_but_a_sum_does() {
    let large = f16::from_f32(60000.0);
    assert_reduces(ReduceOp::Avg, &[large, large], large);
    assert_reduces(ReduceOp::Avg, &[f16::MIN; 7], f16::MIN);
    assert_reduces(ReduceOp::Avg, &[f16::INFINITY, large], f16::INFINITY);
    assert_reduces(ReduceOp::Sum, &[large, large], f16::INFINITY);
}

#[test]
fn floats_fold_from_the_left_and_round_once() {
    assert_reduces(ReduceOp::Sum, &[256.0, 1.0, 1.0].map(bf16::from_f32), bf16::from_f32(258.0));
    assert_reduces(ReduceOp::Sum, &[2048.0, 1.0, 1.0].map(f16::from_f32), f16::from_f32(2050.0));
    assert_reduces(ReduceOp::Sum, &[1e8_f32, 1.0, -1e8], 0.0);
}

#[test]
fn ties_round_to_even() {
    assert_reduces(ReduceOp::Sum, &[256.0, 1.0].map(bf16::from_f32), bf16::from_f32(256.0));
    assert_reduces(ReduceOp::Sum, &[258.0, 1.0].map(bf16::from_f32), bf16::from_f32(260.0));
    assert_reduces(ReduceOp::Sum, &[2048.0, 1.0].map(f16::from_f32), f16::from_f32(2048.0));
    assert_reduces(ReduceOp::Sum, &[2050.0, 1.0].map(f16::from_f32), f16::from_f32(2052.0));
}

#[test]
fn subnormals_are_kept() {
    assert_reduces(ReduceOp::Sum, &[f16::from_bits(1); 2], f16::from_bits(2));
    assert_reduces(ReduceOp::Sum, &[bf16::from_bits(1); 2], bf16::from_bits(2));
    assert_reduces(ReduceOp::Sum, &[f32::from_bits(1); 2], f32::from_bits(2));
}

#[test]
fn bool_sum_is_or_and_product_is_and() {
    assert_reduces(ReduceOp::Sum, &[true, true], true);
    assert_reduces(ReduceOp::Max, &[false, true], true);
    assert_reduces(ReduceOp::Prod, &[true, false], false);
    assert_reduces(ReduceOp::Min, &[true, false], false);
}
