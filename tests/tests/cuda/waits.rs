//! How often a call's hosts must wait for their GPUs, one wait after another.

use std::sync::Barrier;

use allfold::ReduceOp;
use allfold_tests::{Links, TypedDevice};

use crate::{
    in_processes,
    stand_in::{self, gpu},
};

const RANKS: usize = 8;

/// In a process of its own, since every GPU of the stand-in is held back.
fn assert_waits(cases: &[(usize, u64)]) {
    in_processes(1, &[], |_| {
        let all_ranks = Barrier::new(RANKS);
        Links::Memory.run(RANKS, |world| {
            let cuda = gpu(world.rank() % 2);
            for &(bytes, expected) in cases {
                let mut buffer = cuda.put(&vec![1_u32; bytes / 4]);
                let mut sum = || world.on(&cuda).all_reduce(&mut buffer, ReduceOp::Sum).unwrap();
                sum();
                all_ranks.wait();
                let before = stand_in::run_in_lockstep(RANKS);
                all_ranks.wait();
                sum();
                all_ranks.wait();
                assert_eq!(stand_in::run_in_lockstep(0) - before, expected, "at {bytes} bytes");
                assert!(cuda.get(&buffer).iter().all(|&sum| sum == 64));
            }
        });
    });
}

#[test]
fn eight_ranks_wait_twice_for_every_32_mib_and_once_more() {
    assert_waits(&[(8, 2), (1 << 20, 3), (64 << 20, 5)]);
}
