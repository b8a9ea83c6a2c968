//! `allfold plan`: what the planner would do on a described cluster, with no job running.

use std::{
    env,
    io::{self, Write},
    num::NonZeroUsize,
    path::PathBuf,
    process::ExitCode,
    time::Duration,
};

use allfold::DType;
use allfold_algorithms::{Algorithm, Call, Collective, Counts, Method, Scaling};
use allfold_planner::{
    ByteSize, Candidate, Cluster, LinkClass, Overrides, Planner, Topology, Tuning, counted, draw, draw_rank,
};
use anyhow::{Result, ensure};

use crate::size::parse_size;

const MAX_RANKS: usize = 1 << 20;

/// Shows the algorithms for a call, their predicted times, and the winner's rounds
#[derive(clap::Args)]
pub struct Args {
    /// The collective, such as all-reduce, broadcast or barrier
    collective: Collective,
    /// Bytes of the whole array, such as 8, 64K or 1G
    #[arg(long, default_value = "1M", value_parser = parse_size)]
    size: usize,
    /// Number of ranks [default: the sum of a --hosts list, or 2 a host]
    #[arg(short = 'n', long)]
    ranks: Option<usize>,
    /// Number of hosts (2), or the ranks on each (3,2) [default: 1]
    #[arg(long, value_delimiter = ',')]
    hosts: Vec<usize>,
    /// Cores that the ranks of a host share [default: one a rank]
    #[arg(long)]
    cores: Option<NonZeroUsize>,
    /// A profile from `allfold tune`, whose cluster is then the default [default: ALLFOLD_PROFILE]
    #[arg(long, value_name = "FILE")]
    profile: Option<PathBuf>,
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
    let tuning = args.tuning()?;
    let host_sizes = args.host_sizes(tuning.cluster.hosts.as_deref())?;
    let ranks = host_sizes.iter().sum();
    for (flag, rank) in [("--root", args.root), ("--rank", args.rank.unwrap_or(0))] {
        ensure!(rank < ranks, "{flag} {rank} is not one of the {ranks} ranks");
    }
    let within_host = args.no_shared_memory.then_some(LinkClass::Network).or(tuning.cluster.within_host);
    let cores = args.cores.map(NonZeroUsize::get).or(tuning.cluster.shared_cores);
    let topology = Topology::cluster(&host_sizes, within_host.unwrap_or(LinkClass::SharedMemory));
    let planner = Planner::tuned(topology.with_cores(|_| cores), &tuning);

    let (call, bytes) = args.call(ranks);
    let element_bytes = args.dtype.size();
    let overrides = Overrides { channels: args.channels, ..Overrides::default() };
    let candidates = planner.candidates_with(&call, element_bytes, overrides)?;
    let choice =
        planner.choose(&call, element_bytes, Overrides { algorithm: args.algorithm, ..overrides })?;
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
    heading += &format!(", {} on {}", counted(ranks, "rank"), counted(host_sizes.len(), "host"));
    if let Some(cores) = planner.topology().shared_cores() {
        heading += &format!(" of {}", counted(cores, "core"));
    }
    if let Some((key, profile, plan)) = tuning.cluster.difference(&Cluster::of(planner.topology())) {
        heading += &format!(
            "\nThe profile is for another topology, so only its costs are used: it has {key} = {profile}, \
             not {plan}."
        );
    } else if planner.rule(&call, element_bytes) == Some(candidates[0].choice.method.into()) {
        heading += &format!("\nA rule of the profile puts {} first.", name(candidates[0].choice.method));
    }
    Ok(format!("{heading}\n\n{}\n{winner}\n\n{drawing}", table(&candidates, choice.method)))
}

impl Args {
    fn host_sizes(&self, profiled: Option<&[usize]>) -> Result<Vec<usize>> {
        ensure!(!self.hosts.contains(&0), "--hosts takes numbers from 1");
        let hosts = match (&self.hosts[..], profiled) {
            ([], Some(sizes)) if self.ranks.is_none_or(|ranks| ranks == sizes.iter().sum::<usize>()) => {
                return Ok(sizes.to_vec());
            }
            ([], _) => &[1],
            (hosts, _) => hosts,
        };
        let listed = hosts.iter().fold(0usize, |sum, &size| sum.saturating_add(size));
        let ranks = self.ranks.unwrap_or(if hosts.len() == 1 { listed.saturating_mul(2) } else { listed });
        ensure!((1..=MAX_RANKS).contains(&ranks), "a plan takes 1 to {MAX_RANKS} ranks, not {ranks}");
        if let [hosts] = hosts[..] {
            ensure!(hosts <= ranks, "--ranks {ranks} cannot fill {hosts} hosts");
            return Ok((0..hosts).map(|host| ranks / hosts + usize::from(host < ranks % hosts)).collect());
        }
        ensure!(ranks == listed, "--hosts lists {listed} ranks, but --ranks is {ranks}");
        Ok(hosts.to_vec())
    }

    fn tuning(&self) -> Result<Tuning> {
        const BYTES_PER_US_IN_A_GBIT_PER_S: f64 = 125.0;
        let path = self.profile.clone().or_else(|| env::var_os("ALLFOLD_PROFILE").map(PathBuf::from));
        let path = path.filter(|path| !path.as_os_str().is_empty());
        let mut tuning = path.map_or_else(|| Ok(Tuning::default()), |path| Tuning::load(&path))?;
        // Rules were measured on the profile's own network.
        if self.latency.is_some() || self.bandwidth.is_some() {
            tuning.rules.clear();
        }
        let profile = &mut tuning.profile;
        if let Some(latency) = self.latency {
            profile.network.latency_ns = latency.as_nanos().try_into().unwrap_or(u64::MAX);
        }
        if let Some(bandwidth) = self.bandwidth {
            let bytes_per_us = bandwidth * BYTES_PER_US_IN_A_GBIT_PER_S;
            ensure!(bytes_per_us >= 1.0, "--bandwidth is at least 0.008 Gbit/s, not {bandwidth}");
            profile.network.bytes_per_us = bytes_per_us.round() as u64;
        }
        Ok(tuning)
    }

    fn call(&self, ranks: usize) -> (Call<'static>, usize) {
        use Collective::*;
        let (call, bytes) = equal_call(self.collective, self.size, self.dtype.size(), ranks);
        let root =
            if matches!(self.collective, Reduce | Broadcast | Gather | Scatter) { self.root } else { 0 };
        (Call { root, reproducible: self.reproducible, ..call }, bytes)
    }
}

/// A call in place, and the bytes of its whole array once `size` is cut into equal blocks of whole elements.
pub fn equal_call(
    collective: Collective,
    size: usize,
    element_bytes: usize,
    ranks: usize,
) -> (Call<'static>, usize) {
    use Collective::*;
    let blocks = if collective.counts_whole_buffer() { 1 } else { ranks };
    let count = if collective == Barrier { 0 } else { size / element_bytes / blocks };
    let (counts, scaling) = (Counts::Equal(count), Scaling::Never);
    (
        Call { collective, counts, root: 0, in_place: true, scaling, reproducible: false },
        count * blocks * element_bytes,
    )
}

fn table(candidates: &[Candidate], chosen: Method) -> String {
    let row = |mark: char, cells: [&str; 4]| {
        format!("{mark} {:<22}{:>12}{:>9}{:>15}\n", cells[0], cells[1], cells[2], cells[3])
    };
    let mut table = row(' ', ["algorithm", "predicted", "rounds", "bytes a rank"]);
    for &Candidate { choice, time, connecting, rounds, bytes, .. } in candidates {
        let time = time.saturating_add(connecting);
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
