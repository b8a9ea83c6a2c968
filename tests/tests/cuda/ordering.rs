//! How calls are ordered with the user's own work, and how long buffers live.

use std::time::Duration;

use allfold::{
    Cuda, CudaBuffer, Element, ErrorKind, Host, RankDevice, ReduceOp,
    cudarc::driver::CudaContext,
    device::{Area, Bindings, Operand, Queue, Span},
};
use allfold_tests::{
    Links, TypedDevice,
    cuda_checks::{self, ramp, sum_of_ramps},
};

use crate::{
    LONG, checked_sum,
    stand_in::{self, Hold, gpu},
};

const A_WHILE: Duration = Duration::from_millis(100);

#[test]
fn a_raw_pointer_on_a_foreign_stream_is_reduced_in_order() {
    stand_in::load();
    Links::Shm.run(2, |world| cuda_checks::foreign_memory(world, 0));
}

#[test]
fn a_buffer_freed_after_a_call_on_a_side_stream_is_reused_intact() {
    Links::Shm.run(2, |world| cuda_checks::freed_and_reused(world, &gpu(0)));
}

#[test]
fn a_call_and_a_barrier_wait_for_the_users_work() {
    Links::Memory.run(2, |world| {
        let cuda = gpu(0);
        for len in [1, LONG] {
            let hold = (world.rank() == 0).then(|| Hold::new(cuda.stream()));
            let work = world
                .on(&cuda)
                .non_blocking()
                .all_reduce(cuda.put(&ramp(len, world.rank() + 1)), ReduceOp::Sum);
            assert!(hold.is_none() || !work.wait_for(A_WHILE));
            drop(hold);
            assert!(cuda.get(&work.wait().unwrap().0) == sum_of_ramps(len, world));
        }
        let hold = (world.rank() == 0).then(|| Hold::new(cuda.stream()));
        let barrier = world.on::<u8, _>(&cuda).non_blocking().barrier();
        assert!(hold.is_none() || !barrier.wait_for(A_WHILE));
        drop(hold);
        barrier.wait().unwrap();
    });
}

/// cudarc tracks no events in a context where it has made no stream.
#[test]
#[allow(unsafe_code)]
fn a_call_follows_the_stream_of_an_untracked_slice() {
    Links::Memory.run(2, |world| {
        let (side, owner) = (gpu(0), gpu(0));
        // SAFETY: the stream is of this GPU's one context, and `owner` outlives all its uses.
        let stream = unsafe { CudaContext::new(0).unwrap().wrap_borrowed_stream(owner.stream().cu_stream()) };
        let (hold, home) = (Hold::new(&stream), Cuda::on_stream(stream).unwrap());
        let work =
            world.on(&side).non_blocking().all_reduce(home.put(&ramp(9, world.rank() + 1)), ReduceOp::Sum);
        assert!(!work.wait_for(A_WHILE));
        drop(hold);
        assert!(home.get(&work.wait().unwrap().0) == sum_of_ramps(9, world));
    });
}

/// The message is several times as long as the staging blocks.
#[test]
fn a_busy_receiver_holds_its_sender_back() {
    let len = 8 << 20;
    Links::Shm.run(2, |world| {
        if world.rank() == 0 {
            world.on(&Host).send(&ramp(len, 1), 1, 0).unwrap();
            return;
        }
        let cuda = gpu(0);
        let hold = Hold::new(cuda.stream());
        let work = world.on(&cuda).non_blocking().receive(cuda.put(&vec![0_u32; len]), 0, 0);
        assert!(!work.wait_for(3 * A_WHILE));
        drop(hold);
        assert!(cuda.get(&work.wait().unwrap().0) == ramp(len, 1));
    });
}

/// The call's work stands behind a held stream, and the buffer belongs to another.
#[test]
fn a_buffer_outlives_the_work_of_a_call_that_timed_out() {
    for len in [1001, LONG] {
        Links::Memory.run(2, |world| {
            let (home, side) = (gpu(0), gpu(0));
            let mut buffer = home.put(&ramp(len, world.rank() + 1));
            let hold = (world.rank() == 1).then(|| Hold::new(side.stream()));
            let timeout = if hold.is_some() { 5 * A_WHILE } else { Duration::from_secs(60) };
            let outcome = world.on(&side).timeout(timeout).broadcast(&mut buffer, 0);
            assert!(hold.is_none() || outcome.unwrap_err().kind() == ErrorKind::Timeout);
            drop(buffer);
            let successor = home.put(&ramp(len, 77));
            drop(hold);
            assert!(home.get(&successor) == ramp(len, 77));
            side.stream().synchronize().unwrap();
            assert!(home.get(&successor) == ramp(len, 77));
        });
    }
}

/// Safe code can forget a queue, which ends its borrow of the buffers.
#[test]
fn buffers_outlive_the_work_of_a_queue_that_is_forgotten() {
    let (home, side) = (gpu(0), gpu(0));
    let (input, mut output) = (home.put(&ramp(99, 1)), home.put(&ramp(99, 2)));
    let bindings = Bindings::<dyn CudaBuffer<u32>, _>::new(u32::TYPE, Some(&input), [&mut output as _]);
    let mut queue = side.begin(bindings).unwrap();
    let whole = |area| Span { area, offset: 0, len: 4 * 99 };
    queue.copy(whole(Area::Output(0)), Operand::Local(whole(Area::Input))).unwrap();
    std::mem::forget(queue);
    drop(input);
    let successor = home.put(&ramp(99, 77));
    assert!(home.get(&output) == ramp(99, 1) && home.get(&successor) == ramp(99, 77));
}

#[test]
fn groups_run_side_by_side() {
    Links::Shm.run(3, |world| {
        let (cuda, other) = (gpu(0), world.group("other", &[0, 1, 2]).unwrap());
        let start = |_| {
            other.on(&cuda).non_blocking().all_reduce(cuda.put(&ramp(LONG, world.rank() + 1)), ReduceOp::Sum)
        };
        let works: Vec<_> = (0..4).map(start).collect();
        (1..4).for_each(|times| _ = checked_sum(world, &cuda, times * LONG));
        works
            .into_iter()
            .for_each(|work| assert!(cuda.get(&work.wait().unwrap().0) == sum_of_ramps(LONG, world)));
    });
}
