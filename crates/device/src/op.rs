//! The built-in reductions.

use std::str::FromStr;

use crate::{DeviceError, DeviceErrorKind, ElementType, Result};

/// A built-in reduction. It parses from its command-line name, `mean` or `product`, in any letter case.
#[derive(Clone, Copy, Debug, PartialEq, strum::Display)]
#[strum(serialize_all = "kebab-case")]
#[non_exhaustive]
pub enum ReduceOp {
    /// The sum. Integers wrap; for `bool` it is *or*.
    Sum,
    /// The sum divided by the number of ranks, for floats. An `f16` average never overflows.
    Avg,
    /// The product. Integers wrap; for `bool` it is *and*.
    Prod,
    /// The least value: NaN if any rank has one, and -0 below +0. For `bool` it is *and*.
    Min,
    /// The greatest value: NaN if any rank has one, and +0 above -0. For `bool` it is *or*.
    Max,
    /// Bitwise *and*, for integers and `bool`.
    Band,
    /// Bitwise *or*, for integers and `bool`.
    Bor,
    /// Bitwise *exclusive or*, for integers and `bool`.
    Bxor,
    /// The sum of each rank's values times that rank's own factor, for floats.
    PremulSum(f64),
}

impl ReduceOp {
    /// Every operation, with a factor of 1 for [`ReduceOp::PremulSum`].
    pub const ALL: &[Self] = &[
        Self::Sum,
        Self::Avg,
        Self::Prod,
        Self::Min,
        Self::Max,
        Self::Band,
        Self::Bor,
        Self::Bxor,
        Self::PremulSum(1.0),
    ];

    /// Fails, with the reason, unless this operation is defined for `element`.
    #[inline]
    pub fn check(self, element: impl Into<ElementType>) -> Result<()> {
        let element = element.into();
        let needs = match (self, element) {
            (_, ElementType::Plain(_)) => "a built-in type (reduce your own with a kernel)",
            (Self::Avg | Self::PremulSum(_), ElementType::Builtin(dtype)) if !dtype.is_float() => {
                "a float type"
            }
            (Self::Band | Self::Bor | Self::Bxor, ElementType::Builtin(dtype)) if dtype.is_float() => {
                "an integer type or bool"
            }
            _ => return Ok(()),
        };
        Err(DeviceError::new(
            DeviceErrorKind::InvalidArgument,
            format!("{self} needs {needs}, not {element}"),
        ))
    }
}

impl FromStr for ReduceOp {
    type Err = DeviceError;

    fn from_str(text: &str) -> Result<Self> {
        let name = text.trim().to_ascii_lowercase().replace('_', "-");
        let name = match name.as_str() {
            "mean" => "avg",
            "product" => "prod",
            name => name,
        };
        Self::ALL.iter().copied().find(|op| op.to_string() == name).ok_or_else(|| {
            let known: Vec<String> = Self::ALL.iter().map(Self::to_string).collect();
            let message = format!("unknown operation {text:?}; the operations are {}", known.join(", "));
            DeviceError::new(DeviceErrorKind::InvalidArgument, message)
        })
    }
}
