//! `Work`, the order of calls, and deadlines.

use std::{
    borrow::{Borrow, BorrowMut},
    pin::pin,
    sync::{
        Arc, Barrier,
        atomic::{AtomicUsize, Ordering},
        mpsc,
    },
    task::{Context, Poll, Wake},
    thread,
    time::{Duration, Instant},
};

use allfold::{Collective, ErrorKind, Host, ReduceOp::Sum};
use allfold_tests::{CALL_TIMEOUT, Links, algorithms_for};

#[test]
fn collectives_run_in_issue_order_whether_they_block_or_not() {
    for links in Links::ALL {
        links.run_narrow(3, |world| {
            let (on, mut in_flight) = (world.on(&Host), Vec::new());
            // All calls look alike, so only their values tell if two were swapped.
            for number in 0..200u32 {
                let mut values = vec![number << world.rank(); 40];
                if number >> world.rank() & 3 != 0 {
                    in_flight.push((number, on.non_blocking().all_reduce(values, Sum)));
                } else {
                    on.all_reduce(&mut values, Sum).unwrap();
                    assert_eq!(values, [7 * number; 40]);
                }
            }
            for (number, work) in in_flight.into_iter().rev() {
                assert_eq!(work.wait().unwrap().0, [7 * number; 40]);
            }
        });
    }
}

struct Alarm(mpsc::Sender<()>);

impl Wake for Alarm {
    fn wake(self: Arc<Self>) {
        let _ = self.0.send(());
    }
}

#[test]
fn work_is_a_future_that_wakes_its_latest_waker() {
    let polled = Barrier::new(2);
    Links::Memory.run(2, |world| {
        let on = world.on(&Host);
        if world.rank() == 1 {
            polled.wait();
            on.all_reduce(&mut [2u32], Sum).unwrap();
            return;
        }
        let mut sum = pin!(async { on.non_blocking().all_reduce(vec![1], Sum).await.unwrap().0 });
        let mut poll = || {
            let (alarm, rung) = mpsc::channel();
            (sum.as_mut().poll(&mut Context::from_waker(&Arc::new(Alarm(alarm)).into())), rung)
        };
        let [(first, _), (second, rung)] = [poll(), poll()];
        polled.wait();
        assert!(first.is_pending() && second.is_pending());
        rung.recv_timeout(CALL_TIMEOUT).expect("a wake-up");
        assert_eq!(poll().0, Poll::Ready(vec![3]));
    });
}

#[test]
fn work_advances_while_its_rank_makes_no_call() {
    for links in Links::ALL {
        let (asked, done) = (Barrier::new(2), Barrier::new(2));
        links.run(2, |world| {
            let (on, input) = (world.on(&Host), Arc::<[u32]>::from(vec![1; 1 << 20]));
            let start = || on.non_blocking().all_reduce_into(input.clone(), vec![0; 1 << 20], Sum);
            let early = (world.rank() == 0).then(start);
            let ended_alone = early.as_ref().is_some_and(|work| work.wait_for(Duration::from_millis(20)));
            asked.wait();
            let work = early.unwrap_or_else(start);
            let peer_ended = world.rank() == 0 || work.wait_for(CALL_TIMEOUT) && work.is_finished();
            done.wait();
            assert!(peer_ended && !ended_alone);
            assert!(work.wait().unwrap().0.1 == vec![2; 1 << 20]);
        });
    }
}

/// A buffer that reports its contents when it is dropped.
struct Reporting(Vec<u32>, mpsc::Sender<Vec<u32>>);

impl Borrow<[u32]> for Reporting {
    fn borrow(&self) -> &[u32] {
        &self.0
    }
}

impl BorrowMut<[u32]> for Reporting {
    fn borrow_mut(&mut self) -> &mut [u32] {
        &mut self.0
    }
}

impl Drop for Reporting {
    fn drop(&mut self) {
        let _ = self.1.send(std::mem::take(&mut self.0));
    }
}

#[test]
fn dropped_and_forgotten_work_still_completes() {
    Links::Memory.run_narrow(2, |world| {
        let (on, (reports, reported)) = (world.on(&Host), mpsc::channel());
        if world.rank() == 0 {
            drop(on.non_blocking().all_reduce(Reporting(vec![1; 1000], reports), Sum));
            std::mem::forget(on.non_blocking().all_reduce(vec![10; 1000], Sum));
            assert!(reported.try_recv().is_err(), "the buffer was dropped while in use");
            on.send(&[], 1, 0).unwrap();
            assert_eq!(reported.recv_timeout(CALL_TIMEOUT).unwrap(), [3; 1000]);
        } else {
            on.receive(&mut [], 0, 0).unwrap();
            for sum in [3, 12] {
                let mut values = vec![2; 1000];
                on.all_reduce(&mut values, Sum).unwrap();
                assert_eq!(values, [sum; 1000]);
            }
        }
        world.barrier().unwrap();
    });
}

#[test]
fn work_outlives_its_communicator() {
    for links in Links::ALL {
        let start = |world: &allfold::Communicator| {
            world.on(&Host).non_blocking().all_reduce(vec![1u32; 100_000], Sum)
        };
        for work in links.run(3, start) {
            assert!(work.wait().unwrap().0 == vec![3; 100_000]);
        }
    }
}

#[test]
fn no_rank_leaves_a_barrier_before_the_last_has_come() {
    let arrivals = AtomicUsize::new(0);
    Links::Memory.run(5, |world| {
        let rounds = algorithms_for(Collective::Barrier)
            .iter()
            .flat_map(|&algorithm| (0..5).map(move |last| (algorithm, last)));
        for (round, (algorithm, last)) in rounds.enumerate() {
            if world.rank() == last {
                thread::sleep(Duration::from_millis(10));
            }
            arrivals.fetch_add(1, Ordering::SeqCst);
            world.on::<u8, _>(&Host).algorithm(algorithm).barrier().unwrap();
            assert!(arrivals.load(Ordering::SeqCst) >= 5 * (round + 1), "{algorithm}");
        }
    });
}

#[test]
fn each_call_can_have_its_own_timeout() {
    const TIMEOUT: Duration = Duration::from_millis(100);
    for call in 0..4 {
        let timed_out = Barrier::new(2);
        Links::Memory.run(2, |world| {
            let (on, start) = (world.on(&Host).timeout(TIMEOUT), Instant::now());
            let error = (world.rank() == 0).then(|| match call {
                0 => on.all_reduce(&mut [1u32], Sum).err(),
                1 => on.non_blocking().all_reduce(vec![1], Sum).wait().err().map(|failed| failed.error),
                2 => on.receive(&mut [1], 1, 0).err(),
                _ => on.send(&vec![1; 1 << 20], 1, 0).err(),
            });
            timed_out.wait();
            if let Some(error) = error {
                assert_eq!(error.map(|error| error.kind()), Some(ErrorKind::Timeout), "call {call}");
                assert!((TIMEOUT..CALL_TIMEOUT / 3).contains(&start.elapsed()), "call {call}");
            }
        });
    }
}

#[test]
fn a_calls_timeout_may_exceed_the_communicators() {
    let worlds = Links::Memory.builder(2).timeout(Duration::from_millis(10)).connect_local(2).unwrap();
    allfold_tests::run_ranks(worlds, |world| {
        thread::sleep(Duration::from_millis(100) * world.rank() as u32);
        let mut sum = [1u32];
        world.on(&Host).timeout(Duration::MAX).all_reduce(&mut sum, Sum).unwrap();
        assert_eq!(sum, [2]);
    });
}

#[test]
fn a_cancelled_receive_leaves_its_message_to_the_next() {
    allfold_tests::Links::Memory.run(2, |world| {
        let on = world.on::<u32, _>(&Host);
        if world.rank() == 0 {
            world.barrier().unwrap();
            return [111, 222, 333].into_iter().for_each(|value| assert!(on.send(&[value], 1, 0).is_ok()));
        }
        let (from_one, from_any) =
            (on.non_blocking().receive(vec![1], 0, 0), on.non_blocking().receive_any(vec![2], 0));
        assert!(from_one.cancel() && from_any.cancel() && !from_one.cancel());
        let next = on.non_blocking().receive(vec![0], 0, 0);
        // A dropped receive still takes its message.
        drop(on.non_blocking().receive(vec![0], 0, 0));
        let barrier = on.non_blocking().barrier();
        assert!(!barrier.cancel());
        let mut last = [0];
        on.receive(&mut last, 0, 0).unwrap();
        assert!(!next.cancel(), "its message has come");
        assert_eq!((next.wait().unwrap().0, last), (vec![111], [333]));
        for (failed, buffer) in [(from_one.wait().unwrap_err(), [1]), (from_any.wait().unwrap_err(), [2])] {
            assert_eq!(
                (failed.error.kind(), &failed.buffers[..]),
                (allfold::ErrorKind::Cancelled, &buffer[..])
            );
        }
        barrier.wait().unwrap();
    });
}

#[test]
#[should_panic = "has given its outcome to an earlier `.await`"]
fn a_wait_after_an_await_does_not_block() {
    let _watchdog = allfold_tests::watchdog();
    let world = allfold::Communicator::local(1).unwrap().remove(0);
    let mut work = world.on::<u8, _>(&Host).non_blocking().barrier();
    pollster::block_on(&mut work).unwrap();
    assert!(work.is_finished() && work.wait_for(std::time::Duration::MAX));
    let _ = work.wait();
}
