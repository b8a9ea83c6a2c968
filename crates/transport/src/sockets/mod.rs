//! Byte streams over TCP, Unix sockets and QUIC, and the records that travel on them.
//!
//! This module knows connections, not ranks. Control messages and the frames of socket links go
//! through the same [`Stream`], and are read by the same [`Inbox`].

mod connection;
mod end;
mod inbox;
mod pool;
pub(crate) mod quic;
pub(crate) mod record;
mod stream;
pub(crate) mod system;
mod tls;

pub use end::End;

pub(crate) use self::{
    connection::{Connection, MAX_MESSAGE, decode, encode},
    end::Seconds,
    inbox::Inbox,
    pool::Pool,
    stream::{Socket, Stream},
    tls::ProtocolId,
};
