//! Sleeping and waking on one word, with no wake-up lost.
//!
//! The word is odd while a thread may be asleep. A ring makes it even again, so the rings that
//! follow cost no system call until a thread next goes to sleep.
//!
//! `tests/model.rs` compiles this file against loom's atomics.

use std::time::Duration;

use super::atomic::{AtomicU32, Ordering, fence};

const SLEEPING: u32 = 1;

/// A word that threads can sleep on.
pub(crate) trait Futex {
    fn word(&self) -> &AtomicU32;

    /// Sleeps if the word still holds `expected`. It may wake early.
    fn wait(&self, expected: u32, timeout: Duration);

    /// Adds one to the word and wakes every sleeper, as one step: a process killed between the two
    /// would leave sleepers that no later ring knows of.
    fn advance_and_wake(&self);

    #[inline]
    fn ring(&self) {
        // Pairs with the fence below: either the sleeper sees the news, or this sees the sleeper.
        fence(Ordering::SeqCst);
        if self.word().load(Ordering::Relaxed) & SLEEPING != 0 {
            self.advance_and_wake();
        }
    }
}

pub(crate) fn sleep_unless(
    futex: &(impl Futex + ?Sized),
    timeout: Duration,
    has_news: impl FnOnce() -> bool,
) {
    let announced = futex.word().fetch_or(SLEEPING, Ordering::Relaxed) | SLEEPING;
    fence(Ordering::SeqCst);
    if !has_news() {
        futex.wait(announced, timeout);
    }
}
