//! What runs calls, whatever their device and element type.
//!
//! A call is a future that never blocks and needs no waker. A blocking call polls it on the
//! caller's thread, and a non-blocking one hands it to the progress thread; both wait alike.

mod describe;
mod engine;
mod group;
mod health;
mod job;
mod jobs;
mod notices;
mod progress;
mod shape;
mod shrink;
mod trace;
mod transfers;
mod turn;
mod watch;

pub(crate) use allfold_algorithms::executor::digest;
pub(crate) use describe::{CallName, Reducer, element_code, signature};
pub use engine::SimulatedClock;
pub(crate) use engine::{Engine, Settings};
pub(crate) use group::Group;
pub(crate) use job::{Job, Order, Particulars};
pub(crate) use shape::Shape;
pub(crate) use transfers::Parcel;
pub(crate) use turn::{CallOptions, Turn};
