//! Shares the engine between the threads that wait for it and a background thread.
//!
//! A waiting thread drives the engine itself, which halves the latency. The background thread
//! stands aside meanwhile, and takes over when the polling stops: a lost last packet must be sent
//! again, and a rank that computes for an hour must still answer.

use std::{
    io,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering},
    },
    thread::{self, JoinHandle},
    time::{Duration, Instant},
};

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::{ConnectionId, News, Socket, engine::Engine, liveness};
use crate::{Doorbell, fork::Owner};

/// How long the background thread stands aside after it has seen a caller poll.
const STAND_ASIDE: Duration = Duration::from_millis(1);

const SOCKET: mio::Token = mio::Token(0);
const WAKER: mio::Token = mio::Token(1);

/// Hears an endpoint's news in order, on the background thread and with no lock held.
pub(crate) type Handler = Box<dyn FnMut(ConnectionId, News) + Send>;

pub(super) struct Driver {
    /// `None` once stopped, so that links that outlive the endpoint do not hold its port.
    engine: Mutex<Option<Engine>>,
    /// Notified when there is news.
    news_came: Condvar,
    has_news: AtomicBool,
    /// Where the background thread picks up its handler.
    new_handler: Mutex<Option<Handler>>,
    doorbell: OnceLock<Doorbell>,
    was_polled: AtomicBool,
    waker: mio::Waker,
    thread: OnceLock<thread::Thread>,
    owner: Owner,
}

impl Driver {
    pub fn start(
        mut socket: Socket,
        stream_window: usize,
        liveness: Duration,
    ) -> io::Result<(Arc<Self>, JoinHandle<()>)> {
        let poll = mio::Poll::new()?;
        socket.register(poll.registry(), SOCKET)?;
        let driver = Arc::new(Self {
            engine: Mutex::new(Some(Engine::new(socket, stream_window))),
            news_came: Condvar::new(),
            has_news: AtomicBool::new(false),
            new_handler: Mutex::new(None),
            doorbell: OnceLock::new(),
            was_polled: AtomicBool::new(false),
            waker: mio::Waker::new(poll.registry(), WAKER)?,
            thread: OnceLock::new(),
            owner: Owner::this_process(),
        });
        let shared = driver.clone();
        let thread = thread::Builder::new()
            .name("allfold-network".into())
            .spawn(move || shared.run(poll, liveness::check_interval(liveness)).unwrap_or_default())?;
        driver.thread.get_or_init(|| thread.thread().clone());
        Ok((driver, thread))
    }

    /// Whether this is a forked child.
    pub fn is_forked(&self) -> bool {
        self.owner.is_forked()
    }

    /// Uses the engine and sends what results. `None` once stopped, and in a forked child.
    pub fn with<R>(&self, action: impl FnOnce(&mut Engine, Instant) -> R) -> Option<R> {
        let mut guard = (!self.is_forked()).then(|| self.engine.lock())?;
        let (engine, now) = (guard.as_mut()?, Instant::now());
        let result = action(engine, now);
        engine.transmit(now);
        self.release(guard);
        Some(result)
    }

    /// Drives the engine one step on the caller's thread, unless another thread is at it.
    pub fn poll(&self) {
        self.was_polled.store(true, Ordering::Relaxed);
        if !self.is_forked()
            && let Some(mut guard) = self.engine.try_lock()
            && let Some(engine) = guard.as_mut()
        {
            engine.transmit(Instant::now());
            engine.receive();
            self.release(guard);
        }
    }

    /// Hands the engine to the background thread at once.
    pub fn rest(&self) {
        self.was_polled.store(false, Ordering::Relaxed);
        if let Some(thread) = self.thread.get() {
            thread.unpark();
        }
    }

    /// Gives what `look` finds, now or after the next news, for which it waits until `deadline`.
    pub fn wait_for<R>(&self, deadline: Instant, look: impl Fn(&mut Engine) -> Option<R>) -> Option<R> {
        let mut guard = self.engine.lock();
        look(guard.as_mut()?).or_else(|| {
            self.news_came.wait_until(&mut guard, deadline);
            look(guard.as_mut()?)
        })
    }

    /// From now on `handler` hears the news, and `doorbell` rings for the links.
    pub fn hand_over(&self, handler: Handler, doorbell: Doorbell) {
        self.doorbell.get_or_init(|| doorbell);
        *self.new_handler.lock() = Some(handler);
        self.wake();
    }

    /// Closes the socket, and lets the background thread end.
    pub fn stop(&self) {
        self.engine.lock().take();
        // A handler that the thread never picked up owns this driver, and would keep it for ever.
        self.new_handler.lock().take();
        self.wake();
    }

    fn wake(&self) {
        self.rest();
        // At worst the thread wakes at its next check of the peers.
        let _ = self.waker.wake();
    }

    /// Unlocks the engine, and wakes whoever must know what was done to it.
    fn release(&self, mut guard: MutexGuard<'_, Option<Engine>>) {
        let Some(engine) = guard.as_mut() else { return };
        let ring = std::mem::take(&mut engine.reports.ring);
        let has_news = !engine.reports.news.is_empty();
        let fresh_news = has_news && !self.has_news.swap(true, Ordering::Relaxed);
        let oversleeps = |alarm| fresh_news || engine.next_duty().is_some_and(|duty| duty < alarm);
        let rouse = engine.driver_alarm.is_some_and(oversleeps);
        if rouse {
            engine.driver_alarm = None;
        }
        drop(guard);
        if has_news {
            self.news_came.notify_all();
        }
        if ring && let Some(doorbell) = self.doorbell.get() {
            doorbell.ring();
        }
        if rouse {
            let _ = self.waker.wake();
        }
    }

    /// The background thread. It returns once the engine is gone.
    fn run(&self, mut poll: mio::Poll, check_interval: Duration) -> Option<()> {
        let mut events = mio::Events::with_capacity(2);
        let mut handler = None;
        let mut last_check = Instant::now();
        loop {
            if last_check.elapsed() >= check_interval {
                let elapsed = std::mem::replace(&mut last_check, Instant::now()).elapsed();
                self.with(|engine, _| engine.check_peers(elapsed))?;
            }
            let alarm = match self.was_polled.swap(false, Ordering::Relaxed) {
                true => None,
                false => Some(self.drive(last_check + check_interval)?),
            };
            handler = handler.or_else(|| self.new_handler.lock().take());
            if let Some(handler) = &mut handler {
                self.deliver(handler)?;
            }
            match alarm.map(|alarm| alarm.saturating_duration_since(Instant::now())) {
                None => thread::park_timeout(STAND_ASIDE),
                Some(Duration::ZERO) => {}
                // A signal may interrupt the wait, which only makes the next round early.
                Some(timeout) => drop(poll.poll(&mut events, Some(timeout))),
            }
        }
    }

    /// Drives the engine one step, and tells when the next is due.
    fn drive(&self, latest: Instant) -> Option<Instant> {
        let mut guard = self.engine.lock();
        let engine = guard.as_mut()?;
        let received = engine.receive();
        let now = Instant::now();
        engine.transmit(now);
        // The socket signals only new packets, so it must be found empty before a wait.
        let alarm = if received { now } else { engine.next_duty().map_or(latest, |duty| duty.min(latest)) };
        engine.driver_alarm = (!received).then_some(alarm);
        self.has_news.store(!engine.reports.news.is_empty(), Ordering::Relaxed);
        self.release(guard);
        Some(alarm)
    }

    fn deliver(&self, handler: &mut Handler) -> Option<()> {
        if self.has_news.swap(false, Ordering::Relaxed) {
            let news = std::mem::take(&mut self.engine.lock().as_mut()?.reports.news);
            news.into_iter().for_each(|(id, news)| handler(id, news));
        }
        Some(())
    }
}
