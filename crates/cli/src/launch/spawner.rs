//! Starts the process of a rank, the first one and any replacement alike.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    env,
    io::{self, IsTerminal, PipeReader},
    process::{Command, Stdio},
    time::Instant,
};

use anyhow::{Context, Result};

use super::{
    Launch, REPLACE_GLOO,
    bootstrap::Bootstrap,
    cores::Cores,
    failure::Failure,
    system::{DescriptorLimit, Member, ProcessGroup, Signal},
    waiting::{self, WaitingFile, WaitingFolder},
};

pub struct Process {
    pub rank: usize,
    pub member: Member,
    pub started: Instant,
    /// Its standard output and standard error, if they are piped.
    pub pipes: [Option<PipeReader>; 2],
    waiting_file: Option<WaitingFile>,
}

impl Process {
    /// Whether it waits to be admitted to a job, or ended while it did.
    pub fn is_waiting(&self) -> bool {
        self.waiting_file.as_ref().is_some_and(|file| file.path().exists())
    }
}

/// Dropping it kills all that it has started.
pub struct Spawner<'a> {
    launch: &'a Launch,
    /// One for the job. With restarts it is one for each rank, so that what a failed process has
    /// started can be killed, and the process reaped, while the others go on.
    groups: BTreeMap<Option<usize>, ProcessGroup>,
    bootstrap: Bootstrap,
    cores: Option<Cores>,
    limit: DescriptorLimit,
    waiting: Option<WaitingFolder>,
}

impl<'a> Spawner<'a> {
    pub fn new(launch: &'a Launch) -> Result<Self> {
        let restarts = launch.max_restarts.is_some();
        let waiting = restarts.then(WaitingFolder::new).transpose();
        Ok(Self {
            launch,
            groups: BTreeMap::new(),
            bootstrap: Bootstrap::new(&launch.node, launch.ranks)?,
            cores: launch.bind.then(Cores::allowed).transpose()?,
            // Two for the output, and one for a guard of the rank's own.
            limit: DescriptorLimit::raise(launch.ranks, 2 + u64::from(restarts))?,
            waiting: waiting.context("--restart cannot make its temporary folder (see TMPDIR)")?,
        })
    }

    /// Starts `rank`, and first kills what is left of its last process. The outer error is the
    /// launcher's own, and the inner one the program's.
    pub fn spawn(&mut self, rank: usize) -> Result<Result<Process, Failure>> {
        let local_rank = rank % self.launch.ranks;
        let mut command = self.command(rank, local_rank);
        let waiting_file = self.waiting.as_mut().map(WaitingFolder::new_file);
        command.envs(waiting_file.as_ref().map(|file| (waiting::VARIABLE, file.path())));
        self.groups.remove(&Some(rank));
        let group = match self.groups.entry(self.launch.max_restarts.and(Some(rank))) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => entry.insert(ProcessGroup::new()?),
        };
        let spawn = || {
            let (member, pipes) = group.spawn(&mut command, &self.limit)?;
            Ok(Process { rank, member, started: Instant::now(), pipes, waiting_file })
        };
        let spawned = match &self.cores {
            Some(cores) => cores.bound(local_rank, spawn)?,
            None => spawn(),
        };
        Ok(spawned.map_err(|error| Failure::to_start(rank, &self.launch.program, error)))
    }

    /// Signals every rank, and what it has started.
    pub fn signal(&self, signal: Signal) {
        self.groups.values().for_each(|group| group.signal(signal));
    }

    fn command(&self, rank: usize, local_rank: usize) -> Command {
        let launch = self.launch;
        let mut command = Command::new(&launch.program);
        command.args(&launch.arguments).envs(self.bootstrap.variables(local_rank));
        command
            .env("RANK", rank.to_string())
            .env("WORLD_SIZE", (launch.node.count * launch.ranks).to_string());
        command.env("LOCAL_RANK", local_rank.to_string()).env("LOCAL_WORLD_SIZE", launch.ranks.to_string());
        command.envs(launch.replace_gloo.then_some((REPLACE_GLOO, "1")));
        // Python holds back what it writes to a pipe, and loses it if the job is ended.
        if env::var_os("PYTHONUNBUFFERED").is_none() {
            command.env("PYTHONUNBUFFERED", "1");
        }
        // Reading a terminal from outside its foreground process group would stop every rank.
        if rank > 0 || io::stdin().is_terminal() {
            command.stdin(Stdio::null());
        }
        if rank > 0 || !launch.first_rank_draws {
            command.stdout(Stdio::piped()).stderr(Stdio::piped());
        }
        command
    }
}
