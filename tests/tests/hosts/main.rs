//! Jobs on several hosts, each a set of Linux namespaces. They need root, iproute2 and nftables.

#![cfg(target_os = "linux")]

mod addresses;
mod containers;
mod host;
mod launchers;
mod network;
mod reach;
mod traffic;
