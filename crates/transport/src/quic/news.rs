//! What an endpoint reports about its connections.

use std::{fmt, time::Duration};

use bytes::Bytes;
use quinn_proto::{ConnectionError, TransportErrorCode, VarInt};
use rustls::AlertDescription;

/// Names a connection of one endpoint. It is never reused.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct ConnectionId(pub(super) u64);

/// One connection's news, in the order in which it can come.
#[derive(Debug)]
pub(crate) enum News {
    /// The peer has proved that it holds the secret.
    Connected,
    /// A control message.
    Message(Vec<u8>),
    /// Nothing more will come.
    Ended(End),
}

/// Why a connection ended. It is shown after the peer's name.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum End {
    /// The peer said goodbye, and all that it sent is here.
    Left,
    /// The peer hung up with no goodbye, or before all that it sent had arrived.
    HungUp,
    Exited,
    Silent(Duration),
    /// The peer found this rank silent, for as long as the text says.
    GaveUp(String),
    WrongSecret,
    /// Something answered that is not the door that was called, or takes no more calls.
    Refused,
    Broke(String),
    /// The TCP connection beside this one failed in this way, though the peer lives.
    Severed(String),
}

/// The codes with which a connection is closed.
const HUNG_UP: VarInt = VarInt::from_u32(0);
const GAVE_UP: VarInt = VarInt::from_u32(1);

impl End {
    /// What to tell the peer on closing the connection for this reason.
    pub(super) fn farewell(&self) -> (VarInt, Bytes) {
        match self {
            Self::Silent(duration) => (GAVE_UP, Seconds(*duration).to_string().into()),
            _ => (HUNG_UP, Bytes::new()),
        }
    }
}

impl From<ConnectionError> for End {
    fn from(error: ConnectionError) -> Self {
        let alert = |alert: AlertDescription| TransportErrorCode::crypto(alert.into());
        let code = match &error {
            ConnectionError::ApplicationClosed(close) if close.error_code == GAVE_UP => {
                return Self::GaveUp(String::from_utf8_lossy(&close.reason).into_owned());
            }
            ConnectionError::ApplicationClosed(_) | ConnectionError::Reset => return Self::HungUp,
            ConnectionError::ConnectionClosed(close) => close.error_code,
            ConnectionError::TransportError(error) => error.code,
            _ => return Self::Broke(error.to_string()),
        };
        if code == alert(AlertDescription::AccessDenied) {
            Self::WrongSecret
        } else if code == alert(AlertDescription::NoApplicationProtocol)
            || code == TransportErrorCode::CONNECTION_REFUSED
        {
            Self::Refused
        } else {
            Self::Broke(error.to_string())
        }
    }
}

impl fmt::Display for End {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Left => f.write_str("left"),
            Self::HungUp => f.write_str("hung up without finishing its goodbye"),
            Self::Exited => f.write_str("exited without a goodbye"),
            Self::Silent(duration) => write!(f, "has been silent for {}", Seconds(*duration)),
            Self::GaveUp(duration) => write!(f, "gave up on this rank, which had been silent for {duration}"),
            Self::WrongSecret => f.write_str("has another secret"),
            Self::Refused => f.write_str("refused the connection"),
            Self::Severed(reason) => write!(f, "can no longer be reached over TCP: {reason}"),
            Self::Broke(reason) => write!(f, "broke the protocol: {reason}"),
        }
    }
}

/// Shows a duration as `10 s` or `0.25 s`.
pub(crate) struct Seconds(pub Duration);

impl fmt::Display for Seconds {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} s", self.0.as_millis() as f64 / 1000.0)
    }
}
