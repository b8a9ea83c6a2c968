//! A rank's membership of a group.

use std::fmt;

use allfold_device::{Element, Host, RankDevice, SharedBuffer};
use allfold_planner::{Cluster, Topology, Tuning};
use allfold_runtime::{Member, Quorum};

use crate::{Builder, CallOptions, DeviceCollective, Result};

/// One rank's membership of a group of ranks: the whole world, or a part of it.
///
/// It can be shared between threads. Its collectives run in the order of their calls, so threads
/// that call at once should each have a [`group`](Self::group) of their own. If they do not,
/// there is a warning on standard error, and [labels](DeviceCollective::label) catch a wrong order.
///
/// Dropping it lets its non-blocking calls end and delivers what it has sent, within the liveness
/// timeout, and says goodbye. That fails only calls that still need this rank. A group that has
/// failed waits for nothing.
pub struct Communicator(pub(crate) Member);

impl Communicator {
    /// Joins the job that launched this process: `allfold run`, torchrun, `mpirun` or `srun`.
    /// With no launcher, it is a world of one.
    pub fn from_env() -> Result<Self> {
        Self::builder().connect()
    }

    /// Settings for joining a job, which override the environment's.
    pub fn builder() -> Builder {
        Builder::default()
    }

    /// A world of `size` ranks in this process, linked through memory, for tests. Give each its own
    /// thread. [`Builder::connect_local`] does the same over any link.
    pub fn local(size: usize) -> Result<Vec<Self>> {
        Self::builder().connect_local(size)
    }

    /// Runs `rank` as each rank of a [`local`](Self::local) world, and returns its results in rank order.
    ///
    /// ```
    /// use allfold::{Communicator, Host, ReduceOp};
    ///
    /// let sums = Communicator::run_local(4, |world| world.on(&Host).all_reduce_value(world.rank(), ReduceOp::Sum))?;
    /// assert!(sums.iter().all(|sum| matches!(sum, Ok(6))));
    /// # Ok::<(), allfold::Error>(())
    /// ```
    ///
    /// # Panics
    ///
    /// With the first panic of a rank, which also ends the others' calls.
    pub fn run_local<R: Send>(size: usize, rank: impl Fn(&Self) -> R + Sync) -> Result<Vec<R>> {
        Self::builder().run_local(size, rank)
    }

    /// This rank's number in the group, from 0.
    #[inline]
    pub fn rank(&self) -> usize {
        self.0.group.position()
    }

    /// The number of ranks in the group.
    #[inline]
    pub fn world_size(&self) -> usize {
        self.0.group.size()
    }

    /// This rank's number among the job's ranks on its host, by which to pick a GPU.
    pub fn local_rank(&self) -> usize {
        self.0.local_rank()
    }

    /// The group's name, which errors show. The whole job is `world`.
    pub fn name(&self) -> &str {
        self.0.group.name()
    }

    /// The number in the world of each rank of the group.
    pub fn global_ranks(&self) -> &[usize] {
        self.0.group.members()
    }

    /// The kind of link to `rank`, such as `shm` or `tls`; `None` for this rank or one outside the group.
    pub fn link_to(&self, rank: usize) -> Option<&'static str> {
        self.0.group.link_to(rank)
    }

    /// The group's calls on buffers of `device`.
    #[inline]
    pub fn on<'a, T: Element, D: RankDevice<T>>(&'a self, device: &'a D) -> DeviceCollective<'a, T, D> {
        self.options().on(device)
    }

    /// The group's default options, to set once for calls on any device and element type.
    #[inline]
    pub fn options(&self) -> CallOptions<'_> {
        CallOptions::new(&self.0.group)
    }

    /// `len` zeros in host memory that this host's ranks read where it lies, so that long calls copy less.
    ///
    /// No other rank need do the same, and the buffer serves any communicator.
    ///
    /// ```
    /// use allfold::{Communicator, Host, ReduceOp};
    ///
    /// let world = Communicator::from_env()?;
    /// let mut gradients = world.allocate::<f32>(1 << 20)?;
    /// gradients.fill(1.0);
    /// world.on(&Host).all_reduce(&mut gradients, ReduceOp::Sum)?;
    /// assert_eq!(gradients[0], world.world_size() as f32);
    /// # Ok::<(), allfold::Error>(())
    /// ```
    pub fn allocate<T: Element>(&self, len: usize) -> Result<SharedBuffer<T>> {
        Ok(SharedBuffer::zeroed(len)?)
    }

    /// Returns once every rank has called it.
    pub fn barrier(&self) -> Result<()> {
        self.on::<u8, _>(&Host).barrier().map(drop)
    }

    /// Makes a group of the ranks that give each `colour`, in the order of `key` and then of rank.
    ///
    /// Every rank of this group calls it. One that gives no colour joins no group.
    pub fn split(&self, name: &str, colour: Option<usize>, key: usize) -> Result<Option<Self>> {
        Ok(self.0.split(name, colour, key)?.map(Self))
    }

    /// Makes a group of these `ranks` of this one, in this order, at once and with no messages.
    ///
    /// Only they call it, each with the same name and list.
    pub fn group(&self, name: &str, ranks: &[usize]) -> Result<Self> {
        self.0.select(name, ranks).map(Self)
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
        self.0.shrink(min_ranks).map(Self)
    }

    /// Like [`shrink`](Self::shrink), but also admits the processes that wait to join the job, as the last
    /// ranks. It needs no failure, and this communicator makes no more calls.
    ///
    /// The job must be [`growable`](Builder::growable), and this group all of it. `min_ranks` counts
    /// only the members. A newcomer's [`Builder::connect`] returns the same new group.
    /// [`Elastic`](crate::Elastic) does all this for a loop of steps.
    pub fn grow(&self, min_ranks: usize) -> Result<Self> {
        self.0.grow(&mut Quorum::of(min_ranks)).map(Self)
    }

    /// How many of the group's last ranks were admitted by the call that made it.
    pub fn newcomers(&self) -> usize {
        self.0.newcomers()
    }

    /// Fails the group on every rank, from any thread. Calls that are waiting end with `reason`,
    /// as far as the message fits 8 KiB.
    pub fn abort(&self, reason: &str) {
        self.0.group.abort(reason);
    }

    /// This rank's last collectives in the group, oldest first, as errors would name them.
    pub fn recent_calls(&self) -> Vec<String> {
        self.0.group.recent_calls()
    }
}

/// For `allfold tune` and the bindings, and no part of the public API.
#[doc(hidden)]
impl Communicator {
    /// The group as its planner sees it, and as a profile names it.
    pub fn surroundings(&self) -> (Topology, Cluster) {
        self.0.group.surroundings()
    }

    /// [`Communicator::abort`] by a rank that is about to leave.
    pub fn quit(&self, reason: &str) {
        self.0.group.quit(reason);
    }

    /// Plans the group's later calls by `tuning`. Every rank does so between the same two calls.
    pub fn retune(&self, tuning: &Tuning) {
        self.0.group.retune(tuning);
    }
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
