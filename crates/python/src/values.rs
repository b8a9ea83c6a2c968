//! Small values that cross between Python and Rust.

use std::time::Duration;

use allfold::{DType, ReduceOp};
use pyo3::{prelude::*, types::PyFloat};

use crate::errors::invalid;

/// As good as for ever, and safe to add to any clock.
const CENTURY: Duration = Duration::from_secs(100 * 365 * 86_400);

pub fn seconds(name: &str, value: f64) -> PyResult<Duration> {
    if value.is_nan() || value < 0.0 {
        return Err(invalid(format_args!("`{name}` is a number of seconds, and cannot be {value}")));
    }
    Ok(Duration::from_secs_f64(value.min(CENTURY.as_secs_f64())))
}

const DTYPES: [(&str, DType); 13] = [
    ("float32", DType::F32),
    ("bfloat16", DType::Bf16),
    ("float16", DType::F16),
    ("float64", DType::F64),
    ("int64", DType::I64),
    ("int32", DType::I32),
    ("int16", DType::I16),
    ("int8", DType::I8),
    ("uint64", DType::U64),
    ("uint32", DType::U32),
    ("uint16", DType::U16),
    ("uint8", DType::U8),
    ("bool", DType::Bool),
];

/// The type that NumPy and PyTorch call `name`.
pub fn dtype_named(name: &str) -> PyResult<DType> {
    let found = DTYPES.iter().find(|(known, _)| *known == name).map(|(_, dtype)| *dtype);
    found.ok_or_else(|| invalid(format_args!("unknown dtype {name:?}; the types are {}", dtype_names())))
}

/// The type that is given by its name, or as NumPy's or PyTorch's object for it.
pub fn dtype_of(given: &Bound<'_, PyAny>) -> PyResult<DType> {
    let name = given.getattr_opt("__name__")?.unwrap_or_else(|| given.clone()).str()?;
    dtype_named(name.to_cow()?.trim().to_lowercase().trim_start_matches("torch."))
}

pub fn dtype_name(dtype: DType) -> &'static str {
    DTYPES.iter().find(|(_, known)| *known == dtype).map_or("unknown", |(name, _)| name)
}

pub fn dtype_names() -> String {
    DTYPES.map(|(name, _)| name).join(", ")
}

/// The operation that is called `name`, in any letter case.
#[inline]
pub fn op_named(name: &str) -> Option<ReduceOp> {
    Some(match name {
        // The general parser would double the time of a short call.
        "sum" => ReduceOp::Sum,
        "avg" | "mean" => ReduceOp::Avg,
        "prod" => ReduceOp::Prod,
        "min" => ReduceOp::Min,
        "max" => ReduceOp::Max,
        "band" => ReduceOp::Band,
        "bor" => ReduceOp::Bor,
        "bxor" => ReduceOp::Bxor,
        _ => name.parse().ok().filter(|op| !matches!(op, ReduceOp::PremulSum(_)))?,
    })
}

/// The sum of each rank's values times its own factor: a number, or a one-element array.
#[pyclass(frozen, module = "allfold")]
pub struct PremulSum(pub Factor);

pub enum Factor {
    Number(f64),
    Array(Py<PyAny>),
}

#[pymethods]
impl PremulSum {
    #[new]
    fn new(factor: &Bound<'_, PyAny>) -> PyResult<Self> {
        let is_array = !factor.is_instance_of::<PyFloat>()
            && (factor.is_instance_of::<crate::memory::RawBuffer>() || factor.hasattr("__len__")?);
        Ok(Self(if is_array {
            Factor::Array(factor.clone().unbind())
        } else {
            Factor::Number(factor.extract()?)
        }))
    }
}

/// What one rank did in one call.
#[pyclass(frozen, module = "allfold")]
pub struct CollectiveStats(pub allfold::CollectiveStats);

#[pymethods]
impl CollectiveStats {
    /// The algorithm that ran.
    #[getter]
    fn algorithm(&self) -> String {
        self.0.algorithm.to_string()
    }

    /// The rounds in which this rank sent or received.
    #[getter]
    fn steps(&self) -> u64 {
        self.0.steps
    }

    /// The bytes sent, without headers.
    #[getter]
    fn bytes_sent(&self) -> u64 {
        self.0.bytes_sent
    }

    /// The bytes received, without headers.
    #[getter]
    fn bytes_received(&self) -> u64 {
        self.0.bytes_received
    }

    /// The reductions and scalings given to the device.
    #[getter]
    fn kernel_launches(&self) -> u64 {
        self.0.kernel_launches
    }

    /// The most direct way that any of the bytes took, to or from this rank.
    #[getter]
    fn route(&self) -> String {
        self.0.route.to_string()
    }

    fn __repr__(&self) -> String {
        let allfold::CollectiveStats {
            algorithm,
            steps,
            bytes_sent,
            bytes_received,
            kernel_launches,
            route,
            ..
        } = self.0;
        format!(
            "CollectiveStats(algorithm='{algorithm}', steps={steps}, bytes_sent={bytes_sent}, \
             bytes_received={bytes_received}, kernel_launches={kernel_launches}, route='{route}')"
        )
    }
}

/// What compression has lost of one array, which the next call with `options(feedback=...)` adds back.
#[pyclass(frozen, from_py_object, module = "allfold")]
#[derive(Clone)]
pub struct ErrorFeedback(pub allfold::ErrorFeedback);

#[pymethods]
impl ErrorFeedback {
    #[new]
    fn new() -> Self {
        Self(allfold::ErrorFeedback::new())
    }
}
