//! Finding the jobs of this host, by the names of their ranks' abstract Unix sockets. Those leave
//! nothing behind, however a process ends.

use std::{collections::BTreeMap, fmt, fs, process};

use crate::{
    Config,
    config::ancestry,
    control::{host, peers::PeerTable},
    links::shm,
    sockets::system::Acceptor,
};

/// A process that may open fewer files than this keeps them all for its links.
#[cfg(target_os = "linux")]
const MIN_FILE_LIMIT: u64 = 64;

/// The name of one rank's socket.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Name {
    job: u64,
    rank: u64,
    pid: u64,
    /// From [`address_hash`].
    address: u64,
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "status-{:x}-{:x}-{:x}-{:x}", self.job, self.rank, self.pid, self.address)
    }
}

impl Name {
    /// Reads a line of `/proc/net/unix`.
    fn parse(line: &str) -> Option<Self> {
        let fields = line.split_once(" @allfold-status-")?.1.split('-');
        let numbers: Option<Vec<_>> = fields.map(|field| u64::from_str_radix(field, 16).ok()).collect();
        let [job, rank, pid, address] = numbers?.try_into().ok()?;
        Some(Self { job, rank, pid, address })
    }
}

/// Equal for settings that name one job.
fn address_hash(config: &Config) -> u64 {
    let host = config.master_addr.as_deref().unwrap_or_default().to_ascii_lowercase();
    let host = if host == "localhost" { "127.0.0.1" } else { &host };
    host::hash(&format!("{host} {:?}", config.master_port))
}

/// Opens this rank's socket. The job does without it if it cannot.
pub(crate) fn listen(config: &Config, table: &PeerTable) -> Option<Acceptor> {
    #[cfg(target_os = "linux")]
    if rustix::process::getrlimit(rustix::process::Resource::Nofile)
        .current
        .is_some_and(|n| n < MIN_FILE_LIMIT)
    {
        return None;
    }
    let (job, rank, pid) = (table.job_id(), table.rank as u64, process::id().into());
    shm::listen(Name { job, rank, pid, address: address_hash(config) }).ok()
}

/// The ranks that one job of this user has on this host.
pub struct LocalJob {
    /// In the order of their ranks, and never empty.
    pub(super) names: Vec<Name>,
}

/// This user's jobs that have ranks on this host.
pub fn local_jobs() -> Vec<LocalJob> {
    let (table, mut jobs) = (fs::read("/proc/net/unix").unwrap_or_default(), BTreeMap::<_, Vec<_>>::new());
    for name in String::from_utf8_lossy(&table).lines().filter_map(Name::parse) {
        jobs.entry(name.job).or_default().push(name);
    }
    let job = |mut names: Vec<Name>| {
        names.sort();
        // A socket's connections are listed under its name too.
        names.dedup();
        LocalJob { names }
    };
    jobs.into_values().map(job).collect()
}

impl LocalJob {
    /// Whether its ranks were given the `MASTER_ADDR` and `MASTER_PORT` of `config`.
    pub fn is_at(&self, config: &Config) -> bool {
        let address = address_hash(config);
        self.names.iter().any(|name| name.address == address)
    }

    /// Whether process `pid` is one of its ranks, or has started one.
    pub fn belongs_to(&self, pid: u32) -> bool {
        self.names.iter().any(|name| ancestry::descends_from(name.pid as u32, pid))
    }

    /// Whether it is this user's, and still runs.
    pub fn is_own(&self) -> bool {
        self.names.iter().any(|&name| matches!(shm::connect(name), Ok(Some(_))))
    }

    /// The command line of one of its ranks.
    pub fn command(&self) -> Option<String> {
        Some(self.read("cmdline").next()?.join(" ").trim_end().to_owned())
    }

    /// The `ALLFOLD_SECRET` that its ranks were started with, which the system shows to their user.
    pub fn secret(&self) -> Option<String> {
        let value = |variable: String| Some(variable.strip_prefix("ALLFOLD_SECRET=")?.trim().to_owned());
        self.read("environ").next()?.into_iter().find_map(value)
    }

    /// The strings in `file` of each rank's folder in `/proc`.
    fn read(&self, file: &str) -> impl Iterator<Item = Vec<String>> {
        let files =
            self.names.iter().filter_map(move |name| fs::read(format!("/proc/{}/{file}", name.pid)).ok());
        let files = files.filter(|bytes| !bytes.is_empty());
        files.map(|bytes| String::from_utf8_lossy(&bytes).split('\0').map(str::to_owned).collect())
    }
}
