//! The `tcp` link: one plain connection to each peer, for bulk speed on a trusted network.
//!
//! It carries only frames. Notices, liveness and goodbyes stay on the peer's QUIC connection, which
//! also hands over the tokens that authenticate this one.
//!
//! The waiting thread reads and writes the sockets itself. A background thread stands aside
//! meanwhile. Afterwards it sends what a full socket held back, and wakes threads that sleep.

mod handshake;
mod inbox;
mod link;
mod stream;
#[cfg(test)]
mod tests;

use std::{
    collections::BTreeMap,
    io,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering},
    },
    thread::{self, JoinHandle},
    time::Duration,
};

use mio::{Interest, Token, net::TcpStream};
use parking_lot::Mutex;

pub(crate) use self::handshake::{Handshakes, Ticket};
use self::stream::{Attention, Stream};
use crate::{
    Doorbell, Link, TransportError, TransportErrorKind,
    fork::Owner,
    quic::{ConnectionId, Remote},
    record::SHRUNK_FRAMES,
};

/// The largest payload of a frame: long enough to hide its system calls, short enough to stay in cache.
const MAX_PAYLOAD: usize = 256 << 10;

/// How long the background thread stands aside after it has seen a caller poll.
const STAND_ASIDE: Duration = Duration::from_millis(1);

/// How often a connection that has ended is asked whether its time is up.
const WATCH_INTERVAL: Duration = Duration::from_millis(50);

const WAKER: Token = Token(usize::MAX);

/// One rank's TCP connections to all the others.
pub(crate) struct Streams {
    shared: Arc<Shared>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

struct Shared {
    /// By rank.
    streams: BTreeMap<usize, Arc<Stream>>,
    attention: Arc<Attention>,
    was_polled: AtomicBool,
    is_stopped: AtomicBool,
}

impl Streams {
    /// Serves `sockets`, each with its peer's rank and QUIC connection.
    pub fn start(
        sockets: impl Iterator<Item = (usize, TcpStream, ConnectionId)>,
        control: Remote,
        doorbell: Doorbell,
        liveness: Duration,
    ) -> io::Result<Self> {
        let poll = mio::Poll::new()?;
        let attention = Arc::new(Attention {
            owner: Owner::this_process(),
            control,
            doorbell,
            liveness,
            waker: mio::Waker::new(poll.registry(), WAKER)?,
            thread: OnceLock::new(),
            backlogs: 0.into(),
            has_endings: false.into(),
        });
        let mut streams = BTreeMap::new();
        for (rank, mut socket, connection) in sockets {
            poll.registry().register(&mut socket, Token(rank), Interest::READABLE | Interest::WRITABLE)?;
            streams.insert(rank, Arc::new(Stream::new(socket, connection, attention.clone())));
        }
        let shared =
            Arc::new(Shared { streams, attention, was_polled: false.into(), is_stopped: false.into() });
        let served = shared.clone();
        let thread = thread::Builder::new().name("allfold-tcp".into()).spawn(move || served.run(poll))?;
        shared.attention.thread.get_or_init(|| thread.thread().clone());
        Ok(Self { shared, thread: Mutex::new(Some(thread)) })
    }

    /// The link to `peer`. Both ends must give the same `max_payload`, which overrides `window`.
    pub fn open(&self, peer: usize, max_payload: Option<usize>, window: usize) -> Option<Link> {
        let payload = max_payload.map_or(MAX_PAYLOAD, |payload| payload.min(MAX_PAYLOAD));
        let mut link = link::open(self.shared.streams.get(&peer)?.clone(), payload);
        link.window = max_payload.map_or(window, |_| SHRUNK_FRAMES * payload);
        Some(link)
    }

    /// Sends what full sockets held back, on this thread, which the background thread then leaves.
    #[inline]
    pub fn poll(&self) {
        self.shared.was_polled.store(true, Ordering::Relaxed);
        if self.shared.attention.backlogs.load(Ordering::Relaxed) > 0 {
            self.shared.streams.values().filter(|stream| stream.is_full()).for_each(|stream| stream.flush());
        }
    }

    /// Gives the sockets back to the background thread.
    pub fn rest(&self) {
        self.shared.was_polled.store(false, Ordering::Relaxed);
        self.shared.attention.unpark();
    }

    /// Makes the link to `peer` fail with `cause`, and hangs up on its QUIC connection.
    ///
    /// After a goodbye both wait until all that it sent is here, for it waits for that answer.
    pub fn part(&self, peer: usize, cause: TransportError) {
        if let Some(stream) = self.shared.streams.get(&peer) {
            match cause.kind() {
                TransportErrorKind::Left(_) => stream.hear_goodbye(cause),
                _ => stream.lose(cause),
            }
        }
    }

    /// Ends each outgoing stream after what was committed to it.
    pub fn say_goodbye(&self) {
        self.rest();
        self.shared.streams.values().for_each(|stream| stream.say_goodbye());
    }

    /// Closes the sockets and ends the background thread.
    pub fn stop(&self) {
        if self.shared.attention.owner.is_forked() {
            // The thread exists only in the parent.
            return std::mem::forget(self.thread.try_lock().and_then(|mut thread| thread.take()));
        }
        self.shared.is_stopped.store(true, Ordering::Release);
        self.shared.attention.wake();
        if let Some(thread) = self.thread.lock().take() {
            let _ = thread.join();
        }
        self.shared.streams.values().for_each(|stream| stream.close());
    }
}

impl Drop for Streams {
    fn drop(&mut self) {
        self.stop();
    }
}

impl Shared {
    /// The background thread.
    fn run(&self, mut poll: mio::Poll) {
        let mut events = mio::Events::with_capacity(256);
        let mut is_watching = false;
        while !self.is_stopped.load(Ordering::Acquire) {
            if self.attention.has_endings.swap(false, Ordering::Acquire) || is_watching {
                is_watching = self.streams.values().filter(|stream| stream.watch_ending()).count() > 0;
            }
            if self.was_polled.swap(false, Ordering::Relaxed) {
                thread::park_timeout(STAND_ASIDE);
                continue;
            }
            // A signal may interrupt the wait, which only makes the next round early.
            let _ = poll.poll(&mut events, is_watching.then_some(WATCH_INTERVAL));
            self.attention.doorbell.ring();
            events.iter().filter_map(|event| self.streams.get(&event.token().0)).for_each(|s| s.flush());
        }
    }
}
