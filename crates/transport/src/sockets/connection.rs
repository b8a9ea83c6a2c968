//! A connection that carries control messages, each as one record.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use bytes::Bytes;
use mio::Token;
use serde::{Serialize, de::DeserializeOwned};

use super::{End, Inbox, Protocol, Stream, quic, record, system::SystemSocket, tls::TlsSocket};
use crate::reactor::Reactor;

/// The longest control message: the largest world's list of who shares memory is the longest.
pub(crate) const MAX_MESSAGE: usize = 128 << 10;

pub(crate) fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("these types always have an encoding")
}

/// Reads `bytes` from a peer or a store. No list can claim more items than there are bytes.
pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Option<T> {
    (bytes.len() <= MAX_MESSAGE).then(|| postcard::from_bytes(bytes).ok())?
}

/// What lies under a connection's stream.
pub(crate) enum Carrier {
    Unix(SystemSocket),
    Quic(Arc<quic::Connection>),
    Tls(SystemSocket),
}

/// Dropping it hangs up.
pub(crate) struct Connection {
    /// What the reactor reports when there may be something to receive.
    pub token: Token,
    pub carrier: Carrier,
    stream: Arc<Stream>,
    inbox: Inbox,
    received: u64,
    /// Its socket has passed to a link, so it must not hang up.
    is_handed_over: bool,
}

impl Connection {
    pub fn over_quic(quic: Arc<quic::Connection>, reactor: &Arc<Reactor>) -> Self {
        Self::new(quic.token, Stream::new(quic.control_stream(), reactor), Carrier::Quic(quic))
    }

    pub fn over_unix(socket: SystemSocket, reactor: &Arc<Reactor>) -> Self {
        Self::new(socket.token, Stream::new(socket.clone(), reactor), Carrier::Unix(socket))
    }

    pub(super) fn over_tls(
        socket: SystemSocket,
        tls: TlsSocket<SystemSocket>,
        reactor: &Arc<Reactor>,
    ) -> Self {
        Self::new(socket.token, Stream::new(tls, reactor), Carrier::Tls(socket))
    }

    fn new(token: Token, stream: Arc<Stream>, carrier: Carrier) -> Self {
        Self {
            token,
            carrier,
            stream,
            inbox: Inbox::new(0..=MAX_MESSAGE),
            received: 0,
            is_handed_over: false,
        }
    }

    pub fn protocol(&self) -> Protocol {
        match self.carrier {
            Carrier::Unix(_) => Protocol::Unix,
            Carrier::Quic(_) => Protocol::Quic,
            Carrier::Tls(_) => Protocol::Tls,
        }
    }

    pub fn quic(&self) -> Option<&Arc<quic::Connection>> {
        if let Carrier::Quic(quic) = &self.carrier { Some(quic) } else { None }
    }

    /// Where the peer's packets come from. Over TCP, that is known only while it is connected.
    pub fn remote_address(&self) -> Option<SocketAddr> {
        let address = match &self.carrier {
            Carrier::Unix(_) => return None,
            Carrier::Quic(quic) => quic.remote_address(),
            Carrier::Tls(socket) => socket.remote_address()?,
        };
        Some(SocketAddr::new(address.ip().to_canonical(), address.port()))
    }

    pub fn round_trip(&self) -> Option<Duration> {
        match &self.carrier {
            Carrier::Unix(_) => None,
            Carrier::Quic(quic) => Some(quic.round_trip()),
            Carrier::Tls(socket) => Some(socket.state().round_trip),
        }
    }

    /// Goes on with the handshake, and tells whether the peer has proved that it holds the secret.
    pub fn handshake(&self) -> Result<bool, End> {
        self.stream.handshake()
    }

    pub fn send(&self, message: &impl Serialize) {
        let bytes = encode(message);
        self.stream.send(Bytes::from([&record::prefix(bytes.len(), None)[..], &bytes].concat()));
    }

    /// Sends a sign of life, even while QUIC's window is full of data that an outage has swallowed.
    pub fn send_heartbeat(&self, message: &impl Serialize) {
        self.quic().inspect(|quic| quic.ping());
        self.send(message);
    }

    /// The next message, if it has come. Fails once no more will.
    pub fn receive<M: DeserializeOwned>(&mut self) -> Result<Option<M>, End> {
        let malformed = || End::Broke("it sent a malformed message".into());
        while !self.inbox.has_record().map_err(|error| End::Broke(error.to_string()))? {
            match self.stream.read(self.inbox.room()) {
                0 => {
                    let Some(end) = self.stream.end() else { return Ok(None) };
                    return match self.quic().and_then(|quic| quic.take_last_message()) {
                        Some(bytes) => decode(&bytes).map(Some).ok_or_else(malformed),
                        None => Err(end.err().unwrap_or(End::HungUp)),
                    };
                }
                count => self.inbox.fill(count),
            }
        }
        let message = decode(self.inbox.record()).ok_or_else(malformed)?;
        self.inbox.release();
        self.received += 1;
        Ok(Some(message))
    }

    /// A count that rises whenever the peer shows that it lives.
    pub fn heard(&self) -> u64 {
        self.quic().map_or(self.received, |quic| quic.frames_heard())
    }

    /// Hangs up with a short `message`, which is not sent again if it is lost.
    pub fn close_with(self, message: &impl Serialize) {
        match self.quic() {
            Some(quic) => quic.close(encode(message).into()),
            None => self.send(message),
        }
    }

    /// Hands a TLS connection, on which nothing is on its way, to a link. That may drop the encryption.
    pub fn into_stream(mut self, is_encrypted: bool) -> (Arc<Stream>, SystemSocket) {
        self.is_handed_over = true;
        let Carrier::Tls(socket) = &self.carrier else { unreachable!("data connections are over TLS") };
        let plain = || Stream::new(socket.clone(), &self.stream.reactor);
        (if is_encrypted { self.stream.clone() } else { plain() }, socket.clone())
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        match &self.carrier {
            _ if self.is_handed_over => return,
            Carrier::Quic(quic) => quic.close(Bytes::new()),
            // The alert tells this from an exit.
            Carrier::Tls(_) => self.stream.finish(),
            Carrier::Unix(_) => {}
        }
        self.stream.close();
    }
}
