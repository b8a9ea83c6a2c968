//! The process group that holds the ranks and whatever they start.

use std::{
    io::{self, PipeReader, Read, Write},
    os::{fd::OwnedFd, unix::process::CommandExt},
    process::{Child, Command, Stdio},
};

use anyhow::{Context, Result};
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, kill_process_group, waitid};

use super::{DescriptorLimit, descriptors};
use crate::launch::failure::Ending;

/// The group's leader reads the ranks' numbers until the launcher's end of the pipe closes, and then
/// kills them all. That works however the launcher ends, and unlike a parent-death signal it reaches
/// grandchildren. It is a shell, and not this program, so that killing `allfold` by name spares it.
const GUARD: &str = r#"trap '' HUP INT TERM TSTP; echo
groups=; while read -r rank; do groups="$groups -$rank"; done; kill -s KILL -- $groups 0"#;

/// A process group that is killed when this is dropped, or when this process dies.
///
/// A rank may leave to lead a group of its own, as `timeout` does, so those groups are signalled
/// too. No process is reaped before the drop, so that its number cannot pass to a stranger.
pub struct ProcessGroup {
    guard: Child,
    ranks: Vec<Child>,
}

impl ProcessGroup {
    pub fn new() -> Result<Self> {
        Self::guarded().context("cannot start /bin/sh to guard the ranks")
    }

    fn guarded() -> io::Result<Self> {
        let mut command = Command::new("/bin/sh");
        command.args(["-c", GUARD]).process_group(0);
        let mut guard = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
        // Its line says that it now survives the signals that are meant for the ranks.
        guard.stdout.take().expect("it is piped").read_exact(&mut [0])?;
        guard.stdin = guard.stdin.take().map(|pipe| descriptors::move_up(pipe.into())).transpose()?;
        Ok(Self { guard, ranks: Vec::new() })
    }

    /// Starts `command` in this group, and gives its standard output and standard error if they are piped.
    pub fn spawn(
        &mut self,
        command: &mut Command,
        limit: &DescriptorLimit,
    ) -> io::Result<(Member, [Option<PipeReader>; 2])> {
        let rank = limit.lowered(|| self.start(command))?;
        let keep = |pipe: Option<OwnedFd>| pipe.map(descriptors::move_up).transpose();
        let pipes = [keep(rank.stdout.take().map(Into::into))?, keep(rank.stderr.take().map(Into::into))?];
        Ok((Member(Pid::from_child(rank)), pipes))
    }

    fn start(&mut self, command: &mut Command) -> io::Result<&mut Child> {
        let rank = command.process_group(Pid::from_child(&self.guard).as_raw_pid()).spawn()?;
        let line = format!("{}\n", rank.id());
        let rank = self.ranks.push_mut(rank);
        self.guard.stdin.as_ref().expect("it is piped").write_all(line.as_bytes())?;
        Ok(rank)
    }

    pub fn signal(&self, signal: Signal) {
        for leader in self.ranks.iter().chain([&self.guard]) {
            // It fails where there is no such group, as for most ranks.
            let _ = kill_process_group(Pid::from_child(leader), signal);
        }
    }
}

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        self.signal(Signal::KILL);
        let _ = self.guard.wait();
        for rank in &mut self.ranks {
            // A rank that is stuck in a driver may outlast even SIGKILL.
            let _ = rank.try_wait();
        }
    }
}

/// A rank's process.
pub struct Member(Pid);

impl Member {
    pub fn id(&self) -> u32 {
        self.0.as_raw_pid().cast_unsigned()
    }

    /// How it ended, if it has. It is not reaped.
    pub fn ending(&mut self) -> Option<Ending> {
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT | WaitIdOptions::NOHANG;
        let exit = waitid(WaitId::Pid(self.0), options).transpose()?;
        Some(match exit.ok().map(|exit| (exit.exit_status(), exit.terminating_signal())) {
            Some((Some(status), _)) => Ending::Exited(status),
            Some((_, Some(signal))) => Ending::Killed(signal),
            _ => Ending::Unknown,
        })
    }
}
