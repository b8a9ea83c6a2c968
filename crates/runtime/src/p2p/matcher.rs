//! One group's messages that are under way, and the matching of them.

use std::{
    collections::{HashMap, HashSet, VecDeque},
    sync::Arc,
};

use allfold_transport::mux::{Mux, Stream};

use super::{
    CLEAR_TO_SEND, CREDIT, DATA, EAGER, EAGER_BYTES, EAGER_CREDIT, MESSAGE_COST, MessageHeader, NAMES,
    PIECES_READ, PIECES_WRITTEN, REQUEST_TO_SEND,
};
use crate::executor::Fault;

/// A small message, or the request to send a large one.
pub(super) struct Arrival {
    pub peer: usize,
    pub header: MessageHeader,
    pub payload: Vec<u8>,
    pub names: Option<Arc<[u8]>>,
}

/// A receive that no message has matched.
struct Posted {
    id: u64,
    peer: Option<usize>,
    tag: u64,
}

impl Posted {
    fn takes(&self, arrival: &Arrival) -> bool {
        self.tag == { arrival.header.tag } && self.peer.is_none_or(|peer| peer == arrival.peer)
    }
}

/// The state of this rank's dealings with one peer.
#[derive(Default)]
pub(super) struct PeerState {
    /// The ids and tags of sends that the peer has not heard of, in the order of their calls.
    pub unannounced: VecDeque<(u64, u64)>,
    /// How much of the eager credit this rank has used.
    pub spent: u64,
    /// The eager credit that the peer is due.
    pub owed: u64,
    /// The encoded names of the messages now being sent, and of those now arriving.
    pub names_sent: Vec<u8>,
    names_seen: Option<Arc<[u8]>>,
    /// The small messages that count on `names_sent`, and have not gone yet.
    pub leaving: usize,
    pub messages_sent: u64,
    messages_seen: u64,
}

/// One rank's sends and receives in one group. Peers are ranks of the world.
pub struct TagMatcher {
    pub(super) stream: Stream,
    pub(super) peers: HashMap<usize, PeerState>,
    /// What each receive was matched with, until it comes to collect it.
    pub(super) matched: HashMap<u64, Arrival>,
    /// Sends that are clear to send, until they notice.
    pub(super) cleared: HashSet<u64>,
    /// Receives that have been cancelled, until they notice.
    cancelled: HashSet<u64>,
    /// The latest count of each IPC transfer's other end: by peer, id and kind of frame.
    pub(super) pieces: HashMap<(usize, u64, u8), u64>,
    pub(super) spare_payloads: Vec<Vec<u8>>,
    posted: VecDeque<Posted>,
    unexpected: VecDeque<Arrival>,
}

impl TagMatcher {
    /// A matcher that has `stream` to itself.
    pub fn new(stream: Stream) -> Self {
        Self {
            stream,
            peers: HashMap::new(),
            matched: HashMap::new(),
            cleared: HashSet::new(),
            pieces: HashMap::new(),
            spare_payloads: Vec::new(),
            posted: VecDeque::new(),
            unexpected: VecDeque::new(),
            cancelled: HashSet::new(),
        }
    }

    /// The matcher's stream.
    pub fn stream(&self) -> Stream {
        self.stream
    }

    /// How many messages this rank has announced to `peer`.
    pub fn messages_sent(&self, peer: usize) -> u64 {
        self.peers.get(&peer).map_or(0, |peer_state| peer_state.messages_sent)
    }

    /// How many announcements of messages have come from `peer`.
    pub fn messages_seen(&self, peer: usize) -> u64 {
        self.peers.get(&peer).map_or(0, |peer_state| peer_state.messages_seen)
    }

    pub(super) fn peer_state(&mut self, peer: usize) -> &mut PeerState {
        self.peers.entry(peer).or_default()
    }

    /// Withdraws receive `id` unless a message has matched it, and tells whether it did.
    pub fn cancel(&mut self, id: u64) -> bool {
        let at = self.posted.iter().position(|posted| posted.id == id);
        at.and_then(|at| self.posted.remove(at)).is_some() && self.cancelled.insert(id)
    }

    /// Whether receive `id` has been cancelled. It is told once.
    pub fn take_cancellation(&mut self, id: u64) -> bool {
        !self.cancelled.is_empty() && self.cancelled.remove(&id)
    }

    pub(super) fn post_send(&mut self, id: u64, peer: usize, tag: u64) {
        self.peer_state(peer).unannounced.push_back((id, tag));
    }

    pub(super) fn post_receive(&mut self, id: u64, peer: Option<usize>, tag: u64) {
        let posted = Posted { id, peer, tag };
        match self
            .unexpected
            .iter()
            .position(|arrival| posted.takes(arrival))
            .and_then(|at| self.unexpected.remove(at))
        {
            Some(arrival) => drop(self.matched.insert(posted.id, arrival)),
            None => self.posted.push_back(posted),
        }
    }

    /// Sorts the frames from `peer` up to the first of a large message, whose id it returns.
    ///
    /// That frame stays in the link for its own receive, which some thread is polling.
    pub(super) fn sort(
        &mut self,
        mux: &mut Mux,
        peer: usize,
        advanced: &mut bool,
    ) -> Result<Option<u64>, Fault> {
        while let Some((&info, len)) = mux.poll(self.stream, peer)? {
            let header: MessageHeader = bytemuck::cast(info);
            let payload = mux.inbox().payload(self.stream, peer);
            match header.kind {
                DATA => return Ok(Some(header.id)),
                CLEAR_TO_SEND => drop(self.cleared.insert(header.id)),
                PIECES_WRITTEN | PIECES_READ => {
                    self.pieces.insert((peer, header.id, header.kind), header.count);
                }
                CREDIT => {
                    let peer_state = self.peer_state(peer);
                    peer_state.spent = peer_state.spent.saturating_sub(header.count);
                }
                EAGER | REQUEST_TO_SEND if len <= EAGER_BYTES => {
                    let mut copy = self.spare_payloads.pop().unwrap_or_default();
                    payload.clone_into(&mut copy);
                    let names = self.peer_state(peer).names_seen.clone();
                    self.arrive(Arrival { peer, header, payload: copy, names });
                }
                NAMES => self.peer_state(peer).names_seen = (len > 0).then(|| payload.into()),
                _ => return Err(Fault::Malformed(peer)),
            }
            mux.release(self.stream, peer, len);
            *advanced = true;
        }
        Ok(None)
    }

    fn arrive(&mut self, arrival: Arrival) {
        self.peer_state(arrival.peer).messages_seen += 1;
        match self
            .posted
            .iter()
            .position(|posted| posted.takes(&arrival))
            .and_then(|at| self.posted.remove(at))
        {
            Some(posted) => drop(self.matched.insert(posted.id, arrival)),
            None => self.unexpected.push_back(arrival),
        }
    }

    /// Frees a small message that has been received, and gives the eager credit back in instalments.
    pub(super) fn settle(&mut self, mux: &mut Mux, arrival: Arrival) {
        let stream = self.stream;
        let peer_state = self.peer_state(arrival.peer);
        peer_state.owed += arrival.payload.len() as u64 + MESSAGE_COST;
        let refund = MessageHeader { kind: CREDIT, count: peer_state.owed, ..MessageHeader::default() };
        // If credit cannot go now, the peer only uses requests to send for a while.
        if peer_state.owed >= EAGER_CREDIT / 4
            && matches!(mux.try_send(stream, arrival.peer, refund.info(), &[]), Ok(true))
        {
            peer_state.owed = 0;
        }
        if self.spare_payloads.len() < 16 {
            self.spare_payloads.push(arrival.payload);
        }
    }
}
