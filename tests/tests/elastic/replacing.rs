//! Members that are killed, and those that take their place.

use std::env;

use allfold::{Elastic, ErrorKind};
use allfold_tests::processes::{Job, Model, as_rank, train};
use rustix::process::Signal;

use crate::{WEIGHTS, await_group, builder, finish, member, start};

fn replace_every_first_member(variables: &[(&str, &str)]) {
    as_rank(|notes| member(notes, 2).unwrap());
    let mut job = Job::default();
    (0..3).for_each(|rank| start(&mut job, rank, |it| it.envs(variables.iter().copied())));
    for rank in 0..4 {
        await_group(&job, &[rank, rank + 1, rank + 2]);
        job.signal(rank, Signal::KILL);
        await_group(&job, &[rank + 1, rank + 2]);
        start(&mut job, rank, |it| it.envs(variables.iter().copied()));
    }
    await_group(&job, &[4, 5, 6]);
    finish(job);
}

#[test]
fn every_first_member_is_replaced_at_an_address() {
    for link in ["shm", "tls", "quic", "tcp"] {
        replace_every_first_member(&[("ALLFOLD_TRANSPORT", link)]);
    }
}

#[test]
fn every_first_member_is_replaced_with_a_store() {
    replace_every_first_member(&[("STORE", "1")]);
    replace_every_first_member(&[("STORE", "1"), ("ALLFOLD_SECRET", "a secret of sixteen letters")]);
}

#[test]
fn a_lone_survivor_waits_for_newcomers() {
    as_rank(|notes| member(notes, 2).unwrap());
    let mut job = Job::default();
    (0..3).for_each(|rank| start(&mut job, rank, |it| it));
    await_group(&job, &[0, 1, 2]);
    // Stopped first, so that the second does not die while it passes its state on.
    for signal in [Signal::STOP, Signal::KILL] {
        (0..2).for_each(|number| job.signal(number, signal));
    }
    // As many as would start a job of their own.
    (0..3).for_each(|rank| start(&mut job, rank, |it| it));
    await_group(&job, &[2, 3, 4, 5]);
    assert!(!job.notes.has("group [2]"));
    finish(job);
}

#[test]
fn too_few_give_up_at_the_timeout() {
    as_rank(|notes| {
        let error = member(notes, 3).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Timeout);
        assert_eq!(error.to_string(), "the job has 2 of the 3 ranks needed, and no other came within 8 s");
    });
    let mut job = Job::default();
    (0..3).for_each(|rank| start(&mut job, rank, |it| it.env("ALLFOLD_TIMEOUT", "8")));
    await_group(&job, &[0, 1, 2]);
    job.signal(1, Signal::KILL);
    job.finish().unwrap();
}

#[test]
fn a_frozen_member_is_replaced_and_disturbs_nothing_when_it_wakes() {
    as_rank(|notes| {
        // The first to start has the job's port.
        let mut job = Elastic::connect(builder(notes), 1).unwrap();
        let outcome = train(&mut job, &mut Model::new(WEIGHTS), notes, |_| {});
        if env::var_os("FREEZES").is_some() {
            let error = outcome.unwrap_err();
            assert!(error.to_string().contains("has gone on without rank 0"), "{error}");
            return notes.post("refused");
        }
        outcome.unwrap();
        assert_eq!(job.world().global_ranks(), [1, 2, 3, 4]);
    });
    for variable in ["ADDRESS", "STORE"] {
        let mut job = Job::default();
        let waiting = job.notes.folder().join("waiting");
        let variables = [("ALLFOLD_LIVENESS", "2"), (variable, "1")];
        start(&mut job, 0, |it| it.envs(variables).env("FREEZES", "1").env("ALLFOLD_WAITING_FILE", &waiting));
        job.notes.wait("waiting");
        (1..3).for_each(|rank| start(&mut job, rank, |it| it.envs(variables)));
        await_group(&job, &[0, 1, 2]);
        assert!(!waiting.exists());
        job.signal(0, Signal::STOP);
        start(&mut job, 0, |it| it.envs(variables));
        await_group(&job, &[1, 2, 3]);
        job.signal(0, Signal::CONT);
        job.notes.wait("refused");
        start(&mut job, 0, |it| it.envs(variables));
        await_group(&job, &[1, 2, 3, 4]);
        finish(job);
    }
}

#[test]
fn a_member_that_is_stopped_and_then_killed_counts_as_dead() {
    as_rank(|notes| member(notes, 2).unwrap());
    let mut job = Job::default();
    let start = |job: &mut Job, rank| job.start(job.rank(rank, 2, &[]).env("ALLFOLD_LIVENESS", "3"));
    (0..2).for_each(|rank| start(&mut job, rank));
    await_group(&job, &[0, 1]);
    job.signal(0, Signal::STOP);
    std::thread::sleep(std::time::Duration::from_secs(2));
    job.signal(0, Signal::KILL);
    start(&mut job, 0);
    await_group(&job, &[1, 2]);
    finish(job);
}

#[test]
fn a_loss_ends_the_wait_in_a_group_that_the_lost_rank_is_not_in() {
    as_rank(|notes| {
        let world = builder(notes).growable(true).connect().unwrap();
        world.barrier().unwrap();
        notes.barrier("connected", &world);
        let error = match world.rank() {
            0 => world.group("pair", &[0, 1]).unwrap().barrier().unwrap_err(),
            1 => world.barrier().unwrap_err(),
            _ => notes.die(Some(Signal::KILL)),
        };
        assert_eq!((error.kind(), error.ranks()), (ErrorKind::Lost, &[2][..]));
        assert_eq!(world.grow(2).unwrap().global_ranks(), [0, 1]);
    });
    let mut job = Job::default();
    (0..3).for_each(|rank| start(&mut job, rank, |it| it));
    job.finish().unwrap();
}
