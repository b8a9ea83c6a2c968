//! Bytes between ranks: the [`Transport`] trait, and the transport between real processes.
//!
//! | Module | Its job |
//! |---|---|
//! | `bootstrap` | Set-up, which hands the peer table round |
//! | `admission` | The same for a job that can grow, for as long as it runs |
//! | [`control`] | Who is in the job and whether they live, and connecting two ranks on demand |
//! | `links` | Frames to one peer: shared memory, a socket, or memory within one process |
//! | `sockets` | Byte streams over TCP, Unix sockets and QUIC, served by the one `reactor` |
//! | [`mux`] | Many groups over one link to each peer |
//! | [`status`] | How `allfold status` reaches a running job |
//!
//! A link is one bounded queue of frames in each direction. It never blocks, and it lends its
//! memory, so that a receiver reduces straight out of it.

mod admission;
mod bootstrap;
mod chooser;
mod config;
pub mod control;
mod doorbell;
mod error;
mod fork;
#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub mod fuzzing;
mod lease;
mod link;
mod links;
pub mod log;
pub mod mux;
mod network;
mod reactor;
mod sockets;
pub mod status;
mod store;
mod transport;
mod warning;
#[cfg(all(test, target_os = "linux"))]
mod wire_tests;

pub use admission::{Admission, Requests, Roster};
pub use chooser::{Chooser, Cost};
pub use config::{
    Config, DEFAULT_LIVENESS, DEFAULT_TIMEOUT, MAX_WORLD_SIZE, TransportKind, TransportList, env_duration,
    env_flag, env_value, parse_duration, unknown_variables,
};
pub use doorbell::Doorbell;
pub use error::{Result, TransportError, TransportErrorKind};
pub use lease::{Lease, Leases};
pub use link::{Frame, Header, Link, Receiver, Sender};
pub use links::memory::MemoryTransport;
pub use network::connect;
pub use store::{FolderStore, MemoryStore, Store};
pub use transport::{Event, Listener, Site, Transport};
pub use warning::{warn, warn_once};

/// Ranks connect only if theirs are equal. Raise it when they could misread each other in any
/// layer: set-up, frames or control messages. `tests/wire` pins the bytes of each version.
pub const WIRE_VERSION: u32 = 2;
