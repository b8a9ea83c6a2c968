//! The part in set-up of every rank but 0: it introduces itself, and is sent the peer table.

use std::{
    net::SocketAddr,
    ops::RangeInclusive,
    time::{Duration, Instant},
};

use mio::Token;

use super::{
    MASTER_ID, NO_SECRET,
    address::{Bootstrap, Scope},
    failed,
    message::{JobInfo, Join, Layout, Message, Posting},
    random_secret,
    session::Input,
    sessions::Sessions,
    store_entry::StoreEntry,
};
use crate::{
    Result,
    control::{dialer::Dialer, peers::PeerInfo},
    error::explain,
    sockets::{End, Protocol},
};

/// The pauses after all of rank 0's addresses were tried. It may not have started yet.
const QUIC_PAUSES: RangeInclusive<Duration> = Duration::from_secs(1)..=Duration::from_secs(1);
const TLS_PAUSES: RangeInclusive<Duration> = Duration::from_secs(2)..=Duration::from_secs(10);

/// How long QUIC is tried alone: at first, and again once TLS has shown that rank 0 is there. TLS
/// costs rank 0 a descriptor for each rank.
pub(crate) const QUIC_HEAD_START: Duration = Duration::from_millis(200);

pub(super) struct Joiner {
    /// The connection to rank 0.
    token: Token,
}

impl Joiner {
    /// Joins at rank 0, and waits for the table.
    pub fn gather(
        sessions: &mut Sessions,
        own: &Join,
        place: Bootstrap,
    ) -> Result<(Self, JobInfo, Vec<PeerInfo>)> {
        let token = reach_rank_0(sessions, own, place)?;
        let (mut absent, mut table) = (None, Vec::new());
        loop {
            if let Some(within) = sessions.expired() {
                let who =
                    absent.map_or("not all ranks joined".into(), |absent| format!("{absent} did not join"));
                return Err(failed(format!("{who} {within}")));
            }
            match sessions.next(None, || false)? {
                Some((_, Input::Message(Message::Absent(ranks)))) => absent = Some(ranks),
                Some((_, Input::Message(Message::Peers(job, part))))
                    if table.len() + part.len() <= own.world_size =>
                {
                    table.extend(part);
                    if table.len() == own.world_size {
                        // Rank 0 may not know the address at which it is reached.
                        table[0].contact.addresses = vec![sessions.address(token)];
                        return Ok((Self { token }, job, table));
                    }
                }
                Some(_) => return Err(out_of_turn()),
                None => {}
            }
        }
    }

    /// Waits briefly, for an abort or for other news.
    pub fn step(&self, sessions: &mut Sessions, has_news: impl FnOnce() -> bool) -> Result<()> {
        sessions.next(None, has_news)?.map_or(Ok(()), |_| Err(out_of_turn()))
    }

    /// Says that this rank is ready, waits until all are, and gives the layout.
    pub fn finish(self, sessions: &mut Sessions, domain: u64, world_size: usize) -> Result<Layout> {
        sessions.send(self.token, &Message::Ready(domain));
        loop {
            if let Some(within) = sessions.expired() {
                return Err(failed(format!(
                    "other ranks did not connect to each other {within}: TCP or UDP must be open between all hosts"
                )));
            }
            match sessions.next(None, || false)? {
                Some((_, Input::Message(Message::Go(layout)))) if layout.domains.len() == world_size => {
                    return Ok(layout);
                }
                Some(_) => return Err(out_of_turn()),
                None => {}
            }
        }
    }
}

/// Dials rank 0 until it has welcomed this rank.
fn reach_rank_0(sessions: &mut Sessions, own: &Join, place: Bootstrap) -> Result<Token> {
    let (mut target, mut entry, scope) = match place {
        Bootstrap::Addresses(addresses) => {
            sessions.set_identity(NO_SECRET, own.info.contact.id)?;
            (Some((MASTER_ID, dialer(own, &addresses))), None, Scope::Local)
        }
        Bootstrap::Store(store, scope) => (None, Some(StoreEntry::new(store)), scope),
    };
    // While this rank has introduced itself on one connection, no other is made.
    let mut is_answered = false;
    // A connection over TLS that has answered, and when to stop waiting for QUIC.
    let mut fallback: Option<(Token, Instant)> = None;
    // When to conclude that rank 0, which posted only loopback addresses, is on another host.
    let mut ask_at = None;
    loop {
        if let Some(within) = sessions.expired() {
            return Err(failed(match target {
                Some((_, dialer)) => format!("rank {} could not reach rank 0 {within}: {dialer}", own.rank),
                None => format!("rank 0 did not come to the store {within}"),
            }));
        }
        if let Some(entry) = &mut entry {
            if let Some(Posting { contact, secret }) = entry.look()? {
                let is_on_loopback = contact.addresses.iter().all(|address| address.ip().is_loopback());
                if scope == Scope::SeemsLocal && !is_on_loopback && entry.is_asked_to_widen()? {
                    return Err(sessions.restart());
                }
                ask_at =
                    (scope == Scope::Wide && is_on_loopback).then(|| Instant::now() + 2 * QUIC_HEAD_START);
                // With no secret from anywhere, a made-up one trusts no one and learns if rank 0 is there.
                sessions.set_identity(&secret.map_or_else(random_secret, Ok)?, own.info.contact.id)?;
                sessions.retain(|_| false);
                (target, is_answered) = (Some((contact.id, dialer(own, &contact.addresses))), false);
            }
            if ask_at.take_if(|at| !is_answered && *at <= Instant::now()).is_some() {
                entry.ask_to_widen()?;
            }
        }
        let mut wake = entry.as_ref().map(StoreEntry::due);
        if let Some((id, dialer)) = target.as_mut().filter(|_| !is_answered) {
            if let Some((protocol, address)) = dialer.next(Instant::now()) {
                match sessions.endpoint.dial(protocol, address, *id, false) {
                    Ok(connection) => connection.into_iter().for_each(|connection| sessions.add(connection)),
                    Err(error) => dialer.failed(protocol, End::Failed(explain(&error))),
                }
            }
            wake = [wake, dialer.due(), fallback.map(|(_, due)| due)].into_iter().flatten().min();
        }
        let input = sessions.next(wake, || false)?;
        let Some((_, dialer)) = &mut target else { continue };
        fallback.take_if(|(token, _)| sessions.protocol(*token).is_none());
        let chosen = match input {
            Some((token, Input::Greeted)) if sessions.protocol(token) == Some(Protocol::Quic) => Some(token),
            Some((token, Input::Greeted)) if fallback.is_none() => {
                fallback = Some((token, Instant::now() + QUIC_HEAD_START));
                dialer.hurry(Protocol::Quic);
                None
            }
            // A dialer's handshake ends first, and may yet fail at the other end. Only this is proof.
            Some((token, Input::Message(Message::Welcome(process)))) => {
                let name = format!("rank 0 ({}, pid {})", sessions.address(token).ip(), process.pid);
                sessions.admit(token, name, process);
                return Ok(token);
            }
            None | Some((_, Input::Greeted | Input::Message(Message::Absent(_)))) => None,
            Some((_, Input::Message(_))) => return Err(out_of_turn()),
            Some((_, Input::Ended(_, End::WrongSecret))) => return Err(wrong_secret(sessions, dialer)),
            Some((_, Input::Ended(protocol, end))) => {
                dialer.failed(protocol, end);
                is_answered = false;
                None
            }
        };
        if let Some(token) =
            chosen.or(fallback.filter(|(_, due)| *due <= Instant::now()).map(|(token, _)| token))
        {
            sessions.retain(|other| other == token);
            sessions.send(token, &Message::Join(Box::new(own.clone())));
            (is_answered, fallback) = (true, None);
        }
    }
}

/// Rank 0 has the same port for both protocols.
fn dialer(own: &Join, addresses: &[SocketAddr]) -> Dialer {
    let over_quic = Dialer::default().with(Protocol::Quic, addresses.to_vec(), Duration::ZERO, QUIC_PAUSES);
    match own.info.links.iter().any(|kind| kind.is_over_tcp()) {
        true => over_quic.with(Protocol::Tls, addresses.to_vec(), QUIC_HEAD_START, TLS_PAUSES),
        false => over_quic,
    }
}

fn wrong_secret(sessions: &Sessions, dialer: &Dialer) -> crate::TransportError {
    let ours = if sessions.config.secret.is_some() { "is not the same as" } else { "is not set, unlike" };
    // Versions that derive another key from a short secret get no further than this.
    failed(format!(
        "wrong secret: ALLFOLD_SECRET {ours} that of rank 0 at {}, or the two run incompatible versions",
        dialer.addresses()
    ))
}

fn out_of_turn() -> crate::TransportError {
    failed("rank 0 sent a message out of turn")
}
