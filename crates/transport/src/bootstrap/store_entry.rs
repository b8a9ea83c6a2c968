//! Rank 0's entry in a store: it posts it, and every rank watches it for changes.
//!
//! An entry may be left from an earlier attempt, and a reader cannot tell. So it dials whatever it
//! finds, and keeps watching until someone answers.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::{failed, message::Posting};
use crate::{
    Result, Store,
    sockets::{decode, encode},
};

const KEY: &str = "allfold-rank-0";

/// Set by a rank that rank 0 cannot hear, since it took the whole job to be on its host.
const WIDEN_KEY: &str = "allfold-listen-widely";

/// Threads that start together meet at once, yet a thousand waiting ranks do not swamp the store.
const FIRST_PAUSE: Duration = Duration::from_micros(200);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);

pub(super) struct StoreEntry {
    store: Arc<dyn Store>,
    entry: Option<Vec<u8>>,
    pause: Duration,
    due: Instant,
}

impl StoreEntry {
    pub fn new(store: Arc<dyn Store>) -> Self {
        Self { store, entry: None, pause: FIRST_PAUSE, due: Instant::now() }
    }

    pub fn post(&mut self, posting: &Posting) -> Result<()> {
        self.entry = Some(encode(posting));
        self.set(KEY, &encode(posting))
    }

    /// Asks the ranks that listen only on loopback to listen widely.
    pub fn ask_to_widen(&self) -> Result<()> {
        self.set(WIDEN_KEY, b"1")
    }

    pub fn is_asked_to_widen(&self) -> Result<bool> {
        Ok(self.get(WIDEN_KEY)?.is_some())
    }

    fn set(&self, key: &str, value: &[u8]) -> Result<()> {
        self.store.set(key, value).map_err(|error| failed(format!("cannot write to the store: {error}")))
    }

    fn get(&self, key: &str) -> Result<Option<Vec<u8>>> {
        self.store.get(key).map_err(|error| failed(format!("cannot read the store: {error}")))
    }

    /// When [`StoreEntry::look`] next reads the store.
    pub fn due(&self) -> Instant {
        self.due
    }

    /// The posting, if it has changed since it was last seen or posted.
    pub fn look(&mut self) -> Result<Option<Posting>> {
        if Instant::now() < self.due {
            return Ok(None);
        }
        let entry = self.get(KEY)?;
        self.due = Instant::now() + self.pause;
        self.pause = (self.pause * 3 / 2).min(LONGEST_PAUSE);
        Ok(entry
            .filter(|entry| Some(entry) != self.entry.as_ref())
            .and_then(|e| decode(self.entry.insert(e))))
    }
}
