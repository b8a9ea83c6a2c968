//! How local ranks swap segments.
//!
//! A rank calls on its neighbours one at a time, and meanwhile answers its own door:
//!
//! ```text
//! caller                            host
//!   | -- Knock: the host's token ---> |
//!   | <- Welcome: the caller's token, the host's segment
//!   | -- Thanks: the caller's segment |
//! ```
//!
//! A pair has met once either's `Thanks` is sent. A host never leaves while one may be on its way,
//! so both reach the same verdict. A call that breaks off is made again, until the door is gone.

use std::{
    collections::VecDeque,
    io, mem,
    os::fd::{AsFd, OwnedFd},
    sync::Arc,
    time::{Duration, Instant},
};

use rustix::{
    event::{PollFd, PollFlags, Timespec, poll},
    io::Errno,
};
use serde::{Deserialize, Serialize};

use super::{
    Mesh, Offer,
    invitation::Token,
    layout::Layout,
    link::{Peer, RingAddress},
    segment::Segment,
    socket::{Connection, Dialled, Door, Received, Sent},
};

/// Keeps a meeting within eight descriptors: these, the door, a call and two segments.
const MAX_VISITORS: usize = 4;
const LONGEST_STEP: Timespec = Timespec { tv_sec: 0, tv_nsec: 50_000_000 };
/// Nothing signals that a full door or a congested kernel has room again.
const REDIAL_PAUSE: Timespec = Timespec { tv_sec: 0, tv_nsec: 1_000_000 };
const LONGEST_CONGESTION: Duration = Duration::from_secs(5);

#[derive(Serialize, Deserialize)]
pub enum Message {
    Knock { rank: usize, token: Token },
    Refusal,
    Welcome { token: Token, share: Share },
    Thanks { share: Share },
}

/// Describes the segment that comes with a message, and the recipient's ring in it.
#[derive(Serialize, Deserialize)]
pub struct Share {
    layout: Layout,
    ring: u32,
}

/// A candidate whose door is on this host. Its index is that of its ring in this rank's segment.
struct Neighbour {
    rank: usize,
    offer: Offer,
    met: Option<Arc<Peer>>,
}

struct Visitor {
    connection: Connection,
    /// The neighbour that it has proved to be.
    welcomed: Option<usize>,
}

pub struct Meeting {
    rank: usize,
    token: Token,
    door: Door,
    segment: Arc<Segment>,
    file: OwnedFd,
    neighbours: Vec<Neighbour>,
    /// Neighbours still to call on. `call` is to the first.
    to_call: VecDeque<usize>,
    call: Option<Connection>,
    /// Oldest first.
    visitors: Vec<Visitor>,
    congested_since: Option<Instant>,
}

impl Meeting {
    /// Finds the neighbours, and makes a segment with a ring for each.
    pub fn new(
        rank: usize,
        door: Door,
        token: Token,
        candidates: &[(usize, Offer)],
        max_payload: Option<usize>,
    ) -> io::Result<Self> {
        let mut neighbours = Vec::new();
        for (peer, offer) in candidates {
            if *peer != rank && !matches!(Connection::dial(offer.name)?, Dialled::Absent) {
                neighbours.push(Neighbour { rank: *peer, offer: offer.clone(), met: None });
            }
        }
        // Each starts with the rank after its own, so that they do not all queue at one door.
        neighbours.sort_by_key(|neighbour| neighbour.rank.wrapping_sub(rank));
        let (segment, file) = Segment::create(Layout::new(neighbours.len(), max_payload))?;
        Ok(Self {
            rank,
            token,
            door,
            segment: Arc::new(segment),
            file,
            to_call: (0..neighbours.len()).collect(),
            neighbours,
            call: None,
            visitors: Vec::new(),
            congested_since: None,
        })
    }

    pub fn is_over(&self) -> bool {
        self.unsettled().next().is_none()
    }

    /// The ranks that the meeting still waits for.
    pub fn awaited(&self) -> Vec<usize> {
        let mut ranks: Vec<_> = self.unsettled().map(|neighbour| self.neighbours[neighbour].rank).collect();
        ranks.sort_unstable();
        ranks.dedup();
        ranks
    }

    fn unsettled(&self) -> impl Iterator<Item = usize> {
        self.to_call.iter().copied().chain(self.visitors.iter().filter_map(|visitor| visitor.welcomed))
    }

    pub fn into_mesh(self, world_size: usize) -> Mesh {
        let mut peers = vec![None; world_size];
        for neighbour in self.neighbours {
            if let Some(place) = peers.get_mut(neighbour.rank) {
                *place = neighbour.met;
            }
        }
        Mesh::new(self.segment, peers)
    }

    /// Waits briefly for news, and acts on it.
    pub fn step(&mut self) -> io::Result<()> {
        self.start_call()?;
        if self.is_over() {
            return Ok(());
        }
        let door_has_news = self.wait()?;
        self.continue_call()?;
        if door_has_news {
            self.admit()?;
        }
        for visitor in mem::take(&mut self.visitors) {
            let staying = self.attend(visitor)?;
            self.visitors.extend(staying);
        }
        self.forget_those_met();
        Ok(())
    }

    /// Returns whether a connection waits at the door, and can be let in.
    fn wait(&self) -> io::Result<bool> {
        let can_admit = self.visitors.len() < MAX_VISITORS || self.oldest_stranger().is_some();
        let connections = self.call.iter().chain(self.visitors.iter().map(|visitor| &visitor.connection));
        let mut sources =
            vec![PollFd::new(&self.door, if can_admit { PollFlags::IN } else { PollFlags::empty() })];
        sources.extend(connections.map(|connection| PollFd::new(connection, PollFlags::IN)));
        let must_redial = self.call.is_none() && !self.to_call.is_empty();
        match poll(&mut sources, Some(if must_redial { &REDIAL_PAUSE } else { &LONGEST_STEP })) {
            Ok(_) | Err(Errno::INTR) => Ok(sources[0].revents().contains(PollFlags::IN)),
            Err(error) => Err(error.into()),
        }
    }

    fn start_call(&mut self) -> io::Result<()> {
        while self.call.is_none()
            && let Some(&host) = self.to_call.front()
        {
            let Offer { name, token } = self.neighbours[host].offer;
            match Connection::dial(name)? {
                Dialled::Connected(call) => {
                    // If it is closed already, the next read says so.
                    call.send(&Message::Knock { rank: self.rank, token }, None)?;
                    self.call = Some(call);
                }
                Dialled::Busy => break,
                Dialled::Absent => drop(self.to_call.pop_front()),
            }
        }
        Ok(())
    }

    fn continue_call(&mut self) -> io::Result<()> {
        let Some(call) = self.call.take() else { return Ok(()) };
        let host = self.to_call[0];
        match call.receive() {
            Received::NotYet => self.call = Some(call),
            Received::Closed => {}
            Received::Message(Message::Welcome { token, share }, file) if token == self.token => {
                let peer = self.adopt(host, share, file)?;
                if self.send_segment(&call, &Message::Thanks { share: self.share(host) })? {
                    self.neighbours[host].met = Some(peer);
                }
            }
            Received::Message(..) => drop(self.to_call.pop_front()),
        }
        Ok(())
    }

    fn oldest_stranger(&self) -> Option<usize> {
        self.visitors.iter().position(|visitor| visitor.welcomed.is_none())
    }

    fn admit(&mut self) -> io::Result<()> {
        // Silent connections must not hold the door. A neighbour that was only slow calls again.
        if self.visitors.len() == MAX_VISITORS
            && let Some(stranger) = self.oldest_stranger()
        {
            self.visitors.remove(stranger);
        }
        self.visitors.extend(self.door.accept()?.map(|connection| Visitor { connection, welcomed: None }));
        Ok(())
    }

    /// Answers `visitor`, and returns it if it has more to say.
    fn attend(&mut self, visitor: Visitor) -> io::Result<Option<Visitor>> {
        match (visitor.connection.receive(), visitor.welcomed) {
            (Received::NotYet, _) => Ok(Some(visitor)),
            (Received::Message(Message::Knock { rank, token }, _), None) => {
                let caller = self.neighbours.iter().position(|neighbour| neighbour.rank == rank);
                let Some(caller) = caller.filter(|_| token == self.token) else {
                    visitor.connection.send(&Message::Refusal, None)?;
                    return Ok(None);
                };
                let welcome = Message::Welcome {
                    token: self.neighbours[caller].offer.token,
                    share: self.share(caller),
                };
                let sent = self.send_segment(&visitor.connection, &welcome)?;
                Ok(sent.then_some(Visitor { welcomed: Some(caller), ..visitor }))
            }
            (Received::Message(Message::Thanks { share }, file), Some(caller)) => {
                self.neighbours[caller].met = Some(self.adopt(caller, share, file)?);
                Ok(None)
            }
            _ => Ok(None),
        }
    }

    /// Two ranks may call on each other at once. The first call to finish serves for both.
    fn forget_those_met(&mut self) {
        let is_met = |neighbour: &usize| self.neighbours[*neighbour].met.is_some();
        if self.to_call.front().is_some_and(is_met) {
            self.call = None;
        }
        self.to_call.retain(|neighbour| !is_met(neighbour));
        self.visitors.retain(|visitor| !visitor.welcomed.as_ref().is_some_and(is_met));
    }

    fn share(&self, neighbour: usize) -> Share {
        Share { layout: self.segment.layout(), ring: neighbour as u32 }
    }

    /// Returns whether it was sent. If not, dropping the connection leads to another call.
    fn send_segment(&mut self, connection: &Connection, message: &Message) -> io::Result<bool> {
        match connection.send(message, Some(self.file.as_fd()))? {
            Sent::Done => {
                self.congested_since = None;
                Ok(true)
            }
            Sent::Closed => Ok(false),
            Sent::Congested => {
                if self.congested_since.get_or_insert_with(Instant::now).elapsed() > LONGEST_CONGESTION {
                    return Err(Errno::TOOMANYREFS.into());
                }
                // Lets the ranks that have descriptors waiting run and take them.
                let _ = poll(&mut [], Some(&REDIAL_PAUSE));
                Ok(false)
            }
        }
    }

    fn adopt(&self, neighbour: usize, share: Share, file: Option<OwnedFd>) -> io::Result<Arc<Peer>> {
        let rank = self.neighbours[neighbour].rank;
        let file = file.ok_or(Errno::MFILE)?;
        if share.ring >= share.layout.rings {
            return Err(io::Error::other(format!("rank {rank} offered a ring that it does not have")));
        }
        let segment = Segment::map(&file, share.layout)
            .map_err(|error| io::Error::other(format!("mapping rank {rank}'s memory: {error}")))?;
        let inbound = RingAddress { segment: self.segment.clone(), ring: neighbour as u32 };
        let outbound = RingAddress { segment: Arc::new(segment), ring: share.ring };
        Ok(Arc::new(Peer::new(rank, inbound, outbound)))
    }
}
