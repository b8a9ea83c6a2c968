//! For memory that is shared with libraries whose streams cudarc knows nothing of, as Python's arrays are.
#![allow(unsafe_code)]

use cudarc::driver::{CudaContext, CudaSlice, CudaStream, result};

use super::{
    capture::{RelaxedCapture, refuse_capture},
    driver,
    gpu::Gpu,
    library::Driver,
};
use crate::Result;

/// Blocks until `stream` has done its work. It spoils no capture, so a stream that is in one is an error.
pub fn wait_for_stream(stream: &CudaStream) -> Result<()> {
    apart_from_kept_error(stream.context(), || {
        refuse_capture(stream)?;
        let _mode = RelaxedCapture::enter();
        driver::wait(stream)
    })
}

/// An error that cudarc has kept from an earlier drop would end `work` before it has waited.
fn apart_from_kept_error(context: &CudaContext, work: impl FnOnce() -> Result<()>) -> Result<()> {
    let (kept_error, outcome) = (context.check_err(), work());
    context.record_err(kept_error);
    outcome
}

/// Frees `slice` after the work that every stream of its context has now. After an error it stays allocated.
///
/// The host waits only before CUDA 12.5, or on a GPU without memory pools. Following just the streams that
/// were named to DLPack would miss others, and they may have been destroyed.
pub fn free_after_all_streams(slice: CudaSlice<u8>) -> Result<()> {
    apart_from_kept_error(&slice.context().clone(), || free(slice))
}

fn free(slice: CudaSlice<u8>) -> Result<()> {
    let (context, address) = (slice.context().clone(), slice.leak());
    let _mode = RelaxedCapture::enter();
    if !context.has_async_alloc() {
        context.synchronize()?;
        // SAFETY: the slice owned it, and no work is in flight.
        return Ok(unsafe { result::free_sync(address) }?);
    }
    let stream = &Gpu::of(&context)?.free_stream;
    match Driver::get()?.record_context(&context)? {
        Some(event) => stream.wait(&event)?,
        None => context.synchronize()?,
    }
    // SAFETY: the slice owned it, and the stream is after all work that could use it.
    Ok(unsafe { result::free_async(address, stream.cu_stream()) }?)
}
