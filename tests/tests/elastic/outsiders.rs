//! Processes that come to a running job and do not belong in it.

use std::{env, time::Duration};

use allfold::{Communicator, Elastic};
use allfold_tests::processes::{Job, Model, as_rank, as_role, train};

use crate::{WEIGHTS, await_group, builder, finish, member, start};

const SECRET: &str = "the secret of this job, and of no other";

#[test]
fn each_is_told_why_it_is_refused_and_the_job_goes_on() {
    as_rank(|notes| member(notes, 2).unwrap());
    as_role("outsider", |notes| {
        let (case, builder) = (env::var("CASE").unwrap(), builder(notes));
        let run = |builder, min_ranks: usize, weights| {
            train(&mut Elastic::connect(builder, min_ranks)?, &mut Model::new(weights), notes, |_| {})
        };
        let outcome = match &*case {
            "secret" => run(builder.secret("the secret of another job, of 32 bytes"), 2, WEIGHTS),
            "settings" => run(builder.reproducible(true), 2, WEIGHTS),
            "state" => run(builder, 2, 7),
            "min_ranks" => run(builder, 1, WEIGHTS),
            _ => Communicator::builder().timeout(Duration::from_secs(2)).connect().map(drop),
        };
        notes.write(&case, outcome.unwrap_err());
    });
    let mut job = Job::default();
    (0..3).for_each(|rank| start(&mut job, rank, |it| it.env("ALLFOLD_SECRET", SECRET)));
    await_group(&job, &[0, 1, 2]);
    for (case, reason) in [
        ("secret", "wrong secret"),
        ("settings", "it has reproducible false, algorithm auto, profile none, links [shm, tls, quic], but"),
        ("state", "\"weights\" is 7 × u64 here but 100000 × u64 in the job"),
        ("min_ranks", "\"min_ranks\" is 1 here but 2 in the job"),
        ("ordinary", "a job there has formed already, or is another one"),
    ] {
        let variables = [("ALLFOLD_SECRET", SECRET), ("CASE", case), ("ALLFOLD_TEST_ROLE", "outsider")];
        start(&mut job, 1, |it| it.envs(variables));
        assert!(job.notes.read(case).contains(reason), "{}", job.notes.read(case));
    }
    start(&mut job, 1, |it| it.env("ALLFOLD_SECRET", SECRET));
    await_group(&job, &[0, 1, 2, 8]);
    finish(job);
}

#[test]
fn a_newcomer_that_never_takes_a_step_is_left_behind() {
    as_rank(|notes| member(notes, 2).unwrap());
    as_role("idler", |notes| {
        let _job = Elastic::connect(builder(notes), 2).unwrap();
        notes.post("admitted");
        notes.wait("finish");
    });
    let (mut job, variables) = (Job::default(), [("ALLFOLD_TIMEOUT", "5"), ("ALLFOLD_LIVENESS", "2")]);
    (0..3).for_each(|rank| start(&mut job, rank, |it| it.envs(variables)));
    await_group(&job, &[0, 1, 2]);
    start(&mut job, 0, |it| it.env("ALLFOLD_TEST_ROLE", "idler"));
    job.notes.wait("admitted");
    start(&mut job, 0, |it| it);
    await_group(&job, &[0, 1, 2, 4]);
    finish(job);
}
