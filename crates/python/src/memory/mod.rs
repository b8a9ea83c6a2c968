//! The memory of Python's arrays, and new arrays for results.

mod array;
mod buffer;
mod claims;
mod copies;
mod dlpack;
mod footprint;
mod item;
mod region;
mod staging;
mod torch;

use std::fmt;

use allfold::DType;
pub use array::{Allocation, Array};
pub use claims::{Access, ClaimTable, Claims};
pub use copies::{Copies, LastBegun, QueuedCopies};
pub use footprint::Footprint;
pub use item::Item;
use pyo3::{
    exceptions::{PyException, PyTypeError},
    intern,
    prelude::*,
};
pub use region::{Place, Region};
pub use staging::{Staging, Strided};

use crate::{errors::invalid, values::dtype_named};

/// Keeps an array's memory in place until it is dropped, which needs the interpreter lock.
pub enum Guard {
    Object(Py<PyAny>),
    Buffer(buffer::Export),
}

/// What an array says about itself.
pub struct View {
    pub region: Region,
    /// Or the array's own words for a type that no call takes.
    pub item: Result<Item, String>,
    pub place: Place,
    pub is_writable: bool,
    /// Set if a call cannot use the memory as it lies.
    pub strided: Option<Box<Strided>>,
    /// The lengths of all axes but the first.
    pub row_shape: Vec<usize>,
    pub guard: Guard,
}

impl View {
    /// Looks at `object`, which errors call `name`. A GPU array is made ready for `stream`.
    #[inline]
    pub fn of(object: &Bound<'_, PyAny>, name: &dyn fmt::Display, stream: usize) -> PyResult<Self> {
        if let Ok(raw) = object.cast_exact::<RawBuffer>() {
            let RawBuffer { region, dtype, place, .. } = *raw.get();
            let guard = Guard::Object(object.clone().unbind());
            let (item, row_shape) = (Ok(Item::Number(dtype)), Vec::new());
            return Ok(Self { region, item, place, is_writable: true, strided: None, row_shape, guard });
        }
        let refusal = match buffer::view(object) {
            Some(Ok(view)) => return Ok(view),
            other => other.and_then(Result::err),
        };
        let py = object.py();
        let cause = match object.hasattr(intern!(py, "__dlpack__"))?.then(|| dlpack::view(object, stream)) {
            Some(Ok(view)) => return Ok(view),
            Some(Err(error)) if !error.is_instance_of::<PyException>(py) => {
                return Err(error);
            }
            other => refusal.or(other.and_then(Result::err)),
        };
        let kind = object.get_type().name()?;
        let error = PyTypeError::new_err(match &cause {
            Some(cause) => format!("{name}, a {kind}, cannot lend its memory: {}", cause.value(py)),
            None => format!("{name} must be an array with the buffer protocol or DLPack, not {kind}"),
        });
        error.set_cause(py, cause);
        Err(error)
    }
}

/// Private and unchecked: `count` contiguous elements at `address`, which `owner` keeps alive.
///
/// `device` is a CUDA device's number, or -1 for host memory. `stream` is a `cudaStream_t`.
#[pyclass(frozen, module = "allfold._native")]
pub struct RawBuffer {
    region: Region,
    dtype: DType,
    place: Place,
    _owner: Py<PyAny>,
}

#[pymethods]
impl RawBuffer {
    #[new]
    #[pyo3(signature = (address, count, dtype, owner, device = -1, stream = 0, /))]
    fn new(
        address: usize,
        count: usize,
        dtype: &str,
        owner: Py<PyAny>,
        device: i32,
        stream: usize,
    ) -> PyResult<Self> {
        let dtype = dtype_named(dtype)?;
        let fits = |&bytes: &usize| (address != 0 || bytes == 0) && address.checked_add(bytes).is_some();
        let bytes = count.checked_mul(dtype.size()).filter(fits);
        let bytes =
            bytes.ok_or_else(|| invalid(format_args!("there are no {count} elements at {address:#x}")))?;
        let place = usize::try_from(device).map_or(Place::Host, |ordinal| Place::Cuda { ordinal, stream });
        Ok(Self { region: Region { address, bytes }, dtype, place, _owner: owner })
    }
}
