//! QUIC on one UDP port, by quinn's core and with no async runtime.
//!
//! Each connection has its own lock, under which its packets are encrypted and sent, so that two
//! threads that talk to different peers do not wait for each other.

mod batch;
mod congestion;
mod connection;
mod endpoint;
mod reassembly;
mod stream;
mod tuning;
mod udp;

pub(crate) use self::{connection::Connection, endpoint::Endpoint, tuning::link_window, udp::Udp};
