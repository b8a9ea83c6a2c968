//! Bytes to one peer: each kind of [`Link`](crate::Link).

#[cfg(test)]
pub(crate) mod checks;
pub(crate) mod deferred;
pub(crate) mod memory;
#[cfg_attr(not(target_os = "linux"), path = "no_shm.rs")]
pub(crate) mod shm;
pub(crate) mod socket;

use std::{
    fmt,
    sync::{Arc, OnceLock},
};

use serde::{Deserialize, Serialize};

use crate::TransportError;

/// Why a peer is gone, once it is. Its link then fails: for a goodbye after the frames that have
/// come, and for anything else at once.
pub(crate) type TerminalError = Arc<OnceLock<TransportError>>;

/// The links between processes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum LinkKind {
    /// Shared memory.
    Shm,
    /// The second stream of the control connection.
    Quic,
    /// TCP connections that drop TLS after the handshake.
    Tcp,
    /// TLS connections.
    Tls,
}

impl LinkKind {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Shm => "shm",
            Self::Quic => "quic",
            Self::Tcp => "tcp",
            Self::Tls => "tls",
        }
    }

    pub(crate) fn is_over_tcp(self) -> bool {
        matches!(self, Self::Tls | Self::Tcp)
    }
}

impl fmt::Display for LinkKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}
