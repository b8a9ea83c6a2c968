//! The life of a communicator: closed by a call, by its last reference, or at exit.
//!
//! The locks here are held only with the interpreter lock, so a fork never finds one taken.

use std::{
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use allfold::Communicator;
use parking_lot::Mutex;
use pyo3::{exceptions::PySystemExit, prelude::*};

use crate::{
    callback_order::CallOrder,
    errors::invalid,
    memory::{ClaimTable, LastBegun},
};

/// How long calls that have just ended get to tell their `Work`, or to return.
const HANDOVER: Duration = Duration::from_secs(1);

static ALL: Mutex<Vec<Weak<Membership>>> = Mutex::new(Vec::new());

static IS_EXITING: AtomicBool = AtomicBool::new(false);

/// A non-blocking receive.
pub trait Cancel: Send + Sync {
    /// Withdraws it unless a message has matched it, and tells whether it did.
    fn cancel(&self) -> bool;
}

/// What a communicator, its sets of options and its calls in flight share.
pub struct Membership {
    pub name: String,
    pub rank: usize,
    pub local_rank: usize,
    pub global_ranks: Vec<usize>,
    /// Each non-blocking call holds a clone until it ends.
    pub in_flight: Arc<()>,
    pub claims: &'static ClaimTable,
    pub order: CallOrder,
    pub last_begun: LastBegun,
    receives: Mutex<Vec<Weak<dyn Cancel>>>,
    open: Mutex<Option<Arc<Communicator>>>,
    /// Closed, but kept alive by another thread's call. Exit must still drain it.
    closed_in_use: Mutex<Weak<Communicator>>,
    inherited: AtomicBool,
    aborted_at_exit: AtomicBool,
}

impl Membership {
    pub fn new(communicator: Communicator) -> Arc<Self> {
        let membership = Arc::new(Self {
            name: communicator.name().to_owned(),
            rank: communicator.rank(),
            local_rank: communicator.local_rank(),
            global_ranks: communicator.global_ranks().to_vec(),
            in_flight: Arc::default(),
            claims: ClaimTable::current(),
            order: CallOrder::default(),
            last_begun: LastBegun::default(),
            receives: Mutex::default(),
            open: Mutex::new(Some(Arc::new(communicator))),
            closed_in_use: Mutex::default(),
            inherited: AtomicBool::new(false),
            aborted_at_exit: AtomicBool::new(false),
        });
        let mut all = ALL.lock();
        all.retain(|other| other.strong_count() > 0);
        all.push(Arc::downgrade(&membership));
        membership
    }

    /// The communicator. Drop it without the interpreter lock: it may be the last, and say goodbye.
    #[inline]
    pub fn open(&self) -> PyResult<Arc<Communicator>> {
        let communicator = self.if_open();
        communicator.ok_or_else(|| match self.check_process() {
            Ok(()) => invalid(format_args!("the communicator of group {:?} is closed", self.name)),
            Err(error) => error,
        })
    }

    #[inline]
    pub fn if_open(&self) -> Option<Arc<Communicator>> {
        self.open.lock().clone()
    }

    pub fn check_process(&self) -> PyResult<()> {
        if self.inherited.load(Relaxed) {
            return Err(invalid(format_args!(
                "a forked child cannot use its parent's group {:?}",
                self.name
            )));
        }
        Ok(())
    }

    pub fn note_receive(&self, receive: Weak<dyn Cancel>) {
        let mut receives = self.receives.lock();
        if receives.len() == receives.capacity() {
            receives.retain(|other| other.strong_count() > 0);
            let live = receives.len();
            receives.reserve(live);
        }
        receives.push(receive);
    }

    /// Leaves the group. After an `uncaught` exception, calls in flight are not waited for.
    pub fn close(&self, py: Python<'_>, uncaught: Option<&Bound<'_, PyAny>>) {
        if let Some(in_use) = self.leave(py, uncaught) {
            *self.closed_in_use.lock() = Arc::downgrade(&in_use);
            py.detach(|| drop(in_use));
        }
    }

    /// [`Self::close`], which returns the communicator if another thread is still in a call on it.
    fn leave(&self, py: Python<'_>, uncaught: Option<&Bound<'_, PyAny>>) -> Option<Arc<Communicator>> {
        let communicator = self.open.lock().take()?;
        let reason = uncaught.map(|uncaught| format!("it ended with {uncaught:?}"));
        let receives = std::mem::take(&mut *self.receives.lock());
        // Dropped with the interpreter lock, since they may be the last to hold Python objects.
        let receives: Vec<_> = receives.iter().filter_map(Weak::upgrade).collect();
        py.detach(|| {
            // An abort would keep the others from receiving what was sent, so receives are only cancelled.
            let must_abort = |_: &String| {
                let calls = self.calls_in_flight();
                calls > receives.iter().filter(|receive| receive.cancel()).count()
                    || Arc::strong_count(&communicator) > 1
            };
            if let Some(reason) = reason.filter(must_abort) {
                self.abort_and_leave(communicator, &reason);
            } else if let Err(in_use) = Arc::try_unwrap(communicator) {
                return Some(in_use);
            }
            wait_briefly(|| self.calls_in_flight() == 0);
            None
        })
    }

    /// Ends the calls in flight, and still delivers what earlier collectives have sent.
    fn abort_and_leave(&self, communicator: Arc<Communicator>, reason: &str) {
        self.aborted_at_exit.store(IS_EXITING.load(Relaxed), Relaxed);
        // Links are drained only when a healthy group is dropped.
        let healthy = communicator.group("exit", &[self.rank]);
        communicator.quit(reason);
        wait_briefly(|| Arc::strong_count(&communicator) == 1);
        drop(communicator);
        drop(healthy);
    }

    /// A daemon thread whose call was aborted by exit ends without a traceback, as if it had been stopped.
    #[cold]
    pub fn silence_at_exit(&self, error: PyErr) -> PyErr {
        if self.aborted_at_exit.load(Relaxed) { PySystemExit::new_err(()) } else { error }
    }

    fn calls_in_flight(&self) -> usize {
        Arc::strong_count(&self.in_flight) - 1
    }
}

fn wait_briefly(is_done: impl Fn() -> bool) {
    let start = Instant::now();
    while !is_done() && start.elapsed() < HANDOVER {
        thread::sleep(Duration::from_micros(100));
    }
}

impl Drop for Membership {
    fn drop(&mut self) {
        Python::try_attach(|py| self.close(py, None));
    }
}

fn take_all() -> Vec<Arc<Membership>> {
    std::mem::take(&mut *ALL.lock()).iter().filter_map(Weak::upgrade).collect()
}

/// Closes every communicator. Blocking calls on other threads are aborted once `finish_callbacks` returns.
pub fn close_all(py: Python<'_>, uncaught: Option<&Bound<'_, PyAny>>, finish_callbacks: impl FnOnce()) {
    IS_EXITING.store(true, Relaxed);
    let all = take_all();
    let leave = |it: &Membership| it.leave(py, uncaught).or_else(|| it.closed_in_use.lock().upgrade());
    let in_use: Vec<_> = all.iter().rev().filter_map(|it| Some((it, leave(it)?))).collect();
    finish_callbacks();
    for (membership, communicator) in in_use {
        py.detach(|| {
            if let Err(communicator) = Arc::try_unwrap(communicator) {
                membership.abort_and_leave(communicator, "the process exited during a call");
            }
        });
    }
}

pub fn disown_all() {
    for membership in take_all() {
        membership.inherited.store(true, Relaxed);
        std::mem::forget(membership.open.lock().take());
    }
}
