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
//! returning [`Work`]. To bring your own device or link, see [`device`] and [`transport`].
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
mod work;

pub use allfold_algorithms::{Algorithm, Collective};
#[cfg(feature = "cuda")]
pub use allfold_device::{Cuda, CudaBuffer, CudaKernel, CudaPointer};
pub use allfold_device::{
    DType, Element, ElementType, Host, HostKernel, PlainData, RankDevice, ReduceOp, Route, SharedBuffer,
};
#[cfg(feature = "wgpu")]
pub use allfold_device::{Wgpu, WgpuBuffer, WgpuKernel};
#[doc(hidden)]
pub use allfold_runtime::SimulatedClock;
pub use allfold_runtime::{Error, ErrorKind, Result};
pub use allfold_transport::{FolderStore, MemoryStore, Store, TransportKind, TransportList};
#[doc(hidden)]
pub use allfold_transport::{MAX_WORLD_SIZE, log, unknown_variables, warn_once};
pub use builder::Builder;
pub use bytemuck;
pub use calls::{CollectiveStats, DeviceCollective, Gathered, Local, Message, NonBlocking, Sparse};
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
pub mod transport {
    pub use allfold_transport::{
        Doorbell, Event, Frame, Header, Link, Listener, MemoryTransport, Receiver, Result, Sender, Site,
        Transport, TransportError, TransportErrorKind,
    };
}
