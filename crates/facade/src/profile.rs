//! The profile that a job plans by: its file, and whether it is for this job.

use std::path::{Path, PathBuf};

use allfold_planner::{Cluster, ProfileError, Topology, Tuning};
use allfold_transport::{Site, Transport};

use crate::{
    Communicator, Error, ErrorKind, Result,
    runtime::{digest, topology},
};

/// A profile with the file that it came from, or else the built-in one.
#[derive(Clone, Default)]
pub(crate) struct Profile {
    path: PathBuf,
    pub tuning: Tuning,
}

impl Profile {
    /// Reads the file at `path`, unless that is empty.
    pub fn load(path: Option<&Path>) -> Result<Self> {
        let Some(path) = path.filter(|path| !path.as_os_str().is_empty()) else { return Ok(Self::default()) };
        Ok(Self { path: path.to_owned(), tuning: Tuning::load(path).map_err(refused)? })
    }

    /// Equal for files that say the same, however they are laid out.
    pub fn fingerprint(&self) -> Option<u64> {
        let is_loaded = !self.path.as_os_str().is_empty();
        is_loaded.then(|| digest(0, self.tuning.to_string().bytes().map(u64::from)))
    }

    /// Refuses a job that the profile is not for.
    pub fn check(&self, transport: &dyn Transport, sites: &[Site]) -> Result<()> {
        // A rank on its own has nothing to choose, and scripts are often tried that way.
        if self.tuning.cluster == Cluster::default() || sites.len() == 1 {
            return Ok(());
        }
        let job = cluster(transport, &topology(sites.iter().copied()));
        let Some((key, profile, job)) = self.tuning.cluster.difference(&job) else { return Ok(()) };
        let fault = format!(
            "it is for another topology: it has {key} = {profile}, but this job has {key} = {job}; \
             run `allfold tune` as this job is run, or remove that line to use it anyway"
        );
        Err(refused(ProfileError { path: self.path.clone(), fault }))
    }
}

fn refused(error: ProfileError) -> Error {
    Error::new(ErrorKind::Config, error.to_string())
}

fn cluster(transport: &dyn Transport, topology: &Topology) -> Cluster {
    let peers = (0..transport.world_size()).filter(|&peer| peer != transport.rank());
    let network = peers.map(|peer| transport.link_name(peer)).find(|&name| name != "shm");
    Cluster { network: network.map(str::to_lowercase), ..Cluster::of(topology) }
}

/// For `allfold tune`, and no part of the public API.
#[doc(hidden)]
impl Communicator {
    /// The group as its planner sees it, and as a profile names it.
    pub fn surroundings(&self) -> (Topology, Cluster) {
        let engine = &self.group.engine;
        let topology = topology(self.global_ranks().iter().map(|&rank| engine.sites[rank]));
        let cluster = cluster(&*engine.transport, &topology);
        (topology, cluster)
    }

    /// Plans the group's later calls by `tuning`. Every rank does so between the same two calls.
    pub fn retune(&self, tuning: &Tuning) {
        self.group.plans.retune(tuning);
    }
}
