//! What runs calls, whatever their device and element type.
//!
//! A call is a future that never blocks and needs no waker. A blocking call polls it on the
//! caller's thread, and a non-blocking one hands it to the progress thread; both wait alike.

mod describe;
mod engine;
mod group;
mod health;
mod notices;
mod plans;
mod progress;
mod transfers;
mod turn;
mod watch;

pub(crate) use describe::{CallName, element_code, op_code};
pub(crate) use engine::{Engine, Settings};
pub(crate) use group::Group;
pub(crate) use plans::{Prepared, digest};
pub(crate) use transfers::Parcel;
pub(crate) use turn::{Phase, Turn};
