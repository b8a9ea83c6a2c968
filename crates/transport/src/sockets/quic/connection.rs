//! One connection: a stream of control messages and a stream of data in each direction.

use std::{
    mem,
    net::SocketAddr,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};

use bytes::Bytes;
use mio::Token;
use parking_lot::Mutex;
use quinn_proto::crypto::rustls::HandshakeData;
use quinn_proto::{
    ConnectionError, ConnectionEvent, ConnectionHandle, Dir, Event, StreamEvent, StreamId, Transmit,
    TransportErrorCode, VarInt,
};
use rustls::AlertDescription;

use super::{Endpoint, congestion::Exemption, stream::Incoming};
use crate::sockets::{End, ProtocolId};

/// The streams, by the order in which each side opens them.
pub(super) const CONTROL: usize = 0;
pub(super) const DATA: usize = 1;

/// A handshake that takes longer is forgotten. A busy host of a large job can need many seconds.
const HANDSHAKE_LIMIT: Duration = Duration::from_secs(30);

/// No one acknowledges a closing packet, and a peer that misses it waits out its timeout.
const CLOSE_COPIES: usize = 3;

/// When to try again after the system had no room for a packet.
const STALL_RETRY: Duration = Duration::from_millis(1);

pub(crate) struct Connection {
    /// Signalled when the handshake or the connection ends, and when a control message comes.
    pub token: Token,
    pub(super) handle: ConnectionHandle,
    /// Weak, so that a link that outlives the transport does not hold its port.
    pub(super) endpoint: Weak<Endpoint>,
    /// Packets that are yet to be decrypted.
    pub(super) incoming: Mutex<Vec<ConnectionEvent>>,
    /// By stream: whether a read may find anything.
    pub(super) is_readable: [AtomicBool; 2],
    pub(super) is_listed: AtomicBool,
    /// When it next has something to do, as `Reactor::nanos`.
    pub(super) timer: AtomicU64,
    state: Mutex<State>,
}

pub(super) struct State {
    pub quic: quinn_proto::Connection,
    pub outgoing: [Option<StreamId>; 2],
    pub incoming: [Incoming; 2],
    pub end: Option<End>,
    /// What the peer's closing packet held.
    last_message: Option<Bytes>,
    handshake_deadline: Instant,
    /// The next packet goes even if the congestion window is full.
    must_ping: bool,
    exemption: Exemption,
    /// The emptied [`Connection::incoming`], to swap with it.
    spare: Vec<ConnectionEvent>,
    /// Packets for which the system had no room. They go before any other.
    stalled: Option<(Transmit, Vec<u8>)>,
}

impl Connection {
    pub(super) fn new(
        endpoint: &Arc<Endpoint>,
        handle: ConnectionHandle,
        quic: quinn_proto::Connection,
        exemption: Exemption,
        now: Instant,
    ) -> Arc<Self> {
        let state = State {
            quic,
            outgoing: [None; 2],
            incoming: [(); 2].map(|()| Incoming::new(endpoint.stream_window)),
            must_ping: false,
            exemption,
            end: None,
            last_message: None,
            handshake_deadline: now + HANDSHAKE_LIMIT,
            spare: Vec::new(),
            stalled: None,
        };
        Arc::new(Self {
            token: endpoint.reactor.token(),
            handle,
            endpoint: Arc::downgrade(endpoint),
            incoming: Mutex::default(),
            is_readable: Default::default(),
            is_listed: false.into(),
            timer: u64::MAX.into(),
            state: Mutex::new(state),
        })
    }

    /// Whether the peer has proved that it holds the secret.
    pub fn handshake(&self) -> Result<bool, End> {
        let state = self.state.lock();
        let is_done = state.outgoing[CONTROL].is_some();
        state.end.clone().filter(|_| !is_done).map_or(Ok(is_done), Err)
    }

    /// Where the peer's packets come from.
    pub fn remote_address(&self) -> SocketAddr {
        self.state.lock().quic.remote_address()
    }

    pub fn round_trip(&self) -> Duration {
        self.state.lock().quic.min_rtt()
    }

    /// Frames are counted after decryption, so a forged packet keeps no one alive.
    pub fn frames_heard(&self) -> u64 {
        let frames = self.state.lock().quic.stats().frame_rx;
        frames.acks + frames.ping + frames.stream
    }

    /// Makes the peer's endpoint answer. This shares a packet with a message that follows at once.
    pub fn ping(self: &Arc<Self>) {
        self.state.lock().must_ping = true;
        self.endpoint.upgrade().inspect(|endpoint| endpoint.list(self));
    }

    /// Hangs up, with as much of `last_message` as fits a packet.
    pub fn close(self: &Arc<Self>, last_message: Bytes) {
        self.update(|state| state.close(End::HungUp, last_message));
    }

    pub fn take_last_message(&self) -> Option<Bytes> {
        self.state.lock().last_message.take()
    }

    /// Changes the connection, and sends what results.
    pub(super) fn update<R>(self: &Arc<Self>, change: impl FnOnce(&mut State) -> R) -> R {
        let mut state = self.state.lock();
        let result = change(&mut state);
        if let Some(endpoint) = self.endpoint.upgrade() {
            self.send(&mut state, &endpoint, Instant::now());
        }
        result
    }

    /// Decrypts the packets that have come.
    pub(super) fn receive(self: &Arc<Self>, endpoint: &Endpoint) {
        let state = &mut *self.state.lock();
        mem::swap(&mut state.spare, &mut *self.incoming.lock());
        let mut packets = mem::take(&mut state.spare);
        for packet in packets.drain(..) {
            state.quic.handle_event(packet);
            // A reset that follows the closing packet would replace its last message.
            if state.quic.is_closed() {
                self.report(state, endpoint);
            }
        }
        state.spare = packets;
        self.report(state, endpoint);
    }

    /// Fires the timers that are due, and sends all that can be sent.
    pub(super) fn transmit(self: &Arc<Self>, endpoint: &Endpoint, now: Instant) {
        let state = &mut *self.state.lock();
        if self.timer.load(Ordering::Relaxed) <= endpoint.reactor.nanos(now) {
            state.quic.handle_timeout(now);
            if state.quic.is_handshaking() && now >= state.handshake_deadline {
                state.close(End::Silent(HANDSHAKE_LIMIT), Bytes::new());
                self.report_end(state, endpoint);
            }
            self.report(state, endpoint);
        }
        self.send(state, endpoint, now);
    }

    /// Acts on what QUIC has to tell.
    fn report(self: &Arc<Self>, state: &mut State, endpoint: &Endpoint) {
        while let Some(event) = state.quic.poll() {
            match event {
                Event::Connected => {
                    state.outgoing = [(); 2].map(|()| state.quic.streams().open(Dir::Uni));
                    if let Some(control) = state.outgoing[CONTROL] {
                        let _ = state.quic.send_stream(control).set_priority(1);
                    }
                    endpoint.end_handshake(self, state.is_for_status());
                    endpoint.reactor.signal(self.token);
                }
                Event::Stream(StreamEvent::Opened { .. }) => {
                    while let Some(stream) = state.quic.streams().accept(Dir::Uni) {
                        if let Some(slot) = state.incoming.get_mut(stream.index() as usize) {
                            slot.id = Some(stream);
                        }
                    }
                    [CONTROL, DATA].into_iter().for_each(|stream| self.take_in(state, stream, endpoint));
                }
                Event::Stream(StreamEvent::Readable { id }) => {
                    self.take_in(state, (id.index() as usize).min(DATA), endpoint);
                }
                Event::ConnectionLost { reason } => {
                    if let ConnectionError::ApplicationClosed(close) = &reason {
                        state.last_message = Some(close.reason.clone()).filter(|bytes| !bytes.is_empty());
                    }
                    state.end.get_or_insert(reason.into());
                    self.report_end(state, endpoint);
                }
                _ => {}
            }
        }
    }

    fn take_in(&self, state: &mut State, stream: usize, endpoint: &Endpoint) {
        state.incoming[stream].fetch(&mut state.quic);
        self.report_readable(stream, endpoint);
    }

    fn report_readable(&self, stream: usize, endpoint: &Endpoint) {
        self.is_readable[stream].store(true, Ordering::Release);
        if stream == DATA { endpoint.reactor.ring() } else { endpoint.reactor.signal(self.token) }
    }

    fn report_end(self: &Arc<Self>, state: &State, endpoint: &Endpoint) {
        endpoint.end_handshake(self, state.is_for_status());
        [CONTROL, DATA].into_iter().for_each(|stream| self.report_readable(stream, endpoint));
    }

    fn send(&self, state: &mut State, endpoint: &Endpoint, now: Instant) {
        let (udp, State { quic, stalled, outgoing, handshake_deadline, must_ping, exemption, .. }) =
            (&endpoint.udp, &mut *state);
        while let Some(event) = quic.poll_endpoint_events() {
            endpoint.exchange(self.handle, event).into_iter().for_each(|reply| quic.handle_event(reply));
        }
        stalled.take_if(|(transmit, packets)| udp.send(transmit, packets));
        // One buffer for each thread stays in cache, and costs an idle connection nothing.
        let mut packets = PACKETS.try_with(std::cell::Cell::take).unwrap_or_default();
        while stalled.is_none() {
            packets.clear();
            let transmit = if mem::take(must_ping) {
                quic.ping();
                exemption.store(true, Ordering::Relaxed);
                let transmit = quic.poll_transmit(now, 1, &mut packets);
                exemption.store(false, Ordering::Relaxed);
                transmit
            } else {
                quic.poll_transmit(now, udp.packets_per_write(quic.current_mtu()), &mut packets)
            };
            let Some(transmit) = transmit else { break };
            let copies = if quic.is_closed() && outgoing[CONTROL].is_some() { CLOSE_COPIES } else { 1 };
            if !(0..copies).all(|_| udp.send(&transmit, &packets)) {
                *stalled = Some((transmit, packets.clone()));
            }
        }
        let _ = PACKETS.try_with(|buffer| buffer.set(packets));
        let own_timers = [
            stalled.is_some().then(|| now + STALL_RETRY),
            quic.is_handshaking().then_some(*handshake_deadline),
        ];
        let next = own_timers.into_iter().chain([quic.poll_timeout()]).flatten().min();
        let timer = next.map_or(u64::MAX, |time| endpoint.reactor.nanos(time));
        self.timer.store(timer, Ordering::SeqCst);
        endpoint.set_timer(timer);
    }
}

thread_local! {
    static PACKETS: std::cell::Cell<Vec<u8>> = const { std::cell::Cell::new(Vec::new()) };
}

impl State {
    fn is_for_status(&self) -> bool {
        let data = self.quic.crypto_session().handshake_data();
        let protocol = data.and_then(|data| data.downcast::<HandshakeData>().ok()?.protocol);
        protocol == Some(ProtocolId::STATUS.name())
    }

    fn close(&mut self, end: End, last_message: Bytes) {
        self.quic.close(Instant::now(), VarInt::from_u32(0), last_message);
        self.end.get_or_insert(end);
    }
}

impl From<ConnectionError> for End {
    fn from(error: ConnectionError) -> Self {
        let alert = |alert: AlertDescription| TransportErrorCode::crypto(alert.into());
        let code = match &error {
            ConnectionError::ApplicationClosed(_) | ConnectionError::Reset => return Self::HungUp,
            ConnectionError::ConnectionClosed(close) => close.error_code,
            ConnectionError::TransportError(error) => error.code,
            _ => return Self::Broke(error.to_string()),
        };
        if code == alert(AlertDescription::AccessDenied) {
            Self::WrongSecret
        } else if code == alert(AlertDescription::NoApplicationProtocol)
            || code == TransportErrorCode::CONNECTION_REFUSED
        {
            Self::Refused
        } else {
            Self::Broke(error.to_string())
        }
    }
}
