//! What a dispatch computes: the shader and the operation of a call, and how each result ends.

use std::sync::Arc;

use wgpu::Features;

use super::{
    context::{CALL_SLOTS, Context},
    custom::WgpuKernel,
    region::Region,
    shader::{Pipeline, Shader},
    source::Variant,
};
use crate::{Combine, DType, ElementType, ReduceOp, Result, error::invalid};

/// A compiled reduction.
pub struct Reducer {
    pub shader: Arc<Shader>,
    /// The variant that takes any step.
    pub words: Pipeline,
    /// A step may be cut at any multiple of this.
    pub element_bytes: u64,
    /// The shader's `operation()`.
    pub operation: u32,
    /// The type, if the reduction is a built-in one on floats.
    float: Option<DType>,
    /// Whether results stay within `f16`'s range, even where they are not divided.
    saturates: bool,
}

/// What becomes of a folded value.
#[derive(Clone, Copy)]
pub enum Epilogue<'a> {
    Keep,
    /// The number is the bits of the type that values are folded in.
    Divide(u64),
    Multiply(u64),
    MultiplyByElement(&'a Region),
}

impl Epilogue<'_> {
    /// The shader's `ending()`, and its number.
    pub fn encode(self) -> (u32, u64) {
        match self {
            Self::Keep => (0, 0),
            Self::Divide(number) => (1, number),
            Self::Multiply(number) => (2, number),
            Self::MultiplyByElement(_) => (3, 0),
        }
    }
}

impl Reducer {
    /// Compiles `combine` for dispatches of `slots` buffers, or says why the device cannot do it.
    pub fn new<T>(
        context: &Context,
        element: ElementType,
        combine: &Combine<'_, WgpuKernel<T>>,
        slots: usize,
    ) -> Result<Self> {
        match *combine {
            Combine::Op(op) => Self::builtin(context, element, op, slots),
            Combine::Kernel(kernel) => Self::of(context, kernel.shader(context, element)?, slots),
        }
    }

    /// Moves any bytes, when it is given one operand and one destination.
    pub fn copier(context: &Context) -> Result<Self> {
        Ok(Self { element_bytes: 1, ..Self::of(context, context.shader(DType::U32), CALL_SLOTS)? })
    }

    /// What an invocation of `words` writes: a word, or an element if that is longer.
    pub fn unit_bytes(&self) -> u64 {
        self.element_bytes.max(4)
    }

    fn of(context: &Context, shader: Arc<Shader>, slots: usize) -> Result<Self> {
        let words = shader.pipeline(&context.device, Variant::Words { slots })?;
        let element_bytes = shader.source.element_bytes as u64;
        Ok(Self { shader, words, element_bytes, operation: 0, float: None, saturates: false })
    }

    fn builtin(context: &Context, element: ElementType, op: ReduceOp, slots: usize) -> Result<Self> {
        op.check(element)?;
        let ElementType::Builtin(dtype) = element else { unreachable!("`check` refuses plain data") };
        if dtype.size() == 8 {
            context.require(Features::SHADER_INT64, dtype)?;
        }
        let operation = match op {
            ReduceOp::Sum | ReduceOp::Avg | ReduceOp::PremulSum(_) => 0,
            ReduceOp::Prod => 1,
            ReduceOp::Min => 2,
            ReduceOp::Max => 3,
            ReduceOp::Band => 4,
            ReduceOp::Bor => 5,
            ReduceOp::Bxor => 6,
        };
        Ok(Self {
            operation,
            float: Some(dtype).filter(|dtype| dtype.is_float()),
            saturates: (dtype, op) == (DType::F16, ReduceOp::Avg),
            ..Self::of(context, context.shader(dtype), slots)?
        })
    }

    pub fn dividing(&self, divisor: Option<f64>) -> Result<Epilogue<'static>> {
        match divisor.or(self.saturates.then_some(1.0)) {
            Some(divisor) => self.bits(divisor).map(Epilogue::Divide),
            None => Ok(Epilogue::Keep),
        }
    }

    pub fn multiplying(&self, factor: f64) -> Result<Epilogue<'static>> {
        self.bits(factor).map(Epilogue::Multiply)
    }

    pub fn multiplying_by<'a>(&self, factor: Option<&'a Region>) -> Result<Epilogue<'a>> {
        let dtype = self.float()?;
        let factor = factor.filter(|factor| factor.len == dtype.size() as u64);
        let factor = factor.ok_or_else(|| invalid(format!("the factor must be one {dtype}")))?;
        Ok(Epilogue::MultiplyByElement(factor))
    }

    fn bits(&self, number: f64) -> Result<u64> {
        Ok(if self.float()? == DType::F64 { number.to_bits() } else { (number as f32).to_bits().into() })
    }

    fn float(&self) -> Result<DType> {
        self.float.ok_or_else(|| invalid("only a built-in reduction of floats can multiply or divide"))
    }
}
