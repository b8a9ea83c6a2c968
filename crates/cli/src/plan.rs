//! `allfold plan`: what the planner would do on a described cluster, with no job running.

use std::{
    io::{self, Write},
    process::ExitCode,
    time::Duration,
};

use allfold::DType;
use allfold_algorithms::{Algorithm, Call, Collective, Counts, Method, Scaling};
use allfold_planner::{ByteSize, Candidate, LinkClass, Planner, Profile, Topology, Wishes, draw, draw_rank};
use anyhow::{Result, ensure};

use crate::size::parse_size;

const MOST_RANKS: usize = 1 << 20;

/// Shows the algorithms for a call, their predicted times, and the winner's rounds
#[derive(clap::Args)]
pub struct Args {
    /// The collective, such as all-reduce, broadcast or barrier
    collective: Collective,
    /// Bytes of the whole array, such as 8, 64K or 1G
    #[arg(long, default_value = "1M", value_parser = parse_size)]
    size: usize,
    /// Number of ranks [default: the sum of a --hosts list, or 2 a host]
    #[arg(long)]
    ranks: Option<usize>,
    /// Number of hosts (2), or the ranks on each (3,2)
    #[arg(long, value_delimiter = ',', default_value = "1")]
    hosts: Vec<usize>,
    /// Element type
    #[arg(short, long, default_value = "f32")]
    dtype: DType,
    /// Root of a reduce, broadcast, gather or scatter
    #[arg(short, long, default_value_t = 0)]
    root: usize,
    /// Allow only reductions that fold in rank order
    #[arg(long)]
    reproducible: bool,
    /// Draw this algorithm, and not the fastest
    #[arg(long)]
    algorithm: Option<Algorithm>,
    /// Number of rings that share the data
    #[arg(long)]
    channels: Option<usize>,
    /// List this rank's steps, in place of the diagram
    #[arg(long)]
    rank: Option<usize>,
    /// One-way latency of the network, such as 25us or 40ms
    #[arg(long, value_parser = humantime::parse_duration)]
    latency: Option<Duration>,
    /// Bandwidth of each host's network link, in Gbit/s
    #[arg(long, value_name = "GBIT/S")]
    bandwidth: Option<f64>,
    /// Use the network between the ranks of one host too
    #[arg(long)]
    no_shared_memory: bool,
}

pub fn run(args: Args) -> Result<ExitCode> {
    match io::stdout().write_all(report(&args)?.as_bytes()) {
        // A reader such as `head` has seen enough.
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {}
        written => written?,
    }
    Ok(ExitCode::SUCCESS)
}

fn report(args: &Args) -> Result<String> {
    let host_sizes = args.host_sizes()?;
    let ranks = host_sizes.iter().sum();
    for (flag, rank) in [("--root", args.root), ("--rank", args.rank.unwrap_or(0))] {
        ensure!(rank < ranks, "{flag} {rank} is not one of the {ranks} ranks");
    }
    let within_host = if args.no_shared_memory { LinkClass::Network } else { LinkClass::SharedMemory };
    let planner = Planner::new(Topology::cluster(&host_sizes, within_host), args.profile()?);

    let (call, bytes) = args.call(ranks);
    let element_bytes = args.dtype.size();
    let wishes = Wishes { channels: args.channels, ..Wishes::default() };
    let candidates = planner.candidates_with(&call, element_bytes, wishes)?;
    let choice = planner.choose(&call, element_bytes, Wishes { algorithm: args.algorithm, ..wishes })?;
    let drawing = match args.rank {
        Some(rank) => draw_rank(&call, element_bytes, choice.method, planner.hosts(), rank)?,
        None => draw(&call, element_bytes, choice.method, planner.hosts())?,
    };

    let (mut heading, mut winner) = (call.collective.to_string(), name(choice.method));
    if call.collective != Collective::Barrier {
        heading += &format!(" of {} of {}", ByteSize(bytes as u64), args.dtype);
        let segment = ByteSize((choice.segment * element_bytes) as u64);
        winner += &format!(", in segments of {segment} a block, {} at a time:", choice.lanes);
    }
    let cluster = format!("{} on {}", counted(ranks, "rank"), counted(host_sizes.len(), "host"));
    Ok(format!("{heading}, {cluster}\n\n{}\n{winner}\n\n{drawing}", table(&candidates, choice.method)))
}

impl Args {
    fn host_sizes(&self) -> Result<Vec<usize>> {
        ensure!(!self.hosts.contains(&0), "--hosts takes numbers from 1");
        let listed = self.hosts.iter().fold(0usize, |sum, &size| sum.saturating_add(size));
        let ranks =
            self.ranks.unwrap_or(if self.hosts.len() == 1 { listed.saturating_mul(2) } else { listed });
        ensure!((1..=MOST_RANKS).contains(&ranks), "a plan takes 1 to {MOST_RANKS} ranks, not {ranks}");
        if let [hosts] = self.hosts[..] {
            ensure!(hosts <= ranks, "--ranks {ranks} cannot fill {hosts} hosts");
            return Ok((0..hosts).map(|host| ranks / hosts + usize::from(host < ranks % hosts)).collect());
        }
        ensure!(ranks == listed, "--hosts lists {listed} ranks, but --ranks is {ranks}");
        Ok(self.hosts.clone())
    }

    fn profile(&self) -> Result<Profile> {
        const BYTES_PER_US_IN_A_GBIT_PER_S: f64 = 125.0;
        let mut profile = Profile::default();
        if let Some(latency) = self.latency {
            profile.network.latency_ns = latency.as_nanos().try_into().unwrap_or(u64::MAX);
        }
        if let Some(bandwidth) = self.bandwidth {
            let bytes_per_us = bandwidth * BYTES_PER_US_IN_A_GBIT_PER_S;
            ensure!(bytes_per_us >= 1.0, "--bandwidth is at least 0.008 Gbit/s, not {bandwidth}");
            profile.network.bytes_per_us = bytes_per_us.round() as u64;
        }
        Ok(profile)
    }

    /// The call, in place, and the bytes of its whole array once cut into equal blocks of whole elements.
    fn call(&self, ranks: usize) -> (Call<'static>, usize) {
        use Collective::*;
        let blocks = if matches!(self.collective, AllReduce | Reduce | Broadcast) { 1 } else { ranks };
        let count = if self.collective == Barrier { 0 } else { self.size / self.dtype.size() / blocks };
        let call = Call {
            collective: self.collective,
            counts: Counts::Equal(count),
            root: if matches!(self.collective, Reduce | Broadcast | Gather | Scatter) {
                self.root
            } else {
                0
            },
            in_place: true,
            scaling: Scaling::Never,
            reproducible: self.reproducible,
        };
        (call, count * blocks * self.dtype.size())
    }
}

fn table(candidates: &[Candidate], chosen: Method) -> String {
    let row = |mark: char, cells: [&str; 4]| {
        format!("{mark} {:<22}{:>12}{:>9}{:>15}\n", cells[0], cells[1], cells[2], cells[3])
    };
    let mut table = row(' ', ["algorithm", "predicted", "rounds", "bytes a rank"]);
    for &Candidate { choice, time, rounds, bytes, .. } in candidates {
        let cells =
            [name(choice.method), format!("{time:.1?}"), rounds.to_string(), ByteSize(bytes).to_string()];
        table += &row(if choice.method == chosen { '>' } else { ' ' }, cells.each_ref().map(String::as_str));
    }
    table
}

fn name(Method { algorithm, bulk, channels }: Method) -> String {
    match (bulk, channels) {
        (true, _) => format!("{algorithm} (bulk)"),
        (false, 1) => algorithm.to_string(),
        (false, _) => format!("{algorithm} ({channels} channels)"),
    }
}

fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
