//! Borrowing memory through the buffer protocol.
#![allow(unsafe_code)]

use std::{ffi::CStr, slice};

use allfold::DType;
use pyo3::{ffi, prelude::*};

use super::{ForeignType, Guard, Place, Region, View};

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
    let mut buffer = Box::new(ffi::Py_buffer::new());
    // SAFETY: the object is alive, the lock is held, and the struct is ours to fill.
    unsafe {
        if ffi::PyObject_CheckBuffer(object.as_ptr()) == 0 {
            return None;
        }
        if ffi::PyObject_GetBuffer(object.as_ptr(), &mut *buffer, ffi::PyBUF_FULL_RO) != 0 {
            return Some(Err(PyErr::fetch(object.py())));
        }
    }
    // SAFETY: the exporter has given a C string or null, and a length for each axis.
    let (format, shape, is_contiguous) = unsafe {
        (
            if buffer.format.is_null() { c"B" } else { CStr::from_ptr(buffer.format) },
            if buffer.shape.is_null() {
                &[]
            } else {
                slice::from_raw_parts(buffer.shape, buffer.ndim as usize)
            },
            ffi::PyBuffer_IsContiguous(&*buffer, b'C' as _) != 0,
        )
    };
    Some(Ok(View {
        region: Region { address: buffer.buf.expose_provenance(), bytes: buffer.len as usize },
        dtype: dtype(format.to_bytes(), buffer.itemsize as usize),
        place: Place::Host,
        is_writable: buffer.readonly == 0,
        is_contiguous,
        row_shape: match shape {
            [] | [_] => Vec::new(),
            [_, rest @ ..] => rest.iter().map(|&len| len as usize).collect(),
        },
        guard: Guard::Buffer(Export(buffer)),
    }))
}

/// Reads a format of the `struct` module. The widths of its integers vary, so `size` decides.
fn dtype(format: &[u8], size: usize) -> Result<DType, ForeignType> {
    let native_order = if cfg!(target_endian = "little") { b'<' } else { b'>' };
    let code = match format {
        [order, code @ ..] if [b'@', b'=', native_order].contains(order) => code,
        _ => format,
    };
    Ok(match (code, size) {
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
        (b"Zf" | b"Zd", _) => return Err(ForeignType::Complex),
        (b"O", _) => return Err(ForeignType::Other("Python objects".to_owned())),
        ([b'<' | b'>' | b'!', ..], _) => {
            return Err(ForeignType::Other("elements in another byte order".to_owned()));
        }
        _ => return Err(ForeignType::Other(format!("elements of format \"{}\"", format.escape_ascii()))),
    })
}

/// The format of `dtype`, if the protocol has one.
pub fn format(dtype: DType) -> Option<&'static CStr> {
    let formats = [c"f", c"d", c"e", c"?", c"b", c"h", c"i", c"l", c"q", c"B", c"H", c"I", c"L", c"Q"];
    let is_usable =
        |format: &&CStr| dtype.size() == size_of::<std::ffi::c_long>() || ![c"l", c"L"].contains(format);
    let means_dtype =
        |format: &&CStr| self::dtype(format.to_bytes(), dtype.size()).is_ok_and(|found| found == dtype);
    formats.into_iter().filter(is_usable).find(means_dtype)
}
