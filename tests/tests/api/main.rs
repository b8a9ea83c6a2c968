//! The public API, with ranks as threads. It is one binary, because each one takes long to build.

mod compression;
mod conformance;
mod deferred_device;
mod devices;
mod groups;
mod kernels;
mod local;
mod location;
mod messages;
mod non_blocking;
mod objects;
mod own_transport;
mod random_mix;
mod references;
mod refusals;
mod rendezvous;
mod results;
mod scopes;
mod stats;
mod typed;
mod unknown_lengths;
mod values;
