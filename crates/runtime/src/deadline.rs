//! A call's deadline, and what a fault means for it.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    time::Duration,
};

use crate::executor::{Fault, Names};

use crate::{Error, ErrorKind, error::Cause};
use crate::{Group, describe};

/// How long a call that is about to fail waits for control messages that would explain it better.
pub(crate) const GRACE: Duration = Duration::from_millis(250);

/// A span of time that starts at the engine's next look at the clock.
pub(crate) struct Deadline {
    span: Duration,
    state: State,
}

enum State {
    New,
    /// The engine's time when the countdown was first asked, which may be long past.
    Stale(Duration),
    Ends(Duration),
}

impl Deadline {
    #[inline]
    pub fn new(span: Duration) -> Self {
        Self { span, state: State::New }
    }

    /// Whether it has never been asked.
    #[inline]
    pub fn is_new(&self) -> bool {
        matches!(self.state, State::New)
    }

    #[inline]
    pub fn has_ended(&mut self, now: Duration) -> bool {
        match self.state {
            State::New => self.state = State::Stale(now),
            State::Stale(then) if then != now => self.state = State::Ends(now.saturating_add(self.span)),
            State::Stale(_) => {}
            State::Ends(end) => return now >= end,
        }
        false
    }

    /// The end of a message about `call`, whose deadline this was.
    pub fn timed_out(&self, call: &str, group: &Group) -> String {
        format!(
            "{call} timed out on rank {} after {}",
            group.health.own_rank(),
            humantime::format_duration(self.span)
        )
    }
}

/// Delays the error that a rank has left, since its control message may bring an earlier cause.
#[derive(Default)]
pub(crate) struct GracePeriod(Option<Deadline>);

impl GracePeriod {
    /// `cause`, unless it is worth waiting for a better one.
    pub fn filter(&mut self, cause: Cause, now: Duration) -> Option<Cause> {
        let must_wait =
            cause.kind == ErrorKind::Left && !self.0.get_or_insert(Deadline::new(GRACE)).has_ended(now);
        (!must_wait).then_some(cause)
    }
}

/// Runs one poll. A panic in a user's device or transport fails the group, not the process.
#[inline(always)]
pub(crate) fn contain<T>(group: &Group, poll: impl FnOnce() -> Result<T, Cause>) -> Result<T, Cause> {
    catch_unwind(AssertUnwindSafe(poll)).unwrap_or_else(|panic| {
        let text =
            panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        let rank = group.health.own_rank();
        let message = format!("rank {rank} panicked in a device or a link: {}", text.unwrap_or("no message"));
        Err(Cause::new(ErrorKind::Device, message, [rank]))
    })
}

/// A failure of this rank's own, as the others should hear of it.
pub(crate) fn local_cause(group: &Group, error: Error) -> Cause {
    let (cause, rank) = (error.into_cause(), group.health.own_rank());
    let kind = if cause.kind == ErrorKind::Io { cause.kind } else { ErrorKind::Device };
    Cause::new(kind, format!("rank {rank} failed: {}", cause.message), [rank])
}

#[cold]
pub(crate) fn explain(group: &Group, names: &Names, fault: Fault) -> Cause {
    let own_rank = group.health.own_rank();
    match fault {
        Fault::Transport(error) => match Error::from(error) {
            error if error.ranks().is_empty() => local_cause(group, error),
            error if error.kind() == ErrorKind::Left => group.health.left(error.ranks()[0]),
            error => error.into_cause(),
        },
        Fault::Device(error) => local_cause(group, error.into()),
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
    }
}
