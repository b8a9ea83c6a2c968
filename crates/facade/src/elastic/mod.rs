//! A loop of steps that goes on while ranks die and join. It is built on the typed calls.

mod state;
mod steps;
mod sync;

pub use self::{
    state::{State, Visitor},
    steps::{Next, Steps},
};
use crate::{Builder, Communicator, Result};

/// A job whose steps go on while ranks die, return and join. Each step's change is applied exactly
/// once, and all members end with the same state.
///
/// ```
/// use allfold::{Communicator, Elastic, Host, ReduceOp};
///
/// let mut weights = vec![1.0f32; 1000];
/// let mut job = Elastic::connect(Communicator::builder(), 1)?;
/// while let Some(_step) = job.next_step(&mut weights, 100)? {
///     let mut gradient = weights.clone();
///     let outcome = job.world().on(&Host).all_reduce(&mut gradient, ReduceOp::Avg);
///     // The state changes only after the step's last call.
///     job.end_step(outcome.map(|_| weights.iter_mut().zip(gradient).for_each(|(w, g)| *w -= 0.1 * g)))?;
/// }
/// # Ok::<(), allfold::Error>(())
/// ```
///
/// After an error this rank is out of the job. Drop it then, so that the others go on at once.
pub struct Elastic {
    world: Communicator,
    steps: Steps,
}

impl Elastic {
    /// Joins the job if it is running, and otherwise starts it, as [`Builder::growable`] does.
    ///
    /// With fewer than `min_ranks` the job waits for newcomers, until the builder's timeout. `None` is
    /// a majority of the first ranks. With that or more, only one side of a cut network goes on,
    /// however the job has grown; but 1 always lets both.
    pub fn connect(builder: Builder, min_ranks: impl Into<Option<usize>>) -> Result<Self> {
        let min_ranks = Steps::check(min_ranks.into())?;
        Self::over(builder.growable(true).connect()?, min_ranks)
    }

    /// [`Elastic::connect`] for the simulation, which has connected already.
    #[doc(hidden)]
    pub fn over(world: Communicator, min_ranks: Option<usize>) -> Result<Self> {
        Ok(Self { steps: Steps::new(&world, min_ranks)?, world })
    }

    /// The job's members as of the current step. Any step may have others, and other numbers for them.
    pub fn world(&self) -> &Communicator {
        &self.world
    }

    /// The number of the next step, or `None` once `count` steps are done.
    ///
    /// First it regroups after a loss, admits newcomers, and fills `state` with that of whoever got
    /// furthest. At the start of a job, that is rank 0's.
    pub fn next_step(&mut self, state: &mut impl State, count: u64) -> Result<Option<u64>> {
        loop {
            match self.steps.next(&self.world, state, count)? {
                Next::Group(world) => self.world = world,
                Next::Step(number) => return Ok(Some(number)),
                Next::End => return Ok(None),
            }
        }
    }

    /// Ends the step with the `outcome` of its calls. After the error of a lost rank the step is tried
    /// again, unless another member has completed it. Any other error is returned.
    pub fn end_step(&mut self, outcome: Result<()>) -> Result<()> {
        self.steps.end(&self.world, outcome)
    }
}
