//! What one group's calls have moved, and which of them wait now.

use std::{
    sync::atomic::{AtomicU64, Ordering::Relaxed},
    time::Duration,
};

use parking_lot::Mutex;

use super::{RankSet, Wait};
use crate::{Counters, describe, health::Health, p2p::Contents, requests, signature::Signature};

/// How many of a group's waits a snapshot has: the oldest.
const SHOWN_WAITS: usize = 8;

#[derive(Default)]
pub(crate) struct Activity {
    /// Sent and received. A group's collectives run in turn, so theirs need no atomic addition.
    collective_bytes: [AtomicU64; 2],
    message_bytes: [AtomicU64; 2],
    waits: Mutex<Waits>,
}

/// Entries are used again, so that waiting allocates nothing.
#[derive(Default)]
struct Waits {
    entries: Vec<Entry>,
    free: Vec<usize>,
}

#[derive(Default)]
struct Entry {
    waiting: Option<Waiting>,
    label: String,
    /// On the rank's clock.
    since: Duration,
}

/// A call that waits.
#[derive(Clone, Copy)]
pub(crate) enum Waiting {
    Collective { number: u64, signature: Signature },
    Message { is_send: bool, peer: Option<usize>, tag: u64, contents: Contents },
}

impl Activity {
    #[inline(always)]
    pub fn count_collective(&self, counters: &Counters) {
        let [sent, received] = &self.collective_bytes;
        sent.store(sent.load(Relaxed).wrapping_add(counters.bytes_sent), Relaxed);
        received.store(received.load(Relaxed).wrapping_add(counters.bytes_received), Relaxed);
    }

    #[inline]
    pub fn count_message(&self, is_send: bool, bytes: u64) {
        self.message_bytes[usize::from(!is_send)].fetch_add(bytes, Relaxed);
    }

    /// Sent and received.
    pub fn bytes(&self) -> [u64; 2] {
        [0, 1].map(|way| self.collective_bytes[way].load(Relaxed) + self.message_bytes[way].load(Relaxed))
    }

    /// Gives the index for [`Activity::replace`].
    pub fn add(&self, waiting: Waiting, label: &str, since: Duration) -> usize {
        let Waits { entries, free } = &mut *self.waits.lock();
        let index = free.pop().unwrap_or_else(|| {
            entries.push(Entry::default());
            entries.len() - 1
        });
        let entry = &mut entries[index];
        (entry.waiting, entry.since) = (Some(waiting), since);
        label.clone_into(&mut entry.label);
        index
    }

    /// With `None`, the wait has ended.
    pub fn replace(&self, index: usize, waiting: Option<Waiting>) {
        let Waits { entries, free } = &mut *self.waits.lock();
        entries[index].waiting = waiting;
        if waiting.is_none() {
            free.push(index);
        }
    }

    /// The oldest first.
    pub fn waits(&self, health: &Health, now: Duration) -> Vec<Wait> {
        let waits = self.waits.lock();
        let mut entries = Vec::from_iter(waits.entries.iter().filter_map(|it| Some((it, it.waiting?))));
        // A collective is never among those that are left out.
        entries.sort_by_key(|(entry, waiting)| (matches!(waiting, Waiting::Message { .. }), entry.since));
        let show = |&(Entry { label, since, .. }, waiting): &(&Entry, Waiting)| {
            let (call, number, peer) = match waiting {
                Waiting::Collective { number, signature } => (describe::call(&signature), Some(number), None),
                Waiting::Message { is_send, peer, tag, contents } => {
                    (requests::describe(is_send, peer, tag, contents), None, peer)
                }
            };
            let ranks =
                peer.map_or_else(|| health.members.iter().copied().collect(), |it| RankSet::from_iter([it]));
            Wait { call: call + &describe::labelled(label), number, ranks, age: now.saturating_sub(*since) }
        };
        let mut shown = Vec::from_iter(entries.iter().take(SHOWN_WAITS).map(show));
        shown.sort_by_key(|wait| std::cmp::Reverse(wait.age));
        shown
    }
}
