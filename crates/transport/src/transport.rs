//! One rank's connection to all the others.

use std::{sync::Arc, time::Duration};

use crate::{Admission, Doorbell, Link, Result, TransportError, status::Inspection};

/// One rank's connection to the other ranks of its world.
///
/// Data travels on [`Link`]s. What must not queue behind data, such as the cause of a failure,
/// travels as notices.
pub trait Transport: Send + Sync + 'static {
    /// This rank, below [`Transport::world_size`].
    fn rank(&self) -> usize;

    /// The number of ranks.
    fn world_size(&self) -> usize;

    /// Opens the link to `peer` without blocking. Called at most once a peer, and never for this
    /// rank. The peer may send before this rank has opened its end.
    fn open(&self, peer: usize) -> Result<Link>;

    /// What this rank's threads sleep on. The transport rings it whenever a link has news.
    fn doorbell(&self) -> &Doorbell;

    /// Sends `peer` a notice of at most 64 KiB without blocking, whatever the state of its link.
    ///
    /// Notices to one peer arrive in order; those to a peer that is gone are dropped. A
    /// [`Listener`] may call this.
    fn notify(&self, peer: usize, notice: &[u8]);

    /// Has [`Event::Lost`] reported if `peer` cannot be reached or dies, as opening its link does.
    ///
    /// Only a transport that connects on demand needs this.
    fn watch(&self, peer: usize) {
        let _ = peer;
    }

    /// Whether this rank and `peer` have connected. If not, `peer` has sent nothing.
    ///
    /// A transport that connects on demand reports the change as [`Event::Connected`].
    fn is_connected(&self, peer: usize) -> bool {
        let _ = peer;
        true
    }

    /// Sets who hears of [`Event`]s, those that came earlier too. Called once.
    fn listen(&self, listener: Listener);

    /// Says goodbye, after delivering what was sent, and waits at most `timeout` for that.
    /// Called once, last.
    fn close(&self, timeout: Duration);

    /// Lets the transport do its input and output on the thread that waits for it.
    fn poll(&self) {}

    /// Tells the transport that the thread that polled it is about to sleep on the doorbell.
    fn rest(&self) {}

    /// Where `rank` runs. Every rank must give the same answer. By default, all on one host.
    fn site(&self, rank: usize) -> Site {
        let _ = rank;
        Site::new(0, true)
    }

    /// A short name for the kind of link to `peer`, such as `shm`.
    fn link_name(&self, peer: usize) -> &'static str {
        let _ = peer;
        "custom"
    }

    /// How the job changes its members, if it can grow. No part of the public API.
    #[doc(hidden)]
    fn admission(&self) -> Option<&dyn Admission> {
        None
    }

    /// What logs and `allfold status` need. No part of the public API.
    #[doc(hidden)]
    fn inspection(&self) -> Option<&dyn Inspection> {
        None
    }
}

/// Hears a transport's [`Event`]s, on any thread, while the rank may be in no call. It is quick.
pub type Listener = Arc<dyn Fn(Event) + Send + Sync>;

/// What a transport reports apart from its links.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Event {
    /// This rank sent these bytes with [`Transport::notify`].
    Notice(usize, Vec<u8>),
    /// This rank died or fell silent without a goodbye, for this reason.
    Lost(usize, TransportError),
    /// [`Transport::is_connected`] has become true of this rank.
    Connected(usize),
    /// This rank has said goodbye, and its notices have all come. Only a transport that connects on
    /// demand needs to report it.
    Left(usize),
}

/// Where a rank runs, for the planner.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Site {
    /// Equal for ranks on one host.
    pub host: u64,
    /// Whether the rank reaches all others of its host through memory.
    pub shares_memory: bool,
    /// How many cores the ranks of its host may use between them, if that is known.
    pub cores: Option<usize>,
    /// About how long a round trip to other hosts takes, or zero. All ranks must be told the same.
    pub round_trip: Duration,
}

impl Site {
    /// A rank on `host`.
    pub fn new(host: u64, shares_memory: bool) -> Self {
        Self { host, shares_memory, cores: None, round_trip: Duration::ZERO }
    }
}
