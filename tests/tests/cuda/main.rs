//! The real CUDA back end and its kernel source, on a stand-in for the driver that g++ builds.
#![cfg(target_os = "linux")]

mod capture;
mod conformance;
mod direct;
mod failures;
mod foreign;
mod libraries;
mod local;
mod ordering;
mod stand_in;
mod waits;

use allfold::{Communicator, Cuda, ReduceOp};
use allfold_tests::{
    TypedDevice,
    cuda_checks::{ramp, sum_of_ramps},
    processes::{Job, as_rank},
};

/// A call of this many `u32` is long enough to go from device to device.
const LONG: usize = 100_003;

#[track_caller]
fn assert_says<T>(outcome: Result<T, impl ToString>, text: &str) {
    let message = outcome.err().expect("an error").to_string();
    assert!(message.contains(text), "{message}");
}

/// Checks a sum, and tells what it asked of the driver.
fn checked_sum(world: &Communicator, cuda: &Cuda, len: usize) -> stand_in::Counts {
    let mut buffer = cuda.put(&ramp(len, world.rank() + 1));
    let counts = stand_in::count(|| _ = world.on(cuda).all_reduce(&mut buffer, ReduceOp::Sum).unwrap());
    assert!(cuda.get(&buffer) == sum_of_ramps(len, world));
    counts
}

/// Runs `rank` in `size` processes that have these `variables`, and no driver until they load one.
fn in_processes(size: usize, variables: &[(&str, &str)], rank: impl FnOnce(&Communicator)) {
    as_rank(|_| rank(&Communicator::from_env().unwrap()));
    let mut job = Job::default();
    for rank in 0..size {
        job.start(job.rank(rank, size, &[]).envs(variables.iter().copied()));
    }
    job.finish().unwrap();
}
