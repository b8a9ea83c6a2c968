//! A short way to the memory of PyTorch's CPU tensors, whose `__dlpack__` takes several microseconds.

use pyo3::{exceptions::PyBufferError, intern, prelude::*, sync::PyOnceLock, types::PyDict};

/// `torch.Tensor` and `torch.utils.dlpack.to_dlpack`.
static TORCH: PyOnceLock<(Py<PyAny>, Py<PyAny>)> = PyOnceLock::new();

/// The DLPack capsule of `object`, if that is an ordinary tensor in host memory.
pub fn capsule<'py>(object: &Bound<'py, PyAny>) -> PyResult<Option<Bound<'py, PyAny>>> {
    let py = object.py();
    let Ok((class, to_dlpack)) = TORCH.get_or_try_init(py, || find(py)) else { return Ok(None) };
    if !object.is_instance(class.bind(py))? {
        return Ok(None);
    }
    // DLPack has no word for this, and torch would lend the memory with the wrong sign.
    if object.call_method0(intern!(py, "is_neg"))?.is_truthy()? {
        return Err(PyBufferError::new_err("its negative bit is set; use tensor.resolve_neg()"));
    }
    let is_ordinary = object.get_type().is(class)
        && object.getattr(intern!(py, "is_cpu"))?.is_truthy()?
        && !object.getattr(intern!(py, "requires_grad"))?.is_truthy()?
        && !object.call_method0(intern!(py, "is_conj"))?.is_truthy()?;
    // For any other, `__dlpack__` has the better error.
    Ok(is_ordinary.then(|| to_dlpack.bind(py).call1((object,)).ok()).flatten())
}

/// Fails unless torch has been imported.
fn find(py: Python<'_>) -> PyResult<(Py<PyAny>, Py<PyAny>)> {
    let modules = py.import(intern!(py, "sys"))?.getattr(intern!(py, "modules"))?.cast_into::<PyDict>()?;
    let member = |module, name| Ok::<_, PyErr>(modules.as_any().get_item(module)?.getattr(name)?.unbind());
    Ok((member("torch", "Tensor")?, member("torch.utils.dlpack", "to_dlpack")?))
}
