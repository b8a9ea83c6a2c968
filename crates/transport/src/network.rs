//! The transport between real processes: shared memory where it reaches, and QUIC elsewhere.
//! Or, when asked for, TCP everywhere.

use std::{
    collections::HashMap,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use parking_lot::Mutex;

use crate::{
    Config, DEFAULT_LIVENESS, Doorbell, Event, Link, Listener, Result, Site, Transport, TransportError,
    TransportErrorKind,
    quic::{ConnectionId, End, Endpoint, News, Remote},
    rendezvous::{self, Mesh, World, unwrap_notice, wrap_notice},
    tcp::Streams,
};

/// Meets the other ranks as `config` says, and gives this rank's connection to them.
///
/// It returns once every rank is connected to every other. A world of one opens no socket and
/// starts no thread. It reads no setting from the environment: see [`Config::fill_from_env`].
pub fn connect(config: &Config) -> Result<Box<dyn Transport>> {
    let (rank, world_size) = config.validate()?;
    if world_size == 1 {
        return Ok(Box::new(Alone(Doorbell::new())));
    }
    let (endpoint, mut world) = rendezvous::meet(config, rank, world_size)?;
    let doorbell = world.mesh.as_ref().map_or_else(Doorbell::new, |mesh| mesh.doorbell().clone());
    let tcp = start_tcp(&mut world, &endpoint, &doorbell, config)?;
    let shared = Arc::new(Shared { world, tcp, doorbell, audience: Mutex::default() });
    let ranks = shared.world.peers.iter().map(|(&rank, peer)| (peer.connection, rank)).collect();
    let mut relay = Relay { shared: shared.clone(), endpoint: endpoint.remote(), ranks };
    endpoint.hand_over(Box::new(move |id, news| relay.hear(id, news)), shared.doorbell.clone());
    Ok(Box::new(Network { rank, endpoint, shared, has_quic_links: AtomicBool::new(false) }))
}

fn start_tcp(
    world: &mut World,
    endpoint: &Endpoint,
    bell: &Doorbell,
    config: &Config,
) -> Result<Option<Streams>> {
    if world.tcp.is_empty() {
        return Ok(None);
    }
    let sockets = std::mem::take(&mut world.tcp).into_iter();
    let sockets = sockets.map(|(rank, socket)| (rank, socket, world.peers[&rank].connection));
    Streams::start(sockets, endpoint.remote(), bell.clone(), config.liveness.unwrap_or(DEFAULT_LIVENESS))
        .map(Some)
        .map_err(|error| rendezvous::refused("cannot start the TCP thread", &error))
}

struct Network {
    rank: usize,
    endpoint: Endpoint,
    shared: Arc<Shared>,
    /// Until then, callers leave the socket to the background thread.
    has_quic_links: AtomicBool,
}

/// What callers and the background thread both use.
struct Shared {
    world: World,
    tcp: Option<Streams>,
    doorbell: Doorbell,
    audience: Mutex<Audience>,
}

/// The listener, or the events that wait for one.
#[derive(Default)]
struct Audience {
    listener: Option<Listener>,
    backlog: Vec<Event>,
}

impl Network {
    fn mesh_to(&self, peer: usize) -> Option<&Mesh> {
        self.shared.world.mesh.as_ref().filter(|mesh| mesh.reaches(peer))
    }
}

impl Transport for Network {
    fn rank(&self) -> usize {
        self.rank
    }

    fn world_size(&self) -> usize {
        self.shared.world.sites.len()
    }

    fn open(&self, peer: usize) -> Result<Link> {
        if let Some(mesh) = self.mesh_to(peer) {
            return Ok(mesh.open(peer));
        }
        let World { peers, max_payload, .. } = &self.shared.world;
        let (rank, peer) = (peer, peers.get(&peer).ok_or_else(|| no_such_peer(peer))?);
        if let Some(tcp) = &self.shared.tcp {
            let window = self.endpoint.window(peer.connection);
            return tcp.open(rank, *max_payload, window).ok_or_else(|| no_such_peer(rank));
        }
        self.has_quic_links.store(true, Ordering::Relaxed);
        Ok(self.endpoint.link(peer.connection, peer.signals.clone(), *max_payload))
    }

    fn doorbell(&self) -> &Doorbell {
        &self.shared.doorbell
    }

    fn notify(&self, peer: usize, notice: &[u8]) {
        if let Some(peer) = self.shared.world.peers.get(&peer) {
            self.endpoint.send(peer.connection, &wrap_notice(notice));
        }
    }

    fn listen(&self, listener: Listener) {
        let mut audience = self.shared.audience.lock();
        audience.backlog.drain(..).for_each(&*listener);
        audience.listener = Some(listener);
    }

    fn close(&self, patience: Duration) {
        let tcp = self.shared.tcp.as_ref();
        tcp.inspect(|tcp| tcp.say_goodbye());
        self.endpoint.close(patience);
        tcp.inspect(|tcp| tcp.stop());
        // Only now, or a peer could see the goodbye before the last notice that explains it.
        if let Some(mesh) = &self.shared.world.mesh {
            mesh.close();
        }
    }

    fn poll(&self) {
        if self.has_quic_links.load(Ordering::Relaxed) {
            self.endpoint.poll();
        } else if let Some(tcp) = &self.shared.tcp {
            tcp.poll();
        }
    }

    fn rest(&self) {
        if self.has_quic_links.load(Ordering::Relaxed) {
            self.endpoint.rest();
        } else if let Some(tcp) = &self.shared.tcp {
            tcp.rest();
        }
    }

    fn site(&self, rank: usize) -> Site {
        self.shared.world.sites[rank]
    }

    fn link_name(&self, peer: usize) -> &'static str {
        match (self.mesh_to(peer), &self.shared.tcp) {
            (Some(_), _) => "shm",
            (None, Some(_)) => "tcp",
            (None, None) => "quic",
        }
    }
}

/// Passes the endpoint's news on to the links and the listener, on the background thread.
struct Relay {
    shared: Arc<Shared>,
    endpoint: Remote,
    /// The peers that are not yet gone.
    ranks: HashMap<ConnectionId, usize>,
}

impl Relay {
    fn hear(&mut self, id: ConnectionId, news: News) {
        let Some(&rank) = self.ranks.get(&id) else { return };
        match news {
            News::Connected => {}
            News::Message(bytes) => match unwrap_notice(&bytes) {
                Ok(notice) => self.announce(Event::Notice(rank, notice.to_vec())),
                Err(what) => self.lose(rank, &what),
            },
            News::Ended(End::Left) => self.part(rank, TransportError::left(rank)),
            News::Ended(end) => self.lose(rank, &end.to_string()),
        }
    }

    fn lose(&mut self, rank: usize, what: &str) {
        let name = &self.shared.world.peers[&rank].name;
        let error = TransportError::new(TransportErrorKind::Lost(rank), format!("{name} {what}"));
        tracing::debug!(%error, "a peer is lost");
        self.part(rank, error.clone());
        self.announce(Event::Lost(rank, error));
    }

    fn part(&mut self, rank: usize, cause: TransportError) {
        let Shared { world, tcp, doorbell, .. } = &*self.shared;
        let peer = &world.peers[&rank];
        self.ranks.remove(&peer.connection);
        if let Some(tcp) = tcp {
            return tcp.part(rank, cause);
        }
        peer.signals.fail(cause.clone());
        if let Some(mesh) = &world.mesh {
            mesh.fail(rank, cause);
        }
        doorbell.ring();
        self.endpoint.hang_up(peer.connection);
    }

    fn announce(&self, event: Event) {
        let mut audience = self.shared.audience.lock();
        match &audience.listener {
            Some(listener) => listener(event),
            None => audience.backlog.push(event),
        }
    }
}

/// A world of one.
struct Alone(Doorbell);

impl Transport for Alone {
    fn rank(&self) -> usize {
        0
    }

    fn world_size(&self) -> usize {
        1
    }

    fn open(&self, peer: usize) -> Result<Link> {
        Err(no_such_peer(peer))
    }

    fn doorbell(&self) -> &Doorbell {
        &self.0
    }

    fn notify(&self, _: usize, _: &[u8]) {}

    fn listen(&self, _: Listener) {}

    fn close(&self, _: Duration) {}

    fn link_name(&self, _: usize) -> &'static str {
        "none"
    }
}

fn no_such_peer(rank: usize) -> TransportError {
    crate::config::invalid(format!("rank {rank} is not a peer of this rank"))
}
