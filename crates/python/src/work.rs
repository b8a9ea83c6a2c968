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
    call::{Outcome, Running},
    callback_order::Position,
    courier::Courier,
    devices::settle,
    errors::{exception, raise},
    membership::{Cancel, Membership},
    memory::{Claims, Keeper, Place},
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
pub struct Flight {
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
    keepers: Vec<Keeper>,
    callbacks: Vec<(Py<PyAny>, Py<Work>, Position)>,
    /// Set once something has to be done in Python at the end.
    courier: Option<Courier>,
}

impl Wake for Flight {
    fn wake(self: Arc<Self>) {
        let mut state = self.state.lock();
        let Some((running, _)) = &mut state.running else { return };
        let waker = Waker::from(self.clone());
        let Poll::Ready(outcome) = running.poll(&mut Context::from_waker(&waker)) else { return };
        // Its group counts it until the courier has it, so that exit runs its callbacks.
        let _counted = state.running.take();
        state.claims = None;
        state.outcome = Some(outcome);
        self.has_ended.store(true, Ordering::Release);
        let courier = state.courier.take();
        drop((state, waker));
        self.ended.notify_all();
        if let Some(courier) = courier {
            courier.send(self);
        }
    }
}

impl Cancel for Flight {
    fn cancel(&self) -> bool {
        self.state.lock().running.as_ref().is_some_and(|(running, _)| running.cancel())
    }
}

impl Flight {
    fn has_ended(&self) -> bool {
        self.has_ended.load(Ordering::Acquire)
    }

    fn wait_for(&self, patience: Duration) {
        let start = Instant::now();
        while !self.has_ended() && start.elapsed() < YIELD_FOR.min(patience) {
            thread::yield_now();
        }
        self.ended.wait_while_for(&mut self.state.lock(), |state| state.running.is_some(), patience);
    }

    /// Releases the arrays of a call that has ended.
    fn release(&self, py: Python<'_>) {
        let mut state = self.state.lock();
        let (keepers, has_failed) = (mem::take(&mut state.keepers), matches!(state.outcome, Some(Err(_))));
        drop(state);
        if has_failed && !keepers.is_empty() && self.place != Place::Host {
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
    flight: Arc<Flight>,
    result: OnceLock<allfold::Result<Py<PyAny>>>,
    membership: Arc<Membership>,
}

impl Work {
    /// Watches `running`. If its own checks refused it, that is raised now.
    pub fn new(
        py: Python<'_>,
        running: Box<dyn Running>,
        claims: Option<Claims>,
        place: Place,
        keepers: Vec<Keeper>,
        membership: &Arc<Membership>,
    ) -> PyResult<Self> {
        let running = Some((running, membership.in_flight.clone()));
        let state = Mutex::new(State {
            running,
            claims,
            outcome: None,
            keepers,
            callbacks: Vec::new(),
            courier: None,
        });
        let flight =
            Arc::new(Flight { state, place, has_ended: AtomicBool::new(false), ended: Condvar::new() });
        flight.clone().wake();
        let work = Self { flight, result: OnceLock::new(), membership: membership.clone() };
        match work.error() {
            Some(error) if matches!(error.kind(), ErrorKind::InvalidArgument | ErrorKind::Unsupported) => {
                Err(exception(py, &error))
            }
            _ => Ok(work),
        }
    }

    /// Lets the communicator cancel this receive when it is closed by an exception.
    pub fn note_receive(&self) {
        self.membership.note_receive(Arc::<Flight>::downgrade(&self.flight));
    }

    fn error(&self) -> Option<allfold::Error> {
        self.flight.has_ended().then(|| self.flight.state.lock().outcome.as_ref()?.as_ref().err().cloned())?
    }

    fn result(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        self.flight.release(py);
        if self.result.get().is_none() {
            let outcome = self.flight.state.lock().outcome.clone().expect("the call has ended");
            let _ = self.result.set(match outcome {
                Ok(outcome) => Ok(outcome.into_python(py)?),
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
        let patience = timeout.map(|timeout| seconds("timeout", timeout)).transpose()?;
        let deadline = patience.map(|patience| (Instant::now() + patience, patience));
        while !self.flight.has_ended() {
            self.membership.check_process()?;
            py.check_signals()?;
            let mut sleep = SLEEP;
            if let Some((deadline, patience)) = deadline {
                let late =
                    || PyTimeoutError::new_err(format!("the call is still in flight after {patience:?}"));
                sleep = sleep.min(deadline.checked_duration_since(Instant::now()).ok_or_else(late)?);
            }
            py.detach(|| self.flight.wait_for(sleep));
        }
        self.result(py)
    }

    /// Whether the call has ended.
    fn done(&self) -> bool {
        self.flight.has_ended()
    }

    /// The call's error, if it has ended with one. It does not wait.
    fn exception(&self, py: Python<'_>) -> Option<Py<PyBaseException>> {
        let error = self.error()?;
        self.flight.release(py);
        Some(exception(py, &error).into_value(py))
    }

    /// Withdraw a receive that no message has matched, and tell whether it was.
    ///
    /// After `True` it has ended with `CancelledError`, and a later receive gets the message. After
    /// `False` the call goes on. Other calls cannot be cancelled.
    fn cancel(&self, py: Python<'_>) -> PyResult<bool> {
        self.membership.check_process()?;
        if py.detach(|| self.flight.cancel()) {
            while !self.done() {
                py.detach(|| self.flight.wait_for(SLEEP));
            }
            self.flight.release(py);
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
        let flight = &this.get().flight;
        if !flight.has_ended() {
            let courier = Courier::get(this.py()).map_err(|reason| {
                raise(ErrorKind::Io, format_args!("cannot start the callback thread: {reason}"))
            })?;
            let mut state = flight.state.lock();
            if state.running.is_some() {
                state.callbacks.push((
                    callback.clone().unbind(),
                    this.clone().unbind(),
                    Position::of_new_callback(),
                ));
                state.courier = Some(courier);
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

    fn __repr__(&self) -> &'static str {
        if self.done() { "<allfold.Work, ended>" } else { "<allfold.Work, in flight>" }
    }
}

impl Drop for Work {
    fn drop(&mut self) {
        let courier =
            (!self.done()).then(|| Python::try_attach(|py| Courier::get(py).ok())).flatten().flatten();
        let mut state = self.flight.state.lock();
        if state.running.is_none() {
            drop(state);
            Python::try_attach(|py| self.flight.release(py));
        } else if courier.is_some() {
            state.courier = courier;
        } else {
            // Python is exiting, and the call may yet write to its arrays.
            mem::forget(mem::take(&mut state.keepers));
        }
    }
}
