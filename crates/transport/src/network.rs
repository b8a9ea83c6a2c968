//! The transport between real processes: a control plane, and a link for each pair that needs one.

use std::{
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use crate::{
    Admission, Config, Doorbell, Link, Listener, MemoryTransport, Result, Site, Transport,
    admission::{self, GrowingJob},
    bootstrap::{self, World},
    config::invalid,
    control::ControlPlane,
    links::{LinkKind, socket},
    sockets::quic,
    status::{Handler, HandlerSlot, Inspection},
};

/// Meets the other ranks as `config` says, and gives this rank's connection to them.
///
/// It returns once every rank is connected to its neighbours. A world of one opens no socket and
/// starts no thread. It reads no setting from the environment: see [`Config::fill_from_env`].
pub fn connect(config: &Config) -> Result<Box<dyn Transport>> {
    let (rank, world_size) = config.validate()?;
    let has_address = config.store.is_some() || config.master_addr.is_some() || config.master_port.is_some();
    let (world, job) = match &config.growth {
        Some(terms) if world_size > 1 || has_address => {
            admission::run(config, terms, rank, world_size).map(|(world, job)| (world, Some(job)))?
        }
        _ if world_size == 1 => return Ok(Box::new(MemoryTransport::world(1).remove(0))),
        _ => (bootstrap::run(config, rank, world_size)?, None),
    };
    let World { control, endpoint, doorbell, status_handler, shm_sizes, shrunk_to } = world;
    let (endpoint, polls_sockets) = (Arc::downgrade(&endpoint.quic), false.into());
    Ok(Box::new(Network {
        job,
        control,
        endpoint,
        doorbell,
        status_handler,
        world_size,
        shm_sizes,
        shrunk_to,
        polls_sockets,
    }))
}

struct Network {
    job: Option<GrowingJob>,
    control: Arc<ControlPlane>,
    endpoint: Weak<quic::Endpoint>,
    doorbell: Doorbell,
    status_handler: HandlerSlot,
    world_size: usize,
    shm_sizes: (usize, usize),
    shrunk_to: Option<usize>,
    /// Until a link needs them, callers leave the sockets to the reactor.
    polls_sockets: AtomicBool,
}

impl Transport for Network {
    fn rank(&self) -> usize {
        self.control.table.rank
    }

    fn world_size(&self) -> usize {
        self.job.as_ref().map_or(self.world_size, GrowingJob::next_rank)
    }

    fn open(&self, rank: usize) -> Result<Link> {
        if rank == self.rank() || rank >= self.world_size() {
            return Err(invalid(format!("rank {rank} is not a peer of this rank")));
        }
        let (peer, kinds) = (self.control.table.get(rank), self.control.table.possible_links(rank));
        if let Some(error) = peer.error.get().filter(|_| !self.control.table.has(rank)) {
            return Err(error.clone());
        }
        self.control.watch(rank);
        if kinds == [LinkKind::Shm] {
            return Ok(Link { window: self.shm_sizes.1, ..peer.link.open(&peer.error, self.shm_sizes.0) });
        }
        self.polls_sockets.store(true, Relaxed);
        let kind =
            *kinds.first().ok_or_else(|| invalid(bootstrap::no_common_link(&self.control.table, rank)))?;
        let max_payload = socket::max_payload(self.shrunk_to);
        let window = match self.shrunk_to {
            Some(_) => socket::SHRUNK_FRAMES * max_payload,
            None => quic::link_window(self.control.round_trip(rank)),
        };
        Ok(Link { window, sends_in_place: kind.is_over_tcp(), ..peer.link.open(&peer.error, max_payload) })
    }

    fn doorbell(&self) -> &Doorbell {
        &self.doorbell
    }

    fn notify(&self, peer: usize, notice: &[u8]) {
        self.control.notify(peer, notice);
    }

    fn watch(&self, peer: usize) {
        self.control.watch(peer);
    }

    fn is_connected(&self, peer: usize) -> bool {
        self.control.table.get(peer).link_kind.get().is_some()
    }

    fn listen(&self, listener: Listener) {
        self.control.listen(listener);
    }

    fn close(&self, timeout: Duration) {
        self.rest();
        self.job.iter().for_each(GrowingJob::stop);
        self.control.close(timeout);
    }

    fn poll(&self) {
        if self.polls_sockets.load(Relaxed) {
            self.endpoint.upgrade().inspect(|endpoint| endpoint.poll());
            self.control.reactor.poll();
        }
    }

    fn rest(&self) {
        if self.polls_sockets.load(Relaxed) {
            self.endpoint.upgrade().inspect(|endpoint| endpoint.rest());
            self.control.reactor.rest();
        }
    }

    fn site(&self, rank: usize) -> Site {
        self.control.table.get(rank).site.get().copied().unwrap_or(Site::new(0, false))
    }

    fn link_name(&self, peer: usize) -> &'static str {
        self.control.table.possible_links(peer).first().map_or("none", |kind| kind.name())
    }

    fn admission(&self) -> Option<&dyn Admission> {
        self.job.as_ref().map(|job| job as _)
    }

    fn inspection(&self) -> Option<&dyn Inspection> {
        Some(self)
    }
}

impl Inspection for Network {
    fn job_id(&self) -> u64 {
        self.control.table.job_id()
    }

    fn locate(&self, rank: usize) -> String {
        self.control.table.get(rank).info.location()
    }

    fn link_reason(&self, peer: usize) -> Option<String> {
        self.control.table.link_reason(peer)
    }

    fn serve(&self, handler: Handler) {
        self.status_handler.get_or_init(|| handler);
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        self.job.iter().for_each(GrowingJob::stop);
        self.control.stop();
    }
}
