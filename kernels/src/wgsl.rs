//! WGSL fragments, which the wgpu device joins into shaders.
//!
//! A shader is [`STEP`], an entry point, a format that says how elements are stored, and an arithmetic.

/// The layout of the step that a dispatch reads.
pub const STEP: &str = include_str!("../wgsl/step.wgsl");
/// The entry point that takes any step, a word at a time.
pub const WORDS: &str = include_str!("../wgsl/words.wgsl");
/// The entry point that takes one kind of step, 16 bytes at a time.
pub const VECTORS: &str = include_str!("../wgsl/vectors.wgsl");

/// The built-in operations on integers and `bool`.
pub const INTEGER: &str = include_str!("../wgsl/integer.wgsl");
/// The built-in operations on `f32` and the shorter floats, computed on their bits.
pub const SINGLE: &str = concat!(include_str!("../wgsl/single.wgsl"), include_str!("../wgsl/float.wgsl"));
/// The same on `f64`.
pub const DOUBLE: &str = concat!(include_str!("../wgsl/double.wgsl"), include_str!("../wgsl/float.wgsl"));

macro_rules! format_of {
    ($($file:literal),+) => { concat!($(include_str!(concat!("../wgsl/formats/", $file, ".wgsl"))),+) };
}

/// The format of `u8`, `u16`, `u32` and `f32`.
pub const UNSIGNED: &str = format_of!("word", "unsigned");
/// The format of `i8`, `i16` and `i32`.
pub const SIGNED: &str = format_of!("signed");
/// The format of `bool`.
pub const BOOL: &str = format_of!("word", "bool");
/// The format of `f16`.
pub const F16: &str = format_of!("word", "f16");
/// The format of `bf16`.
pub const BF16: &str = format_of!("word", "bf16");
/// The format of `u64` and `f64`.
pub const UNSIGNED_LONG: &str = concat!("alias Value = u64;\n", format_of!("long"));
/// The format of `i64`.
pub const SIGNED_LONG: &str = concat!("alias Value = i64;\n", format_of!("long"));
