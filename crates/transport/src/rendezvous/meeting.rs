//! One rank's state during set-up, and what it does on each piece of news.

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    time::{Duration, Instant},
};

use super::{
    board::Board,
    dialer::Dialer,
    failed,
    guests::Guests,
    list_ranks,
    message::{Card, Contact, Message, Posting},
    random_secret,
    venue::Place,
};
use crate::{
    Config, DEFAULT_TIMEOUT, Result, TransportError,
    quic::{ConnectionId, Door, End, Endpoint, News, Seconds},
    tcp::Ticket,
};

/// Rank 0's door at an address, where no one could be told of another.
pub(super) const FRONT_DOOR: Door = Door(0);

/// Keys TLS among ranks that have no secret, which are confined to loopback.
const NO_SECRET: &str = "";

/// The longest wait between two looks at the interrupt.
const INTERRUPT_INTERVAL: Duration = Duration::from_millis(50);

/// How long a failed rank stays to pass on the cause.
const ABORT_PATIENCE: Duration = Duration::from_millis(250);

pub(super) struct Meeting<'a> {
    config: &'a Config,
    endpoint: &'a Endpoint,
    started: Instant,
    pub guests: Guests<'a>,
    /// The store, for as long as it matters what it holds.
    pub board: Option<Board>,
    dialers: BTreeMap<usize, Dialer>,
    /// How many of the roster's contacts have come.
    roster_len: usize,
    /// Whom rank 0 last said that it was waiting for.
    pub absent: Option<String>,
    pub wrong_secret_seen: bool,
    /// The tickets for TCP that lower ranks have sent, until they are used.
    pub tickets: Vec<(usize, Ticket)>,
    /// What each rank has said in its `Ready`.
    pub ready: BTreeMap<usize, bool>,
    /// What rank 0 said in its `Go`.
    pub verdict: Option<Vec<bool>>,
    /// Once this rank is ready: news from peers for whom set-up may already be over.
    pub early_news: Option<Vec<(ConnectionId, News)>>,
    /// The rank that ended set-up and its reason, if it was another.
    abort: Option<(usize, String)>,
}

impl<'a> Meeting<'a> {
    pub fn new(config: &'a Config, endpoint: &'a Endpoint, own: Card, started: Instant) -> Self {
        Self {
            config,
            endpoint,
            started,
            guests: Guests::new(endpoint, own),
            board: None,
            dialers: BTreeMap::new(),
            roster_len: 0,
            absent: None,
            wrong_secret_seen: false,
            tickets: Vec::new(),
            ready: BTreeMap::new(),
            verdict: None,
            early_news: None,
            abort: None,
        }
    }

    pub fn rank(&self) -> usize {
        self.guests.own.rank
    }

    /// Opens rank 0's door, or sets out for it.
    pub fn arrive(&mut self, place: Place) -> Result<()> {
        match place {
            Place::Addresses(addresses) => {
                self.use_secret(NO_SECRET)?;
                if self.rank() != 0 {
                    self.dialers.insert(0, Dialer::new(Contact { door: FRONT_DOOR, addresses }));
                }
            }
            Place::Store(store) => {
                let mut board = Board::new(store);
                if self.rank() == 0 {
                    let made_up = random_secret()?;
                    self.use_secret(&made_up)?;
                    let secret = self.config.secret.is_none().then_some(made_up);
                    board.post(&Posting { contact: self.guests.own.contact.clone(), secret })?;
                }
                self.board = Some(board);
            }
        }
        Ok(())
    }

    /// Handles news until `is_done`. At the deadline, `overdue` says what did not happen `within` it.
    pub fn wait(
        &mut self,
        mut is_done: impl FnMut(&Self) -> bool,
        overdue: impl Fn(&Self, &str) -> String,
    ) -> Result<()> {
        while !is_done(self) {
            if let Some(within) = self.expired() {
                return Err(failed(overdue(self, &within)));
            }
            self.step(INTERRUPT_INTERVAL)?;
        }
        Ok(())
    }

    /// Once the time is up, how much there was, as in `within 5 s`.
    pub fn expired(&self) -> Option<String> {
        let timeout = self.config.timeout.unwrap_or(DEFAULT_TIMEOUT);
        (self.started.elapsed() >= timeout)
            .then(|| format!("within {} ({})", Seconds(timeout), self.config.timeout_name()))
    }

    /// Does what is due, and handles one piece of news if any comes within `patience`.
    pub fn step(&mut self, patience: Duration) -> Result<()> {
        if self.config.interrupt.as_ref().is_some_and(|interrupt| interrupt()) {
            return Err(failed("set-up was interrupted"));
        }
        let now = Instant::now();
        if let Some(board) = &mut self.board
            && let Some(posting) = board.look(now)?
        {
            self.follow(posting)?;
        }
        let calls = self.dialers.values_mut().map(|dialer| dialer.advance(self.endpoint, now));
        let wake = calls.chain(self.board.as_ref().map(Board::due)).fold(now + patience, Instant::min);
        let Some((id, news)) = self.endpoint.next_news(wake) else { return Ok(()) };
        if let Some(early_news) = &mut self.early_news
            && self.guests.rank_of(id).is_some_and(|rank| rank != 0)
        {
            early_news.push((id, news));
            return Ok(());
        }
        match news {
            News::Connected => self.connected(id),
            News::Message(bytes) => {
                if let Some((from, message)) = self.guests.hear(id, &bytes)? {
                    self.heard(from, message)?;
                }
                self.finish_call(id);
            }
            News::Ended(end) => self.ended(id, end)?,
        }
        Ok(())
    }

    /// Why a rank other than 0 is not yet connected to all the others.
    pub fn why_unconnected(&self, within: &str) -> String {
        let rank = self.rank();
        match (self.dialers.first_key_value(), &self.absent) {
            (Some((peer, dialer)), _) => {
                format!("rank {rank} could not reach rank {peer} {within}: {dialer}")
            }
            (None, _) if self.board.is_some() => format!("rank 0 did not come to the store {within}"),
            (None, Some(absent)) if self.roster_len == 0 => format!("{absent} did not join {within}"),
            (None, None) if self.roster_len == 0 => format!("not all ranks joined {within}"),
            (None, _) => format!(
                "{} did not reach rank {rank} {within}: it gave the addresses {:?}, and UDP must be open there",
                list_ranks(self.guests.absent()),
                self.guests.own.contact.addresses
            ),
        }
    }

    /// Tells everyone the first cause of the failure, and leaves.
    pub fn abort(&self, error: &TransportError) {
        let (rank, reason) = self.abort.clone().unwrap_or_else(|| (self.rank(), error.to_string()));
        self.guests.tell_all(&Message::Abort(rank, &reason));
        self.endpoint.close(ABORT_PATIENCE);
    }

    /// Keys TLS from the given secret, or else from `otherwise`.
    fn use_secret(&self, otherwise: &str) -> Result<()> {
        let secret = self.config.secret.as_deref().unwrap_or(otherwise);
        let outcome = self.endpoint.set_identity(secret, self.guests.own.contact.door);
        outcome.map_err(|error| failed(format!("cannot set up TLS: {error}")))
    }

    /// Acts on a new entry in the store.
    fn follow(&mut self, posting: Posting) -> Result<()> {
        if self.rank() == 0 {
            let (ours, theirs) = (&self.guests.own.contact.addresses, &posting.contact.addresses);
            return Err(failed(format!("two processes claim rank 0: one at {ours:?} and one at {theirs:?}")));
        }
        // With no secret from anywhere, a made-up one trusts no one and learns if rank 0 is there.
        self.use_secret(&posting.secret.map_or_else(random_secret, Ok)?)?;
        if let Some(mut stale) = self.dialers.insert(0, Dialer::new(posting.contact)) {
            stale.keep_only(None).for_each(|call| self.guests.dismiss(call));
        }
        Ok(())
    }

    fn called(&self, id: ConnectionId) -> Option<usize> {
        self.dialers.iter().find(|(_, dialer)| dialer.made(id)).map(|(&rank, _)| rank)
    }

    fn connected(&mut self, id: ConnectionId) {
        let called = self.called(id);
        if let Some(dialer) = called.and_then(|rank| self.dialers.get_mut(&rank)) {
            dialer.keep_only(Some(id)).for_each(|call| self.guests.dismiss(call));
        }
        self.guests.greet(id, called);
    }

    /// A caller's handshake ends first, and may yet fail at the other end. Only a card is proof.
    fn finish_call(&mut self, id: ConnectionId) {
        if let Some(rank) = self.guests.rank_of(id)
            && self.guests.peers.contains_key(&rank)
            && self.dialers.remove(&rank).is_some()
        {
            self.board = None;
        }
    }

    fn ended(&mut self, id: ConnectionId, end: End) -> Result<()> {
        if let Some(name) = self.guests.part(id) {
            return Err(failed(format!("during set-up, {name} {end}")));
        }
        let called = self.called(id).and_then(|rank| Some((rank, self.dialers.get_mut(&rank)?)));
        match (called, end) {
            (Some((rank, dialer)), End::WrongSecret) => {
                let ours =
                    if self.config.secret.is_some() { "is not the same as" } else { "is not set, unlike" };
                return Err(failed(format!(
                    "wrong secret: ALLFOLD_SECRET {ours} that of rank {rank} at {}",
                    dialer.addresses()
                )));
            }
            (Some((_, dialer)), end) => {
                self.endpoint.hang_up(id);
                dialer.call_failed(id, end);
            }
            (None, end) => self.wrong_secret_seen |= end == End::WrongSecret,
        }
        Ok(())
    }

    fn heard(&mut self, from: usize, message: Message) -> Result<()> {
        match (from, message) {
            (_, Message::Abort(rank, reason)) => {
                self.abort = Some((rank, reason.to_owned()));
                return Err(failed(format!("rank {rank} ended set-up: {reason}")));
            }
            (0, Message::Absent(ranks)) => self.absent = Some(ranks.to_owned()),
            (0, Message::Roster(contacts)) => {
                for contact in contacts {
                    // Of each pair, the higher rank calls.
                    if (1..self.rank()).contains(&self.roster_len) {
                        self.dialers.insert(self.roster_len, Dialer::to_listener(contact));
                    }
                    self.roster_len += 1;
                }
            }
            (0, Message::Go(verdict)) if verdict.len() == self.guests.own.world_size => {
                self.verdict = Some(verdict);
            }
            (_, Message::Ticket(ticket)) if from < self.rank() => self.tickets.push((from, ticket)),
            (_, Message::Ready(shares_memory)) if self.rank() == 0 => {
                self.ready.insert(from, shares_memory);
            }
            _ => return Err(failed(format!("rank {from} sent a message out of turn"))),
        }
        Ok(())
    }
}

/// Where others should call a rank whose packets reached rank 0 from `seen`.
pub(super) fn contact_of(card: &Card, seen: SocketAddr) -> Contact {
    let mut contact = card.contact.clone();
    // That address works from at least one other host, even if a router made it up.
    if !card.is_advertised && !seen.ip().is_loopback() {
        contact.addresses.retain(|&address| address != seen);
        contact.addresses.insert(0, seen);
    }
    contact.addresses.truncate(super::message::MAX_ADDRESSES);
    contact
}
