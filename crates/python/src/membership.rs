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
use pyo3::prelude::*;

use crate::errors::invalid;

/// How long calls that have just ended get to tell their `Work`.
const HANDOVER: Duration = Duration::from_secs(1);

static ALL: Mutex<Vec<Weak<Membership>>> = Mutex::new(Vec::new());

/// What a communicator, its sets of options and its calls in flight share.
pub struct Membership {
    pub name: String,
    pub rank: usize,
    pub local_rank: usize,
    pub global_ranks: Vec<usize>,
    /// Each non-blocking call holds a clone until it ends.
    pub in_flight: Arc<()>,
    open: Mutex<Option<Arc<Communicator>>>,
    inherited: AtomicBool,
}

impl Membership {
    pub fn new(communicator: Communicator) -> Arc<Self> {
        let membership = Arc::new(Self {
            name: communicator.name().to_owned(),
            rank: communicator.rank(),
            local_rank: communicator.local_rank(),
            global_ranks: communicator.global_ranks().to_vec(),
            in_flight: Arc::default(),
            open: Mutex::new(Some(Arc::new(communicator))),
            inherited: AtomicBool::new(false),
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

    /// Leaves the group. After an `uncaught` exception, calls in flight are not waited for.
    pub fn close(&self, py: Python<'_>, uncaught: Option<&Bound<'_, PyAny>>) {
        let Some(communicator) = self.open.lock().take() else { return };
        let abandoned = uncaught.filter(|_| self.has_calls_in_flight());
        let reason = abandoned.map(|uncaught| format!("it ended with {uncaught:?}"));
        py.detach(move || {
            if let Some(reason) = reason {
                communicator.abort(&reason);
            }
            drop(communicator);
            let start = Instant::now();
            while self.has_calls_in_flight() && start.elapsed() < HANDOVER {
                thread::sleep(Duration::from_micros(100));
            }
        });
    }

    fn has_calls_in_flight(&self) -> bool {
        Arc::strong_count(&self.in_flight) > 1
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

pub fn close_all(py: Python<'_>, uncaught: Option<&Bound<'_, PyAny>>) {
    take_all().iter().rev().for_each(|membership| membership.close(py, uncaught));
}

pub fn disown_all() {
    for membership in take_all() {
        membership.inherited.store(true, Relaxed);
        std::mem::forget(membership.open.lock().take());
    }
}
