//! The extension module `allfold._native`. Its types are declared in `python/allfold/_native.pyi`.
//!
//! A method of [`calls::Calls`] borrows its arrays ([`borrows`]) and describes its call without any
//! Python object ([`call`]), so that the call runs with the interpreter lock released. The threads
//! that move data never take that lock: what needs it after a call is left to the [`callback_thread`].

mod borrows;
mod call;
mod callback_order;
mod callback_thread;
mod calls;
mod communicator;
mod devices;
mod elastic;
mod errors;
mod interrupt;
mod late_host;
mod lightgbm;
mod logging;
mod membership;
mod memory;
mod store;
mod values;
mod work;

use std::{ffi::OsString, process::ExitCode};

use allfold_cli::Invocation;
use pyo3::{prelude::*, types::IntoPyDict};

/// Runs the `allfold` command, which `program` starts when it is given `prefix`.
#[pyfunction]
fn run_command(py: Python<'_>, program: OsString, prefix: Vec<OsString>, arguments: Vec<OsString>) -> u8 {
    let status = py.detach(|| allfold_cli::main(Invocation { program, prefix, arguments }));
    // An `ExitCode` does not tell its number.
    (0..=u8::MAX).find(|&number| ExitCode::from(number) == status).unwrap_or(1)
}

/// Ends all calls and callbacks while the interpreter is still whole.
#[pyfunction]
fn at_exit(py: Python<'_>, uncaught: Option<&Bound<'_, PyAny>>) {
    membership::close_all(py, uncaught, || callback_thread::stop(py));
    logging::stop(py);
}

/// A forked child has its parent's links but none of its threads, and must touch neither.
#[pyfunction]
fn after_fork() {
    membership::disown_all();
    memory::ClaimTable::reset_after_fork();
    callback_thread::disown();
    logging::disown();
}

#[pymodule(gil_used = true)]
fn _native(module: &Bound<'_, PyModule>) -> PyResult<()> {
    let py = module.py();
    module.add("__version__", env!("CARGO_PKG_VERSION"))?;
    module.add_class::<calls::Calls>()?;
    module.add_class::<communicator::Communicator>()?;
    module.add_class::<elastic::Steps>()?;
    module.add_class::<lightgbm::LightGbmHooks>()?;
    module.add_class::<memory::Array>()?;
    module.add_class::<memory::RawBuffer>()?;
    module.add_class::<values::CollectiveStats>()?;
    module.add_class::<values::ErrorFeedback>()?;
    module.add_class::<values::PremulSum>()?;
    module.add_class::<work::Work>()?;
    module.add_function(wrap_pyfunction!(run_command, module)?)?;
    module.add_function(wrap_pyfunction!(communicator::join_for_torch, module)?)?;

    py.import("allfold._exit")?.call_method1("register", (wrap_pyfunction!(at_exit, module)?,))?;
    if let Some(register) = py.import("os")?.getattr_opt("register_at_fork")? {
        let hooks = [("after_in_child", wrap_pyfunction!(after_fork, module)?)].into_py_dict(py)?;
        register.call((), Some(&hooks))?;
    }
    Ok(())
}
