//! `allfold tune`

mod destination;
mod timer;
mod tuner;

use std::{
    io::{self, IsTerminal, Write},
    num::NonZeroUsize,
    path::PathBuf,
    process::ExitCode,
};

use allfold::{Collective, Communicator, TransportList};
use allfold_planner::{ByteSize, Tuning};
use anyhow::{Context, Result, ensure};

use crate::{
    launch::{Launch, Node, parse_ranks},
    size::parse_size,
};
use destination::Destination;
use tuner::{Measurements, Tuner};

const SMALLEST_MAX_SIZE: usize = 1 << 10;

/// Measure a job's links and algorithms, and write a profile for the planner.
///
/// Run it as the job is run: with --ranks it starts its own processes; otherwise it joins the job
/// that launched it. Rank 0 writes the profile, which jobs load through ALLFOLD_PROFILE.
#[derive(clap::Args)]
pub struct Args {
    /// Start this many ranks on this machine
    #[arg(short = 'n', long, value_name = "N", value_parser = parse_ranks)]
    ranks: Option<usize>,

    /// Bind each of those ranks to one core
    #[arg(long, requires = "ranks")]
    bind: bool,

    /// Marks one of the processes that --ranks started
    #[arg(long, hide = true)]
    launched: bool,

    /// The file to write, or - for standard output
    #[arg(short, long, value_name = "FILE", default_value = "allfold.profile")]
    output: PathBuf,

    /// The links between ranks, such as tls or shm,tcp, in place of ALLFOLD_TRANSPORT
    #[arg(long, value_name = "NAMES")]
    transport: Option<TransportList>,

    /// The largest array to measure
    #[arg(long, value_name = "SIZE", default_value = "16M", value_parser = parse_size)]
    max_size: usize,

    /// How often each algorithm is timed at each size
    #[arg(long, value_name = "N", default_value = "5")]
    rounds: NonZeroUsize,

    /// What to measure beside all-reduce, such as broadcast,barrier [default: all]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    collectives: Vec<Collective>,
}

pub fn run(args: Args) -> Result<ExitCode> {
    ensure!(args.max_size >= SMALLEST_MAX_SIZE, "--max-size must be {SMALLEST_MAX_SIZE} or more");
    if let Some(ranks) = args.ranks.filter(|_| !args.launched) {
        check_ranks(ranks)?;
        Destination::new(&args.output)?;
        let (program, arguments) = crate::own_command_with("--launched");
        return Launch {
            program,
            arguments,
            ranks,
            min_ranks: ranks,
            max_restarts: None,
            node: Node::ALONE,
            bind: args.bind,
            replace_gloo: false,
            first_rank_draws: io::stderr().is_terminal(),
        }
        .run();
    }

    // The profile that is being replaced may no longer fit.
    let mut builder = Communicator::builder().profile("");
    if let Some(transports) = args.transport.clone() {
        builder = builder.transports(transports);
    }
    let world = builder.connect()?;
    check_ranks(world.world_size())?;
    tune(&args, &world)
        .inspect_err(|error| world.abort(&format!("{error:#}")))
        .with_context(|| format!("rank {}", world.rank()))?;
    Ok(ExitCode::SUCCESS)
}

fn check_ranks(ranks: usize) -> Result<()> {
    ensure!(
        ranks > 1,
        "one rank has nothing to measure: give --ranks 2 or more, or start this with a launcher"
    );
    Ok(())
}

fn tune(args: &Args, world: &Communicator) -> Result<()> {
    let destination = (world.rank() == 0).then(|| Destination::new(&args.output)).transpose()?;
    let measurements = Tuner::run(args, world)?;
    if let Some(destination) = destination {
        let (tuning, summary) = summarise(&measurements);
        destination.write(&tuning.to_string())?;
        let _ = writeln!(io::stderr(), "{summary}{}", destination.advice());
    }
    // Every rank's status tells whether the profile was written.
    Ok(world.barrier()?)
}

/// The profile, and what a person would ask about it.
fn summarise(measurements: &Measurements) -> (Tuning, String) {
    let fit = measurements.fit();
    let tuning = measurements.tuning(fit.profile);
    let mut summary = format!(
        "The fitted costs predict a typical all-reduce within {:.0}%.\n",
        (fit.typical_ratio - 1.0) * 100.0
    );
    for (collective, rules) in &tuning.rules {
        let rule = |(&bytes, form): (&u64, &Option<_>)| {
            format!(
                "from {} {}",
                ByteSize(bytes),
                form.as_ref().map_or("auto".to_owned(), ToString::to_string)
            )
        };
        summary +=
            &format!("Measured for {collective}: {}.\n", Vec::from_iter(rules.iter().map(rule)).join(", "));
    }
    (tuning, summary)
}
