//! Ranks as threads, each with settings of its own.

use std::{fmt::Debug, panic::resume_unwind, thread};

use allfold::{Builder, Communicator, Error, ErrorKind, Result};
use allfold_tests::{
    CALL_TIMEOUT,
    processes::{Job, checked_sum},
    watchdog,
};

pub const SECRET: &str = "the secret of this job";

/// The settings of `rank` of `size`, less where to meet.
pub fn rank(rank: usize, size: usize) -> Builder {
    Communicator::builder().rank(rank).world_size(size).timeout(CALL_TIMEOUT).liveness(CALL_TIMEOUT)
}

/// The settings of rank `number` of `size` at the address of `job`.
pub fn rank_at(job: &Job, number: usize, size: usize) -> Builder {
    rank(number, size).master_addr(job.master_addr.to_string()).master_port(job.master_port)
}

/// Joins, and checks a sum.
pub fn join(builder: Builder) -> Result<()> {
    checked_sum(&builder.connect()?, 1000)
}

/// [`join`] for all `builders` at once.
pub fn join_all(builders: impl IntoIterator<Item = Builder>) -> Vec<Result<()>> {
    let _watchdog = watchdog();
    let threads: Vec<_> = builders.into_iter().map(|builder| thread::spawn(|| join(builder))).collect();
    threads.into_iter().map(|thread| thread.join().unwrap_or_else(|panic| resume_unwind(panic))).collect()
}

/// [`join_all`], which must succeed.
#[track_caller]
pub fn assert_all_join(builders: impl IntoIterator<Item = Builder>) {
    let outcomes = join_all(builders);
    assert!(outcomes.iter().all(Result::is_ok), "{outcomes:#?}");
}

/// Asserts an error of `kind` whose message has all these `parts`.
#[track_caller]
pub fn assert_error<T: Debug>(outcome: &Result<T>, kind: ErrorKind, parts: &[&str]) {
    let fits =
        |error: &Error| error.kind() == kind && parts.iter().all(|part| error.to_string().contains(part));
    assert!(outcome.as_ref().is_err_and(fits), "expected {kind:?} with {parts:?}, got {outcome:?}");
}
