//! One UDP port's QUIC connections: control messages, links for data, liveness and goodbyes.
//!
//! This module knows connections, not ranks. It uses quinn's core directly, with no async runtime.

mod assembler;
mod batch;
mod congestion;
mod connection;
mod driver;
mod engine;
mod link;
mod liveness;
mod news;
mod pool;
mod socket;
mod tls;
mod tuning;

use std::{
    io,
    net::SocketAddr,
    sync::Arc,
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use parking_lot::Mutex;

#[cfg(feature = "fuzzing")]
pub(crate) use self::assembler::Assembler;
use self::{connection::Connection, driver::Driver, liveness::Pulse, pool::Pool, tls::Credentials};
pub(crate) use self::{
    connection::Signals,
    driver::Handler,
    news::{ConnectionId, End, News, Seconds},
    socket::Socket,
    tls::Door,
};
use crate::{
    Doorbell, Link, TransportError,
    record::{OVERHEAD, SHRUNK_FRAMES},
};

/// The longest control message: a notice of 64 KiB, and its envelope.
pub(crate) const MAX_MESSAGE: usize = (64 << 10) + 16;

/// A socket, its connections and the thread that keeps them alive. Dropping it hangs up on all.
pub(crate) struct Endpoint {
    driver: Arc<Driver>,
    thread: Mutex<Option<JoinHandle<()>>>,
    pool: Arc<Pool>,
    liveness: Duration,
}

impl Endpoint {
    /// Serves `socket`. Nothing connects before [`Endpoint::set_identity`].
    pub fn start(socket: Socket, liveness: Duration, max_payload: Option<usize>) -> io::Result<Self> {
        let frame = |payload: usize| OVERHEAD + payload.min(tuning::MAX_PAYLOAD);
        let window = max_payload.map_or(tuning::STREAM_WINDOW, |payload| SHRUNK_FRAMES * frame(payload));
        let (driver, thread) = Driver::start(socket, window, liveness)?;
        Ok(Self { driver, thread: Mutex::new(Some(thread)), pool: Arc::default(), liveness })
    }

    /// Sets the secret that both ends of later connections must hold, and the door to answer at.
    pub fn set_identity(&self, secret: &str, door: Door) -> Result<(), rustls::Error> {
        let credentials = Credentials::new(secret)?;
        let server = credentials.server(door)?;
        self.driver.with(|engine, _| engine.set_identity(credentials, server));
        Ok(())
    }

    /// Calls at `door`, unless the socket cannot reach `address` at all.
    pub fn dial(&self, address: SocketAddr, door: Door) -> Option<ConnectionId> {
        self.driver.with(|engine, now| engine.dial(address, door, now))?
    }

    /// Where the peer's packets come from.
    pub fn remote_address(&self, id: ConnectionId) -> Option<SocketAddr> {
        let address = self.update(id, |connection| connection.quic.remote_address())?;
        Some(SocketAddr::new(address.ip().to_canonical(), address.port()))
    }

    /// Keeps a connection for good, and watches its peer: for silence, and for the exit of `pid`.
    pub fn adopt(&self, id: ConnectionId, pid: Option<u32>) -> Option<Arc<Signals>> {
        self.update(id, |connection| {
            connection.pulse = Some(Pulse::new(self.liveness, pid));
            connection.signals.clone()
        })
    }

    /// Refuses further calls, and hangs up on the connections that were not adopted.
    pub fn stop_accepting(&self) {
        self.driver.with(|engine, now| engine.stop_accepting(now, |connection| connection.pulse.is_some()));
    }

    /// Queues a control message. Messages arrive in order, and ahead of waiting data.
    pub fn send(&self, id: ConnectionId, message: &[u8]) {
        self.update(id, |connection| connection.send_message(message));
    }

    /// Closes a connection. After [`End::Left`], this is the answer that the peer waits for.
    pub fn hang_up(&self, id: ConnectionId) {
        self.remote().hang_up(id);
    }

    /// A handle that hangs up, but does not keep the endpoint open.
    pub fn remote(&self) -> Remote {
        Remote(self.driver.clone())
    }

    /// The next news, waited for until `deadline`. For use before [`Endpoint::hand_over`].
    pub fn next_news(&self, deadline: Instant) -> Option<(ConnectionId, News)> {
        self.driver.wait_for(deadline, |engine| engine.reports.news.pop_front())
    }

    /// Puts back news that was taken too early, oldest first.
    pub fn put_back(&self, news: Vec<(ConnectionId, News)>) {
        self.driver.with(|engine, _| news.into_iter().rev().for_each(|n| engine.reports.news.push_front(n)));
    }

    /// From now on `handler` hears the news, and `doorbell` rings for the links.
    pub fn hand_over(&self, handler: Handler, doorbell: Doorbell) {
        self.driver.hand_over(handler, doorbell);
    }

    /// The link over an adopted connection. Both ends must give the same `max_payload`.
    pub fn link(&self, id: ConnectionId, signals: Arc<Signals>, max_payload: Option<usize>) -> Link {
        let payload = max_payload.map_or(tuning::MAX_PAYLOAD, |payload| payload.min(tuning::MAX_PAYLOAD));
        let mut link = link::open(self.driver.clone(), id, signals, self.pool.clone(), payload);
        link.window = max_payload.map_or_else(|| self.window(id), |_| SHRUNK_FRAMES * payload);
        link
    }

    /// The window for a link to the other end of `id`, which grows with the distance.
    pub fn window(&self, id: ConnectionId) -> usize {
        tuning::link_window(self.update(id, |connection| connection.quic.min_rtt()).unwrap_or_default())
    }

    /// Does the socket's input and output on this thread, which the background thread then leaves.
    pub fn poll(&self) {
        self.driver.poll();
    }

    /// Gives the socket back to the background thread.
    pub fn rest(&self) {
        self.driver.rest();
    }

    /// Says goodbye to every peer, and waits at most `patience` until all have what was sent.
    pub fn close(&self, patience: Duration) {
        let started = Instant::now();
        self.driver.rest();
        self.driver.with(|engine, now| {
            engine.stop_accepting(now, Connection::is_open);
            engine.for_each(|connection, _| connection.say_goodbye());
        });
        // This thread reads too, for it is the background thread if a handler dropped the endpoint.
        while self.driver.with(|engine, _| (engine.receive(), engine.has_open_connections()).1) == Some(true)
            && let Some(left) = patience.checked_sub(started.elapsed())
        {
            let deadline = Instant::now() + left.min(Duration::from_millis(5));
            self.driver.wait_for(deadline, |engine| (!engine.has_open_connections()).then_some(()));
        }
        self.stop();
    }

    fn stop(&self) {
        if self.driver.is_forked() {
            // The thread exists only in the parent.
            return std::mem::forget(self.thread.try_lock().and_then(|mut thread| thread.take()));
        }
        self.driver.with(|engine, now| engine.stop_accepting(now, |_| false));
        self.driver.stop();
        let thread = self.thread.lock().take();
        if let Some(thread) = thread.filter(|thread| thread.thread().id() != thread::current().id()) {
            // A handler's panic has been printed, and must not spread to a drop.
            let _ = thread.join();
        }
    }

    fn update<R>(&self, id: ConnectionId, change: impl FnOnce(&mut Connection) -> R) -> Option<R> {
        self.driver.with(|engine, _| engine.update(id, |connection, _| change(connection)))?
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        self.stop();
    }
}

/// Lets a [`Handler`] act on its endpoint.
pub(crate) struct Remote(Arc<Driver>);

impl Remote {
    /// See [`Endpoint::hang_up`].
    pub fn hang_up(&self, id: ConnectionId) {
        self.end(id, End::HungUp);
    }

    /// Closes a connection, and reports `end` unless it had ended already.
    pub fn end(&self, id: ConnectionId, end: End) {
        self.0.with(|engine, now| engine.update(id, |c, reports| c.end(end, now, reports)));
    }
}

impl Signals {
    /// Makes the link fail with `error`: for a goodbye after what was sent, and otherwise at once.
    pub fn fail(&self, error: TransportError) {
        self.fate.get_or_init(|| error);
    }
}
