//! How ranks find each other and connect.
//!
//! 1. Every rank calls rank 0, at a given address or at those that it posted in a store.
//! 2. Once all have come, rank 0 sends the roster, and each rank calls those below it.
//! 3. The ranks of each host map their shared memory. Or, if all want TCP, each pair connects.
//! 4. Each tells rank 0 that it is ready, and rank 0 tells all to go. After that it is not special.
//!
//! A rank that fails at any point tells its peers why, and they pass it on.

mod board;
mod cores;
mod dialer;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod guests;
mod host;
mod job_store;
mod local;
mod meeting;
mod message;
#[cfg(test)]
mod tests;
mod venue;
mod wiring;

use std::{
    cell::RefCell,
    collections::BTreeMap,
    fmt::Display,
    io,
    net::SocketAddr,
    time::{Duration, Instant},
};

use self::{
    cores::Cores,
    host::Process,
    local::Sharing,
    meeting::{FRONT_DOOR, Meeting, contact_of},
    message::{Card, Contact, Message},
    venue::{Place, Venue},
};
pub(crate) use self::{
    guests::Peer,
    local::Mesh,
    message::{unwrap_notice, wrap_notice},
};
use crate::{
    Config, DEFAULT_LIVENESS, Result, Site, TransportError, TransportErrorKind, TransportKind,
    quic::{Door, Endpoint},
};

/// Few enough that their addresses fit one message.
const CONTACTS_PER_MESSAGE: usize = 128;

/// How often, at most, rank 0 tells the others whom it waits for.
const ABSENT_INTERVAL: Duration = Duration::from_millis(40);

/// What set-up leaves a rank with.
pub(crate) struct World {
    /// Every other rank.
    pub peers: BTreeMap<usize, Peer>,
    pub mesh: Option<Mesh>,
    /// By rank. Empty unless the ranks asked for TCP.
    pub tcp: BTreeMap<usize, mio::net::TcpStream>,
    pub sites: Vec<Site>,
    /// The least that any rank asked for.
    pub max_payload: Option<usize>,
}

/// Connects `rank` to all the others, of which there is at least one.
pub(crate) fn meet(config: &Config, rank: usize, world_size: usize) -> Result<(Endpoint, World)> {
    let started = Instant::now();
    let kind = config.transport.unwrap_or_default();
    let venue = Venue::new(config, rank)?;
    let socket = venue.bind()?;
    let sharing = Sharing::new(kind, world_size)?;
    let door = match venue.place {
        Place::Addresses(_) if rank == 0 => FRONT_DOOR,
        _ => Door(random()?),
    };
    let own = Card {
        rank,
        world_size,
        contact: Contact { door, addresses: venue::candidates(config, socket.address())? },
        is_advertised: config.advertise.is_some(),
        host: host::id(config.host.as_deref()),
        cores: Cores::allowed(),
        profile: config.profile,
        process: Process::current(),
        offer: sharing.offer(),
        max_payload: config.max_payload,
        wants_tcp: kind == TransportKind::Tcp,
    };
    let udp = socket.address();
    let endpoint = Endpoint::start(socket, config.liveness.unwrap_or(DEFAULT_LIVENESS), config.max_payload)
        .map_err(|error| refused("cannot start the network thread", &error))?;
    let mut meeting = Meeting::new(config, &endpoint, own, started);
    let outcome =
        meeting.arrive(venue.place).and_then(|()| form(&mut meeting, &endpoint, sharing, config, udp));
    let world = outcome.inspect_err(|error| meeting.abort(error))?;
    Ok((endpoint, world))
}

fn form(
    meeting: &mut Meeting,
    endpoint: &Endpoint,
    sharing: Sharing,
    config: &Config,
    udp: SocketAddr,
) -> Result<World> {
    let own = meeting.guests.own.clone();
    if own.rank == 0 {
        gather(meeting)?;
    } else {
        meeting.wait(|meeting| meeting.guests.are_all_here(), Meeting::why_unconnected)?;
    }

    let mut cards: Vec<Card> = meeting.guests.peers.values().map(|peer| peer.card.clone()).collect();
    check_profiles(&own, &cards)?;
    let max_payload = cards.iter().chain([&own]).filter_map(|card| card.max_payload).min();
    let mesh = share_memory(meeting, |give_up| sharing.meet(&own, &cards, max_payload, give_up))?;
    let unreached = || cards.iter().filter(|card| !mesh.as_ref().is_some_and(|mesh| mesh.reaches(card.rank)));
    if config.transport == Some(TransportKind::Shm) && unreached().next().is_some() {
        let ranks = list_ranks(unreached().map(|card| card.rank));
        return Err(failed(format!(
            "ALLFOLD_TRANSPORT is shm, but rank {} shares no memory with {ranks}",
            own.rank
        )));
    }

    let tcp = match own.wants_tcp {
        true => wiring::connect_all(meeting, config, udp, max_payload.is_some())?,
        false => BTreeMap::new(),
    };

    let sharers = agree(meeting, endpoint, unreached().all(|card| card.host != own.host))?;
    cards.insert(own.rank, own);
    let cores = Cores::by_host(cards.iter().map(|card| (card.host, &card.cores)));
    let site =
        |card: &Card, shares| Site { cores: cores.get(&card.host).copied(), ..Site::new(card.host, shares) };
    let sites = cards.iter().zip(sharers).map(|(card, shares)| site(card, shares)).collect();
    Ok(World { peers: std::mem::take(&mut meeting.guests.peers), mesh, tcp, sites, max_payload })
}

/// Ranks that planned by different profiles would choose different algorithms.
fn check_profiles(own: &Card, others: &[Card]) -> Result<()> {
    let Some(other) = others.iter().find(|card| card.profile != own.profile) else { return Ok(()) };
    let fault = match (own.profile, other.profile) {
        (None, _) => format!("rank {} has a profile but rank {} has none", other.rank, own.rank),
        (_, None) => format!("rank {} has a profile but rank {} has none", own.rank, other.rank),
        _ => format!(
            "the profiles of ranks {} and {} differ",
            own.rank.min(other.rank),
            own.rank.max(other.rank)
        ),
    };
    Err(failed(format!("{fault}: ALLFOLD_PROFILE must name a copy of the same file on every rank")))
}

/// Rank 0 waits for everyone, and sends the roster.
fn gather(meeting: &mut Meeting) -> Result<()> {
    // Another rank's time may run out first, and its error should name the absent too.
    let (mut told_at, mut told_count) = (Instant::now(), 0);
    let all_here = |Meeting { guests, .. }: &Meeting| {
        if !guests.are_all_here() && guests.peers.len() != told_count && told_at.elapsed() >= ABSENT_INTERVAL
        {
            guests.tell_all(&Message::Absent(&list_ranks(guests.absent())));
            (told_at, told_count) = (Instant::now(), guests.peers.len());
        }
        guests.are_all_here()
    };
    meeting.wait(all_here, |meeting, within| {
        let (absent, addresses) =
            (list_ranks(meeting.guests.absent()), &meeting.guests.own.contact.addresses);
        let hint = if meeting.wrong_secret_seen { "; a process came with the wrong secret" } else { "" };
        format!("{absent} did not join {within}: rank 0 waited at UDP {addresses:?}{hint}")
    })?;
    meeting.board = None;

    let guests = &meeting.guests;
    let others = guests.peers.values().map(|peer| contact_of(&peer.card, peer.address));
    let roster: Vec<_> = [guests.own.contact.clone()].into_iter().chain(others).collect();
    roster.chunks(CONTACTS_PER_MESSAGE).for_each(|part| guests.tell_all(&Message::Roster(part.to_vec())));
    Ok(())
}

/// Runs `meet`, which blocks, and has it give up if set-up fails meanwhile.
fn share_memory<T>(meeting: &mut Meeting, meet: impl FnOnce(&dyn Fn() -> bool) -> Result<T>) -> Result<T> {
    let state = RefCell::new((meeting, Ok(())));
    let outcome = meet(&|| {
        let (meeting, health) = &mut *state.borrow_mut();
        *health = meeting.step(Duration::ZERO);
        health.is_err() || meeting.expired().is_some()
    });
    state.into_inner().1.and(outcome)
}

/// Waits until every rank is ready, and gives what each said of `shares_memory`.
fn agree(meeting: &mut Meeting, endpoint: &Endpoint, shares_memory: bool) -> Result<Vec<bool>> {
    let world_size = meeting.guests.own.world_size;
    if meeting.rank() == 0 {
        meeting.ready.insert(0, shares_memory);
        meeting.wait(
            |meeting| meeting.ready.len() == world_size,
            |meeting, within| {
                let late = list_ranks((0..world_size).filter(|rank| !meeting.ready.contains_key(rank)));
                format!("{late} did not connect to all others {within}: UDP must be open between all hosts")
            },
        )?;
        // A rank that has its answer may be back at once for the next world on this port.
        endpoint.stop_accepting();
        let verdict: Vec<_> = meeting.ready.values().copied().collect();
        meeting.guests.tell_all(&Message::Go(verdict.clone()));
        return Ok(verdict);
    }
    endpoint.stop_accepting();
    meeting.early_news = Some(Vec::new());
    meeting.guests.tell(0, &Message::Ready(shares_memory));
    meeting.wait(
        |meeting| meeting.verdict.is_some(),
        |_, within| {
            format!("other ranks did not connect to each other {within}: UDP must be open between all hosts")
        },
    )?;
    endpoint.put_back(meeting.early_news.take().unwrap_or_default());
    Ok(meeting.verdict.take().unwrap_or_default())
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

fn random() -> Result<u64> {
    let mut bytes = [0; 8];
    aws_lc_rs::rand::fill(&mut bytes).map_err(|_| failed("the system gives no random numbers"))?;
    Ok(u64::from_le_bytes(bytes))
}

fn random_secret() -> Result<String> {
    (0..4).map(|_| Ok(format!("{:016x}", random()?))).collect()
}

/// The error for ranks that could not meet.
fn failed(message: impl Into<String>) -> TransportError {
    TransportError::new(TransportErrorKind::Setup, message)
}

/// The error for something that the local system refused.
pub(crate) fn refused(what: impl Display, error: &io::Error) -> TransportError {
    // EMFILE has this number on every Unix, and no `ErrorKind`.
    let is_out_of_files = cfg!(unix) && error.raw_os_error() == Some(24);
    let hint = if is_out_of_files { "; the limit on open files (ulimit -n) is too low" } else { "" };
    TransportError::new(TransportErrorKind::Io, format!("{what}: {error}{hint}"))
}
