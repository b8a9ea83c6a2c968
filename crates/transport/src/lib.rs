//! Bytes between ranks: the [`Transport`] trait, its links, rendezvous and liveness.
//!
//! A link is one bounded queue of frames in each direction. It never blocks, and it lends its
//! memory, so that a receiver reduces straight out of it. Everything that links have in common,
//! such as keeping groups apart, is written once above them, in [`mux`].

mod config;
mod doorbell;
mod error;
mod fork;
mod link;
#[cfg(test)]
mod link_checks;
mod memory;
pub mod mux;
mod network;
mod quic;
mod record;
mod rendezvous;
#[cfg(target_os = "linux")]
mod shm;
mod store;
mod tcp;
mod transport;
mod warning;

pub use config::{
    Config, DEFAULT_LIVENESS, DEFAULT_TIMEOUT, MAX_WORLD_SIZE, TransportKind, env_flag, env_value,
    unknown_variables,
};
pub use doorbell::Doorbell;
pub use error::{Result, TransportError, TransportErrorKind};
pub use link::{Frame, Header, Link, Receiver, Sender};
pub use memory::MemoryTransport;
pub use network::connect;
#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub use rendezvous::fuzzing;
pub use store::{FolderStore, MemoryStore, Store};
pub use transport::{Event, Listener, Site, Transport};
pub use warning::warn_once;

/// Ranks connect only if theirs are equal. Raise it when they could misread each other in any
/// layer: set-up, frames or control messages. `tests/wire` pins the bytes of each version.
pub const WIRE_VERSION: u32 = 2;
