//! Dropping a communicator: what it delivers, whom it fails, and how long it takes.

use std::{
    thread,
    time::{Duration, Instant},
};

use allfold::{
    Communicator,
    ErrorKind::{Aborted, Left},
    Host,
};
use allfold_tests::processes::{Notes, Scenario, Usage, assert_cause, checked_sum};
use rustix::process::Signal;

const LIVENESS: Duration = Duration::from_secs(2);
const PROMPTLY: Duration = Duration::from_secs(1);
const FAILED_DROP: Duration = Duration::from_millis(100);
/// For waking up after a wait that is meant to last its whole limit.
const SLACK: Duration = Duration::from_millis(200);

fn time_drop<T>(value: T, notes: &Notes, promised: Duration) {
    let start = Instant::now();
    drop(value);
    notes.time("the drop", start.elapsed(), promised);
}

#[test]
fn a_call_that_needs_a_rank_that_left_says_so() {
    Scenario::of(4).on_every_link(|world, notes| {
        checked_sum(&world, 10).unwrap();
        if world.rank() == 1 {
            thread::sleep(Duration::from_millis(100));
            notes.post("leaving");
            drop(world);
            return notes.post("left");
        } else if world.rank() == 3 {
            notes.wait("left");
        }
        let error = world.barrier().unwrap_err();
        notes.time("noticing the goodbye", notes.since("leaving"), PROMPTLY);
        assert_cause(&error, Left, &[1], "call 1 in group \"world\": rank 1 left");
    });
}

#[test]
fn so_does_a_call_in_a_group_that_never_connected() {
    Scenario::of(3).on_every_link(|world, notes| {
        if world.rank() == 1 {
            return notes.post("leaving");
        }
        let calls: [&dyn Fn(&Communicator) -> _; 4] = [
            &|group| group.barrier(),
            &|group| group.on(&Host).receive(&mut [0u8], 0, 0).map(drop),
            &|group| group.on(&Host).receive_any(&mut [0u8], 0).map(drop),
            &|group| group.on(&Host).send(&vec![0u8; 32 << 20], 0, 0).map(drop),
        ];
        notes.wait("leaving");
        for call in calls {
            let (pair, start) = (world.group("pair", &[1, world.rank()]).unwrap(), Instant::now());
            assert_cause(&call(&pair).unwrap_err(), Left, &[1], "rank 1 left");
            notes.time("noticing the goodbye", start.elapsed(), PROMPTLY);
        }
        checked_sum(&world.group("rest", &[0, 2]).unwrap(), 10).expect("it fails only calls that need it");
    });
}

#[test]
fn a_rank_that_leaves_a_group_stays_in_the_world() {
    Scenario::of(2).on_every_link(|world, _| {
        let group = world.group("pair", &[0, 1]).unwrap();
        if world.rank() == 0 {
            assert_cause(&group.barrier().unwrap_err(), Left, &[1], "call 0 in group \"pair\": rank 1 left");
        }
        drop(group);
        checked_sum(&world, 10).unwrap();
    });
}

#[test]
fn what_was_sent_arrives_though_its_sender_has_gone() {
    Scenario::of(3).on_every_link(|world, notes| {
        let (on, message) = (world.on(&Host), |tag| vec![tag; 100]);
        if world.rank() == 0 {
            (0..6).for_each(|tag| _ = on.send(&message(tag), 1, tag).unwrap());
            time_drop(world, notes, PROMPTLY);
            return notes.post("gone");
        }
        notes.wait("gone");
        if world.rank() == 2 {
            on.send(&message(99), 1, 0).expect("the others can still talk");
            return;
        }
        for (from, tag, value) in (0..6).rev().map(|tag| (0, tag, tag)).chain([(2, 0, 99)]) {
            let mut received = message(u64::MAX);
            on.receive(&mut received, from, tag).unwrap();
            assert_eq!(received, message(value));
        }
        assert_cause(&on.receive(&mut [0], 0, 20).unwrap_err(), Left, &[0], "rank 0 left");
    });
}

#[test]
fn a_receive_from_any_rank_ignores_the_death_of_one_that_left() {
    Scenario::of(3).in_processes(|world, notes| {
        let group = world.group("all", &[0, 1, 2]).unwrap();
        checked_sum(&group, 10).unwrap();
        notes.barrier("summed", &world);
        if world.rank() == 2 {
            drop(group);
            thread::sleep(SLACK);
            notes.die(Some(Signal::KILL));
        }
        world.barrier().expect_err("rank 2 is lost to the world");
        if world.rank() == 1 {
            thread::sleep(SLACK);
            group.on(&Host).send(&[7u8], 0, 0).unwrap();
        } else {
            assert_eq!(group.on(&Host).receive_any(&mut [0u8], 0).unwrap().0, 1);
        }
    });
}

#[test]
fn a_receiver_may_leave_straight_after_an_empty_message_that_was_offered() {
    // More than may wait unmatched.
    const MESSAGES: u64 = 4200;
    Scenario::of(2).on_every_link(|world, _| {
        let on = world.on::<u8, _>(&Host);
        if world.rank() == 0 {
            let sends = Vec::from_iter((0..MESSAGES).map(|_| on.non_blocking().send(Vec::new(), 1, 0)));
            on.non_blocking().send(Vec::new(), 1, 1).wait().unwrap();
            sends.into_iter().for_each(|send| _ = send.wait().unwrap());
        } else {
            on.receive(&mut [], 0, 1).unwrap();
            (0..MESSAGES).for_each(|_| _ = on.receive(&mut [], 0, 0).unwrap());
        }
    });
}

#[test]
fn a_root_that_leaves_at_once_has_still_broadcast() {
    Scenario::of(4).on_every_link(|world, _| {
        let mut values = vec![world.rank() as u64 + 1; 1 << 20];
        world.on(&Host).broadcast(&mut values, 2).unwrap();
        drop(world);
        assert!(values.iter().all(|&value| value == 3));
    });
}

fn a_healthy_drop_waits_at_most_the_liveness_timeout(signal: Signal, has_work: bool) {
    Scenario::of(2).liveness(LIVENESS).in_processes(|world, notes| {
        checked_sum(&world, 10).unwrap();
        notes.barrier("summed", &world);
        if world.rank() == 1 {
            notes.die(Some(signal));
        }
        notes.wait("death");
        let work = has_work.then(|| world.on(&Host).non_blocking().send(vec![0u8; 32 << 20], 1, 0));
        time_drop(world, notes, if signal == Signal::KILL { PROMPTLY } else { LIVENESS + SLACK });
        assert!(work.is_none_or(|work| work.wait().is_err()));
    });
}

#[test]
fn a_drop_does_not_wait_for_a_dead_rank() {
    a_healthy_drop_waits_at_most_the_liveness_timeout(Signal::KILL, true);
}

#[test]
fn a_drop_gives_up_on_a_stopped_rank() {
    a_healthy_drop_waits_at_most_the_liveness_timeout(Signal::STOP, false);
}

#[test]
fn a_drop_gives_up_on_work_that_a_live_rank_never_joins() {
    Scenario::of(2).liveness(LIVENESS).on_every_link(|world, notes| {
        let error = if world.rank() == 0 {
            let work = world.on::<u8, _>(&Host).non_blocking().barrier();
            time_drop(world, notes, LIVENESS + SLACK);
            work.wait().unwrap_err().error
        } else {
            world.on(&Host).receive(&mut [0u8], 0, 0).unwrap_err()
        };
        assert_cause(
            &error,
            Aborted,
            &[0],
            "rank 0 aborted: its communicator was dropped with a call in flight",
        );
    });
}

#[test]
fn a_failed_drop_is_quick_even_with_work_for_a_stopped_rank() {
    Scenario::of(2).in_processes(|world, notes| {
        notes.barrier("connected", &world);
        if world.rank() == 1 {
            notes.die(Some(Signal::STOP));
        }
        notes.wait("death");
        let on = world.on(&Host).non_blocking();
        let (send, barrier) = (on.send(vec![0u8; 32 << 20], 1, 0), on.barrier());
        world.abort("enough");
        time_drop(world, notes, FAILED_DROP);
        assert_eq!(
            [send.wait().unwrap_err().error.kind(), barrier.wait().unwrap_err().error.kind()],
            [Aborted; 2]
        );
    });
}

#[test]
fn a_failed_drop_is_quick_even_with_an_earlier_call_in_flight() {
    // Rank 1 gets through the broadcast and then fails the group, while rank 0 still waits for rank 3.
    Scenario::of(4).on_every_link(|world, notes| {
        let on = world.on(&Host);
        match world.rank() {
            0 => {
                let work = on.non_blocking().broadcast(vec![0u8], 1);
                assert_eq!(on.receive(&mut [0], 1, 0).unwrap_err().kind(), Aborted);
                time_drop(world, notes, FAILED_DROP);
                notes.post("dropped");
                assert_cause(&work.wait().unwrap_err().error, Aborted, &[1], "rank 1 aborted: enough");
            }
            1 => {
                on.broadcast(&mut [1], 1).unwrap();
                world.abort("enough");
            }
            _ => notes.wait("dropped"),
        }
    });
}

#[test]
fn a_thousand_worlds_leave_nothing_behind() {
    Scenario::of(2).in_processes(|world, _| {
        drop(world);
        let rounds = |count| (0..count).for_each(|_| Communicator::from_env().unwrap().barrier().unwrap());
        let start = Usage::now();
        rounds(100);
        let warm = Usage::now();
        rounds(900);
        // A thread that was joined can stay listed for a moment.
        thread::sleep(Duration::from_millis(100));
        let end = Usage::now();
        println!("{warm:?} after 100 rounds, {end:?} after 1000");
        assert_eq!(end.handles(), [start.descriptors, 2, 0]);
        assert!(end.resident_kib < warm.resident_kib + 2048);
    });
}

#[test]
fn a_rank_that_panics_is_said_to_have() {
    for links in [allfold_tests::Links::Memory, allfold_tests::Links::Shm] {
        let _watchdog = allfold_tests::watchdog();
        let mut worlds = links.builder(2).connect_local(2).unwrap();
        let faulty = worlds.pop().unwrap();
        let groups = ["made", "never made"].map(|name| worlds[0].group(name, &[0, 1]).unwrap());
        let panic = move || {
            let (_group, _world) = (faulty.group("made", &[0, 1]).unwrap(), faulty);
            std::panic::resume_unwind(Box::new("as the test intends"))
        };
        std::thread::spawn(panic).join().unwrap_err();
        assert_cause(&worlds[0].barrier().unwrap_err(), Left, &[1], "rank 1 panicked");
        assert_cause(
            &groups[0].on(&Host).receive(&mut [0u8], 1, 0).unwrap_err(),
            Left,
            &[1],
            "rank 1 panicked",
        );
        assert_cause(&groups[1].barrier().unwrap_err(), Left, &[1], "rank 1 panicked");
    }
}
