//! The one thread that runs a rank's non-blocking calls.

use std::{
    panic::{AssertUnwindSafe, catch_unwind},
    pin::Pin,
    sync::Arc,
    task::{Context, Waker},
    thread::{self, JoinHandle},
    time::Duration,
};

use parking_lot::{Condvar, Mutex};

use crate::Engine;
use crate::{Error, ErrorKind, Result};

type Task = Pin<Box<dyn Future<Output = ()> + Send>>;

/// Started by the first non-blocking call. It sleeps while there is none.
#[derive(Default)]
pub struct ProgressThread {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    new_tasks: Vec<Task>,
    thread: Option<JoinHandle<()>>,
    stopping: bool,
}

/// A task ends by running the user's waker and destructors. A panic there must spare the other tasks.
fn is_pending(task: &mut Task) -> bool {
    let poll = || task.as_mut().poll(&mut Context::from_waker(Waker::noop()));
    catch_unwind(AssertUnwindSafe(poll)).is_ok_and(|poll| poll.is_pending())
}

impl ProgressThread {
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
}

impl Engine {
    /// Makes sure that [`Engine::submit`] has a thread to hand to.
    pub fn prepare_to_submit(self: &Arc<Self>) -> Result<()> {
        let mut state = self.progress.state.lock();
        if state.thread.is_none() {
            let engine = self.clone();
            let thread =
                thread::Builder::new().name("allfold-progress".to_owned()).spawn(move || run(&engine));
            let refused =
                |error| Error::new(ErrorKind::Io, format!("cannot start the progress thread: {error}"));
            state.thread = Some(thread.map_err(refused)?);
        }
        Ok(())
    }

    /// Polls `task` once here, which gives it its place among the caller's calls and after the
    /// caller's work on the device, and leaves the rest to the progress thread.
    pub fn submit(&self, mut task: Task) {
        if is_pending(&mut task) {
            self.progress.state.lock().new_tasks.push(task);
            self.progress.changed.notify_all();
            self.doorbell.ring();
        }
    }
}

fn run(engine: &Engine) {
    let progress = &engine.progress;
    let mut tasks = Vec::new();
    loop {
        let mut state = progress.state.lock();
        progress.changed.wait_while(&mut state, |state| state.new_tasks.is_empty() && !state.stopping);
        if state.new_tasks.is_empty() {
            return;
        }
        drop(state);
        engine.wait_until(None, &mut || {
            tasks.append(&mut progress.state.lock().new_tasks);
            tasks.retain_mut(is_pending);
            tasks.is_empty()
        });
    }
}

/// Counts a group's non-blocking calls, so that its communicator can wait for them.
#[derive(Default)]
pub struct InFlight {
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
