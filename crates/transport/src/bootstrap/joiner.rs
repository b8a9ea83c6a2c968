//! The part in set-up of every rank but 0: it introduces itself, and is sent the peer table.

use std::time::{Duration, Instant};

use mio::Token;

use super::{
    MASTER_ID, NO_SECRET,
    address::Bootstrap,
    failed,
    message::{JobInfo, Join, Message},
    random_secret,
    sessions::{Input, Sessions},
    store_entry::StoreEntry,
};
use crate::{
    Result,
    control::{dialer::Dialer, peers::PeerInfo},
    sockets::End,
};

/// The pause after all of rank 0's addresses were tried. It may not have started yet.
const ROUND_PAUSE: Duration = Duration::from_secs(1);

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

    /// Says that this rank is ready, waits until all are, and gives each one's domain.
    pub fn finish(self, sessions: &mut Sessions, domain: usize, world_size: usize) -> Result<Vec<usize>> {
        sessions.send(self.token, &Message::Ready(domain));
        loop {
            if let Some(within) = sessions.expired() {
                return Err(failed(format!(
                    "other ranks did not connect to each other {within}: UDP must be open between all hosts"
                )));
            }
            match sessions.next(None, || false)? {
                Some((_, Input::Message(Message::Go(domains)))) if domains.len() == world_size => {
                    return Ok(domains);
                }
                Some(_) => return Err(out_of_turn()),
                None => {}
            }
        }
    }
}

/// Dials rank 0 until it has welcomed this rank.
fn reach_rank_0(sessions: &mut Sessions, own: &Join, place: Bootstrap) -> Result<Token> {
    let (mut target, mut entry) = match place {
        Bootstrap::Addresses(addresses) => {
            sessions.set_identity(NO_SECRET, own.info.contact.id)?;
            (Some((MASTER_ID, Dialer::new(addresses, ROUND_PAUSE))), None)
        }
        Bootstrap::Store(store) => (None, Some(StoreEntry::new(store))),
    };
    // While one attempt has got through, no other is made.
    let mut is_answered = false;
    loop {
        if let Some(within) = sessions.expired() {
            return Err(failed(match target {
                Some((_, dialer)) => format!("rank {} could not reach rank 0 {within}: {dialer}", own.rank),
                None => format!("rank 0 did not come to the store {within}"),
            }));
        }
        if let Some(posting) = entry.as_mut().map_or(Ok(None), StoreEntry::look)? {
            // With no secret from anywhere, a made-up one trusts no one and learns if rank 0 is there.
            sessions.set_identity(&posting.secret.map_or_else(random_secret, Ok)?, own.info.contact.id)?;
            sessions.retain(|_| false);
            target = Some((posting.contact.id, Dialer::new(posting.contact.addresses, ROUND_PAUSE)));
            is_answered = false;
        }
        let mut wake = entry.as_ref().map(StoreEntry::due);
        if let Some((id, dialer)) = target.as_mut().filter(|_| !is_answered) {
            let connection =
                dialer.next(Instant::now()).and_then(|address| sessions.endpoint.dial(address, *id));
            connection.into_iter().for_each(|connection| sessions.add(connection));
            wake = wake.into_iter().chain([dialer.due]).min();
        }
        let (Some((token, input)), Some((_, dialer))) = (sessions.next(wake, || false)?, &mut target) else {
            continue;
        };
        match input {
            Input::Authenticated => {
                sessions.retain(|other| other == token);
                sessions.send(token, &Message::Join(Box::new(own.clone())));
                is_answered = true;
            }
            // A dialer's handshake ends first, and may yet fail at the other end. Only this is proof.
            Input::Message(Message::Welcome(process)) => {
                let name = format!("rank 0 ({}, pid {})", sessions.address(token).ip(), process.pid);
                sessions.admit(token, name, process);
                return Ok(token);
            }
            Input::Message(Message::Absent(_)) => {}
            Input::Message(_) => return Err(out_of_turn()),
            Input::Ended(End::WrongSecret) => {
                let ours = if sessions.config.secret.is_some() {
                    "is not the same as"
                } else {
                    "is not set, unlike"
                };
                return Err(failed(format!(
                    "wrong secret: ALLFOLD_SECRET {ours} that of rank 0 at {}",
                    dialer.addresses()
                )));
            }
            Input::Ended(end) => {
                dialer.failed(end);
                is_answered = false;
            }
        }
    }
}

fn out_of_turn() -> crate::TransportError {
    failed("rank 0 sent a message out of turn")
}
