//! Ctrl-C, and a tick in place of the signal that a child has ended.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    thread,
    time::Duration,
};

use anyhow::{Context, Result};
use signal_hook::consts::SIGINT;

const TICK: Duration = Duration::from_millis(20);

/// What the supervisor sends and receives, by Unix's numbers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Signal(i32);

impl Signal {
    pub const INT: Self = Self(SIGINT);
    pub const KILL: Self = Self(9);
    pub const TERM: Self = Self(15);
    pub const CHILD: Self = Self(17);

    pub fn as_raw(self) -> i32 {
        self.0
    }
}

/// Catches Ctrl-C from now on, and gives what waits for the next signal.
pub fn catch_signals() -> Result<impl Iterator<Item = Signal> + Send> {
    let is_interrupted = Arc::new(AtomicBool::new(false));
    signal_hook::flag::register(SIGINT, is_interrupted.clone()).context("cannot catch Ctrl-C")?;
    Ok(std::iter::repeat_with(move || {
        thread::sleep(TICK);
        if is_interrupted.swap(false, Ordering::Relaxed) { Signal::INT } else { Signal::CHILD }
    }))
}

/// Tells whether the user's `signal` asks for the job's end.
pub fn obey(signal: Signal) -> bool {
    signal == Signal::INT
}
