//! What a program with no `tracing` subscriber is told on standard error.

use std::{thread, time::Duration};

use allfold::{Communicator, ElementType, Host, PlainData, ReduceOp::Sum};
use allfold_tests::{
    Links,
    processes::{Job, as_rank},
    watchdog,
};
use bytemuck::{Pod, Zeroable};

/// Runs `program` in a process of its own, which has `variables`, and gives its warnings.
fn warnings_of(variables: &str, program: impl FnOnce()) -> Vec<String> {
    as_rank(|_| program());
    let (job, _watchdog) = (Job::default(), watchdog());
    let pairs = variables.split_whitespace().map(|pair| pair.split_once('=').unwrap());
    let output = job.command("rank", &[]).envs(pairs).env("ALLFOLD_TEST_PROCESS", "0").output().unwrap();
    let text = String::from_utf8(output.stderr).unwrap();
    assert!(output.status.success(), "{text}");
    text.lines().filter_map(|line| Some(line.strip_prefix("allfold: warning: ")?.to_owned())).collect()
}

#[test]
fn variables_that_are_misspelt_or_disagree_are_named_once() {
    const MPIRUN: &str = "OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2";
    for (variables, expected) in [
        ("ALLFOLD_REPRODUCIBLE=1 ALLFOLD_UNSET= RANK=0 WORLD_SIZE=1", None),
        ("RANK=0 WORLD_SIZE=1 SLURM_PROCID=0 SLURM_NTASKS=8 ENVIRONMENT=BATCH", None),
        (
            "ALLFOLD_REPRODUCABLE=1",
            Some("ALLFOLD_REPRODUCABLE is no setting, and is ignored; the nearest is ALLFOLD_REPRODUCIBLE"),
        ),
        (&format!("RANK=0 WORLD_SIZE=1 {MPIRUN}"), Some("WORLD_SIZE is 1 but OMPI_COMM_WORLD_SIZE is 2")),
        ("WORLD_SIZE=1 PMI_RANK=0 PMI_SIZE=3", Some("WORLD_SIZE is 1 but PMI_SIZE is 3")),
    ] {
        let warnings = warnings_of(variables, || {
            (0..2).for_each(|_| assert_eq!(Communicator::from_env().unwrap().world_size(), 1));
        });
        assert_eq!(warnings.len(), expected.iter().len(), "{variables}: {warnings:?}");
        assert!(expected.is_none_or(|text| warnings[0].contains(text)), "{warnings:?}");
    }
}

#[test]
fn threads_that_race_on_one_group_are_warned_once() {
    let warnings = warnings_of("", || {
        let worlds = Links::Memory.builder(2).connect_local(2).unwrap();
        let sum = |rank: usize| worlds[rank].on(&Host).all_reduce(&mut [1u32], Sum).unwrap();
        thread::scope(|scope| {
            (0..4).for_each(|_| drop(scope.spawn(|| sum(0))));
            while worlds[0].recent_calls().len() < 4 {
                thread::sleep(Duration::from_millis(1));
            }
            (0..4).for_each(|_| assert_eq!(sum(1).bytes_sent, 4));
        });
    });
    assert!(
        matches!(&warnings[..], [only] if only.starts_with("two threads called collectives of group \"world\"")),
        "{warnings:?}"
    );
}

#[test]
fn threads_that_take_turns_are_not() {
    let warnings = warnings_of("", || {
        let worlds = Links::Memory.builder(2).connect_local(2).unwrap();
        let start = |rank: usize| worlds[rank].on(&Host).non_blocking().all_reduce(vec![1u32], Sum);
        let on_new_thread = |_| thread::scope(|scope| scope.spawn(|| start(0)).join().unwrap());
        let works: Vec<_> = (0..4).map(on_new_thread).collect();
        thread::scope(|scope| {
            scope.spawn(|| worlds[0].barrier().unwrap());
            (0..4).for_each(|_| drop(start(1)));
            worlds[1].barrier().unwrap();
        });
        works.into_iter().for_each(|work| assert_eq!(work.wait().unwrap().0, [2]));
    });
    assert_eq!(warnings, [""; 0]);
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Mass(f64, u64);
impl PlainData for Mass {}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Count(u64, f64);
impl PlainData for Count {}

#[test]
fn two_structs_of_one_size_are_both_named() {
    for (case, expected) in [("broadcast", 2), ("message", 1), ("alike", 0)] {
        let warnings = warnings_of(&format!("CASE={case}"), || {
            Links::Memory.run(2, |world| {
                let (masses, counts) = (world.on::<Mass, _>(&Host), world.on::<Count, _>(&Host));
                let bytes = world.on(&Host).as_type(ElementType::Plain(16));
                masses.broadcast(&mut [Mass(1.0, 2)], 0).unwrap();
                masses.send(&[Mass(1.0, 2)], 1 - world.rank(), 0).unwrap();
                masses.receive(&mut [Mass(0.0, 0)], 1 - world.rank(), 0).unwrap();
                for _ in 0..3 {
                    match (&*std::env::var("CASE").unwrap(), world.rank()) {
                        ("broadcast", 0) => masses.broadcast(&mut [Mass(1.0, 2)], 0),
                        ("broadcast", _) => counts.broadcast(&mut [Count(0, 0.0)], 0),
                        ("message", 0) => masses.send(&[Mass(1.0, 2)], 1, 0),
                        ("message", _) => counts.receive(&mut [Count(0, 0.0)], 0, 0),
                        (_, 0) => masses.barrier().and_then(|_| counts.broadcast(&mut [Count(1, 2.0)], 0)),
                        (_, _) => counts.barrier().and_then(|_| bytes.broadcast(&mut [0; 16], 0)),
                    }
                    .unwrap();
                }
            });
        });
        // Both ranks are in one process here, and each warns for itself.
        assert!(warnings.len() <= expected && warnings.is_empty() == (expected == 0), "{case}: {warnings:?}");
        assert!(
            warnings.iter().all(|text| text.contains("::Mass") && text.contains("::Count")),
            "{warnings:?}"
        );
    }
}
