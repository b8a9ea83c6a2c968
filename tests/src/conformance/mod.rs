//! One suite for every link and device: each call's result against an independent reference.

mod call;
mod case;
mod check;
mod compression;
mod local;
mod messages;
mod numbers;
mod reference;
mod sparse;
mod sweeps;

use std::fmt;

use allfold::{Communicator, DType};

pub use case::{Case, Counts, Form, Values};
pub use local::{EveryType, check_local};
pub use sweeps::algorithms_for;

use crate::TestDevice;

/// The settings of a run of the suite. Every rank of a world uses the same, whatever its device.
#[derive(Clone, Debug)]
pub struct Suite {
    /// How much of each sweep runs.
    pub effort: Effort,
    /// The element types that every rank's device has.
    pub types: Vec<DType>,
    /// Whether every rank's device rounds as the host does. If not, averages may be off by a
    /// rounding error, though alike on all ranks, and reproducible mode is left out.
    pub exact: bool,
    /// The size of a segment, in place of the planner's.
    pub segment_bytes: Option<usize>,
    /// About how many elements the longest arrays have.
    pub long_count: usize,
    /// Selects the inputs, and whatever a sweep draws.
    pub seed: u64,
}

/// How much of each sweep a [`Suite`] runs. Both force every algorithm, type and operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effort {
    /// About 600 calls: lengths, forms and algorithms are drawn for one another.
    Sample,
    /// About 6,000 calls: every algorithm with every length, form, type and operation.
    Full,
}

impl Default for Suite {
    fn default() -> Self {
        Self {
            effort: Effort::Sample,
            types: DType::ALL.to_vec(),
            exact: true,
            segment_bytes: None,
            long_count: 40_003,
            seed: 0,
        }
    }
}

impl Suite {
    /// The default suite with segments of one element, of which short arrays have many.
    pub fn with_least_segments() -> Self {
        Self { segment_bytes: Some(1), long_count: 53, ..Self::default() }
    }

    /// Runs this rank's part of the whole suite, and returns the number of cases that passed.
    ///
    /// Ranks may be threads or processes, and may differ in device. Worlds have at most 12 ranks.
    pub fn run(&self, world: &Communicator, device: &impl TestDevice) -> Result<usize, Failure> {
        let size = world.world_size();
        let cases = [self.algorithm_cases(size), self.type_cases(size), self.rounding_cases(size)].concat();
        self.check_all(world, device, &cases)?;
        Ok(cases.len() + self.check_sparse(world, device)? + self.check_messages(world, device)?)
    }

    /// [`Suite::check`]s each of `cases`, up to the first that fails.
    pub fn check_all(
        &self,
        world: &Communicator,
        device: &impl TestDevice,
        cases: &[Case],
    ) -> Result<(), Failure> {
        cases.iter().try_for_each(|case| self.check(world, device, case))
    }
}

/// A case that went wrong. Its world has been aborted, so that the other ranks stop too.
pub struct Failure(String);

impl Failure {
    fn new(world: &Communicator, fault: String, case: impl fmt::Debug) -> Self {
        world.abort("a conformance case failed");
        Self(format!("rank {} of {}: {fault}, in {case:?}", world.rank(), world.world_size()))
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl fmt::Debug for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Failure {}
