//! The forms in which floats cross a slow link.

use std::str::FromStr;

use crate::{DeviceError, DeviceErrorKind, Result};

/// How a compressed call rounds what it sends. It parses from its name, in any letter case.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, strum::Display)]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum Codec {
    /// Two bytes a value, with 8 significant bits and the range of `f32`.
    Bf16,
    /// One byte a value, in steps of 1/127 of the largest magnitude in its block of 128.
    Int8,
}

impl Codec {
    /// Every codec.
    pub const ALL: &[Self] = &[Self::Bf16, Self::Int8];
}

impl FromStr for Codec {
    type Err = DeviceError;

    fn from_str(text: &str) -> Result<Self> {
        match text.trim().to_ascii_lowercase().as_str() {
            "bf16" | "bfloat16" => Ok(Self::Bf16),
            "int8" | "i8" => Ok(Self::Int8),
            _ => Err(DeviceError::new(
                DeviceErrorKind::InvalidArgument,
                format!("unknown codec {text:?}; the codecs are bf16 and int8"),
            )),
        }
    }
}
