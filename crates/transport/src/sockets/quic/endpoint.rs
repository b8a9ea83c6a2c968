//! Deals the socket's packets to their connections, and runs their timers.

use std::{
    collections::{HashMap, HashSet},
    io, mem,
    net::SocketAddr,
    sync::{
        Arc,
        atomic::{
            AtomicBool, AtomicU64,
            Ordering::{Relaxed, SeqCst},
        },
    },
    time::Instant,
};

use bytes::{Bytes, BytesMut};
use mio::Token;
use parking_lot::{Mutex, MutexGuard};
use quinn_proto::{
    ClientConfig, ConnectionEvent, ConnectionHandle, DatagramEvent, EcnCodepoint, EndpointEvent, Incoming,
    ServerConfig, TransportConfig,
    crypto::rustls::{QuicClientConfig, QuicServerConfig},
};

use super::{Connection, Udp, batch::Batch, congestion::Exemption, tuning};
use crate::{
    reactor::{self, Reactor, Service},
    sockets::tls::SERVER_NAME,
};

/// Bounds the memory that dialers without the secret can take.
const MAX_HANDSHAKES: usize = 4096;

/// Enough reads to empty a full socket, yet an end to them if packets keep coming.
const MAX_CATCH_UP_READS: usize = 1024;

/// A UDP socket and its connections. [`Endpoint::stop`] hangs up on all and ends the reactor.
pub(crate) struct Endpoint {
    pub reactor: Arc<Reactor>,
    pub(super) udp: Udp,
    pub(super) stream_window: usize,
    /// Until a connection carries data, callers leave the socket to the reactor.
    pub(super) has_links: AtomicBool,
    /// Held for one read, so that each connection gets its packets in order.
    batch: Mutex<Batch>,
    /// No connection is locked under this.
    router: Mutex<Router>,
    /// The connections that may have something to send, so that idle ones cost nothing.
    listed: Mutex<Vec<Arc<Connection>>>,
    /// No connection has a timer before this, as [`Reactor::nanos`].
    next_timer: AtomicU64,
    was_polled: AtomicBool,
    /// The socket signals only new packets, so the reactor reads until it has found it empty.
    may_be_readable: AtomicBool,
}

struct Router {
    quic: quinn_proto::Endpoint,
    server: Option<ServerConfig>,
    connections: HashMap<ConnectionHandle, Arc<Connection>>,
    /// The incoming connections that are still in their handshakes.
    handshakes: HashSet<ConnectionHandle>,
    /// Those whose handshakes have ended, well or badly.
    accepted: Vec<Arc<Connection>>,
    /// The same from `allfold status`, which neither set-up nor the control plane may see.
    accepted_for_status: Vec<Arc<Connection>>,
}

impl Endpoint {
    /// Serves `udp` with a new reactor. `stream_window` is for tests that shrink the links.
    pub fn start(mut udp: Udp, stream_window: Option<usize>) -> io::Result<Arc<Self>> {
        let poll = mio::Poll::new()?;
        udp.register(poll.registry(), reactor::UDP)?;
        let router = Router {
            quic: quinn_proto::Endpoint::new(tuning::endpoint(), None, !udp.may_fragment(), None),
            server: None,
            connections: HashMap::new(),
            handshakes: HashSet::new(),
            accepted: Vec::new(),
            accepted_for_status: Vec::new(),
        };
        let endpoint = Arc::new(Self {
            reactor: Reactor::start(poll)?,
            udp,
            stream_window: stream_window.unwrap_or(tuning::STREAM_WINDOW),
            has_links: false.into(),
            batch: Mutex::new(Batch::new()),
            router: Mutex::new(router),
            listed: Mutex::default(),
            next_timer: u64::MAX.into(),
            was_polled: false.into(),
            may_be_readable: true.into(),
        });
        endpoint.reactor.add(Arc::new(endpoint.clone()));
        Ok(endpoint)
    }

    pub fn address(&self) -> SocketAddr {
        self.udp.address()
    }

    /// Accepts later connections with `tls`.
    pub fn set_config(&self, tls: Arc<rustls::ServerConfig>) -> Result<(), rustls::Error> {
        let tls =
            QuicServerConfig::try_from(tls).map_err(|error| rustls::Error::General(error.to_string()))?;
        let (server, mut router) = (ServerConfig::with_crypto(Arc::new(tls)), self.router.lock());
        router.quic.set_server_config(Some(Arc::new(server.clone())));
        router.server = Some(server);
        Ok(())
    }

    /// Starts a handshake, unless this socket cannot reach `remote`.
    pub fn dial(
        self: &Arc<Self>,
        remote: SocketAddr,
        tls: Arc<rustls::ClientConfig>,
        may_carry_data: bool,
    ) -> Option<Arc<Connection>> {
        let (remote, now) = (self.udp.route_to(remote)?, Instant::now());
        let mut config = ClientConfig::new(Arc::new(QuicClientConfig::try_from(tls).ok()?));
        let (tuning, exemption) = self.tuning_for(remote, may_carry_data);
        config.transport_config(tuning);
        let mut router = self.router.lock();
        let started = router.quic.connect(now, config, remote, SERVER_NAME).ok()?;
        Some(self.insert(&mut router, started, exemption, now))
    }

    /// The incoming connections whose handshakes have ended since the last call.
    pub fn accept(&self) -> Vec<Arc<Connection>> {
        mem::take(&mut self.router.lock().accepted)
    }

    /// [`Endpoint::accept`] for the connections that dialed [`ProtocolId::STATUS`](crate::sockets::ProtocolId).
    pub fn accept_status(&self) -> Vec<Arc<Connection>> {
        mem::take(&mut self.router.lock().accepted_for_status)
    }

    /// Does the socket's input and output on the caller's thread, which the reactor then leaves.
    pub fn poll(self: &Arc<Self>) {
        if self.has_links.load(Relaxed) && !self.reactor.owner.is_forked() {
            self.was_polled.store(true, Relaxed);
            self.transmit();
            self.receive();
        }
    }

    /// Hands the socket back to the reactor.
    pub fn rest(&self) {
        self.was_polled.store(false, Relaxed);
    }

    /// Takes in all that has come, such as the last words of a process that has exited.
    pub fn catch_up(self: &Arc<Self>) {
        (0..MAX_CATCH_UP_READS).all(|_| self.receive_into(self.batch.lock()));
        // A caller may have read packets that it has yet to decrypt.
        let connections = Vec::from_iter(self.router.lock().connections.values().cloned());
        connections.iter().for_each(|connection| connection.receive(self));
    }

    pub fn stop(&self) {
        self.reactor.stop();
        let connections = mem::take(&mut self.router.lock().connections);
        connections.values().for_each(|connection| connection.close(Bytes::new()));
    }

    /// Has [`Endpoint::transmit`] serve `connection`.
    pub(super) fn list(&self, connection: &Arc<Connection>) {
        if !connection.is_listed.swap(true, SeqCst) {
            self.listed.lock().push(connection.clone());
            self.reactor.wake();
        }
    }

    pub(super) fn set_timer(&self, time: u64) {
        if time < self.next_timer.fetch_min(time, SeqCst) {
            self.reactor.wake_by_nanos(time);
        }
    }

    pub(super) fn end_handshake(&self, connection: &Arc<Connection>, is_for_status: bool) {
        let mut router = self.router.lock();
        match (router.handshakes.remove(&connection.handle), is_for_status) {
            (true, false) => router.accepted.push(connection.clone()),
            // Nobody takes them during set-up.
            (true, true) if router.accepted_for_status.len() < MAX_HANDSHAKES => {
                router.accepted_for_status.push(connection.clone());
            }
            _ => {}
        }
    }

    /// Passes on what a connection has to tell the endpoint, and gives the reply.
    pub(super) fn exchange(&self, handle: ConnectionHandle, event: EndpointEvent) -> Option<ConnectionEvent> {
        let mut router = self.router.lock();
        if event.is_drained() {
            router.connections.remove(&handle);
        }
        router.quic.handle_event(handle, event)
    }

    /// Takes in a batch of packets, and tells whether there may be more. Acknowledgements wait for
    /// [`Endpoint::transmit`], so that they can share a packet with the reply.
    fn receive(self: &Arc<Self>) -> bool {
        self.batch.try_lock().is_none_or(|batch| self.receive_into(batch))
    }

    fn receive_into(self: &Arc<Self>, mut batch: MutexGuard<'_, Batch>) -> bool {
        let Some(count) = self.udp.receive(&mut batch) else { return false };
        let (now, mut router, mut reached) = (Instant::now(), self.router.lock(), Vec::new());
        for index in 0..count {
            let (read, mut datagrams) = batch.take(index);
            while (1..datagrams.len()).contains(&read.stride) {
                self.route(&mut router, &read, datagrams.split_to(read.stride), now, &mut reached);
            }
            self.route(&mut router, &read, datagrams, now, &mut reached);
        }
        drop((router, batch));
        for connection in reached {
            connection.receive(self);
            self.list(&connection);
        }
        true
    }

    /// Fires the timers that are due, and sends all that can be sent.
    fn transmit(&self) {
        let now = Instant::now();
        let nanos = self.reactor.nanos(now);
        if self.next_timer.load(Relaxed) <= nanos {
            self.next_timer.store(u64::MAX, SeqCst);
            for connection in self.router.lock().connections.values() {
                match connection.timer.load(SeqCst) {
                    timer if timer <= nanos => self.list(connection),
                    timer => self.set_timer(timer),
                }
            }
        }
        let listed = mem::take(&mut *self.listed.lock());
        for connection in listed {
            connection.is_listed.store(false, SeqCst);
            connection.transmit(self, now);
        }
    }

    fn tuning_for(&self, remote: SocketAddr, may_carry_data: bool) -> (Arc<TransportConfig>, Exemption) {
        tuning::connection(remote, self.udp.receive_buffer_bytes(), self.stream_window, may_carry_data)
    }

    fn insert(
        self: &Arc<Self>,
        router: &mut Router,
        (handle, quic): (ConnectionHandle, quinn_proto::Connection),
        exemption: Exemption,
        now: Instant,
    ) -> Arc<Connection> {
        let connection = Connection::new(self, handle, quic, exemption, now);
        router.connections.insert(handle, connection.clone());
        self.list(&connection);
        connection
    }

    /// Queues `datagram` for its connection, which is added to those `reached`.
    fn route(
        self: &Arc<Self>,
        router: &mut Router,
        read: &quinn_udp::RecvMeta,
        datagram: BytesMut,
        now: Instant,
        reached: &mut Vec<Arc<Connection>>,
    ) {
        let (ecn, mut packet) = (read.ecn.and_then(|ecn| EcnCodepoint::from_bits(ecn as u8)), Vec::new());
        let response = match router.quic.handle(now, read.addr, read.dst_ip, ecn, datagram, &mut packet) {
            Some(DatagramEvent::ConnectionEvent(handle, event)) => {
                if reached.last().is_none_or(|last| last.handle != handle) {
                    let Some(connection) = router.connections.get(&handle) else { return };
                    reached.push(connection.clone());
                }
                return reached[reached.len() - 1].incoming.lock().push(event);
            }
            Some(DatagramEvent::NewConnection(incoming)) => self.answer(router, incoming, now, &mut packet),
            Some(DatagramEvent::Response(response)) => Some(response),
            None => None,
        };
        if let Some(response) = response {
            self.udp.send(&response, &packet);
        }
    }

    /// Accepts a connection, or writes the `packet` that refuses it.
    fn answer(
        self: &Arc<Self>,
        router: &mut Router,
        incoming: Incoming,
        now: Instant,
        packet: &mut Vec<u8>,
    ) -> Option<quinn_proto::Transmit> {
        let mut config = match &router.server {
            Some(server) if router.handshakes.len() < MAX_HANDSHAKES => server.clone(),
            _ => return Some(router.quic.refuse(incoming, packet)),
        };
        let (tuning, exemption) = self.tuning_for(incoming.remote_address(), true);
        config.transport_config(tuning);
        match router.quic.accept(incoming, now, packet, Some(Arc::new(config))) {
            Ok((handle, quic)) => {
                router.handshakes.insert(handle);
                self.insert(router, (handle, quic), exemption, now);
                None
            }
            Err(error) => error.response,
        }
    }
}

impl Service for Arc<Endpoint> {
    fn run(&self, ready: &[Token]) {
        let was_polled = self.was_polled.swap(false, Relaxed);
        if was_polled || ready.contains(&reactor::UDP) {
            self.may_be_readable.store(true, Relaxed);
        }
        if was_polled {
            // The caller may have just stopped polling.
            return self.reactor.wake();
        }
        if self.may_be_readable.load(Relaxed) {
            match self.receive() {
                true => self.reactor.wake(),
                false => self.may_be_readable.store(false, Relaxed),
            }
        }
        self.transmit();
        self.reactor.wake_by_nanos(self.next_timer.load(SeqCst));
    }
}
