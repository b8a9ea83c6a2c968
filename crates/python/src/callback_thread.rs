//! The one thread that takes the interpreter lock for calls that have ended: it runs their
//! callbacks, and releases the arrays of those that nobody waits for.

use std::{
    sync::{Arc, mpsc},
    thread,
    time::Duration,
};

use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::work::Request;

/// How long exit waits for callbacks that are still running.
const EXIT_TIMEOUT: Duration = Duration::from_secs(5);

/// Held only with the interpreter lock, so a fork never finds it taken.
static STATE: Mutex<State> = Mutex::new(State::Unstarted);

enum State {
    Unstarted,
    /// The receiver is disconnected once the thread has left the interpreter.
    Running(CallbackThread, mpsc::Receiver<()>),
    Stopped,
}

/// Where to send a request that has ended. `None` stops the thread.
#[derive(Clone)]
pub struct CallbackThread(mpsc::Sender<Option<Arc<Request>>>);

impl CallbackThread {
    /// Starts the thread, unless it is running.
    pub fn get(_: Python<'_>) -> Result<Self, String> {
        let state = &mut *STATE.lock();
        match state {
            State::Running(callback_thread, _) => Ok(callback_thread.clone()),
            State::Stopped => Err("Python is exiting".to_owned()),
            State::Unstarted => {
                let ((sender, requests), (running, ended)) = (mpsc::channel(), mpsc::channel());
                let thread = thread::Builder::new().name("allfold-callbacks".to_owned()).stack_size(8 << 20);
                let body = move || {
                    Python::try_attach(|py| deliver(py, requests));
                    drop(running);
                };
                thread.spawn(body).map_err(|error| error.to_string())?;
                *state = State::Running(Self(sender.clone()), ended);
                Ok(Self(sender))
            }
        }
    }

    pub fn send(&self, request: Arc<Request>) {
        // At exit it is leaked: dropping it here would take the interpreter lock.
        std::mem::forget(self.0.send(Some(request)));
    }
}

fn deliver(py: Python<'_>, mut requests: mpsc::Receiver<Option<Arc<Request>>>) {
    loop {
        let requests = &mut requests;
        match requests.try_recv().or_else(|_| py.detach(move || requests.recv())) {
            Ok(Some(request)) => request.deliver(py),
            _ => return,
        }
    }
}

/// Lets the callbacks that are due run, and ends the thread.
pub fn stop(py: Python<'_>) {
    let state = std::mem::replace(&mut *STATE.lock(), State::Stopped);
    if let State::Running(callback_thread, ended) = state {
        let _ = callback_thread.0.send(None);
        let _ = py.detach(move || ended.recv_timeout(EXIT_TIMEOUT));
    }
}

/// Forgets the parent's thread in a forked child.
pub fn disown() {
    std::mem::forget(std::mem::replace(&mut *STATE.lock(), State::Unstarted));
}
