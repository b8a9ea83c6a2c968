//! How a waiting rank sleeps, and is woken.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering, fence},
    },
    time::Duration,
};

use parking_lot::{Condvar, Mutex};

/// Wakes the threads of one rank that sleep for want of work. Clones share one bell.
#[derive(Clone, Default)]
pub struct Doorbell(Arc<Bell>);

#[derive(Default)]
struct Bell {
    sleepers: AtomicU32,
    rings: Mutex<u32>,
    rung: Condvar,
}

impl Doorbell {
    /// A bell for threads of this process.
    pub fn new() -> Self {
        Self::default()
    }

    /// Wakes every sleeper. Call it after publishing the news. With no sleeper it costs one fence.
    pub fn ring(&self) {
        fence(Ordering::SeqCst);
        if self.0.sleepers.load(Ordering::Relaxed) > 0 {
            let mut rings = self.0.rings.lock();
            *rings = rings.wrapping_add(1);
            self.0.rung.notify_all();
        }
    }

    /// Sleeps until the next ring or for `timeout`, unless `has_news` says otherwise.
    ///
    /// No ring after `has_news` starts is missed. It may wake early.
    pub fn sleep_unless(&self, timeout: Duration, has_news: impl FnOnce() -> bool) {
        let seen = *self.0.rings.lock();
        self.0.sleepers.fetch_add(1, Ordering::Relaxed);
        fence(Ordering::SeqCst);
        if !has_news() {
            let mut rings = self.0.rings.lock();
            if *rings == seen {
                self.0.rung.wait_for(&mut rings, timeout);
            }
        }
        self.0.sleepers.fetch_sub(1, Ordering::Relaxed);
    }
}
