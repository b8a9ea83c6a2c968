//! The one error type.

use std::fmt;

use allfold_algorithms::NotApplicable;
use allfold_device::{DeviceError, DeviceErrorKind};
use allfold_transport::{TransportError, TransportErrorKind};
use serde::{Deserialize, Serialize};

/// The result of a call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. Its message names the cause, and ranks by their number in the world.
#[derive(Clone, thiserror::Error)]
#[error("{}", .0.cause.message)]
pub struct Error(Box<Details>);

#[derive(Clone)]
struct Details {
    cause: Cause,
    recent_calls: Vec<String>,
}

/// The part of an error that travels to other ranks.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Cause {
    pub kind: ErrorKind,
    pub message: String,
    pub ranks: Vec<usize>,
}

/// The class of an [`Error`].
///
/// After [`InvalidArgument`](Self::InvalidArgument) or [`Unsupported`](Self::Unsupported) from a
/// call's own checks, nothing was sent or changed and the group is as it was. Any other error from
/// a call, but for [`Cancelled`](Self::Cancelled), fails its group for good, on every rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[cfg_attr(test, derive(strum::EnumIter))]
#[non_exhaustive]
pub enum ErrorKind {
    /// A setting or an environment variable is missing or malformed.
    Config,
    /// The ranks could not meet.
    Setup,
    /// A length, a root, a count or an operation is wrong.
    InvalidArgument,
    /// The device or the chosen algorithm cannot do this call.
    Unsupported,
    /// Two ranks made different calls.
    Mismatch,
    /// The call's deadline passed.
    Timeout,
    /// A rank that the call needs has closed its communicator.
    Left,
    /// A rank died or fell silent, or `Communicator::shrink` found too few.
    Lost,
    /// A rank aborted the group.
    Aborted,
    /// A device, or a user's kernel, failed.
    Device,
    /// The system refused something that a link needs.
    Io,
    /// A receive was cancelled by `Work::cancel`. Its buffer and its group are as they were.
    Cancelled,
}

impl Cause {
    pub fn new(kind: ErrorKind, message: impl Into<String>, ranks: impl Into<Vec<usize>>) -> Self {
        Self { kind, message: message.into(), ranks: ranks.into() }
    }

    /// The same cause, told as happening in `context`.
    pub fn within(self, context: impl fmt::Display) -> Self {
        Self { message: format!("{context}: {}", self.message), ..self }
    }
}

impl Error {
    #[doc(hidden)]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Cause::new(kind, message, []).into()
    }

    #[doc(hidden)]
    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidArgument, message)
    }

    #[doc(hidden)]
    pub fn lost(ranks: Vec<usize>) -> Self {
        Cause::new(ErrorKind::Lost, "a rank is lost", ranks).into()
    }

    pub(crate) fn after(cause: Cause, recent_calls: Vec<String>) -> Self {
        Self(Box::new(Details { cause, recent_calls }))
    }

    pub(crate) fn into_cause(self) -> Cause {
        self.0.cause
    }

    /// The class of this error.
    pub fn kind(&self) -> ErrorKind {
        self.0.cause.kind
    }

    /// The ranks of the world that it is about: the two that disagreed, those that never entered a
    /// call that timed out, or the one that left, was lost, aborted or whose device failed.
    pub fn ranks(&self) -> &[usize] {
        &self.0.cause.ranks
    }

    /// This rank's last collectives in the group that failed, oldest first.
    pub fn recent_calls(&self) -> &[String] {
        &self.0.recent_calls
    }
}

// `main` and `unwrap` print this form, so it has to be readable too.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind())
    }
}

impl From<Cause> for Error {
    fn from(cause: Cause) -> Self {
        Self::after(cause, Vec::new())
    }
}

impl From<TransportError> for Error {
    fn from(error: TransportError) -> Self {
        let (kind, rank) = match error.kind() {
            TransportErrorKind::Config => (ErrorKind::Config, None),
            TransportErrorKind::Setup => (ErrorKind::Setup, None),
            TransportErrorKind::Left(rank) => (ErrorKind::Left, Some(rank)),
            TransportErrorKind::Lost(rank) => (ErrorKind::Lost, Some(rank)),
            _ => (ErrorKind::Io, None),
        };
        Cause::new(kind, error.to_string(), rank.as_slice()).into()
    }
}

impl From<DeviceError> for Error {
    fn from(error: DeviceError) -> Self {
        let kind = match error.kind() {
            DeviceErrorKind::InvalidArgument => ErrorKind::InvalidArgument,
            DeviceErrorKind::Unsupported => ErrorKind::Unsupported,
            _ => ErrorKind::Device,
        };
        Self::new(kind, error.to_string())
    }
}

pub(crate) fn not_applicable(reason: NotApplicable) -> Error {
    Error::new(ErrorKind::Unsupported, reason.to_string())
}
