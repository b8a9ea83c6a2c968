//! Which algorithm for which call: a cost model over the topology.
//!
//! Every rank of a group must choose alike, without a message. So the model uses integers only, and
//! looks only at what all ranks share: the [`Topology`], the [`Profile`], the [`Overrides`], and the
//! call apart from `in_place` and its counts for each pair.
//!
//! ```
//! use allfold_algorithms::{Algorithm, Call, Collective, Counts, Scaling};
//! use allfold_planner::{LinkClass, Planner, Profile, Topology, Overrides};
//!
//! let two_ranks = Topology::new(vec![0, 0], LinkClass::SharedMemory);
//! let planner = Planner::new(two_ranks, Profile::default());
//! let call = Call {
//!     collective: Collective::AllReduce,
//!     counts: Counts::Equal(1 << 20),
//!     root: 0,
//!     in_place: true,
//!     scaling: Scaling::Never,
//!     reproducible: false,
//! };
//! let choice = planner.choose(&call, size_of::<f32>(), Overrides::default())?;
//! assert_eq!(choice.method.algorithm, Algorithm::Direct);
//! # Ok::<(), allfold_algorithms::NotApplicable>(())
//! ```

#![forbid(unsafe_code)]

mod drawing;
mod fit;
mod formulas;
mod planner;
mod profile;
mod stage;
mod topology;
mod tuning;
mod window;

pub use drawing::{ByteSize, MAX_RANKS_DRAWN, counted, draw, draw_rank};
pub use fit::{Fit, Sample, fit};
pub use planner::{Candidate, Choice, Overrides, Planner};
pub use profile::{LinkProfile, Profile};
pub use topology::{Buffers, LinkClass, Topology};
pub use tuning::{Cluster, Form, ProfileError, Rules, Tuning};
