//! The transport between real processes: a control plane, and a link for each pair that needs one.

use std::{
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use crate::{
    Config, Doorbell, Link, Listener, MemoryTransport, Result, Site, Transport,
    bootstrap::{self, World},
    config::invalid,
    control::ControlPlane,
    links::{LinkKind, socket},
    sockets::quic,
};

/// Meets the other ranks as `config` says, and gives this rank's connection to them.
///
/// It returns once every rank is connected to its neighbours. A world of one opens no socket and
/// starts no thread. It reads no setting from the environment: see [`Config::fill_from_env`].
pub fn connect(config: &Config) -> Result<Box<dyn Transport>> {
    let (rank, world_size) = config.validate()?;
    if world_size == 1 {
        return Ok(Box::new(MemoryTransport::world(1).remove(0)));
    }
    let World { control, endpoint, doorbell, sites, shm_sizes, shrunk_to } =
        bootstrap::run(config, rank, world_size)?;
    let endpoint = Arc::downgrade(&endpoint.quic);
    Ok(Box::new(Network {
        control,
        endpoint,
        doorbell,
        sites,
        shm_sizes,
        shrunk_to,
        polls_sockets: false.into(),
    }))
}

struct Network {
    control: Arc<ControlPlane>,
    endpoint: Weak<quic::Endpoint>,
    doorbell: Doorbell,
    sites: Vec<Site>,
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
        self.control.table.len()
    }

    fn open(&self, rank: usize) -> Result<Link> {
        if rank == self.rank() || rank >= self.world_size() {
            return Err(invalid(format!("rank {rank} is not a peer of this rank")));
        }
        let (peer, kinds) = (self.control.table.get(rank), self.control.table.possible_links(rank));
        self.control.watch(rank);
        if kinds == [LinkKind::Shm] {
            return Ok(Link { window: self.shm_sizes.1, ..peer.link.open(&peer.error, self.shm_sizes.0) });
        }
        self.polls_sockets.store(true, Relaxed);
        let kind =
            *kinds.first().ok_or_else(|| invalid(bootstrap::no_common_link(&self.control.table, rank)))?;
        let max_payload = socket::max_payload(kind, self.shrunk_to);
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
        self.sites[rank]
    }

    fn link_name(&self, peer: usize) -> &'static str {
        self.control.table.possible_links(peer).first().map_or("none", |kind| kind.name())
    }
}

impl Drop for Network {
    fn drop(&mut self) {
        self.control.stop();
    }
}
