//! A user's own reduction.
#![allow(unsafe_code)]

use std::{fmt, marker::PhantomData};

use allfold_kernels::cuda::{CUSTOM_NAME, Elements, custom};

use super::{
    device::Cuda,
    driver::{Function, Module},
    gpu::Gpu,
    nvrtc,
};
use crate::{Element, ElementType, Result, error::invalid};

/// A user's own reduction on [`Cuda`], compiled by NVRTC.
///
/// ```no_run
/// use allfold_device::{Cuda, CudaKernel};
///
/// let snippet = "__device__ T combine(T a, T b) { return fabsf(a) < fabsf(b) ? b : a; }";
/// let largest_magnitude = CudaKernel::<f32>::new(&Cuda::new(0)?, snippet)?;
/// # Ok::<(), allfold_device::DeviceError>(())
/// ```
pub struct CudaKernel<T> {
    pub(super) gpu: &'static Gpu,
    pub(super) function: Function,
    pub(super) element: ElementType,
    typed: PhantomData<fn(T) -> T>,
}

impl<T: Element> CudaKernel<T> {
    /// Compiles `snippet` for `device`. An error in it comes back with the compiler's text.
    ///
    /// The snippet is CUDA C++ with no headers that defines `__device__ T combine(T a, T b)`, and
    /// touches no memory but its own. `T` is already defined for a built-in type, as `float` for
    /// `f16` and `bf16`. For [`PlainData`](crate::PlainData) the snippet defines `struct T` too,
    /// with the layout of the Rust type.
    pub fn new(device: &Cuda, snippet: &str) -> Result<Self> {
        let source = match T::TYPE {
            // The formats are named as the variants are.
            ElementType::Builtin(dtype) => custom(Elements::Format(&format!("{dtype:?}")), snippet),
            ElementType::Plain(0) => return Err(invalid("an element must have at least one byte")),
            ElementType::Plain(bytes) => custom(Elements::Struct(bytes), snippet),
        };
        let gpu = device.gpu;
        let mut compiled = gpu.compiled.lock();
        let function = match compiled.get(&source) {
            Some(function) => *function,
            None => {
                let image = nvrtc::compile(&source, gpu.context.compute_capability()?)?;
                // SAFETY: that is NVRTC's whole output.
                let function = unsafe { Module::load(&gpu.context, &image) }?.function(CUSTOM_NAME)?;
                *compiled.entry(source).or_insert(function)
            }
        };
        Ok(Self { gpu, function, element: T::TYPE, typed: PhantomData })
    }
}

impl<T> fmt::Debug for CudaKernel<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "CudaKernel<{}>", self.element)
    }
}
