//! A rank's membership of a group: how it begins, leads to other groups, and ends.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::{Duration, Instant},
};

use allfold_algorithms::Collective;
use allfold_device::DType;
use allfold_transport::{Admission, Requests, Roster, Transport};
use parking_lot::Mutex;

use crate::{
    ActiveCall, CallName, Error, Group, Quorum, Result,
    digest::digest,
    engine::{Engine, Settings},
};

/// The longest name of a group, which errors and control messages carry.
const MAX_NAME_BYTES: usize = 256;

/// How long a failed communicator's last control messages get to arrive.
const FAILED_DRAIN: Duration = Duration::from_millis(50);

/// Keeps a rank in a group. Dropping it leaves the group, and dropping the last closes the links.
pub struct Member {
    /// The group, which calls in flight keep alive too.
    pub group: Arc<Group>,
    /// How many groups have been made from each list of ranks and name, by their hash.
    groups_made: Mutex<HashMap<u64, u64>>,
    connection: Arc<Connection>,
    /// Set if the group is the whole job: how many of its last ranks came with it.
    newcomers: Option<usize>,
}

/// A rank's links, which close when its last communicator is dropped.
struct Connection {
    engine: Arc<Engine>,
    local_rank: usize,
    process: u32,
    /// When the last healthy communicator began to go. What it sent has the liveness timeout to arrive.
    healthy_drop: Mutex<Option<Instant>>,
}

impl Member {
    /// The group of all of `transport`'s ranks.
    pub fn world(transport: Arc<dyn Transport>, settings: Settings, local_rank: usize) -> Self {
        let (rank, roster) = (transport.rank(), Self::roster_of(&*transport));
        let (engine, process) =
            (Arc::new(Engine::new(transport, settings, &roster.members)), std::process::id());
        let connection = Arc::new(Connection { engine, local_rank, process, healthy_drop: Mutex::default() });
        Self::of_job(connection, roster, rank)
    }

    /// The ranks that `transport`'s job has now.
    pub fn roster_of(transport: &dyn Transport) -> Roster {
        let first_size = transport.world_size();
        let fixed = || Roster { members: (0..first_size).collect(), first_size, ..Roster::default() };
        transport.admission().map_or_else(fixed, Admission::roster)
    }

    fn of_job(connection: Arc<Connection>, roster: Roster, rank: usize) -> Self {
        let position = roster.members.partition_point(|&other| other < rank);
        let mut member =
            Self::new(connection, roster.group, "world", roster.members, position, Arc::default());
        member.newcomers = Some(roster.newcomers);
        member
    }

    fn new(
        connection: Arc<Connection>,
        id: u64,
        name: &str,
        members: Vec<usize>,
        position: usize,
        also_needs: Arc<[usize]>,
    ) -> Self {
        let group = Arc::new(Group::new(connection.engine.clone(), id, name, members, position, also_needs));
        Self { group, groups_made: Mutex::default(), connection, newcomers: None }
    }

    /// This rank's number among the job's ranks on its host.
    pub fn local_rank(&self) -> usize {
        self.connection.local_rank
    }

    /// How many of the group's last ranks were admitted as it was made.
    pub fn newcomers(&self) -> usize {
        self.newcomers.unwrap_or(0)
    }

    /// How the job changes its members, if this group is all of a job that can grow.
    pub fn admission(&self) -> Option<&dyn Admission> {
        self.newcomers.and(self.group.engine.transport.admission())
    }

    /// A group of the members that give each `colour`, in the order of `key` and then of rank.
    pub fn split(&self, name: &str, colour: Option<usize>, key: usize) -> Result<Option<Self>> {
        check_name(name)?;
        let own = [colour.is_some().into(), colour.unwrap_or(0), key];
        let options = self.group.options(DType::U8.into());
        let mut call = ActiveCall::enter_composite(&self.group, CallName::Split, 0, &options);
        let all = self.group.block_on(call.exchange_counts(Collective::AllGather, &own))?;
        call.finish();
        let Some(colour) = colour else { return Ok(None) };
        let alike = all.chunks(own.len()).zip(0..).filter(|(theirs, _)| theirs[..2] == own[..2]);
        let mut keyed: Vec<(usize, usize)> = alike.map(|(theirs, rank)| (theirs[2], rank)).collect();
        keyed.sort_unstable();
        let ranks: Vec<usize> = keyed.into_iter().map(|(_, rank)| rank).collect();
        self.subgroup(digest(self.group.health.id, [0, call.number, colour as u64]), name, &ranks).map(Some)
    }

    /// A group of these `ranks` of this one, made with no messages.
    pub fn select(&self, name: &str, ranks: &[usize]) -> Result<Self> {
        check_name(name)?;
        let mut seen = HashSet::new();
        if let Some(rank) = ranks.iter().find(|&&rank| rank >= self.group.size() || !seen.insert(rank)) {
            let fault = if *rank < self.group.size() { "is listed twice" } else { "is not in its parent" };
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
        let Some(position) = ranks.iter().position(|&rank| rank == self.group.position()) else {
            return Err(Error::invalid(format!(
                "group {name:?}: rank {} makes it but is not in it",
                self.group.position()
            )));
        };
        let members = ranks.iter().map(|&rank| self.group.members()[rank]).collect();
        // All of a job that can grow regroups after a loss, so no rank may go on waiting in a part of it.
        let also_needs = self
            .admission()
            .map_or_else(|| self.group.health.also_needs.clone(), |_| self.group.members().into());
        Ok(Self::new(self.connection.clone(), id, name, members, position, also_needs))
    }

    /// A group of this one's survivors, if there are `min_ranks` or more.
    pub fn shrink(&self, min_ranks: usize) -> Result<Self> {
        self.regroup("shrink", &mut Quorum::of(min_ranks), None)
    }

    /// A group of this one's survivors, if they are a `quorum`, and of the processes that wait.
    pub fn grow(&self, quorum: &mut Quorum) -> Result<Self> {
        let Some(admission) = self.admission() else {
            return Err(Error::invalid(match self.newcomers {
                Some(_) => {
                    "grow: the job was not started as one that can grow, with an address or a store".into()
                }
                None => format!("grow: group {:?} is only a part of the job", self.group.name()),
            }));
        };
        self.regroup("grow", quorum, Some(admission.requests()))
    }

    fn regroup(&self, call: &str, quorum: &mut Quorum, offered: Option<Requests>) -> Result<Self> {
        let (min_ranks, size) = (quorum.min_ranks, self.group.size());
        if min_ranks == 0 {
            return Err(Error::invalid(format!("{call}: min_ranks is at least 1")));
        }
        if min_ranks > size {
            return Err(Error::invalid(format!(
                "{call}: min_ranks is at most the group's size, {size}, not {min_ranks}"
            )));
        }
        let next = self.group.regroup(quorum, self.admission(), offered)?;
        let (connection, own_rank) = (self.connection.clone(), self.group.members()[self.group.position()]);
        if let Some(admission) = self.admission() {
            admission.regroup(next.id, &next.members, &next.newcomers);
            let roster = admission.roster();
            connection.engine.mux.retain(&roster.members);
            connection.engine.registry.retain(&roster.members);
            return Ok(Self::of_job(connection, roster, own_rank));
        }
        let position =
            next.members.iter().position(|&rank| rank == own_rank).expect("a survivor is a member");
        Ok(Self::new(connection, next.id, self.group.name(), next.members, position, Arc::default()))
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

impl Drop for Member {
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
