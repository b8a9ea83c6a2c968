//! For memory that is shared with libraries whose streams cudarc knows nothing of, as Python's arrays are.
#![allow(unsafe_code)]

use cudarc::driver::{CudaSlice, CudaStream, result};

use super::{
    capture::{RelaxedCapture, refuse_capture},
    driver,
    gpu::Gpu,
    library::Driver,
};
use crate::Result;

/// Blocks until `stream` has done its work. It spoils no capture, so a stream that is in one is an error.
pub fn wait_for_stream(stream: &CudaStream) -> Result<()> {
    refuse_capture(stream)?;
    let _mode = RelaxedCapture::enter();
    driver::wait(stream)
}

/// Frees `slice` after the work that every stream of its context has now. After an error it stays allocated.
///
/// The host waits only before CUDA 12.5, or on a GPU without memory pools. Following just the streams that
/// were named to DLPack would miss others, and they may have been destroyed.
pub fn free_after_all_streams(slice: CudaSlice<u8>) -> Result<()> {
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
