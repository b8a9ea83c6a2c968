//! When and where a rank dials a peer, and when it gives up.

use std::{
    collections::btree_map::Entry,
    io,
    net::SocketAddr,
    ops::RangeInclusive,
    time::{Duration, Instant},
};

use mio::Token;

use super::{Connector, Data, Outcome};
use crate::{
    control::{candidate::Candidate, dialer::Dialer},
    error::{explain, is_out_of_files},
    links::{LinkKind, shm},
    sockets::{Connection, End, MAX_STRIPES, Protocol},
};

/// A rank in the table is known to listen. If it is slow to answer, more dialing only slows it more.
const PAUSES: RangeInclusive<Duration> = Duration::from_secs(10)..=Duration::from_secs(10);

/// How long QUIC has the control connection to itself. Its heartbeats come back sooner after an outage.
const QUIC_HEAD_START: Duration = Duration::from_secs(1);

/// How long the system may take to connect over TCP, beyond the round trip, before `quic` takes over.
/// Once that has happened, and while TCP has never worked, it gets the shorter time.
const TCP_TRIAL: Duration = Duration::from_millis(700);
const SHORT_TCP_TRIAL: Duration = Duration::from_millis(50);

/// The system repeats a lost first packet only after a second, which is too late for the trial.
const TCP_PAUSES: RangeInclusive<Duration> = Duration::from_millis(100)..=Duration::from_secs(10);

/// How long a rank of this host may refuse to connect. That is time for its goodbye to spread.
const REFUSAL_LIMIT: Duration = Duration::from_millis(1500);

pub(super) struct Dialing {
    pub dialer: Dialer,
    /// Since when it has been tried, and after how long to give up.
    limit: Option<(Instant, Duration)>,
}

impl Connector {
    /// Has the reactor dial `peer`.
    pub fn dial(&mut self, peer: usize) {
        let dialing = self.dialing(peer, self.table.shares_memory(peer) != Some(false));
        self.attempts.entry(peer).or_default().dialing.get_or_insert(dialing);
        self.settings.endpoint.reactor.wake();
    }

    /// Dials further data connections to `peer`, once. The link does without those that fail.
    pub fn dial_stripes(&mut self, peer: usize, address: SocketAddr) {
        if let Entry::Vacant(count) = self.extra_stripes.entry(peer) {
            count.insert(0);
            for _ in 1..MAX_STRIPES {
                let _ = self.count_stripe(peer) && self.connect(peer, Protocol::Tls, address, true).is_ok();
            }
        }
    }

    /// How to make a data connection to `peer`, beside the control `connection`.
    pub(super) fn dialing_for_data(
        &self,
        peer: usize,
        connection: &Connection,
        has_quic: bool,
    ) -> Option<Dialing> {
        // A peer that dialed may have done so from an address at which it does not listen.
        let (info, seen) = (&self.table.get(peer).info, connection.remote_address()?.ip());
        let listed = Vec::from_iter(info.contact.addresses.iter().map(SocketAddr::ip));
        let ips = if listed.contains(&seen) { vec![seen] } else { [vec![seen], listed].concat() };
        let addresses = ips.into_iter().map(|ip| SocketAddr::new(ip, info.tcp_port));
        let trial = if self.is_tcp_open == Some(false) { SHORT_TCP_TRIAL } else { TCP_TRIAL };
        let limit = match has_quic {
            true => (trial + connection.round_trip()?).min(self.settings.liveness / 2),
            false => self.settings.liveness,
        };
        let dialer = Dialer::default().with(Protocol::Tls, addresses, Duration::ZERO, TCP_PAUSES);
        Some(Dialing { dialer, limit: Some((Instant::now(), limit)) })
    }

    /// How to make a control connection to `peer`.
    fn dialing(&self, peer: usize, is_on_this_host: bool) -> Dialing {
        let (info, mut dialer) = (&self.table.get(peer).info, Dialer::default());
        let addresses = info.contact.addresses.iter().copied();
        if is_on_this_host {
            // A Unix socket has one name.
            return Dialing {
                dialer: dialer.with(Protocol::Unix, addresses.take(1), Duration::ZERO, PAUSES),
                limit: None,
            };
        }
        dialer = dialer.with(Protocol::Quic, addresses.clone(), Duration::ZERO, PAUSES);
        if self.table.socket_links(peer).iter().any(|kind| kind.is_over_tcp()) {
            let delay =
                QUIC_HEAD_START.min(self.settings.liveness / 4) * u32::from(!self.settings.is_udp_closed);
            dialer = dialer.with(
                Protocol::Tls,
                addresses.map(|at| (at.ip(), info.tcp_port).into()),
                delay,
                PAUSES,
            );
        }
        Dialing { dialer, limit: None }
    }

    /// Dials `peer` if that is due, or gives up.
    pub(super) fn redial(&mut self, peer: usize, now: Instant) -> Option<Outcome> {
        let is_answered = |c: &Candidate| c.has_hello || c.connection.protocol() == Protocol::Unix;
        if self.candidates_of(peer).any(is_answered) {
            return None;
        }
        // The peer's system has answered, so the peer itself is only busy.
        let is_open =
            self.candidates_of(peer).any(|c| c.data.is_some() && c.connection.remote_address().is_some());
        let attempt = self.attempts.get_mut(&peer)?;
        let Dialing { dialer, limit } = attempt.dialing.as_mut()?;
        if let Some((since, time)) = *limit {
            let time = if is_open { time.max(self.settings.liveness / 2) } else { time };
            if since + time <= now {
                return Some(self.give_up(peer, time));
            }
            self.settings.endpoint.reactor.wake_by(since + time);
        }
        if is_open {
            return None;
        }
        let (next, is_for_data) = (dialer.next(now), attempt.kept.is_some());
        dialer.due().inspect(|&due| self.settings.endpoint.reactor.wake_by(due));
        let (protocol, address) = next?;
        match self.connect(peer, protocol, address, is_for_data) {
            Ok(false) if protocol == Protocol::Unix => self.not_on_this_host(peer, now),
            Ok(_) => {}
            Err(error) => {
                if is_out_of_files(&error) {
                    self.note_shortage(&error);
                }
                self.forget(peer, Token(0), Some((protocol, End::Failed(explain(&error)))));
            }
        }
        None
    }

    /// Lets `quic` take over from TCP, if the pair has it.
    fn give_up(&mut self, peer: usize, time: Duration) -> Outcome {
        let has_quic = self.table.socket_links(peer).contains(&LinkKind::Quic);
        let kept = self.attempts.get_mut(&peer).map(|attempt| &mut attempt.kept);
        match kept.and_then(|kept| kept.take_if(|(connection, _)| has_quic && connection.quic().is_some())) {
            Some((connection, _)) => {
                crate::log!(INFO, self.table.rank, "quic to rank {peer} (no tls: {})", self.describe(peer));
                self.is_tcp_open.get_or_insert(false);
                self.finish(peer, connection, Data::Quic, None)
            }
            None => Outcome::Failed(peer, time),
        }
    }

    fn not_on_this_host(&mut self, peer: usize, now: Instant) {
        let is_elsewhere =
            self.table.shares_memory(peer).is_none() && !self.table.socket_links(peer).is_empty();
        let over_the_network = self.dialing(peer, false);
        if let Some(dialing) = self.attempts.get_mut(&peer).and_then(|attempt| attempt.dialing.as_mut()) {
            if is_elsewhere {
                *dialing = over_the_network;
            } else {
                dialing.limit.get_or_insert((now, REFUSAL_LIMIT));
                let end = End::Failed("it is gone, or shares no memory with this rank".into());
                dialing.dialer.failed(Protocol::Unix, end);
            }
        }
        self.settings.endpoint.reactor.wake();
    }

    /// Starts a connection, and tells whether there is a way to `address`.
    fn connect(
        &mut self,
        peer: usize,
        protocol: Protocol,
        address: SocketAddr,
        is_for_data: bool,
    ) -> io::Result<bool> {
        let id = self.table.get(peer).info.contact.id;
        let connection = match protocol {
            Protocol::Unix => shm::connect(id)?.map(|socket| self.over_unix(socket)).transpose()?,
            _ => self.settings.endpoint.dial(protocol, address, id, true)?,
        };
        let Some(connection) = connection else { return Ok(false) };
        let token = connection.token;
        self.candidates.insert(token, Candidate::new(connection, Some(peer), is_for_data.then_some(token.0)));
        self.attempts.entry(peer).or_default().candidates.push(token);
        self.settings.endpoint.reactor.signal(token);
        Ok(true)
    }
}
