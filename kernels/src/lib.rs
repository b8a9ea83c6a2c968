//! The sources of allfold's GPU kernels, as a crate so that they ship in a package.

#![forbid(unsafe_code)]

pub mod cuda;
pub mod wgsl;
