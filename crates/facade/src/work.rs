//! The handle of a non-blocking call.

use std::{
    fmt,
    pin::Pin,
    sync::{Arc, Weak},
    task::{Context, Poll, Waker},
    time::Duration,
};

use allfold_runtime::Group;
use parking_lot::{Condvar, Mutex};

use crate::{CollectiveStats, Error};

/// A call in flight, which owns its buffers `B` and ends with them and an `R`.
///
/// It advances on a thread of its own. Wait for it, poll it, or `.await` it in any runtime. If it
/// is dropped the call still completes, and its buffers are dropped then.
///
/// **A dropped receive still takes its message**, which is then lost. So when a timeout such as
/// tokio's ends the wait, keep the `Work` by awaiting `&mut work`, and [`cancel`](Self::cancel) it.
#[must_use = "the call's buffers and its error come back through its `Work`"]
pub struct Work<B, R = CollectiveStats>(Arc<Slot<B, R>>);

/// The error of a non-blocking call, with the buffers that it owned. `?` turns it into an [`Error`].
#[non_exhaustive]
pub struct Failed<B> {
    /// Why the call failed.
    pub error: Error,
    /// Its buffers. They are unchanged if the call was refused before it started.
    pub buffers: B,
}

type Outcome<B, R> = Result<(B, R), Failed<B>>;

struct Slot<B, R> {
    state: Mutex<State<B, R>>,
    filled: Condvar,
}

/// What it takes to cancel a receive.
pub(crate) struct Receive {
    pub group: Weak<Group>,
    pub id: u64,
    pub from: Option<usize>,
    pub tag: u64,
}

struct State<B, R> {
    outcome: Option<Outcome<B, R>>,
    has_ended: bool,
    waker: Option<Waker>,
    receive: Option<Receive>,
}

impl<B, R> State<B, R> {
    fn take_outcome(&mut self) -> Option<Outcome<B, R>> {
        // An error has to return the buffers, and they are gone.
        assert!(
            self.outcome.is_some() || !self.has_ended,
            "this `Work` has given its outcome to an earlier `.await`"
        );
        self.outcome.take()
    }
}

impl<B, R> Work<B, R> {
    /// A handle, and what ends it.
    pub(crate) fn new() -> (Self, impl FnOnce(B, Result<R, Error>)) {
        let slot = Arc::new(Slot {
            state: Mutex::new(State { outcome: None, has_ended: false, waker: None, receive: None }),
            filled: Condvar::new(),
        });
        let work = Self(slot.clone());
        let complete = move |buffers, result| {
            let mut state = slot.state.lock();
            state.outcome = Some(match result {
                Ok(value) => Ok((buffers, value)),
                Err(error) => Err(Failed { error, buffers }),
            });
            state.has_ended = true;
            let waker = state.waker.take();
            drop(state);
            slot.filled.notify_all();
            if let Some(waker) = waker {
                waker.wake();
            }
        };
        (work, complete)
    }

    /// Makes this the handle of `receive`.
    pub(crate) fn of_receive(self, receive: Receive) -> Self {
        self.0.state.lock().receive = Some(receive);
        self
    }

    /// Withdraws a receive of any kind that no message has matched, and tells whether it did.
    ///
    /// After `true`, later receives get the message, and this one soon ends with
    /// [`Cancelled`](crate::ErrorKind::Cancelled) and its buffer. After `false` the call goes on, so
    /// wait for it. Other calls cannot be cancelled.
    ///
    /// ```
    /// use allfold::{Communicator, ErrorKind, Host};
    ///
    /// let world = Communicator::from_env()?;
    /// let work = world.on(&Host).non_blocking().receive_any(vec![0u32], 7);
    /// assert!(work.cancel());
    /// assert_eq!(work.wait().unwrap_err().error.kind(), ErrorKind::Cancelled);
    /// # Ok::<(), allfold::Error>(())
    /// ```
    pub fn cancel(&self) -> bool {
        let receive = self.0.state.lock().receive.take();
        !self.is_finished()
            && receive.is_some_and(|Receive { group, id, from, tag }| {
                group.upgrade().is_some_and(|group| group.cancel(id, from, tag))
            })
    }

    /// Whether the call has ended, so that [`Work::wait`] returns at once.
    pub fn is_finished(&self) -> bool {
        self.0.state.lock().has_ended
    }

    /// Waits at most `timeout` for the call to end, and tells whether it has. The call goes on.
    pub fn wait_for(&self, timeout: Duration) -> bool {
        let mut state = self.0.state.lock();
        self.0.filled.wait_while_for(&mut state, |state| !state.has_ended, timeout);
        state.has_ended
    }

    /// Waits for the call to end, which it does by its deadline.
    ///
    /// # Panics
    ///
    /// If `(&mut work).await` has taken the outcome already. A second `.await` panics too.
    pub fn wait(self) -> Result<(B, R), Failed<B>> {
        let mut state = self.0.state.lock();
        loop {
            if let Some(outcome) = state.take_outcome() {
                return outcome;
            }
            self.0.filled.wait(&mut state);
        }
    }
}

impl<B, R> Future for Work<B, R> {
    type Output = Result<(B, R), Failed<B>>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let mut state = self.0.state.lock();
        state.take_outcome().map_or_else(
            || {
                state.waker = Some(context.waker().clone());
                Poll::Pending
            },
            Poll::Ready,
        )
    }
}

impl<B, R> fmt::Debug for Work<B, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Work").field("finished", &self.is_finished()).finish()
    }
}

impl<B> fmt::Debug for Failed<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.error, f)
    }
}

impl<B> fmt::Display for Failed<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(&self.error, f)
    }
}

impl<B> std::error::Error for Failed<B> {}

impl<B> From<Failed<B>> for Error {
    fn from(failed: Failed<B>) -> Self {
        failed.error
    }
}
