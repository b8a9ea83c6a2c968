//! Settings for joining a job.

use std::{
    hash::{BuildHasher, RandomState},
    path::{Path, PathBuf},
    sync::Arc,
    thread,
    time::Duration,
};

use allfold_algorithms::Algorithm;
use allfold_runtime::{Member, Profile, Settings, SimulatedClock};
use allfold_transport::{
    Config, DEFAULT_LIVENESS, DEFAULT_TIMEOUT, Link, MAX_WORLD_SIZE, MemoryStore, MemoryTransport, Roster,
    Store, Transport, TransportKind, TransportList, env_duration, env_flag, env_value,
};

use crate::{Communicator, Error, ErrorKind, Result, recorder};

const DEFAULT_WARN_AFTER: Duration = Duration::from_secs(60);

/// Settings for joining a job, from [`Communicator::builder`]. A method that names an environment
/// variable overrides it. `ALLFOLD_LOG` and `ALLFOLD_CUDA_DIRECT` have no method here.
///
/// ```no_run
/// let world = allfold::Communicator::builder()
///     .rank(1)
///     .world_size(2)
///     .master_addr("10.0.0.1")
///     .master_port(29500)
///     .secret("the same on every rank")
///     .connect()?;
/// # Ok::<(), allfold::Error>(())
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct Builder {
    config: Config,
    reproducible: Option<bool>,
    algorithm: Option<Algorithm>,
    hosts: Option<Vec<usize>>,
    clock: Option<Arc<dyn SimulatedClock>>,
    profile_path: Option<PathBuf>,
    profile: Profile,
    is_growable: bool,
    warn_after: Option<Duration>,
    trace: Option<PathBuf>,
    /// Tells the traces of a world whose transport has no id from those of other worlds.
    trace_id: u64,
}

macro_rules! setters {
    ($($(#[$doc:meta])* $name:ident: $type:ty => $($field:ident).+;)*) => {$(
        $(#[$doc])*
        pub fn $name(mut self, $name: $type) -> Self {
            self.$($field).+ = Some($name.into());
            self
        }
    )*};
}

impl Builder {
    setters! {
        /// This rank's number (`RANK`).
        rank: usize => config.rank;
        /// The number of ranks (`WORLD_SIZE`).
        world_size: usize => config.world_size;
        /// This rank's number on its host (`LOCAL_RANK`).
        local_rank: usize => config.local_rank;
        /// The name or address of rank 0's host (`MASTER_ADDR`).
        master_addr: impl Into<String> => config.master_addr;
        /// The port on which rank 0 waits for the others (`MASTER_PORT`).
        master_port: u16 => config.master_port;
        /// The job's secret, of 16 characters or more (`ALLFOLD_SECRET`).
        secret: impl Into<String> => config.secret;
        /// The kind of link between ranks (`ALLFOLD_TRANSPORT`).
        transport: TransportKind => config.transport;
        /// Several kinds, of which each pair of ranks uses the first that works (`ALLFOLD_TRANSPORT`).
        transports: TransportList => config.transport;
        /// How long a rank may be silent before it is lost (`ALLFOLD_LIVENESS`; 10 seconds).
        liveness: Duration => config.liveness;
        /// This rank's own port, for TCP and UDP (`ALLFOLD_PORT`; any that is free).
        port: u16 => config.port;
        /// The `host` or `host:port` at which others reach this rank (`ALLFOLD_ADVERTISE`).
        advertise: impl Into<String> => config.advertise;
        /// The network interface to use (`ALLFOLD_INTERFACE`).
        interface: impl Into<String> => config.interface;
        /// A label for this rank's host, in place of the detected one (`ALLFOLD_HOST`).
        host: impl Into<String> => config.host;
        /// Every rank's host, as the planner should see them. All ranks give the same list.
        hosts: impl Into<Vec<usize>> => hosts;
        /// Whether calls are reproducible unless they say otherwise (`ALLFOLD_REPRODUCIBLE`).
        reproducible: bool => reproducible;
        /// The algorithm of every call that it applies to (`ALLFOLD_ALGORITHM`).
        algorithm: Algorithm => algorithm;
        /// The file of a profile from `allfold tune`, from which the planner takes its costs
        /// (`ALLFOLD_PROFILE`). All ranks need the same contents. An empty path means none.
        profile: impl Into<PathBuf> => profile_path;
        /// How long a call waits before it says on standard error whom it waits for
        /// (`ALLFOLD_WARN_AFTER`; 60 seconds). Zero means never.
        warn_after: Duration => warn_after;
        /// A folder in which each rank records its calls, for `allfold report` (`ALLFOLD_TRACE`).
        /// An empty path means none.
        trace: impl Into<PathBuf> => trace;
        /// Shrinks every link to about one frame of this many bytes, 64 at least, so that small
        /// tests reach the paths of large messages.
        link_capacity: usize => config.max_payload;
    }

    /// The deadline of set-up, and of each call (`ALLFOLD_TIMEOUT`; 10 minutes).
    pub fn timeout(self, timeout: Duration) -> Self {
        self.timeout_from(timeout, "Builder::timeout")
    }

    /// [`Builder::timeout`], for bindings: set-up's errors call it `source`.
    #[doc(hidden)]
    pub fn timeout_from(mut self, timeout: Duration, source: impl Into<String>) -> Self {
        (self.config.timeout, self.config.timeout_source) = (Some(timeout), Some(source.into()));
        self
    }

    /// Meets through `store` and not at an address. Unless a secret is set, rank 0 makes one and puts
    /// it in the store, so whoever can read the store can join.
    pub fn store(mut self, store: impl Store + 'static) -> Self {
        self.config.store = Some(Arc::new(store));
        self
    }

    /// Makes a job that can [`grow`](Communicator::grow). [`Builder::connect`] then waits to be admitted
    /// if the job is running, whatever this process's rank, and otherwise starts it with the others.
    pub fn growable(self, is_growable: bool) -> Self {
        Self { is_growable, ..self }
    }

    /// Lets `interrupt` end a wait, as Ctrl-C should.
    ///
    /// Set-up and blocking calls run it on their caller's thread, every 20 to 100 ms for as long as
    /// they last. `true` fails set-up, or [aborts](Communicator::abort) the call's group. Quick calls
    /// never run it, and nor do non-blocking ones: wait for those with
    /// [`Work::wait_for`](crate::Work::wait_for).
    pub fn interrupt(mut self, interrupt: impl Fn() -> bool + Send + Sync + 'static) -> Self {
        self.config.interrupt = Some(Arc::new(interrupt));
        self
    }

    #[doc(hidden)]
    pub fn simulated_clock(self, clock: Arc<dyn SimulatedClock>) -> Self {
        Self { clock: Some(clock), ..self }
    }

    /// Joins the job, with the environment's value for whatever has not been set.
    pub fn connect(mut self) -> Result<Communicator> {
        self.config.growth = self.is_growable.then(String::new);
        self.config.fill_from_env()?;
        if self.reproducible.is_none() {
            self.reproducible = env_flag("ALLFOLD_REPRODUCIBLE")?;
        }
        if self.algorithm.is_none() {
            self.algorithm = env_value("ALLFOLD_ALGORITHM")?;
        }
        if self.warn_after.is_none() {
            self.warn_after = env_duration("ALLFOLD_WARN_AFTER")?;
        }
        self.trace = self.trace.or_else(recorder::folder_from_env);
        self.prepare_trace()?;
        self.profile_path =
            self.profile_path.or_else(|| std::env::var_os("ALLFOLD_PROFILE").map(PathBuf::from));
        self.load_profile()?;
        self.check(self.config.world_size.unwrap_or(1))?;
        self.config.growth = self.is_growable.then(|| self.terms());
        self.join(allfold_transport::connect(&self.config)?.into())
    }

    /// Makes this rank's communicator on your own `transport`. The environment is not read.
    pub fn connect_over(mut self, transport: impl Transport) -> Result<Communicator> {
        self.load_profile()?;
        self.join(Arc::new(transport))
    }

    /// Makes a whole world of `size` ranks in this process, for tests. The environment is not read.
    ///
    /// They are linked through memory, unless [`Builder::transport`] asks for a real link.
    pub fn connect_local(mut self, size: usize) -> Result<Vec<Communicator>> {
        self.prepare_trace()?;
        self.load_profile()?;
        self.check(size)?;
        if size > MAX_WORLD_SIZE {
            let fault = format!("a world has at most {MAX_WORLD_SIZE} ranks, not {size}");
            return Err(Error::new(ErrorKind::Config, fault));
        }
        if self.config.transport.is_none() {
            let transports = match self.config.max_payload {
                Some(max_payload) => MemoryTransport::world_with_capacity(size, max_payload, 1),
                None => MemoryTransport::world(size),
            };
            return transports.into_iter().map(|transport| self.join(Arc::new(transport))).collect();
        }
        let template = self.world_size(size).store(MemoryStore::default());
        let connect = |rank| {
            let mut builder = template.clone().rank(rank);
            builder.config.host = builder.hosts.as_ref().map(|hosts| hosts[rank].to_string());
            builder.join(allfold_transport::connect(&builder.config)?.into())
        };
        thread::scope(|scope| {
            let threads: Vec<_> = (0..size).map(|rank| scope.spawn(move || connect(rank))).collect();
            threads.into_iter().map(|thread| thread.join().expect("set-up does not panic")).collect()
        })
    }

    /// The settings in which a newcomer's calls would differ from the members'.
    fn terms(&self) -> String {
        let algorithm = self.algorithm.map_or("auto".into(), |algorithm| algorithm.to_string());
        let profile = self.config.profile.map_or("none".into(), |hash| format!("{hash:x}"));
        let reproducible = self.reproducible.unwrap_or(false);
        format!("reproducible {reproducible}, algorithm {algorithm}, profile {profile}")
    }

    /// Finds a bad folder before anybody waits for this rank.
    fn prepare_trace(&mut self) -> Result<()> {
        self.trace_id = RandomState::new().hash_one(());
        self.trace_folder().map_or(Ok(()), recorder::make_folder)
    }

    fn trace_folder(&self) -> Option<&Path> {
        self.trace.as_deref().filter(|folder| !folder.as_os_str().is_empty())
    }

    fn load_profile(&mut self) -> Result<()> {
        self.profile = Profile::load(self.profile_path.as_deref())?;
        self.config.profile = self.profile.fingerprint();
        Ok(())
    }

    fn check(&self, size: usize) -> Result<()> {
        let fault = match (&self.hosts, self.config.max_payload) {
            _ if size == 0 => "a world needs at least one rank".to_owned(),
            (Some(_), _) if self.is_growable => "a job that can grow takes no list of hosts".to_owned(),
            (Some(hosts), _) if hosts.len() != size => {
                format!("there are {} hosts for {size} ranks", hosts.len())
            }
            (_, Some(bytes)) if bytes < Link::MIN_PAYLOAD => {
                format!("a link's capacity is at least {} bytes, not {bytes}", Link::MIN_PAYLOAD)
            }
            _ => return Ok(()),
        };
        Err(Error::new(ErrorKind::Config, fault))
    }

    fn join(&self, transport: Arc<dyn Transport>) -> Result<Communicator> {
        let (rank, size) = (transport.rank(), transport.world_size());
        self.check(size)?;
        if rank >= size {
            return Err(Error::new(ErrorKind::Config, format!("rank {rank} is not in a world of {size}")));
        }
        let host_name = recorder::host_name(self.config.host.as_deref());
        let create = |folder| recorder::create(folder, &*transport, self.trace_id, &host_name);
        let (recorder, is_recording) = match self.trace_folder().map(create).transpose() {
            Ok(recorder) => (recorder, Ok(())),
            Err(error) => (None, Err(error)),
        };
        let warn_after = self.warn_after.unwrap_or(DEFAULT_WARN_AFTER);
        let settings = Settings {
            warn_after: Some(warn_after).filter(|after| !after.is_zero() && self.clock.is_none()),
            recorder,
            host_name,
            timeout: self.config.timeout.unwrap_or(DEFAULT_TIMEOUT),
            liveness: self.config.liveness.unwrap_or(DEFAULT_LIVENESS),
            reproducible: self.reproducible.unwrap_or(false),
            algorithm: self.algorithm,
            tuning: self.profile.tuning.clone(),
            hosts: self.hosts.clone(),
            interrupt: self.config.interrupt.clone(),
            clock: self.clock.clone(),
        };
        let site = |rank| settings.site(&*transport, rank);
        let Roster { members, newcomers, .. } = Member::roster_of(&*transport);
        // A profile is for the job as it began.
        let fits = if newcomers > 0 {
            Ok(())
        } else {
            self.profile.check(&*transport, members.iter().copied().map(site))
        };
        let is_neighbour_before = |&&other: &&usize| other < rank && site(other).host == site(rank).host;
        let neighbours_before = || members.iter().filter(is_neighbour_before).count();
        let local_rank = self.config.local_rank.unwrap_or_else(neighbours_before);
        // A refused world still says goodbye, so that the others get as far as their own refusal.
        let world = Communicator(Member::world(transport, settings, local_rank));
        fits.and(is_recording).map(|()| world)
    }
}
