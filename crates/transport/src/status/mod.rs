//! How `allfold status` reaches a running job. What it is told there is the runtime's matter.
//!
//! Every rank answers in two places:
//!
//! - On its QUIC port, under a protocol id of its own, to whoever holds the secret.
//! - On a Unix socket whose name [`local_jobs`] finds, to its own user. That needs no address,
//!   and no secret unless the job was given one. Any rank will do, so a stopped one is no obstacle.

mod client;
mod local;
mod server;

use std::sync::Arc;

use aws_lc_rs::digest;
use serde::{Deserialize, Serialize};

pub use self::{
    client::Client,
    local::{LocalJob, local_jobs},
};
pub(crate) use self::{
    local::listen,
    server::{HandlerSlot, Server},
};

/// Sends one part of an answer, of at most 64 KiB.
pub type Reply = Arc<dyn Fn(&[u8]) + Send + Sync>;

/// Starts to answer a client. It is quick, and runs on the reactor.
pub type Handler = Arc<dyn Fn(Reply) + Send + Sync>;

/// What allfold's own transport can tell of a job, beyond what calls need.
pub trait Inspection {
    /// The same on all ranks, and different in any other job. It is no secret.
    fn job_id(&self) -> u64;

    /// The address and the process id of `rank`, in words.
    fn locate(&self, rank: usize) -> String;

    /// Why the link to `peer` is not a faster one, unless it is the fastest.
    fn link_reason(&self, peer: usize) -> Option<String>;

    /// Sets who answers the clients. Called once.
    fn serve(&self, handler: Handler);
}

/// A client's only message. `wire` stays first in every version.
#[derive(Serialize, Deserialize)]
pub(crate) struct Query {
    pub wire: u32,
    /// Shows the secret on a Unix socket, where no handshake does.
    pub proof: Option<Proof>,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Answer {
    /// Its encoding never changes, so that any versions can tell that they differ.
    Refusal(String),
    Part(Vec<u8>),
}

pub(crate) type Proof = [u8; 32];

pub(crate) fn proof(secret: &str) -> Proof {
    let hash = digest::digest(&digest::SHA256, format!("allfold status {secret}").as_bytes());
    *hash.as_ref().first_chunk().expect("a hash has 32 bytes")
}
