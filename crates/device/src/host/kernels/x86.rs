//! The instruction sets of x86-64 beyond its baseline.
#![allow(unsafe_code)]

use std::arch::x86_64::{_MM_FROUND_TO_NEAREST_INT, _mm256_cvtph_ps, _mm256_cvtps_ph};

use bytemuck::cast;

use super::{
    encoding::{self, Conversion, Encoding},
    format::{F16, Format},
    level::InstructionSet,
    pass::{self, Pass, PassTypes},
};

macro_rules! instruction_set {
    ($name:ident: $($feature:tt)*) => {
        pub struct $name;

        impl InstructionSet for $name {
            type F16 = F16c;

            fn is_available() -> bool {
                $(is_x86_feature_detected!($feature))&&*
            }

            $(#[target_feature(enable = $feature)])*
            unsafe fn run<R: PassTypes, const LANES: usize>(pass: &mut Pass<'_>) {
                pass::run::<R, LANES>(pass);
            }

            $(#[target_feature(enable = $feature)])*
            unsafe fn convert(encoding: Encoding, conversion: Conversion<'_>) {
                encoding::convert::<Self>(encoding, conversion);
            }
        }
    };
}

instruction_set!(Avx2: "avx2" "f16c");
instruction_set!(Avx512: "avx2" "f16c" "avx512f" "avx512bw" "avx512dq" "avx512vl");

/// `f16` converted by the processor, eight at a time. Only the sets above may use it.
pub struct F16c;

impl F16c {
    #[inline(always)]
    fn widen_eight(stored: [u16; 8]) -> [f32; 8] {
        // SAFETY: this format runs only in the kernels of instruction sets that include F16C.
        cast(unsafe { _mm256_cvtph_ps(cast(stored)) })
    }

    #[inline(always)]
    fn narrow_eight(values: [f32; 8]) -> [u16; 8] {
        // SAFETY: this format runs only in the kernels of instruction sets that include F16C.
        cast(unsafe { _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(cast(values)) })
    }
}

impl Format for F16c {
    type Stored = u16;
    type Value = f32;

    #[inline(always)]
    fn widen(stored: u16) -> f32 {
        Self::widen_eight([stored; 8])[0]
    }

    #[inline(always)]
    fn narrow(value: f32) -> u16 {
        Self::narrow_eight([value; 8])[0]
    }

    #[inline(always)]
    fn saturate(average: f32) -> f32 {
        F16::saturate(average)
    }

    #[inline(always)]
    fn widen_block<const LANES: usize>(stored: [u16; LANES]) -> [f32; LANES] {
        const { assert!(LANES.is_multiple_of(8)) };
        let mut values = [0.0; LANES];
        for eight in 0..LANES / 8 {
            values.as_chunks_mut().0[eight] = Self::widen_eight(stored.as_chunks().0[eight]);
        }
        values
    }

    #[inline(always)]
    fn narrow_block<const LANES: usize>(values: [f32; LANES]) -> [u16; LANES] {
        let mut stored = [0; LANES];
        for eight in 0..LANES / 8 {
            stored.as_chunks_mut().0[eight] = Self::narrow_eight(values.as_chunks().0[eight]);
        }
        stored
    }
}
