//! From the library's errors to the exceptions of `allfold._errors`.

use std::fmt::Display;

use allfold::{Error, ErrorKind};
use pyo3::prelude::*;

/// The exception for `error`, with its ranks and recent calls.
pub fn exception(py: Python<'_>, error: &Error) -> PyErr {
    let exception = instance(py, error.kind(), error).and_then(|exception| {
        exception.setattr("ranks", error.ranks())?;
        exception.setattr("recent_calls", error.recent_calls())?;
        Ok(exception)
    });
    exception.map_or_else(|failure| failure, PyErr::from_value)
}

/// An exception for a fault that the bindings found themselves.
#[cold]
pub fn raise(kind: ErrorKind, message: impl Display) -> PyErr {
    Python::attach(|py| instance(py, kind, message).map_or_else(|failure| failure, PyErr::from_value))
}

#[cold]
pub fn invalid(message: impl Display) -> PyErr {
    raise(ErrorKind::InvalidArgument, message)
}

fn instance(py: Python<'_>, kind: ErrorKind, message: impl Display) -> PyResult<Bound<'_, PyAny>> {
    let class = match kind {
        ErrorKind::Config => "ConfigError",
        ErrorKind::Setup => "SetupError",
        ErrorKind::InvalidArgument => "InvalidArgumentError",
        ErrorKind::Unsupported => "UnsupportedError",
        ErrorKind::Cancelled => "CancelledError",
        ErrorKind::Mismatch => "MismatchError",
        ErrorKind::Timeout => "DeadlineError",
        ErrorKind::Left => "LeftError",
        ErrorKind::Lost => "LostError",
        ErrorKind::Aborted => "AbortedError",
        ErrorKind::Device => "DeviceError",
        ErrorKind::Io => "LinkError",
        _ => "Error",
    };
    py.import("allfold._errors")?.getattr(class)?.call1((message.to_string(),))
}
