//! Byte streams over TCP, TLS, Unix sockets and QUIC, and the records that travel on them.
//!
//! This module knows connections, not ranks. Control messages and the frames of socket links go
//! through the same [`Stream`], and are read by the same [`Inbox`].

mod connection;
mod end;
mod endpoint;
mod inbox;
mod pool;
pub(crate) mod quic;
pub(crate) mod record;
mod stream;
mod stripes;
pub(crate) mod system;
mod tcp_state;
pub(crate) mod tls;
mod workers;

pub use end::End;

#[cfg(any(test, feature = "fuzzing"))]
pub(crate) use self::connection::MAX_MESSAGE;
pub(crate) use self::{
    connection::{Carrier, Connection, decode, encode},
    end::Seconds,
    endpoint::{Endpoint, Protocol},
    inbox::Inbox,
    pool::Pool,
    stream::{Socket, Stream},
    stripes::{MAX_STRIPES, Stripes},
    tls::ProtocolId,
    workers::Workers,
};
