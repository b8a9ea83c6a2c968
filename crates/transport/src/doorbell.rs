//! How a waiting rank sleeps, and is woken.

mod protocol;

use std::{
    sync::{
        Arc,
        atomic::{self, AtomicU32, Ordering},
    },
    time::Duration,
};

use parking_lot::{Condvar, Mutex};
pub(crate) use protocol::Futex;

/// Wakes the threads of one rank that sleep for want of work. Clones share one bell.
#[derive(Clone)]
pub struct Doorbell(Arc<dyn Futex + Send + Sync>);

impl Doorbell {
    /// A bell for threads of this process.
    pub fn new() -> Self {
        Self::on(Arc::new(LocalFutex::default()))
    }

    /// A bell that rings for whoever else can reach `futex`, in shared memory for example.
    pub(crate) fn on(futex: Arc<dyn Futex + Send + Sync>) -> Self {
        Self(futex)
    }

    /// Wakes every sleeper. Call it after publishing the news. With no sleeper it costs one fence.
    #[inline]
    pub fn ring(&self) {
        self.0.ring();
    }

    /// Sleeps until the next ring or for `timeout`, unless `has_news` says otherwise.
    ///
    /// No ring after `has_news` starts is missed. It may wake early.
    pub fn sleep_unless(&self, timeout: Duration, has_news: impl FnOnce() -> bool) {
        protocol::sleep_unless(&*self.0, timeout, has_news);
    }
}

impl Default for Doorbell {
    fn default() -> Self {
        Self::new()
    }
}

/// A portable futex for the threads of one process.
#[derive(Default)]
struct LocalFutex {
    word: AtomicU32,
    lock: Mutex<()>,
    advanced: Condvar,
}

impl Futex for LocalFutex {
    fn word(&self) -> &AtomicU32 {
        &self.word
    }

    fn wait(&self, expected: u32, timeout: Duration) {
        let mut guard = self.lock.lock();
        if self.word.load(Ordering::Relaxed) == expected {
            self.advanced.wait_for(&mut guard, timeout);
        }
    }

    fn advance_and_wake(&self) {
        let _guard = self.lock.lock();
        self.word.fetch_add(1, Ordering::Relaxed);
        self.advanced.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use super::*;
    use crate::links::checks::TIMEOUT;

    #[test]
    fn a_sleep_ends_at_its_timeout() {
        let (start, timeout) = (Instant::now(), Duration::from_millis(10));
        Doorbell::new().sleep_unless(timeout, || false);
        assert!((timeout..TIMEOUT).contains(&start.elapsed()));
    }

    #[test]
    fn a_ring_during_the_last_look_is_not_missed() {
        let (start, bell) = (Instant::now(), Doorbell::new());
        bell.sleep_unless(TIMEOUT, || {
            bell.clone().ring();
            false
        });
        assert!(start.elapsed() < TIMEOUT);
    }

    #[test]
    fn only_the_first_ring_after_a_sleep_does_any_work() {
        let bell = Doorbell::new();
        bell.sleep_unless(Duration::ZERO, || false);
        bell.ring();
        let word = bell.0.word().load(Ordering::Relaxed);
        bell.ring();
        assert_eq!(bell.0.word().load(Ordering::Relaxed), word);
    }
}
