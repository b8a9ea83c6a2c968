//! Who is still in the job, as one rank knows it. It has no sockets and no clock, so that a
//! simulation can run it.
//!
//! A rank is connected to its O(log N) [`neighbours`] from the start, and to other ranks once it
//! needs them. It watches a few of the neighbours all the time, and any other peer from a send
//! until that is answered.
//!
//! A loss is flooded at once, over every connection. Goodbyes, of which an ordinary exit has N, go
//! only to neighbours, and together once a tick.

use std::{
    collections::{BTreeMap, BTreeSet},
    mem,
    time::Duration,
};

use super::{
    Message,
    heartbeat::{Heartbeat, Verdict},
};
use crate::{
    Event, TransportError, TransportErrorKind,
    sockets::{End, Seconds},
};

/// A rank with connections is watched over at least this many of them.
const MIN_WATCHED: usize = 2;

/// How long an expelled rank keeps its notices, so that its peers hear of its loss before its complaint.
const QUIET_TICKS: u8 = 3;

/// Few enough that their numbers fit one message.
const RANKS_PER_MESSAGE: usize = 8192;

/// The positions a power of two ahead of `position` or behind it, on a ring of `size`, in order.
///
/// Every position reaches every other in O(log N) such steps, by many paths.
pub fn neighbours(position: usize, size: usize) -> Vec<usize> {
    let distances = (0..usize::BITS).map(|power| 1 << power).take_while(|&distance| distance < size);
    let both_ways = distances.flat_map(|distance| [position + distance, position + size - distance]);
    BTreeSet::from_iter(both_ways.map(|other| other % size)).into_iter().collect()
}

/// What a [`Membership`] acts on: real connections, or simulated ones.
pub trait Connections {
    /// Starts connecting to `peer`. Success comes back as [`Membership::connected`].
    fn dial(&mut self, peer: usize);

    /// Sends `message` to a peer that is connected.
    fn send(&mut self, peer: usize, message: &Message);

    /// Ends the connection to `peer` or the attempt at one. With an `error`, that is for good, and
    /// its link fails so.
    fn hang_up(&mut self, peer: usize, error: Option<TransportError>, last_message: Option<&Message>);

    /// A count that rises whenever `peer` shows that it lives.
    fn heard(&self, peer: usize) -> u64;

    /// Whether the link to `peer` has sent anything through a socket since this was last asked.
    fn take_link_use(&mut self, peer: usize) -> bool;

    /// Whether `peer` may count itself connected, and have sent data, though this rank does not yet.
    fn is_half_open(&self, peer: usize) -> bool;

    /// How errors name `peer`.
    fn name(&self, peer: usize) -> String;

    /// What was tried to reach `peer`.
    fn attempts(&self, peer: usize) -> String;

    /// Passes `event` on to the transport's listener.
    fn report(&mut self, event: Event);
}

/// One rank's view of the job.
pub struct Membership {
    rank: usize,
    /// The ranks of the job, in order. They form a ring.
    ranks: Vec<usize>,
    liveness: Duration,
    /// The ranks that are connected, or being dialed.
    peers: BTreeMap<usize, Peer>,
    lost: BTreeMap<usize, End>,
    /// The ranks that have said goodbye, to this rank or another.
    left: BTreeSet<usize>,
    /// Those of them that the neighbours have not been told of.
    unspread: Vec<usize>,
    /// Those of them that the listener has not been told of.
    unreported: Vec<usize>,
    /// The first rank to give up on this one, whose verdicts then count for nothing.
    expelled_by: Option<usize>,
    /// What is left of [`QUIET_TICKS`].
    quiet_ticks: u8,
}

#[derive(Default)]
struct Peer {
    is_connected: bool,
    /// The notices that wait for the connection, or for the quiet ticks to pass.
    queue: Vec<Message>,
    /// A call needs it, so that it is lost if it cannot be reached.
    is_needed: bool,
    is_neighbour: bool,
    is_watched: bool,
    /// Something was sent to it since the last ping.
    is_unconfirmed: bool,
    /// It has not answered the last ping, or the request to dial back.
    is_asked: bool,
    heartbeat: Heartbeat,
}

impl Membership {
    /// The view of `rank` among the sorted `ranks`, which loses a peer that is silent for `liveness`.
    pub fn new(rank: usize, ranks: Vec<usize>, liveness: Duration) -> Self {
        let (peers, lost, left, unspread, unreported, expelled_by, quiet_ticks) = Default::default();
        Self { rank, ranks, liveness, peers, lost, left, unspread, unreported, expelled_by, quiet_ticks }
    }

    /// Connects to the neighbours. Of each pair the higher rank dials, so the last need accept no one.
    ///
    /// Of those that are `on_this_host` only the nearest are watched: no network can fail between.
    pub fn join(&mut self, io: &mut impl Connections, on_this_host: impl Fn(usize) -> bool) {
        for rank in self.neighbours() {
            if rank > self.rank {
                self.peers.entry(rank).or_default();
            }
            self.add_neighbour(io, rank, on_this_host(rank));
        }
    }

    /// Makes the sorted `ranks` the job. It expels and forgets every other, and connects to new neighbours.
    pub fn regroup(
        &mut self,
        io: &mut impl Connections,
        ranks: Vec<usize>,
        on_this_host: impl Fn(usize) -> bool,
    ) {
        for rank in mem::replace(&mut self.ranks, ranks) {
            if !self.has(rank) {
                let error = loss(rank, format!("{} {}", io.name(rank), End::LeftOut));
                io.hang_up(rank, Some(error.clone()), Some(&Message::Lost(rank, End::LeftOut)));
                self.peers.remove(&rank);
                self.left.remove(&rank);
                self.unreported.retain(|&other| other != rank);
                if self.lost.remove(&rank).is_none() {
                    io.report(Event::Lost(rank, error));
                }
            }
        }
        // Both dial, so that a newcomer that has died is found soon.
        self.neighbours().into_iter().for_each(|rank| self.add_neighbour(io, rank, on_this_host(rank)));
    }

    fn add_neighbour(&mut self, io: &mut impl Connections, rank: usize, is_on_this_host: bool) {
        let is_watched = self.distance(self.rank, rank) == 1 || !is_on_this_host;
        if let Some(peer) = self.dial(io, rank) {
            (peer.is_neighbour, peer.is_needed) = (true, true);
            peer.is_watched |= is_watched;
        }
    }

    /// See [`Admission::has_ended`](crate::Admission::has_ended).
    pub fn has_ended(&self, rank: usize) -> bool {
        self.left.contains(&rank) || self.lost.get(&rank) == Some(&End::Exited)
    }

    /// See [`Admission::expelled_by`](crate::Admission::expelled_by).
    pub fn expelled_by(&self) -> Option<usize> {
        self.expelled_by
    }

    /// The ranks that are awaited, but not yet connected.
    pub fn unconnected(&self) -> impl Iterator<Item = usize> {
        self.peers.iter().filter(|(_, peer)| !peer.is_connected).map(|(&rank, _)| rank)
    }

    /// Whether a notice waits for its connection.
    pub fn has_queued_notices(&self) -> bool {
        self.peers.values().any(|peer| !peer.queue.is_empty())
    }

    /// The connected ranks whose silence would be noticed.
    pub fn monitored(&self) -> impl Iterator<Item = usize> {
        self.peers.iter().filter(|(_, peer)| peer.is_connected && peer.is_monitored()).map(|(&rank, _)| rank)
    }

    /// Whether `rank` has left several pings unanswered.
    pub fn is_silent(&self, rank: usize) -> bool {
        self.peers.get(&rank).is_some_and(|peer| peer.heartbeat.silence > self.liveness * 2 / 5)
    }

    /// See [`Transport::notify`](crate::Transport::notify).
    pub fn notify(&mut self, io: &mut impl Connections, rank: usize, notice: &[u8]) {
        let (message, is_quiet) = (Message::Notice(notice.to_vec()), self.quiet_ticks > 0);
        match self.dial(io, rank) {
            Some(peer) if is_quiet => peer.queue.push(message),
            Some(peer) => peer.send(io, rank, &message),
            None => {}
        }
    }

    /// See [`Transport::watch`](crate::Transport::watch).
    pub fn watch(&mut self, io: &mut impl Connections, rank: usize) {
        if let Some(peer) = self.dial(io, rank) {
            peer.is_needed = true;
        }
    }

    /// Takes in a new connection, whoever dialed, and brings its peer up to date.
    pub fn connected(&mut self, io: &mut impl Connections, rank: usize) {
        let peer = self.peers.entry(rank).or_default();
        (peer.is_connected, peer.is_asked, peer.heartbeat) = (true, false, Heartbeat::default());
        let losses = self.lost.iter().filter(|_| self.expelled_by.is_none());
        let losses = losses.map(|(&lost, end)| Message::Lost(lost, end.clone()));
        for message in mem::take(&mut peer.queue).into_iter().chain(losses) {
            peer.send(io, rank, &message);
        }
        send_left(io, rank, &Vec::from_iter(self.left.iter().copied()));
        io.report(Event::Connected(rank));
    }

    /// Acts on a `message` from `sender`, other than those that open and close a connection.
    pub fn receive(&mut self, io: &mut impl Connections, sender: usize, message: Message) {
        match message {
            Message::Notice(notice) => io.report(Event::Notice(sender, notice)),
            Message::Ping => io.send(sender, &Message::Pong),
            Message::Pong => drop(self.peers.entry(sender).and_modify(|peer| peer.is_asked = false)),
            Message::Watch => drop(self.peers.entry(sender).and_modify(|peer| peer.is_watched = true)),
            Message::Lost(rank, end) if rank == self.rank => self.expel(io, sender, &end),
            Message::Lost(rank, end) if self.has(rank) => self.lose(io, rank, end),
            Message::Left(ranks) => ranks.into_iter().for_each(|rank| self.note_goodbye(rank)),
            Message::DialBack { from, to } if to == self.rank => {
                self.dial(io, from);
            }
            Message::DialBack { from, to } if self.has(to) => self.pass_on(io, from, to),
            // About a rank that this one has forgotten, or has yet to admit.
            Message::Lost(..) | Message::DialBack { .. } => {}
            Message::Gone => self.said_goodbye(io, sender),
            _ => self.lose(io, sender, End::Broke("it sent a message out of turn".into())),
        }
    }

    /// Takes in that `rank` has said goodbye to this rank, and that all of its data is here.
    pub fn said_goodbye(&mut self, io: &mut impl Connections, rank: usize) {
        self.note_goodbye(rank);
        self.unreported.retain(|&other| other != rank);
        self.part(io, rank);
    }

    /// Takes in that the process of `rank` has ended, with no goodbye.
    pub fn exited(&mut self, io: &mut impl Connections, rank: usize) {
        // A peer that is cut off finds this rank silent too, and may be the first to give up.
        let silence = self.peers.get(&rank).map(|peer| peer.heartbeat.silence);
        let silence = silence.filter(|&silence| silence > self.liveness / 2);
        self.lose(io, rank, silence.map_or(End::Exited, End::SilentUntilExit));
    }

    /// Takes in that dialing `rank` has failed for good.
    pub fn unreachable(&mut self, io: &mut impl Connections, rank: usize, within: Duration) {
        if self.peers.get(&rank).is_some_and(|peer| !peer.is_needed) {
            // It may have left, unknown to this rank, and no call is the worse for it.
            self.peers.remove(&rank);
            return io.hang_up(rank, None, None);
        }
        let attempt = format!("by rank {} within {}: {}", self.rank, Seconds(within), io.attempts(rank));
        self.lose(io, rank, End::Unreachable(attempt));
    }

    /// Gives up on `rank`, and tells every other.
    pub fn lose(&mut self, io: &mut impl Connections, rank: usize, end: End) {
        let is_connected = self.peers.get(&rank).is_some_and(|peer| peer.is_connected);
        if self.lost.contains_key(&rank) || (self.left.contains(&rank) && !is_connected) {
            return;
        }
        let (error, message) =
            (loss(rank, format!("{} {end}", io.name(rank))), Message::Lost(rank, end.clone()));
        self.lost.insert(rank, end);
        self.peers.remove(&rank);
        io.hang_up(rank, Some(error.clone()), Some(&message).filter(|_| self.expelled_by.is_none()));
        for (&other, peer) in
            self.peers.iter_mut().filter(|(_, peer)| peer.is_connected && self.expelled_by.is_none())
        {
            peer.send(io, other, &message);
        }
        io.report(Event::Lost(rank, error));
    }

    /// What to answer if `rank` connects, though it is lost.
    pub fn refusal(&self, rank: usize) -> Option<Message> {
        self.lost.get(&rank).map(|end| Message::Lost(rank, end.clone()))
    }

    /// Does what is due every [`check_interval`](super::check_interval), of which `elapsed` has passed.
    pub fn tick(&mut self, io: &mut impl Connections, elapsed: Duration) {
        if self.quiet_ticks == 1 {
            for (&rank, peer) in &mut self.peers {
                mem::take(&mut peer.queue).iter().for_each(|notice| peer.send(io, rank, notice));
            }
        }
        self.quiet_ticks = self.quiet_ticks.saturating_sub(1);
        self.spread_goodbyes(io);
        for rank in mem::take(&mut self.unreported) {
            // A rank's own connection has its last data and notices, and so has to end first.
            if self.peers.get(&rank).is_some_and(|peer| peer.is_connected) || io.is_half_open(rank) {
                self.unreported.push(rank);
            } else if !self.lost.contains_key(&rank) {
                self.part(io, rank);
            }
        }
        self.replace_watchers(io);
        for rank in Vec::from_iter(self.peers.keys().copied()) {
            self.check(io, rank, elapsed);
        }
    }

    /// Tells the neighbours who has left since they were last told. A leaver does so last.
    pub fn spread_goodbyes(&mut self, io: &mut impl Connections) {
        let ranks = mem::take(&mut self.unspread);
        let listeners = self.peers.iter().filter(|(_, peer)| peer.is_neighbour || peer.is_watched);
        listeners.filter(|(_, peer)| peer.is_connected).for_each(|(&rank, _)| send_left(io, rank, &ranks));
    }

    /// The entry of `rank`, which is dialed if it is new. `None` if the rank is gone.
    fn dial(&mut self, io: &mut impl Connections, rank: usize) -> Option<&mut Peer> {
        let is_gone = rank == self.rank
            || !self.has(rank)
            || self.lost.contains_key(&rank)
            || self.left.contains(&rank);
        if !is_gone && !self.peers.contains_key(&rank) {
            self.peers.insert(rank, Peer::default());
            io.dial(rank);
        }
        self.peers.get_mut(&rank)
    }

    fn check(&mut self, io: &mut impl Connections, rank: usize, elapsed: Duration) {
        let Some(peer) = self.peers.get_mut(&rank) else { return };
        peer.is_unconfirmed |= peer.is_connected && io.take_link_use(rank);
        if peer.is_connected && !peer.is_monitored() {
            return peer.heartbeat.silence = Duration::ZERO;
        }
        match (peer.heartbeat.check(io.heard(rank), elapsed, self.liveness), peer.is_connected) {
            (Verdict::Alive, _) => {}
            // Again at every tick, since QUIC's own retries grow too far apart to outlast an outage.
            (Verdict::Quiet, true) => {
                (peer.is_asked, peer.is_unconfirmed) = (true, false);
                io.send(rank, &Message::Ping);
            }
            (Verdict::Quiet, false) if mem::replace(&mut peer.is_asked, true) => {}
            (Verdict::Quiet, false) => self.pass_on(io, self.rank, rank),
            (Verdict::Silent, true) => self.lose(io, rank, End::Silent(self.liveness)),
            (Verdict::Silent, false) => self.unreachable(io, rank, self.liveness),
        }
    }

    /// Sends a request to dial back to the connected peer that is nearest to `to`, if any is nearer.
    fn pass_on(&self, io: &mut impl Connections, from: usize, to: usize) {
        let connected = self.peers.iter().filter(|(_, peer)| peer.is_connected).map(|(&rank, _)| rank);
        let nearest = connected.min_by_key(|&rank| self.distance(rank, to));
        if let Some(next) = nearest.filter(|&next| self.distance(next, to) < self.distance(self.rank, to)) {
            io.send(next, &Message::DialBack { from, to });
        }
    }

    /// Has other connections watched in place of those that have ended.
    fn replace_watchers(&mut self, io: &mut impl Connections) {
        let missing = MIN_WATCHED.saturating_sub(self.peers.values().filter(|peer| peer.is_watched).count());
        let spare = self.peers.iter_mut().filter(|(_, peer)| peer.is_connected && !peer.is_watched);
        for (&rank, peer) in spare.take(missing) {
            peer.is_watched = true;
            io.send(rank, &Message::Watch);
        }
    }

    fn note_goodbye(&mut self, rank: usize) {
        if self.has(rank) && rank != self.rank && self.left.insert(rank) {
            self.unspread.push(rank);
            self.unreported.push(rank);
        }
    }

    fn part(&mut self, io: &mut impl Connections, rank: usize) {
        self.peers.remove(&rank);
        io.hang_up(rank, Some(TransportError::left(rank)), None);
        io.report(Event::Left(rank));
    }

    /// Takes in that `sender` has lost this rank, in the way of `end`.
    fn expel(&mut self, io: &mut impl Connections, sender: usize, end: &End) {
        let reason = match end {
            End::Silent(time) => format!("had been silent for {}", Seconds(*time)),
            other => other.to_string(),
        };
        let error = loss(sender, format!("{} gave up on this rank, which {reason}", io.name(sender)));
        (self.expelled_by, self.quiet_ticks) = (self.expelled_by.or(Some(sender)), QUIET_TICKS);
        if self.lost.insert(sender, End::HungUp).is_none() {
            self.peers.remove(&sender);
            io.hang_up(sender, Some(error.clone()), None);
            io.report(Event::Lost(sender, error));
        }
    }

    fn has(&self, rank: usize) -> bool {
        self.ranks.binary_search(&rank).is_ok()
    }

    fn position(&self, rank: usize) -> usize {
        self.ranks.partition_point(|&other| other < rank)
    }

    fn neighbours(&self) -> Vec<usize> {
        neighbours(self.position(self.rank), self.ranks.len()).into_iter().map(|at| self.ranks[at]).collect()
    }

    fn distance(&self, a: usize, b: usize) -> usize {
        let steps = self.position(a).abs_diff(self.position(b));
        steps.min(self.ranks.len() - steps)
    }
}

impl Peer {
    fn is_monitored(&self) -> bool {
        self.is_watched || self.is_unconfirmed || self.is_asked
    }

    fn send(&mut self, io: &mut impl Connections, rank: usize, message: &Message) {
        self.is_unconfirmed = true;
        if self.is_connected { io.send(rank, message) } else { self.queue.push(message.clone()) }
    }
}

fn send_left(io: &mut impl Connections, to: usize, ranks: &[usize]) {
    ranks.chunks(RANKS_PER_MESSAGE).for_each(|part| io.send(to, &Message::Left(part.to_vec())));
}

fn loss(rank: usize, message: String) -> TransportError {
    TransportError::new(TransportErrorKind::Lost(rank), message)
}
