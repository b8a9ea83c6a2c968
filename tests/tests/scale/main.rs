//! Many ranks, and many calls in flight. With `--nocapture` the tests print what they cost.

mod many_calls;
mod many_ranks;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// Each test needs all the cores, or its calls time out.
fn alone() -> MutexGuard<'static, ()> {
    static RUNNING: Mutex<()> = Mutex::new(());
    RUNNING.lock().unwrap_or_else(PoisonError::into_inner)
}
