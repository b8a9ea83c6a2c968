//! Borrowing and lending memory through DLPack, version 1 and the form before it.
#![allow(unsafe_code)]

use std::{
    ffi::{CStr, c_void},
    ptr, slice,
};

use allfold::DType;
use pyo3::{
    exceptions::{PyBufferError, PyTypeError},
    ffi, intern,
    prelude::*,
    types::{PyCapsule, PyDict},
};

use super::{Array, Guard, Item, Place, Region, Strided, View, torch};

const CPU: i32 = 1;
const CUDA: i32 = 2;
const CUDA_HOST: i32 = 3;
const CUDA_MANAGED: i32 = 13;
/// How DLPack names CUDA's default stream.
const DEFAULT_STREAM: usize = 1;

const READ_ONLY: u64 = 1;
const IS_COPY: u64 = 2;
/// The packages whose arrays never change.
const IMMUTABLE_LIBRARIES: [&str; 4] = ["jax", "jaxlib", "pyarrow", "tensorflow"];

#[repr(C)]
struct Tensor {
    data: *mut c_void,
    device: [i32; 2],
    ndim: i32,
    code: u8,
    bits: u8,
    lanes: u16,
    shape: *const i64,
    strides: *const i64,
    byte_offset: u64,
}

#[repr(C)]
struct Unversioned {
    tensor: Tensor,
    context: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Self)>,
}

#[repr(C)]
struct Versioned {
    version: [u32; 2],
    context: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Self)>,
    flags: u64,
    tensor: Tensor,
}

/// One of the two structs that a capsule can hold.
trait Managed {
    const NAME: &CStr;
    fn new(tensor: Tensor) -> Self;
}

impl Managed for Unversioned {
    const NAME: &CStr = c"dltensor";
    fn new(tensor: Tensor) -> Self {
        Self { tensor, context: ptr::null_mut(), deleter: Some(delete) }
    }
}

impl Managed for Versioned {
    const NAME: &CStr = c"dltensor_versioned";
    fn new(tensor: Tensor) -> Self {
        Self { version: [1, 0], context: ptr::null_mut(), deleter: Some(delete), flags: 0, tensor }
    }
}

fn code_and_bits(item: Item) -> Option<(u8, u8)> {
    let code = match item {
        Item::Number(DType::I8 | DType::I16 | DType::I32 | DType::I64) => 0,
        Item::Number(DType::U8 | DType::U16 | DType::U32 | DType::U64) => 1,
        Item::Number(DType::Bf16) => 4,
        Item::Number(DType::Bool) => 6,
        Item::Number(_) => 2,
        Item::Complex(_) => 5,
        Item::Record(_) => return None,
    };
    Some((code, item.size() as u8 * 8))
}

pub fn device(place: Place) -> (i32, i32) {
    match place {
        Place::Host => (CPU, 0),
        Place::Cuda { ordinal, .. } => (CUDA, ordinal as i32),
    }
}

/// Borrows `object`'s memory. The capsule is kept unconsumed, so that its maker's destructor ends the array.
pub fn view(object: &Bound<'_, PyAny>, stream: usize) -> PyResult<View> {
    if let Some(capsule) = torch::capsule(object)? {
        return read(capsule, Place::Host, || false);
    }
    let py = object.py();
    let (kind, ordinal): (i32, usize) = object.call_method0(intern!(py, "__dlpack_device__"))?.extract()?;
    let place = match kind {
        CPU | CUDA_HOST => Place::Host,
        CUDA | CUDA_MANAGED => Place::Cuda { ordinal, stream },
        _ => {
            return Err(PyBufferError::new_err(format!(
                "its device, of DLPack type {kind}, is not supported"
            )));
        }
    };
    let request = |versioned: bool| {
        let keywords = PyDict::new(py);
        if place != Place::Host {
            keywords.set_item(intern!(py, "stream"), stream.max(DEFAULT_STREAM))?;
        }
        if versioned {
            keywords.set_item(intern!(py, "max_version"), (1, 0))?;
            keywords.set_item(intern!(py, "copy"), false)?;
        }
        object.call_method(intern!(py, "__dlpack__"), (), Some(&keywords))
    };
    let capsule = match request(true) {
        Err(error) if error.is_instance_of::<PyTypeError>(py) => request(false),
        capsule => capsule,
    };
    read(capsule?, place, || is_immutable(object))
}

/// Reads a capsule. One from before version 1 does not tell whether its array `is_immutable`.
fn read(capsule: Bound<'_, PyAny>, place: Place, is_immutable: impl Fn() -> bool) -> PyResult<View> {
    let capsule = capsule.cast_into::<PyCapsule>()?;
    // SAFETY: a capsule with one of these names holds that struct, valid for as long as the capsule.
    // Every version starts with its number.
    let (tensor, flags) = unsafe {
        if capsule.is_valid_checked(Some(Versioned::NAME)) {
            let managed = capsule.pointer_checked(Some(Versioned::NAME))?;
            let major = managed.cast::<u32>().read();
            if major != 1 {
                return Err(PyBufferError::new_err(format!("DLPack version {major} is not supported")));
            }
            let managed = managed.cast::<Versioned>().as_ref();
            (&managed.tensor, managed.flags)
        } else {
            let managed = capsule.pointer_checked(Some(Unversioned::NAME))?.cast::<Unversioned>().as_ref();
            (&managed.tensor, if is_immutable() { READ_ONLY } else { 0 })
        }
    };
    let axes = |values: *const i64| {
        // SAFETY: the shape and the strides are each null, or have a value for every axis.
        if values.is_null() { &[] } else { unsafe { slice::from_raw_parts(values, tensor.ndim as usize) } }
    };
    let (shape, strides) = (axes(tensor.shape), axes(tensor.strides));
    let count = shape.iter().fold(1usize, |count, &len| count.saturating_mul(len as usize));
    let Tensor { code, bits, lanes, .. } = *tensor;
    let complex = [DType::F32, DType::F64, DType::F16].map(Item::Complex);
    let mut items = DType::ALL.iter().copied().map(Item::Number).chain(complex);
    let item = items.find(|&item| lanes == 1 && code_and_bits(item) == Some((code, bits)));
    let address = tensor.data.expose_provenance() + tensor.byte_offset as usize;
    if address == 0 && count > 0 {
        return Err(PyBufferError::new_err("it has no storage"));
    }
    let item_bytes = usize::from(bits / 8);
    let axes = shape
        .iter()
        .zip(strides)
        .map(|(&len, &step)| (len as usize, (step as isize).wrapping_mul(item_bytes as isize)));
    Ok(View {
        region: Region { address, bytes: count.saturating_mul(item_bytes) },
        item: item.ok_or_else(|| format!("{bits}-bit elements of DLPack type {code}")),
        place,
        is_writable: flags & (READ_ONLY | IS_COPY) == 0,
        strided: Strided::new(address, item_bytes, axes.rev(), None),
        row_shape: shape.iter().skip(1).map(|&len| len as usize).collect(),
        guard: Guard::Object(capsule.into_any().unbind()),
    })
}

/// Whether `object` says in some other way that it is read-only. Unversioned DLPack has no flag for it.
fn is_immutable(object: &Bound<'_, PyAny>) -> bool {
    let says_so = |interface: &str| object.getattr(interface)?.get_item("data")?.get_item(1)?.is_truthy();
    let is_from_immutable_library = |class: Bound<'_, PyAny>| {
        let module = class.getattr("__module__").and_then(|module| module.extract::<String>());
        module.is_ok_and(|module| IMMUTABLE_LIBRARIES.contains(&module.split('.').next().unwrap_or("")))
    };
    object.get_type().mro().iter().any(is_from_immutable_library)
        || ["__array_interface__", "__cuda_array_interface__"]
            .into_iter()
            .any(|it| says_so(it).unwrap_or(false))
}

/// A lent struct, followed by all that it points to.
#[repr(C)]
struct Lent<M> {
    managed: M,
    _axes: Vec<i64>,
    _array: Array,
}

/// A capsule that shares `array`'s memory.
pub fn lend<'py>(py: Python<'py>, array: &Array, versioned: bool) -> PyResult<Bound<'py, PyAny>> {
    if versioned { capsule::<Versioned>(py, array) } else { capsule::<Unversioned>(py, array) }
}

fn capsule<'py, M: Managed>(py: Python<'py>, array: &Array) -> PyResult<Bound<'py, PyAny>> {
    let refusal = || PyBufferError::new_err(format!("an array of {} needs `numpy.asarray`", array.item));
    let (ndim, (code, bits)) = (array.shape.len(), code_and_bits(array.item).ok_or_else(refusal)?);
    let axes: Vec<i64> = array.shape.iter().copied().chain(array.strides(1)).map(|n| n as i64).collect();
    let tensor = Tensor {
        data: ptr::with_exposed_provenance_mut(array.memory.region.address),
        device: device(array.memory.place).into(),
        ndim: ndim as i32,
        code,
        bits,
        lanes: 1,
        shape: axes.as_ptr(),
        strides: axes[ndim..].as_ptr(),
        byte_offset: 0,
    };
    let lent = Box::into_raw(Box::new(Lent { managed: M::new(tensor), _axes: axes, _array: array.clone() }));
    // SAFETY: the name is static, and the pointer is freed once: by a consumer, or else by the capsule.
    unsafe {
        let capsule = ffi::PyCapsule_New(lent.cast(), M::NAME.as_ptr(), Some(delete_unconsumed::<M>));
        Bound::from_owned_ptr_or_err(py, capsule)
    }
}

unsafe extern "C" fn delete<M>(managed: *mut M) {
    // SAFETY: it is the first field of the box that `capsule` made.
    drop(unsafe { Box::from_raw(managed.cast::<Lent<M>>()) });
}

unsafe extern "C" fn delete_unconsumed<M: Managed>(capsule: *mut ffi::PyObject) {
    // SAFETY: a consumer renames the capsule, so with its first name it still owns the struct.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule, M::NAME.as_ptr()) != 0 {
            delete(ffi::PyCapsule_GetPointer(capsule, M::NAME.as_ptr()).cast::<M>());
        }
    }
}
