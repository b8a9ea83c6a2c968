//! Starts a job's ranks on this machine, and sees that none outlives it.

mod bootstrap;
mod cores;
mod failure;
mod node;
mod output;
mod restart;
mod spawner;
mod supervisor;
#[cfg_attr(unix, path = "unix/mod.rs")]
#[cfg_attr(windows, path = "windows/mod.rs")]
mod system;
mod waiting;

use std::{ffi::OsString, process::ExitCode};

use anyhow::Result;

use crate::print_message;
pub use node::{Master, Node};
use supervisor::Supervisor;

/// Far more than one machine runs well: a larger number is a slip, and would swamp it.
const MAX_RANKS: usize = 4096;

/// The variable by which the PyTorch backend takes Gloo's place.
pub const REPLACE_GLOO: &str = "ALLFOLD_REPLACE_GLOO";

/// Copies of one program, each with its own rank.
pub struct Launch {
    pub program: OsString,
    pub arguments: Vec<OsString>,
    pub ranks: usize,
    /// The job fails once fewer ranks than this have not failed.
    pub min_ranks: usize,
    /// How many times in a row a failed rank is started again, if ranks are restarted.
    pub max_restarts: Option<u32>,
    pub node: Node,
    /// Whether each rank is bound to one core.
    pub bind: bool,
    /// Whether the ranks get [`REPLACE_GLOO`].
    pub replace_gloo: bool,
    /// Whether rank 0 writes straight to the launcher's output, so that it can draw on a terminal.
    pub first_rank_draws: bool,
}

impl Launch {
    /// Runs the job to its end. If too many ranks fail, the status is one of theirs.
    pub fn run(&self) -> Result<ExitCode> {
        let mut supervisor = Supervisor::new(self)?;
        for rank in (self.node.index * self.ranks..).take(self.ranks) {
            if supervisor.is_interrupted() {
                break;
            }
            if let Err(failure) = supervisor.start(rank)? {
                print_message(failure.message);
                return Ok(failure.status.into());
            }
        }
        Ok(supervisor.wait())
    }
}

/// Parses the value of `--ranks`.
pub fn parse_ranks(text: &str) -> Result<usize, String> {
    let ranks = text.parse().ok().filter(|ranks| (1..=MAX_RANKS).contains(ranks));
    ranks.ok_or_else(|| format!("expected a number from 1 to {MAX_RANKS}"))
}
