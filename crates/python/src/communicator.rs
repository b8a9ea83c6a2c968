//! Joining a job, and making and leaving its groups.

use std::{path::PathBuf, sync::Arc};

use allfold::{Builder, ErrorKind, FolderStore};
use pyo3::prelude::*;

use crate::{
    borrows::Object,
    calls::Calls,
    errors::{exception, invalid, raise},
    interrupt::{is_interrupted, released},
    membership::Membership,
    memory::{Allocation, Array, Item},
    store::PythonStore,
    values::{dtype_of, seconds},
};

const TIMEOUT_KEYWORD: &str = "the `timeout` argument of Communicator";

/// One rank's membership of a group. Making one joins a job; the environment gives what is not set.
///
/// `store` is a folder, or an object with `set(key, value)` and a `get(key)` that returns `None` for
/// a key that is not set. `timeout` and `liveness` are in seconds. `profile` is a file from `allfold tune`.
/// With `growable`, it joins the job if that is running already, once the members call `grow`.
#[pyclass(frozen, extends = Calls, module = "allfold")]
pub struct Communicator(pub Arc<Membership>);

impl Communicator {
    fn initializer(communicator: allfold::Communicator) -> PyClassInitializer<Self> {
        let membership = Membership::new(communicator);
        PyClassInitializer::from(Calls::new(membership.clone())).add_subclass(Self(membership))
    }

    pub fn wrap(py: Python<'_>, communicator: allfold::Communicator) -> PyResult<Py<Self>> {
        Py::new(py, Self::initializer(communicator))
    }
}

/// A builder for Python. Its errors call the `timeout` by the name `source`.
fn builder(timeout: Option<f64>, source: &str) -> PyResult<Builder> {
    let builder = allfold::Communicator::builder().interrupt(is_interrupted);
    let Some(timeout) = timeout else { return Ok(builder) };
    Ok(builder.timeout_from(seconds("timeout", timeout)?, source))
}

fn join(py: Python<'_>, mut builder: Builder, store: Option<&Object<'_>>) -> PyResult<allfold::Communicator> {
    py.import("allfold._exit")?.call_method0("watch_multiprocessing")?;
    crate::logging::follow_logger(py)?;
    let mut python_store = None;
    if let Some(store) = store {
        builder = match store.extract::<PathBuf>() {
            Ok(folder) => builder.store(FolderStore::new(folder)),
            Err(_) => builder.store(python_store.insert(PythonStore::new(store)?).clone()),
        };
    }
    let joined = released(py, || builder.connect());
    joined.map_err(|error| python_store.iter().fold(error, |error, store| store.explain(py, error)))
}

/// Private: `Communicator(...)`, whose errors name torch's argument.
#[pyfunction]
pub fn join_for_torch(
    rank: usize,
    world_size: usize,
    store: &Object<'_>,
    host: Option<String>,
    timeout: f64,
) -> PyResult<Py<Communicator>> {
    let builder =
        builder(Some(timeout), "the `timeout` argument of torch's init_process_group or new_group")?;
    let builder = host.into_iter().fold(builder.rank(rank).world_size(world_size), Builder::master_addr);
    Communicator::wrap(store.py(), join(store.py(), builder, Some(store))?)
}

fn setting<T: std::str::FromStr<Err: std::fmt::Display>>(
    name: &str,
    text: Option<&str>,
) -> PyResult<Option<T>> {
    text.map(str::parse)
        .transpose()
        .map_err(|error| raise(ErrorKind::Config, format_args!("`{name}`: {error}")))
}

#[pymethods]
impl Communicator {
    #[new]
    #[pyo3(signature = (
        *, rank = None, world_size = None, local_rank = None, store = None, master_addr = None,
        master_port = None, secret = None, transport = None, timeout = None, liveness = None, port = None,
        advertise = None, interface = None, reproducible = None, algorithm = None, profile = None,
        growable = false
    ))]
    #[expect(clippy::too_many_arguments, reason = "they are Python's keywords")]
    fn new(
        py: Python<'_>,
        rank: Option<usize>,
        world_size: Option<usize>,
        local_rank: Option<usize>,
        store: Option<&Object<'_>>,
        master_addr: Option<String>,
        master_port: Option<u16>,
        secret: Option<String>,
        transport: Option<&str>,
        timeout: Option<f64>,
        liveness: Option<f64>,
        port: Option<u16>,
        advertise: Option<String>,
        interface: Option<String>,
        reproducible: Option<bool>,
        algorithm: Option<&str>,
        profile: Option<PathBuf>,
        growable: bool,
    ) -> PyResult<PyClassInitializer<Self>> {
        let (transports, algorithm) = (setting("transport", transport)?, setting("algorithm", algorithm)?);
        let liveness = liveness.map(|liveness| seconds("liveness", liveness)).transpose()?;
        let mut builder = builder(timeout, TIMEOUT_KEYWORD)?.growable(growable);
        macro_rules! set {
            ($($name:ident)*) => {$(builder = $name.into_iter().fold(builder, Builder::$name);)*};
        }
        set!(rank world_size local_rank master_addr master_port secret transports liveness);
        set!(port advertise interface reproducible algorithm profile);

        join(py, builder, store).map(Self::initializer)
    }

    /// Join the job that launched this process. With no launcher, it is a world of one.
    #[staticmethod]
    fn from_env(py: Python<'_>) -> PyResult<Py<Self>> {
        Self::wrap(py, join(py, builder(None, TIMEOUT_KEYWORD)?, None)?)
    }

    /// A whole world in this process, for tests. Give each rank a thread.
    #[staticmethod]
    #[pyo3(signature = (size, *, timeout = None))]
    fn local(py: Python<'_>, size: usize, timeout: Option<f64>) -> PyResult<Vec<Py<Self>>> {
        let builder = builder(timeout, TIMEOUT_KEYWORD)?;
        crate::logging::follow_logger(py)?;
        let ranks = released(py, || builder.connect_local(size))?;
        ranks.into_iter().map(|rank| Self::wrap(py, rank)).collect()
    }

    /// This rank's number in the group, from 0.
    #[getter]
    fn rank(&self) -> usize {
        self.0.rank
    }

    /// The number of ranks in the group.
    #[getter]
    fn world_size(&self) -> usize {
        self.0.global_ranks.len()
    }

    /// This rank's number among the job's ranks on its host, by which to pick a GPU.
    #[getter]
    fn local_rank(&self) -> usize {
        self.0.local_rank
    }

    /// The group's name, which errors show. The whole job is `world`.
    #[getter]
    fn name(&self) -> &str {
        &self.0.name
    }

    /// The number in the world of each rank of the group.
    #[getter]
    fn global_ranks(&self) -> &[usize] {
        &self.0.global_ranks
    }

    /// The kind of link to `rank`, such as `shm` or `tls`.
    fn link_to(&self, rank: usize) -> PyResult<Option<&'static str>> {
        Ok(self.0.open()?.link_to(rank))
    }

    /// `count` zeros in memory that this host's ranks read where it lies, so that long calls copy less.
    fn allocate(&self, py: Python<'_>, count: isize, dtype: &Object<'_>) -> PyResult<Array> {
        let dtype = dtype_of(dtype)?;
        let bytes = usize::try_from(count).ok().and_then(|count| count.checked_mul(dtype.size()));
        let bytes = bytes.ok_or_else(|| invalid(format_args!("an array cannot have {count} elements")))?;
        let buffer = self.0.open()?.allocate::<u8>(bytes).map_err(|error| exception(py, &error))?;
        Ok(Array::new(Allocation::holding(buffer), Item::Number(dtype), vec![bytes / dtype.size()]))
    }

    /// This rank's last collectives in the group, oldest first.
    fn recent_calls(&self) -> PyResult<Vec<String>> {
        Ok(self.0.open()?.recent_calls())
    }

    /// Make a group of the ranks that give each `colour`, ordered by `key`. Every rank calls it.
    #[pyo3(signature = (name, colour, key = 0))]
    fn split(
        &self,
        py: Python<'_>,
        name: &str,
        colour: Option<usize>,
        key: usize,
    ) -> PyResult<Option<Py<Self>>> {
        let parent = self.0.open()?;
        released(py, move || parent.split(name, colour, key))?.map(|group| Self::wrap(py, group)).transpose()
    }

    /// Make a group of these ranks, with no messages. Only they call it.
    fn group(&self, py: Python<'_>, name: &str, ranks: Vec<usize>) -> PyResult<Py<Self>> {
        let parent = self.0.open()?;
        Self::wrap(py, released(py, move || parent.group(name, &ranks))?)
    }

    /// After a failure, return a group of the ranks that are left. Each of them calls it.
    ///
    /// It raises `LostError` if they are fewer than `min_ranks`. Ask for more than half of the job, or
    /// both sides of a split network may carry on.
    fn shrink(&self, py: Python<'_>, min_ranks: usize) -> PyResult<Py<Self>> {
        let failed = self.0.open()?;
        Self::wrap(py, released(py, move || failed.shrink(min_ranks))?)
    }

    /// Like `shrink`, but it needs no failure, and also admits the processes that wait, as the last ranks.
    fn grow(&self, py: Python<'_>, min_ranks: usize) -> PyResult<Py<Self>> {
        let last = self.0.open()?;
        Self::wrap(py, released(py, move || last.grow(min_ranks))?)
    }

    /// How many of the group's last ranks were admitted by the call that made it.
    #[getter]
    fn newcomers(&self) -> PyResult<usize> {
        Ok(self.0.open()?.newcomers())
    }

    /// Fail the group on every rank, from any thread.
    #[pyo3(signature = (reason = "no reason given"))]
    fn abort(&self, py: Python<'_>, reason: &str) {
        if let Some(group) = self.0.if_open() {
            py.detach(move || group.abort(reason));
        }
    }

    /// Let calls in flight end, and leave the group. Its subgroups stay open. Exit does it too.
    fn close(&self, py: Python<'_>) {
        self.0.close(py, None);
    }

    fn __enter__(this: Py<Self>) -> Py<Self> {
        this
    }

    #[pyo3(signature = (_kind, error, _trace, /))]
    fn __exit__(&self, py: Python<'_>, _kind: &Object<'_>, error: Option<&Object<'_>>, _trace: &Object<'_>) {
        self.0.close(py, error);
    }

    fn __repr__(&self) -> String {
        format!("<allfold.Communicator {:?}, rank {} of {}>", self.0.name, self.rank(), self.world_size())
    }
}
