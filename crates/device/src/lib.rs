//! Element types, reductions, and the devices that hold buffers and reduce them.
//!
//! [`RankDevice`] is the typed edge. It binds one call's buffers to a [`Queue`], which speaks only
//! of bytes, so that the executor above it compiles once. A queue is shaped for a GPU: its work is
//! enqueued and completes later, and its memory is reached through staging buffers.

#[cfg(any(feature = "cuda", feature = "wgpu"))]
mod check;
mod codec;
#[cfg(feature = "cuda")]
mod cuda;
mod device;
mod element;
mod error;
mod host;
mod local;
mod op;
mod queue;
mod sharing;
#[cfg(feature = "wgpu")]
mod wgpu;

pub use codec::Codec;
#[cfg(feature = "cuda")]
pub use cuda::{
    Cuda, CudaBuffer, CudaKernel, CudaPointer, CudaQueue, free_after_all_streams, wait_for_stream,
};
pub use device::{Bindings, Combine, Outputs, RankDevice, Scoped};
pub use element::{DType, Element, ElementType, PlainData};
pub use error::{DeviceError, DeviceErrorKind, Result};
pub use host::{
    BULK_BYTES, Encoding, Host, HostKernel, HostQueue, Process, SharedBuffer, copy_bytes, stream_bytes,
};
#[cfg(target_os = "linux")]
pub use host::{export_host_memory, locate_host_memory};
pub use local::{Factor, LocalCall, LocalCollective, LocalDevice};
pub use op::ReduceOp;
pub use queue::{Area, Download, Operand, Operands, Queue, Span};
pub use sharing::{Export, Import, Route, Sharing};
#[cfg(feature = "wgpu")]
pub use wgpu::{Wgpu, WgpuBuffer, WgpuKernel, WgpuQueue};
