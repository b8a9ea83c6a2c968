//! Runs calls, whatever their device and element type.
//!
//! There is one way in. A [`Descriptor`] says what a collective is to do, [`Group::plan`] checks it,
//! and [`Group::run`] carries it out on a device's queue of bytes. Rust's typed calls, Python and the
//! PyTorch backend all come down to that, or to [`Group::transfer`] for sends and receives.
//!
//! A call is a future that never blocks and needs no waker. [`Group::block_on`] polls it on the
//! caller's thread, and [`Group::submit`] hands it to the progress thread; both wait alike.

#![forbid(unsafe_code)]

mod absentees;
mod collective;
mod compression;
mod control;
mod describe;
mod descriptor;
mod digest;
mod engine;
mod error;
mod executor;
mod fault;
mod frames;
mod group;
mod health;
mod membership;
mod names;
pub mod observe;
mod outcome;
mod p2p;
mod plan;
mod plan_cache;
mod profile;
mod progress;
mod quorum;
mod references;
mod registry;
mod regroup;
mod requests;
mod sequence;
mod shape;
mod signature;
mod wait;

pub use compression::ErrorFeedback;
pub use describe::{CallName, Reducer};
pub use descriptor::{Descriptor, Options};
pub use digest::digest;
pub use engine::Settings;
pub use error::{Error, ErrorKind, Result};
pub use group::Group;
pub use membership::Member;
pub use names::Names;
pub use outcome::Counters;
pub use plan::CachedPlan;
pub use profile::Profile;
pub use quorum::Quorum;
pub use requests::{Direction, Request};
pub use sequence::ActiveCall;
pub use shape::Shape;
pub use wait::SimulatedClock;
