//! Finds NVIDIA's driver, whether cudarc loads it or was linked with it.
#![allow(unsafe_code)]

use std::sync::{Arc, OnceLock};

use cudarc::driver::{CudaContext, CudaEvent, DriverError, result, sys};
use libloading::Library;

use crate::{
    DeviceError, Result,
    error::{failed, unsupported},
};

const NAME: &str = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };
/// CUDA 12, whose compiler made the built-in kernels.
pub const OLDEST_CUDA: i32 = 12;

/// The driver, with the functions that cudarc lacks when it is built for an older toolkit.
pub struct Driver {
    /// The latest major version of CUDA that it runs.
    pub major: i32,
    context_id: unsafe extern "C" fn(sys::CUcontext, *mut u64) -> sys::CUresult,
    /// From CUDA 12.5.
    record_context: Option<unsafe extern "C" fn(sys::CUcontext, sys::CUevent) -> sys::CUresult>,
    _library: Library,
}

impl Driver {
    /// Starts the driver, which cudarc would panic without.
    pub fn get() -> Result<&'static Self> {
        static DRIVER: OnceLock<Result<Driver>> = OnceLock::new();
        DRIVER.get_or_init(Self::start).as_ref().map_err(Clone::clone)
    }

    fn start() -> Result<Self> {
        // SAFETY: this only loads NVIDIA's library, as any use of CUDA does.
        let library = unsafe { Library::new(NAME) }.map_err(|_| {
            unsupported(format!(
                "no CUDA driver was found ({NAME}): install NVIDIA's driver, and in a container pass the GPU in"
            ))
        })?;
        result::init().map_err(cannot_start)?;
        let mut version = 0;
        // SAFETY: it writes one integer.
        unsafe { sys::cuDriverGetVersion(&mut version) }.result()?;
        let (major, minor) = (version / 1000, version % 1000 / 10);
        if major < OLDEST_CUDA {
            return Err(unsupported(format!(
                "the driver is for CUDA {major}.{minor}; {OLDEST_CUDA}.0 or later is needed"
            )));
        }
        // SAFETY: the field has the type in cuda.h, and the library stays with it.
        let context_id = unsafe { function(&library, "cuCtxGetId") }?;
        // SAFETY: as above.
        let record_context =
            unsafe { function(&library, "cuCtxRecordEvent") }.ok().filter(|_| version >= 12_050);
        Ok(Self { major, context_id, record_context, _library: library })
    }

    /// A number that no other context of this process ever has.
    pub fn context_id(&self, context: &CudaContext) -> Result<u64> {
        let mut id = 0;
        // SAFETY: the context is alive, and it writes one integer.
        unsafe { (self.context_id)(context.cu_ctx(), &mut id) }.result()?;
        Ok(id)
    }

    /// An event after the work that all streams of `context` have now, if this driver can make one.
    pub fn record_context(&self, context: &Arc<CudaContext>) -> Result<Option<CudaEvent>> {
        let Some(record) = self.record_context else { return Ok(None) };
        let event = context.new_event(None)?;
        // SAFETY: the event is of that context, and both are alive.
        unsafe { record(context.cu_ctx(), event.cu_event()) }.result()?;
        Ok(Some(event))
    }
}

fn cannot_start(error: DriverError) -> DeviceError {
    unsupported(match error.0 {
        // cudarc tries `libcuda.so` before the driver's own name, and cannot be told otherwise.
        sys::CUresult::CUDA_ERROR_STUB_LIBRARY => {
            "a toolkit's stub hides the CUDA driver: take its `stubs` folder off the library path".into()
        }
        code => format!("the CUDA driver cannot start: {code:?}"),
    })
}

/// The function of this `name`.
///
/// # Safety
///
/// `F` must be its type, and it must not be called once `library` is dropped.
pub unsafe fn function<F: Copy>(library: &Library, name: &str) -> Result<F> {
    // SAFETY: the caller's promise.
    let symbol = unsafe { library.get::<F>(name) };
    symbol.map(|symbol| *symbol).map_err(|_| failed(format!("NVIDIA's library lacks {name}")))
}
