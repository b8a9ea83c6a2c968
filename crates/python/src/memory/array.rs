//! The results that calls return in new memory.
#![allow(unsafe_code)]

use std::{ffi::c_int, ops::DerefMut, ptr, sync::Arc};

use pyo3::{exceptions::PyBufferError, ffi, prelude::*, types::PyTuple};

use super::{Item, Place, Region, buffer, dlpack};
use allfold::DType;

/// Memory that a call allocated.
pub struct Allocation {
    pub region: Region,
    pub place: Place,
    pub _owner: Box<dyn Send + Sync>,
}

impl Allocation {
    pub fn on_host<T: Send + Sync + 'static>(mut elements: Vec<T>) -> Self {
        // An empty vector of bytes has an address that is misaligned for wider types.
        elements.reserve_exact(usize::from(elements.is_empty()) * 16);
        Self::holding(elements)
    }

    /// Host memory whose elements stay where they are when their owner moves.
    pub fn holding<T>(mut elements: impl DerefMut<Target = [T]> + Send + Sync + 'static) -> Self {
        let region =
            Region { address: elements.as_mut_ptr().expose_provenance(), bytes: size_of_val(&*elements) };
        Self { region, place: Place::Host, _owner: Box::new(elements) }
    }
}

/// A result in new memory. `numpy.asarray` and any `from_dlpack` take it without a copy.
#[pyclass(frozen, module = "allfold")]
#[derive(Clone)]
pub struct Array {
    pub(super) memory: Arc<Allocation>,
    pub(super) item: Item,
    pub(super) shape: Vec<usize>,
    byte_strides: Vec<usize>,
}

impl Array {
    pub fn new(memory: impl Into<Arc<Allocation>>, item: Item, shape: Vec<usize>) -> Self {
        let mut array = Self { memory: memory.into(), item, shape, byte_strides: Vec::new() };
        array.byte_strides = array.strides(item.size()).collect();
        array
    }

    /// The step along each axis, where neighbouring elements are `unit` apart.
    pub(super) fn strides(&self, unit: usize) -> impl Iterator<Item = usize> {
        (1..=self.shape.len()).map(move |axis| unit * self.shape[axis..].iter().product::<usize>())
    }

    fn format(&self) -> PyResult<&'static std::ffi::CStr> {
        let (place, item) = (self.memory.place, self.item);
        let way = if matches!(item, Item::Record(_)) { "numpy.asarray" } else { "from_dlpack" };
        let refusal = || PyBufferError::new_err(format!("an array of {item} {place} needs `{way}`"));
        buffer::format(item).filter(|_| place == Place::Host).ok_or_else(refusal)
    }
}

#[pymethods]
impl Array {
    /// The length of each axis.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, &self.shape)
    }

    /// The name of the elements' type.
    #[getter]
    fn dtype(&self) -> &'static str {
        self.item.name()
    }

    unsafe fn __getbuffer__(this: Bound<'_, Self>, view: *mut ffi::Py_buffer, flags: c_int) -> PyResult<()> {
        let (array, asks) = (this.get(), |flag| flags & flag == flag);
        let (Region { address, bytes }, format) = (array.memory.region, array.format()?);
        if asks(ffi::PyBUF_F_CONTIGUOUS) && array.shape.len() > 1 {
            return Err(PyBufferError::new_err("the array is in C order"));
        }
        let data = ptr::with_exposed_provenance_mut(address);
        // SAFETY: Python gives a struct to fill. It then holds `this`, which owns the memory, the
        // shape and the strides, and never changes.
        unsafe {
            if ffi::PyBuffer_FillInfo(view, this.as_ptr(), data, bytes as isize, 0, flags) != 0 {
                return Err(PyErr::fetch(this.py()));
            }
            if asks(ffi::PyBUF_ND) {
                ((*view).ndim, (*view).itemsize) = (array.shape.len() as c_int, array.item.size() as isize);
                (*view).shape = array.shape.as_ptr().cast_mut().cast();
                if asks(ffi::PyBUF_STRIDES) {
                    (*view).strides = array.byte_strides.as_ptr().cast_mut().cast();
                }
                if asks(ffi::PyBUF_FORMAT) {
                    (*view).format = format.as_ptr().cast_mut();
                }
            }
        }
        Ok(())
    }

    /// NumPy asks this only once the buffer protocol has refused, and would else wrap the array as an object.
    #[pyo3(signature = (dtype = None, copy = None))]
    fn __array__<'py>(
        this: &Bound<'py, Self>,
        dtype: Option<&Bound<'py, PyAny>>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        // NumPy converts to the type that it wants by itself.
        let _ = dtype;
        let (array, numpy) = (this.get(), this.py().import("numpy")?);
        let Item::Record(record) = array.item else {
            array.format()?;
            return numpy.call_method1("array", (this,));
        };
        let bytes = Self::new(array.memory.clone(), Item::Number(DType::U8), vec![array.memory.region.bytes]);
        let dtype = match &record.dtype {
            Some(dtype) => dtype.bind(this.py()).clone(),
            None => numpy.call_method1("dtype", (format!("V{}", array.item.size()),))?,
        };
        let view = numpy.call_method1("ndarray", (&array.shape, dtype, bytes))?;
        if copy == Some(true) { view.call_method0("copy") } else { Ok(view) }
    }

    fn __dlpack_device__(&self) -> (i32, i32) {
        dlpack::device(self.memory.place)
    }

    #[pyo3(signature = (*, stream = None, max_version = None, dl_device = None, copy = None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<isize>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(i32, i32)>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        // The call has ended on the GPU too, so any stream may read its result.
        let _ = stream;
        if copy == Some(true) || dl_device.is_some_and(|device| device != self.__dlpack_device__()) {
            return Err(PyBufferError::new_err(
                "an allfold.Array only shares its memory: copy it afterwards",
            ));
        }
        dlpack::lend(py, self, max_version.is_some_and(|(major, _)| major >= 1))
    }

    fn __repr__(&self) -> String {
        format!("<allfold.Array of {}, shape {:?}, {}>", self.dtype(), self.shape, self.memory.place)
    }
}
