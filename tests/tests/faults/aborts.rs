//! Aborts, and what else an error carries.

use std::{thread, time::Duration};

use allfold::{ErrorKind::Aborted, Host, ReduceOp::Sum};
use allfold_tests::processes::{Scenario, assert_cause, checked_sum};

#[test]
fn an_abort_from_another_thread_ends_every_waiting_call() {
    Scenario::of(3).on_every_link(|world, notes| {
        let on = world.on(&Host);
        let error = thread::scope(|scope| match world.rank() {
            0 => {
                let unmatched = on.non_blocking().send(vec![0u8; 32 << 20], 2, 0);
                let barrier = on.non_blocking().barrier();
                notes.post("waiting");
                assert_eq!(unmatched.wait().unwrap_err().error.kind(), Aborted);
                barrier.wait().unwrap_err().error
            }
            1 => {
                scope.spawn(|| {
                    notes.wait("waiting");
                    thread::sleep(Duration::from_millis(100));
                    world.abort("the loss is NaN");
                });
                world.barrier().unwrap_err()
            }
            _ => on.receive(&mut [0], 1, 0).unwrap_err(),
        });
        assert_cause(&error, Aborted, &[1], "group \"world\": rank 1 aborted: the loss is NaN");
    });
}

#[test]
fn the_first_cause_outlives_the_rank_that_found_it_and_later_aborts() {
    Scenario::of(3).on_every_link(|world, notes| {
        notes.barrier("connected", &world);
        match world.rank() {
            0 => {
                world.abort("first");
                drop(world);
                return notes.post("gone");
            }
            1 => notes.wait("gone"),
            _ => notes.wait("second"),
        }
        assert_cause(&world.barrier().unwrap_err(), Aborted, &[0], "rank 0 aborted: first");
        world.abort("second");
        notes.post("second");
        assert_cause(&world.barrier().unwrap_err(), Aborted, &[0], "rank 0 aborted: first");
    });
}

#[test]
fn an_abort_reaches_a_group_that_is_made_later_and_spares_the_others() {
    Scenario::of(3).on_every_link(|world, notes| {
        let reason = "é".repeat(100_000);
        if world.rank() == 2 {
            world.group("pair", &[2, 0]).unwrap().abort(&reason);
            notes.post("aborted");
        } else if world.rank() == 0 {
            notes.wait("aborted");
            let error = world.group("pair", &[2, 0]).unwrap().barrier().unwrap_err();
            let whole = format!("group \"pair\": rank 2 aborted: {reason}");
            assert_cause(&error, Aborted, &[2], &whole[..whole.floor_char_boundary(8 << 10)]);
        }
        checked_sum(&world, 100).unwrap();
    });
}

#[test]
fn an_error_comes_with_the_last_calls() {
    Scenario::of(2).on_every_link(|world, _| {
        let on = world.on(&Host);
        for count in 0..20 {
            on.all_reduce(&mut vec![1i64; count], Sum).unwrap();
        }
        let sums = (4..20).map(|call| format!("call {call}: all_reduce(i64, {call}, sum)"));
        let mut expected: Vec<_> = sums.collect();
        assert_eq!(world.recent_calls(), expected);

        let error = on.broadcast(&mut [1], world.rank()).unwrap_err();
        expected.remove(0);
        expected.push(format!("call 20: broadcast(i64, 1, root {})", world.rank()));
        assert_eq!(error.recent_calls(), expected);
    });
}

#[test]
fn an_early_failure_outlasts_any_number_of_other_groups() {
    let _watchdog = allfold_tests::watchdog();
    let worlds = allfold_tests::Links::Memory.builder(2).connect_local(2).unwrap();
    let group = |rank: usize, name| worlds[rank].group(name, &[0, 1]).unwrap();
    let aborted = group(1, "early");
    aborted.abort("the first cause");
    for _ in 0..2000 {
        drop(group(0, "dropped"));
        group(1, "dropped").abort("no matter");
        drop(group(1, "never made by rank 0"));
    }
    assert_cause(
        &group(0, "early").barrier().unwrap_err(),
        allfold::ErrorKind::Aborted,
        &[1],
        "the first cause",
    );
}
