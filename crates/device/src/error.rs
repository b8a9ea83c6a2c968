//! What can go wrong on a device.

/// The result of a device's operation.
pub type Result<T, E = DeviceError> = std::result::Result<T, E>;

/// A refusal or a failure of a device. Its message names the cause.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct DeviceError {
    kind: DeviceErrorKind,
    message: Box<str>,
}

/// The class of a [`DeviceError`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DeviceErrorKind {
    /// The request is wrong on any device.
    InvalidArgument,
    /// This device lacks the type or the operation.
    Unsupported,
    /// The device, its driver or a user's kernel failed.
    Failed,
}

impl DeviceError {
    /// An error of `kind`, shown as `message`.
    pub fn new(kind: DeviceErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into().into() }
    }

    /// The class of this error.
    pub fn kind(&self) -> DeviceErrorKind {
        self.kind
    }
}

#[cfg(any(feature = "cuda", feature = "wgpu"))]
#[cold]
pub(crate) fn invalid(message: impl Into<String>) -> DeviceError {
    DeviceError::new(DeviceErrorKind::InvalidArgument, message)
}

#[cfg(any(feature = "cuda", feature = "wgpu"))]
#[cold]
pub(crate) fn unsupported(message: impl Into<String>) -> DeviceError {
    DeviceError::new(DeviceErrorKind::Unsupported, message)
}

#[cfg(any(feature = "cuda", feature = "wgpu"))]
#[cold]
pub(crate) fn failed(message: impl Into<String>) -> DeviceError {
    DeviceError::new(DeviceErrorKind::Failed, message)
}
