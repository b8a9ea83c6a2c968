//! The one background thread of a rank, which serves all of its sockets.
//!
//! A thread that waits in a call does its own input and output, which halves the latency. The
//! reactor stands aside meanwhile, and takes over when the polling stops: a lost last packet must be
//! sent again, and a rank that computes for an hour must still answer.

use std::{
    io, mem,
    sync::{
        Arc, OnceLock,
        atomic::{
            AtomicBool, AtomicU64, AtomicUsize,
            Ordering::{Relaxed, SeqCst},
        },
    },
    thread::{self, JoinHandle, Thread},
    time::{Duration, Instant},
};

use mio::{Interest, Poll, Token, event::Source};
use parking_lot::Mutex;

use crate::{Doorbell, fork::Owner};

/// How long the reactor stands aside after it has seen a caller poll.
const STAND_ASIDE: Duration = Duration::from_millis(1);

/// How often a full socket is tried, in case it does not signal new room.
const BACKLOG_RETRY: Duration = Duration::from_millis(5);

/// Within what every system can wait for.
const LONGEST_SLEEP: Duration = Duration::from_secs(3600);

pub(crate) const WAKER: Token = Token(0);
pub(crate) const UDP: Token = Token(1);
const FIRST_FREE_TOKEN: usize = 2;

/// Work for the reactor's thread. It asks for its next run with [`Reactor::wake_by`].
pub(crate) trait Service: Send + Sync {
    /// Does what is due, and serves the sockets that are `ready`.
    fn run(&self, ready: &[Token]);
}

/// Bytes that a socket has refused for now.
pub(crate) trait Backlog: Send + Sync {
    /// Offers them again, and tells whether any are left.
    fn flush(&self) -> bool;
}

pub(crate) struct Reactor {
    pub owner: Owner,
    /// Rung for the links. It is set once shared memory, where it may lie, has been decided on.
    pub doorbell: OnceLock<Doorbell>,
    /// Rung after each run of the services, for the thread that sets up or closes the transport.
    pub has_run: Doorbell,
    services: Mutex<Vec<Arc<dyn Service>>>,
    ready: Mutex<Vec<Token>>,
    backlogs: Mutex<Vec<Arc<dyn Backlog>>>,
    has_backlogs: AtomicBool,
    next_token: AtomicUsize,
    epoch: Instant,
    /// The earliest time that anything has asked to run at, as [`Reactor::nanos`].
    due: AtomicU64,
    /// When the thread will wake by itself; 0 unless it sleeps on the sockets.
    alarm: AtomicU64,
    was_polled: AtomicBool,
    is_stopped: AtomicBool,
    /// Locked while the thread waits on it, and `None` once stopped.
    poll: Mutex<Option<Poll>>,
    /// Held while `poll` is being locked, so that the thread cannot take it back before one that waits.
    next_to_poll: Mutex<()>,
    waker: mio::Waker,
    thread: OnceLock<Thread>,
    handle: Mutex<Option<JoinHandle<()>>>,
}

impl Reactor {
    /// Starts the thread, which runs until [`Reactor::stop`].
    pub fn start(poll: Poll) -> io::Result<Arc<Self>> {
        let reactor = Arc::new(Self {
            owner: Owner::this_process(),
            doorbell: OnceLock::new(),
            has_run: Doorbell::new(),
            services: Mutex::default(),
            ready: Mutex::default(),
            backlogs: Mutex::default(),
            has_backlogs: false.into(),
            next_token: FIRST_FREE_TOKEN.into(),
            epoch: Instant::now(),
            due: 0.into(),
            alarm: 0.into(),
            was_polled: false.into(),
            is_stopped: false.into(),
            waker: mio::Waker::new(poll.registry(), WAKER)?,
            poll: Mutex::new(Some(poll)),
            next_to_poll: Mutex::default(),
            thread: OnceLock::new(),
            handle: Mutex::default(),
        });
        let shared = reactor.clone();
        let handle = thread::Builder::new().name("allfold-network".into()).spawn(move || shared.run())?;
        reactor.thread.get_or_init(|| handle.thread().clone());
        *reactor.handle.lock() = Some(handle);
        Ok(reactor)
    }

    /// Runs `service` from now on, after those that were added before it.
    pub fn add(&self, service: Arc<dyn Service>) {
        self.services.lock().push(service);
        self.wake();
    }

    /// A token that was never given before.
    pub fn token(&self) -> Token {
        Token(self.next_token.fetch_add(1, Relaxed))
    }

    /// Has `socket` signal `token`. A second handle to the system's queue would cost a descriptor.
    pub fn register(&self, socket: &mut impl Source, token: Token, interest: Interest) -> io::Result<()> {
        let _next = self.next_to_poll.lock();
        if self.poll.is_locked() {
            self.waker.wake()?;
        }
        let poll = self.poll.lock();
        poll.as_ref().ok_or(io::ErrorKind::NotConnected)?.registry().register(socket, token, interest)
    }

    /// Tells the services that a socket is ready, as the system does for its own.
    pub fn signal(&self, token: Token) {
        self.ready.lock().push(token);
        self.wake();
    }

    pub fn ring(&self) {
        if let Some(doorbell) = self.doorbell.get() {
            doorbell.ring();
        }
    }

    /// `time` as a number that fits an atomic.
    pub fn nanos(&self, time: Instant) -> u64 {
        time.saturating_duration_since(self.epoch).as_nanos() as u64
    }

    /// Has the services run as soon as can be.
    pub fn wake(&self) {
        self.wake_by_nanos(0);
    }

    /// Has the services run at `time` or earlier. Each run forgets all such requests.
    pub fn wake_by(&self, time: Instant) {
        self.wake_by_nanos(self.nanos(time));
    }

    pub fn wake_by_nanos(&self, time: u64) {
        // Pairs with `sleep`: either the thread sees this time, or this sees its alarm.
        self.due.fetch_min(time, SeqCst);
        if time < self.alarm.load(SeqCst) && self.alarm.swap(0, SeqCst) != 0 {
            // At worst the thread wakes at its alarm.
            let _ = self.waker.wake();
        }
    }

    /// Keeps flushing `backlog` until it is empty.
    pub fn keep_flushing(&self, backlog: Arc<dyn Backlog>) {
        self.backlogs.lock().push(backlog);
        self.has_backlogs.store(true, SeqCst);
        self.wake();
    }

    /// Has the reactor leave the sockets to a caller for a moment.
    #[inline]
    pub fn stand_aside(&self) {
        self.was_polled.store(true, Relaxed);
    }

    /// Flushes the backlogs on the caller's thread, and has the reactor stand aside.
    #[inline]
    pub fn poll(&self) {
        self.stand_aside();
        if self.has_backlogs.load(Relaxed) && !self.owner.is_forked() {
            self.flush();
        }
    }

    /// Hands the sockets back to the reactor at once.
    pub fn rest(&self) {
        self.was_polled.store(false, Relaxed);
        if let Some(thread) = self.thread.get() {
            thread.unpark();
        }
    }

    /// Ends the thread, and drops the services with their sockets.
    pub fn stop(&self) {
        self.is_stopped.store(true, SeqCst);
        self.rest();
        self.wake();
        let handle = self.handle.lock().take();
        if let Some(handle) = handle.filter(|handle| handle.thread().id() != thread::current().id()) {
            // A listener's panic has been printed, and must not spread to a drop.
            let _ = handle.join();
        }
        self.poll.lock().take();
        let services = mem::take(&mut *self.services.lock());
        drop((services, mem::take(&mut *self.backlogs.lock())));
    }

    fn flush(&self) {
        if self.has_backlogs.swap(false, SeqCst) {
            let mut backlogs = mem::take(&mut *self.backlogs.lock());
            backlogs.retain(|backlog| backlog.flush());
            if !backlogs.is_empty() {
                self.backlogs.lock().append(&mut backlogs);
                self.has_backlogs.store(true, SeqCst);
                self.wake_by(Instant::now() + BACKLOG_RETRY);
            }
        }
    }

    fn run(&self) {
        let mut events = mio::Events::with_capacity(256);
        loop {
            self.due.store(u64::MAX, SeqCst);
            if self.is_stopped.load(SeqCst) {
                return;
            }
            let mut ready = mem::take(&mut *self.ready.lock());
            ready.extend(events.iter().map(mio::event::Event::token));
            let services = self.services.lock().clone();
            services.iter().for_each(|service| service.run(&ready));
            drop(services);
            self.flush();
            self.has_run.ring();

            let timeout = if self.was_polled.swap(false, Relaxed) {
                thread::park_timeout(STAND_ASIDE);
                Duration::ZERO
            } else {
                self.sleep()
            };
            // A signal may interrupt the wait, which only makes the next round early.
            let next = self.next_to_poll.lock();
            let mut poll = self.poll.lock();
            drop(next);
            let _ = poll.as_mut().map(|poll| poll.poll(&mut events, Some(timeout)));
            drop(poll);
            self.alarm.store(0, SeqCst);
        }
    }

    /// Announces a sleep, and tells how long it may be.
    fn sleep(&self) -> Duration {
        self.alarm.store(self.due.load(SeqCst), SeqCst);
        let left = self.due.load(SeqCst).saturating_sub(self.nanos(Instant::now()));
        Duration::from_nanos(left).min(LONGEST_SLEEP)
    }
}
