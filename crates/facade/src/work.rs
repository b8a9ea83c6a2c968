//! The handle of a non-blocking call.

use std::{
    fmt,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Waker},
    time::Duration,
};

use parking_lot::{Condvar, Mutex};

use crate::{CollectiveStats, Error};

/// A call in flight, which owns its buffers `B` and ends with them and an `R`.
///
/// It advances on a thread of its own. Wait for it, poll it, or `.await` it in any runtime. If it
/// is dropped the call still completes, and its buffers are dropped then.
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

struct State<B, R> {
    outcome: Option<Outcome<B, R>>,
    waker: Option<Waker>,
}

impl<B, R> Work<B, R> {
    /// A handle, and what ends it.
    pub(crate) fn new() -> (Self, impl FnOnce(B, Result<R, Error>)) {
        let slot = Arc::new(Slot {
            state: Mutex::new(State { outcome: None, waker: None }),
            filled: Condvar::new(),
        });
        let work = Self(slot.clone());
        let complete = move |buffers, result| {
            let mut state = slot.state.lock();
            state.outcome = Some(match result {
                Ok(value) => Ok((buffers, value)),
                Err(error) => Err(Failed { error, buffers }),
            });
            let waker = state.waker.take();
            drop(state);
            slot.filled.notify_all();
            if let Some(waker) = waker {
                waker.wake();
            }
        };
        (work, complete)
    }

    /// Whether the call has ended, so that [`Work::wait`] returns at once.
    pub fn is_finished(&self) -> bool {
        self.0.state.lock().outcome.is_some()
    }

    /// Waits at most `patience` for the call to end, and tells whether it has. The call goes on.
    pub fn wait_for(&self, patience: Duration) -> bool {
        let mut state = self.0.state.lock();
        self.0.filled.wait_while_for(&mut state, |state| state.outcome.is_none(), patience);
        state.outcome.is_some()
    }

    /// Waits for the call to end, which it does by its deadline.
    pub fn wait(self) -> Result<(B, R), Failed<B>> {
        let mut state = self.0.state.lock();
        loop {
            if let Some(outcome) = state.outcome.take() {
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
        state.outcome.take().map_or_else(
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
