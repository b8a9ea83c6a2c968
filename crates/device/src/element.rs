//! The types that buffers hold.

use std::{fmt, str::FromStr};

use half::{bf16, f16};

use crate::{DeviceError, DeviceErrorKind};

/// A type that collectives can carry: one of [`DType`]'s, `usize`, `isize`, a user's [`PlainData`], or an
/// array of any of those but `bool`.
///
/// `usize` and `isize` are the integers of their width. An array counts as one element, and a
/// [`ReduceOp`](crate::ReduceOp) combines each of its numbers with those in the same place.
pub trait Element: bytemuck::NoUninit + bytemuck::Zeroable + Send + Sync + sealed::Sealed {
    /// The type's tag.
    const TYPE: ElementType;

    /// The type of the numbers in an array.
    #[doc(hidden)]
    const SCALAR: Option<DType> = None;

    /// Whether a device may take a buffer of this type for one of `element`.
    #[doc(hidden)]
    #[inline(always)]
    fn can_be_read_as(element: ElementType) -> bool {
        element == Self::TYPE
            || Self::TYPE == DType::U8.into()
            || Self::SCALAR.map(Into::into) == Some(element)
    }
}

/// Marks a user's own struct as an [`Element`]. It can be moved, and reduced by a kernel.
pub trait PlainData: bytemuck::Pod + Send + Sync {}

impl<T: PlainData> sealed::Sealed for T {}
impl<T: PlainData> Element for T {
    const TYPE: ElementType = ElementType::Plain(size_of::<T>());
}

impl<T: Element + bytemuck::Pod, const N: usize> sealed::Sealed for [T; N] {}
impl<T: Element + bytemuck::Pod, const N: usize> Element for [T; N] {
    const TYPE: ElementType = ElementType::Plain(size_of::<Self>());
    const SCALAR: Option<DType> = match T::TYPE {
        ElementType::Builtin(dtype) => Some(dtype),
        ElementType::Plain(_) => T::SCALAR,
    };
}

impl sealed::Sealed for usize {}
impl Element for usize {
    const TYPE: ElementType = if Self::BITS == 64 { u64::TYPE } else { u32::TYPE };
}

impl sealed::Sealed for isize {}
impl Element for isize {
    const TYPE: ElementType = if Self::BITS == 64 { i64::TYPE } else { i32::TYPE };
}

mod sealed {
    /// Devices rely on every element but `bool` being valid for any bytes.
    pub trait Sealed {}
}

/// An [`Element`]'s tag at run time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ElementType {
    /// A type that the built-in reductions know.
    Builtin(DType),
    /// Plain data of this many bytes.
    Plain(usize),
}

impl ElementType {
    /// The bytes of one element.
    #[inline]
    pub const fn size(self) -> usize {
        match self {
            Self::Builtin(dtype) => dtype.size(),
            Self::Plain(size) => size,
        }
    }
}

impl From<DType> for ElementType {
    fn from(dtype: DType) -> Self {
        Self::Builtin(dtype)
    }
}

impl fmt::Display for ElementType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Builtin(dtype) => dtype.fmt(f),
            Self::Plain(size) => write!(f, "{size}-byte struct"),
        }
    }
}

macro_rules! builtin_types {
    ($($variant:ident: $type:ident $($alias:literal)*,)*) => {
        /// A built-in element type. It parses from Rust's name or nccl-tests', in any letter case.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum DType {
            $(#[doc = concat!("`", stringify!($type), "`")] $variant,)*
        }

        impl DType {
            /// Every built-in type.
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The bytes of one element.
            #[inline]
            pub const fn size(self) -> usize {
                match self { $(Self::$variant => size_of::<$type>(),)* }
            }

            /// Rust's name, then the other spellings.
            const fn names(self) -> &'static [&'static str] {
                match self { $(Self::$variant => &[stringify!($type), $($alias),*],)* }
            }
        }

        $(
            impl sealed::Sealed for $type {}
            impl Element for $type {
                const TYPE: ElementType = ElementType::Builtin(DType::$variant);
            }
        )*
    };
}

builtin_types! {
    I8: i8 "int8",
    I16: i16 "int16",
    I32: i32 "int32" "int",
    I64: i64 "int64",
    U8: u8 "uint8",
    U16: u16 "uint16",
    U32: u32 "uint32",
    U64: u64 "uint64",
    F16: f16 "float16" "half",
    Bf16: bf16 "bfloat16",
    F32: f32 "float32" "float",
    F64: f64 "float64" "double",
    Bool: bool,
}

impl DType {
    /// Whether this is a floating-point type.
    #[inline]
    pub const fn is_float(self) -> bool {
        matches!(self, Self::F16 | Self::Bf16 | Self::F32 | Self::F64)
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.names()[0])
    }
}

impl FromStr for DType {
    type Err = DeviceError;

    fn from_str(text: &str) -> Result<Self, DeviceError> {
        let name = text.trim().to_ascii_lowercase();
        Self::ALL.iter().copied().find(|dtype| dtype.names().contains(&name.as_str())).ok_or_else(|| {
            let known: Vec<String> = Self::ALL.iter().map(Self::to_string).collect();
            let message = format!("unknown type {text:?}; the types are {}", known.join(", "));
            DeviceError::new(DeviceErrorKind::InvalidArgument, message)
        })
    }
}
