//! A rank's membership of a group.

use std::{
    collections::{HashMap, HashSet},
    fmt,
    sync::Arc,
    time::{Duration, Instant},
};

use allfold_device::{Element, Host, RankDevice};
use parking_lot::Mutex;

use crate::{
    Builder, DeviceCollective, Error, Result,
    runtime::{Engine, Group, digest},
};

/// The longest name of a group, which errors and control messages carry.
const MAX_NAME_BYTES: usize = 256;

/// How long a failed communicator's last control messages get to arrive.
const FAILED_DRAIN: Duration = Duration::from_millis(50);

/// One rank's membership of a group of ranks: the whole world, or a part of it.
///
/// It can be shared between threads. Its collectives run in the order of their calls, so threads
/// that call at once should each have a [`group`](Self::group) of their own. If they do not,
/// there is a warning on standard error, and [labels](DeviceCollective::label) catch a wrong order.
///
/// Dropping it lets its non-blocking calls end and delivers what it has sent, within the liveness
/// timeout, and says goodbye. That fails only calls that still need this rank. A group that has
/// failed waits for nothing.
pub struct Communicator {
    pub(crate) group: Arc<Group>,
    /// How many groups have been made from each list of ranks and name, by their hash.
    groups_made: Mutex<HashMap<u64, u64>>,
    connection: Arc<Connection>,
}

/// A rank's links, which close when its last communicator is dropped.
struct Connection {
    engine: Arc<Engine>,
    local_rank: usize,
    process: u32,
    /// When the last healthy communicator began to go. What it sent has the liveness timeout to arrive.
    healthy_drop: Mutex<Option<Instant>>,
}

impl Communicator {
    /// Joins the job that launched this process: `allfold run`, torchrun, `mpirun` or `srun`.
    /// With no launcher, it is a world of one.
    pub fn from_env() -> Result<Self> {
        Self::builder().connect()
    }

    /// Settings for joining a job, each of which overrides its environment variable.
    pub fn builder() -> Builder {
        Builder::default()
    }

    /// A world of `size` ranks in this process, linked through memory, for tests. Give each its own
    /// thread. [`Builder::connect_local`] does the same over any link.
    pub fn local(size: usize) -> Result<Vec<Self>> {
        Self::builder().connect_local(size)
    }

    pub(crate) fn world(engine: Engine, local_rank: usize) -> Self {
        let (rank, size) = (engine.transport.rank(), engine.transport.world_size());
        let (engine, process) = (Arc::new(engine), std::process::id());
        let connection = Arc::new(Connection { engine, local_rank, process, healthy_drop: Mutex::default() });
        Self::new(connection, 0, "world", (0..size).collect(), rank)
    }

    fn new(connection: Arc<Connection>, id: u64, name: &str, members: Vec<usize>, position: usize) -> Self {
        let group = Arc::new(Group::new(connection.engine.clone(), id, name, members, position));
        Self { group, groups_made: Mutex::default(), connection }
    }

    /// This rank's number in the group, from 0.
    #[inline]
    pub fn rank(&self) -> usize {
        self.group.position()
    }

    /// The number of ranks in the group.
    #[inline]
    pub fn world_size(&self) -> usize {
        self.group.size()
    }

    /// This rank's number among the job's ranks on its host, by which to pick a GPU.
    pub fn local_rank(&self) -> usize {
        self.connection.local_rank
    }

    /// The group's name, which errors show. The whole job is `world`.
    pub fn name(&self) -> &str {
        &self.group.health.name
    }

    /// The number in the world of each rank of the group.
    pub fn global_ranks(&self) -> &[usize] {
        &self.group.health.members
    }

    /// The kind of link to `rank`, such as `shm` or `quic`; `None` for this rank or one outside the group.
    pub fn link_to(&self, rank: usize) -> Option<&'static str> {
        let peer = self.global_ranks().get(rank).filter(|_| rank != self.rank())?;
        Some(self.group.engine.transport.link_name(*peer))
    }

    /// The group's calls on buffers of `device`.
    #[inline]
    pub fn on<'a, T: Element, D: RankDevice<T>>(&'a self, device: &'a D) -> DeviceCollective<'a, T, D> {
        DeviceCollective::new(&self.group, device)
    }

    /// Returns once every rank has called it.
    pub fn barrier(&self) -> Result<()> {
        self.on::<u8, _>(&Host).barrier().map(drop)
    }

    /// Makes a group of the ranks that give each `colour`, in the order of `key` and then of rank.
    ///
    /// Every rank of this group calls it. One that gives no colour joins no group.
    pub fn split(&self, name: &str, colour: Option<usize>, key: usize) -> Result<Option<Self>> {
        check_name(name)?;
        let own = [colour.is_some().into(), colour.unwrap_or(0), key];
        let (all, call) = self.on::<u8, _>(&Host).exchange_for_split(&own)?;
        let Some(colour) = colour else { return Ok(None) };
        let alike = all.chunks(own.len()).zip(0..).filter(|(theirs, _)| theirs[..2] == own[..2]);
        let mut keyed: Vec<(usize, usize)> = alike.map(|(theirs, rank)| (theirs[2], rank)).collect();
        keyed.sort_unstable();
        let ranks: Vec<usize> = keyed.into_iter().map(|(_, rank)| rank).collect();
        self.subgroup(digest(self.group.health.id, [0, call, colour as u64]), name, &ranks).map(Some)
    }

    /// Makes a group of these `ranks` of this one, in this order, at once and with no messages.
    ///
    /// Only they call it, each with the same name and list.
    pub fn group(&self, name: &str, ranks: &[usize]) -> Result<Self> {
        check_name(name)?;
        let mut seen = HashSet::new();
        if let Some(rank) = ranks.iter().find(|&&rank| rank >= self.world_size() || !seen.insert(rank)) {
            let fault = if *rank < self.world_size() { "is listed twice" } else { "is not in its parent" };
            return Err(Error::invalid(format!("group {name:?}: rank {rank} {fault}")));
        }
        let words =
            ranks.iter().map(|&rank| rank as u64).chain([u64::MAX]).chain(name.bytes().map(u64::from));
        let key = digest(self.group.health.id, [1].into_iter().chain(words));
        let mut groups_made = self.groups_made.lock();
        let made = groups_made.entry(key).or_default();
        *made += 1;
        self.subgroup(digest(key, [*made]), name, ranks)
    }

    fn subgroup(&self, id: u64, name: &str, ranks: &[usize]) -> Result<Self> {
        let Some(position) = ranks.iter().position(|&rank| rank == self.rank()) else {
            return Err(Error::invalid(format!(
                "group {name:?}: rank {} makes it but is not in it",
                self.rank()
            )));
        };
        let members = ranks.iter().map(|&rank| self.global_ranks()[rank]).collect();
        Ok(Self::new(self.connection.clone(), id, name, members, position))
    }

    /// After a failure, agrees with the other survivors on who is left, and makes a group of them.
    ///
    /// Every rank that wants to go on calls it, once. Ranks keep their order and are numbered from 0
    /// again; [`global_ranks`](Self::global_ranks) tells who they are. It waits for a member that is
    /// alive for as long as a call would, or for the liveness timeout if that member has made the
    /// group time out, and then goes on without it. A group that had not failed is aborted.
    ///
    /// It fails with [`Lost`](crate::ErrorKind::Lost) if fewer than `min_ranks` are left, or if the
    /// others have gone on without this rank. Ask for more than half of the job's ranks, or both
    /// sides of a split network may carry on.
    ///
    /// The call that failed may have completed on some ranks, so agree on where to resume. A rank
    /// that dies at the last moment can be in the new group, whose first call then fails in turn.
    ///
    /// ```
    /// use allfold::{Communicator, Host, ReduceOp};
    ///
    /// let mut world = Communicator::from_env()?;
    /// let majority = world.world_size() / 2 + 1;
    /// let mut next_step = [7u64];
    /// while world.on(&Host).all_reduce(&mut next_step, ReduceOp::Min).is_err() {
    ///     world = world.shrink(majority)?;
    ///     next_step = [7];
    /// }
    /// # Ok::<(), allfold::Error>(())
    /// ```
    pub fn shrink(&self, min_ranks: usize) -> Result<Self> {
        if min_ranks == 0 {
            return Err(Error::invalid("shrink: min_ranks is at least 1"));
        }
        if min_ranks > self.world_size() {
            let size = self.world_size();
            return Err(Error::invalid(format!(
                "shrink: min_ranks is at most the group's size, {size}, not {min_ranks}"
            )));
        }
        let next = self.group.shrink(min_ranks)?;
        let own_rank = self.global_ranks()[self.rank()];
        let position =
            next.members.iter().position(|&rank| rank == own_rank).expect("a survivor is a member");
        Ok(Self::new(self.connection.clone(), next.id, self.name(), next.members, position))
    }

    /// Fails the group on every rank, from any thread. Calls that are waiting end with `reason`,
    /// as far as the message fits 8 KiB.
    pub fn abort(&self, reason: &str) {
        self.group.abort(reason);
    }

    /// This rank's last collectives in the group, oldest first, as errors would name them.
    pub fn recent_calls(&self) -> Vec<String> {
        self.group.health.recent_calls()
    }
}

fn check_name(name: &str) -> Result<()> {
    if name.len() > MAX_NAME_BYTES {
        return Err(Error::invalid(format!(
            "a group's name has at most {MAX_NAME_BYTES} bytes, not {}",
            name.len()
        )));
    }
    Ok(())
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Communicator");
        fields
            .field("name", &self.name())
            .field("rank", &self.rank())
            .field("world_size", &self.world_size())
            .finish()
    }
}

impl Drop for Communicator {
    fn drop(&mut self) {
        // A forked child shares its parent's links but has none of its threads, and must touch neither.
        if self.connection.process != std::process::id() {
            std::mem::forget((self.group.clone(), self.connection.clone()));
            return;
        }
        let (group, connection, start) = (self.group.clone(), self.connection.clone(), Instant::now());
        let panicked = std::thread::panicking();
        let leave = move || {
            group.leave(group.engine.settings.liveness, panicked);
            if !group.has_failed() {
                *connection.healthy_drop.lock() = Some(start);
            }
        };
        // A call's buffer may own this communicator, and only the progress thread can end the other calls.
        let progress = &self.group.engine.progress;
        if !progress.is_this_thread() || std::thread::Builder::new().spawn(leave.clone()).is_err() {
            leave();
        }
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        let remaining = |start: Instant| self.engine.settings.liveness.saturating_sub(start.elapsed());
        self.engine.close(self.healthy_drop.get_mut().map_or(FAILED_DRAIN, remaining).max(FAILED_DRAIN));
    }
}
