//! Ranks as real processes, which can be killed, stopped and put on other hosts.
//!
//! Each process is the test's own binary, running only that test. So a test starts with
//! [`as_rank`], which is all that a rank runs, and goes on to start a [`Job`]. A [`Scenario`] does
//! both, for each kind of link.

mod job;
mod notes;
mod scenario;
mod training;
mod usage;

use allfold::{Communicator, Error, ErrorKind, Host, ReduceOp};
pub use job::{Job, TooSlow, as_rank, as_role, retry_if_slow};
pub use notes::Notes;
pub use scenario::Scenario;
pub use training::{Model, train};
pub use usage::{Usage, cpu_time};

/// Sums `count` values that differ by rank and position, and checks the result if there is one.
pub fn checked_sum(group: &Communicator, count: usize) -> allfold::Result<()> {
    let (share, size) = (group.rank() as u32 + 1, group.world_size() as u32);
    let mut values: Vec<u32> = (1..=count as u32).map(|at| at.wrapping_mul(share)).collect();
    group.on(&Host).all_reduce(&mut values, ReduceOp::Sum)?;
    let shares = size * (size + 1) / 2;
    assert!(values.iter().zip(1u32..).all(|(&sum, at)| sum == at.wrapping_mul(shares)), "a wrong sum");
    Ok(())
}

/// Asserts the kind of `error`, the ranks that it is about, and how its message ends.
#[track_caller]
pub fn assert_cause(error: &Error, kind: ErrorKind, ranks: &[usize], ending: &str) {
    let is_expected = error.kind() == kind && error.ranks() == ranks && error.to_string().ends_with(ending);
    assert!(
        is_expected,
        "expected {kind:?} about {ranks:?}: ...{ending}\ngot {error:?} about {:?}",
        error.ranks()
    );
}
