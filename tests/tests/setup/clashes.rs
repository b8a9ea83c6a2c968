//! Ranks that do not add up to a world.

use std::time::Duration;

use allfold::{ErrorKind, ErrorKind::Setup, MemoryStore, Result, TransportKind};
use allfold_tests::processes::Job;

use crate::support::{assert_error, join, join_all, rank, rank_at};

/// For a rank that is meant to run out of time, after the others have come on a busy machine.
const SHORT: Duration = Duration::from_secs(3);

#[track_caller]
fn assert_all_fail(outcomes: &[Result<()>], parts: &[&str]) {
    outcomes.iter().for_each(|outcome| assert_error(outcome, Setup, parts));
}

#[test]
fn two_claim_rank_0_at_an_address() {
    let job = Job::default();
    let mut outcomes = join_all([0, 0].map(|number| rank_at(&job, number, 2).timeout(SHORT)));
    outcomes.sort_by_key(|outcome| format!("{outcome:?}").contains("did not join"));
    assert_error(&outcomes[0], Setup, &["two processes claim the same rank"]);
    assert_error(&outcomes[1], Setup, &["rank 1 did not join"]);
}

#[test]
fn two_claim_rank_0_in_a_store() {
    let store = MemoryStore::new();
    let mut outcomes = join_all([0, 0].map(|number| rank(number, 2).store(store.clone()).timeout(SHORT)));
    outcomes.sort_by_key(|outcome| format!("{outcome:?}").contains("did not join"));
    assert_error(&outcomes[0], Setup, &["two processes claim rank 0"]);
    assert_error(&outcomes[1], Setup, &["rank 1 did not join"]);
}

#[test]
fn two_claim_rank_1() {
    let job = Job::default();
    assert_all_fail(
        &join_all([0, 1, 1].map(|number| rank_at(&job, number, 3))),
        &["two processes claim rank 1"],
    );
}

#[test]
fn world_sizes_differ() {
    let job = Job::default();
    let outcomes = join_all([rank_at(&job, 0, 2), rank_at(&job, 1, 3)]);
    assert_all_fail(&outcomes, &["rank 0 has WORLD_SIZE 2 but rank 1 has 3"]);
    let outcomes = join_all([rank_at(&job, 0, 2), rank_at(&job, 2, 3)]);
    assert_all_fail(&outcomes, &["rank 0 has WORLD_SIZE 2 but rank 2 has 3"]);
}

#[test]
fn rank_2_of_2() {
    let outcome = join(rank_at(&Job::default(), 2, 2));
    assert_error(&outcome, ErrorKind::Config, &["RANK is 2", "WORLD_SIZE, which is 2"]);
}

#[test]
fn absent_ranks_are_named_by_all_whoever_gives_up_first() {
    let jobs = [Job::default(), Job::default()];
    let builders = jobs.iter().zip([0, 2]).flat_map(|(job, impatient)| {
        [0, 2, 3].map(|number| match rank_at(job, number, 5) {
            builder if number == impatient => builder.timeout(SHORT),
            builder => builder,
        })
    });
    assert_all_fail(&join_all(builders), &["ranks 1, 4 did not join within 3 s"]);
}

#[test]
fn rank_0_never_comes() {
    let (job, timeout) = (Job::default(), Duration::from_millis(200));
    let tried = format!("tried {}:{}", job.master_addr, job.master_port);
    let outcome = join(rank_at(&job, 1, 2).timeout(timeout));
    assert_error(&outcome, Setup, &["could not reach rank 0 within 0.2 s", &tried, "UDP must be open"]);
    let outcome = join(rank(1, 2).store(MemoryStore::new()).timeout(timeout));
    assert_error(&outcome, Setup, &["rank 0 did not come to the store"]);
}

#[test]
fn shared_memory_is_demanded_across_hosts() {
    let job = Job::default();
    let at = |number, host| rank_at(&job, number, 2).transport(TransportKind::Shm).host(host);
    assert_all_fail(&join_all([at(0, "a"), at(1, "b")]), &["ALLFOLD_TRANSPORT is shm", "shares no memory"]);
}
