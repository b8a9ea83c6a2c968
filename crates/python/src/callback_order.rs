//! Warns when a callback's collective has raced with other calls of its group.
//!
//! Ranks agree on the order only if each callback's calls come where it was attached. A rank on which
//! they come later than that may have paired them differently from one on which they did not.

use std::{
    cell::Cell,
    sync::atomic::{AtomicU64, Ordering::Relaxed},
};

/// A point in this process's program order: even for a callback, odd for the calls made until the next.
#[derive(Clone, Copy)]
pub struct Position(u64);

/// The position of the callback that was attached last. It changes only with the interpreter lock.
static LAST_ATTACHED: AtomicU64 = AtomicU64::new(0);

thread_local! {
    static RUNNING: Cell<Option<Position>> = const { Cell::new(None) };
}

impl Position {
    pub fn of_new_callback() -> Self {
        Self(LAST_ATTACHED.fetch_add(2, Relaxed) + 2)
    }

    pub fn run<T>(self, callback: impl FnOnce() -> T) -> T {
        let outer = RUNNING.replace(Some(self));
        let result = callback();
        RUNNING.set(outer);
        result
    }
}

/// The latest position among a group's collectives.
#[derive(Default)]
pub struct CallOrder(AtomicU64);

impl CallOrder {
    /// Notes a collective that this thread makes, and tells whether a later one has come before it.
    #[inline]
    pub fn is_overtaken(&self) -> bool {
        let last_attached = LAST_ATTACHED.load(Relaxed);
        if last_attached == 0 {
            return false;
        }
        let position = RUNNING.get().map_or(last_attached + 1, |callback| callback.0);
        self.0.fetch_max(position, Relaxed) > position
    }
}

#[cold]
pub fn warn(group: &str) {
    allfold::warn_once(&format!(
        "a callback called a collective of group {group:?} after calls that were made since it was attached, \
         so ranks may pair the wrong calls. Give callbacks a group of their own, or each call a label"
    ));
}
