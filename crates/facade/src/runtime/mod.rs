//! What runs calls, whatever their device and element type.
//!
//! A call is a future that never blocks and needs no waker. A blocking call polls it on the
//! caller's thread, and a non-blocking one hands it to the progress thread; both wait alike.

mod control;
mod deadline;
mod describe;
mod engine;
mod group;
mod health;
mod plan;
mod plan_cache;
mod progress;
mod requests;
mod sequence;
mod shape;
mod shrink;
mod trace;

pub(crate) use allfold_algorithms::executor::digest;
pub(crate) use describe::{CallName, Reducer, element_code, signature};
pub use engine::SimulatedClock;
pub(crate) use engine::{Engine, Settings};
pub(crate) use group::Group;
pub(crate) use plan::{CachedPlan, CallArguments, PlanKey};
pub(crate) use requests::Request;
pub(crate) use sequence::{ActiveCall, CallOptions};
pub(crate) use shape::Shape;
