//! A long run of mixed calls, groups and failures, which must not grow.

use std::{
    env,
    time::{Duration, Instant},
};

use allfold::{Communicator, ErrorKind, Host, ReduceOp::Sum};
use allfold_tests::{
    Random,
    processes::{Job, Usage, as_rank, checked_sum},
};

const SECONDS: &str = "ALLFOLD_SOAK_SECONDS";
const SIZE: usize = 4;
const SAMPLES: u32 = 10;

/// One of each size of message, at lengths that seldom repeat.
fn any_count(random: &mut Random) -> usize {
    let bound = random.pick(&[4, 4, 1000, 1000, 20_000, 300_000]);
    random.below(bound)
}

/// Makes one call, which every rank of `group` picks alike, and checks its result.
fn any_call(group: &Communicator, random: &mut Random) {
    let (on, rank, size) = (group.on(&Host), group.rank(), group.world_size());
    let (count, root) = (any_count(random), random.below(size));
    let block = |rank: usize| (0..count).map(move |at| (at * SIZE + rank) as u32);
    let own: Vec<u32> = block(rank).collect();
    match random.below(7) {
        0 => group.barrier().unwrap(),
        1 => checked_sum(group, count).unwrap(),
        2 => {
            let mut values = own;
            on.broadcast(&mut values, root).unwrap();
            assert!(values.into_iter().eq(block(root)));
        }
        3 => {
            let mut all = vec![0; size * count];
            on.all_gather_into(&own, &mut all).unwrap();
            assert!(all.into_iter().eq((0..size).flat_map(block)));
        }
        4 => {
            let mut blocks = own.repeat(size);
            on.all_to_all(&mut blocks).unwrap();
            assert!(blocks.into_iter().eq((0..size).flat_map(block)));
        }
        5 => {
            let work = on.non_blocking().reduce_scatter_into(vec![1; size * count], own, Sum);
            assert_eq!(work.wait().unwrap().0.1, vec![size as u32; count]);
        }
        _ => {
            let (tag, from, mut received) = (random.bits(), (rank + size - 1) % size, vec![0; count]);
            let send = on.non_blocking().send(own, (rank + 1) % size, tag);
            on.receive(&mut received, from, tag).unwrap();
            send.wait().unwrap();
            assert!(received.into_iter().eq(block(from)));
        }
    }
}

/// Calls in the world and in two new groups, of which one fails. Gives the number of calls.
fn round(world: &Communicator, number: u64) -> u64 {
    let mut random = Random::new(&[number]);
    let colours: [usize; SIZE] = std::array::from_fn(|_| random.below(2));
    let part = world.split("part", Some(colours[world.rank()]), 0).unwrap().unwrap();
    for call in 0..20 {
        any_call(random.pick(&[world, &part]), &mut Random::new(&[number, call]));
    }
    let (doomed, count) = (world.group("doomed", world.global_ranks()).unwrap(), any_count(&mut random));
    let outcome = checked_sum(&doomed, count + usize::from(world.rank() == random.below(SIZE)));
    assert_eq!(outcome.unwrap_err().kind(), ErrorKind::Mismatch);
    22
}

#[test]
#[ignore = "runs for ALLFOLD_SOAK_SECONDS, 10 minutes by default"]
fn memory_threads_and_descriptors_stay_flat() {
    let seconds = env::var(SECONDS).unwrap_or("600".to_owned());
    as_rank(|_| {
        let (world, start) = (Communicator::from_env().unwrap(), Instant::now());
        let (mut rounds, mut calls) = (0.., 0);
        let sample = |number| {
            let mut is_due = [false];
            while !is_due[0] {
                calls += round(&world, rounds.next().unwrap()) + 1;
                is_due[0] =
                    start.elapsed() >= Duration::from_secs(seconds.parse().unwrap()) * number / SAMPLES;
                world.on(&Host).all_reduce(&mut is_due, Sum).unwrap();
            }
            let usage = Usage::now();
            println!("{:.0?}: {} rounds, {calls} calls, {usage:?}", start.elapsed(), rounds.start);
            usage
        };
        let samples: Vec<Usage> = (1..=SAMPLES).map(sample).collect();
        assert!(samples.iter().all(|usage| usage.handles() == samples[0].handles()));
        // The first half fills the caches and touches all of the links' memory.
        let (early, late) = samples.split_at(samples.len() / 2);
        let peak = |samples: &[Usage]| samples.iter().map(|usage| usage.resident_kib).max().unwrap();
        assert!(peak(late) < peak(early) + 4096, "memory grew from {} to {} KiB", peak(early), peak(late));
    });
    // Two labelled hosts, so that both shared memory and sockets take part.
    let mut job = Job::default();
    for rank in 0..SIZE {
        job.start(job.rank(rank, SIZE, &[]).env(SECONDS, &seconds).env("ALLFOLD_HOST", ["a", "b"][rank / 2]));
    }
    job.finish_unwatched().unwrap();
}
