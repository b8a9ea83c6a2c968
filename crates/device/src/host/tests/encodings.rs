//! Conversions to and from `f32`.

use half::{bf16, f16};

use super::{super::kernels::Conversion, Level};
use crate::Encoding;

/// Bit patterns of every exponent and both signs, NaNs among them, in whole blocks.
fn values() -> Vec<f32> {
    let spread = (0..1 << 16).map(|step: u32| f32::from_bits(step * 0x1_0001));
    let specials = [f32::INFINITY, f32::NEG_INFINITY, f32::MAX, f32::MIN, 65520.0, 0.0, -0.0, 1.0];
    spread.chain(specials.repeat(Encoding::BLOCK / specials.len())).collect()
}

fn round_trip(level: Level, encoding: Encoding, from: &[f32], saturates: bool) -> (Vec<u8>, Vec<f32>) {
    // The first byte is spare, so that the rest are not aligned.
    let mut bytes = vec![0; 1 + from.len() * encoding.block_bytes() / Encoding::BLOCK];
    level.convert(encoding, Conversion::Encode { from, to: &mut bytes[1..], saturates });
    let (mut decoded, mut added) = (vec![7.0; from.len()], vec![1.0; from.len()]);
    level.convert(encoding, Conversion::Decode { from: &bytes[1..], to: &mut decoded, adds: false });
    level.convert(encoding, Conversion::Decode { from: &bytes[1..], to: &mut added, adds: true });
    assert!(decoded.iter().zip(added).all(|(value, sum)| value.is_nan() || value + 1.0 == sum));
    (bytes, decoded)
}

#[test]
fn floats_round_as_the_half_crate_does() {
    type Rounding = fn(f32) -> f32;
    let references: [(Encoding, Rounding); 4] = [
        (Encoding::F16, |value| f16::from_f32(value).into()),
        (Encoding::Bf16, |value| bf16::from_f32(value).into()),
        (Encoding::F32, |value| value),
        (Encoding::F64, |value| value),
    ];
    let values = &values()[3..];
    for (level, (encoding, reference)) in
        Level::available().flat_map(|level| references.map(|it| (level, it)))
    {
        let [(_, rounded), (_, saturated)] = [false, true].map(|it| round_trip(level, encoding, values, it));
        for ((&value, rounded), saturated) in values.iter().zip(rounded).zip(saturated) {
            let right = if value.is_nan() { f32::NAN } else { reference(value) };
            assert_eq!(rounded.to_bits(), right.to_bits(), "{value:e} as {encoding:?}");
            if value.is_finite() && right.is_infinite() {
                assert!(saturated.is_finite() && saturated / value > 0.0, "{value:e} as {encoding:?}");
            } else {
                assert_eq!(saturated.to_bits(), right.to_bits(), "{value:e} as {encoding:?}");
            }
        }
    }
}

#[test]
fn int8_keeps_each_peak_and_each_special_and_is_within_half_a_step() {
    let values = values();
    let results: Vec<_> =
        Level::available().map(|level| round_trip(level, Encoding::Int8, &values, true)).collect();
    for (bytes, decoded) in &results {
        assert!(*bytes == results[0].0, "the instruction sets differ");
        for (block, decoded) in values.chunks(Encoding::BLOCK).zip(decoded.chunks(Encoding::BLOCK)) {
            let peak =
                block.iter().filter(|value| value.is_finite()).fold(0.0, |peak, value| value.abs().max(peak));
            let steps = if block.iter().all(|value| value.is_finite()) { 127.0 } else { 126.0 };
            let half_a_step = f64::from(peak) / steps * 0.5001 + 2f64.powi(-150);
            for (&value, &decoded) in block.iter().zip(decoded) {
                if value.is_nan() {
                    assert!(decoded.is_nan());
                } else if value.abs() >= peak {
                    assert_eq!(decoded, value);
                } else {
                    assert!(
                        (f64::from(decoded) - f64::from(value)).abs() <= half_a_step,
                        "{value:e}, {decoded:e}"
                    );
                }
            }
        }
    }
}
