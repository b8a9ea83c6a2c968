//! Non-blocking calls that borrow.

use std::{
    mem,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Barrier,
};

use allfold::{ErrorKind, Host, HostKernel, ReduceOp, Reduction};
use allfold_tests::Links;

#[test]
fn calls_borrow_buffers_and_kernels_and_keep_their_order() {
    Links::Shm.run(3, |world| {
        let (rank, larger) =
            (world.rank(), HostKernel::new(|a: &mut [u32], b: &[u32]| a[0] = a[0].max(b[0])));
        let (mut sums, mut most, input, mut received) =
            (vec![rank as u32; 50_000], [rank as u32], [rank], [9]);
        allfold::scope(|scope| {
            let (calls, messages) = (world.on(&Host).scoped(scope), world.on(&Host).scoped(scope));
            let sum = calls.all_reduce(&mut sums[..], ReduceOp::Sum);
            let receive = messages.receive(&mut received[..], (rank + 2) % 3, 0);
            assert_eq!(world.on(&Host).all_reduce_value(1u8, ReduceOp::Sum).unwrap(), 3);
            messages.send(&input[..], (rank + 1) % 3, 0).wait().unwrap();
            calls.all_reduce(&mut most[..], Reduction::kernel(&larger)).wait().unwrap();
            sum.wait().unwrap().0[0] = 7;
            receive.wait().unwrap();
        });
        assert!(sums[0] == 7 && sums[1..].iter().all(|&sum| sum == 3));
        assert_eq!((most, received), ([2], [(rank + 2) % 3]));
    });
}

#[test]
fn a_scope_outlasts_calls_that_were_forgotten_or_dropped() {
    let started = Barrier::new(2);
    Links::Memory.run(2, |world| {
        let (on, mut sums, mut message) = (world.on(&Host), vec![1u64; 100_000], vec![5; 100_000]);
        if world.rank() == 0 {
            message.fill(0);
            allfold::scope(|scope| {
                mem::forget(on.scoped(scope).all_reduce(&mut sums[..], ReduceOp::Sum));
                drop(on.scoped(scope).receive(&mut message[..], 1, 0));
                started.wait();
            });
        } else {
            started.wait();
            on.all_reduce(&mut sums, ReduceOp::Sum).unwrap();
            on.send(&message, 0, 0).unwrap();
        }
        assert!(sums.iter().all(|&sum| sum == 2) && message.iter().all(|&value| value == 5));
    });
}

#[test]
fn a_panic_in_a_scope_ends_its_calls_on_every_rank() {
    Links::Memory.run(2, |world| {
        let (on, mut never) = (world.on(&Host), [0u8]);
        if world.rank() == 0 {
            let body = || {
                allfold::scope(|scope| {
                    mem::forget(on.scoped(scope).receive(&mut never[..], 1, 0));
                    panic!("on purpose");
                })
            };
            assert!(catch_unwind(AssertUnwindSafe(body)).is_err());
        }
        let error = world.barrier().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Aborted);
        assert!(error.to_string().contains("rank 0 aborted: it panicked in a scope"), "{error}");
    });
}
