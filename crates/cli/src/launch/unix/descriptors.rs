//! Room for the ranks' output pipes, beyond the soft limit on open files.

use std::{
    io,
    os::fd::{AsRawFd, OwnedFd},
    sync::Mutex,
};

use anyhow::{Result, ensure};
use rustix::{
    event::{self, PollFd},
    io::{Errno, fcntl_dupfd_cloexec},
    process::{Resource, Rlimit, getrlimit, setrlimit},
};

/// What starting one process opens for a moment.
const FOR_SPAWNING: i32 = 8;
/// Those, the standard streams and the launcher's own.
const FIXED: u64 = 20;

/// How often the limit has been lowered. It is locked while the limit is low.
static LOWERINGS: Mutex<u64> = Mutex::new(0);

/// The launcher's limit on open files. Ranks get the original, since `select` fails past 1,024.
pub struct DescriptorLimit {
    original: Rlimit,
    raised: Rlimit,
}

impl DescriptorLimit {
    /// Raises the soft limit by what `ranks` ranks take.
    pub fn raise(ranks: usize, per_rank: u64) -> Result<Self> {
        let (original, needed) = (getrlimit(Resource::Nofile), per_rank * ranks as u64 + FIXED);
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
    /// descriptors meanwhile, or poll them except with [`poll`].
    pub fn lowered<T>(&self, spawn: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        let mut lowerings = LOWERINGS.lock().unwrap();
        *lowerings += 1;
        setrlimit(Resource::Nofile, self.original)?;
        let spawned = spawn();
        setrlimit(Resource::Nofile, self.raised)?;
        spawned
    }
}

/// Waits for one of `pipes`. The system refuses more of them than the limit, so a call that meets
/// the lowered one is repeated.
pub fn poll(pipes: &mut [PollFd]) -> io::Result<()> {
    loop {
        let lowerings = *LOWERINGS.lock().unwrap();
        match event::poll(pipes, None) {
            Err(Errno::INTR) => {}
            Err(Errno::INVAL) if lowerings != *LOWERINGS.lock().unwrap() => {}
            outcome => return Ok(outcome.map(drop)?),
        }
    }
}

/// Gives `pipe` a higher number. The limit is on numbers, so the next spawn needs the low ones.
pub fn move_up<T: From<OwnedFd>>(pipe: OwnedFd) -> io::Result<T> {
    Ok(fcntl_dupfd_cloexec(&pipe, pipe.as_raw_fd() + FOR_SPAWNING)?.into())
}
