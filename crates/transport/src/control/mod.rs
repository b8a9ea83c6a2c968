//! Who is in the job, and whether they live. Data travels apart from all this, on the links.
//!
//! What is public here lets a simulation run the real [`Membership`] on simulated connections.

mod candidate;
mod connector;
pub(crate) mod dialer;
pub(crate) mod heartbeat;
pub(crate) mod host;
mod membership;
mod message;
pub(crate) mod peers;
mod plane;
mod sessions;
#[cfg(test)]
mod tests;

pub(crate) use self::{connector::Settings, plane::ControlPlane};
pub use self::{
    heartbeat::check_interval,
    membership::{Connections, Membership, neighbours},
    message::Message,
};
pub use crate::{links::LinkKind, sockets::End};
