//! Ranks that are killed, exit or are stopped.

use std::{env, process, thread, time::Duration};

use allfold::{
    Communicator, Error,
    ErrorKind::{Lost, Setup},
    Host,
};
use allfold_tests::processes::{Job, Notes, Scenario, as_rank, assert_cause, checked_sum, retry_if_slow};
use rustix::process::{Pid, Signal, getpid, kill_process};

const LIVENESS: Duration = Duration::from_secs(2);

/// Sums until `victim` dies, which it does in the middle of a call.
fn sum_until_death(world: &Communicator, notes: &Notes, victim: usize, signal: Option<Signal>) -> Error {
    world.barrier().unwrap();
    notes.barrier("connected", world);
    thread::scope(|scope| {
        if world.rank() == victim {
            scope.spawn(|| {
                thread::sleep(Duration::from_millis(100));
                notes.die(signal)
            });
        }
        [1, 300_000].into_iter().cycle().find_map(|count| checked_sum(world, count).err()).unwrap()
    })
}

/// Asserts that `error` reads `rank 2 (127.0.0.1, pid 411) {ending}`.
#[track_caller]
pub fn assert_lost(error: &Error, notes: &Notes, victim: usize, ending: &str) {
    assert_cause(error, Lost, &[victim], &format!(", pid {}) {ending}", notes.read("pid")));
    assert!(error.to_string().contains(&format!("group \"world\": rank {victim} (127.")), "{error}");
}

fn an_exit_is_noticed_within_a_second(victim: usize, signal: Option<Signal>) {
    Scenario::of(3).in_processes(|world, notes| {
        let error = sum_until_death(&world, notes, victim, signal);
        notes.time("noticing the exit", notes.since("death"), Duration::from_secs(1));
        assert_lost(&error, notes, victim, "exited without a goodbye");

        let survivors: Vec<_> = (0..3).filter(|&rank| rank != victim).collect();
        checked_sum(&world.group("survivors", &survivors).unwrap(), 300_000).unwrap();
        assert_eq!(world.group("all", &[0, 1, 2]).unwrap().barrier().unwrap_err().ranks(), [victim]);
    });
}

#[test]
fn both_others_name_a_killed_rank() {
    an_exit_is_noticed_within_a_second(2, Some(Signal::KILL));
}

#[test]
fn both_others_name_a_killed_rank_0() {
    an_exit_is_noticed_within_a_second(0, Some(Signal::KILL));
}

#[test]
fn both_others_name_a_rank_that_exits_without_dropping_its_communicator() {
    an_exit_is_noticed_within_a_second(1, None);
}

#[test]
fn both_others_name_a_stopped_rank() {
    Scenario::of(3).liveness(LIVENESS).in_processes(|world, notes| {
        let error = sum_until_death(&world, notes, 2, Some(Signal::STOP));
        let waited = notes.since("death");
        notes.time("noticing the silence", waited, LIVENESS + Duration::from_secs(1));
        assert!(waited > LIVENESS / 2, "lost after {waited:?}");
        assert_lost(&error, notes, 2, "has been silent for 2 s");
    });
}

#[test]
fn a_death_ends_sends_receives_and_calls_that_come_later() {
    Scenario::of(4).in_processes(|world, notes| {
        let on = world.on(&Host);
        notes.barrier("connected", &world);
        let error = match world.rank() {
            0 => on.send(&vec![0u8; 32 << 20], 3, 0).unwrap_err(),
            1 => on.non_blocking().receive_any(vec![0], 0).wait().unwrap_err().error,
            2 => {
                notes.wait("noticed");
                world.barrier().unwrap_err()
            }
            _ => notes.die(Some(Signal::KILL)),
        };
        notes.post("noticed");
        assert_lost(&error, notes, 3, "exited without a goodbye");
    });
}

/// Stops this process, which is `rank`, until another calls [`resume`].
fn stop(notes: &Notes, rank: usize) {
    notes.write(&format!("pid {rank}"), process::id());
    kill_process(getpid(), Signal::STOP).unwrap();
    // The signal goes to another thread, so this one can run on for a moment.
    notes.wait(&format!("resuming {rank}"));
}

fn resume(notes: &Notes, rank: usize) {
    let pid = Pid::from_raw(notes.read(&format!("pid {rank}")).parse().unwrap()).unwrap();
    notes.post(&format!("resuming {rank}"));
    kill_process(pid, Signal::CONT).unwrap();
}

#[test]
fn a_rank_that_comes_back_too_late_is_told_that_it_was_the_one_lost() {
    Scenario::of(3).liveness(LIVENESS).in_processes(|world, notes| {
        notes.barrier("connected", &world);
        if world.rank() == 2 {
            stop(notes, 2);
        }
        let error = world.barrier().and_then(|()| world.barrier()).unwrap_err();
        if world.rank() == 0 {
            resume(notes, 2);
        }
        notes.barrier("failed", &world);
        match error.ranks() {
            &[other] if world.rank() == 2 && other != 2 => {
                assert_cause(&error, Lost, &[other], "gave up on this rank, which had been silent for 2 s")
            }
            _ => assert_cause(&error, Lost, &[2], "has been silent for 2 s"),
        }
    });
}

#[test]
fn a_job_that_is_stopped_as_a_whole_goes_on() {
    Scenario::of(3).liveness(LIVENESS).in_processes(|world, notes| {
        // Rank 0 stands in for the terminal, which stops and continues the other two.
        let (rank, pair) =
            (world.rank(), world.split("pair", Some(world.rank().min(1)), 0).unwrap().unwrap());
        drop(world);
        if rank == 0 {
            drop(pair);
            notes.barrier_among("ready", rank, 0..3);
            thread::sleep(2 * LIVENESS);
            return (1..3).for_each(|rank| resume(notes, rank));
        }
        notes.barrier_among("ready", rank, 0..3);
        stop(notes, rank);
        checked_sum(&pair, 1000).unwrap();
    });
}

#[test]
fn a_rank_that_reports_a_silence_and_exits_is_not_taken_for_the_cause() {
    as_rank(|notes| {
        // Only rank 0 finds the silence by itself.
        let rank = env::var("RANK").unwrap();
        let liveness = if rank == "0" { LIVENESS } else { 30 * LIVENESS };
        let world = Communicator::builder().liveness(liveness).connect().unwrap();
        notes.barrier("connected", &world);
        match world.rank() {
            1 => notes.wait("death"),
            2 => stop(notes, 2),
            _ => {}
        }
        let error = world.barrier().and_then(|()| world.barrier()).unwrap_err();
        match world.rank() {
            2 => assert!(error.to_string().ends_with("this rank, which had been silent for 2 s"), "{error}"),
            _ => assert_cause(&error, Lost, &[2], "has been silent for 2 s"),
        }
        match world.rank() {
            0 => notes.die(None),
            1 => resume(notes, 2),
            _ => {}
        }
    });
    for transport in ["shm", "tls", "quic", "tcp"] {
        let mut job = Job::default();
        (0..3).for_each(|rank| job.start(job.rank(rank, 3, &[]).env("ALLFOLD_TRANSPORT", transport)));
        job.finish().unwrap();
    }
}

#[test]
fn a_rank_that_is_killed_during_set_up_is_noticed() {
    as_rank(|notes| {
        let rank = env::var("RANK").unwrap();
        notes.barrier_among("started", rank.parse().unwrap(), 0..3);
        thread::scope(|scope| {
            if rank == env::var("VICTIM").unwrap() {
                scope.spawn(|| {
                    thread::sleep(LIVENESS);
                    notes.die(Some(Signal::KILL))
                });
            }
            let error = Communicator::from_env().unwrap_err();
            notes.time("noticing the exit", notes.since("death"), Duration::from_secs(1));
            assert_eq!(error.kind(), Setup);
            let ending = format!("pid {}) exited without a goodbye", notes.read("pid"));
            assert!(error.to_string().contains(&ending), "{error}");
        });
    });
    for victim in ["0", "2"] {
        retry_if_slow(|| {
            // Rank 3 never comes.
            let mut job = Job::default();
            (0..3).for_each(|rank| job.start(job.rank(rank, 4, &[]).env("VICTIM", victim)));
            job.finish()
        });
    }
}
