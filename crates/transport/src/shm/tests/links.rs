use std::{
    sync::{Arc, atomic::Ordering},
    time::{Duration, Instant},
};

use proptest::proptest;

use super::meshes;
use crate::{
    Link, TransportError, TransportErrorKind,
    link_checks::{
        PATIENCE, actions, check_against_a_queue, seeded, sleep_until, stream, try_receive, try_send, wake,
    },
    shm::{Mesh, segment::RingMemory},
};

const MINIMAL: Option<usize> = Some(Link::MIN_PAYLOAD);

fn pair(max_payload: Option<usize>) -> (Vec<Mesh>, Link, Link) {
    let meshes = meshes(2, max_payload);
    let (from, to) = (meshes[0].open(1), meshes[1].open(0));
    (meshes, from, to)
}

fn lost(rank: usize) -> TransportError {
    TransportError::new(TransportErrorKind::Lost(rank), "gone")
}

#[test]
fn ten_million_small_frames_are_neither_stale_nor_torn() {
    let (meshes, mut from, mut to) = pair(None);
    let len_of = |number| (number % 25) as usize;
    stream((&mut from, meshes[0].doorbell()), (&mut to, meshes[1].doorbell()), 10_000_000, len_of);
}

#[test]
fn no_wake_up_is_lost_on_a_minimal_link() {
    let (meshes, mut from, mut to) = pair(MINIMAL);
    let len_of = |number| (number % 65) as usize;
    stream((&mut from, meshes[0].doorbell()), (&mut to, meshes[1].doorbell()), 20_000, len_of);
}

#[test]
fn large_frames_stream_between_threads() {
    let (meshes, mut from, mut to) = pair(None);
    let lengths = from.max_payload + 1;
    let len_of = |number| number as usize * 7919 % lengths;
    stream((&mut from, meshes[0].doorbell()), (&mut to, meshes[1].doorbell()), 500, len_of);
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn a_small_link_is_a_queue(actions in actions(250)) {
        let (_meshes, mut from, mut to) = pair(Some(250));
        check_against_a_queue(&mut from, &mut to, &actions);
    }
}

proptest! {
    #![proptest_config(seeded(16))]

    #[test]
    fn a_full_size_link_is_a_queue(actions in actions(meshes(2, None)[0].open(1).max_payload)) {
        let (_meshes, mut from, mut to) = pair(None);
        check_against_a_queue(&mut from, &mut to, &actions);
    }
}

#[test]
fn the_byte_count_wraps_after_four_gibibytes() {
    let (_meshes, mut from, mut to) = pair(None);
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
    let (meshes, mut from, mut to) = pair(None);
    let shape = meshes[1].segment.layout().shape;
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
    let (_meshes, mut from, mut to) = pair(None);
    for (len, alignment) in [(1, 16), (16, 16), (17, 64), (1001, 64), (65, 64)] {
        assert_eq!(from.sender.reserve(len).unwrap().unwrap().as_ptr().addr() % alignment, 0);
        assert!(try_send(&mut from, 0, len).unwrap() && to.receiver.poll().unwrap());
        assert_eq!(to.receiver.frame().1.as_ptr().addr() % alignment, 0);
        to.receiver.release();
    }
}

#[test]
fn a_goodbye_follows_the_last_frame_even_on_a_link_opened_later() {
    let mut meshes = meshes(2, None);
    let leaver = meshes.remove(0);
    assert!(try_send(&mut leaver.open(1), 7, 100).unwrap());
    leaver.close();
    drop(leaver);

    let mut link = meshes[0].open(0);
    assert_eq!(try_send(&mut link, 0, 0).unwrap_err().to_string(), "rank 0 left");
    assert!(try_receive(&mut link, 7, 100).unwrap());
    assert_eq!(link.receiver.poll().unwrap_err().kind(), TransportErrorKind::Left(0));
}

#[test]
fn a_reported_goodbye_follows_the_last_frame_but_a_loss_does_not() {
    for (cause, drains) in [(TransportError::left(0), true), (lost(0), false)] {
        let (meshes, mut from, mut to) = pair(None);
        assert!(try_send(&mut from, 0, 8).unwrap());
        meshes[1].fail(0, cause.clone());
        meshes[1].fail(0, TransportError::new(TransportErrorKind::Io, "a later cause"));
        assert_eq!(try_receive(&mut to, 0, 8).ok(), drains.then_some(true));
        assert_eq!(to.receiver.poll().unwrap_err().kind(), cause.kind());
        assert_eq!(try_send(&mut to, 0, 8).unwrap_err().kind(), cause.kind());
    }
}

#[test]
fn a_goodbye_and_a_loss_wake_a_sleeper() {
    let endings: [fn(&[Mesh]); 2] = [|meshes| meshes[0].close(), |meshes| meshes[1].fail(0, lost(0))];
    for end in endings {
        let (meshes, _from, mut to) = pair(None);
        wake(|| sleep_until(meshes[1].doorbell(), || to.receiver.poll().is_err()), || end(&meshes));
    }
}

#[test]
fn a_sleep_on_a_shared_bell_ends_at_its_timeout() {
    let (meshes, timeout) = (meshes(1, None), Duration::from_millis(10));
    let start = Instant::now();
    meshes[0].doorbell().sleep_unless(timeout, || false);
    assert!((timeout..PATIENCE).contains(&start.elapsed()));
}

#[test]
fn another_process_cannot_say_this_ones_goodbye() {
    let (mut meshes, _from, mut to) = pair(None);
    // What a forked child sees.
    meshes[0].process += 1;
    meshes[0].close();
    drop(meshes);
    assert!(!to.receiver.poll().unwrap());
}

#[test]
fn links_outlive_their_meshes() {
    let (meshes, mut from, mut to) = pair(None);
    let segment = Arc::downgrade(&meshes[1].segment);
    drop(meshes);
    assert!(try_send(&mut from, 1, 1000).unwrap() && try_receive(&mut to, 1, 1000).unwrap());
    drop((from, to));
    assert!(segment.upgrade().is_none());
}

#[test]
fn an_impossible_length_loses_the_peer() {
    let (meshes, _from, mut to) = pair(MINIMAL);
    RingMemory::new(&meshes[1].segment, 0).stamp(0).store(1 << 32 | 65, Ordering::Release);
    let error = to.receiver.poll().unwrap_err();
    assert_eq!(error.kind(), TransportErrorKind::Lost(0));
    assert!(error.to_string().contains("65 bytes"), "{error}");
}

#[test]
#[should_panic = "open already"]
fn a_link_opens_once() {
    let (meshes, _from, _to) = pair(None);
    meshes[0].open(1);
}
