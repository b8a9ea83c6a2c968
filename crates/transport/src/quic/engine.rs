//! Moves packets between the socket and the connections. It never blocks and starts no thread.

use std::{
    collections::{BTreeMap, HashMap},
    net::SocketAddr,
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::BytesMut;
use quinn_proto::{ConnectionHandle, DatagramEvent, EcnCodepoint, Incoming, ServerConfig, TransportConfig};

use super::{
    ConnectionId, Door, End,
    batch::Batch,
    connection::{Connection, Reports},
    socket::Socket,
    tls::Credentials,
    tuning,
};

/// Bounds the memory that callers without the secret can take.
const MAX_HANDSHAKES: usize = 4096;

/// No one acknowledges a closing packet, and a peer that misses it waits out its patience.
const CLOSE_COPIES: usize = 3;

/// When to try again after the system had no room for a packet.
const STALL_RETRY: Duration = Duration::from_millis(1);

/// Enough reads to empty a full socket, yet an end to them if packets keep coming.
const MAX_CATCH_UP_READS: usize = 1024;

pub(super) struct Engine {
    quic: quinn_proto::Endpoint,
    socket: Socket,
    stream_window: usize,
    identity: Option<(Credentials, ServerConfig)>,
    is_accepting: bool,
    connections: BTreeMap<ConnectionId, Connection>,
    /// Quinn reuses a handle once its connection has drained, while a link may still read from it.
    routes: HashMap<ConnectionHandle, ConnectionId>,
    next_id: u64,
    /// The connections that may have something to send, so that idle ones cost nothing.
    listed: Vec<ConnectionId>,
    /// No connection has a timer before this.
    next_timer: Option<Instant>,
    batch: Batch,
    packets: Vec<u8>,
    pub reports: Reports,
    /// While the background thread waits on the socket: when it will next look of its own accord.
    pub driver_alarm: Option<Instant>,
}

impl Engine {
    pub fn new(socket: Socket, stream_window: usize) -> Self {
        Self {
            quic: quinn_proto::Endpoint::new(tuning::endpoint(), None, !socket.may_fragment(), None),
            socket,
            stream_window,
            identity: None,
            is_accepting: true,
            connections: BTreeMap::new(),
            routes: HashMap::new(),
            next_id: 0,
            listed: Vec::new(),
            next_timer: None,
            batch: Batch::new(),
            packets: Vec::new(),
            reports: Reports::default(),
            driver_alarm: None,
        }
    }

    pub fn set_identity(&mut self, credentials: Credentials, server: ServerConfig) {
        self.quic.set_server_config(Some(Arc::new(server.clone())));
        self.identity = Some((credentials, server));
    }

    /// Starts a handshake, unless this socket cannot reach `remote`.
    pub fn dial(&mut self, remote: SocketAddr, door: Door, now: Instant) -> Option<ConnectionId> {
        let remote = self.socket.route_to(remote)?;
        let mut config = self.identity.as_ref()?.0.client(door).ok()?;
        config.transport_config(self.tuning_for(remote));
        let (handle, quic) = self.quic.connect(now, config, remote, "allfold").ok()?;
        Some(self.insert(handle, quic, now))
    }

    /// Refuses calls from now on, and hangs up on the connections that fail `keep`.
    pub fn stop_accepting(&mut self, now: Instant, keep: impl Fn(&Connection) -> bool) {
        self.is_accepting = false;
        self.for_each(|connection, reports| {
            if !keep(connection) {
                connection.end(End::Refused, now, reports);
            }
        });
    }

    pub fn has_open_connections(&self) -> bool {
        self.connections.values().any(Connection::is_open)
    }

    /// Changes a connection. What that gives it to send goes with the next [`Engine::transmit`].
    pub fn update<R>(
        &mut self,
        id: ConnectionId,
        change: impl FnOnce(&mut Connection, &mut Reports) -> R,
    ) -> Option<R> {
        let connection = self.connections.get_mut(&id)?;
        if !std::mem::replace(&mut connection.is_listed, true) {
            self.listed.push(id);
        }
        Some(change(connection, &mut self.reports))
    }

    pub fn for_each(&mut self, mut change: impl FnMut(&mut Connection, &mut Reports)) {
        for (&id, connection) in &mut self.connections {
            if !std::mem::replace(&mut connection.is_listed, true) {
                self.listed.push(id);
            }
            change(connection, &mut self.reports);
        }
    }

    /// Takes in a batch of packets, and tells whether there was any. Acknowledgements wait for
    /// [`Engine::transmit`], so that they can share a packet with the reply.
    pub fn receive(&mut self) -> bool {
        let Some(count) = self.socket.receive(&mut self.batch) else { return false };
        let now = Instant::now();
        for index in 0..count {
            let (read, mut datagrams) = self.batch.take(index);
            while (1..datagrams.len()).contains(&read.stride) {
                self.route(&read, datagrams.split_to(read.stride), now);
            }
            self.route(&read, datagrams, now);
        }
        for id in &self.listed {
            if let Some(connection) = self.connections.get_mut(id) {
                connection.digest(now, &mut self.reports);
            }
        }
        true
    }

    /// Fires the timers that are due, and sends all that can be sent.
    pub fn transmit(&mut self, now: Instant) {
        if self.next_timer.is_some_and(|timer| timer <= now) {
            self.fire_timers(now);
        }
        let mut served = 0;
        while self.socket.has_room()
            && let Some(&id) = self.listed.get(served)
        {
            self.serve(id, now);
            served += 1;
        }
        self.listed.drain(..served);
    }

    /// When [`Engine::transmit`] next has something to do, if no packet arrives first.
    pub fn next_duty(&self) -> Option<Instant> {
        if self.socket.is_stalled() {
            Some(Instant::now() + STALL_RETRY)
        } else if self.listed.is_empty() {
            self.next_timer
        } else {
            Some(Instant::now())
        }
    }

    /// Looks for peers that have exited or fallen silent, `elapsed` after the last look.
    pub fn check_peers(&mut self, elapsed: Duration) {
        let has_exited = |c: &Connection| c.is_open() && c.pulse.as_ref().is_some_and(|p| p.has_exited());
        let exited: Vec<_> =
            self.connections.iter().filter(|(_, c)| has_exited(c)).map(|(&id, _)| id).collect();
        // A peer's last words are in the socket by now, and may be a goodbye.
        let reads = if exited.is_empty() { 1 } else { MAX_CATCH_UP_READS };
        (0..reads).all(|_| self.receive());
        let now = Instant::now();
        for id in exited {
            self.update(id, |connection, reports| connection.end(End::Exited, now, reports));
        }
        self.for_each(|connection, reports| connection.check_pulse(now, elapsed, reports));
        self.transmit(now);
    }

    fn tuning_for(&self, remote: SocketAddr) -> Arc<TransportConfig> {
        tuning::connection(remote, self.socket.receive_buffer_bytes(), self.stream_window)
    }

    fn insert(
        &mut self,
        handle: ConnectionHandle,
        quic: quinn_proto::Connection,
        now: Instant,
    ) -> ConnectionId {
        let id = ConnectionId(self.next_id);
        self.next_id += 1;
        self.routes.insert(handle, id);
        self.connections.insert(id, Connection::new(id, handle, quic, now));
        self.update(id, |_, _| ());
        id
    }

    fn route(&mut self, read: &quinn_udp::RecvMeta, datagram: BytesMut, now: Instant) {
        let ecn = read.ecn.and_then(|ecn| EcnCodepoint::from_bits(ecn as u8));
        self.packets.clear();
        let response = match self.quic.handle(now, read.addr, read.dst_ip, ecn, datagram, &mut self.packets) {
            Some(DatagramEvent::ConnectionEvent(handle, event)) => {
                if let Some(&id) = self.routes.get(&handle) {
                    self.update(id, |connection, _| connection.quic.handle_event(event));
                }
                None
            }
            Some(DatagramEvent::NewConnection(incoming)) => self.answer(incoming, now),
            Some(DatagramEvent::Response(response)) => Some(response),
            None => None,
        };
        if let Some(response) = response {
            self.socket.send(&response, &self.packets);
        }
    }

    /// Accepts a call, or gives the packet that refuses it.
    fn answer(&mut self, incoming: Incoming, now: Instant) -> Option<quinn_proto::Transmit> {
        let handshakes = || self.connections.values().filter(|c| c.quic.is_handshaking()).count();
        let mut config = match &self.identity {
            Some((_, server)) if self.is_accepting && handshakes() < MAX_HANDSHAKES => server.clone(),
            _ => return Some(self.quic.refuse(incoming, &mut self.packets)),
        };
        config.transport_config(self.tuning_for(incoming.remote_address()));
        match self.quic.accept(incoming, now, &mut self.packets, Some(Arc::new(config))) {
            Ok((handle, quic)) => {
                self.insert(handle, quic, now);
                None
            }
            Err(error) => error.response,
        }
    }

    fn fire_timers(&mut self, now: Instant) {
        self.next_timer = None;
        for (&id, connection) in &mut self.connections {
            match connection.quic.poll_timeout() {
                Some(timer) if timer <= now => {
                    connection.quic.handle_timeout(now);
                    if !std::mem::replace(&mut connection.is_listed, true) {
                        self.listed.push(id);
                    }
                }
                timer => self.next_timer = earliest(self.next_timer, timer),
            }
        }
    }

    /// Sends what one connection has. If the socket fills first, it goes to the end of the list.
    fn serve(&mut self, id: ConnectionId, now: Instant) {
        let Some(connection) = self.connections.get_mut(&id) else { return };
        connection.digest(now, &mut self.reports);
        while let Some(event) = connection.quic.poll_endpoint_events() {
            if event.is_drained() {
                self.routes.remove(&connection.handle);
            }
            if let Some(reply) = self.quic.handle_event(connection.handle, event) {
                connection.quic.handle_event(reply);
            }
        }
        while !self.socket.is_stalled() {
            self.packets.clear();
            let count = self.socket.packets_per_write(connection.quic.current_mtu());
            let Some(transmit) = connection.quic.poll_transmit(now, count, &mut self.packets) else { break };
            let is_farewell = connection.quic.is_closed() && connection.pulse.is_some();
            for _ in 0..if is_farewell { CLOSE_COPIES } else { 1 } {
                self.socket.send(&transmit, &self.packets);
            }
        }
        self.next_timer = earliest(self.next_timer, connection.quic.poll_timeout());
        connection.is_listed = self.socket.is_stalled();
        if connection.is_listed {
            self.listed.push(id);
        } else if connection.quic.is_drained() && connection.pulse.is_none() {
            self.connections.remove(&id);
        }
    }
}

fn earliest(a: Option<Instant>, b: Option<Instant>) -> Option<Instant> {
    a.into_iter().chain(b).min()
}
