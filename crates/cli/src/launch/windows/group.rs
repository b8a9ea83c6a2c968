//! The job object that holds the ranks and whatever they start.

use std::{
    cell::Cell,
    io::{self, PipeReader},
    os::windows::io::{AsRawHandle, OwnedHandle},
    process::{Child, Command},
};

use anyhow::{Context, Result};
use win32job::{ExtendedLimitInfo, Job};

use super::Signal;
use crate::launch::failure::Ending;

/// Windows has no limit on open files that a launcher would meet.
pub struct DescriptorLimit;

impl DescriptorLimit {
    pub fn raise(_ranks: usize, _per_rank: u64) -> Result<Self> {
        Ok(Self)
    }
}

/// Processes that are killed when this is dropped, or when this process dies.
pub struct ProcessGroup(Cell<Option<Job>>);

impl ProcessGroup {
    pub fn new() -> Result<Self> {
        let job = Job::create_with_limit_info(ExtendedLimitInfo::new().limit_kill_on_job_close());
        Ok(Self(Cell::new(Some(job.context("cannot make a job object for the ranks")?))))
    }

    /// Starts `command` in this group, and gives its standard output and standard error if they are piped.
    pub fn spawn(
        &mut self,
        command: &mut Command,
        _: &DescriptorLimit,
    ) -> io::Result<(Member, [Option<PipeReader>; 2])> {
        let job = self.0.get_mut().as_ref().ok_or_else(|| io::Error::other("the job has been ended"))?;
        let mut child = command.spawn()?;
        // A process that has ended already cannot be assigned, and need not be.
        if let Err(error) = job.assign_process(child.as_raw_handle() as isize)
            && child.try_wait()?.is_none()
        {
            child.kill()?;
            return Err(error.into());
        }
        let pipes: [Option<OwnedHandle>; 2] =
            [child.stdout.take().map(Into::into), child.stderr.take().map(Into::into)];
        Ok((Member(child), pipes.map(|pipe| pipe.map(Into::into))))
    }

    /// The console gives Ctrl-C to the ranks by itself. There is no gentler end than killing them.
    pub fn signal(&self, signal: Signal) {
        if signal != Signal::INT {
            self.0.take();
        }
    }
}

/// A rank's process.
pub struct Member(Child);

impl Member {
    pub fn id(&self) -> u32 {
        self.0.id()
    }

    /// How it ended, if it has.
    pub fn ending(&mut self) -> Option<Ending> {
        Some(match self.0.try_wait().transpose()?.map(|status| status.code()) {
            Ok(Some(code)) => Ending::Exited(code),
            _ => Ending::Unknown,
        })
    }
}
