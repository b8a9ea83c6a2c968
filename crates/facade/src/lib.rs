//! All-reduce and its family, across processes and machines.
//!
//! ```
//! use allfold::{Communicator, Host, ReduceOp};
//!
//! fn main() -> allfold::Result<()> {
//!     let world = Communicator::from_env()?; // with no launcher, a world of one
//!     let mut gradients = vec![world.rank() as f32; 1 << 20];
//!     let stats = world.on(&Host).all_reduce(&mut gradients, ReduceOp::Sum)?;
//!     println!("rank {} of {}: {stats:?}", world.rank(), world.world_size());
//!     Ok(())
//! }
//! ```
//!
//! A [`Communicator`] is one rank's membership of a group. [`Communicator::on`] pairs it with a
//! device, which gives the collectives of [`DeviceCollective`]; [`NonBlocking`] has the same calls,
//! returning [`Work`]. Unlike NCCL's calls, neither is stream-ordered: wait for a call before you
//! enqueue GPU work on its buffers. For your own memory or network, see [`device`] and [`transport`].
//!
//! Every rank of a group makes the same collective calls in the same order. No call hangs: ranks
//! that disagree, a rank that is lost and a deadline that passes are each an [`Error`] on every
//! rank, which names the first cause.

#![forbid(unsafe_code)]

mod builder;
mod calls;
mod communicator;
mod elastic;
mod recorder;
mod reduction;
mod run_local;
mod work;

pub use allfold_algorithms::{Algorithm, Collective};
/// To derive `Pod` and `Zeroable`, use allfold's re-export of `bytemuck` as below. The struct must have
/// no padding.
///
/// ```
/// use allfold::{Communicator, Host, HostKernel, PlainData, Reduction, bytemuck};
///
/// #[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
/// #[bytemuck(crate = "allfold::bytemuck")]
/// #[repr(C)]
/// struct Bounds {
///     low: f64,
///     high: f64,
/// }
///
/// impl PlainData for Bounds {}
///
/// let hull = Reduction::kernel(HostKernel::new(|so_far: &mut [Bounds], next: &[Bounds]| {
///     for (a, b) in so_far.iter_mut().zip(next) {
///         *a = Bounds { low: a.low.min(b.low), high: a.high.max(b.high) };
///     }
/// }));
/// let world = Communicator::from_env()?;
/// let all = world.on(&Host).all_reduce_value(Bounds { low: -1.0, high: 2.0 }, &hull)?;
/// assert!(all.low <= -1.0 && all.high >= 2.0);
/// # Ok::<(), allfold::Error>(())
/// ```
///
pub use allfold_device::PlainData;
pub use allfold_device::{
    Codec, DType, Element, ElementType, Host, HostKernel, RankDevice, ReduceOp, Route, SharedBuffer,
};
#[cfg(feature = "cuda")]
pub use allfold_device::{Cuda, CudaBuffer, CudaKernel, CudaPointer};
#[cfg(feature = "wgpu")]
pub use allfold_device::{Wgpu, WgpuBuffer, WgpuKernel};
#[doc(hidden)]
pub use allfold_runtime::SimulatedClock;
pub use allfold_runtime::{Error, ErrorFeedback, ErrorKind, Result};
pub use allfold_transport::{FolderStore, MemoryStore, Store, TransportKind, TransportList};
#[doc(hidden)]
pub use allfold_transport::{MAX_WORLD_SIZE, log, unknown_variables, warn_once};
pub use builder::Builder;
pub use bytemuck;
pub use calls::{
    CallOptions, CollectiveStats, DeviceCollective, Gathered, Local, Message, NonBlocking, Received, Scope,
    Sparse, scope,
};
pub use communicator::Communicator;
#[cfg(feature = "cuda")]
pub use cudarc;
pub use elastic::{Elastic, State, Visitor};
#[doc(hidden)]
pub use elastic::{Next, Steps};
pub use half::{bf16, f16};
pub use reduction::Reduction;
#[cfg(feature = "wgpu")]
pub use wgpu;
pub use work::{Failed, Work};

/// What it takes to implement [`RankDevice`] for your own memory.
pub mod device {
    pub use allfold_device::{
        Area, Bindings, Combine, DeviceError, DeviceErrorKind, Download, Factor, LocalCall, LocalCollective,
        LocalDevice, Operand, Operands, Outputs, Queue, Result, Span,
    };
}

/// What it takes to carry allfold over your own links, with [`Builder::connect_over`].
///
/// A [`Transport`](transport::Transport) replaces all the built-in links. Besides carrying frames, it
/// connects the ranks, delivers control messages, wakes waiting threads and reports lost peers.
pub mod transport {
    pub use allfold_transport::{
        Doorbell, Event, Frame, Header, Link, Listener, MemoryTransport, Receiver, Result, Sender, Site,
        Transport, TransportError, TransportErrorKind,
    };
}
