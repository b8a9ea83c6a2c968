//! What goes wrong in a job, with ranks as real processes on loopback.

#![cfg(target_os = "linux")]

mod aborts;
mod deadlines;
mod forks;
mod interrupts;
mod labels;
mod launchers;
mod leaving;
mod losses;
mod mismatches;
mod shared_memory;
mod shrinking;
mod soak;
mod user_code;
mod warnings;
