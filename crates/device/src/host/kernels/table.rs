//! Which loops serve each type and operation.

use super::{
    arithmetic::{And, Max, Min, Operation, Or, Product, Sum, Xor},
    format::{Bf16, Bool, Format, Plain},
    level::{InstructionSet, Kernel},
};
use crate::{DType, ReduceOp};

/// The passes of one type and operation. A fold of many operands keeps a *partial* result, which is
/// `f32` for the 16-bit floats and the element's own type otherwise.
pub struct Kernels {
    /// element = element ∘ element
    pub pair: Kernel,
    /// partial = element ∘ element
    pub first: Kernel,
    /// partial = partial ∘ element
    pub middle: Kernel,
    /// element = partial ∘ element
    pub last: Kernel,
    /// The bytes of a partial result for each byte of an element.
    pub widening: usize,
}

fn passes<I, Element, Partial, Op, const LANES: usize>() -> &'static Kernels
where
    I: InstructionSet,
    Element: Format,
    Partial: Format<Value = Element::Value>,
    Op: Operation<Element::Value>,
{
    &const {
        Kernels {
            pair: Kernel::new::<I, (Element, Op, Element, Element), LANES>(),
            first: Kernel::new::<I, (Element, Op, Element, Partial), LANES>(),
            middle: Kernel::new::<I, (Partial, Op, Element, Partial), LANES>(),
            last: Kernel::new::<I, (Partial, Op, Element, Element), LANES>(),
            widening: size_of::<Partial::Stored>() / size_of::<Element::Stored>(),
        }
    }
}

/// The bytes of values in a block: a cache line, and the widest vector register.
const BLOCK_BYTES: usize = 64;

/// The kernels of `op`, which must be defined for `dtype`.
pub(super) fn kernels<I: InstructionSet>(dtype: DType, op: ReduceOp) -> &'static Kernels {
    macro_rules! plain {
        ($number:ty, $op:ty) => {
            passes::<I, Plain<$number>, Plain<$number>, $op, { BLOCK_BYTES / size_of::<$number>() }>()
        };
    }
    // Wrapping arithmetic ignores the sign, and bitwise operations the width too, so those types
    // share their loops.
    macro_rules! integer {
        ($integer:ty, $unsigned:ty) => {
            match op {
                ReduceOp::Sum | ReduceOp::Avg | ReduceOp::PremulSum(_) => plain!($unsigned, Sum),
                ReduceOp::Prod => plain!($unsigned, Product),
                ReduceOp::Min => plain!($integer, Min),
                ReduceOp::Max => plain!($integer, Max),
                ReduceOp::Band => plain!(u8, And),
                ReduceOp::Bor => plain!(u8, Or),
                ReduceOp::Bxor => plain!(u8, Xor),
            }
        };
    }
    macro_rules! float {
        ($format:ty, $value:ty) => {{
            const LANES: usize = BLOCK_BYTES / size_of::<$value>();
            match op {
                ReduceOp::Prod => passes::<I, $format, Plain<$value>, Product, LANES>(),
                ReduceOp::Min => passes::<I, $format, Plain<$value>, Min, LANES>(),
                ReduceOp::Max => passes::<I, $format, Plain<$value>, Max, LANES>(),
                _ => passes::<I, $format, Plain<$value>, Sum, LANES>(),
            }
        }};
    }
    match dtype {
        DType::I8 => integer!(i8, u8),
        DType::I16 => integer!(i16, u16),
        DType::I32 => integer!(i32, u32),
        DType::I64 => integer!(i64, u64),
        DType::U8 => integer!(u8, u8),
        DType::U16 => integer!(u16, u16),
        DType::U32 => integer!(u32, u32),
        DType::U64 => integer!(u64, u64),
        DType::F16 => float!(I::F16, f32),
        DType::Bf16 => float!(Bf16, f32),
        DType::F32 => float!(Plain<f32>, f32),
        DType::F64 => float!(Plain<f64>, f64),
        DType::Bool => match op {
            ReduceOp::Prod | ReduceOp::Min | ReduceOp::Band => passes::<I, Bool, Bool, And, BLOCK_BYTES>(),
            ReduceOp::Bxor => passes::<I, Bool, Bool, Xor, BLOCK_BYTES>(),
            _ => passes::<I, Bool, Bool, Or, BLOCK_BYTES>(),
        },
    }
}
