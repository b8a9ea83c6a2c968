//! How processes start a job that can grow, or join it while it runs. No rank is special.
//!
//! Whichever process can take the bootstrap address *serves* it, and the others dial it. Both ends of
//! a connection say whether they are members or wait.
//!
//! - A member that hears of a waiting process offers its request at the next change of group. Once
//!   the members have agreed on it, the process is sent the peer table.
//! - A server that waits is found by the members, since they dial while no member serves.
//! - If none does, and `WORLD_SIZE` processes wait there, the server makes them a new job.

mod agent;
mod job;
pub(crate) mod message;
mod server;
mod waiting;

use std::{collections::BTreeSet, time::Instant};

use serde::{Deserialize, Serialize};

pub(crate) use self::job::GrowingJob;
use self::{agent::Agent, message::Request, server::Server};
use crate::{
    Config, Result,
    bootstrap::{self, World, address::Placement},
    control::host,
};

/// The requests of processes that wait, as they travel between members.
pub type Requests = BTreeSet<Vec<u8>>;

/// The members of a job that can grow, after a change.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Roster {
    /// The id of their group.
    pub group: u64,
    /// Their ranks, in order.
    pub members: Vec<usize>,
    /// How many of the last have just been admitted. The first members do not count.
    pub newcomers: usize,
    /// How many ranks the job began with.
    pub first_size: usize,
}

/// A rank's part in a job that can grow. Only allfold's own transport and its simulation have one.
pub trait Admission: Send + Sync {
    /// The members as of this rank's last change.
    fn roster(&self) -> Roster;

    /// The requests that wait at this rank.
    fn requests(&self) -> Requests;

    /// Makes the job these `survivors`, then the senders of `requests`, under numbers that are new.
    /// Every other rank is expelled. All survivors give the same.
    fn regroup(&self, group: u64, survivors: &[usize], requests: &Requests);

    /// Whether `rank` is known to have exited or said goodbye. A silent one may only be cut off.
    fn has_ended(&self, rank: usize) -> bool;

    /// The rank that has given up on this one, if any has.
    fn expelled_by(&self) -> Option<usize>;
}

/// Joins the job that is running, or else starts it with `world_size` processes.
pub(crate) fn run(
    config: &Config,
    terms: &str,
    rank: usize,
    world_size: usize,
) -> Result<(World, GrowingJob)> {
    let started = Instant::now();
    let (as_server, as_rank) =
        (Placement::new(config, 0, started, false)?, Placement::new(config, 1, started, false)?);
    let (endpoint, join, listening) = bootstrap::open(config, (rank, world_size), &as_rank, started)?;
    let admit = || {
        let (local, domain) = (listening?.local, host::memory_domain(join.info.host));
        let server = Server::new(config, as_server, as_rank.listen, join.info.contact.id)?;
        let terms = format!("{terms}, links {:?}", config.links()).to_lowercase();
        let own = Request { join, domain, terms, round_trip: Default::default() };
        let mut agent = Agent::new(config, server, own);
        let admitted = waiting::wait(config, &mut agent, started)?;
        GrowingJob::start(config, endpoint.clone(), local, agent, admitted)
    };
    admit().inspect_err(|_| endpoint.stop())
}
