//! What the elements of a Python array are.

use std::{collections::BTreeMap, fmt, ptr};

use allfold::{DType, DeviceCollective, RankDevice};
use parking_lot::Mutex;
use pyo3::{intern, prelude::*};

use crate::values::dtype_name;

#[derive(Clone, Copy, PartialEq)]
pub enum Item {
    Number(DType),
    /// Two floats of this type.
    Complex(DType),
    Record(&'static Record),
}

/// A struct or a string, which calls can move but not reduce. There is one for each type, made once.
pub struct Record {
    name: String,
    bytes: usize,
    /// NumPy's object for the type.
    pub dtype: Option<Py<PyAny>>,
}

impl PartialEq for Record {
    fn eq(&self, other: &Self) -> bool {
        ptr::eq(self, other)
    }
}

impl Item {
    /// The type of `array`, whose elements have `format` and `bytes`.
    pub fn record(array: &Bound<'_, PyAny>, format: &[u8], bytes: usize) -> Self {
        /// Held only with the interpreter lock.
        static KNOWN: Mutex<BTreeMap<(String, usize), &Record>> = Mutex::new(BTreeMap::new());
        // NumPy's format for one type changes with the array's alignment.
        let dtype = array.getattr(intern!(array.py(), "dtype")).ok();
        let name = dtype.as_ref().map_or_else(|| format.escape_ascii().to_string(), ToString::to_string);
        let new =
            || Record { name: name.clone(), bytes, dtype: dtype.as_ref().map(|it| it.clone().unbind()) };
        Self::Record(KNOWN.lock().entry((name.clone(), bytes)).or_insert_with(|| Box::leak(Box::new(new()))))
    }

    pub fn size(self) -> usize {
        match self {
            Self::Number(dtype) => dtype.size(),
            Self::Complex(part) => 2 * part.size(),
            Self::Record(record) => record.bytes,
        }
    }

    /// What NumPy or PyTorch calls it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Number(dtype) => dtype_name(dtype),
            Self::Complex(DType::F16) => "complex32",
            Self::Complex(DType::F32) => "complex64",
            Self::Complex(_) => "complex128",
            Self::Record(record) => &record.name,
        }
    }

    /// `calls`, with their bytes read as this type.
    #[inline]
    pub fn apply_to<D: RankDevice<u8>>(
        self,
        calls: DeviceCollective<'_, u8, D>,
    ) -> DeviceCollective<'_, u8, D> {
        match self {
            Self::Number(dtype) => calls.as_type(dtype),
            Self::Complex(part) => calls.as_plain(self.size(), self.name(), Some(part)),
            Self::Record(_) => calls.as_plain(self.size(), self.name(), None),
        }
    }
}

impl fmt::Display for Item {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
