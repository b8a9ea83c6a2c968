//! The launcher's processes, pipes and signals on Unix.

mod descriptors;
mod forwarder;
mod group;
mod signals;

pub use descriptors::DescriptorLimit;
pub use forwarder::{Forwarder, Inlet};
pub use group::{Member, ProcessGroup};
pub use signals::{Signal, catch_signals, obey};
