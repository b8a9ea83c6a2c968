//! The library's log, passed to Python's logger `allfold`.
//!
//! Lines come from threads that must not wait for the interpreter lock, so a thread of its own takes it.

use std::{
    sync::{
        atomic::{AtomicU32, Ordering::Relaxed},
        mpsc::{self, Receiver, SyncSender},
    },
    thread,
    time::Duration,
};

use allfold::log::{self, Level, Sink};
use parking_lot::Mutex;
use pyo3::prelude::*;

/// Lines beyond this many that wait are dropped.
const MAX_WAITING: usize = 1 << 13;

/// How long exit waits for the last lines.
const EXIT_TIMEOUT: Duration = Duration::from_secs(2);

/// A forked child may have copied the lock while it was held.
const LOCK_TIMEOUT: Duration = Duration::from_millis(100);

/// The lowest of Python's levels that the logger takes.
static THRESHOLD: AtomicU32 = AtomicU32::new(u32::MAX);

/// Started by the first line.
static THREAD: Mutex<Option<Forwarder>> = Mutex::new(None);

struct Forwarder {
    lines: SyncSender<(Level, String)>,
    /// Disconnected once the thread has ended.
    ended: Receiver<()>,
}

/// Passes on the lines that the logger wants, as it is set up now.
pub fn follow_logger(py: Python<'_>) -> PyResult<()> {
    let logger = logger(py)?;
    let is_heard = logger.call_method0("hasHandlers")?.is_truthy()?;
    let level = logger.call_method0("getEffectiveLevel")?.extract().unwrap_or(0);
    THRESHOLD.store(if is_heard { level } else { u32::MAX }, Relaxed);
    log::set_sink(Sink { is_enabled: |level| number(level) >= THRESHOLD.load(Relaxed), write });
    Ok(())
}

/// Delivers the lines that wait, and takes no more.
pub fn stop(py: Python<'_>) {
    THRESHOLD.store(u32::MAX, Relaxed);
    if let Some(Forwarder { lines, ended }) = take_thread() {
        drop(lines);
        let _ = py.detach(move || ended.recv_timeout(EXIT_TIMEOUT));
    }
}

/// Forgets the parent's thread in a forked child.
pub fn disown() {
    std::mem::forget(take_thread());
}

fn take_thread() -> Option<Forwarder> {
    THREAD.try_lock_for(LOCK_TIMEOUT)?.take()
}

fn write(level: Level, line: &str) {
    if let Some(mut thread) = THREAD.try_lock_for(LOCK_TIMEOUT) {
        let _ = thread.get_or_insert_with(Forwarder::start).lines.try_send((level, line.to_owned()));
    }
}

impl Forwarder {
    fn start() -> Self {
        let ((lines, waiting), (running, ended)) = (mpsc::sync_channel(MAX_WAITING), mpsc::channel());
        let forward = move || {
            while let Ok(first) = waiting.recv() {
                Python::try_attach(|py| {
                    for (level, line) in [first].into_iter().chain(waiting.try_iter()) {
                        let logged = logger(py).and_then(|it| it.call_method1("log", (number(level), line)));
                        logged.err().into_iter().for_each(|error| error.write_unraisable(py, None));
                    }
                });
            }
            drop(running);
        };
        // With no thread, the lines are dropped.
        let _ = thread::Builder::new().name("allfold-logging".into()).stack_size(8 << 20).spawn(forward);
        Self { lines, ended }
    }
}

fn logger(py: Python<'_>) -> PyResult<Bound<'_, PyAny>> {
    py.import("logging")?.call_method1("getLogger", ("allfold",))
}

fn number(level: Level) -> u32 {
    match level {
        Level::ERROR => 40,
        Level::WARN => 30,
        Level::INFO => 20,
        _ => 10,
    }
}
