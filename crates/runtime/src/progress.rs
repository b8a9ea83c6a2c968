//! The one thread that runs a rank's non-blocking calls.
//!
//! It polls only the calls that can get somewhere. One that stands behind another call *parks*, and
//! is polled again when its group says so, when its group fails, or when any deadline passes.

use std::{
    cell::Cell,
    collections::BTreeMap,
    ops::Range,
    panic::{AssertUnwindSafe, catch_unwind},
    pin::Pin,
    sync::Arc,
    task::{Context, Waker},
    thread::{self, JoinHandle},
    time::Duration,
};

use parking_lot::{Condvar, Mutex};

use crate::{Error, ErrorKind, Result, outcome::Progress, wait::Waiter};

/// What a parked call waits for.
pub(crate) enum Blocker {
    /// The end of the collectives before the one with this number.
    EarlierCalls(u64),
    /// The waking of one of the requests with these ids.
    Requests(Range<u64>),
}

thread_local! {
    static BLOCKER: Cell<Option<Blocker>> = const { Cell::new(None) };
}

/// Tells the progress thread, from within a poll, that the call needs no more polls for now.
pub(crate) fn park(blocker: Blocker) {
    BLOCKER.set(Some(blocker));
}

/// A group, as its parked calls depend on it.
pub(crate) trait Sequencer: Send + Sync {
    fn id(&self) -> u64;

    /// Changes when calls that wait must fail.
    fn status(&self) -> (u64, bool);

    /// The number of the collective that may run.
    fn serving(&self) -> u64;

    fn show_woken_requests(&self, each: &mut dyn FnMut(u64));
}

/// A non-blocking call.
pub(crate) struct Task {
    pub call: Pin<Box<dyn Future<Output = ()> + Send>>,
    pub group: Arc<dyn Sequencer>,
}

impl Task {
    /// A task ends by running the user's waker and destructors. A panic there must spare the others.
    fn is_pending(&mut self) -> bool {
        let poll = || self.call.as_mut().poll(&mut Context::from_waker(Waker::noop()));
        catch_unwind(AssertUnwindSafe(poll)).is_ok_and(|poll| poll.is_pending())
    }
}

/// Started by the first non-blocking call. It sleeps while there is none.
#[derive(Default)]
pub(crate) struct ProgressThread {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    new_tasks: Vec<Task>,
    thread: Option<JoinHandle<()>>,
    stopping: bool,
}

impl ProgressThread {
    /// Makes sure that there is a thread. A new one runs what `body` gives, which calls [`Self::run`].
    pub fn start<F: FnOnce() + Send + 'static>(&self, body: impl FnOnce() -> F) -> Result<()> {
        let mut state = self.state.lock();
        if state.thread.is_none() {
            let thread = thread::Builder::new().name("allfold-progress".to_owned()).spawn(body());
            let refused =
                |error| Error::new(ErrorKind::Io, format!("cannot start the progress thread: {error}"));
            state.thread = Some(thread.map_err(refused)?);
        }
        Ok(())
    }

    /// Polls `task` once here, which gives it its place among the caller's calls and after the
    /// caller's work on the device, and leaves the rest to the thread.
    pub fn submit(&self, mut task: Task, waiter: &Waiter) {
        if task.is_pending() {
            self.state.lock().new_tasks.push(task);
            self.changed.notify_all();
            waiter.wake_others();
        }
    }

    /// Whether the caller runs on it.
    pub fn is_this_thread(&self) -> bool {
        self.state.lock().thread.as_ref().is_some_and(|thread| thread.thread().id() == thread::current().id())
    }

    /// Ends the thread, once no call is in flight.
    pub fn stop(&self) {
        let mut state = self.state.lock();
        state.stopping = true;
        let thread = state.thread.take();
        drop(state);
        self.changed.notify_all();
        // A buffer that the thread drops may own the last communicator.
        if let Some(thread) = thread.filter(|thread| thread.thread().id() != thread::current().id()) {
            let _ = thread.join();
        }
    }

    pub fn run(&self, waiter: &Waiter) {
        let mut tasks = Tasks::default();
        loop {
            let mut state = self.state.lock();
            self.changed.wait_while(&mut state, |state| state.new_tasks.is_empty() && !state.stopping);
            if state.new_tasks.is_empty() {
                return;
            }
            drop(state);
            waiter.wait_until(None, &mut || {
                tasks.wake(waiter);
                tasks.active.append(&mut self.state.lock().new_tasks);
                tasks.poll(waiter);
                tasks.active.is_empty() && tasks.parked.is_empty()
            });
        }
    }
}

#[derive(Default)]
struct Tasks {
    active: Vec<Task>,
    /// By group.
    parked: BTreeMap<u64, Parked>,
    alarms_seen: u64,
    /// Only kept for its memory.
    spare: Vec<Task>,
}

/// One group's parked calls.
struct Parked {
    group: Arc<dyn Sequencer>,
    /// The group's status before the first of them was polled.
    status: (u64, bool),
    /// By number.
    collectives: BTreeMap<u64, Task>,
    /// By their first request's id, each with the end of its ids.
    transfers: BTreeMap<u64, (u64, Task)>,
}

impl Tasks {
    fn wake(&mut self, waiter: &Waiter) {
        let alarms = waiter.alarms_rung();
        let (active, is_alarmed) =
            (&mut self.active, std::mem::replace(&mut self.alarms_seen, alarms) != alarms);
        self.parked.retain(|_, Parked { group, status, collectives, transfers }| {
            if is_alarmed || group.status() != *status {
                active.extend(std::mem::take(collectives).into_values());
                active.extend(std::mem::take(transfers).into_values().map(|(_, task)| task));
            }
            active.extend(collectives.remove(&group.serving()));
            if !transfers.is_empty() {
                group.show_woken_requests(&mut |id| {
                    let owner = transfers.range(..=id).next_back().filter(|(_, (end, _))| id < *end);
                    let first = owner.map(|(&first, _)| first);
                    active.extend(first.and_then(|first| transfers.remove(&first)).map(|(_, task)| task));
                });
            }
            !(collectives.is_empty() && transfers.is_empty())
        });
    }

    fn poll(&mut self, waiter: &Waiter) {
        std::mem::swap(&mut self.active, &mut self.spare);
        let mut has_changed = false;
        for mut task in self.spare.drain(..) {
            let status = task.group.status();
            BLOCKER.set(None);
            if !task.is_pending() {
                has_changed = true;
                continue;
            }
            let Some(blocker) = BLOCKER.take() else {
                self.active.push(task);
                continue;
            };
            has_changed = true;
            let (collectives, transfers) = Default::default();
            let new = || Parked { group: task.group.clone(), status, collectives, transfers };
            let parked = self.parked.entry(task.group.id()).or_insert_with(new);
            match blocker {
                Blocker::EarlierCalls(number) => drop(parked.collectives.insert(number, task)),
                Blocker::Requests(ids) => drop(parked.transfers.insert(ids.start, (ids.end, task))),
            }
        }
        // What a task waits for may have happened already, so there must be another round before a sleep.
        if has_changed && !self.parked.is_empty() {
            waiter.report(Progress::Advanced);
        }
    }
}

/// Counts a group's non-blocking calls, so that its communicator can wait for them.
#[derive(Default)]
pub(crate) struct InFlight {
    count: Mutex<usize>,
    emptied: Condvar,
}

impl InFlight {
    pub fn enter(&self) {
        *self.count.lock() += 1;
    }

    pub fn leave(&self) {
        *self.count.lock() -= 1;
        self.emptied.notify_all();
    }

    /// Tells whether all calls ended within `timeout`.
    pub(crate) fn wait(&self, timeout: Duration) -> bool {
        let mut count = self.count.lock();
        self.emptied.wait_while_for(&mut count, |count| *count > 0, timeout);
        *count == 0
    }
}
