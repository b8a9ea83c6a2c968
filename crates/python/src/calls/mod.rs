//! A group's calls, as Python methods.

mod execute;

use std::sync::Arc;

use allfold::Message;
use pyo3::{call::PyCallArgs, prelude::*, sync::PyOnceLock, types::PyModule};

use crate::{
    borrows::{ARRAY, Borrows, Name, Nesting, OUT, Object},
    call::{Call, Options, SparseRows},
    errors::invalid,
    membership::Membership,
    memory::Region,
    values::{ErrorFeedback, dtype_named, seconds},
};

type Returned = PyResult<Py<PyAny>>;

/// A group's calls, with some options.
///
/// A call works in place unless it is given `out`, which may be the very place that the in-place
/// form uses (the whole array, or this rank's block) but must not overlap it otherwise. Counts are in
/// elements, and `timeout` is in seconds. Wrong arguments raise at once, blocking or not.
#[pyclass(frozen, subclass, generic, module = "allfold")]
#[derive(Clone)]
pub struct Calls {
    pub membership: Arc<Membership>,
    options: Options,
    blocks: bool,
}

impl Calls {
    pub fn new(membership: Arc<Membership>) -> Self {
        Self { membership, options: Options::default(), blocks: true }
    }

    /// Makes the call that `describe` finds in the arguments.
    #[inline]
    fn make(
        &self,
        py: Python<'_>,
        name: &'static str,
        timeout: Option<f64>,
        describe: impl FnOnce(&mut Borrows) -> PyResult<Call>,
    ) -> Returned {
        let mut borrows =
            Borrows::new(name, self.membership.rank, self.membership.global_ranks.len(), &self.options);
        let call = describe(&mut borrows)?;
        self.execute(py, call, &mut borrows, timeout)
    }
}

/// Calls a function of `allfold._values`. It returns that function's arrays, and leaves `borrows` the rest.
fn as_arrays<'py, A: FromPyObjectOwned<'py>>(
    py: Python<'py>,
    borrows: &mut Borrows,
    function: &str,
    arguments: impl PyCallArgs<'py>,
) -> PyResult<A> {
    static VALUES: PyOnceLock<Py<PyModule>> = PyOnceLock::new();
    let values = VALUES.get_or_try_init(py, || py.import("allfold._values").map(Bound::unbind))?;
    let (arrays, finish): (A, Py<PyAny>) = values.bind(py).call_method1(function, arguments)?.extract()?;
    borrows.ignore_dtype();
    borrows.finish = Some(finish);
    Ok(arrays)
}

#[pymethods]
impl Calls {
    /// The same calls, each returning its `Work` at once.
    #[getter]
    fn non_blocking(&self) -> Self {
        Self { blocks: false, ..self.clone() }
    }

    /// The same calls, with these options. Every rank must set the same, but for `timeout`, `stream`
    /// and `feedback`.
    ///
    /// `dtype` reads the bytes of every array as that type. `stream` is the `cudaStream_t` on which
    /// calls follow the work on DLPack arrays. Ranks compare each call's `label` like its type and count.
    /// `compress` is `int8` or `bf16`, to which sums and averages are rounded between hosts. `feedback` is an
    /// `ErrorFeedback`, which adds back what the last call's rounding lost.
    #[pyo3(signature = (*, timeout = None, algorithm = None, reproducible = None, channels = None, dtype = None, stream = None, label = None, compress = None, feedback = None))]
    #[expect(clippy::too_many_arguments, reason = "they are Python's keywords")]
    fn options(
        &self,
        timeout: Option<f64>,
        algorithm: Option<&str>,
        reproducible: Option<bool>,
        channels: Option<usize>,
        dtype: Option<&str>,
        stream: Option<usize>,
        label: Option<&str>,
        compress: Option<&str>,
        feedback: Option<ErrorFeedback>,
    ) -> PyResult<Self> {
        let old = &self.options;
        let (old_codec, old_feedback) = old.compress.clone().unzip();
        let codec = compress.map(str::parse).transpose().map_err(invalid)?.or(old_codec);
        if codec.is_none() && feedback.is_some() {
            return Err(invalid("`feedback` keeps the errors of compression, so it needs `compress`"));
        }
        let options = Options {
            timeout: timeout.map(|timeout| seconds("timeout", timeout)).transpose()?.or(old.timeout),
            algorithm: algorithm.map(str::parse).transpose().map_err(invalid)?.or(old.algorithm),
            reproducible: reproducible.or(old.reproducible),
            channels: channels.or(old.channels),
            dtype: dtype.map(dtype_named).transpose()?.or(old.dtype),
            stream: stream.unwrap_or(old.stream),
            label: label.map(Arc::from).or_else(|| old.label.clone()),
            compress: codec
                .map(|codec| (codec, feedback.map(|feedback| feedback.0).or(old_feedback.flatten()))),
        };
        Ok(Self { options, ..self.clone() })
    }

    /// Reduce all ranks' arrays. Every rank gets the same bits.
    #[pyo3(signature = (array, op = None, *, out = None, timeout = None))]
    #[pyo3(text_signature = "($self, array, op='sum', *, out=None, timeout=None)")]
    fn all_reduce(
        &self,
        array: &Object,
        op: Option<&Object>,
        out: Option<&Object>,
        timeout: Option<f64>,
    ) -> Returned {
        self.make(array.py(), "all_reduce", timeout, |borrows| {
            Ok(Call::AllReduce(borrows.pair(array, out, Nesting::Same)?, borrows.op(op)?))
        })
    }

    /// Return the reduction of all ranks' numbers, in the type of `value`.
    ///
    /// With `location`, `op` is `"min"` or `"max"`, and it returns `(value, location)` of the rank that won.
    #[pyo3(signature = (value, op = None, *, location = None, timeout = None))]
    #[pyo3(text_signature = "($self, value, op='sum', *, location=None, timeout=None)")]
    fn all_reduce_value<'py>(
        &self,
        value: &Object<'py>,
        op: Option<&Object>,
        location: Option<u64>,
        timeout: Option<f64>,
    ) -> Returned {
        self.make(value.py(), "all_reduce_value", timeout, |borrows| {
            if let Some(location) = location {
                let (cell, place): (Object, Object) =
                    as_arrays(value.py(), borrows, "located", (value, location))?;
                return borrows.locate(&cell, &place, op);
            }
            let cell = as_arrays(value.py(), borrows, "number", (value,))?;
            Ok(Call::AllReduce(borrows.pair(&cell, None, Nesting::Same)?, borrows.op(op)?))
        })
    }

    /// `all_reduce` by `"min"` or `"max"`, which also fills `locations` from the ranks whose values won.
    ///
    /// `locations` are 64-bit and not negative. Among equal values, the least location wins.
    #[pyo3(signature = (array, locations, op, *, timeout = None))]
    fn all_reduce_loc(
        &self,
        array: &Object,
        locations: &Object,
        op: &Object,
        timeout: Option<f64>,
    ) -> Returned {
        self.make(array.py(), "all_reduce_loc", timeout, |borrows| borrows.locate(array, locations, Some(op)))
    }

    /// All-reduce arrays of one type and device as one, without copying them together.
    #[pyo3(signature = (arrays, op = None, *, timeout = None))]
    #[pyo3(text_signature = "($self, arrays, op='sum', *, timeout=None)")]
    fn all_reduce_coalesced(
        &self,
        py: Python,
        arrays: Vec<Object>,
        op: Option<&Object>,
        timeout: Option<f64>,
    ) -> Returned {
        self.make(py, "all_reduce_coalesced", timeout, |borrows| {
            if arrays.is_empty() {
                return Err(borrows.refuse("`arrays` is empty"));
            }
            let regions = arrays
                .iter()
                .zip(0..)
                .map(|(array, index)| borrows.write(Name("arrays", Some(index)), array));
            Ok(Call::Coalesced(regions.collect::<PyResult<_>>()?, borrows.op(op)?))
        })
    }

    /// Sum sparse arrays, and return their `(indices, rows)`, ascending and without repeats.
    ///
    /// `indices` are 64-bit, not negative, and in host memory. `row_len` is only for flat `rows`,
    /// and makes the result's shape `(len(indices), row_len)`.
    #[pyo3(signature = (indices, rows, *, row_len = None, timeout = None))]
    fn all_reduce_sparse(
        &self,
        indices: &Object,
        rows: &Object,
        row_len: Option<usize>,
        timeout: Option<f64>,
    ) -> Returned {
        self.make(rows.py(), "all_reduce_sparse", timeout, |borrows| {
            let (indices, index_type) = borrows.indices(indices, self.membership.claims)?;
            let (rows, own_shape) = borrows.borrow(Name("rows", None), rows, false)?;
            borrows.op(None)?;
            let row_shape = row_len.map_or(own_shape, |row_len| vec![row_len]);
            Ok(Call::Sparse(Box::new(SparseRows { indices, index_type, rows, row_shape })))
        })
    }

    /// Reduce all ranks' arrays to the root. The others' arrays stay, and they need no `out`.
    #[pyo3(signature = (array, op = None, root = 0, *, out = None, timeout = None))]
    #[pyo3(text_signature = "($self, array, op='sum', root=0, *, out=None, timeout=None)")]
    fn reduce(
        &self,
        array: &Object,
        op: Option<&Object>,
        root: usize,
        out: Option<&Object>,
        timeout: Option<f64>,
    ) -> Returned {
        self.make(array.py(), "reduce", timeout, |borrows| {
            let buffers = if borrows.rank == root {
                borrows.pair(array, out, Nesting::Same)
            } else {
                borrows.input_only(array)
            };
            Ok(Call::Reduce(buffers?, borrows.op(op)?, root))
        })
    }

    /// Reduce block `r` of all ranks' arrays to rank `r`. Blocks are equal, or have `counts`.
    #[pyo3(signature = (array, op = None, *, out = None, counts = None, timeout = None))]
    #[pyo3(text_signature = "($self, array, op='sum', *, out=None, counts=None, timeout=None)")]
    fn reduce_scatter(
        &self,
        array: &Object,
        op: Option<&Object>,
        out: Option<&Object>,
        counts: Option<Vec<usize>>,
        timeout: Option<f64>,
    ) -> Returned {
        self.make(array.py(), "reduce_scatter", timeout, |borrows| {
            let buffers = borrows.pair(array, out, Nesting::OutputWithin(counts.as_deref()))?;
            Ok(Call::ReduceScatter(buffers, borrows.op(op)?, counts))
        })
    }

    /// Reduce the arrays of the ranks up to this one, or with `exclusive` those before it.
    ///
    /// An exclusive scan leaves rank 0's array, or its `out`, as it is.
    #[pyo3(signature = (array, op = None, *, exclusive = false, out = None, timeout = None))]
    #[pyo3(text_signature = "($self, array, op='sum', *, exclusive=False, out=None, timeout=None)")]
    fn scan(
        &self,
        array: &Object,
        op: Option<&Object>,
        exclusive: bool,
        out: Option<&Object>,
        timeout: Option<f64>,
    ) -> Returned {
        self.make(array.py(), "scan", timeout, |borrows| {
            Ok(Call::Scan(borrows.pair(array, out, Nesting::Same)?, borrows.op(op)?, exclusive))
        })
    }

    /// Return the `scan` of the ranks' numbers. An exclusive one is `None` on rank 0.
    #[pyo3(signature = (value, op = None, *, exclusive = false, timeout = None))]
    #[pyo3(text_signature = "($self, value, op='sum', *, exclusive=False, timeout=None)")]
    fn scan_value(
        &self,
        value: &Object,
        op: Option<&Object>,
        exclusive: bool,
        timeout: Option<f64>,
    ) -> Returned {
        self.make(value.py(), "scan_value", timeout, |borrows| {
            let cell = as_arrays(value.py(), borrows, "number", (value, !exclusive || borrows.rank > 0))?;
            Ok(Call::Scan(borrows.pair(&cell, None, Nesting::Same)?, borrows.op(op)?, exclusive))
        })
    }

    /// Copy the root's array to every rank.
    #[pyo3(signature = (array, root = 0, *, out = None, timeout = None))]
    fn broadcast(&self, array: &Object, root: usize, out: Option<&Object>, timeout: Option<f64>) -> Returned {
        self.make(array.py(), "broadcast", timeout, |borrows| {
            let is_root = borrows.rank == root;
            let buffers = if is_root {
                borrows.broadcast_source(array, out)
            } else {
                borrows.output_only(Some(array), out)
            };
            Ok(Call::Broadcast(buffers?, root))
        })
    }

    /// Return the elements of the root's array, however many they are.
    ///
    /// The others' `array` only gives the type and the device, and may be the name of a type.
    #[pyo3(signature = (array, root = 0, *, timeout = None))]
    fn broadcast_new(&self, array: &Object, root: usize, timeout: Option<f64>) -> Returned {
        self.make(array.py(), "broadcast_new", timeout, |borrows| {
            if borrows.rank == root {
                return Ok(Call::BroadcastNew(borrows.read(ARRAY, array)?, root));
            }
            borrows.like(ARRAY, array).map(|()| Call::BroadcastNew(Region::EMPTY, root))
        })
    }

    /// Return a copy of the root's `value`. It is unpickled, so the root can run any code here.
    #[pyo3(signature = (value = None, root = 0, *, timeout = None))]
    fn broadcast_object(
        &self,
        py: Python,
        value: Option<&Object>,
        root: usize,
        timeout: Option<f64>,
    ) -> Returned {
        self.make(py, "broadcast_object", timeout, |borrows| {
            let bytes = as_arrays(py, borrows, "broadcast", (value, borrows.rank == root))?;
            Ok(Call::BroadcastNew(borrows.read(ARRAY, &bytes)?, root))
        })
    }

    /// Fill `out` with all ranks' arrays; in place, fill each block of `array` from its rank.
    #[pyo3(signature = (array, *, out = None, counts = None, timeout = None))]
    fn all_gather(
        &self,
        array: &Object,
        out: Option<&Object>,
        counts: Option<Vec<usize>>,
        timeout: Option<f64>,
    ) -> Returned {
        self.make(array.py(), "all_gather", timeout, |borrows| {
            Ok(Call::AllGather(borrows.pair(array, out, Nesting::InputWithin(counts.as_deref()))?, counts))
        })
    }

    /// Return `(blocks, offsets)`: all ranks' arrays, of any lengths, and where each starts.
    #[pyo3(signature = (array, *, timeout = None))]
    fn all_gather_new(&self, array: &Object, timeout: Option<f64>) -> Returned {
        self.make(array.py(), "all_gather_new", timeout, |borrows| {
            borrows.read(ARRAY, array).map(Call::AllGatherNew)
        })
    }

    /// Return a list of all ranks' values. They are unpickled, so any rank can run any code here.
    #[pyo3(signature = (value, *, timeout = None))]
    fn all_gather_object(&self, value: &Object, timeout: Option<f64>) -> Returned {
        self.make(value.py(), "all_gather_object", timeout, |borrows| {
            let bytes = as_arrays(value.py(), borrows, "gather", (value, true))?;
            borrows.read(ARRAY, &bytes).map(Call::AllGatherNew)
        })
    }

    /// `all_gather` to the root alone. The others give their one block, and need no `out`.
    #[pyo3(signature = (array, root = 0, *, out = None, counts = None, timeout = None))]
    fn gather(
        &self,
        array: &Object,
        root: usize,
        out: Option<&Object>,
        counts: Option<Vec<usize>>,
        timeout: Option<f64>,
    ) -> Returned {
        self.make(array.py(), "gather", timeout, |borrows| {
            let is_root = borrows.rank == root;
            let buffers = if is_root {
                borrows.pair(array, out, Nesting::InputWithin(counts.as_deref()))
            } else {
                borrows.input_only(array)
            };
            Ok(Call::Gather(buffers?, root, counts))
        })
    }

    /// `all_gather_new` to the root alone. The others get empty blocks.
    #[pyo3(signature = (array, root = 0, *, timeout = None))]
    fn gather_new(&self, array: &Object, root: usize, timeout: Option<f64>) -> Returned {
        self.make(array.py(), "gather_new", timeout, |borrows| {
            Ok(Call::GatherNew(borrows.read(ARRAY, array)?, root))
        })
    }

    /// `all_gather_object` to the root alone. The others get `None`.
    #[pyo3(signature = (value, root = 0, *, timeout = None))]
    fn gather_object(&self, value: &Object, root: usize, timeout: Option<f64>) -> Returned {
        self.make(value.py(), "gather_object", timeout, |borrows| {
            let bytes = as_arrays(value.py(), borrows, "gather", (value, borrows.rank == root))?;
            Ok(Call::GatherNew(borrows.read(ARRAY, &bytes)?, root))
        })
    }

    /// Send block `r` of the root's array to rank `r`'s `out`, or else to its `array`.
    #[pyo3(signature = (array, root = 0, *, out = None, counts = None, timeout = None))]
    fn scatter(
        &self,
        py: Python,
        array: Option<&Object>,
        root: usize,
        out: Option<&Object>,
        counts: Option<Vec<usize>>,
        timeout: Option<f64>,
    ) -> Returned {
        self.make(py, "scatter", timeout, |borrows| {
            let buffers = match array {
                _ if borrows.rank != root => borrows.output_only(array, out),
                Some(array) => borrows.pair(array, out, Nesting::OutputWithin(counts.as_deref())),
                None => Err(borrows.refuse("the root needs `array`")),
            };
            Ok(Call::Scatter(buffers?, root, counts))
        })
    }

    /// Send block `r` to rank `r`, and fill block `r` from it. Counts come together, with `out`.
    #[pyo3(signature = (array, *, out = None, send_counts = None, receive_counts = None, timeout = None))]
    fn all_to_all(
        &self,
        array: &Object,
        out: Option<&Object>,
        send_counts: Option<Vec<usize>>,
        receive_counts: Option<Vec<usize>>,
        timeout: Option<f64>,
    ) -> Returned {
        self.make(array.py(), "all_to_all", timeout, |borrows| match (out, send_counts, receive_counts) {
            (_, None, None) => borrows.pair(array, out, Nesting::Same).map(Call::AllToAll),
            (Some(out), Some(sent), Some(received)) => {
                Ok(Call::AllToAllV(borrows.read(ARRAY, array)?, borrows.write(OUT, out)?, sent, received))
            }
            _ => Err(borrows.refuse("uneven blocks need `send_counts`, `receive_counts` and `out`")),
        })
    }

    /// Send `send_counts[r]` elements to rank `r`, and return the `(blocks, offsets)` sent here.
    #[pyo3(signature = (array, send_counts, *, timeout = None))]
    fn all_to_all_new(&self, array: &Object, send_counts: Vec<usize>, timeout: Option<f64>) -> Returned {
        self.make(array.py(), "all_to_all_new", timeout, |borrows| {
            Ok(Call::AllToAllNew(borrows.read(ARRAY, array)?, send_counts))
        })
    }

    /// Wait until every rank has called it.
    #[pyo3(signature = (*, timeout = None))]
    fn barrier(&self, py: Python, timeout: Option<f64>) -> Returned {
        self.make(py, "barrier", timeout, |_| Ok(Call::Barrier))
    }

    /// Send to one rank. Over 16 KiB, it waits for its receive.
    #[pyo3(signature = (array, to, tag = 0, *, timeout = None))]
    fn send(&self, array: &Object, to: usize, tag: u64, timeout: Option<f64>) -> Returned {
        self.make(array.py(), "send", timeout, |borrows| {
            Ok(Call::Send(Message::new(borrows.read(ARRAY, array)?, to, tag)))
        })
    }

    /// Fill `array` from `source`, or from any rank, and return the sender.
    #[pyo3(signature = (array, source = None, tag = 0, *, timeout = None))]
    fn receive(&self, array: &Object, source: Option<usize>, tag: u64, timeout: Option<f64>) -> Returned {
        self.make(array.py(), "receive", timeout, |borrows| {
            Ok(Call::Receive(borrows.write(ARRAY, array)?, source, tag))
        })
    }

    /// Return `(array, sender)` of a message of any length. `like` is a type's name, or an array of the type.
    #[pyo3(signature = (like, source = None, tag = 0, *, timeout = None))]
    fn receive_new(&self, like: &Object, source: Option<usize>, tag: u64, timeout: Option<f64>) -> Returned {
        self.make(like.py(), "receive_new", timeout, |borrows| {
            borrows.like(Name("like", None), like).map(|()| Call::ReceiveNew(source, tag))
        })
    }

    /// Run sends and receives of one type and device, each `(array, rank, tag)`, all at once.
    #[pyo3(signature = (sends = Vec::new(), receives = Vec::new(), *, timeout = None))]
    #[pyo3(text_signature = "($self, sends=(), receives=(), *, timeout=None)")]
    fn batch(
        &self,
        py: Python,
        sends: Vec<(Object, usize, u64)>,
        receives: Vec<(Object, usize, u64)>,
        timeout: Option<f64>,
    ) -> Returned {
        self.make(py, "batch", timeout, |borrows| {
            Ok(Call::Batch(
                borrows.messages("sends", &sends, false)?,
                borrows.messages("receives", &receives, true)?,
            ))
        })
    }
}
