//! The settings with which a rank joins its world.

pub(crate) mod ancestry;
mod env;
mod launcher;
mod spelling;
mod transports;

use std::{
    fmt,
    sync::Arc,
    time::{Duration, Instant},
};

pub use env::{env_duration, env_flag, env_value, parse_duration};
pub use spelling::unknown_variables;
pub use transports::{TransportKind, TransportList};

use crate::{Link, Result, Store, TransportError, TransportErrorKind, links::LinkKind, sockets::Seconds};

/// How long set-up, or one call, may take.
pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(600);

/// How long a rank may be silent before it is declared lost.
pub const DEFAULT_LIVENESS: Duration = Duration::from_secs(10);

/// Bounds what is allocated for a world, and the messages that list its ranks.
pub const MAX_WORLD_SIZE: usize = 1 << 15;

const MIN_SECRET_CHARACTERS: usize = 16;

/// What [`connect`](crate::connect) needs to know. The default is a world of one.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct Config {
    /// This rank (`RANK`).
    pub rank: Option<usize>,
    /// The number of ranks (`WORLD_SIZE`).
    pub world_size: Option<usize>,
    /// This rank's number among those of its host (`LOCAL_RANK`).
    pub local_rank: Option<usize>,
    /// The name or address of rank 0's host (`MASTER_ADDR`).
    pub master_addr: Option<String>,
    /// The port on which rank 0 listens (`MASTER_PORT`).
    pub master_port: Option<u16>,
    /// The job's secret, 16 characters or more (`ALLFOLD_SECRET`).
    pub secret: Option<String>,
    /// Which links to use (`ALLFOLD_TRANSPORT`).
    pub transport: Option<TransportList>,
    /// How long set-up may take (`ALLFOLD_TIMEOUT`); by default [`DEFAULT_TIMEOUT`].
    pub timeout: Option<Duration>,
    /// What errors call `timeout`, if it did not come from `ALLFOLD_TIMEOUT`.
    pub timeout_source: Option<String>,
    /// How long a peer may be silent (`ALLFOLD_LIVENESS`); by default [`DEFAULT_LIVENESS`].
    pub liveness: Option<Duration>,
    /// This rank's port (`ALLFOLD_PORT`); by default any free one. Without a store, rank 0's for UDP
    /// is `master_port`.
    pub port: Option<u16>,
    /// The `host` or `host:port` at which others reach this rank (`ALLFOLD_ADVERTISE`).
    pub advertise: Option<String>,
    /// The only network interface on which to listen (`ALLFOLD_INTERFACE`). Without a store, rank 0
    /// listens at `master_addr`.
    pub interface: Option<String>,
    /// A label for this rank's host, in place of the detected one (`ALLFOLD_HOST`). Only ranks of
    /// one host try to share memory.
    pub host: Option<String>,
    /// Shrinks every link to a few frames of this many bytes, for tests.
    pub max_payload: Option<usize>,
    /// A hash of the profile that this rank has loaded, if any. Set-up fails if ranks differ.
    pub profile: Option<u64>,
    /// Where the ranks meet, in place of `master_addr` and `master_port`.
    pub store: Option<Arc<dyn Store>>,
    /// Asked at least every 100 ms during set-up, on the caller's thread. `true` ends set-up.
    pub interrupt: Option<Arc<dyn Fn() -> bool + Send + Sync>>,
    /// Set if the job can grow: the settings, in words, that a newcomer must have alike.
    pub growth: Option<String>,
    /// A file that exists while this process waits to be admitted (`ALLFOLD_WAITING_FILE`).
    pub(crate) waiting_file: Option<std::path::PathBuf>,
    /// How many cores this rank takes itself to have, for tests.
    pub(crate) cores: Option<usize>,
    /// Whether the launcher says that it started all ranks on this host.
    pub(crate) single_host: bool,
    /// What the launcher calls this job, unique on this host.
    pub(crate) job: Option<String>,
}

impl Config {
    /// Fills the fields that are `None` from the environment.
    ///
    /// The ranks come from `RANK` and `WORLD_SIZE`, or else from Open MPI, MPICH or Slurm. An empty
    /// variable counts as unset, and a bad one is an error that names it. A misspelt name, or
    /// launchers that disagree, get a warning on standard error.
    pub fn fill_from_env(&mut self) -> Result<()> {
        let variables = env::Variables(&|name| std::env::var_os(name));
        let doubts = launcher::doubts(&variables).filter(|_| self.world_size.is_none());
        unknown_variables().into_iter().chain(doubts).for_each(|warning| crate::warn_once(&warning));
        crate::log::check_setting()?;
        variables.fill(self)
    }

    /// The address and the secret that the environment gives, and nothing else.
    pub fn address_from_env() -> Result<Self> {
        let mut config = Self::default();
        env::Variables(&|name| std::env::var_os(name)).fill_address(&mut config).map(|()| config)
    }

    /// The links that this rank takes, the best first.
    pub(crate) fn links(&self) -> Vec<LinkKind> {
        self.transport.as_ref().unwrap_or(&TransportKind::Auto.into()).links()
    }

    /// Once the time for a set-up that began at `started` is up, how much there was, as in `within 5 s`.
    pub(crate) fn expired(&self, started: Instant) -> Option<String> {
        let timeout = self.timeout.unwrap_or(DEFAULT_TIMEOUT);
        (started.elapsed() >= timeout)
            .then(|| format!("within {} ({})", Seconds(timeout), self.timeout_name()))
    }

    pub(crate) fn check_interrupt(&self) -> Result<()> {
        match self.interrupt.as_ref().is_some_and(|interrupt| interrupt()) {
            true => Err(TransportError::new(TransportErrorKind::Setup, "set-up was interrupted")),
            false => Ok(()),
        }
    }

    /// The name of whatever sets the timeout, for errors.
    fn timeout_name(&self) -> &str {
        self.timeout_source.as_deref().unwrap_or("ALLFOLD_TIMEOUT")
    }

    /// Checks the settings that need no network, and gives the rank and the world's size.
    pub(crate) fn validate(&self) -> Result<(usize, usize)> {
        if self.secret.as_ref().is_some_and(|secret| secret.chars().count() < MIN_SECRET_CHARACTERS) {
            return Err(invalid(format!("ALLFOLD_SECRET needs {MIN_SECRET_CHARACTERS} characters or more")));
        }
        if self.max_payload.is_some_and(|bytes| bytes < Link::MIN_PAYLOAD) {
            return Err(invalid(format!("max_payload must be {} or more", Link::MIN_PAYLOAD)));
        }
        for (name, duration) in [(self.timeout_name(), self.timeout), ("ALLFOLD_LIVENESS", self.liveness)] {
            if duration.is_some_and(|duration| duration.is_zero()) {
                return Err(invalid(format!("{name} must be longer than zero")));
            }
        }
        match (self.rank, self.world_size) {
            (None, None | Some(1)) => Ok((0, 1)),
            (_, Some(size)) if !(1..=MAX_WORLD_SIZE).contains(&size) => {
                Err(invalid(format!("WORLD_SIZE is {size}, but must be from 1 to {MAX_WORLD_SIZE}")))
            }
            // The rank only orders the first members.
            (rank, size) if self.growth.is_some() => Ok((rank.unwrap_or(usize::MAX), size.unwrap_or(1))),
            (Some(_), None) => Err(invalid("RANK is set but WORLD_SIZE is not")),
            (None, Some(_)) => Err(invalid("WORLD_SIZE is set but RANK is not")),
            (Some(rank), Some(size)) if rank >= size => {
                Err(invalid(format!("RANK is {rank}, but must be below WORLD_SIZE, which is {size}")))
            }
            (Some(rank), Some(size)) => Ok((rank, size)),
        }
    }
}

impl fmt::Debug for Config {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Config")
            .field("rank", &self.rank)
            .field("world_size", &self.world_size)
            .field("local_rank", &self.local_rank)
            .field("master_addr", &self.master_addr)
            .field("master_port", &self.master_port)
            .field("secret", &self.secret.as_ref().map(|_| "hidden"))
            .field("transport", &self.transport)
            .field("timeout", &self.timeout)
            .field("liveness", &self.liveness)
            .field("port", &self.port)
            .field("advertise", &self.advertise)
            .field("interface", &self.interface)
            .field("host", &self.host)
            .field("max_payload", &self.max_payload)
            .field("store", &self.store.is_some())
            .finish_non_exhaustive()
    }
}

/// The error for a missing or malformed setting.
pub(crate) fn invalid(message: impl Into<String>) -> TransportError {
    TransportError::new(TransportErrorKind::Config, message)
}
