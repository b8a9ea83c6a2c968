//! Ranks that are slow: deadlines, and waits that must not fail or burn a core.

use std::{
    hint, thread,
    time::{Duration, Instant},
};

use allfold::{ErrorKind::Timeout, Host, ReduceOp::Sum};
use allfold_tests::processes::{Scenario, assert_cause, checked_sum, cpu_time};
use rustix::process::Signal;

const DEADLINE: Duration = Duration::from_millis(500);

/// A timeout waits a moment for every rank's answer, which a busy machine can delay.
const UNANSWERED: &str = "did not answer";

#[test]
fn a_timeout_names_the_call_and_the_ranks_that_never_entered_it() {
    Scenario::of(4).on_every_link(|world, notes| {
        world.barrier().unwrap();
        let on = world.on(&Host);
        let error = match world.rank() {
            0 => {
                notes.wait("entered");
                let start = Instant::now();
                let error = on.timeout(DEADLINE).all_reduce(&mut [1f32; 4], Sum).unwrap_err();
                assert!(start.elapsed() >= DEADLINE);
                notes.time("the call", start.elapsed(), 2 * DEADLINE);
                notes.post("timed out");
                error
            }
            2 => {
                let work = on.non_blocking().all_reduce(vec![1f32; 4], Sum);
                notes.post("entered");
                work.wait().unwrap_err().error
            }
            _ => {
                notes.wait("timed out");
                on.all_reduce(&mut [1f32; 4], Sum).and_then(|_| world.barrier()).unwrap_err()
            }
        };
        if error.to_string().ends_with(UNANSWERED) {
            return notes.time("an answer", Duration::MAX, DEADLINE);
        }
        let text = "call 1 in group \"world\": all_reduce(f32, 4, sum) timed out on rank 0 after 500ms; \
                    ranks 1 and 3 never entered it";
        assert_cause(&error, Timeout, &[1, 3], text);
    });
}

#[test]
fn a_timeout_names_a_rank_that_is_stopped() {
    Scenario::of(2).in_processes(|world, notes| {
        notes.barrier("connected", &world);
        if world.rank() == 1 {
            notes.die(Some(Signal::STOP));
        }
        notes.wait("death");
        let error = world.on::<u8, _>(&Host).timeout(2 * DEADLINE).barrier().unwrap_err();
        assert_cause(&error, Timeout, &[1], "barrier() timed out on rank 0 after 1s; rank 1 did not answer");
    });
}

#[test]
fn a_message_times_out_by_name() {
    Scenario::of(2).on_every_link(|world, _| {
        for (is_send, call) in [(true, "send(u8, 33554432, to"), (false, "receive(u8, 1, from")] {
            let group = world.group("trial", &[0, 1]).unwrap();
            let on = group.on(&Host).timeout(DEADLINE);
            let error = match world.rank() {
                0 if is_send => on.send(&vec![0u8; 32 << 20], 1, 9).unwrap_err(),
                0 => on.receive(&mut [0], 1, 9).unwrap_err(),
                _ => group.barrier().unwrap_err(),
            };
            assert_cause(
                &error,
                Timeout,
                &[1],
                &format!("{call} rank 1, tag 9) timed out on rank 0 after 500ms"),
            );
        }
    });
}

#[test]
fn a_deadline_starts_with_its_call_and_may_be_endless() {
    Scenario::of(2).on_every_link(|world, notes| {
        let on = world.on::<u8, _>(&Host);
        for (timeout, idle) in [(Duration::MAX, Duration::ZERO), (4 * DEADLINE, 5 * DEADLINE)] {
            thread::sleep(idle);
            notes.barrier(&format!("{idle:?}"), &world);
            thread::sleep(Duration::from_millis(50) * world.rank() as u32);
            on.timeout(timeout).barrier().unwrap();
        }
    });
}

#[test]
fn a_rank_that_computes_past_the_liveness_timeout_is_not_lost() {
    const LIVENESS: Duration = Duration::from_secs(2);
    Scenario::of(2).liveness(LIVENESS).in_processes(|world, _| {
        checked_sum(&world, 100_000).unwrap();
        let start = Instant::now();
        while world.rank() == 0 && start.elapsed() < 2 * LIVENESS {
            hint::spin_loop();
        }
        world.barrier().unwrap();
    });
}

#[test]
fn a_wait_of_five_seconds_takes_almost_no_processor_time() {
    Scenario::of(3).in_processes(|world, _| {
        checked_sum(&world, 100_000).unwrap();
        let before = cpu_time();
        match world.rank() {
            0 => world.barrier().unwrap(),
            1 => drop(world.on::<u8, _>(&Host).non_blocking().barrier().wait().unwrap()),
            _ => {
                thread::sleep(Duration::from_secs(5));
                world.barrier().unwrap();
            }
        }
        let used = cpu_time() - before;
        println!("rank {} used {used:.1?}", world.rank());
        assert!(used < Duration::from_millis(100));
    });
}
