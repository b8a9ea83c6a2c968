//! The `int8` codec. A block is its largest finite magnitude, the *peak*, as an `f32`, and then a signed
//! code for each value: `value = code / 127 * peak`.
//!
//! Sending the peak, and not the step, gives it back exactly, and neither overflows nor underflows.
//!
//! A block with a NaN or an infinity negates its peak, and has 126 steps. Its codes ±127 are the
//! infinities, and -128 is NaN. So such a value shows where it was, and spoils no neighbour.

pub const BLOCK: usize = 128;
pub const BLOCK_BYTES: usize = PEAK_BYTES + BLOCK;

const PEAK_BYTES: usize = size_of::<f32>();
const STEPS: f32 = 127.0;
const STEPS_BESIDE_SPECIALS: f32 = 126.0;
const INFINITY: i8 = 127;
const NAN: i8 = -128;

/// Adding this rounds a small number to the nearest integer, and leaves that in the lowest bits.
const ROUNDER: f32 = 1.5 * (1 << 23) as f32;

#[inline(always)]
pub fn encode(from: &[f32], to: &mut [u8]) {
    for (values, block) in from.as_chunks::<BLOCK>().0.iter().zip(to.as_chunks_mut::<BLOCK_BYTES>().0) {
        // As integers, magnitudes keep their order, and NaN is above infinity.
        let mut peak = 0;
        for value in values {
            peak = value.abs().to_bits().max(peak);
        }
        let peak = f32::from_bits(peak);
        if peak.is_finite() { quantise(values, peak, STEPS, block) } else { encode_specials(values, block) }
    }
}

#[inline(always)]
fn quantise(values: &[f32; BLOCK], peak: f32, steps: f32, block: &mut [u8; BLOCK_BYTES]) {
    let divisor = if peak == 0.0 { 1.0 } else { peak };
    block[..PEAK_BYTES].copy_from_slice(&peak.to_ne_bytes());
    for (code, value) in block[PEAK_BYTES..].iter_mut().zip(values) {
        *code = (value / divisor * steps + ROUNDER).to_bits() as u8;
    }
}

#[cold]
fn encode_specials(values: &[f32; BLOCK], block: &mut [u8; BLOCK_BYTES]) {
    let peak = values.iter().filter(|value| value.is_finite()).fold(0.0, |peak, value| value.abs().max(peak));
    quantise(values, peak, STEPS_BESIDE_SPECIALS, block);
    block[..PEAK_BYTES].copy_from_slice(&(-peak).to_ne_bytes());
    for (code, value) in block[PEAK_BYTES..].iter_mut().zip(values).filter(|(_, value)| !value.is_finite()) {
        *code = if value.is_nan() { NAN } else { value.signum() as i8 * INFINITY } as u8;
    }
}

#[inline(always)]
pub fn decode<const ADDS: bool>(from: &[u8], to: &mut [f32]) {
    for (block, values) in from.as_chunks::<BLOCK_BYTES>().0.iter().zip(to.as_chunks_mut::<BLOCK>().0) {
        let (peak, codes) = block.split_first_chunk().expect("a block starts with its peak");
        let peak = f32::from_ne_bytes(*peak);
        let store = |to: &mut f32, value: f32| *to = if ADDS { *to + value } else { value };
        if peak.is_sign_positive() {
            for (to, &code) in values.iter_mut().zip(codes) {
                store(to, f32::from(code as i8) * STEPS.recip() * peak);
            }
        } else {
            for (to, &code) in values.iter_mut().zip(codes) {
                store(to, decode_beside_specials(code as i8, -peak));
            }
        }
    }
}

fn decode_beside_specials(code: i8, peak: f32) -> f32 {
    match code {
        NAN => f32::NAN,
        _ if code.abs() == INFINITY => f32::INFINITY.copysign(code.into()),
        _ => f32::from(code) / STEPS_BESIDE_SPECIALS * peak,
    }
}
