//! Calls beside the capture of a CUDA graph. A capture binds its whole process, so each test has its own.

use std::{thread, time::Duration};

use allfold::{Cuda, CudaKernel, ErrorKind, Local, RankDevice, ReduceOp};
use allfold_tests::{
    Links, TypedDevice,
    cuda_checks::{ramp, sum_of_ramps},
};

use crate::{
    LONG, assert_says, checked_sum, in_processes,
    stand_in::{Capture, Hold, gpu},
};

const REFUSAL: &str = "cannot be captured in a CUDA graph";

#[test]
fn a_captured_call_is_refused_and_harms_neither_the_group_nor_the_graph() {
    in_processes(2, &[], |world| {
        let (cuda, side, peer) = (gpu(0), gpu(0), 1 - world.rank());
        let [mut a, mut b, owned] = [(); 3].map(|()| cuda.put(&ramp(LONG, 1)));
        let (on, mut elsewhere) = (world.on(&cuda), side.put(&ramp(LONG, 1)));
        let capture = Capture::begin(cuda.stream());

        assert_eq!(on.all_reduce(&mut a, ReduceOp::Sum).unwrap_err().kind(), ErrorKind::Unsupported);
        assert_says(on.barrier(), REFUSAL);
        assert_says(on.send(&a, peer, 0), REFUSAL);
        assert_says(on.receive(&mut a, peer, 0), REFUSAL);
        assert_says(on.reduce_new(&a, ReduceOp::Sum, 0), REFUSAL);
        assert_says(on.all_gather_v_new(&a), REFUSAL);
        assert_says(on.all_reduce_sparse(&[0], &a, LONG), REFUSAL);
        assert_says(RankDevice::<u32>::allocate(&cuda, 1), REFUSAL);
        let failed = on.non_blocking().all_reduce(owned, ReduceOp::Sum).wait().unwrap_err();
        assert!(failed.to_string().contains(REFUSAL), "{failed}");
        // Only the buffer's own stream is captured.
        assert_says(world.on(&side).all_reduce(&mut a, ReduceOp::Sum), REFUSAL);
        assert_says(
            Local::<u32, Cuda>::new([(&side, &mut elsewhere), (&cuda, &mut b)]).broadcast(0),
            REFUSAL,
        );

        assert!(capture.ends_empty());
        checked_sum(world, &cuda, LONG);
    });
}

/// These are the first calls, so they load kernels, allocate and open pools as well as poll.
#[test]
fn calls_on_other_streams_leave_a_capture_alone() {
    in_processes(2, &[], |world| {
        let (captured, cuda) = (gpu(0), gpu(0));
        let [mut direct, mut staged, later, mut a, mut b] =
            [(); 5].map(|()| cuda.put(&ramp(LONG, world.rank() + 1)));
        let capture = Capture::begin(captured.stream());

        let blocking = Cuda::new(0).unwrap();
        Cuda::new(1).unwrap();
        CudaKernel::<u32>::new(&cuda, "__device__ T combine(T a, T b) { return 10 * a + b; }").unwrap();
        world.on(&cuda).all_reduce(&mut direct, ReduceOp::Sum).unwrap();
        thread::scope(|scope| {
            scope.spawn(|| {
                world.on(&cuda.clone().direct(false)).all_reduce(&mut staged, ReduceOp::Sum).unwrap()
            });
        });
        let (later, _) = world.on(&cuda).non_blocking().all_reduce(later, ReduceOp::Sum).wait().unwrap();
        let gathered = world.on(&cuda).all_gather_v_new(&a).unwrap();
        world.on::<u8, _>(&cuda).barrier().unwrap();
        Local::<u32, Cuda>::new([(&blocking, &mut a), (&blocking, &mut b)])
            .all_reduce(ReduceOp::Sum)
            .unwrap();

        assert!(capture.ends_empty());
        assert!([direct, staged, later].iter().all(|sum| cuda.get(sum) == sum_of_ramps(LONG, world)));
        assert_eq!(gathered.buffer.len(), 2 * LONG);

        // The thread has its own mode back, in which a wait spoils a capture.
        let capture = Capture::begin(captured.stream());
        assert!(cuda.stream().synchronize().is_err());
        assert!(!capture.ends_empty());
    });
}

/// Rank 1's copy stands behind a held stream, and the stream that would wait for it is captured.
#[test]
fn a_call_that_fails_during_a_capture_waits_for_its_work_on_the_host() {
    in_processes(2, &[], |world| {
        let (cuda, doomed) = (gpu(0), world.group("doomed", &[0, 1]).unwrap());
        let buffer = cuda.put(&ramp(99, world.rank() + 1));
        let hold = (world.rank() == 1).then(|| Hold::new(cuda.stream()));
        let work = doomed.on(&cuda).non_blocking().broadcast(buffer, 0);
        if hold.is_none() {
            work.wait().unwrap();
            world.on(&allfold::Host).send(&[0_u8], 1, 0).unwrap();
        } else {
            world.on(&allfold::Host).receive(&mut [0_u8][..], 0, 0).unwrap();
            assert!(!work.wait_for(Duration::from_millis(100)));
            let capture = Capture::begin(cuda.stream());
            doomed.abort("the test");
            work.wait_for(Duration::from_millis(100));
            drop(hold);
            let buffer = work.wait().map_or_else(|failed| failed.buffers, |(buffer, _)| buffer);
            assert!(capture.ends_empty());
            // On a very busy machine the call may have ended before any work was enqueued.
            assert!([1, 2].map(|times| ramp(99, times)).contains(&cuda.get(&buffer)));
        }
        checked_sum(world, &cuda, 99);
    });
}

#[test]
fn streams_that_a_capture_has_spoilt_do_not_fail_later_groups() {
    in_processes(1, &[], |_| {
        Links::Memory.run(2, |world| {
            let cuda = gpu(world.rank());
            let mut buffer = cuda.put(&ramp(99, 1));
            let capture = (world.rank() == 0).then(|| Capture::begin_unnoticed(cuda.stream()));
            assert!(world.on(&cuda).all_reduce(&mut buffer, ReduceOp::Sum).is_err());
            assert!(capture.is_none_or(|capture| !capture.ends_empty()));
            std::mem::forget(buffer);
        });
        Links::Memory.run(2, |world| _ = checked_sum(world, &gpu(world.rank()), 99));
    });
}
