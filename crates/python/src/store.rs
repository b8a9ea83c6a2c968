//! A Python object as the store through which ranks meet.

use std::{io, sync::Arc};

use parking_lot::Mutex;
use pyo3::{
    exceptions::{PyException, PyTypeError},
    prelude::*,
    pybacked::PyBackedBytes,
    types::PyBytes,
};

#[derive(Clone)]
pub struct PythonStore(Arc<Shared>);

struct Shared {
    object: Py<PyAny>,
    raised: Mutex<Option<PyErr>>,
}

impl PythonStore {
    pub fn new(object: &Bound<'_, PyAny>) -> PyResult<Self> {
        if !(object.hasattr("set")? && object.hasattr("get")?) {
            let found = object.get_type().name()?;
            return Err(PyTypeError::new_err(format!(
                "`store` must be a folder's path, or have `set` and `get` methods, but it is a {found}"
            )));
        }
        Ok(Self(Arc::new(Shared { object: object.clone().unbind(), raised: Mutex::default() })))
    }

    /// Gives set-up's `error` the store's own exception as its cause. Ctrl-C replaces it.
    pub fn explain(&self, py: Python<'_>, error: PyErr) -> PyErr {
        let raised = self.0.raised.lock().take();
        match raised {
            Some(raised) if !raised.is_instance_of::<PyException>(py) => raised,
            cause => {
                error.set_cause(py, cause);
                error
            }
        }
    }

    fn call<T>(&self, call: impl FnOnce(&Bound<'_, PyAny>) -> PyResult<T>) -> io::Result<T> {
        let result = Python::try_attach(|py| {
            call(self.0.object.bind(py)).map_err(|raised| {
                let error = io::Error::other(raised.to_string());
                let _earlier = self.0.raised.lock().replace(raised);
                error
            })
        });
        result.unwrap_or_else(|| Err(io::Error::other("Python is exiting")))
    }
}

impl allfold::Store for PythonStore {
    fn set(&self, key: &str, value: &[u8]) -> io::Result<()> {
        self.call(|store| store.call_method1("set", (key, PyBytes::new(store.py(), value))).map(drop))
    }

    fn get(&self, key: &str) -> io::Result<Option<Vec<u8>>> {
        self.call(|store| {
            let value: Option<PyBackedBytes> = store.call_method1("get", (key,))?.extract()?;
            Ok(value.map(|value| value.to_vec()))
        })
    }
}
