//! allfold's conformance suite and the plumbing of its tests. It uses only the public API.
//!
//! [`Suite::run`] is one rank's part of the suite, on any communicator and any [`TestDevice`].
//! [`run_ranks`] gives each rank of a world in this process a thread, under a watchdog.

mod conformance;
#[cfg(feature = "cuda")]
pub mod cuda_checks;
#[cfg(feature = "cuda")]
mod cuda_device;
#[cfg(target_os = "linux")]
pub mod processes;
mod random;
mod test_device;
#[cfg(feature = "wgpu")]
mod wgpu_device;
mod worlds;

pub use conformance::{
    Case, Counts, Effort, EveryType, Failure, Form, Suite, Values, algorithms_for, check_local,
};
pub use random::Random;
pub use test_device::{Buffer, Owned, TestDevice, TypedDevice};
pub use worlds::{CALL_TIMEOUT, Links, run_ranks, unequal_hosts, watchdog};
