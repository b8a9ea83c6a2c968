//! Keeps calls out of CUDA graphs, and out of the way of other streams' captures.
#![allow(unsafe_code)]

use std::marker::PhantomData;

use cudarc::driver::{CudaStream, DriverError, sys};

use crate::{Result, error::unsupported};

/// Fails if `stream` is being captured: its work would not run, and the host would wait for it.
pub fn refuse_capture(stream: &CudaStream) -> Result<()> {
    match stream.capture_status() {
        Ok(sys::CUstreamCaptureStatus::CU_STREAM_CAPTURE_STATUS_NONE) => Ok(()),
        // The second is the default stream's answer while a blocking stream is captured.
        Ok(_) | Err(DriverError(sys::CUresult::CUDA_ERROR_STREAM_CAPTURE_IMPLICIT)) => {
            Err(unsupported("a call cannot be captured in a CUDA graph: end the stream's capture first"))
        }
        Err(error) => Err(error.into()),
    }
}

/// Lets this thread poll, wait and allocate until it is dropped. By default the driver refuses those
/// while any thread captures a graph, and spoils that graph.
#[must_use]
pub struct RelaxedCapture {
    earlier: Option<sys::CUstreamCaptureMode>,
    this_thread: PhantomData<*const ()>,
}

impl RelaxedCapture {
    pub fn enter() -> Self {
        let earlier = exchange(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED);
        Self { earlier, this_thread: PhantomData }
    }
}

impl Drop for RelaxedCapture {
    fn drop(&mut self) {
        self.earlier.and_then(exchange);
    }
}

fn exchange(mut mode: sys::CUstreamCaptureMode) -> Option<sys::CUstreamCaptureMode> {
    // SAFETY: it reads and writes one mode.
    unsafe { sys::cuThreadExchangeStreamCaptureMode(&mut mode) }.result().ok().map(|()| mode)
}
