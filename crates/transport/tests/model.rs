//! A model check of the shared-memory ring and the doorbell.
//!
//! The protocols' own source files are compiled here against loom's atomics. Loom reports a data
//! race for a frame that could be stale or torn, and a deadlock for a wake-up that could be lost.

#[path = "../src/doorbell/protocol.rs"]
mod doorbell;
#[path = "../src/links/shm/ring.rs"]
mod ring;

use std::{ops::Range, rc::Rc, time::Duration};

use doorbell::Futex;
use loom::{
    cell::Cell,
    sync::{
        Condvar, Mutex,
        atomic::{self, AtomicU32, AtomicU64, Ordering},
    },
    thread,
};
use ring::{Consumer, Found, INLINE_PAYLOAD, LINE, Producer, Progress, Shape, Shared, Slot};

/// The kernel's futex, with no timeout to hide a lost wake-up.
#[derive(Default)]
struct Bell {
    word: AtomicU32,
    lock: Mutex<()>,
    advanced: Condvar,
}

impl Futex for Bell {
    fn word(&self) -> &AtomicU32 {
        &self.word
    }

    fn wait(&self, expected: u32, _timeout: Duration) {
        let guard = self.lock.lock().unwrap();
        if self.word.load(Ordering::Relaxed) == expected {
            drop(self.advanced.wait(guard));
        }
    }

    fn advance_and_wake(&self) {
        let _guard = self.lock.lock().unwrap();
        self.word.fetch_add(1, Ordering::Relaxed);
        self.advanced.notify_all();
    }
}

impl Bell {
    fn sleep_until<T>(&self, mut attempt: impl FnMut() -> Option<T>) -> T {
        let mut outcome = attempt();
        loop {
            if let Some(outcome) = outcome {
                return outcome;
            }
            doorbell::sleep_unless(self, Duration::MAX, || {
                outcome = attempt();
                outcome.is_some()
            });
        }
    }
}

/// A ring in which each cell and each line holds the number of the frame that was last put there.
struct Memory {
    shape: Shape,
    stamps: Vec<AtomicU64>,
    cells: Vec<Cell<usize>>,
    lines: Vec<Cell<usize>>,
    progress: Progress,
    sender_bell: Bell,
    receiver_bell: Bell,
}

impl Memory {
    fn new(cells: u32, lines: u32) -> Self {
        let bytes = lines * LINE as u32;
        Self {
            shape: Shape { cells, bytes, max_payload: bytes / 2 },
            stamps: (0..cells).map(|_| AtomicU64::new(0)).collect(),
            cells: (0..cells).map(|_| Cell::new(usize::MAX)).collect(),
            lines: (0..lines).map(|_| Cell::new(usize::MAX)).collect(),
            progress: Progress::default(),
            sender_bell: Bell::default(),
            receiver_bell: Bell::default(),
        }
    }

    fn parts(&self, slot: Slot) -> impl Iterator<Item = &Cell<usize>> {
        let lines: Range<usize> =
            if slot.is_inline() { 0..0 } else { slot.offset / LINE..(slot.offset + slot.len).div_ceil(LINE) };
        self.lines[lines].iter().chain([&self.cells[slot.cell]])
    }
}

struct End<'a> {
    memory: &'a Memory,
    peer_bell: &'a Bell,
}

impl Shared for End<'_> {
    fn shape(&self) -> Shape {
        self.memory.shape
    }

    fn stamp(&self, cell: usize) -> &AtomicU64 {
        &self.memory.stamps[cell]
    }

    fn progress(&self) -> &Progress {
        &self.memory.progress
    }

    fn ring_peer(&self) {
        self.peer_bell.ring();
    }
}

fn send(memory: &Memory, lengths: &[usize]) {
    let (end, mut producer) = (End { memory, peer_bell: &memory.receiver_bell }, Producer::default());
    for (number, &len) in lengths.iter().enumerate() {
        let slot = memory.sender_bell.sleep_until(|| producer.reserve(&end, len));
        memory.parts(slot).for_each(|part| part.set(number));
        producer.publish(&end, slot);
    }
}

fn receive(memory: &Memory, lengths: &[usize]) {
    let (end, mut consumer) = (End { memory, peer_bell: &memory.sender_bell }, Consumer::default());
    let next = |consumer: &Consumer| {
        memory.receiver_bell.sleep_until(|| match consumer.poll(&end) {
            Found::Frame(slot) => Some(slot),
            Found::Nothing => None,
            Found::Oversized(len) => panic!("a frame of {len} bytes"),
        })
    };
    for (number, &len) in lengths.iter().enumerate() {
        let slot = next(&consumer);
        assert_eq!(slot.len, len);
        assert!(memory.parts(slot).all(|part| part.get() == number));
        consumer.release(&end, slot);
    }
}

/// Runs `model` in every order with up to `preemptions`, or as many as `LOOM_MAX_PREEMPTIONS` says.
fn check(preemptions: usize, model: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(preemptions);
    builder.check(model);
}

fn check_ring(cells: u32, lines: u32, lengths: &'static [usize]) {
    check(3, move || {
        // Loom runs all its threads on one of the system's.
        let memory = Rc::new(Memory::new(cells, lines));
        let shared = memory.clone();
        let sender = thread::spawn(move || send(&shared, lengths));
        receive(&memory, lengths);
        sender.join().unwrap();
    });
}

#[test]
fn a_cell_is_reused_only_after_its_release() {
    check_ring(1, 2, &[INLINE_PAYLOAD, 0, 1]);
}

#[test]
fn lines_are_reused_only_after_their_release() {
    // The third payload skips the last line, and then needs the room of both the others.
    check_ring(4, 4, &[LINE, 2 * LINE, LINE + 1]);
}

/// Each of `ringers` publishes its news and rings; each of `sleepers` waits for all the news.
fn check_bell(ringers: u32, sleepers: usize) {
    check(3, move || {
        let shared = Rc::new((Bell::default(), AtomicU32::new(0)));
        let start = |index| {
            let shared = shared.clone();
            thread::spawn(move || {
                let (bell, news) = &*shared;
                if index < sleepers {
                    bell.sleep_until(|| (news.load(Ordering::Relaxed) == ringers).then_some(()));
                } else {
                    news.fetch_add(1, Ordering::Relaxed);
                    bell.ring();
                }
            })
        };
        let threads: Vec<_> = (0..sleepers + ringers as usize).map(start).collect();
        threads.into_iter().for_each(|thread| thread.join().unwrap());
    });
}

#[test]
fn a_sleeper_misses_neither_of_two_ringers() {
    check_bell(2, 1);
}

#[test]
fn a_ring_wakes_both_of_two_sleepers() {
    check_bell(1, 2);
}
