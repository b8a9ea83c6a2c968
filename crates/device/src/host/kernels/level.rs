//! Instruction sets, and the proof that this processor has the one that a kernel needs.
#![allow(unsafe_code)]

use std::sync::LazyLock;

#[cfg(target_arch = "x86_64")]
use super::x86::{Avx2, Avx512};
use super::{
    encoding::{self, Conversion, Encoding},
    format::{F16, Format},
    pass::{self, Pass, PassTypes},
    table::{self, Kernels},
};
use crate::{DType, ReduceOp};

/// A set of instructions that the kernels are compiled for.
pub trait InstructionSet {
    /// The fastest way to convert `f16` with these instructions.
    type F16: Format<Stored = u16, Value = f32>;

    fn is_available() -> bool;

    /// [`pass::run`], compiled for these instructions.
    ///
    /// # Safety
    ///
    /// They must be available.
    unsafe fn run<R: PassTypes, const LANES: usize>(pass: &mut Pass<'_>);

    /// [`encoding::convert`], compiled for these instructions.
    ///
    /// # Safety
    ///
    /// They must be available.
    unsafe fn convert(encoding: Encoding, conversion: Conversion<'_>);
}

/// What the whole program is compiled for: SSE2 on x86-64, NEON on AArch64.
struct Baseline;

impl InstructionSet for Baseline {
    type F16 = F16;

    fn is_available() -> bool {
        true
    }

    unsafe fn run<R: PassTypes, const LANES: usize>(pass: &mut Pass<'_>) {
        pass::run::<R, LANES>(pass);
    }

    unsafe fn convert(encoding: Encoding, conversion: Conversion<'_>) {
        encoding::convert::<Self>(encoding, conversion);
    }
}

/// The kernels of an instruction set that this processor has.
#[derive(Clone, Copy)]
pub struct Level(&'static Entries);

struct Entries {
    kernels: fn(DType, ReduceOp) -> &'static Kernels,
    convert: unsafe fn(Encoding, Conversion<'_>),
}

impl Level {
    /// Every level of this processor, slowest first.
    pub fn available() -> impl Iterator<Item = Self> {
        let levels = [
            Self::of::<Baseline>(),
            #[cfg(target_arch = "x86_64")]
            Self::of::<Avx2>(),
            #[cfg(target_arch = "x86_64")]
            Self::of::<Avx512>(),
        ];
        levels.into_iter().flatten()
    }

    #[inline]
    pub fn best() -> Self {
        static BEST: LazyLock<Level> =
            LazyLock::new(|| Level::available().last().expect("the baseline is always available"));
        *BEST
    }

    fn of<I: InstructionSet>() -> Option<Self> {
        I::is_available().then_some(Self(&Entries { kernels: table::kernels::<I>, convert: I::convert }))
    }

    /// The kernels of `op`, which must be defined for `dtype`.
    #[inline]
    pub fn kernels(self, dtype: DType, op: ReduceOp) -> &'static Kernels {
        (self.0.kernels)(dtype, op)
    }

    pub fn convert(self, encoding: Encoding, conversion: Conversion<'_>) {
        // SAFETY: a `Level` exists only for an instruction set that is available.
        unsafe { (self.0.convert)(encoding, conversion) }
    }
}

/// One compiled loop.
#[derive(Clone, Copy)]
pub struct Kernel(unsafe fn(&mut Pass<'_>));

impl Kernel {
    pub(super) const fn new<I: InstructionSet, R: PassTypes, const LANES: usize>() -> Self {
        Self(I::run::<R, LANES>)
    }

    #[inline]
    pub fn run(self, pass: &mut Pass<'_>) {
        // SAFETY: kernels leave this module only through a `Level`, which exists only for an
        // instruction set that is available.
        unsafe { (self.0)(pass) }
    }
}
