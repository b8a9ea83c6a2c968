//! Waiting without the interpreter lock, while signal handlers still run.

use std::cell::Cell;

use pyo3::prelude::*;

use crate::errors::exception;

thread_local! {
    /// What a signal handler raised during this thread's call.
    static RAISED: Cell<Option<PyErr>> = const { Cell::new(None) };
    static IS_MAIN: Cell<Option<bool>> = const { Cell::new(None) };
}

/// Runs `call` with the lock released. If a signal handler ended it, the handler's exception wins.
#[inline]
pub fn released<T: Send>(py: Python<'_>, call: impl FnOnce() -> allfold::Result<T> + Send) -> PyResult<T> {
    let result = py.detach(call);
    match take_raised() {
        Some(raised) => Err(raised),
        None => result.map_err(|error| exception(py, &error)),
    }
}

#[inline]
pub fn take_raised() -> Option<PyErr> {
    RAISED.take()
}

/// Runs the signal handlers that are due, and tells whether one raised.
pub fn is_interrupted() -> bool {
    // Only the main thread runs handlers, so the others need not queue for the lock.
    if IS_MAIN.get() == Some(false) {
        return false;
    }
    let check = |py: Python<'_>| {
        py.check_signals()?;
        if IS_MAIN.get().is_none() {
            let threading = py.import("threading")?;
            let main = threading.call_method0("main_thread")?.getattr("ident")?;
            IS_MAIN.set(Some(main.eq(threading.call_method0("get_ident")?)?));
        }
        Ok(())
    };
    Python::try_attach(check).and_then(Result::err).map(|raised| RAISED.set(Some(raised))).is_some()
}
