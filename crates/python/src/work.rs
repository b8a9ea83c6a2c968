//! The handle of a non-blocking call.

use std::{
    mem,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering},
    },
    task::{Context, Poll, Wake, Waker},
    thread,
    time::{Duration, Instant},
};

use allfold::ErrorKind;
use parking_lot::{Condvar, Mutex};
use pyo3::{
    exceptions::{PyBaseException, PyException, PyTimeoutError, PyTypeError},
    prelude::*,
};

use crate::{
    borrows::Borrows,
    call::{Outcome, Running},
    callback_order::Position,
    callback_thread::CallbackThread,
    devices::settle,
    errors::{exception, raise},
    membership::{Cancel, Membership},
    memory::{Claims, Copies, Guard, Place},
    values::seconds,
};

/// How long a waiter yields before it sleeps. Waking costs tens of microseconds.
const YIELD_FOR: Duration = Duration::from_micros(200);
/// The longest sleep between two looks at signals.
const SLEEP: Duration = Duration::from_millis(50);

/// What a [`Work`] shares with the progress thread, which ends it by waking it.
///
/// Python objects leave the state only on a thread that has the interpreter lock, and are dropped
/// after the state is unlocked, since dropping one can run any code.
pub struct Request {
    state: Mutex<State>,
    place: Place,
    has_ended: AtomicBool,
    ended: Condvar,
}

struct State {
    /// With the token by which its group counts it.
    running: Option<(Box<dyn Running>, Arc<()>)>,
    claims: Option<Claims>,
    outcome: Option<allfold::Result<Outcome>>,
    guards: Vec<Guard>,
    copies: Copies,
    callbacks: Vec<(Py<PyAny>, Py<Work>, Position)>,
    /// Set once something has to be done in Python at the end.
    callback_thread: Option<CallbackThread>,
}

impl Wake for Request {
    fn wake(self: Arc<Self>) {
        let mut state = self.state.lock();
        let Some((running, _)) = &mut state.running else { return };
        let waker = Waker::from(self.clone());
        let Poll::Ready(outcome) = running.poll(&mut Context::from_waker(&waker)) else { return };
        // Its group counts it until the callback thread has it, so that exit runs its callbacks.
        let _counted = state.running.take();
        state.copies.end(outcome.is_ok());
        state.claims = None;
        state.outcome = Some(outcome);
        self.has_ended.store(true, Ordering::Release);
        let callback_thread = state.callback_thread.take();
        drop((state, waker));
        self.ended.notify_all();
        if let Some(callback_thread) = callback_thread {
            callback_thread.send(self);
        }
    }
}

impl Cancel for Request {
    fn cancel(&self) -> bool {
        self.state.lock().running.as_ref().is_some_and(|(running, _)| running.cancel())
    }
}

impl Request {
    fn has_ended(&self) -> bool {
        self.has_ended.load(Ordering::Acquire)
    }

    fn wait_for(&self, longest: Duration, yield_for: Duration) {
        let start = Instant::now();
        while !self.has_ended() && start.elapsed() < yield_for.min(longest) {
            thread::yield_now();
        }
        self.ended.wait_while_for(&mut self.state.lock(), |state| state.running.is_some(), longest);
    }

    /// Releases the arrays of a call that has ended.
    fn release(&self, py: Python<'_>) {
        let mut state = self.state.lock();
        let (guards, has_failed) = (mem::take(&mut state.guards), matches!(state.outcome, Some(Err(_))));
        drop(state);
        if has_failed && !guards.is_empty() && self.place != Place::Host {
            py.detach(|| settle(self.place));
        }
    }

    pub fn deliver(&self, py: Python<'_>) {
        self.release(py);
        let callbacks = mem::take(&mut self.state.lock().callbacks);
        for (callback, work, position) in callbacks {
            if let Err(error) = position.run(|| callback.call1(py, (work,))) {
                error.write_unraisable(py, Some(callback.bind(py)));
            }
        }
    }
}

/// A call in flight. It keeps its arrays alive, and goes on if it is dropped.
#[pyclass(frozen, generic, module = "allfold")]
pub struct Work {
    request: Arc<Request>,
    result: OnceLock<allfold::Result<Py<PyAny>>>,
    /// What turns the call's result into the one that `wait` returns.
    finish: Option<Py<PyAny>>,
    membership: Arc<Membership>,
}

impl Work {
    /// Watches `running`. If its own checks refused it, that is raised now.
    pub fn new(
        py: Python<'_>,
        running: Box<dyn Running>,
        claims: Option<Claims>,
        borrows: &mut Borrows,
        membership: &Arc<Membership>,
    ) -> PyResult<Self> {
        let running = Some((running, membership.in_flight.clone()));
        let (place, guards, finish) = (borrows.place, borrows.take_guards(), borrows.finish.take());
        let state = Mutex::new(State {
            running,
            claims,
            outcome: None,
            guards,
            copies: mem::take(&mut borrows.copies),
            callbacks: Vec::new(),
            callback_thread: None,
        });
        let request =
            Arc::new(Request { state, place, has_ended: AtomicBool::new(false), ended: Condvar::new() });
        request.clone().wake();
        let work = Self { request, result: OnceLock::new(), finish, membership: membership.clone() };
        match work.error() {
            Some(error) if matches!(error.kind(), ErrorKind::InvalidArgument | ErrorKind::Unsupported) => {
                Err(exception(py, &error))
            }
            _ => Ok(work),
        }
    }

    /// Lets the communicator cancel this receive when it is closed by an exception.
    pub fn note_receive(&self) {
        self.membership.note_receive(Arc::<Request>::downgrade(&self.request));
    }

    fn error(&self) -> Option<allfold::Error> {
        self.request
            .has_ended()
            .then(|| self.request.state.lock().outcome.as_ref()?.as_ref().err().cloned())?
    }

    fn wait_for_end(&self, py: Python<'_>, timeout: Option<f64>, yield_for: Duration) -> PyResult<()> {
        let longest = timeout.map(|timeout| seconds("timeout", timeout)).transpose()?;
        let deadline = longest.map(|longest| (Instant::now() + longest, longest));
        while !self.request.has_ended() {
            self.membership.check_process()?;
            py.check_signals()?;
            let mut sleep = SLEEP;
            if let Some((deadline, longest)) = deadline {
                let late =
                    || PyTimeoutError::new_err(format!("the call is still in flight after {longest:?}"));
                sleep = sleep.min(deadline.checked_duration_since(Instant::now()).ok_or_else(late)?);
            }
            py.detach(|| self.request.wait_for(sleep, yield_for));
        }
        Ok(())
    }

    fn result(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        self.request.release(py);
        if self.result.get().is_none() {
            let outcome = self.request.state.lock().outcome.clone().expect("the call has ended");
            let _ = self.result.set(match outcome {
                Ok(outcome) => Ok(outcome.finish(py, self.finish.as_ref())?),
                Err(error) => Err(error),
            });
        }
        let result = self.result.get().expect("it was just set").as_ref();
        result.map(|value| value.clone_ref(py)).map_err(|error| exception(py, error))
    }
}

#[pymethods]
impl Work {
    /// Return the call's result or raise its error, any number of times. A GPU's part is done too.
    ///
    /// After `timeout` seconds it raises the built-in `TimeoutError`, and the call goes on.
    #[pyo3(signature = (timeout = None))]
    fn wait(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<Py<PyAny>> {
        self.wait_for_end(py, timeout, YIELD_FOR)?;
        self.result(py)
    }

    /// Whether the call has ended.
    fn done(&self) -> bool {
        self.request.has_ended()
    }

    /// The call's error, if it has ended with one. It does not wait.
    fn exception(&self, py: Python<'_>) -> Option<Py<PyBaseException>> {
        let error = self.error()?;
        self.request.release(py);
        Some(exception(py, &error).into_value(py))
    }

    /// Withdraw a receive that no message has matched, and tell whether it was.
    ///
    /// After `True` it has ended with `CancelledError`, and a later receive gets the message. After
    /// `False` the call goes on. Other calls cannot be cancelled.
    fn cancel(&self, py: Python<'_>) -> PyResult<bool> {
        self.membership.check_process()?;
        if py.detach(|| self.request.cancel()) {
            while !self.done() {
                py.detach(|| self.request.wait_for(SLEEP, YIELD_FOR));
            }
            self.request.release(py);
            return Ok(true);
        }
        Ok(self.error().is_some_and(|error| error.kind() == ErrorKind::Cancelled))
    }

    /// Call `callback(self)` at the end: now if the call has ended, else on the callback thread.
    ///
    /// That one thread runs callbacks in turn. They may make calls and wait for them, but must not
    /// wait for another callback.
    fn add_done_callback(this: &Bound<'_, Self>, callback: &Bound<'_, PyAny>) -> PyResult<()> {
        if !callback.is_callable() {
            return Err(PyTypeError::new_err(format!("the callback {callback:?} cannot be called")));
        }
        let request = &this.get().request;
        if !request.has_ended() {
            let callback_thread = CallbackThread::get(this.py()).map_err(|reason| {
                raise(ErrorKind::Io, format_args!("cannot start the callback thread: {reason}"))
            })?;
            let mut state = request.state.lock();
            if state.running.is_some() {
                state.callbacks.push((
                    callback.clone().unbind(),
                    this.clone().unbind(),
                    Position::of_new_callback(),
                ));
                state.callback_thread = Some(callback_thread);
                return Ok(());
            }
        }
        if let Err(error) = callback.call1((this,)) {
            // Ctrl-C is the caller's. The callback's own errors are reported as on the callback thread.
            if !error.is_instance_of::<PyException>(this.py()) {
                return Err(error);
            }
            error.write_unraisable(this.py(), Some(callback));
        }
        Ok(())
    }

    /// Private, for PyTorch: withdraws the callbacks of a call in flight, and sleeps until its end.
    ///
    /// The end then wakes no other thread. Yielding would keep this core from the progress thread, which
    /// could be left waiting behind another rank's Python.
    fn _join(&self, py: Python<'_>, timeout: Option<f64>) -> PyResult<()> {
        if !self.done() {
            self.membership.check_process()?;
        }
        let mut state = self.request.state.lock();
        let callbacks = state.callback_thread.take().map(|_| mem::take(&mut state.callbacks));
        drop(state);
        drop(callbacks);
        self.wait_for_end(py, timeout, Duration::ZERO)
    }

    fn __repr__(&self) -> &'static str {
        if self.done() { "<allfold.Work, ended>" } else { "<allfold.Work, in flight>" }
    }
}

impl Drop for Work {
    fn drop(&mut self) {
        let callback_thread =
            (!self.done()).then(|| Python::try_attach(|py| CallbackThread::get(py).ok())).flatten().flatten();
        let mut state = self.request.state.lock();
        if state.running.is_none() {
            drop(state);
            Python::try_attach(|py| self.request.release(py));
        } else if callback_thread.is_some() {
            state.callback_thread = callback_thread;
        } else {
            // Python is exiting, and the call may yet write to its arrays.
            mem::forget(mem::take(&mut state.guards));
        }
    }
}
