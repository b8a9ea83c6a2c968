//! Refusals, and calls that fail.

use std::time::Duration;

use allfold::{Cuda, CudaKernel, ErrorKind, Host, Local, ReduceOp, Reduction, cudarc::driver::CudaContext};
use allfold_tests::{Links, TypedDevice, cuda_checks::ramp};

use crate::{
    LONG, assert_says, checked_sum, in_processes,
    stand_in::{self, Hold, gpu},
};

#[test]
fn a_bad_setting_is_named() {
    in_processes(1, &[("ALLFOLD_CUDA_DIRECT", "maybe")], |_| {
        stand_in::load();
        assert_says(Cuda::new(0), "ALLFOLD_CUDA_DIRECT is \"maybe\"");
    });
}

#[test]
fn what_belongs_elsewhere_is_refused_before_anything_is_sent() {
    Links::Memory.run(2, |world| {
        let (cuda, other) = (gpu(0), gpu(1));
        assert_says(Cuda::new(4), "there is no CUDA device 4");
        assert_says(Cuda::on_stream(CudaContext::new(0).unwrap().per_thread_stream()), "per-thread");
        let on = world.on(&cuda);
        assert_says(on.all_reduce(&mut other.put(&[1_u32]), ReduceOp::Sum), "another CUDA context");
        let kernel = CudaKernel::<u32>::new(&other, "__device__ T combine(T a, T b) { return 10 * a + b; }");
        let foreign = Reduction::kernel(kernel.unwrap());
        assert_says(on.all_reduce(&mut cuda.put(&[1_u32]), foreign), "compiled for another CUDA context");
        checked_sum(world, &cuda, 3);
    });
}

#[test]
fn ranks_that_disagree_are_told_so() {
    for (len, on_host) in [(LONG + 1, false), (1, false), (LONG + 1, true)] {
        Links::Shm.run(3, |world| {
            let (cuda, is_odd) = (gpu(0), world.rank() == 1);
            let mut values = ramp(if is_odd { len } else { LONG }, 1);
            let outcome = if is_odd && on_host {
                world.on(&Host).all_reduce(&mut values, ReduceOp::Sum)
            } else {
                world.on(&cuda).all_reduce(&mut cuda.put(&values), ReduceOp::Sum)
            };
            assert_says(outcome, &format!("rank 1 called all_reduce(u32, {len}, sum)"));
        });
    }
}

#[test]
fn a_gpu_that_fails_is_an_error_on_every_rank() {
    in_processes(2, &[], |world| {
        let cuda = gpu(0);
        checked_sum(world, &cuda, LONG);
        let hold = Hold::new(cuda.stream());
        let work = world.on(&cuda).non_blocking().all_reduce(cuda.put(&ramp(LONG, 1)), ReduceOp::Sum);
        // The call has begun once the progress thread has taken the next one.
        world.on(&Host).non_blocking().send(Vec::<u8>::new(), world.rank(), 0).wait().unwrap();
        if world.rank() == 1 {
            stand_in::fail();
        }
        assert_says(work.wait(), "CUDA_ERROR_ILLEGAL_ADDRESS");
        drop(hold);
    });
}

/// Rank 1's GPU reads rank 0's pool only after rank 0 has given up and made other calls.
#[test]
fn failed_calls_give_their_pools_back() {
    in_processes(2, &[], |world| {
        let (cuda, side) = (gpu(0), gpu(0));
        for round in 0..10 {
            let doomed = world.group(&format!("round {round}"), &[0, 1]).unwrap();
            let mut buffer = side.put(&ramp(LONG, world.rank() + 5));
            let hold = (world.rank() == 1).then(|| Hold::new(side.stream()));
            let timeout = Duration::from_millis([100, 30_000][world.rank()]);
            let error = doomed.on(&side).timeout(timeout).broadcast(&mut buffer, 0).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Timeout);
            assert_eq!(checked_sum(world, &cuda, LONG).downloaded_bytes, 0);
            drop(hold);
            side.stream().synchronize().unwrap();
        }
    });
}

/// Memory runs out at each allocation in turn, since each round finds what the one before has left.
#[test]
fn a_call_that_runs_out_of_memory_fails_only_its_group() {
    for is_direct in [false, true] {
        in_processes(2, &[("ALLFOLD_CUDA_DIRECT", &is_direct.to_string())], |world| {
            let (cuda, mut failures) = (gpu(0), 0);
            for round in 0..64 {
                let doomed = world.group(&format!("round {round}"), &[0, 1]).unwrap();
                let mut buffer = cuda.put(&ramp(LONG, world.rank() + 1));
                let allowed = if world.rank() == 0 { 1 + round / 8 } else { u64::MAX };
                let sum = || doomed.on(&cuda).all_reduce(&mut buffer, ReduceOp::Sum);
                match stand_in::with_allocations(allowed, sum).0 {
                    Ok(_) => assert!(cuda.get(&buffer) == ramp(LONG, 3)),
                    error => {
                        failures += 1;
                        assert_says(error, "CUDA_ERROR_OUT_OF_MEMORY");
                    }
                }
            }
            assert!(failures > 0 || world.rank() == 1);
            checked_sum(world, &cuda, LONG);
        });
    }
}

/// The buffers are freed at once, and the stand-in ends the process if work outlives them.
#[test]
fn a_local_call_that_runs_out_of_memory_leaves_no_work_behind() {
    in_processes(1, &[], |_| {
        let (devices, len) = ([0, 1, 0].map(gpu), 600_001);
        let has_enough = |allowed| {
            let mut buffers = [0, 1, 2].map(|index| devices[index].put(&ramp(len, index + 1)));
            let mut local = Local::<u32, Cuda>::new(devices.iter().zip(&mut buffers));
            let (outcome, is_used_up) =
                stand_in::with_allocations(allowed, || local.all_reduce(ReduceOp::Sum));
            drop(local);
            match outcome {
                Ok(()) => assert!(devices[1].get(&buffers[1]) == ramp(len, 6)),
                error => assert_says(error, "CUDA_ERROR_OUT_OF_MEMORY"),
            }
            drop(buffers);
            devices.iter().rev().for_each(|device| device.stream().synchronize().unwrap());
            !is_used_up
        };
        assert!(!has_enough(0) && (1..30).any(has_enough));
    });
}
