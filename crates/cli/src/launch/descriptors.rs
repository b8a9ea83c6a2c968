//! Room for the ranks' output pipes, beyond the soft limit on open files.

use std::{
    io,
    os::fd::{AsRawFd, OwnedFd},
};

use anyhow::{Result, ensure};
use rustix::{
    io::fcntl_dupfd_cloexec,
    process::{Resource, Rlimit, getrlimit, setrlimit},
};

/// What starting one process opens for a moment.
const FOR_SPAWNING: i32 = 8;
/// Those, the standard streams and the launcher's own.
const FIXED: u64 = 20;

/// The launcher's limit on open files. Ranks get the original, since `select` fails past 1,024.
pub struct DescriptorLimit {
    original: Rlimit,
    raised: Rlimit,
}

impl DescriptorLimit {
    /// Raises the soft limit by what `ranks` ranks take.
    pub fn raise(ranks: usize) -> Result<Self> {
        let (original, needed) = (getrlimit(Resource::Nofile), 2 * ranks as u64 + FIXED);
        let hard = original.maximum.unwrap_or(u64::MAX);
        ensure!(
            needed <= hard,
            "{ranks} ranks need {needed} open files in the launcher, but the hard limit (ulimit -Hn) is {hard}"
        );
        let current = original.current.map(|soft| soft.saturating_add(needed).min(hard));
        let raised = Rlimit { current, ..original };
        setrlimit(Resource::Nofile, raised)?;
        Ok(Self { original, raised })
    }

    /// Runs `spawn` under the original limit, which its child inherits. No other thread may open
    /// or poll descriptors meanwhile.
    pub fn lowered<T>(&self, spawn: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        setrlimit(Resource::Nofile, self.original)?;
        let spawned = spawn();
        setrlimit(Resource::Nofile, self.raised)?;
        spawned
    }
}

/// Gives `pipe` a higher number. The limit is on numbers, so the next spawn needs the low ones.
pub fn move_up(pipe: OwnedFd) -> io::Result<OwnedFd> {
    Ok(fcntl_dupfd_cloexec(&pipe, pipe.as_raw_fd() + FOR_SPAWNING)?)
}
