//! Every type, operation, instruction set and placement gives the reference's bits.

use proptest::{collection::vec, prelude::*, sample::select, test_runner::RngSeed};

use super::{
    Level, Place, Reduction,
    reference::{self, decode, encode, float_bits},
    scale,
};
use crate::{DType, ReduceOp};

const PLACES: &[Place] = &[
    Place::Remote,
    Place::Input,
    Place::Scratch,
    Place::OtherOutput,
    Place::BeforeDestination,
    Place::AfterDestination,
    Place::Destination,
];
const FLOATS: [DType; 4] = [DType::F16, DType::Bf16, DType::F32, DType::F64];

fn defined_pairs() -> impl Iterator<Item = (DType, ReduceOp)> {
    let pairs = DType::ALL.iter().flat_map(|dtype| ReduceOp::ALL.iter().map(|op| (*dtype, *op)));
    pairs.filter(|(dtype, op)| op.check(*dtype).is_ok())
}

/// Zeros, extremes, subnormals, and for floats infinities and NaNs of both signs and kinds.
fn edge_values(dtype: DType) -> Vec<u64> {
    let sign = 1 << (8 * dtype.size() - 1);
    let mut magnitudes = vec![0, 1, 2, sign - 1, sign >> 1];
    if dtype.is_float() {
        let [one, two, infinity] = [1.0, 2.0, f64::INFINITY].map(|value| float_bits(dtype, value));
        let smallest_normal = two - one;
        magnitudes.extend([smallest_normal - 1, smallest_normal, one, one + 1]);
        magnitudes.extend([infinity - 1, infinity, infinity + 1, float_bits(dtype, f64::NAN)]);
    }
    magnitudes.iter().flat_map(|magnitude| [*magnitude, magnitude | sign]).collect()
}

/// A mix of edge values, any bits, and floats close enough to each other that their sums round.
fn elements(dtype: DType, count: usize, seed: u64) -> Vec<u8> {
    let edges = edge_values(dtype);
    let element = |index: usize| {
        let mut random = seed.wrapping_add(index as u64);
        for _ in 0..3 {
            random = (random ^ (random >> 31)).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        }
        match (random >> 32) % 4 {
            0 => edges[(random >> 40) as usize % edges.len()],
            1 | 2 if dtype.is_float() => float_bits(dtype, (random as i64) as f64 / 1e17),
            1 if dtype == DType::Bool => 0,
            _ => random,
        }
    };
    encode(dtype, &(0..count).map(element).collect::<Vec<_>>())
}

fn assert_matches_reference(reduction: Reduction, operands: &[(Place, Vec<u8>)]) {
    let Reduction { dtype, op, divisor, .. } = reduction;
    let decoded: Vec<Vec<u64>> = operands.iter().map(|(_, bytes)| decode(dtype, bytes)).collect();
    for (level_index, level) in Level::available().enumerate() {
        for (index, found) in decode(dtype, &reduction.run(level, operands)).into_iter().enumerate() {
            let values: Vec<u64> = decoded.iter().map(|operand| operand[index]).collect();
            let expected = reference::reduce(dtype, op, &values, divisor);
            assert!(
                found == expected,
                "{reduction:?} at level {level_index}, element {index}: {values:x?} gave {found:x}, not {expected:x}"
            );
        }
    }
}

fn assert_scales_like_reference(dtype: DType, from: &[u8], factor: f64, in_place: bool) {
    for level in Level::available() {
        let scaled = decode(dtype, &scale(level, dtype, from, factor, in_place));
        for (bits, found) in decode(dtype, from).into_iter().zip(scaled) {
            assert_eq!(found, reference::scale(dtype, bits, factor), "{dtype} {bits:x} × {factor}");
        }
    }
}

#[test]
fn every_pair_of_edge_values() {
    for (dtype, op) in defined_pairs() {
        let edges = edge_values(dtype);
        let left: Vec<u64> = edges.iter().flat_map(|edge| vec![*edge; edges.len()]).collect();
        let right = edges.repeat(edges.len());
        let operands = [(Place::Destination, encode(dtype, &left)), (Place::Remote, encode(dtype, &right))];
        assert_matches_reference(Reduction::new(dtype, op), &operands);
    }
}

#[test]
fn folds_of_several_tiles_into_a_later_operand() {
    for (dtype, op) in defined_pairs() {
        let places = [Place::Remote, Place::Input, Place::Destination, Place::Remote];
        let operands: Vec<_> = (0..)
            .zip(places)
            .map(|(seed, place)| (place, elements(dtype, 17_000 / dtype.size() + 1, seed << 32)))
            .collect();
        let divisor = (op == ReduceOp::Avg).then_some(4.0);
        assert_matches_reference(Reduction { dtype, op, divisor, forward: true, skew: 1 }, &operands);
    }
}

#[test]
fn every_16_bit_float_is_widened_and_rounded_exactly() {
    for dtype in [DType::F16, DType::Bf16] {
        let all = encode(dtype, &(0..=0xffff).collect::<Vec<_>>());
        // Halves and one-and-a-halves land on ties, among subnormals and at the overflow too.
        for factor in [1.0, 0.5, 1.5, -1.0 / 3.0, 1.000_3, 1e-4, 1e4] {
            assert_scales_like_reference(dtype, &all, factor, false);
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 64,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn any_reduction(
        places in prop_oneof![vec(select(PLACES), 2), vec(select(PLACES), 3..7)],
        count in 1..200_usize,
        skew in 0..9_usize,
        divisor in proptest::option::of(select(&[0.5, 1.0, 2.0, 3.0, 7.0][..])),
        forward: bool,
        seed: u64,
    ) {
        for (dtype, op) in defined_pairs() {
            let operand = |(index, place): (u64, &Place)| {
                let own_seed = if *place == Place::Destination { seed } else { seed ^ (index << 32) };
                (*place, elements(dtype, count, own_seed))
            };
            let operands: Vec<_> = (1..).zip(&places).map(operand).collect();
            let divisor = divisor.filter(|_| dtype.is_float());
            assert_matches_reference(Reduction { dtype, op, divisor, forward, skew }, &operands);
        }
    }

    #[test]
    fn any_scaling(
        count in prop_oneof![1..70_usize, 2000..5000_usize],
        factor in prop_oneof![-4.0..4.0, proptest::num::f64::ANY],
        in_place: bool,
        seed: u64,
    ) {
        for dtype in FLOATS {
            assert_scales_like_reference(dtype, &elements(dtype, count, seed), factor, in_place);
        }
    }
}
