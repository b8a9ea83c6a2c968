//! Starts a job's ranks on this machine, and sees that none outlives it.

mod bootstrap;
mod cores;
mod descriptors;
mod group;
mod node;
mod output;
mod supervisor;

use std::{
    env,
    ffi::OsString,
    io::{self, ErrorKind, IsTerminal},
    process::{Command, ExitCode, Stdio},
};

use anyhow::Result;

use crate::print_message;
use bootstrap::Bootstrap;
use cores::Cores;
pub use node::{Master, Node};
use supervisor::Supervisor;

/// Far more than one machine runs well: a larger number is a slip, and would swamp it.
const MAX_RANKS: usize = 4096;

/// The shell's statuses for a program that could not be started.
const NOT_FOUND: u8 = 127;
const NOT_EXECUTABLE: u8 = 126;

/// Copies of one program, each with its own rank.
pub struct Launch {
    pub program: OsString,
    pub arguments: Vec<OsString>,
    pub ranks: usize,
    /// The job fails once fewer ranks than this have not failed.
    pub min_ranks: usize,
    pub node: Node,
    /// Whether each rank is bound to one core.
    pub bind: bool,
    /// Whether rank 0 writes straight to the launcher's output, so that it can draw on a terminal.
    pub first_rank_draws: bool,
}

impl Launch {
    /// Runs the job to its end. If too many ranks fail, the status is one of theirs.
    pub fn run(&self) -> Result<ExitCode> {
        let bootstrap = Bootstrap::new(&self.node, self.ranks)?;
        let cores = self.bind.then(Cores::allowed).transpose()?;
        let mut supervisor = Supervisor::new(self.ranks, self.ranks - self.min_ranks)?;
        for local_rank in 0..self.ranks {
            let rank = self.node.index * self.ranks + local_rank;
            if supervisor.is_interrupted() {
                break;
            }
            let mut command = self.command(rank, local_rank, &bootstrap);
            let started = match &cores {
                Some(cores) => cores.bound(local_rank, || supervisor.start(rank, &mut command))?,
                None => supervisor.start(rank, &mut command),
            };
            if let Err(error) = started {
                print_message(format_args!("cannot start {:?} as rank {rank}: {error}", self.program));
                return Ok(
                    if error.kind() == ErrorKind::NotFound { NOT_FOUND } else { NOT_EXECUTABLE }.into()
                );
            }
        }
        supervisor.wait()
    }

    fn command(&self, rank: usize, local_rank: usize, bootstrap: &Bootstrap) -> Command {
        let mut command = Command::new(&self.program);
        command.args(&self.arguments).envs(bootstrap.variables(local_rank));
        command.env("RANK", rank.to_string()).env("WORLD_SIZE", (self.node.count * self.ranks).to_string());
        command.env("LOCAL_RANK", local_rank.to_string()).env("LOCAL_WORLD_SIZE", self.ranks.to_string());
        // Python holds back what it writes to a pipe, and loses it if the job is ended.
        if env::var_os("PYTHONUNBUFFERED").is_none() {
            command.env("PYTHONUNBUFFERED", "1");
        }
        // Reading a terminal from outside its foreground process group would stop every rank.
        if rank > 0 || io::stdin().is_terminal() {
            command.stdin(Stdio::null());
        }
        if rank > 0 || !self.first_rank_draws {
            command.stdout(Stdio::piped()).stderr(Stdio::piped());
        }
        command
    }
}

/// Parses the value of `--ranks`.
pub fn parse_ranks(text: &str) -> Result<usize, String> {
    let ranks = text.parse().ok().filter(|ranks| (1..=MAX_RANKS).contains(ranks));
    ranks.ok_or_else(|| format!("expected a number from 1 to {MAX_RANKS}"))
}
