//! Ranks that meet, or cannot, and QUIC on a bad path. All of it stays on loopback.

#![cfg(target_os = "linux")]

mod addresses;
mod clashes;
mod limits;
mod paths;
mod relay;
mod strangers;
mod support;
mod system;
mod variables;
