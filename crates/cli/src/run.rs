//! `allfold run`

use std::{ffi::OsString, process::ExitCode};

use allfold::MAX_WORLD_SIZE;
use anyhow::ensure;

use crate::launch::{Launch, Master, Node, parse_ranks};

/// Start the ranks of a job on this machine, or this machine's share of them.
///
/// Each rank gets RANK, WORLD_SIZE, LOCAL_RANK, MASTER_ADDR, MASTER_PORT and ALLFOLD_SECRET. When
/// one fails the others are ended, and its status is this command's.
///
/// For a job on several machines, run this on each, with the same --ranks, --nodes, --master and
/// ALLFOLD_SECRET, and a --node-rank of its own.
#[derive(clap::Args)]
pub struct Args {
    /// How many ranks to start on this machine
    #[arg(short = 'n', long, value_name = "N", value_parser = parse_ranks)]
    ranks: usize,

    /// Let the job go on, and succeed, as long as this many ranks here have not failed [default: all]
    #[arg(long, value_name = "N", value_parser = parse_ranks)]
    min_ranks: Option<usize>,

    /// Start a rank again when it fails, after a delay that grows from 0.1 s to 5 s
    #[arg(long)]
    restart: bool,

    /// How many times each rank may be restarted. A process that runs for a minute clears the count
    #[arg(long, value_name = "N", requires = "restart", default_value_t = 10)]
    max_restarts: u32,

    /// How many machines the job has
    #[arg(long, value_name = "N", value_parser = parse_ranks, default_value_t = 1)]
    nodes: usize,

    /// This machine's number, from 0
    #[arg(long, value_name = "I")]
    node_rank: Option<usize>,

    /// The name or address of machine 0, and a free port there
    #[arg(long, value_name = "HOST:PORT")]
    master: Option<Master>,

    /// Bind each rank to one core
    #[arg(long)]
    bind: bool,

    /// Have allfold serve the PyTorch process groups that ask for Gloo (sets ALLFOLD_REPLACE_GLOO=1)
    #[arg(long)]
    replace_gloo: bool,

    /// The program of every rank, and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let Args { ranks, min_ranks, restart, max_restarts, nodes, node_rank, master, bind, mut command, .. } =
        args;
    let (min_ranks, index) = (min_ranks.unwrap_or(ranks), node_rank.unwrap_or(0));
    ensure!(min_ranks <= ranks, "--min-ranks is {min_ranks}, but there are only {ranks} ranks");
    ensure!(nodes == 1 || master.is_some(), "--nodes needs --master HOST:PORT, the same on every machine");
    ensure!(nodes == 1 || node_rank.is_some(), "--nodes needs --node-rank, from 0 to {}", nodes - 1);
    ensure!(index < nodes, "--node-rank is {index}, but must be below --nodes, which is {nodes}");
    ensure!(
        nodes * ranks <= MAX_WORLD_SIZE,
        "{nodes} nodes of {ranks} ranks are more than {MAX_WORLD_SIZE} ranks"
    );
    let (program, node) = (command.remove(0), Node { count: nodes, index, master });
    let max_restarts = restart.then_some(max_restarts);
    Launch {
        program,
        arguments: command,
        ranks,
        min_ranks,
        max_restarts,
        node,
        bind,
        replace_gloo: args.replace_gloo,
        first_rank_draws: false,
    }
    .run()
}
