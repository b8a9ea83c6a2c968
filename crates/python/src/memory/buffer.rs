//! Borrowing memory through the buffer protocol.
#![allow(unsafe_code)]

use std::{ffi::CStr, hint, slice};

use allfold::DType;
use pyo3::{ffi, prelude::*};

use super::{Guard, Item, Place, Region, Strided, View};

/// An exported buffer. It is boxed because it may point into itself.
pub struct Export(Box<ffi::Py_buffer>);

// SAFETY: it is touched only to release it, and that is done with the interpreter lock.
unsafe impl Send for Export {}

impl Drop for Export {
    fn drop(&mut self) {
        // SAFETY: `view` filled it, and nothing else releases it.
        Python::try_attach(|_| unsafe { ffi::PyBuffer_Release(&mut *self.0) });
    }
}

/// `None` if `object` does not have the protocol.
///
/// PyO3's own buffer type refuses arrays with no axes, and ctypes' arrays, which give no strides.
pub fn view(object: &Bound<'_, PyAny>) -> Option<PyResult<View>> {
    // `Box::new` would become `calloc`, which is several times slower than `malloc`.
    let mut buffer = Box::write(hint::black_box(Box::new_uninit()), ffi::Py_buffer::new());
    // SAFETY: the object is alive, the lock is held, and the struct is ours to fill.
    unsafe {
        if ffi::PyObject_CheckBuffer(object.as_ptr()) == 0 {
            return None;
        }
        if ffi::PyObject_GetBuffer(object.as_ptr(), &mut *buffer, ffi::PyBUF_RECORDS_RO) != 0 {
            return Some(Err(PyErr::fetch(object.py())));
        }
    }
    let axes = |values: *mut isize| {
        // SAFETY: the shape and the strides are each null, or have a value for every axis.
        if values.is_null() { &[] } else { unsafe { slice::from_raw_parts(values, buffer.ndim as usize) } }
    };
    // SAFETY: the exporter has given a C string or null.
    let format = if buffer.format.is_null() { c"B" } else { unsafe { CStr::from_ptr(buffer.format) } };
    let region = Region { address: buffer.buf.expose_provenance(), bytes: buffer.len as usize };
    let (format, item_bytes, shape) = (format.to_bytes(), buffer.itemsize as usize, axes(buffer.shape));
    let (item, swapped) = match number(format, item_bytes) {
        Some((item, swapped)) => (Ok(item), swapped),
        // Every second piece is the name of a field.
        None if format.split(|&byte| byte == b':').step_by(2).any(|codes| codes.contains(&b'O')) => {
            (Err("Python objects".to_owned()), None)
        }
        None if hides_fields(object).unwrap_or(false) => {
            (Err("only some fields of a struct".to_owned()), None)
        }
        None => (Ok(Item::record(object, format, item_bytes)), None),
    };
    let strided = match axes(buffer.strides) {
        // Most arrays have one axis and no gaps.
        steps if steps.is_empty() || steps == [buffer.itemsize] => {
            swapped.and_then(|_| Strided::new(region.address, region.bytes, [].into_iter(), swapped))
        }
        steps => {
            let axes = shape.iter().zip(steps).map(|(&len, &step)| (len as usize, step));
            Strided::new(region.address, item_bytes, axes.rev(), swapped)
        }
    };
    Some(Ok(View {
        region,
        item,
        place: Place::Host,
        is_writable: buffer.readonly == 0,
        strided,
        row_shape: match shape {
            [] | [_] => Vec::new(),
            [_, rest @ ..] => rest.iter().map(|&len| len as usize).collect(),
        },
        guard: Guard::Buffer(Export(buffer)),
    }))
}

/// Whether it is NumPy's view of some fields, whose padding is the other fields.
#[cold]
fn hides_fields(array: &Bound<'_, PyAny>) -> PyResult<bool> {
    let layout = |array: &Bound<'_, PyAny>| -> PyResult<(usize, usize)> {
        Ok((array.getattr("itemsize")?.extract()?, array.getattr("dtype")?.getattr("names")?.len()?))
    };
    let ((bytes, fields), (base_bytes, base_fields)) = (layout(array)?, layout(&array.getattr("base")?)?);
    Ok(bytes == base_bytes && fields < base_fields)
}

/// Reads a format of the `struct` module, and gives the width of its numbers if their bytes are reversed.
#[inline(always)]
fn number(format: &[u8], size: usize) -> Option<(Item, Option<usize>)> {
    let (is_swapped, code) = match format {
        [b'@' | b'=', code @ ..] => (false, code),
        [order @ (b'<' | b'>' | b'!'), code @ ..] => {
            ((*order == b'<') != cfg!(target_endian = "little"), code)
        }
        code => (false, code),
    };
    let (item, width) = match code {
        [b'Z', part @ ..] => (Item::Complex(dtype(part, size / 2)?), size / 2),
        code => (Item::Number(dtype(code, size)?), size),
    };
    Some((item, is_swapped.then_some(width)))
}

/// The widths of the `struct` module's integers vary, so `size` decides.
#[inline(always)]
fn dtype(code: &[u8], size: usize) -> Option<DType> {
    Some(match (code, size) {
        (b"f", 4) => DType::F32,
        (b"d", 8) => DType::F64,
        (b"e", 2) => DType::F16,
        (b"?", 1) => DType::Bool,
        (b"b", 1) => DType::I8,
        (b"h", 2) => DType::I16,
        (b"i" | b"l" | b"n", 4) => DType::I32,
        (b"l" | b"q" | b"n", 8) => DType::I64,
        (b"B" | b"c", 1) => DType::U8,
        (b"H", 2) => DType::U16,
        (b"I" | b"L" | b"N", 4) => DType::U32,
        (b"L" | b"Q" | b"N", 8) => DType::U64,
        _ => return None,
    })
}

/// The format of a number, if the protocol has one.
pub fn format(item: Item) -> Option<&'static CStr> {
    let formats =
        [c"f", c"d", c"e", c"?", c"b", c"h", c"i", c"l", c"q", c"B", c"H", c"I", c"L", c"Q", c"Zf", c"Zd"];
    let is_usable =
        |format: &&CStr| item.size() == size_of::<std::ffi::c_long>() || ![c"l", c"L"].contains(format);
    let means_item = |format: &&CStr| number(format.to_bytes(), item.size()) == Some((item, None));
    formats.into_iter().filter(is_usable).find(means_item)
}
