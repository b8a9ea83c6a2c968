//! TLS 1.3 by rustls: the credentials and ciphers that QUIC shares, and connections over TCP.

mod credentials;
mod listener;
mod provider;
mod socket;
#[cfg(test)]
mod tests;

pub(crate) use self::{
    credentials::{Credentials, ProtocolId, SERVER_NAME},
    listener::Listener,
    socket::TlsSocket,
};
