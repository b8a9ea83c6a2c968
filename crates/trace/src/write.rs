//! Recording calls.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::Path,
    sync::atomic::Ordering::{Relaxed, Release},
    time::{Instant, SystemTime},
};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;

use crate::{
    EXTENSION, End, FAILED, HEADER_BYTES, Header, IN_FLIGHT, MAGIC, MORE_SUBJECT, SLOT_BYTES, SUBJECT,
    SUCCEEDED, Start, Subject, VERSION,
    ring::{Ring, tag},
};

/// Subjects are written anew this often in a lap of the ring. Only the calls in its oldest such part can
/// have lost theirs.
const REPEATS: usize = 16;

/// One rank's file, which any of its threads may write to.
pub struct Writer {
    epoch: Instant,
    state: Mutex<State>,
}

struct State {
    ring: Ring,
    /// The sequence number at which each subject starts.
    subjects: FxHashMap<[u64; 3], u64>,
    /// The sequence number at which they are forgotten.
    forget_at: u64,
}

/// A call that has been recorded as in flight.
#[derive(Clone, Copy)]
pub struct Handle {
    index: usize,
    sequence: u64,
}

impl Writer {
    /// Makes a file of at most `max_bytes` in `folder`. It sets the header's `epoch`.
    pub fn create(folder: &Path, mut header: Header, max_bytes: usize) -> io::Result<Self> {
        let path = folder.join(format!("rank-{}-{:016x}.{EXTENSION}", header.rank, header.job));
        // Emptying an old file would kill a process that has it mapped.
        let _ = fs::remove_file(&path);
        let mut file = File::options().read(true).write(true).create_new(true).open(path)?;
        let (epoch, since_1970) = (Instant::now(), SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default());
        header.epoch = since_1970.as_nanos() as u64;
        header.host.truncate(header.host.floor_char_boundary(HEADER_BYTES / 16));
        let mut text = [format!("{MAGIC}{VERSION}\n").into_bytes(), encode(&header)].concat();
        text.resize(HEADER_BYTES, 0);
        file.write_all(&text)?;
        let ring = Ring::new(file, max_bytes.max(2 * HEADER_BYTES))?;
        Ok(Self { epoch, state: Mutex::new(State { ring, subjects: FxHashMap::default(), forget_at: 0 }) })
    }

    /// Records that a call starts now. Calls with equal `key`s have the same `subject`.
    #[inline]
    pub fn begin(&self, key: [u64; 3], subject: impl FnOnce() -> Subject, start: Start) -> Handle {
        let (now, state) = (self.now(), &mut *self.state.lock());
        if state.ring.sequence >= state.forget_at {
            state.subjects.clear();
            state.forget_at = state.ring.sequence + (state.ring.len() / REPEATS) as u64;
        }
        let ring = &mut state.ring;
        let subject = *state.subjects.entry(key).or_insert_with(|| push_subject(ring, &subject()));
        let sequence = ring.sequence + 1;
        let origin = (sequence - subject) | peer_bits(start.peer);
        Handle { index: ring.push(IN_FLIGHT, [origin, start.number, start.bytes, now, 0, 0, 0]), sequence }
    }

    /// Records that a call ends now, unless later ones have replaced it. A receive may have learnt its `peer`.
    #[inline]
    pub fn end(&self, Handle { index, sequence }: Handle, end: End, peer: Option<usize>) {
        let (now, state) = (self.now(), self.state.lock());
        let [first, origin, .., time, sent, received] = state.ring.slot(index);
        if first.load(Relaxed) == tag(sequence, IN_FLIGHT) {
            origin.store(origin.load(Relaxed) | peer_bits(peer).to_le(), Relaxed);
            for (word, value) in [(time, now), (sent, end.sent), (received, end.received)] {
                word.store(value.to_le(), Relaxed);
            }
            first.store(tag(sequence, if end.has_failed { FAILED } else { SUCCEEDED }), Release);
        }
    }

    #[inline]
    fn now(&self) -> u64 {
        self.epoch.elapsed().as_nanos() as u64
    }
}

fn encode(value: &impl serde::Serialize) -> Vec<u8> {
    postcard::to_stdvec(value).expect("it is plain data")
}

#[inline]
fn peer_bits(peer: Option<usize>) -> u64 {
    peer.map_or(0, |peer| (peer as u64 + 1) << 32)
}

/// Gives the sequence number of its first slot.
#[cold]
fn push_subject(ring: &mut Ring, subject: &Subject) -> u64 {
    let (first, mut text) = (ring.sequence + 1, encode(subject));
    text.resize(text.len().next_multiple_of(SLOT_BYTES - 8), 0);
    for (at, part) in text.as_chunks().0.chunks(SLOT_BYTES / 8 - 1).enumerate() {
        let kind = if at == 0 { SUBJECT } else { MORE_SUBJECT };
        ring.push(kind, std::array::from_fn(|word| u64::from_le_bytes(part[word])));
    }
    first
}
