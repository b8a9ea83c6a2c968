//! The device for buffers on an NVIDIA GPU.
//!
//! A call works on streams of its own, behind an event on the user's, and the host polls for its
//! end. Nothing on the GPU ever waits for a peer, so work in flight always completes.

mod buffer;
mod capture;
mod device;
mod driver;
mod foreign;
mod gpu;
mod kernel;
mod launch;
mod library;
mod local;
mod nvrtc;
mod parameters;
mod pool;
mod queue;
mod scratch;
mod shard;
mod staging;
mod timeline;
mod workspace;

pub use buffer::{CudaBuffer, CudaPointer};
use cudarc::driver::CudaSlice;
pub use device::Cuda;
pub use foreign::{free_after_all_streams, wait_for_stream};
pub use kernel::CudaKernel;
pub use queue::CudaQueue;

use crate::{Bindings, Element, RankDevice, Result, Scoped};

impl<T: Element> RankDevice<T> for Cuda {
    type Buffer = dyn CudaBuffer<T>;
    type Owned = CudaSlice<T>;
    type Kernel = CudaKernel<T>;
    type Queue<'a> = CudaQueue<'a>;

    fn len(&self, buffer: &Self::Buffer) -> usize {
        buffer.len()
    }

    fn allocate(&self, len: usize) -> Result<CudaSlice<T>> {
        buffer::zeros(&self.stream, len)
    }

    fn begin<'a>(&'a self, bindings: Bindings<'a, Self::Buffer, CudaKernel<T>>) -> Result<CudaQueue<'a>> {
        CudaQueue::new(self, bindings, None)
    }

    fn begin_scoped<'a>(
        &'a self,
        bindings: Bindings<'a, Self::Buffer, CudaKernel<T>>,
        scoped: Scoped,
    ) -> Result<CudaQueue<'a>> {
        CudaQueue::new(self, bindings, Some(scoped))
    }
}
