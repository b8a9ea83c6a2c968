//! What can go wrong between ranks.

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
