//! One group's messages that are under way, and the matching of them.

use std::{
    collections::{HashMap, HashSet, VecDeque},
    sync::Arc,
};

use allfold_transport::mux::{Channel, Mux};

use super::{
    ACCEPT, ALLOWANCE, DATA, EAGER, EAGER_BYTES, MESSAGE_COST, NAMES, OFFER, PIECES_READ, PIECES_WRITTEN,
    REFUND, Stamp,
};
use crate::executor::Fault;

/// A small message, or the offer of a large one.
pub(super) struct Arrival {
    pub peer: usize,
    pub stamp: Stamp,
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
        self.tag == { arrival.stamp.tag } && self.peer.is_none_or(|peer| peer == arrival.peer)
    }
}

/// The state of this rank's dealings with one peer.
#[derive(Default)]
pub(super) struct Account {
    /// The ids and tags of sends that the peer has not heard of, in the order of their calls.
    pub unannounced: VecDeque<(u64, u64)>,
    /// How much of the allowance this rank has used.
    pub spent: u64,
    /// The allowance that the peer is due.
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
pub struct PostOffice {
    pub(super) channel: Channel,
    pub(super) accounts: HashMap<usize, Account>,
    /// What each receive was matched with, until it comes to collect it.
    pub(super) matched: HashMap<u64, Arrival>,
    /// Sends whose offer has been accepted, until they notice.
    pub(super) accepted: HashSet<u64>,
    /// Receives that have been cancelled, until they notice.
    cancelled: HashSet<u64>,
    /// The latest count of each relay's other end: by peer, id and kind of frame.
    pub(super) pieces: HashMap<(usize, u64, u8), u64>,
    pub(super) spare_payloads: Vec<Vec<u8>>,
    posted: VecDeque<Posted>,
    early: VecDeque<Arrival>,
}

impl PostOffice {
    /// An office that has `channel` to itself.
    pub fn new(channel: Channel) -> Self {
        Self {
            channel,
            accounts: HashMap::new(),
            matched: HashMap::new(),
            accepted: HashSet::new(),
            pieces: HashMap::new(),
            spare_payloads: Vec::new(),
            posted: VecDeque::new(),
            early: VecDeque::new(),
            cancelled: HashSet::new(),
        }
    }

    /// The office's channel.
    pub fn channel(&self) -> Channel {
        self.channel
    }

    /// How many messages this rank has sent or offered to `peer`.
    pub fn messages_sent(&self, peer: usize) -> u64 {
        self.accounts.get(&peer).map_or(0, |account| account.messages_sent)
    }

    /// How many messages and offers have come from `peer`.
    pub fn messages_seen(&self, peer: usize) -> u64 {
        self.accounts.get(&peer).map_or(0, |account| account.messages_seen)
    }

    pub(super) fn account(&mut self, peer: usize) -> &mut Account {
        self.accounts.entry(peer).or_default()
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
        self.account(peer).unannounced.push_back((id, tag));
    }

    pub(super) fn post_receive(&mut self, id: u64, peer: Option<usize>, tag: u64) {
        let posted = Posted { id, peer, tag };
        match self.early.iter().position(|arrival| posted.takes(arrival)).and_then(|at| self.early.remove(at))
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
        while let Some((&label, len)) = mux.poll(self.channel, peer)? {
            let stamp: Stamp = bytemuck::cast(label);
            let payload = mux.inbox().payload(self.channel, peer);
            match stamp.kind {
                DATA => return Ok(Some(stamp.id)),
                ACCEPT => drop(self.accepted.insert(stamp.id)),
                PIECES_WRITTEN | PIECES_READ => {
                    self.pieces.insert((peer, stamp.id, stamp.kind), stamp.count);
                }
                REFUND => {
                    let account = self.account(peer);
                    account.spent = account.spent.saturating_sub(stamp.count);
                }
                EAGER | OFFER if len <= EAGER_BYTES => {
                    let mut copy = self.spare_payloads.pop().unwrap_or_default();
                    payload.clone_into(&mut copy);
                    let names = self.account(peer).names_seen.clone();
                    self.arrive(Arrival { peer, stamp, payload: copy, names });
                }
                NAMES => self.account(peer).names_seen = (len > 0).then(|| payload.into()),
                _ => return Err(Fault::Malformed(peer)),
            }
            mux.release(self.channel, peer, len);
            *advanced = true;
        }
        Ok(None)
    }

    fn arrive(&mut self, arrival: Arrival) {
        self.account(arrival.peer).messages_seen += 1;
        match self
            .posted
            .iter()
            .position(|posted| posted.takes(&arrival))
            .and_then(|at| self.posted.remove(at))
        {
            Some(posted) => drop(self.matched.insert(posted.id, arrival)),
            None => self.early.push_back(arrival),
        }
    }

    /// Frees a small message that has been received, and gives the allowance back in instalments.
    pub(super) fn settle(&mut self, mux: &mut Mux, arrival: Arrival) {
        let channel = self.channel;
        let account = self.account(arrival.peer);
        account.owed += arrival.payload.len() as u64 + MESSAGE_COST;
        let refund = Stamp { kind: REFUND, count: account.owed, ..Stamp::default() };
        // A refund that cannot go now only makes the peer offer its messages for a while.
        if account.owed >= ALLOWANCE / 4
            && matches!(mux.try_send(channel, arrival.peer, refund.label(), &[]), Ok(true))
        {
            account.owed = 0;
        }
        if self.spare_payloads.len() < 16 {
            self.spare_payloads.push(arrival.payload);
        }
    }
}
