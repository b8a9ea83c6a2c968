//! How ranks find each other. Set-up only hands the peer table round.
//!
//! 1. Every rank dials rank 0, at a given address or at those that it posted in a store: by
//!    QUIC, or by TLS if that gets no answer.
//! 2. Once all have come, rank 0 sends each the table.
//! 3. Each starts its control plane, and connects to its neighbours. That finds a rank that nobody
//!    can reach.
//! 4. Each tells rank 0 that it is ready, and rank 0 tells all to go. After that it is not special.
//!
//! A rank that fails at any point tells rank 0 why, which passes it on.

pub(crate) mod address;
pub(crate) mod cores;
mod job_store;
pub(crate) mod joiner;
pub(crate) mod message;
mod ports;
pub(crate) mod root;
pub(crate) mod session;
pub(crate) mod sessions;
mod store_entry;
#[cfg(test)]
mod tests;

use std::{collections::HashMap, io, net::SocketAddr, sync::Arc, time::Instant};

use self::{
    address::{Bootstrap, Placement},
    cores::Cores,
    joiner::Joiner,
    message::{Join, Layout},
    ports::Ports,
    root::Root,
    sessions::Sessions,
};
use crate::{
    Config, DEFAULT_LIVENESS, Doorbell, Result, Site, TransportError, TransportErrorKind,
    control::{
        ControlPlane, Settings,
        host::{self, Process},
        peers::{Contact, Peer, PeerInfo, PeerTable},
    },
    error::refused,
    links::{
        LinkKind,
        shm::{self, Memory},
        socket,
    },
    sockets::{Endpoint, ProtocolId, record, system::Acceptor},
    status::{self, HandlerSlot},
    warn_once,
};

/// What rank 0 answers as at an address, where no one could be told of another id.
const MASTER_ID: ProtocolId = ProtocolId(0);

/// Keys TLS among ranks that have no secret, which are confined to loopback.
pub(crate) const NO_SECRET: &str = "";

/// What set-up leaves a rank with.
pub(crate) struct World {
    pub control: Arc<ControlPlane>,
    pub endpoint: Arc<Endpoint>,
    pub doorbell: Doorbell,
    pub status_handler: HandlerSlot,
    /// The `max_payload` and the `window` of its links through shared memory.
    pub shm_sizes: (usize, usize),
    /// The least `max_payload` that any rank asked for.
    pub shrunk_to: Option<usize>,
}

enum Role {
    Root(Root),
    Joiner(Joiner),
}

/// What a rank listens on, beside UDP.
#[derive(Default)]
pub(crate) struct Listening {
    /// For shared memory.
    pub local: Option<Acceptor>,
    /// The TCP port that serves only to gather the ranks.
    master_port: Option<u16>,
}

/// Brings `rank` into its world, which has at least one other.
pub(crate) fn run(config: &Config, rank: usize, world_size: usize) -> Result<World> {
    let (started, mut must_widen) = (Instant::now(), false);
    let outcome = attempt(config, (rank, world_size), started, &mut must_widen);
    if must_widen { attempt(config, (rank, world_size), started, &mut must_widen) } else { outcome }
}

/// Sets `must_widen` if this fails only because rank 0 listened too narrowly.
fn attempt(
    config: &Config,
    (rank, world_size): (usize, usize),
    started: Instant,
    must_widen: &mut bool,
) -> Result<World> {
    let placement = Placement::new(config, rank, started, *must_widen)?;
    let (endpoint, own, listening) = open(config, (rank, world_size), &placement, started)?;
    let (mut sessions, mut control) =
        (Sessions::new(config, rank, &endpoint, own.info.process, started), None);
    form(&mut sessions, &own, placement.bootstrap, listening, &mut control).inspect_err(|error| {
        *must_widen = sessions.must_restart;
        sessions.abort(error);
        // As a goodbye, so that the neighbours wait for the cause and do not take this for it.
        control.inspect(|control| control.close(std::time::Duration::ZERO));
        endpoint.stop();
    })
}

/// Opens this rank's ports, and gives its introduction. A failure to listen waits until others can be told.
pub(crate) fn open(
    config: &Config,
    (rank, world_size): (usize, usize),
    placement: &Placement,
    started: Instant,
) -> Result<(Arc<Endpoint>, Join, Result<Listening>)> {
    let (host, process, cores) = (host::id(config.host.as_deref()), Process::current(), Cores::allowed());
    let Ports { udp, tcp, master_tcp } = Ports::open(config, placement)?;
    let bound = udp.address();
    let contact = Contact { id: random_id()?, addresses: address::candidates(config, started, bound)? };
    let mut info = PeerInfo { contact, host, cores: None, process, links: config.links(), tcp_port: 0 };

    let frame = |payload| record::OVERHEAD + socket::max_payload(Some(payload));
    let endpoint =
        Endpoint::start(udp, config.max_payload.map(|payload| socket::SHRUNK_FRAMES * frame(payload)))
            .map_err(|error| refused("cannot start the network thread", &error))?;
    let listening = listen(rank, &endpoint, bound, tcp, master_tcp, &mut info);
    let (is_advertised, profile, max_payload) =
        (config.advertise.is_some(), config.profile, config.max_payload);
    Ok((endpoint, Join { rank, world_size, info, is_advertised, cores, profile, max_payload }, listening))
}

/// `control` gets the control plane as soon as it runs, since it has to be stopped after a failure.
fn form(
    sessions: &mut Sessions,
    own: &Join,
    place: Bootstrap,
    listening: Result<Listening>,
    control: &mut Option<Arc<ControlPlane>>,
) -> Result<World> {
    let (mut role, job, infos) = match own.rank {
        0 => Root::gather(sessions, own, place).map(|(root, job, infos)| (Role::Root(root), job, infos))?,
        _ => Joiner::gather(sessions, own, place)
            .map(|(joiner, job, infos)| (Role::Joiner(joiner), job, infos))?,
    };
    // Only now, when the others can be told.
    let (Listening { local, master_port }, endpoint) = (listening?, sessions.endpoint.clone());
    master_port.inspect(|&port| endpoint.tcp.close_port(port));
    let sharers = Vec::from_iter((0..infos.len()).filter(|&rank| infos[rank].would_share_with(&own.info)));
    let table = PeerTable::new(own.rank, job.key.as_bytes());
    infos
        .into_iter()
        .enumerate()
        .for_each(|(rank, info)| table.insert(rank, Peer { info, ..Peer::default() }));
    let has_no_link =
        |&rank: &usize| table.shares_memory(rank) == Some(false) && table.socket_links(rank).is_empty();
    if let Some(rank) = (0..own.world_size).filter(|&rank| rank != own.rank).find(has_no_link) {
        return Err(failed(no_common_link(&table, rank)));
    }

    let cannot_share = |error| refused(format_args!("rank {} cannot share memory", own.rank), &error);
    let domain = find_domain(&table, &sharers).map_err(cannot_share)?;
    let local = local.filter(|_| sharers.len() > 1).map(|local| (local, sharers.len() - 1));
    let is_udp_closed = sessions.has_member_over_tls();
    let world = World::start(sessions.config, endpoint.clone(), table, local, job.max_payload, is_udp_closed)
        .map_err(cannot_share)?;
    let control = control.insert(world.control.clone());

    while let Some((peer, attempts)) = control.unconnected().map_err(failed)? {
        if let Some(within) = sessions.expired() {
            return Err(failed(format!(
                "rank {} could not reach rank {peer} {within}: {attempts}",
                own.rank
            )));
        }
        let has_news = || !matches!(control.unconnected(), Ok(Some(_)));
        match &mut role {
            Role::Root(root) => root.step(sessions, has_news)?,
            Role::Joiner(joiner) => joiner.step(sessions, has_news)?,
        }
    }
    let layout = match role {
        Role::Root(root) => root.finish(sessions)?,
        Role::Joiner(joiner) => joiner.finish(sessions, domain as u64, own.world_size)?,
    };
    enter_layout(&control.table, &layout);
    if layout.domains.iter().all(|&domain| domain == 0) {
        // All share memory, so nobody will dial it.
        endpoint.tcp.stop();
    }
    control.start_ticking();
    Ok(world)
}

impl World {
    /// Starts the control plane, and answers `allfold status`. `local` is the socket for shared memory, with the number of peers to
    /// size its rings for.
    pub fn start(
        config: &Config,
        endpoint: Arc<Endpoint>,
        table: PeerTable,
        local: Option<(Acceptor, usize)>,
        shrunk_to: Option<usize>,
        is_udp_closed: bool,
    ) -> io::Result<Self> {
        let memory =
            local.map(|(local, peers)| Memory::new(peers, shrunk_to).map(|it| (Arc::new(it), local)));
        let memory = memory.transpose()?;
        let doorbell = memory.as_ref().map_or_else(Doorbell::new, |(memory, _)| memory.doorbell());
        let shm_sizes = memory.as_ref().map(|(memory, _)| memory.link_sizes()).unwrap_or_default();
        endpoint.reactor.doorbell.get_or_init(|| doorbell.clone());
        let liveness = config.liveness.unwrap_or(DEFAULT_LIVENESS);
        let settings = Settings { endpoint: endpoint.clone(), memory, liveness, is_udp_closed };
        let cores = config.cores.unwrap_or_else(|| table.own_cores());
        let control = ControlPlane::start(table, settings, cores, shrunk_to)?;
        let (status_handler, proof) = (HandlerSlot::default(), config.secret.as_deref().map(status::proof));
        let local = status::listen(config, &control.table).map(|acceptor| (acceptor, proof));
        status::Server::start(&endpoint, status_handler.clone(), local);
        Ok(Self { control, endpoint, doorbell, status_handler, shm_sizes, shrunk_to })
    }
}

/// Listens for the links that `info` lists, and strikes out those that cannot work if others remain.
fn listen(
    rank: usize,
    endpoint: &Endpoint,
    udp: SocketAddr,
    tcp: Option<Result<Acceptor>>,
    master_tcp: Option<Acceptor>,
    info: &mut PeerInfo,
) -> Result<Listening> {
    let mut listening = Listening::default();
    if info.links.first() == Some(&LinkKind::Shm) {
        match shm::listen(info.contact.id) {
            Ok(acceptor) => listening.local = Some(acceptor),
            Err(error) if info.links.len() == 1 => return Err(refused("cannot share memory", &error)),
            Err(error) => {
                crate::log!(INFO, rank, "no shm: {error}");
                info.links.remove(0);
            }
        }
    }
    let serve = |acceptor: Acceptor| {
        let port = acceptor.port();
        endpoint.tcp.listen(acceptor).map(|()| port).map_err(|error| refused("cannot listen for TCP", &error))
    };
    listening.master_port = master_tcp.map(serve).transpose()?;
    match tcp.map(|tcp| tcp.and_then(serve)) {
        // What is forwarded to a port for UDP must be for TCP too.
        Some(Ok(port)) if port == udp.port() => {
            info.tcp_port = info.contact.addresses.first().map_or(port, SocketAddr::port)
        }
        Some(Ok(port)) => info.tcp_port = port,
        Some(Err(error)) if info.links.contains(&LinkKind::Quic) => {
            warn_once(&format!("{error}; this rank uses quic, which is slower"));
            info.links.retain(|kind| !kind.is_over_tcp());
        }
        Some(Err(error)) => return Err(error),
        None => {}
    }
    Ok(listening)
}

/// The lowest of `sharers` that this rank can share memory with. Ranks that seem to be on one host
/// may yet belong to different users.
fn find_domain(table: &PeerTable, sharers: &[usize]) -> io::Result<usize> {
    for &rank in sharers.iter().take_while(|&&rank| rank < table.rank) {
        match shm::connect(table.get(rank).info.contact.id) {
            Ok(None) => {}
            // A socket whose queue is full is there.
            Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Err(error),
            _ => return Ok(rank),
        }
    }
    Ok(table.rank)
}

/// Enters each rank's domain and site in the table.
fn enter_layout(table: &PeerTable, &Layout { ref domains, round_trip }: &Layout) {
    let (peers, mut hosts) = (table.all(), HashMap::new());
    for (peer, &domain) in peers.iter().zip(domains) {
        peer.domain.get_or_init(|| domain);
        let (first, is_shared) = hosts.entry(peer.info.host).or_insert((domain, true));
        *is_shared &= *first == domain;
    }
    let site =
        |info: &PeerInfo| Site { cores: info.cores, round_trip, ..Site::new(info.host, hosts[&info.host].1) };
    peers.iter().for_each(|peer| _ = peer.site.set(site(&peer.info)));
}

/// Why this rank and `rank` have no link.
pub(crate) fn no_common_link(table: &PeerTable, rank: usize) -> String {
    let (own, links) = (table.rank, |rank: usize| table.get(rank).info.links.clone());
    let named = |rank: usize| Some((rank, links(rank).into_iter().find(|&kind| kind != LinkKind::Shm)?));
    // `tcp` first, since it is never a default.
    match [own, rank].into_iter().filter_map(named).min_by_key(|&(_, kind)| kind != LinkKind::Tcp) {
        Some((with, kind)) if kind == LinkKind::Tcp || named(own + rank - with).is_some() => format!(
            "ALLFOLD_TRANSPORT is {kind} on rank {with} but not on rank {}: give all ranks the same",
            own + rank - with
        ),
        _ => format!("ALLFOLD_TRANSPORT is shm, but rank {own} shares no memory with rank {rank}"),
    }
}

/// `rank 2`, `ranks 2, 5`, or the first few and a count.
fn list_ranks(mut ranks: impl Iterator<Item = usize>) -> String {
    let shown: Vec<_> = ranks.by_ref().take(16).map(|rank| rank.to_string()).collect();
    match (shown.len(), ranks.count()) {
        (1, _) => format!("rank {}", shown[0]),
        (_, 0) => format!("ranks {}", shown.join(", ")),
        (_, more) => format!("ranks {} and {more} more", shown.join(", ")),
    }
}

pub(crate) fn random_id() -> Result<ProtocolId> {
    getrandom::u64()
        .map(ProtocolId)
        .map_err(|error| failed(format!("the system gives no random numbers: {error}")))
}

pub(crate) fn random_secret() -> Result<String> {
    (0..4).map(|_| Ok(format!("{:016x}", random_id()?.0))).collect()
}

/// The error for ranks that could not meet.
pub(crate) fn failed(message: impl Into<String>) -> TransportError {
    TransportError::new(TransportErrorKind::Setup, message)
}
