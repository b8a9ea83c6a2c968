//! How ranks find each other. Set-up only hands the peer table round.
//!
//! 1. Every rank dials rank 0, at a given address or at those that it posted in a store.
//! 2. Once all have come, rank 0 sends each the table.
//! 3. Each starts its control plane, and connects to its neighbours. That finds a rank that nobody
//!    can reach.
//! 4. Each tells rank 0 that it is ready, and rank 0 tells all to go. After that it is not special.
//!
//! A rank that fails at any point tells rank 0 why, which passes it on.

mod address;
pub(crate) mod cores;
mod job_store;
mod joiner;
pub(crate) mod message;
mod root;
mod sessions;
mod store_entry;
#[cfg(test)]
mod tests;

use std::{collections::HashMap, io, net::SocketAddr, sync::Arc, time::Instant};

use self::{
    address::{Bootstrap, Placement},
    cores::Cores,
    joiner::Joiner,
    message::Join,
    root::Root,
    sessions::Sessions,
};
use crate::{
    Config, DEFAULT_LIVENESS, Doorbell, Result, Site, TransportError, TransportErrorKind,
    control::{
        Acceptors, ControlPlane,
        host::{self, Process},
        peers::{Contact, PeerInfo, PeerTable},
    },
    error::refused,
    links::{
        LinkKind,
        shm::{self, Memory},
        socket,
    },
    sockets::{ProtocolId, quic, record, system::Acceptor},
};

/// What rank 0 answers as at an address, where no one could be told of another id.
const MASTER_ID: ProtocolId = ProtocolId(0);

/// Keys TLS among ranks that have no secret, which are confined to loopback.
const NO_SECRET: &str = "";

/// What set-up leaves a rank with.
pub(crate) struct World {
    pub control: Arc<ControlPlane>,
    pub endpoint: Arc<quic::Endpoint>,
    pub doorbell: Doorbell,
    pub sites: Vec<Site>,
    /// The `max_payload` and the `window` of its links through shared memory.
    pub shm_sizes: (usize, usize),
    /// The least `max_payload` that any rank asked for.
    pub shrunk_to: Option<usize>,
}

enum Role {
    Root(Root),
    Joiner(Joiner),
}

/// Brings `rank` into its world, which has at least one other.
pub(crate) fn run(config: &Config, rank: usize, world_size: usize) -> Result<World> {
    let started = Instant::now();
    let placement = Placement::new(config, rank)?;
    let (host, process, cores) = (host::id(config.host.as_deref()), Process::current(), Cores::allowed());
    let udp = placement.bind()?;
    let contact = Contact { id: random_id()?, addresses: address::candidates(config, udp.address())? };
    let mut info = PeerInfo { contact, host, cores: None, process, links: config.links(), tcp_port: 0 };
    let acceptors = listen(config, udp.address(), &mut info);

    let frame = |payload| record::OVERHEAD + socket::max_payload(LinkKind::Quic, Some(payload));
    let endpoint =
        quic::Endpoint::start(udp, config.max_payload.map(|payload| socket::SHRUNK_FRAMES * frame(payload)))
            .map_err(|error| refused("cannot start the network thread", &error))?;
    let (is_advertised, profile, max_payload) =
        (config.advertise.is_some(), config.profile, config.max_payload);
    let own = Join { rank, world_size, info, is_advertised, cores, profile, max_payload };
    let (mut sessions, mut control) = (Sessions::new(config, rank, &endpoint, process, started), None);
    form(&mut sessions, &own, placement.bootstrap, acceptors, &mut control).inspect_err(|error| {
        sessions.abort(error);
        // As a goodbye, so that the neighbours wait for the cause and do not take this for it.
        control.inspect(|control| control.close(std::time::Duration::ZERO));
        endpoint.stop();
    })
}

/// `control` gets the control plane as soon as it runs, since it has to be stopped after a failure.
fn form(
    sessions: &mut Sessions,
    own: &Join,
    place: Bootstrap,
    acceptors: Result<Acceptors>,
    control: &mut Option<Arc<ControlPlane>>,
) -> Result<World> {
    let (mut role, job, infos) = match own.rank {
        0 => Root::gather(sessions, own, place).map(|(root, job, infos)| (Role::Root(root), job, infos))?,
        _ => Joiner::gather(sessions, own, place)
            .map(|(joiner, job, infos)| (Role::Joiner(joiner), job, infos))?,
    };
    // Only now, when the others can be told.
    let mut acceptors = acceptors?;
    let sharers = Vec::from_iter((0..infos.len()).filter(|&rank| infos[rank].would_share_with(&own.info)));
    let table = PeerTable::new(own.rank, job.key.as_bytes());
    infos.into_iter().for_each(|info| table.push(info));
    let has_no_link =
        |&rank: &usize| table.shares_memory(rank) == Some(false) && table.socket_links(rank).is_empty();
    if let Some(rank) = (0..table.len()).filter(|&rank| rank != own.rank).find(has_no_link) {
        return Err(failed(no_common_link(&table, rank)));
    }

    let cannot_share = |error| refused(format_args!("rank {} cannot share memory", own.rank), &error);
    let domain = find_domain(&table, &sharers).map_err(cannot_share)?;
    let memory = (sharers.len() > 1).then(|| Memory::new(own.rank, sharers, job.max_payload));
    let memory = memory.transpose().map_err(cannot_share)?.map(Arc::new);
    acceptors.local.take_if(|_| memory.is_none());
    let doorbell = memory.as_ref().map_or_else(Doorbell::new, |memory| memory.doorbell());
    let shm_sizes = memory.as_ref().map(|memory| memory.link_sizes()).unwrap_or_default();
    let (endpoint, liveness) =
        (sessions.endpoint.clone(), sessions.config.liveness.unwrap_or(DEFAULT_LIVENESS));
    endpoint.reactor.doorbell.get_or_init(|| doorbell.clone());
    let control = control.insert(ControlPlane::start(
        table,
        endpoint.clone(),
        memory,
        acceptors,
        liveness,
        job.max_payload,
    ));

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
    let domains = match role {
        Role::Root(root) => root.finish(sessions)?,
        Role::Joiner(joiner) => joiner.finish(sessions, domain, own.world_size)?,
    };
    let sites = sites(&control.table, &domains);
    control.start_ticking();
    Ok(World { control: control.clone(), endpoint, doorbell, sites, shm_sizes, shrunk_to: job.max_payload })
}

/// Opens the sockets for the links that `info` lists, beside the one at `udp`.
fn listen(config: &Config, udp: SocketAddr, info: &mut PeerInfo) -> Result<Acceptors> {
    let mut acceptors = Acceptors::default();
    if info.links.first() == Some(&LinkKind::Shm) {
        match shm::listen(info.contact.id) {
            Ok(acceptor) => acceptors.local = Some(acceptor),
            Err(error) if info.links.len() == 1 => return Err(refused("cannot share memory", &error)),
            Err(error) => {
                tracing::debug!(%error, "no shared memory");
                info.links.remove(0);
            }
        }
    }
    if info.links.contains(&LinkKind::Tcp) {
        // As widely as UDP, but never at `MASTER_PORT`, where a launcher's store may be.
        let address = SocketAddr::new(udp.ip(), config.port.unwrap_or(0));
        let cannot_listen = |error: io::Error| match config.port {
            Some(port) if error.kind() == io::ErrorKind::AddrInUse => {
                failed(format!("TCP port {port} (ALLFOLD_PORT) is taken on {}", udp.ip()))
            }
            _ => refused(format!("cannot listen on TCP address {address}"), &error),
        };
        let acceptor = acceptors
            .tcp
            .insert(Acceptor::tcp(address, config.max_payload.is_some()).map_err(cannot_listen)?);
        info.tcp_port = match info.contact.addresses.first() {
            // What is forwarded to the fixed port for UDP must be for TCP too.
            Some(advertised) if config.port == Some(udp.port()) => advertised.port(),
            _ => acceptor.port().map_err(cannot_listen)?,
        };
    }
    Ok(acceptors)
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

/// Enters `domains` in the table, and tells the planner where each rank runs.
fn sites(table: &PeerTable, domains: &[usize]) -> Vec<Site> {
    let (peers, mut hosts) = (table.all(), HashMap::new());
    for (peer, &domain) in peers.iter().zip(domains) {
        peer.domain.get_or_init(|| domain);
        let (first, is_shared) = hosts.entry(peer.info.host).or_insert((domain, true));
        *is_shared &= *first == domain;
    }
    let site = |info: &PeerInfo| Site { cores: info.cores, ..Site::new(info.host, hosts[&info.host].1) };
    peers.iter().map(|peer| site(&peer.info)).collect()
}

/// Why this rank and `rank` have no link.
pub(crate) fn no_common_link(table: &PeerTable, rank: usize) -> String {
    let takes = |rank: usize, kind| table.get(rank).info.links.contains(&kind);
    let own = table.rank;
    let (with, without) = if takes(own, LinkKind::Tcp) { (own, rank) } else { (rank, own) };
    match takes(with, LinkKind::Tcp) {
        true => format!(
            "ALLFOLD_TRANSPORT is tcp on rank {with} but not on rank {without}: give all ranks the same"
        ),
        false => format!("ALLFOLD_TRANSPORT is shm, but rank {own} shares no memory with rank {rank}"),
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

fn random_id() -> Result<ProtocolId> {
    getrandom::u64()
        .map(ProtocolId)
        .map_err(|error| failed(format!("the system gives no random numbers: {error}")))
}

fn random_secret() -> Result<String> {
    (0..4).map(|_| Ok(format!("{:016x}", random_id()?.0))).collect()
}

/// The error for ranks that could not meet.
fn failed(message: impl Into<String>) -> TransportError {
    TransportError::new(TransportErrorKind::Setup, message)
}
