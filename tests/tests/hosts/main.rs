//! Jobs on several hosts, each a set of Linux namespaces. They need root, iproute2 and nftables.

#![cfg(target_os = "linux")]

mod addresses;
mod containers;
mod elastic;
mod firewalls;
mod host;
mod launchers;
mod network;
mod outages;
mod reach;
mod tap;
mod traffic;
