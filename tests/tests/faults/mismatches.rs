//! Ranks that make different calls.

use allfold::{
    Algorithm, Collective, Communicator, DeviceCollective, Error,
    ErrorKind::Mismatch,
    Host,
    ReduceOp::{Max, Sum},
    Result,
};
use allfold_tests::processes::{Scenario, assert_cause, checked_sum};

type Call = fn(&Communicator) -> Result<()>;

fn floats(group: &Communicator) -> DeviceCollective<'_, f32, Host> {
    group.on(&Host)
}

fn sum(on: DeviceCollective<f32, Host>, count: usize) -> Result<()> {
    on.all_reduce(&mut vec![1.0; count], Sum).map(drop)
}

fn broadcast(group: &Communicator, root: usize) -> Result<()> {
    floats(group).broadcast(&mut [1.0; 4], root).map(drop)
}

/// A new group of all ranks, since one that failed stays failed.
fn fresh(world: &Communicator) -> Communicator {
    world.group("trial", world.global_ranks()).unwrap()
}

/// The error of a call or, if this rank got through it, of the next.
fn this_or_next(group: &Communicator, outcome: Result<()>) -> Error {
    outcome.and_then(|()| group.barrier()).unwrap_err()
}

#[test]
fn the_error_shows_both_calls_and_the_group_stays_failed() {
    Scenario::of(2).on_every_link(|world, _| {
        (0..12).for_each(|_| world.barrier().unwrap());
        let error = sum(floats(&world), 4 - world.rank()).unwrap_err();
        let text = "call 12 in group \"world\": rank 0 called all_reduce(f32, 4, sum) but rank 1 called \
                    all_reduce(f32, 3, sum)";
        assert_eq!((error.kind(), error.ranks(), &*error.to_string()), (Mismatch, &[0, 1][..], text));

        let on = floats(&world);
        let later = [
            world.barrier().unwrap_err(),
            on.send(&[1.0], 1 - world.rank(), 0).unwrap_err(),
            on.receive(&mut [0.0], 1 - world.rank(), 0).unwrap_err(),
            on.non_blocking().all_reduce(vec![1.0], Sum).wait().unwrap_err().error,
            world.split("part", Some(0), 0).unwrap_err(),
        ];
        later.iter().for_each(|error| assert_cause(error, Mismatch, &[0, 1], text));
    });
}

#[test]
fn two_ranks_that_differ_in_anything_both_fail_in_that_call() {
    let cases: [(Call, &str, &str); 11] = [
        (
            |g| sum(floats(g), [1, 1 << 22][g.rank()]),
            "all_reduce(f32, 1, sum)",
            "all_reduce(f32, 4194304, sum)",
        ),
        (|g| sum(floats(g), g.rank()), "all_reduce(f32, 0, sum)", "all_reduce(f32, 1, sum)"),
        (
            |g| {
                if g.rank() == 0 {
                    sum(floats(g), 4)
                } else {
                    g.on(&Host).all_reduce(&mut [1i32; 4], Sum).map(drop)
                }
            },
            "all_reduce(f32, 4, sum)",
            "all_reduce(i32, 4, sum)",
        ),
        (
            |g| floats(g).all_reduce(&mut [1.0; 4], [Sum, Max][g.rank()]).map(drop),
            "all_reduce(f32, 4, sum)",
            "all_reduce(f32, 4, max)",
        ),
        (|g| broadcast(g, g.rank()), "broadcast(f32, 4, root 0)", "broadcast(f32, 4, root 1)"),
        (|g| broadcast(g, 1 - g.rank()), "broadcast(f32, 4, root 1)", "broadcast(f32, 4, root 0)"),
        (
            |g| floats(g).reduce(&mut vec![1.0; 1 << 22], Sum, 1 - g.rank()).map(drop),
            "reduce(f32, 4194304, sum, root 1)",
            "reduce(f32, 4194304, sum, root 0)",
        ),
        (
            |g| sum(floats(g).algorithm([Algorithm::Ring, Algorithm::Tree][g.rank()]), 4),
            "all_reduce(f32, 4, sum) by ring",
            "all_reduce(f32, 4, sum) by tree",
        ),
        (
            |g| sum(floats(g).reproducible(g.rank() == 1), 4),
            "all_reduce(f32, 4, sum) with reproducible mode off",
            "all_reduce(f32, 4, sum) with reproducible mode on",
        ),
        (
            |g| floats(g).all_gather_v(&mut [1.0; 4], &[[1, 3], [3, 1]][g.rank()]).map(drop),
            "all_gather_v(f32, 4)",
            "all_gather_v(f32, 4) with other block counts, channels, segment size or hosts",
        ),
        (
            |g| if g.rank() == 0 { g.barrier() } else { g.split("part", None, 0).map(drop) },
            "barrier()",
            "split()",
        ),
    ];
    Scenario::of(2).on_every_link(|world, _| {
        for (call, first, second) in cases {
            let text = format!("call 0 in group \"trial\": rank 0 called {first} but rank 1 called {second}");
            assert_cause(&call(&fresh(&world)).expect_err(&text), Mismatch, &[0, 1], &text);
            checked_sum(&world, 5).expect("other groups go on");
        }
    });
}

#[test]
fn calls_in_another_order_are_told_by_number() {
    Scenario::of(2).on_every_link(|world, _| {
        world.barrier().unwrap();
        let on = floats(&world).non_blocking();
        let mut calls: [&dyn Fn() -> _; 2] =
            [&|| on.all_reduce(vec![1.0; 4], Sum), &|| on.broadcast(vec![1.0; 4], 0)];
        calls.rotate_left(world.rank());
        for work in calls.map(|call| call()) {
            let text = "call 1 in group \"world\": rank 0 called all_reduce(f32, 4, sum) but rank 1 called \
                        broadcast(f32, 4, root 0)";
            assert_cause(&work.wait().unwrap_err().error, Mismatch, &[0, 1], text);
        }
    });
}

#[test]
fn one_rank_in_any_other_collective_fails_all() {
    use Collective::*;
    const SIZE: usize = 5;
    let collectives =
        [AllReduce, Reduce, ReduceScatter, Broadcast, AllGather, Gather, Scatter, AllToAll, Barrier];
    let call = |group: &Communicator, collective, block: usize| {
        let (on, whole) = (floats(group), &mut vec![1.0; SIZE * block][..]);
        let rooted = if group.rank() == 2 { whole.len() } else { block };
        match collective {
            AllReduce => on.all_reduce(whole, Sum).map(drop),
            Reduce => on.reduce(whole, Sum, 2).map(drop),
            ReduceScatter => on.reduce_scatter(whole, Sum).map(drop),
            Broadcast => on.broadcast(whole, 2).map(drop),
            AllGather => on.all_gather(whole).map(drop),
            Gather => on.gather(&mut whole[..rooted], 2).map(drop),
            Scatter => on.scatter(&mut whole[..rooted], 2).map(drop),
            AllToAll => on.all_to_all(whole).map(drop),
            _ => group.barrier(),
        }
    };
    Scenario::of(SIZE).on_every_link(|world, _| {
        let pairs = collectives.iter().flat_map(|&usual| collectives.map(|odd| (usual, odd)));
        for (trial, (usual, odd)) in pairs.filter(|(usual, odd)| usual != odd).enumerate() {
            let (group, odd_rank, block) = (fresh(&world), trial % SIZE, [0, 1, 50_000][trial % 3]);
            let own = if world.rank() == odd_rank { odd } else { usual };
            let error = this_or_next(&group, call(&group, own, block));
            assert!(
                error.kind() == Mismatch && error.ranks().contains(&odd_rank),
                "{usual}, {odd}: {error:?}"
            );
            for &rank in error.ranks() {
                let name = if rank == odd_rank { odd } else { usual }.to_string().replace('-', "_");
                assert!(error.to_string().contains(&format!("rank {rank} called {name}(")), "{error}");
            }
            assert!(error.to_string().starts_with("call 0 in group \"trial\": "), "{error}");
        }
    });
}

#[test]
fn a_count_that_one_pair_knows_is_checked_by_its_receiver() {
    Scenario::of(3).on_every_link(|world, _| {
        // Rank 2 expects this many elements from rank 0, which sends it one.
        for expected in [0, 2] {
            let group = fresh(&world);
            let counts = [if world.rank() == 2 { expected } else { 1 }, 1, 1];
            let mut output = vec![0.0; counts.iter().sum()];
            let outcome = floats(&group).all_to_all_v_into(&[1.0; 3], &mut output, &[1; 3], &counts);
            assert!(world.rank() != 2 || outcome.is_err());
            let text =
                format!("rank 0 called all_to_all(f32, 1) but rank 2 called all_to_all(f32, {expected})");
            assert_cause(&this_or_next(&group, outcome.map(drop)), Mismatch, &[0, 2], &text);
        }
    });
}

#[test]
fn a_receive_that_differs_from_its_send_fails_all() {
    Scenario::of(3).on_every_link(|world, _| {
        for count in [4, 1 << 22] {
            let group = fresh(&world);
            let outcome = match world.rank() {
                0 => floats(&group).send(&vec![1.0; count], 1, 7).map(drop),
                1 => group.on(&Host).receive(&mut [0i32; 4], 0, 7).map(drop),
                _ => Ok(()),
            };
            let text = format!(
                "rank 0 called send(f32, {count}, to rank 1, tag 7) but rank 1 called receive(i32, 4, from \
                 rank 0, tag 7)"
            );
            assert_cause(&this_or_next(&group, outcome), Mismatch, &[0, 1], &text);
        }
    });
}
