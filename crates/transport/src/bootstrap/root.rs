//! Rank 0's part in set-up: it gathers the peer table, and hands it round.

use std::{
    collections::{BTreeMap, HashMap},
    net::SocketAddr,
    time::{Duration, Instant},
};

use mio::Token;

use super::{
    MASTER_ID, NO_SECRET,
    address::{Bootstrap, Scope},
    cores::Cores,
    failed, list_ranks,
    message::{JobInfo, Join, Layout, Message, Posting},
    random_id, random_secret,
    session::Input,
    sessions::Sessions,
    store_entry::StoreEntry,
};
use crate::{
    DEFAULT_LIVENESS, Link, Result,
    control::peers::{Contact, MAX_ADDRESSES, PeerInfo},
    sockets::{End, Protocol},
};

/// Few enough that their addresses fit one message.
pub(crate) const PEERS_PER_MESSAGE: usize = 128;

/// How often, at most, rank 0 tells the others whom it waits for. More ranks make it rarer.
const ABSENT_INTERVAL: Duration = Duration::from_millis(40);
const ABSENT_INTERVAL_PER_RANK: Duration = Duration::from_millis(10);

pub(super) struct Root {
    /// By rank.
    joins: BTreeMap<usize, Join>,
    ranks: HashMap<Token, usize>,
    /// What each rank has said in its `Ready`.
    domains: BTreeMap<usize, u64>,
}

impl Root {
    /// Waits for every other rank, and sends each the table.
    pub fn gather(
        sessions: &mut Sessions,
        own: &Join,
        place: Bootstrap,
    ) -> Result<(Self, JobInfo, Vec<PeerInfo>)> {
        let may_widen = matches!(place, Bootstrap::Store(_, Scope::SeemsLocal));
        let (secret, mut entry) = match place {
            Bootstrap::Addresses(_) => (NO_SECRET.to_owned(), None),
            Bootstrap::Store(store, _) => (random_secret()?, Some(StoreEntry::new(store))),
        };
        let id = if entry.is_some() { random_id()? } else { MASTER_ID };
        sessions.set_identity(&secret, id)?;
        sessions.is_accepting = true;
        let addresses = &own.info.contact.addresses;
        if let Some(entry) = &mut entry {
            let secret = sessions.config.secret.is_none().then(|| secret.clone());
            entry.post(&Posting { contact: Contact { id, addresses: addresses.clone() }, secret })?;
        }

        let mut root =
            Self { joins: [(0, own.clone())].into(), ranks: HashMap::new(), domains: BTreeMap::new() };
        let (mut told_at, mut told_count, mut hint) = (Instant::now(), 1, "");
        while root.joins.len() < own.world_size {
            let absent = || list_ranks((0..own.world_size).filter(|rank| !root.joins.contains_key(rank)));
            if let Some(within) = sessions.expired() {
                return Err(failed(format!(
                    "{} did not join {within}: rank 0 waited at {addresses:?}{hint}",
                    absent()
                )));
            }
            // Another rank's time may run out first, and its error should name the absent too.
            let interval = ABSENT_INTERVAL.max(ABSENT_INTERVAL_PER_RANK * root.joins.len() as u32);
            if told_count != root.joins.len() && told_at.elapsed() >= interval {
                sessions.send_to_all(&Message::Absent(absent()));
                (told_at, told_count) = (Instant::now(), root.joins.len());
            }
            if let Some(entry) = entry.as_ref().filter(|entry| may_widen && entry.due() <= Instant::now())
                && entry.is_asked_to_widen()?
            {
                return Err(sessions.restart());
            }
            if let Some(other) = entry.as_mut().map_or(Ok(None), StoreEntry::look)? {
                let theirs = other.contact.addresses;
                return Err(failed(format!(
                    "two processes claim rank 0: one at {addresses:?} and one at {theirs:?}"
                )));
            }
            match sessions.next(entry.as_ref().map(StoreEntry::due), || false)? {
                Some((token, Input::Message(Message::Join(join)))) if !root.ranks.contains_key(&token) => {
                    root.admit(sessions, token, *join)?;
                }
                Some((token, Input::Message(_))) => sessions.retain(|other| other != token),
                Some((_, Input::Ended(_, End::WrongSecret))) => {
                    hint = "; a process came with the wrong secret, or an incompatible version"
                }
                _ => {}
            }
        }

        // Whoever comes to set-up from now on is refused, as one that is back for the next world must be.
        sessions.set_identity(&secret, own.info.contact.id)?;
        sessions.is_accepting = false;
        sessions.retain(|token| root.ranks.contains_key(&token));
        let (job, table) = root.table()?;
        for part in table.chunks(PEERS_PER_MESSAGE) {
            sessions.send_to_all(&Message::Peers(job.clone(), part.to_vec()));
        }
        Ok((root, job, table))
    }

    /// Waits briefly, for a rank to be ready or for other news.
    pub fn step(&mut self, sessions: &mut Sessions, has_news: impl FnOnce() -> bool) -> Result<()> {
        match sessions.next(None, has_news)? {
            Some((token, Input::Message(Message::Ready(domain)))) => {
                self.domains.insert(self.ranks[&token], domain);
            }
            Some((token, _)) => {
                return Err(failed(format!("rank {} sent a message out of turn", self.ranks[&token])));
            }
            None => {}
        }
        Ok(())
    }

    /// Waits until every rank is ready, tells all to go, and gives the layout.
    pub fn finish(mut self, sessions: &mut Sessions) -> Result<Layout> {
        self.domains.insert(0, 0);
        while self.domains.len() < self.joins.len() {
            if let Some(within) = sessions.expired() {
                let late =
                    list_ranks(self.joins.keys().copied().filter(|rank| !self.domains.contains_key(rank)));
                return Err(failed(format!(
                    "{late} did not connect to others {within}: TCP or UDP must be open between all hosts"
                )));
            }
            self.step(sessions, || false)?;
        }
        let afar =
            self.ranks.iter().filter(|(_, rank)| self.joins[rank].info.host != self.joins[&0].info.host);
        let round_trip = afar.filter_map(|(&token, _)| sessions.round_trip(token)).max().unwrap_or_default();
        let layout = Layout { domains: self.domains.into_values().collect(), round_trip };
        sessions.send_to_all(&Message::Go(layout.clone()));
        sessions.linger(sessions.config.liveness.unwrap_or(DEFAULT_LIVENESS));
        Ok(layout)
    }

    fn admit(&mut self, sessions: &mut Sessions, token: Token, mut join: Join) -> Result<()> {
        let (own, rank) = (&self.joins[&0], join.rank);
        let mut seen = sessions.address(token);
        if sessions.protocol(token) == Some(Protocol::Tls) {
            // A TCP connection comes from another port than the one that listens.
            seen.set_port(join.info.tcp_port);
        }
        add_seen_address(&mut join, seen);
        let name = join.info.name(rank);
        if join.world_size != own.world_size {
            return Err(failed(format!(
                "the world sizes differ: rank 0 has WORLD_SIZE {} but rank {rank} has {}",
                own.world_size, join.world_size
            )));
        }
        if rank >= own.world_size || join.max_payload.is_some_and(|bytes| bytes < Link::MIN_PAYLOAD) {
            return Err(failed(format!("{name} sent impossible settings")));
        }
        if let Some(first) = self.joins.get(&rank) {
            return Err(failed(format!(
                "two processes claim rank {rank}: {} and {name}",
                first.info.name(rank)
            )));
        }
        sessions.admit(token, name, join.info.process);
        sessions.send(token, &Message::Welcome(own.info.process));
        self.joins.insert(rank, join);
        self.ranks.insert(token, rank);
        Ok(())
    }

    fn table(&self) -> Result<(JobInfo, Vec<PeerInfo>)> {
        let joins = || self.joins.values();
        check_profiles(&self.joins[&0], joins())?;
        let cores = Cores::by_host(joins().map(|join| (join.info.host, &join.cores)));
        let info = |join: &Join| PeerInfo { cores: cores.get(&join.info.host).copied(), ..join.info.clone() };
        let job =
            JobInfo { key: random_secret()?, max_payload: joins().filter_map(|join| join.max_payload).min() };
        Ok((job, joins().map(info).collect()))
    }
}

/// The address from which rank 0 hears a rank works from at least one other host, even if a router
/// made it up.
pub(crate) fn add_seen_address(join: &mut Join, seen: SocketAddr) {
    let addresses = &mut join.info.contact.addresses;
    if !join.is_advertised && !seen.ip().is_loopback() {
        addresses.retain(|&address| address != seen);
        addresses.insert(0, seen);
    }
    addresses.truncate(MAX_ADDRESSES);
}

/// Ranks that planned by different profiles would choose different algorithms.
fn check_profiles<'a>(own: &Join, mut all: impl Iterator<Item = &'a Join>) -> Result<()> {
    let Some(other) = all.find(|join| join.profile != own.profile) else { return Ok(()) };
    let fault = match (own.profile, other.profile) {
        (None, _) => format!("rank {} has a profile but rank 0 has none", other.rank),
        (_, None) => format!("rank 0 has a profile but rank {} has none", other.rank),
        _ => format!("the profiles of ranks 0 and {} differ", other.rank),
    };
    Err(failed(format!("{fault}: ALLFOLD_PROFILE must name a copy of the same file on every rank")))
}
