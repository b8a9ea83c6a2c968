//! From a fault that a poll met to the cause that all ranks hear of.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    time::Duration,
};

use crate::{
    Error, ErrorKind, describe,
    error::Cause,
    health::Health,
    names::Names,
    outcome::{Fault, Progress},
    wait::{Deadline, Waiter},
};

/// How long a call that is about to fail waits for control messages that would explain it better.
pub(crate) const GRACE: Duration = Duration::from_millis(250);

/// Delays the error that a rank has left, since its control message may bring an earlier cause.
#[derive(Default)]
pub(crate) struct GracePeriod(Option<Deadline>);

impl GracePeriod {
    /// `cause`, unless it is worth waiting for a better one.
    pub fn filter(&mut self, cause: Cause, waiter: &Waiter) -> Option<Cause> {
        let must_wait =
            cause.kind == ErrorKind::Left && !self.0.get_or_insert(Deadline::new(GRACE)).has_ended(waiter);
        (!must_wait).then_some(cause)
    }
}

/// Runs one poll. A panic in a user's device or transport fails the group, not the process.
#[inline(always)]
pub(crate) fn contain<T>(health: &Health, poll: impl FnOnce() -> Result<T, Cause>) -> Result<T, Cause> {
    catch_unwind(AssertUnwindSafe(poll)).unwrap_or_else(|panic| {
        let text =
            panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        let rank = health.own_rank();
        let message = format!("rank {rank} panicked in a device or a link: {}", text.unwrap_or("no message"));
        Err(Cause::new(ErrorKind::Device, message, [rank]))
    })
}

/// A failure of this rank's own, as the others should hear of it.
pub(crate) fn local_cause(health: &Health, error: Error) -> Cause {
    let (cause, rank) = (error.into_cause(), health.own_rank());
    let kind = if cause.kind == ErrorKind::Io { cause.kind } else { ErrorKind::Device };
    Cause::new(kind, format!("rank {rank} failed: {}", cause.message), [rank])
}

/// The cause of `fault`, unless it only means that the call has to try again.
#[cold]
pub(crate) fn explain(health: &Health, names: &Names, fault: Fault) -> Result<Progress, Cause> {
    let own_rank = health.own_rank();
    Err(match fault {
        Fault::LinkBusy => return Ok(Progress::Busy),
        Fault::Withdrawn => return Ok(Progress::Stalled),
        Fault::Transport(error) => match Error::from(error) {
            error if error.ranks().is_empty() => local_cause(health, error),
            error if error.kind() == ErrorKind::Left => health.left(error.ranks()[0]),
            error => error.into_cause(),
        },
        Fault::Device(error) => local_cause(health, error.into()),
        Fault::Mismatch { peer, ours, theirs, their_label } => {
            describe::mismatch([(own_rank, ours, names.into()), (peer, theirs, their_label)])
        }
        Fault::Malformed(peer) => {
            Cause::new(ErrorKind::Lost, format!("rank {peer} sent rank {own_rank} a malformed frame"), [peer])
        }
        Fault::ElementTooLarge(peer) => {
            let message =
                format!("an element is larger than a frame of the link from rank {own_rank} to rank {peer}");
            Cause::new(ErrorKind::Io, message, [own_rank])
        }
    })
}
