//! From a type and an operation to a launch of the one pass in `kernels/cuda/fold.cu`.
#![allow(unsafe_code)]

use std::sync::Arc;

use cudarc::driver::CudaStream;

use super::{
    buffer::Memory,
    driver::{Function, Region},
    gpu::Gpu,
    kernel::CudaKernel,
    parameters::{INLINE_ADDRESSES, Operation, PACK_BYTES, Pass},
};
use crate::{Combine, DType, ElementType, ReduceOp, Result, error::invalid};

const BLOCK_THREADS: u32 = 256;

/// What is done to a float result before it is rounded.
#[derive(Clone, Copy)]
pub enum Epilogue {
    Keep,
    Divide(f64),
    Multiply(f64),
    /// By the one element there.
    MultiplyBy(Region),
}

/// A kernel with its operation.
#[derive(Clone, Copy)]
pub struct Fold {
    function: Function,
    operation: Operation,
    element: ElementType,
    /// Whether the kernel can divide and multiply.
    has_epilogue: bool,
    /// An `f16` average stays in range even where it is not asked to divide.
    saturates: bool,
}

impl Fold {
    /// The reduction of a call on `element`.
    pub fn new<T>(gpu: &Gpu, element: ElementType, combine: &Combine<'_, CudaKernel<T>>) -> Result<Self> {
        match *combine {
            Combine::Op(op) => Self::builtin(gpu, element, op),
            Combine::Kernel(kernel) if std::ptr::eq(kernel.gpu, gpu) => {
                Ok(Self::plain(kernel.function, kernel.element))
            }
            Combine::Kernel(_) => Err(invalid("the kernel was compiled for another CUDA context")),
        }
    }

    pub fn builtin(gpu: &Gpu, element: ElementType, op: ReduceOp) -> Result<Self> {
        op.check(element)?;
        let ElementType::Builtin(dtype) = element else { unreachable!("`check` refuses plain data") };
        let is_bool = dtype == DType::Bool;
        let operation = match op {
            ReduceOp::Prod | ReduceOp::Min if is_bool => Operation::And,
            ReduceOp::Sum | ReduceOp::Max if is_bool => Operation::Or,
            ReduceOp::Sum | ReduceOp::Avg | ReduceOp::PremulSum(_) => Operation::Sum,
            ReduceOp::Prod => Operation::Product,
            ReduceOp::Min => Operation::Min,
            ReduceOp::Max => Operation::Max,
            ReduceOp::Band => Operation::And,
            ReduceOp::Bor => Operation::Or,
            ReduceOp::Bxor => Operation::Xor,
        };
        let is_bitwise = matches!(operation, Operation::And | Operation::Or | Operation::Xor);
        let function = if is_bitwise && !is_bool { gpu.bitwise } else { gpu.kernel(dtype) };
        let saturates = dtype == DType::F16 && op == ReduceOp::Avg;
        Ok(Self { function, operation, element, has_epilogue: dtype.is_float(), saturates })
    }

    /// The copy of one source. A `bool` arrives as 0 or 1 whatever its byte was.
    pub fn copy(gpu: &Gpu, element: ElementType) -> Self {
        let function = if element == DType::Bool.into() { gpu.kernel(DType::Bool) } else { gpu.bitwise };
        Self::plain(function, DType::U8.into())
    }

    fn plain(function: Function, element: ElementType) -> Self {
        Self { function, operation: Operation::Sum, element, has_epilogue: false, saturates: false }
    }

    /// Fails unless this kernel can end with `epilogue`.
    pub fn check(&self, epilogue: Epilogue) -> Result<()> {
        match epilogue {
            Epilogue::Keep => Ok(()),
            _ if !self.has_epilogue => {
                Err(invalid("only a built-in reduction of floats can divide or multiply"))
            }
            Epilogue::MultiplyBy(factor) if factor.len != self.element.size() => {
                Err(invalid(format!("the factor must be one {}", self.element)))
            }
            _ => Ok(()),
        }
    }

    /// Enqueues the fold of the first `sources` of `addresses` into each of the others.
    ///
    /// # Safety
    ///
    /// The regions of `bytes` at all of them, and the factor's, must be valid for it.
    pub unsafe fn launch(
        &self,
        stream: &Arc<CudaStream>,
        addresses: &[u64],
        sources: usize,
        bytes: usize,
        epilogue: Epilogue,
    ) -> Result<()> {
        self.check(epilogue)?;
        let size = self.element.size();
        if !bytes.is_multiple_of(size) {
            return Err(invalid(format!("{bytes} bytes are not whole elements of {}", self.element)));
        }
        let (epilogue, argument) = match epilogue {
            Epilogue::Keep if self.saturates => (1, 1.0_f64.to_bits()),
            Epilogue::Keep => (0, 0),
            Epilogue::Divide(divisor) => (1, divisor.to_bits()),
            Epilogue::Multiply(factor) => (2, factor.to_bits()),
            Epilogue::MultiplyBy(factor) => (3, factor.address),
        };
        // A pack holds whole elements, so it can be aligned only if they are.
        let skew =
            Some(addresses[sources] as usize % PACK_BYTES).filter(|skew| skew % size == 0).unwrap_or(0);
        let threads = match self.element {
            ElementType::Builtin(_) => (skew + bytes).div_ceil(PACK_BYTES),
            ElementType::Plain(_) => bytes / size,
        };
        let blocks = i32::try_from(threads.div_ceil(BLOCK_THREADS as usize))
            .map_err(|_| invalid(format!("{bytes} bytes are too many for one kernel")))?;

        let table = (addresses.len() > INLINE_ADDRESSES).then(|| stream.clone_htod(addresses)).transpose()?;
        let mut pass = Pass {
            bytes: bytes as u64,
            skew: skew as u64,
            argument,
            table: table.as_ref().map_or(0, |table| table.read_on(stream).address),
            sources: sources as u32,
            destinations: (addresses.len() - sources) as u32,
            operation: self.operation,
            finish: epilogue,
            addresses: [0; INLINE_ADDRESSES],
        };
        if table.is_none() {
            pass.addresses[..addresses.len()].copy_from_slice(addresses);
        }
        // SAFETY: the caller's promise. Every function here is of `fold.cu`, and the table is freed after it.
        unsafe { self.function.launch(stream, blocks as u32, BLOCK_THREADS, &mut pass) }
    }
}
