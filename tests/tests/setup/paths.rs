//! QUIC with a late receiver, lost packets, small buffers and a path that changes.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    thread,
    time::Duration,
};

use allfold::{Communicator, Host, TransportKind};
use allfold_tests::{
    CALL_TIMEOUT, Random,
    processes::{Job, as_rank, checked_sum},
    run_ranks,
};

use crate::{
    relay::with_relay,
    support::rank_at,
    system::{BROKEN_OFFLOAD, SMALL_BUFFERS},
};

const WORDS_PER_MIB: usize = 1 << 18;

/// Runs two ranks on a path that `drops` packets by their length, and counts those.
fn on_path(drops: impl FnMut(usize) -> bool + Send, rank: impl Fn(&Communicator) + Sync) -> usize {
    let job = Job::default();
    let at = |number| rank_at(&job, number, 2).transport(TransportKind::Quic).timeout(3 * CALL_TIMEOUT);
    with_relay(&job, drops, |port| {
        let threads = [at(0), at(1).master_port(port)].map(|builder| thread::spawn(|| builder.connect()));
        run_ranks(threads.map(|thread| thread.join().unwrap().unwrap()).into(), &rank);
    })
}

/// A broadcast does not wait to be asked for, so its data piles up at the receiver. A send does.
fn send_64_mib_to_a_late_receiver(world: &Communicator) {
    let (on, expected) = (world.on(&Host), 0..(64 * WORDS_PER_MIB) as u32);
    if world.rank() == 0 {
        let mut values: Vec<u32> = expected.collect();
        on.broadcast(&mut values, 0).unwrap();
        on.send(&values, 1, 0).unwrap();
        return;
    }
    for is_broadcast in [true, false] {
        let mut values = vec![u32::MAX; expected.len()];
        thread::sleep(Duration::from_secs(1));
        if is_broadcast { on.broadcast(&mut values, 0) } else { on.receive(&mut values, 0, 0) }.unwrap();
        assert!(values.into_iter().eq(expected.clone()));
    }
}

#[test]
fn a_late_receiver_gets_everything() {
    allfold_tests::Links::Quic.run(2, send_64_mib_to_a_late_receiver);
}

#[test]
fn a_late_receiver_gets_everything_though_one_packet_in_100_is_lost() {
    let mut random = Random::new(&[1]);
    assert!(on_path(|_| random.below(100) == 0, send_64_mib_to_a_late_receiver) > 0);
}

#[test]
fn the_path_starts_dropping_packets_over_1300_bytes() {
    let is_narrow = AtomicBool::new(false);
    let rank = |world: &Communicator| {
        checked_sum(world, 4 * WORDS_PER_MIB).unwrap();
        is_narrow.store(true, Relaxed);
        (0..2).for_each(|_| checked_sum(world, 4 * WORDS_PER_MIB).unwrap());
    };
    assert!(on_path(|len| len > 1300 && is_narrow.load(Relaxed), rank) > 0);
}

fn run_over_quic(size: usize) {
    let mut job = Job::default();
    (0..size).for_each(|rank| job.start(job.rank(rank, size, &[]).env("ALLFOLD_TRANSPORT", "quic")));
    job.finish().unwrap();
}

#[test]
fn all_to_all_of_8_ranks_with_socket_buffers_of_208_kib() {
    as_rank(|_| {
        SMALL_BUFFERS.start();
        let world = Communicator::from_env().unwrap();
        assert!(SMALL_BUFFERS.has_struck());
        let block = |from, to| (0..WORDS_PER_MIB).map(move |at| (at * 64 + from * 8 + to) as u32);
        let mut blocks: Vec<u32> = (0..8).flat_map(|to| block(world.rank(), to)).collect();
        world.on(&Host).all_to_all(&mut blocks).unwrap();
        assert!(blocks.into_iter().eq((0..8).flat_map(|from| block(from, world.rank()))));
    });
    run_over_quic(8);
}

#[test]
fn offloaded_sends_start_failing() {
    as_rank(|_| {
        // Packets this small are sent many at a time, even on loopback.
        SMALL_BUFFERS.start();
        let world = Communicator::from_env().unwrap();
        checked_sum(&world, 4 * WORDS_PER_MIB).unwrap();
        BROKEN_OFFLOAD.start();
        (0..2).for_each(|_| checked_sum(&world, 4 * WORDS_PER_MIB).unwrap());
        assert!(BROKEN_OFFLOAD.has_struck());
    });
    run_over_quic(2);
}
