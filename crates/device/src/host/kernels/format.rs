//! How values are stored in memory, and converted to and from the type that they are folded in.

use std::marker::PhantomData;

use bytemuck::{Pod, Zeroable};

use super::arithmetic::Number;

/// A way to store values.
pub trait Format {
    /// What memory holds.
    type Stored: Pod;
    /// What operations work on.
    type Value: Number;

    fn widen(stored: Self::Stored) -> Self::Value;

    /// Rounds to the nearest, ties to even. A NaN must be canonical, and stays so.
    fn narrow(value: Self::Value) -> Self::Stored;

    /// Keeps a finite average finite when it is narrowed.
    #[inline(always)]
    fn saturate(average: Self::Value) -> Self::Value {
        average
    }

    /// Widens a block, into any order that [`Format::narrow_block`] undoes.
    #[inline(always)]
    fn widen_block<const LANES: usize>(stored: [Self::Stored; LANES]) -> [Self::Value; LANES] {
        let mut values = [Self::Value::zeroed(); LANES];
        for lane in 0..LANES {
            values[lane] = Self::widen(stored[lane]);
        }
        values
    }

    #[inline(always)]
    fn narrow_block<const LANES: usize>(values: [Self::Value; LANES]) -> [Self::Stored; LANES] {
        let mut stored = [Self::Stored::zeroed(); LANES];
        for lane in 0..LANES {
            stored[lane] = Self::narrow(values[lane]);
        }
        stored
    }
}

/// A number that is stored as it is.
pub struct Plain<N>(PhantomData<N>);

impl<N: Number> Format for Plain<N> {
    type Stored = N;
    type Value = N;

    #[inline(always)]
    fn widen(stored: N) -> N {
        stored
    }

    #[inline(always)]
    fn narrow(value: N) -> N {
        value
    }
}

/// Any byte is read as 0 or 1, and bitwise operations keep it so.
pub struct Bool;

impl Format for Bool {
    type Stored = u8;
    type Value = u8;

    #[inline(always)]
    fn widen(stored: u8) -> u8 {
        u8::from(stored != 0)
    }

    #[inline(always)]
    fn narrow(value: u8) -> u8 {
        value
    }
}

/// The upper half of an `f32`.
pub struct Bf16;

impl Bf16 {
    /// The bits of `value`, with the rounded result in their upper half.
    #[inline(always)]
    fn rounded(value: f32) -> u32 {
        let bits = value.to_bits();
        bits.wrapping_add(0x7fff + ((bits >> 16) & 1))
    }
}

impl Format for Bf16 {
    type Stored = u16;
    type Value = f32;

    #[inline(always)]
    fn widen(stored: u16) -> f32 {
        f32::from_bits(u32::from(stored) << 16)
    }

    #[inline(always)]
    fn narrow(value: f32) -> u16 {
        (Self::rounded(value) >> 16) as u16
    }

    /// Takes neighbours in pairs, lower halves first: a shift and a mask, with no shuffle.
    #[inline(always)]
    fn widen_block<const LANES: usize>(stored: [u16; LANES]) -> [f32; LANES] {
        let mut pairs = [0_u32; LANES];
        bytemuck::cast_slice_mut(&mut pairs)[..LANES].copy_from_slice(&stored);
        let mut values = [0.0; LANES];
        for pair in 0..LANES / 2 {
            values[pair] = f32::from_bits(pairs[pair] << 16);
            values[pair + LANES / 2] = f32::from_bits(pairs[pair] & 0xffff_0000);
        }
        values
    }

    #[inline(always)]
    fn narrow_block<const LANES: usize>(values: [f32; LANES]) -> [u16; LANES] {
        let mut pairs = [0_u32; LANES];
        for pair in 0..LANES / 2 {
            let (lower, upper) = (Self::rounded(values[pair]), Self::rounded(values[pair + LANES / 2]));
            pairs[pair] = (lower >> 16) | (upper & 0xffff_0000);
        }
        let mut stored = [0; LANES];
        stored.copy_from_slice(&bytemuck::cast_slice(&pairs)[..LANES]);
        stored
    }
}

/// IEEE half precision, converted by arithmetic that any vector unit has.
pub struct F16;

impl F16 {
    /// The mantissa bits that only `f32` has.
    const EXTRA_BITS: u32 = 13;
    /// The difference between the two exponent biases, in `f32`'s exponent field.
    const REBIAS: u32 = (127 - 15) << 23;
    const SMALLEST_NORMAL: f32 = 1.0 / 16384.0;
    const MAX: f32 = 65504.0;
    const INFINITY: u32 = 0x7c00;
    const NAN: u32 = 0x7e00;
}

impl Format for F16 {
    type Stored = u16;
    type Value = f32;

    #[inline(always)]
    fn widen(stored: u16) -> f32 {
        let (sign, magnitude) = (u32::from(stored & 0x8000), u32::from(stored & 0x7fff));
        let shifted = magnitude << Self::EXTRA_BITS;
        let bits = if magnitude >= Self::INFINITY {
            shifted | f32::INFINITY.to_bits()
        } else if magnitude & Self::INFINITY == 0 {
            // A subnormal: give it the leading one of a normal number, then subtract that.
            (f32::from_bits(shifted | Self::SMALLEST_NORMAL.to_bits()) - Self::SMALLEST_NORMAL).to_bits()
        } else {
            shifted + Self::REBIAS
        };
        f32::from_bits(bits | (sign << 16))
    }

    #[inline(always)]
    fn narrow(value: f32) -> u16 {
        let magnitude = value.abs();
        // At 0.5 the last place of an `f32` is that of a subnormal `f16`, so the addition rounds.
        let subnormal = (magnitude + 0.5).to_bits().wrapping_sub(0.5_f32.to_bits());
        let odd = (magnitude.to_bits() >> Self::EXTRA_BITS) & 1;
        let normal = (magnitude.to_bits() + 0xfff + odd).wrapping_sub(Self::REBIAS) >> Self::EXTRA_BITS;
        let bits = if magnitude < Self::SMALLEST_NORMAL { subnormal } else { normal.min(Self::INFINITY) };
        let bits = if value.is_nan() { Self::NAN } else { bits };
        (bits | ((value.to_bits() >> 16) & 0x8000)) as u16
    }

    #[inline(always)]
    fn saturate(average: f32) -> f32 {
        clamp_finite(average, Self::MAX)
    }
}

/// `value`, within `max` of zero unless it is an infinity or NaN.
#[inline(always)]
pub fn clamp_finite(value: f32, max: f32) -> f32 {
    let overflows = (value.abs() > max) & (value.abs() < f32::INFINITY);
    if overflows { max.copysign(value) } else { value }
}
