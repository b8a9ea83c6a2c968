//! What can go wrong between ranks.

use std::{fmt::Display, io};

/// The result of a transport's operation.
pub type Result<T, E = TransportError> = std::result::Result<T, E>;

/// A failure of set-up or of a link. Its message names the cause.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct TransportError {
    kind: TransportErrorKind,
    message: Box<str>,
}

/// The class of a [`TransportError`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum TransportErrorKind {
    /// A setting or an environment variable is missing or malformed.
    Config,
    /// The ranks could not meet: a taken port, a wrong secret, a clash, an absent rank.
    Setup,
    /// This rank of the world said goodbye.
    Left(usize),
    /// This rank of the world died, fell silent or broke the protocol.
    Lost(usize),
    /// The local system refused something that a link needs.
    Io,
}

impl TransportError {
    /// An error of `kind`, shown as `message`.
    pub fn new(kind: TransportErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into().into() }
    }

    /// The error for needing `rank` after its goodbye.
    pub fn left(rank: usize) -> Self {
        Self::new(TransportErrorKind::Left(rank), format!("rank {rank} left"))
    }

    /// The class of this error.
    pub fn kind(&self) -> TransportErrorKind {
        self.kind
    }
}

/// The error for something that the local system refused.
pub(crate) fn refused(what: impl Display, error: &io::Error) -> TransportError {
    TransportError::new(TransportErrorKind::Io, format!("{what}: {}", explain(error)))
}

/// `error` in words, with what to do about it if that is known.
pub(crate) fn explain(error: &io::Error) -> String {
    let hint = if is_out_of_files(error) { "; the limit on open files (ulimit -n) is too low" } else { "" };
    format!("{error}{hint}")
}

pub(crate) fn is_out_of_files(error: &io::Error) -> bool {
    // EMFILE has this number on every Unix, and no `ErrorKind`.
    cfg!(unix) && error.raw_os_error() == Some(24)
}
