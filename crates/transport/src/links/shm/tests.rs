//! Tests of real segments, between threads.

use std::{
    os::fd::OwnedFd,
    sync::{Arc, atomic::Ordering},
    time::{Duration, Instant},
};

use proptest::proptest;
use rustix::fs::{self, MemfdFlags};

use super::{FRONT_BYTES, Memory, PeerMemory, Segment, segment::RingMemory};
use crate::{
    Doorbell, Link, TransportError, TransportErrorKind,
    links::{
        TerminalError,
        checks::{TIMEOUT, actions, check_against_a_queue, seeded, stream, try_receive, try_send},
    },
};

const MINIMAL: Option<usize> = Some(Link::MIN_PAYLOAD);

/// One end of a pair, with the file of its inbound ring.
struct Rank {
    memory: Memory,
    ring: OwnedFd,
}

impl Rank {
    fn doorbell(&self) -> Doorbell {
        self.memory.doorbell()
    }

    fn inbound(&self) -> Segment {
        Segment::map(&self.ring, self.memory.layout.bytes()).unwrap()
    }
}

fn host(max_payload: Option<usize>) -> [Rank; 2] {
    let memories = [(); 2].map(|()| Memory::new(1, max_payload).unwrap());
    memories.map(|memory| Rank { ring: Segment::create(memory.layout.bytes()).unwrap().1, memory })
}

fn link(ranks: &[Rank; 2], rank: usize, error: TerminalError) -> Link {
    let (own, peer) = (&ranks[rank], &ranks[1 - rank]);
    let theirs =
        PeerMemory { doorbell: Segment::map(&peer.memory.file, FRONT_BYTES).unwrap(), ring: peer.inbound() };
    own.memory.link(1 - rank, own.inbound(), theirs, error)
}

fn pair(max_payload: Option<usize>) -> ([Rank; 2], Link, Link) {
    let ranks = host(max_payload);
    let [from, to] = [0, 1].map(|rank| link(&ranks, rank, TerminalError::default()));
    (ranks, from, to)
}

/// The size of a ring, then each word that is not zero with its offset, after two frames have passed.
pub(crate) fn pinned_layout() -> Vec<u8> {
    let (ranks, mut from, mut to) = pair(None);
    for len in [3, 20] {
        assert!(try_send(&mut from, 1, len).unwrap() && try_receive(&mut to, 1, len).unwrap());
    }
    let mut bytes = vec![0; ranks[1].memory.layout.bytes()];
    rustix::io::pread(&ranks[1].ring, &mut bytes, 0).unwrap();
    let words = bytes.chunks(8).zip(0u32..).filter(|(word, _)| *word != [0; 8]);
    let words = words.flat_map(|(word, at)| [&(8 * at).to_le_bytes()[..], word].concat());
    (bytes.len() as u32).to_le_bytes().into_iter().chain(words).collect()
}

#[test]
fn memory_that_is_too_small_or_could_shrink_is_refused() {
    assert!(Segment::map(&Segment::create(4096).unwrap().1, 8192).is_err());
    let unsealed = fs::memfd_create("test", MemfdFlags::CLOEXEC).unwrap();
    fs::ftruncate(&unsealed, 8192).unwrap();
    assert!(Segment::map(&unsealed, 8192).is_err());
}

#[test]
fn ten_million_small_frames_are_neither_stale_nor_torn() {
    let (ranks, mut from, mut to) = pair(None);
    let len_of = |number| (number % 25) as usize;
    stream((&mut from, &ranks[0].doorbell()), (&mut to, &ranks[1].doorbell()), 10_000_000, len_of);
}

#[test]
fn no_wake_up_is_lost_on_a_minimal_link() {
    let (ranks, mut from, mut to) = pair(MINIMAL);
    let len_of = |number| (number % 65) as usize;
    stream((&mut from, &ranks[0].doorbell()), (&mut to, &ranks[1].doorbell()), 20_000, len_of);
}

#[test]
fn large_frames_stream_between_threads() {
    let (ranks, mut from, mut to) = pair(None);
    let lengths = from.max_payload + 1;
    let len_of = |number| number as usize * 7919 % lengths;
    stream((&mut from, &ranks[0].doorbell()), (&mut to, &ranks[1].doorbell()), 500, len_of);
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn a_small_link_is_a_queue(actions in actions(250)) {
        let (_ranks, mut from, mut to) = pair(Some(250));
        check_against_a_queue(&mut from, &mut to, &actions);
    }
}

proptest! {
    #![proptest_config(seeded(16))]

    #[test]
    fn a_full_size_link_is_a_queue(actions in actions(pair(None).1.max_payload)) {
        let (_ranks, mut from, mut to) = pair(None);
        check_against_a_queue(&mut from, &mut to, &actions);
    }
}

#[test]
fn the_byte_count_wraps_after_four_gibibytes() {
    let (_ranks, mut from, mut to) = pair(None);
    let len = from.max_payload - 1000;
    for number in 0..(5 << 30) / len {
        from.sender.reserve(len).unwrap().unwrap()[len - 8..].copy_from_slice(&(number as u64).to_le_bytes());
        from.sender.commit(&bytemuck::Zeroable::zeroed()).unwrap();
        assert!(to.receiver.poll().unwrap());
        assert_eq!(to.receiver.frame().1[len - 8..], (number as u64).to_le_bytes());
        to.receiver.release();
    }
}

#[test]
fn a_link_is_full_when_its_cells_or_its_bytes_run_out() {
    let (ranks, mut from, mut to) = pair(None);
    let shape = ranks[1].memory.layout.shape;
    for (len, capacity) in [(8, shape.cells), (from.max_payload, shape.bytes / shape.max_payload)] {
        let capacity = u64::from(capacity);
        assert!((0..capacity).all(|number| try_send(&mut from, number, len).unwrap()));
        assert!(!try_send(&mut from, capacity, len).unwrap());
        assert!(try_receive(&mut to, 0, len).unwrap());
        assert!(try_send(&mut from, capacity, len).unwrap());
        assert!((1..=capacity).all(|number| try_receive(&mut to, number, len).unwrap()));
        assert!(!to.receiver.poll().unwrap());
    }
}

#[test]
fn payloads_are_aligned() {
    let (_ranks, mut from, mut to) = pair(None);
    for (len, alignment) in [(1, 16), (16, 16), (17, 64), (1001, 64), (65, 64)] {
        assert_eq!(from.sender.reserve(len).unwrap().unwrap().as_ptr().addr() % alignment, 0);
        assert!(try_send(&mut from, 0, len).unwrap() && to.receiver.poll().unwrap());
        assert_eq!(to.receiver.frame().1.as_ptr().addr() % alignment, 0);
        to.receiver.release();
    }
}

#[test]
fn a_goodbye_follows_the_last_frame_but_a_loss_does_not() {
    let lost = TransportError::new(TransportErrorKind::Lost(0), "gone");
    for (cause, drains) in [(TransportError::left(0), true), (lost, false)] {
        let ranks = host(None);
        assert!(try_send(&mut link(&ranks, 0, TerminalError::default()), 0, 8).unwrap());
        let mut to = link(&ranks, 1, Arc::new(cause.clone().into()));
        assert_eq!(try_receive(&mut to, 0, 8).ok(), drains.then_some(true));
        assert_eq!(to.receiver.poll().unwrap_err().kind(), cause.kind());
        assert_eq!(try_send(&mut to, 0, 8).unwrap_err().kind(), cause.kind());
    }
}

#[test]
fn a_sleep_on_a_shared_bell_ends_at_its_timeout() {
    let (ranks, timeout) = (host(None), Duration::from_millis(10));
    let start = Instant::now();
    ranks[0].doorbell().sleep_unless(timeout, || false);
    assert!((timeout..TIMEOUT).contains(&start.elapsed()));
}

#[test]
fn links_outlive_their_ranks() {
    let (ranks, mut from, mut to) = pair(None);
    drop(ranks);
    assert!(try_send(&mut from, 1, 1000).unwrap() && try_receive(&mut to, 1, 1000).unwrap());
}

#[test]
fn an_impossible_length_loses_the_peer() {
    let (ranks, _from, mut to) = pair(MINIMAL);
    RingMemory::new(ranks[1].inbound(), ranks[1].memory.layout)
        .stamp(0)
        .store(1 << 32 | 65, Ordering::Release);
    let error = to.receiver.poll().unwrap_err();
    assert_eq!(error.kind(), TransportErrorKind::Lost(0));
    assert!(error.to_string().contains("65 bytes"), "{error}");
}
