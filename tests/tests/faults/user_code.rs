//! Kernels, buffers, wakers and interrupts that panic or block.

use std::{
    borrow::{Borrow, BorrowMut},
    panic::{AssertUnwindSafe, catch_unwind},
    pin::pin,
    sync::{Arc, mpsc},
    task::{Context, Wake},
    thread,
    time::Duration,
};

use allfold::{ErrorKind, Host, HostKernel, ReduceOp::Sum, Reduction};
use allfold_tests::{
    CALL_TIMEOUT, Links,
    processes::{assert_cause, checked_sum},
    run_ranks, watchdog,
};

/// A buffer that takes something else with it when it is dropped.
struct Holding<T>([u32; 1], T);

impl<T> Borrow<[u32]> for Holding<T> {
    fn borrow(&self) -> &[u32] {
        &self.0
    }
}

impl<T> BorrowMut<[u32]> for Holding<T> {
    fn borrow_mut(&mut self) -> &mut [u32] {
        &mut self.0
    }
}

struct Bomb;

impl Drop for Bomb {
    fn drop(&mut self) {
        panic!("as the test intends");
    }
}

struct PanickingWaker;

impl Wake for PanickingWaker {
    fn wake(self: Arc<Self>) {
        panic!("as the test intends");
    }
}

#[test]
fn a_panic_of_any_length_reaches_the_other_ranks() {
    for links in Links::ALL {
        links.run(2, |world| {
            let is_faulty = world.rank() == 0;
            let kernel = HostKernel::new(move |_: &mut [u8], _: &[u8]| {
                if is_faulty {
                    std::panic::resume_unwind(Box::new("é".repeat(100_000)));
                }
            });
            let sum = world.on(&Host).all_reduce(&mut [0u8; 8], Reduction::kernel(&kernel));
            let error = sum.and_then(|_| world.barrier()).unwrap_err();
            assert_eq!((error.kind(), error.ranks()), (ErrorKind::Device, &[0][..]));
            assert!(error.to_string().contains("ééé"));
        });
    }
}

#[test]
fn a_panic_in_a_waker_or_a_destructor_spares_later_calls() {
    let _watchdog = watchdog();
    let worlds = Links::Memory.builder(2).connect_local(2).unwrap();
    let on = worlds[0].on(&Host);
    drop(on.non_blocking().all_reduce(Holding([1], Bomb), Sum));
    let woken = pin!(on.non_blocking().all_reduce(vec![1], Sum));
    assert!(woken.poll(&mut Context::from_waker(&Arc::new(PanickingWaker).into())).is_pending());
    let last = on.non_blocking().all_reduce(vec![1], Sum);
    for _ in 0..3 {
        worlds[1].on(&Host).all_reduce(&mut [2u32], Sum).unwrap();
    }
    assert_eq!(last.wait().unwrap().0, [3]);
}

#[test]
fn a_buffer_may_own_its_communicator() {
    let _watchdog = watchdog();
    let mut worlds = Links::Memory.builder(2).liveness(CALL_TIMEOUT).connect_local(2).unwrap();
    let (other, world) = (worlds.pop().unwrap(), Arc::new(worlds.pop().unwrap()));
    drop(world.on(&Host).non_blocking().all_reduce(Holding([1], world.clone()), Sum));
    let last = world.on(&Host).non_blocking().all_reduce(vec![1u32], Sum);
    drop(world);
    for _ in 0..2 {
        other.on(&Host).all_reduce(&mut [2u32], Sum).unwrap();
    }
    assert_eq!(last.wait().unwrap().0, [3]);
}

#[test]
fn a_kernel_that_blocks_keeps_no_other_call_from_its_deadline() {
    let worlds = Links::Memory.builder(2).connect_local(2).unwrap();
    run_ranks(worlds, |world| {
        let group = world.group("other", &[0, 1]).unwrap();
        let (entered, has_entered) = mpsc::channel();
        let gate = Arc::new(std::sync::Mutex::new(()));
        let (inner_gate, closed) = (gate.clone(), gate.lock().unwrap());
        let kernel = HostKernel::new(move |_: &mut [u8], _: &[u8]| {
            entered.send(()).unwrap();
            drop(inner_gate.lock());
        });
        thread::scope(|scope| {
            scope.spawn(|| world.on(&Host).all_reduce(&mut [0u8; 2], Reduction::kernel(&kernel)).unwrap());
            has_entered.recv_timeout(CALL_TIMEOUT).unwrap();
            let barrier = group.on::<u8, _>(&Host).timeout(Duration::from_millis(50)).barrier();
            drop(closed);
            assert_eq!(barrier.unwrap_err().kind(), ErrorKind::Timeout);
        });
    });
}

#[test]
fn a_kernel_that_blocks_holds_only_its_own_peer() {
    Links::Memory.run(3, |world| {
        let pair_with = |peer| world.group("pair", &[0, peer]).unwrap();
        if world.rank() == 2 {
            return checked_sum(&pair_with(2), 100_000).unwrap();
        }
        let ((entered, has_entered), gate) = (mpsc::channel(), Arc::new(std::sync::Mutex::new(())));
        let (inner_gate, closed) = (gate.clone(), gate.lock().unwrap());
        let kernel = HostKernel::new(move |_: &mut [u8], _: &[u8]| {
            entered.send(()).unwrap();
            drop(inner_gate.lock());
        });
        let blocked = pair_with(1);
        thread::scope(|scope| {
            scope.spawn(|| blocked.on(&Host).all_reduce(&mut [0u8; 2], Reduction::kernel(&kernel)).unwrap());
            has_entered.recv_timeout(CALL_TIMEOUT).unwrap();
            let sum = (world.rank() == 0).then(|| checked_sum(&pair_with(2), 100_000));
            drop(closed);
            sum.transpose().unwrap();
        });
    });
}

#[test]
fn a_receive_that_a_panic_abandons_fails_its_group() {
    let _watchdog = watchdog();
    let builder = Links::Memory.builder(2).interrupt(|| panic!("as the test intends"));
    let worlds = builder.connect_local(2).unwrap();
    let receive = || worlds[0].on(&Host).receive(&mut [0u8], 1, 0);
    catch_unwind(AssertUnwindSafe(receive)).unwrap_err();
    assert_cause(&receive().unwrap_err(), ErrorKind::Aborted, &[0], "it abandoned a send or a receive");
}
