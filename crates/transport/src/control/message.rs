//! What two ranks of a job tell each other on their control connection.

use serde::{Deserialize, Serialize};

use crate::{links::LinkKind, sockets::End};

/// Proves that its sender is a rank of the job. See `PeerTable::token`.
pub type HelloToken = [u8; 16];

/// Tells the data connections that one rank dials from each other.
pub type DataId = usize;

/// A control message.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Message {
    /// The first message on a new connection: from the dialer, and then in answer.
    Hello {
        /// The sender.
        rank: usize,
        /// Its proof.
        token: HelloToken,
        /// Set on a connection for data, which the higher rank dials. Nothing else is said on it.
        data: Option<DataId>,
    },
    /// From the higher rank: this connection is the pair's, with this link, on this data connection.
    Select(LinkKind, Option<DataId>),
    /// From the higher rank: the link has this data connection too.
    Stripe(DataId),
    /// The bytes of [`Transport::notify`](crate::Transport::notify).
    Notice(Vec<u8>),
    /// Asks for a [`Message::Pong`].
    Ping,
    /// The answer.
    Pong,
    /// The sender has too few ranks to watch it, and asks the receiver to.
    Watch,
    /// This rank is lost, in this way. The rank itself is told so as its connections close.
    Lost(usize, End),
    /// These ranks have said goodbye.
    Left(Vec<usize>),
    /// Passed on towards `to`, whom `from` cannot reach, and who should dial in its place.
    DialBack {
        /// The rank that wants the connection.
        from: usize,
        /// The rank that it wants.
        to: usize,
    },
    /// The sender is leaving. The receiver hangs up once it has all of the link's data.
    Goodbye,
    /// The sender is leaving, and sent no data.
    Gone,
}
