//! Groups within a world.

use std::thread;

use allfold::{Algorithm, Communicator, Host, ReduceOp};
use allfold_tests::{Links, Suite};

use crate::{messages::message, own_transport::run_on_pipes};

/// Checks who is in `group` and in which order, by what it says and by what it does.
#[track_caller]
fn assert_members(group: &Communicator, world: &Communicator, members: &[usize]) {
    assert_eq!((group.global_ranks(), group.world_size()), (members, members.len()));
    assert_eq!(members[group.rank()], world.rank());
    let mut gathered = vec![u64::MAX; members.len()];
    group.on(&Host).all_gather_into(&[world.rank() as u64], &mut gathered).unwrap();
    assert!(gathered.into_iter().eq(members.iter().map(|&rank| rank as u64)));
}

#[test]
fn a_split_orders_each_colour_by_key_and_then_by_rank() {
    for links in Links::ALL {
        links.run(7, |world| {
            let colour =
                [Some(0), Some(usize::MAX), None, Some(0), Some(usize::MAX), Some(0), Some(3)][world.rank()];
            let key = [9, 1, 0, 2, 1, 2, 0][world.rank()];
            let group = world.split("part", colour, key).unwrap();
            assert_eq!(group.is_some(), colour.is_some());
            if let Some(group) = group {
                let members: [&[usize]; 3] = [&[3, 5, 0], &[1, 4], &[6]];
                assert_members(
                    &group,
                    world,
                    members.iter().find(|list| list.contains(&world.rank())).unwrap(),
                );
                assert_eq!((group.name(), world.name()), ("part", "world"));
            }
            world.barrier().unwrap();
        });
    }
}

#[test]
fn a_listed_group_involves_only_its_members() {
    for links in Links::ALL {
        links.run(5, |world| {
            if [4, 0, 1].contains(&world.rank()) {
                assert_members(&world.group("three", &[4, 0, 1]).unwrap(), world, &[4, 0, 1]);
            }
        });
    }
}

#[test]
fn groups_nest_and_outlive_their_parents() {
    Links::Mixed.run(8, |world| {
        let half = world.split("half", Some(world.rank() % 2), 8 - world.rank()).unwrap().unwrap();
        let pair = half.group("pair", if half.rank() < 2 { &[1, 0] } else { &[3, 2] }).unwrap();
        let again = pair.split("again", Some(0), 0).unwrap().unwrap();
        drop((half, pair));
        let first = world.rank() & !2;
        assert_members(&again, world, &[first, first + 2]);
    });
}

#[test]
fn a_group_conforms_with_its_ranks_in_another_order() {
    Links::Mixed.run(6, |world| {
        if world.rank() != 2 {
            let suite = Suite { long_count: 601, ..Suite::default() };
            suite.run(&world.group("shuffled", &[5, 0, 4, 1, 3]).unwrap(), &Host).unwrap();
        }
    });
}

#[test]
fn making_a_listed_group_sends_nothing() {
    let frames =
        run_on_pipes(3, |world| (0..200).for_each(|_| drop(world.group("same", &[0, 1, 2]).unwrap())));
    assert_eq!(frames, 0);
}

#[test]
fn groups_with_one_name_and_list_stay_apart_and_run_independently() {
    for links in Links::ALL {
        links.run(3, |world| {
            let groups: Vec<_> = (0..200).map(|_| world.group("same", &[0, 1, 2]).unwrap()).collect();
            let mut numbers: Vec<usize> = (0..200).collect();
            numbers.rotate_left(70 * world.rank());
            let start = |number: usize| {
                let shares = vec![(number as u32) << world.rank(); 3];
                (number as u32, groups[number].on(&Host).non_blocking().all_reduce(shares, ReduceOp::Sum))
            };
            for (number, work) in Vec::from_iter(numbers.into_iter().map(start)) {
                assert_eq!(work.wait().unwrap().0, [7 * number; 3]);
            }
        });
    }
}

#[test]
fn threads_call_on_different_groups_at_once() {
    for links in Links::ALL {
        links.run_narrow(3, |world| {
            thread::scope(|scope| {
                for seed in 0..4 {
                    let group = world.group("thread", &[0, 1, 2]).unwrap();
                    let suite = Suite { seed, long_count: 300, ..Suite::default() };
                    scope.spawn(move || suite.check_all(&group, &Host, &suite.random_cases(3, 60)).unwrap());
                }
            });
        });
    }
}

#[test]
fn one_groups_unread_messages_do_not_block_anothers() {
    let check = |world: &Communicator, len: usize| {
        let [idle, busy] = ["idle", "busy"].map(|name| world.group(name, &[0, 1]).unwrap());
        let on_idle = idle.on(&Host).algorithm(Algorithm::Direct).non_blocking();
        let start = || {
            let own = |words: &[u64], len| if world.rank() == 0 { message(words, len) } else { vec![7; len] };
            let pass = |tag| match world.rank() {
                0 => on_idle.send(own(&[tag], 1000), 1, tag),
                _ => on_idle.receive(own(&[tag], 1000), 0, tag),
            };
            (on_idle.broadcast(own(&[], len), 0), Vec::from_iter((0..100).map(pass)))
        };
        let early = (world.rank() == 0).then(start);
        for _ in 0..50 {
            let mut sums = vec![1u32; 1000];
            busy.on(&Host).all_reduce(&mut sums, ReduceOp::Sum).unwrap();
            assert_eq!(sums, [2; 1000]);
        }
        let (broadcast, messages) = early.unwrap_or_else(start);
        assert!(broadcast.wait().unwrap().0 == message(&[], len));
        for (work, tag) in messages.into_iter().zip(0..) {
            assert!(work.wait().unwrap().0 == message(&[tag], 1000));
        }
    };
    for links in [Links::Memory, Links::Shm, Links::Tls, Links::Quic, Links::Tcp] {
        links.run(2, |world| check(world, 6 << 20));
        links.run_narrow(2, |world| check(world, 10_000));
    }
}
