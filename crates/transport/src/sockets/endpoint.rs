//! A rank's end of its encrypted connections: QUIC on a UDP port, and TLS on a TCP port.

use std::{io, net::SocketAddr, sync::Arc};

use parking_lot::Mutex;

use super::{
    Connection, ProtocolId,
    quic::{self, Udp},
    system::{SystemSocket, connect_tcp},
    tls::{Credentials, Listener, TlsSocket},
};
use crate::reactor::Reactor;

/// What carries a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Protocol {
    Unix,
    Quic,
    Tls,
}

pub(crate) struct Endpoint {
    pub reactor: Arc<Reactor>,
    pub quic: Arc<quic::Endpoint>,
    pub tcp: Arc<Listener>,
    credentials: Mutex<Option<Credentials>>,
    is_shrunk: bool,
}

impl Endpoint {
    /// Starts a reactor that serves `udp`. `stream_window` is for tests that shrink the links.
    pub fn start(udp: Udp, stream_window: Option<usize>) -> io::Result<Arc<Self>> {
        let quic = quic::Endpoint::start(udp, stream_window)?;
        let (reactor, is_shrunk) = (quic.reactor.clone(), stream_window.is_some());
        Ok(Arc::new(Self {
            tcp: Listener::start(&reactor),
            reactor,
            quic,
            credentials: None.into(),
            is_shrunk,
        }))
    }

    /// Sets the secret that both ends of later connections must hold, and accepts them as `id`.
    pub fn set_identity(&self, secret: &str, id: ProtocolId) -> Result<(), rustls::Error> {
        let credentials = Credentials::new(secret)?;
        let server = credentials.server(id)?;
        self.quic.set_config(server.clone())?;
        self.tcp.set_config(server);
        *self.credentials.lock() = Some(credentials);
        Ok(())
    }

    /// Starts a handshake with `id` over TLS or else QUIC. `None` if QUIC's socket cannot reach `address`.
    ///
    /// QUIC looks for the largest packet only if the connection `may_carry_data`.
    pub fn dial(
        &self,
        protocol: Protocol,
        address: SocketAddr,
        id: ProtocolId,
        may_carry_data: bool,
    ) -> io::Result<Option<Connection>> {
        let config = self.credentials.lock().as_ref().expect("the identity is set first").client(id);
        let config = config.map_err(io::Error::other)?;
        if protocol == Protocol::Quic {
            let quic = self.quic.dial(address, config, may_carry_data);
            return Ok(quic.map(|quic| Connection::over_quic(quic, &self.reactor)));
        }
        let socket = SystemSocket::new(connect_tcp(address, self.is_shrunk)?, &self.reactor)?;
        let tls = TlsSocket::client(socket.clone(), config).map_err(io::Error::other)?;
        Ok(Some(Connection::over_tls(socket, tls, &self.reactor)))
    }

    /// The incoming connections whose handshakes have ended since the last call.
    pub fn accept(&self) -> Vec<Connection> {
        let over_quic = self.quic.accept().into_iter().map(|quic| Connection::over_quic(quic, &self.reactor));
        over_quic.chain(self.tcp.accept()).collect()
    }

    /// Ends the reactor, stops listening, and hangs up on all over QUIC.
    pub fn stop(&self) {
        self.quic.stop();
        self.tcp.stop();
    }
}
