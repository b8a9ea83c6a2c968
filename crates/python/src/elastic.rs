//! The steps of an elastic job, for `allfold._elastic`, whose state is Python's objects.

use std::borrow::BorrowMut;

use allfold::{Error, ErrorKind, Host, Next, Visitor};
use pyo3::{
    prelude::*,
    types::{PyByteArray, PyIterator},
};

use crate::{
    borrows::{ARRAY, Borrows, Object},
    call::Options,
    communicator::Communicator,
    devices::Device,
    errors::exception,
    interrupt::released,
    memory::ClaimTable,
};

/// Private: what the members of an elastic job do between steps.
#[pyclass(module = "allfold._native")]
pub struct Steps(allfold::Steps);

#[pymethods]
impl Steps {
    #[new]
    fn new(py: Python<'_>, world: &Communicator, min_ranks: Option<usize>) -> PyResult<Self> {
        allfold::Steps::new(&*world.0.open()?, min_ranks).map(Self).map_err(|error| exception(py, &error))
    }

    /// Refuses an impossible `min_ranks`.
    #[staticmethod]
    fn check(py: Python<'_>, min_ranks: Option<usize>) -> PyResult<()> {
        allfold::Steps::check(min_ranks).map(drop).map_err(|error| exception(py, &error))
    }

    /// The next step's number, or `None` at the end, or a communicator with which to ask again.
    fn next(
        &mut self,
        py: Python<'_>,
        world: &Communicator,
        state: Py<PyAny>,
        count: u64,
    ) -> PyResult<Py<PyAny>> {
        let (world, mut state) = (world.0.open()?, State { object: state, raised: None });
        let (steps, visited) = (&mut self.0, &mut state);
        let next = released(py, move || steps.next(&world, visited, count));
        Ok(match state.raised.map_or(next, Err)? {
            Next::Group(world) => Communicator::wrap(py, world)?.into_any(),
            Next::Step(number) => number.into_pyobject(py)?.into_any().unbind(),
            Next::End => py.None(),
        })
    }

    /// Ends a step, which the loss of the `lost` ranks may have failed. Tells whether the job goes on.
    fn end(&mut self, world: &Communicator, lost: Option<Vec<usize>>) -> PyResult<bool> {
        Ok(self.0.end(&*world.0.open()?, lost.map_or(Ok(()), |ranks| Err(Error::lost(ranks)))).is_ok())
    }
}

/// An `allfold._state.State`.
struct State {
    object: Py<PyAny>,
    raised: Option<PyErr>,
}

impl allfold::State for State {
    fn visit(&mut self, visitor: &mut Visitor) -> allfold::Result<()> {
        Python::attach(|py| visit(self.object.bind(py), visitor)).unwrap_or_else(|raised| {
            self.raised = Some(raised);
            Err(Error::new(ErrorKind::InvalidArgument, "the state raised an exception"))
        })
    }
}

fn visit(state: &Object<'_>, visitor: &mut Visitor) -> PyResult<allfold::Result<()>> {
    let py = state.py();
    if visitor.is_describing() {
        let parts: Vec<(String, String)> = state.call_method0("describe")?.extract()?;
        parts.into_iter().for_each(|(name, what)| visitor.describe(&name, || what));
        return Ok(Ok(()));
    }
    for part in PyIterator::from_object(&state.call_method1("parts", (visitor.is_receiving(),))?)? {
        let part = part?;
        let outcome = if let Ok(pickle) = part.cast_exact::<PyByteArray>() {
            let mut bytes = pickle.to_vec();
            let outcome = py.detach(|| visitor.bytes("", &mut bytes));
            pickle.call_method0("clear")?;
            pickle.call_method1("extend", (PyByteArray::new(py, &bytes),))?;
            outcome
        } else {
            let mut borrows = Borrows::new("Elastic", 0, 1, &Options::default());
            let mut span = Host::span(borrows.borrow(ARRAY, &part, true)?.0);
            let _claims = borrows.claim(py, ClaimTable::current(), None, true)?;
            py.detach(|| visitor.unnamed::<u8>(span.borrow_mut()))
        };
        if outcome.is_err() {
            return Ok(outcome);
        }
    }
    Ok(Ok(()))
}
