//! Collective algorithms as data: schedules, the algorithms that build them, and their checker.
//!
//! An algorithm is a pure function that appends to a schedule. It never sees a socket, a device
//! or a clock.

#![forbid(unsafe_code)]

mod builder;
mod call;
pub mod checker;
mod cut;
mod group;
mod hosts;
mod patterns;
mod placement;
mod plan;
mod schedule;
mod table;

pub use call::{Algorithm, Call, Collective, Counts, Method, Scaling, UnknownName};
pub use plan::{Plan, build, build_for_compression};
pub use schedule::{Chunk, Layout, Place, Round, Schedule, Source, Step};
pub use table::{MAX_CHANNELS, NotApplicable};
