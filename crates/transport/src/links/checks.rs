//! Checks of the promises that [`Link`] makes, for the tests of each kind of link.

use std::{
    collections::VecDeque,
    thread,
    time::{Duration, Instant},
};

use proptest::{prelude::*, test_runner::RngSeed};

use crate::{Doorbell, Header, Link, Result};

/// How long a test waits for something that must happen.
pub const TIMEOUT: Duration = Duration::from_secs(30);

/// Sleeps until `is_ready`. A lost wake-up fails the test, rather than slow it down.
pub fn sleep_until(doorbell: &Doorbell, mut is_ready: impl FnMut() -> bool) {
    let mut ready = is_ready();
    if ready {
        return;
    }
    let start = Instant::now();
    while !ready {
        doorbell.sleep_unless(TIMEOUT, || {
            ready = is_ready();
            ready
        });
        assert!(start.elapsed() < TIMEOUT, "the doorbell did not ring");
        ready = ready || is_ready();
    }
}

/// Asks `find` every millisecond until it finds something.
#[track_caller]
pub fn wait_for<T>(mut find: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = find() {
            return found;
        }
        assert!(start.elapsed() < TIMEOUT, "it did not happen");
        thread::sleep(Duration::from_millis(1));
    }
}

/// Gives `waiter` time to fall asleep, then runs `waker`.
pub fn wake(waiter: impl FnOnce() + Send, waker: impl FnOnce()) {
    thread::scope(|scope| {
        scope.spawn(waiter);
        thread::sleep(Duration::from_millis(20));
        waker();
    });
}

fn header(number: u64) -> Header {
    bytemuck::cast([number; Header::BYTES / 8])
}

fn payload(number: u64) -> impl Iterator<Item = u8> {
    (0..).map(move |index: u64| (number.wrapping_mul(31) + index + (index >> 8)) as u8)
}

/// Sends a frame whose every byte follows from `number`. Returns whether there was room.
pub fn try_send(link: &mut Link, number: u64, len: usize) -> Result<bool> {
    if number % 2 == 1 {
        return link.sender.send(&header(number), &Vec::from_iter(payload(number).take(len)));
    }
    let Some(slot) = link.sender.reserve(len)? else { return Ok(false) };
    assert_eq!(slot.len(), len);
    slot.iter_mut().zip(payload(number)).for_each(|(byte, value)| *byte = value);
    link.sender.commit(&header(number))?;
    Ok(true)
}

/// Checks and releases the frame that [`try_send`] made. Returns whether there was one.
pub fn try_receive(link: &mut Link, number: u64, len: usize) -> Result<bool> {
    if !link.receiver.poll()? {
        return Ok(false);
    }
    let (found_header, found_payload) = link.receiver.frame();
    assert_eq!(*found_header, header(number));
    assert!(found_payload.iter().copied().eq(payload(number).take(len)), "frame {number} is damaged");
    link.receiver.release();
    Ok(true)
}

/// Sends `count` frames between two threads that sleep whenever they cannot go on.
pub fn stream(
    (from, from_bell): (&mut Link, &Doorbell),
    (to, to_bell): (&mut Link, &Doorbell),
    count: u64,
    len_of: impl Fn(u64) -> usize + Sync,
) {
    thread::scope(|scope| {
        scope.spawn(|| {
            for number in 0..count {
                sleep_until(from_bell, || try_send(from, number, len_of(number)).unwrap());
            }
        });
        for number in 0..count {
            sleep_until(to_bell, || try_receive(to, number, len_of(number)).unwrap());
        }
    });
    assert!(!to.receiver.poll().unwrap());
}

#[derive(Clone, Debug)]
pub enum Action {
    Send(usize),
    /// Scribbles on a slot, and does not commit it.
    Abandon(usize),
    Receive,
}

pub fn seeded(cases: u32) -> ProptestConfig {
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

pub fn actions(max_payload: usize) -> impl Strategy<Value = Vec<Action>> {
    let len = prop_oneof![0..=Link::MIN_PAYLOAD, 0..=max_payload, Just(max_payload)];
    let action = prop_oneof![
        5 => len.clone().prop_map(Action::Send),
        1 => len.prop_map(Action::Abandon),
        4 => Just(Action::Receive),
    ];
    prop::collection::vec(action, 0..300)
}

/// Checks that the link behaves as a queue, which always has room when it is empty.
pub fn check_against_a_queue(from: &mut Link, to: &mut Link, actions: &[Action]) {
    let mut queue = VecDeque::new();
    for (number, action) in (0..).zip(actions) {
        match *action {
            Action::Send(len) if try_send(from, number, len).unwrap() => queue.push_back((number, len)),
            Action::Send(_) => assert!(!queue.is_empty(), "an empty link had no room"),
            Action::Abandon(len) => from.sender.reserve(len).unwrap().unwrap_or_default().fill(0xAB),
            Action::Receive => match queue.pop_front() {
                Some((number, len)) => assert!(try_receive(to, number, len).unwrap()),
                None => assert!(!to.receiver.poll().unwrap()),
            },
        }
    }
    for (number, len) in queue {
        assert!(try_receive(to, number, len).unwrap());
    }
    assert!(!to.receiver.poll().unwrap());
}
