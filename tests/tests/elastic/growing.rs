//! `grow`, without the loop of steps.

use std::{env, thread, time::Duration};

use allfold::{Communicator, ErrorKind};
use allfold_tests::processes::{Job, as_rank, checked_sum};

#[test]
fn a_job_of_one_grows_on_every_link() {
    as_rank(|notes| {
        let mut world = Communicator::builder().growable(true).connect().unwrap();
        let is_first = env::var("RANK").unwrap() == "0";
        assert_eq!(world.newcomers() == 0, is_first);
        notes.post("started");
        while world.world_size() < 4 {
            let before = world.world_size();
            thread::sleep(Duration::from_millis(5));
            world = world.grow(before).unwrap();
            assert_eq!(world.newcomers(), world.world_size() - before);
        }
        assert_eq!((world.global_ranks(), world.rank() == 0), (&[0, 1, 2, 3][..], is_first));
        assert_eq!(world.link_to((world.rank() + 1) % 4), Some(&*env::var("ALLFOLD_TRANSPORT").unwrap()));
        checked_sum(&world, 300_000).unwrap();
        let half = world.split("half", Some(world.rank() % 2), 0).unwrap().unwrap();
        assert!(half.grow(1).unwrap_err().to_string().contains("only a part of the job"));
        checked_sum(&half, 1000).unwrap();
    });
    for link in ["shm", "tls", "quic", "tcp"] {
        let mut job = Job::default();
        for rank in [0, 1, 1, 9] {
            job.start(job.rank(rank, 1, &[]).env("ALLFOLD_TRANSPORT", link));
            job.notes.wait("started");
        }
        job.finish().unwrap();
    }
}

#[test]
fn the_first_members_are_in_the_order_of_their_ranks() {
    as_rank(|_| {
        let world = Communicator::builder().growable(true).connect().unwrap();
        assert_eq!((world.rank().to_string(), world.world_size()), (env::var("RANK").unwrap(), 5));
        checked_sum(&world, 1000).unwrap();
    });
    let mut job = Job::default();
    [3, 0, 4, 2, 1].into_iter().for_each(|rank| job.start(&mut job.rank(rank, 5, &[])));
    job.finish().unwrap();
}

#[test]
fn too_few_to_start_a_job_are_counted() {
    as_rank(|_| {
        let error =
            Communicator::builder().growable(true).timeout(Duration::from_secs(3)).connect().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Setup);
        assert!(
            error.to_string().starts_with("no job is running, and only 1 of 3 processes came"),
            "{error}"
        );
    });
    let mut job = Job::default();
    job.start(&mut job.rank(1, 3, &[]));
    job.finish().unwrap();
}

#[test]
fn an_ordinary_job_cannot_grow() {
    let world = Communicator::local(1).unwrap().remove(0);
    let error = world.grow(1).unwrap_err();
    assert!(error.kind() == ErrorKind::InvalidArgument && error.to_string().contains("can grow"), "{error}");
    world.barrier().unwrap();
}
