//! The launcher's processes, pipes and signals on Windows.

mod forwarder;
mod group;
mod signals;

pub use forwarder::{Forwarder, Inlet};
pub use group::{DescriptorLimit, Member, ProcessGroup};
pub use signals::{Signal, catch_signals, obey};
