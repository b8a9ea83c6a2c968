//! The profile that a job plans by: its file, and whether it is for this job.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use allfold_planner::{Cluster, LinkClass, ProfileError, Topology, Tuning};
use allfold_transport::{Site, Transport};

use crate::{Error, ErrorKind, Member, Result, digest::digest};

/// A profile with the file that it came from, or else the built-in one.
#[derive(Clone, Default)]
pub struct Profile {
    path: PathBuf,
    /// What it says.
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
    pub fn check(&self, transport: &dyn Transport, sites: impl Iterator<Item = Site>) -> Result<()> {
        // A rank on its own has nothing to choose, and scripts are often tried that way.
        if self.tuning.cluster == Cluster::default() || transport.world_size() == 1 {
            return Ok(());
        }
        let job = cluster(transport, &topology(sites));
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

/// What the planner is told of a group whose members are at `sites`, by position.
pub(crate) fn topology(sites: impl Iterator<Item = Site>) -> Topology {
    let mut numbers = std::collections::HashMap::new();
    let (mut within_host, mut cores, mut round_trip) = (LinkClass::SharedMemory, Vec::new(), Duration::ZERO);
    let hosts = sites.map(|site| {
        round_trip = round_trip.max(site.round_trip);
        if numbers.contains_key(&site.host) && !site.shares_memory {
            within_host = LinkClass::Network;
        }
        *numbers.entry(site.host).or_insert_with(|| {
            cores.push(site.cores);
            cores.len() - 1
        })
    });
    Topology::new(hosts.collect(), within_host).with_cores(|host| cores[host]).with_round_trip(round_trip)
}

pub(crate) fn cluster(transport: &dyn Transport, topology: &Topology) -> Cluster {
    let peers = Member::roster_of(transport).members.into_iter().filter(|&peer| peer != transport.rank());
    let network = peers.map(|peer| transport.link_name(peer)).find(|&name| name != "shm");
    Cluster { network: network.map(str::to_lowercase), ..Cluster::of(topology) }
}
