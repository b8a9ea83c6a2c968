//! What calls allocate and how much memory they take, with a process for each rank.

#![cfg(target_os = "linux")]

mod allocator;
mod processes;

use std::fs;

use allfold::{Algorithm, Codec, Host, ReduceOp::Sum, TransportKind};

use crate::{allocator::allocations_in, processes::in_processes};

const MIB: usize = 1 << 20;

/// The most that this process has had resident, shared memory included.
fn peak_bytes() -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    line.trim_end_matches("kB").trim().parse::<usize>().unwrap() << 10
}

fn descriptors_and_threads() -> [usize; 2] {
    ["/proc/self/fd", "/proc/self/task"].map(|folder| fs::read_dir(folder).unwrap().count())
}

#[test]
fn a_repeated_all_reduce_allocates_nothing() {
    in_processes(3, TransportKind::Shm, |world| {
        assert_eq!(allocations_in(|| drop(std::hint::black_box(vec![1]))), 1, "the counter works");
        let planned = world.on(&Host);
        for (number, on) in
            [planned, planned.algorithm(Algorithm::Ring), planned.reproducible(true)].iter().enumerate()
        {
            for count in [1, 1000, 300_000] {
                let mut values = vec![0f32; count];
                let mut repeat = |times| {
                    for _ in 0..times {
                        values.fill(1.0);
                        on.all_reduce(&mut values, Sum).unwrap();
                    }
                };
                repeat(3);
                assert_eq!(allocations_in(|| repeat(100)), 0, "options {number}, {count} elements");
                assert_eq!(values, vec![3.0; count]);
            }
        }
    });
}

fn all_reduce_a_gibibyte(transport: TransportKind) {
    in_processes(2, transport, |world| {
        let value = |at: usize| (at % 1021) as f32;
        let mut values: Vec<f32> = (0..256 * MIB).map(|at| value(at) * (world.rank() + 1) as f32).collect();
        world.on(&Host).all_reduce(&mut values, Sum).unwrap();
        assert!(values.iter().enumerate().all(|(at, &sum)| sum == 3.0 * value(at)));
        let beyond = (peak_bytes() - 1024 * MIB) as f64 / MIB as f64;
        println!("rank {} over {transport}: {beyond:.1} MiB beyond the buffer", world.rank());
        assert!(beyond < 64.0);
    });
}

#[test]
fn a_gibibyte_all_reduce_over_shm_takes_under_64_mib_more() {
    all_reduce_a_gibibyte(TransportKind::Shm);
}

#[test]
#[ignore = "encrypts 2 GiB, which is slow without optimisation"]
fn a_gibibyte_all_reduce_over_quic_takes_under_64_mib_more() {
    all_reduce_a_gibibyte(TransportKind::Quic);
}

#[test]
#[ignore = "encrypts 2 GiB, which is slow without optimisation"]
fn a_gibibyte_all_reduce_over_tls_takes_under_64_mib_more() {
    all_reduce_a_gibibyte(TransportKind::Tls);
}

#[test]
fn a_compressed_all_reduce_of_256_mib_takes_under_32_mib_more() {
    in_processes(2, TransportKind::Tcp, |world| {
        let mut values = vec![1f32; 64 * MIB];
        let before = peak_bytes();
        let stats = world.on(&Host).compress(Codec::Int8).all_reduce(&mut values, Sum).unwrap();
        assert!(stats.bytes_sent < 67 * MIB as u64 && values.iter().all(|&sum| sum == 2.0));
        let growth = peak_bytes() - before;
        assert!(growth < 32 * MIB, "it took {growth} bytes");
    });
}

#[test]
fn messages_that_are_not_taken_yet_take_little_of_the_receivers_memory() {
    const SMALL_MESSAGES: u64 = 2000;
    let len = |tag| if tag < SMALL_MESSAGES { 16 << 10 } else { 16 * MIB };
    in_processes(2, TransportKind::Shm, |world| {
        let (on, tags) = (world.on(&Host), 0..SMALL_MESSAGES + 4);
        if world.rank() == 0 {
            let sends: Vec<_> =
                tags.map(|tag| on.non_blocking().send(vec![tag as u8; len(tag)], 1, tag)).collect();
            return sends.into_iter().for_each(|send| drop(send.wait().unwrap()));
        }
        let mut buffer = vec![0xff; 16 * MIB];
        let before = peak_bytes();
        for tag in tags.rev() {
            let message = &mut buffer[..len(tag)];
            on.receive(message, 0, tag).unwrap();
            assert!(message.iter().all(|&byte| byte == tag as u8));
        }
        let growth = peak_bytes() - before;
        assert!(growth < 12 * MIB, "95 MiB of messages took {growth} bytes");
    });
}

#[test]
fn two_hundred_groups_are_cheap() {
    in_processes(3, TransportKind::Auto, |world| {
        let used_group = |number: usize| {
            let group = world.split("cheap", Some(0), (world.rank() + number) % 3).unwrap().unwrap();
            let work = group.on(&Host).non_blocking().all_reduce(vec![1u32; 10_000], Sum);
            assert_eq!(work.wait().unwrap().0, [3; 10_000]);
            group
        };
        let _first: Vec<_> = (0..20).map(used_group).collect();
        let (bytes, handles) = (peak_bytes(), descriptors_and_threads());
        let _more: Vec<_> = (0..200).map(used_group).collect();
        let (growth, handles_after) = (peak_bytes() - bytes, descriptors_and_threads());
        world.barrier().unwrap();
        assert!(growth < 16 * MIB, "200 groups took {growth} bytes");
        assert_eq!(handles_after, handles);
    });
}
