//! Going on without the ranks that are lost. The simulation has split networks and unlucky timings.

use std::{thread, time::Duration};

use allfold::{
    Communicator,
    ErrorKind::{Aborted, InvalidArgument, Lost, Timeout},
    Host,
};
use allfold_tests::{
    Links,
    processes::{Scenario, Usage, assert_cause, checked_sum},
};
use rustix::process::Signal;

#[allow(dead_code, reason = "its `main` is not used")]
#[path = "../../../crates/facade/examples/survive_a_loss.rs"]
mod example;

const LIVENESS: Duration = Duration::from_secs(2);

/// Shrinks `group`, and checks that it works with exactly these `members`.
#[track_caller]
fn shrink_to(group: &Communicator, members: &[usize]) -> Communicator {
    let next = group.shrink(members.len()).unwrap();
    assert_eq!(next.global_ranks(), members);
    assert_eq!(members[next.rank()], group.global_ranks()[group.rank()]);
    [1, 300_000].into_iter().for_each(|count| checked_sum(&next, count).unwrap());
    next
}

fn sum_until_failure(group: &Communicator) -> allfold::Error {
    [1, 300_000].into_iter().cycle().find_map(|count| checked_sum(group, count).err()).unwrap()
}

#[test]
fn survivors_go_on_without_rank_0_and_then_without_another() {
    Scenario::of(4).in_processes(|mut world, notes| {
        let rank = world.rank();
        for (victim, members) in [(0, &[1, 2, 3][..]), (2, &[1, 3])] {
            notes.barrier_among(&format!("before {victim}"), rank, world.global_ranks().to_vec());
            let error = thread::scope(|scope| {
                if rank == victim {
                    scope.spawn(|| {
                        thread::sleep(Duration::from_millis(50));
                        notes.die(Some(Signal::KILL))
                    });
                }
                sum_until_failure(&world)
            });
            assert_eq!((error.kind(), error.ranks()), (Lost, &[victim][..]));
            world = shrink_to(&world, members);
        }
        let reversed = world.split("reversed", Some(0), 1 - world.rank()).unwrap().unwrap();
        assert_eq!(reversed.global_ranks(), [3, 1]);
        checked_sum(&reversed, 10).unwrap();
    });
}

#[test]
fn a_rank_that_stops_while_the_others_shrink_is_left_out_too() {
    Scenario::of(4).liveness(LIVENESS).in_processes(|world, notes| {
        notes.barrier("connected", &world);
        if world.rank() == 3 {
            notes.die(Some(Signal::KILL));
        }
        sum_until_failure(&world);
        notes.barrier_among("failed", world.rank(), 0..3);
        if world.rank() == 0 {
            notes.die(Some(Signal::STOP));
        }
        shrink_to(&world, &[1, 2]);
    });
}

#[test]
fn too_few_survivors_all_fail() {
    Scenario::of(4).on_every_link(|world, _| {
        if world.rank() % 2 == 0 {
            world.barrier().unwrap_err();
            let error = world.shrink(3).unwrap_err();
            assert!(error.kind() == Lost && error.to_string().ends_with("of the 3 ranks needed"), "{error}");
        }
    });
}

#[test]
fn a_survivor_that_gave_up_first_is_not_blamed() {
    Scenario::of(3).in_processes(|world, notes| {
        notes.barrier("connected", &world);
        if world.rank() == 0 {
            notes.die(Some(Signal::KILL));
        }
        sum_until_failure(&world);
        let give_up = |rank| (world.rank() == rank).then(|| world.shrink(3).unwrap_err());
        let first = give_up(1);
        notes.barrier_among("given up", world.rank(), 1..3);
        let error = first.or_else(|| give_up(2)).unwrap();
        assert_eq!((error.kind(), error.ranks()), (Lost, &[0][..]), "{error}");
        assert!(error.to_string().ends_with("rank 0 would leave 2 of the 3 ranks needed"), "{error}");
    });
}

#[test]
fn all_ranks_go_on_after_an_abort_with_calls_in_flight() {
    Scenario::of(3).on_every_link(|world, notes| {
        let (on, next_rank) = (world.on(&Host).non_blocking(), (world.rank() + 1) % 3);
        let unmatched = [on.send(vec![7u32], next_rank, 0), on.send(vec![7; 4 << 20], next_rank, 0)];
        notes.barrier("sent", &world);
        // Shrinking a healthy group aborts it.
        let next = shrink_to(&world, &[0, 1, 2]);
        let [_, large] = unmatched.map(|work| work.wait());
        assert_eq!(large.unwrap_err().error.kind(), Aborted);
        assert_eq!(world.barrier().unwrap_err().kind(), Aborted);

        let (on, mut message) = (next.on(&Host), [0u32]);
        on.send(&[8], next_rank, 0).unwrap();
        on.receive(&mut message, (world.rank() + 2) % 3, 0).unwrap();
        assert_eq!(message, [8], "the old group's message is not delivered");
    });
}

#[test]
fn a_rank_that_made_the_group_time_out_is_left_behind_and_told() {
    Scenario::of(3).liveness(LIVENESS).on_every_link(|world, notes| {
        notes.barrier("connected", &world);
        if world.rank() == 1 {
            notes.wait("shrunk");
            assert_eq!(world.barrier().unwrap_err().kind(), Timeout);
            return assert_cause(&world.shrink(1).unwrap_err(), Lost, &[1], "has gone on without rank 1");
        }
        let error = world.on::<u8, _>(&Host).timeout(Duration::from_millis(300)).barrier().unwrap_err();
        assert!(error.kind() == Timeout && error.ranks().contains(&1), "{error}");
        shrink_to(&world, &[0, 2]);
        notes.post("shrunk");
    });
}

#[test]
fn a_subgroup_shrinks_without_a_rank_that_never_made_it() {
    Scenario::of(3).on_every_link(|world, _| {
        if world.rank() != 1 {
            shrink_to(&world.group("backwards", &[2, 1, 0]).unwrap(), &[2, 0]);
        }
    });
}

#[test]
fn bad_calls_are_refused() {
    Links::Memory.run(2, |world| {
        assert_cause(&world.shrink(0).unwrap_err(), InvalidArgument, &[], "min_ranks is at least 1");
        let limit = format!("min_ranks is at most the group's size, {}, not 99", world.world_size());
        assert_cause(&world.shrink(99).unwrap_err(), InvalidArgument, &[], &limit);
        shrink_to(world, &[0, 1]);
        assert_cause(&world.shrink(1).unwrap_err(), InvalidArgument, &[], "has been shrunk already");
    });
}

#[test]
fn the_frames_of_failed_groups_are_freed() {
    Scenario::of(2).in_processes(|world, notes| {
        let round = |number: usize| {
            let group = world.group("stale", &[0, 1]).unwrap();
            // They wait in the link until rank 1 has dropped their group.
            for tag in (0..8).filter(|_| world.rank() == 0) {
                group.on(&Host).send(&[1u8; 16 << 10], 1, tag).unwrap();
            }
            notes.barrier(&format!("sent {number}"), &world);
            let next = group.shrink(2).unwrap();
            drop(group);
            next.barrier().unwrap();
        };
        (0..40).for_each(round);
        let before = Usage::now().resident_kib;
        (40..200).for_each(round);
        let growth = Usage::now().resident_kib.saturating_sub(before);
        assert!(growth < 8 << 10, "20 MiB of stale frames took {growth} KiB");
    });
}

#[test]
fn the_example_loses_a_rank_and_still_learns_the_model() {
    Scenario::of(3).in_processes(|world, notes| {
        let rank = world.rank();
        let alone = example::train(Communicator::local(1).unwrap().remove(0), |_| {}).unwrap();
        let model = example::train(world, |step| {
            if (rank, step) == (0, 20) {
                notes.die(Some(Signal::KILL));
            }
        });
        let model = model.unwrap();
        assert!(notes.has("death"));
        for ((weight, alone), truth) in model.iter().zip(alone).zip(example::TRUTH) {
            assert!((weight - alone).abs() < 1e-12 && (weight - truth).abs() < 1e-3, "{model:?}");
        }
    });
}
