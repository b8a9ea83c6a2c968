//! Conversions between `f32` values and the forms in which they are stored or sent.

use bytemuck::{bytes_of, pod_read_unaligned};

use super::{
    arithmetic::Number,
    format::{Bf16, Format, Plain, clamp_finite},
    int8,
    level::{InstructionSet, Level},
};
use crate::{Codec, DType};

/// A way to hold floats as bytes, at any alignment. Its methods panic unless the lengths agree.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    /// `f16`
    F16,
    /// `bf16`
    Bf16,
    /// `f32`
    F32,
    /// `f64`
    F64,
    /// [`Codec::Int8`], in whole blocks only.
    Int8,
}

impl Encoding {
    /// The values in a block.
    pub const BLOCK: usize = int8::BLOCK;

    /// The encoding of `dtype`, if that is a float type.
    pub fn of(dtype: DType) -> Option<Self> {
        match dtype {
            DType::F16 => Some(Self::F16),
            DType::Bf16 => Some(Self::Bf16),
            DType::F32 => Some(Self::F32),
            DType::F64 => Some(Self::F64),
            _ => None,
        }
    }

    /// The bytes of a block.
    pub fn block_bytes(self) -> usize {
        match self {
            Self::F16 | Self::Bf16 => 2 * Self::BLOCK,
            Self::F32 => 4 * Self::BLOCK,
            Self::F64 => 8 * Self::BLOCK,
            Self::Int8 => int8::BLOCK_BYTES,
        }
    }

    /// Rounds `from` into `to`. With `saturates`, a finite value stays finite.
    pub fn encode(self, from: &[f32], to: &mut [u8], saturates: bool) {
        Level::best().convert(self, Conversion::Encode { from, to, saturates });
    }

    /// `to = from`
    pub fn decode(self, from: &[u8], to: &mut [f32]) {
        Level::best().convert(self, Conversion::Decode { from, to, adds: false });
    }

    /// `to += from`
    pub fn add(self, from: &[u8], to: &mut [f32]) {
        Level::best().convert(self, Conversion::Decode { from, to, adds: true });
    }
}

impl From<Codec> for Encoding {
    fn from(codec: Codec) -> Self {
        match codec {
            Codec::Bf16 => Self::Bf16,
            Codec::Int8 => Self::Int8,
        }
    }
}

/// The arguments of one of [`Encoding`]'s methods.
pub enum Conversion<'a> {
    Encode { from: &'a [f32], to: &'a mut [u8], saturates: bool },
    Decode { from: &'a [u8], to: &'a mut [f32], adds: bool },
}

#[inline(always)]
pub fn convert<I: InstructionSet>(encoding: Encoding, conversion: Conversion<'_>) {
    let (values, bytes) = match &conversion {
        Conversion::Encode { from, to, .. } => (from.len(), to.len()),
        Conversion::Decode { from, to, .. } => (to.len(), from.len()),
    };
    assert_eq!(values as u64 * encoding.block_bytes() as u64, bytes as u64 * Encoding::BLOCK as u64);
    match (encoding, conversion) {
        (Encoding::F16, conversion) => convert_floats::<I::F16>(conversion),
        (Encoding::Bf16, conversion) => convert_floats::<Bf16InOrder>(conversion),
        (Encoding::F32, conversion) => convert_floats::<Plain<f32>>(conversion),
        (Encoding::F64, conversion) => convert_floats::<F64AsF32>(conversion),
        (Encoding::Int8, Conversion::Encode { from, to, .. }) => int8::encode(from, to),
        (Encoding::Int8, Conversion::Decode { from, to, adds: false }) => int8::decode::<false>(from, to),
        (Encoding::Int8, Conversion::Decode { from, to, adds: true }) => int8::decode::<true>(from, to),
    }
}

/// The values that are converted at once: the widest vector register.
const LANES: usize = 16;

#[inline(always)]
fn convert_floats<F: Format<Value = f32>>(conversion: Conversion<'_>) {
    match conversion {
        Conversion::Encode { from, to, saturates: false } => narrow::<F, false>(from, to),
        Conversion::Encode { from, to, saturates: true } => narrow::<F, true>(from, to),
        Conversion::Decode { from, to, adds: false } => widen::<F, false>(from, to),
        Conversion::Decode { from, to, adds: true } => widen::<F, true>(from, to),
    }
}

#[inline(always)]
fn narrow<F: Format<Value = f32>, const SATURATES: bool>(from: &[f32], to: &mut [u8]) {
    let size = size_of::<F::Stored>();
    let (whole, rest) = from.as_chunks::<LANES>();
    let (to_whole, to_rest) = to.split_at_mut(whole.len() * LANES * size);
    for (&values, to) in whole.iter().zip(to_whole.chunks_exact_mut(LANES * size)) {
        let mut values = values;
        for value in &mut values {
            *value = prepared::<F, SATURATES>(*value);
        }
        to.copy_from_slice(bytemuck::cast_slice(&F::narrow_block(values)));
    }
    for (&value, to) in rest.iter().zip(to_rest.chunks_exact_mut(size)) {
        to.copy_from_slice(bytes_of(&F::narrow(prepared::<F, SATURATES>(value))));
    }
}

#[inline(always)]
fn prepared<F: Format<Value = f32>, const SATURATES: bool>(value: f32) -> f32 {
    if SATURATES { F::saturate(value) } else { value }.canonical()
}

#[inline(always)]
fn widen<F: Format<Value = f32>, const ADDS: bool>(from: &[u8], to: &mut [f32]) {
    let size = size_of::<F::Stored>();
    let (whole, rest) = to.as_chunks_mut::<LANES>();
    let (from_whole, from_rest) = from.split_at(whole.len() * LANES * size);
    for (to, from) in whole.iter_mut().zip(from_whole.chunks_exact(LANES * size)) {
        let values = F::widen_block::<LANES>(pod_read_unaligned(from));
        for lane in 0..LANES {
            to[lane] = if ADDS { to[lane] + values[lane] } else { values[lane] };
        }
    }
    for (to, from) in rest.iter_mut().zip(from_rest.chunks_exact(size)) {
        let value = F::widen(pod_read_unaligned(from));
        *to = if ADDS { *to + value } else { value };
    }
}

/// [`Bf16`], whose blocks keep the order of their values.
struct Bf16InOrder;

impl Format for Bf16InOrder {
    type Stored = u16;
    type Value = f32;

    #[inline(always)]
    fn widen(stored: u16) -> f32 {
        Bf16::widen(stored)
    }

    #[inline(always)]
    fn narrow(value: f32) -> u16 {
        Bf16::narrow(value)
    }

    #[inline(always)]
    fn saturate(value: f32) -> f32 {
        clamp_finite(value, Bf16::widen(half::bf16::MAX.to_bits()))
    }
}

struct F64AsF32;

impl Format for F64AsF32 {
    type Stored = f64;
    type Value = f32;

    #[inline(always)]
    fn widen(stored: f64) -> f32 {
        stored as f32
    }

    #[inline(always)]
    fn narrow(value: f32) -> f64 {
        f64::from(value).canonical()
    }
}
