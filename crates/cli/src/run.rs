//! `allfold run`

use std::{ffi::OsString, process::ExitCode};

use crate::launch::{Launch, parse_ranks};

/// Start the ranks of a job on this machine.
///
/// Each rank gets RANK, WORLD_SIZE, LOCAL_RANK, MASTER_ADDR, MASTER_PORT and ALLFOLD_SECRET. When
/// one fails the others are ended, and its status is this command's.
#[derive(clap::Args)]
pub struct Args {
    /// How many ranks to start
    #[arg(short = 'n', long, value_name = "N", value_parser = parse_ranks)]
    ranks: usize,

    /// Let the job go on, and succeed, as long as this many ranks have not failed [default: all]
    #[arg(long, value_name = "N", value_parser = parse_ranks)]
    min_ranks: Option<usize>,

    /// Bind each rank to one core
    #[arg(long)]
    bind: bool,

    /// The program of every rank, and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

pub fn run(Args { ranks, min_ranks, bind, mut command }: Args) -> anyhow::Result<ExitCode> {
    let min_ranks = min_ranks.unwrap_or(ranks);
    anyhow::ensure!(min_ranks <= ranks, "--min-ranks is {min_ranks}, but there are only {ranks} ranks");
    let program = command.remove(0);
    Launch { program, arguments: command, ranks, min_ranks, bind, first_rank_draws: false }.run()
}
