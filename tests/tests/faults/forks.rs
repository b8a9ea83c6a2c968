//! Ranks that fork, as data loaders do.

#![allow(unsafe_code)]

use std::{
    thread,
    time::{Duration, Instant},
};

use allfold::Host;
use allfold_tests::processes::{Scenario, checked_sum};
use rustix::process::{Pid, Signal, WaitOptions, waitpid};

use crate::losses::assert_lost;

/// Gives the parent the child's id, and the child nothing.
fn fork() -> Option<Pid> {
    // SAFETY: the children only allocate, which the C library makes safe, sleep and drop.
    let pid = unsafe { libc::fork() };
    assert!(pid >= 0);
    Pid::from_raw(pid)
}

fn end_child() -> ! {
    // SAFETY: it runs none of the handlers that the child copied from its parent.
    unsafe { libc::_exit(0) }
}

#[test]
fn a_child_that_drops_the_communicator_and_exits_changes_nothing() {
    Scenario::of(2).in_processes(|world, _| {
        for _ in 0..5 {
            checked_sum(&world, 100_000).unwrap();
            let group = world.group("busy", &[1, 0]).unwrap();
            let work = group.on(&Host).non_blocking().broadcast(vec![world.rank() as u64; 1 << 20], 0);
            let Some(child) = fork() else {
                drop((work, group, world));
                end_child();
            };
            let (_, status) = waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap();
            assert_eq!(status.exit_status(), Some(0));
            assert!(work.wait().unwrap().0.iter().all(|&value| value == 1));
        }
        // Long enough for a false alarm to show.
        thread::sleep(Duration::from_millis(500));
        checked_sum(&world, 100_000).unwrap();
    });
}

#[test]
fn a_child_neither_frees_nor_takes_its_parents_shared_buffers() {
    Scenario::of(1).over_shared_memory(|world, _| {
        let mut buffer = world.allocate::<u8>(10_000).unwrap();
        buffer.fill(1);
        let Some(child) = fork() else {
            drop(buffer);
            let mut own = world.allocate::<u8>(30_000).unwrap();
            own.fill(2);
            end_child();
        };
        waitpid(Some(child), WaitOptions::empty()).unwrap();
        assert!(*buffer == [1; 10_000] && *world.allocate::<u8>(30_000).unwrap() == [0; 30_000]);
    });
}

#[test]
fn a_child_cannot_write_to_a_buffer_that_its_parent_makes_later() {
    Scenario::of(1).over_shared_memory(|world, notes| {
        let mut buffer = world.allocate::<u8>(10_000).unwrap();
        let Some(child) = fork() else {
            notes.wait("replaced");
            buffer.fill(1);
            end_child();
        };
        drop(buffer);
        let later = world.allocate::<u8>(10_000).unwrap();
        notes.post("replaced");
        waitpid(Some(child), WaitOptions::empty()).unwrap();
        assert!(*later == [0; 10_000]);
    });
}

#[test]
fn a_death_is_noticed_while_a_child_holds_the_sockets() {
    Scenario::of(2).in_processes(|world, notes| {
        checked_sum(&world, 100_000).unwrap();
        notes.barrier("summed", &world);
        if world.rank() == 1 {
            if fork().is_some() {
                notes.die(Some(Signal::KILL));
            }
            let start = Instant::now();
            while notes.folder().exists() && start.elapsed() < Duration::from_secs(60) {
                thread::sleep(Duration::from_millis(50));
            }
            end_child();
        }
        let error = world.barrier().unwrap_err();
        notes.time("noticing the exit", notes.since("death"), Duration::from_secs(1));
        assert_lost(&error, notes, 1, "exited without a goodbye");
    });
}
