//! Why a connection ended.

use std::{fmt, time::Duration};

use serde::{Deserialize, Serialize};

/// Why a connection ended, or could not be made. It is shown after the peer's name.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum End {
    /// The peer hung up with no goodbye, or before all that it sent had arrived.
    HungUp,
    /// Its process ended.
    Exited,
    /// It did not answer for this long.
    Silent(Duration),
    /// It did not answer for this long, and then its process ended.
    SilentUntilExit(Duration),
    /// It holds another secret.
    WrongSecret,
    /// Something answered that is not the endpoint that was dialed.
    Refused,
    /// It sent something that no rank would.
    Broke(String),
    /// The system reported this of the socket.
    Failed(String),
    /// The TCP link failed in this way, though the peer lives.
    Severed(String),
    /// No connection could be made. The text says by whom, and what was tried.
    Unreachable(String),
    /// The job has gone on in a group without it.
    LeftOut,
}

impl fmt::Display for End {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::HungUp => f.write_str("hung up without finishing its goodbye"),
            Self::Exited => f.write_str("exited without a goodbye"),
            Self::Silent(time) => write!(f, "has been silent for {}", Seconds(*time)),
            Self::SilentUntilExit(time) => write!(f, "had been silent for {} when it exited", Seconds(*time)),
            Self::WrongSecret => f.write_str("has another secret"),
            Self::Refused => f.write_str("refused the connection"),
            Self::Broke(reason) => write!(f, "broke the protocol: {reason}"),
            Self::Failed(reason) => write!(f, "lost its connection: {reason}"),
            Self::Severed(reason) => write!(f, "can no longer be reached over TCP: {reason}"),
            Self::Unreachable(attempt) => write!(f, "could not be reached {attempt}"),
            Self::LeftOut => f.write_str("was left out of the job's new group"),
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
