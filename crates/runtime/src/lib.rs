//! What runs calls, whatever their device and element type.
//!
//! A call is a future that never blocks and needs no waker. A blocking call polls it on the
//! caller's thread, and a non-blocking one hands it to the progress thread; both wait alike.

#![forbid(unsafe_code)]

mod absentees;
mod control;
mod deadline;
mod describe;
mod engine;
mod error;
pub mod executor;
mod group;
mod health;
pub mod p2p;
mod plan;
mod plan_cache;
mod profile;
mod progress;
mod registry;
mod requests;
mod sequence;
mod shape;
mod shrink;
mod trace;

pub use describe::{CallName, Reducer, element_code, signature};
pub use engine::SimulatedClock;
pub use engine::{Engine, Settings};
pub use error::{Error, ErrorKind, Result};
pub use executor::digest;
pub use group::Group;
pub use plan::{CachedPlan, CallArguments, PlanKey};
pub use profile::topology;
pub use requests::Request;
pub use sequence::{ActiveCall, CallOptions};
pub use shape::Shape;
