//! Accepts TCP connections and runs their handshakes, on the reactor. Anyone can make those.

use std::{
    collections::BTreeMap,
    io, mem,
    sync::Arc,
    time::{Duration, Instant},
};

use mio::Token;
use parking_lot::Mutex;
use rustls::ServerConfig;

use super::TlsSocket;
use crate::{
    reactor::{Reactor, Service},
    sockets::{
        Connection, End,
        system::{Acceptor, SystemSocket},
    },
};

/// Beyond this many the oldest handshake is dropped. If that was a rank's, it dials again.
const MAX_HANDSHAKES: usize = 256;

/// When to try again after the system has refused a connection, as for want of a descriptor.
const RETRY: Duration = Duration::from_millis(10);

pub(crate) struct Listener {
    reactor: Arc<Reactor>,
    token: Token,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    acceptors: Vec<Acceptor>,
    config: Option<Arc<ServerConfig>>,
    /// Oldest first.
    handshakes: BTreeMap<Token, Connection>,
    accepted: Vec<Connection>,
    must_retry: bool,
    error: Option<io::Error>,
}

impl Listener {
    pub fn start(reactor: &Arc<Reactor>) -> Arc<Self> {
        let listener =
            Arc::new(Self { reactor: reactor.clone(), token: reactor.token(), state: Mutex::default() });
        reactor.add(listener.clone());
        listener
    }

    pub fn listen(&self, mut acceptor: Acceptor) -> io::Result<()> {
        // Under the lock, so that no signal comes before the acceptor is listed.
        let mut state = self.state.lock();
        acceptor.register(&self.reactor, self.token)?;
        state.acceptors.push(acceptor);
        Ok(())
    }

    /// Stops listening at `port`.
    pub fn close_port(&self, port: u16) {
        self.state.lock().acceptors.retain(|acceptor| acceptor.port() != port);
    }

    /// Until this is called, connections wait in the system's queue.
    pub fn set_config(&self, config: Arc<ServerConfig>) {
        self.state.lock().config = Some(config);
        self.reactor.signal(self.token);
    }

    /// The connections whose handshakes have ended since the last call: well, or for a wrong secret.
    pub fn accept(&self) -> Vec<Connection> {
        mem::take(&mut self.state.lock().accepted)
    }

    /// Why the system has refused a connection since the last call, if it has.
    pub fn take_error(&self) -> Option<io::Error> {
        self.state.lock().error.take()
    }

    pub fn stop(&self) {
        mem::take(&mut *self.state.lock());
    }

    /// Takes one connection from each acceptor, so that a flood of them starves nothing else.
    fn accept_some(&self, state: &mut State) -> io::Result<()> {
        let Some(config) = &state.config else { return Ok(()) };
        for acceptor in &state.acceptors {
            let Some(socket) = acceptor.accept()? else { continue };
            self.reactor.signal(self.token);
            let socket = SystemSocket::new(socket, &self.reactor)?;
            let tls = TlsSocket::server(socket.clone(), config.clone()).map_err(io::Error::other)?;
            if state.handshakes.len() == MAX_HANDSHAKES {
                state.handshakes.pop_first();
            }
            state.handshakes.insert(socket.token, Connection::over_tls(socket, tls, &self.reactor));
        }
        Ok(())
    }
}

impl Service for Listener {
    fn run(&self, ready: &[Token]) {
        let state = &mut *self.state.lock();
        for token in ready {
            match state.handshakes.get(token).map(Connection::handshake) {
                None | Some(Ok(false)) => {}
                Some(Ok(true)) => state.accepted.extend(state.handshakes.remove(token)),
                // One is enough to tell the user, and strangers can make any number.
                Some(Err(End::WrongSecret)) if state.accepted.is_empty() => {
                    state.accepted.extend(state.handshakes.remove(token));
                }
                Some(Err(_)) => drop(state.handshakes.remove(token)),
            }
        }
        if (mem::take(&mut state.must_retry) || ready.contains(&self.token))
            && let Err(error) = self.accept_some(state)
        {
            state.handshakes.pop_first();
            (state.error, state.must_retry) = (Some(error), true);
            self.reactor.wake_by(Instant::now() + RETRY);
        }
    }
}
