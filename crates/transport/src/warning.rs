//! Warnings that a user must see, whether or not the program has a `tracing` subscriber.

use std::{collections::BTreeSet, io::Write};

use parking_lot::Mutex;

/// A program that makes new warnings without end must not flood its log.
const MAX_WARNINGS: usize = 100;

/// [`warn`], unless this process has already given that `message`.
pub fn warn_once(message: &str) {
    static WRITTEN: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    let mut written = WRITTEN.lock();
    if written.len() < MAX_WARNINGS && written.insert(message.to_owned()) {
        drop(written);
        warn(message);
    }
}

/// Writes `allfold: warning: {message}` to standard error.
pub fn warn(message: &str) {
    // One write, so that the lines of ranks that share a terminal do not mix.
    let _ = std::io::stderr().write_all(format!("allfold: warning: {message}\n").as_bytes());
}
