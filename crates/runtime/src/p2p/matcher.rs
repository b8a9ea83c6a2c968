//! One group's messages that are under way: their matching, and which requests wait for what.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
};

use allfold_transport::{
    Doorbell, Leases,
    mux::{PeerLink, Stream},
};
use parking_lot::{Mutex, MutexGuard};
use rustc_hash::{FxHashMap, FxHashSet};

use super::header::{
    CLEAR_TO_SEND, CREDIT, DATA, EAGER, EAGER_BYTES, MessageHeader, NAMES, REFERENCE, REQUEST_TO_SEND,
};
use crate::{outcome::Fault, references::Imports};

/// How many buffers of received eager messages are kept for the next ones.
const SPARE_PAYLOADS: usize = 16;

/// A small message, or the request to send a large one.
pub(super) struct Arrival {
    pub peer: usize,
    pub header: MessageHeader,
    pub payload: Vec<u8>,
    pub names: Option<Arc<[u8]>>,
    /// Those of its link, if the payload is an offer.
    pub leases: Option<Leases>,
}

/// What has happened to a request since it last looked.
pub(super) enum Event {
    Matched(Arrival),
    Cancelled,
    /// The earlier sends with its peer and tag have been announced.
    Next,
    /// A clear to send, from the request at the other end.
    Reply(MessageHeader),
}

/// What a request waits for. Of those that wait for the same, the oldest polls for all.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Wait {
    /// A frame from this peer, or from any.
    Frame(Option<usize>),
    /// Room in the link to this peer.
    Room(usize),
    /// The departure of messages to this peer that have other names.
    Names(usize),
    /// [`Event::Next`], which needs no polling.
    Next,
}

/// This rank's dealings with one peer.
#[derive(Default)]
pub(super) struct PeerState {
    /// How much of the eager credit this rank has used.
    pub spent: u64,
    /// The eager credit that the peer is due.
    pub owed: u64,
    /// The encoded names of the messages now being sent, and of those now arriving.
    pub names_sent: Vec<u8>,
    names_seen: Option<Arc<[u8]>>,
    /// The small messages that count on `names_sent`, and have not gone yet.
    pub leaving: usize,
    messages_sent: u64,
    messages_seen: u64,
}

/// One rank's sends and receives in one group. Peers are ranks of the world.
pub(crate) struct TagMatcher {
    pub(super) stream: Stream,
    pub(super) imports: Imports,
    ids_used: AtomicU64,
    /// Locked after a link, and never around a link's or a device's work.
    state: Mutex<State>,
}

#[derive(Default)]
pub(super) struct State {
    peers: FxHashMap<usize, PeerState>,
    /// Receives that no message has matched, by tag, source and id.
    posted: BTreeSet<(u64, Option<usize>, u64)>,
    /// Messages that no receive has matched, by tag, sender and order of arrival.
    unexpected: BTreeMap<(u64, usize, u64), Arrival>,
    /// The senders of the same, by tag and order of arrival.
    unexpected_senders: BTreeMap<(u64, u64), usize>,
    arrivals: u64,
    /// The latest unannounced send with each peer and tag, and the send after each of the others.
    last_sends: FxHashMap<(usize, u64), u64>,
    next_sends: FxHashMap<u64, u64>,
    events: FxHashMap<u64, Event>,
    waiting: BTreeSet<(Wait, u64)>,
    parked: FxHashSet<u64>,
    /// Requests that were parked, until their call takes them up again.
    woken: BTreeSet<u64>,
    spare_payloads: Vec<Vec<u8>>,
    doorbell: Doorbell,
}

impl TagMatcher {
    /// A matcher that has `stream` to itself.
    pub fn new(stream: Stream, doorbell: Doorbell, imports: Imports) -> Self {
        Self {
            stream,
            imports,
            ids_used: AtomicU64::new(0),
            state: Mutex::new(State { doorbell, ..State::default() }),
        }
    }

    /// The first of `count` new ids for requests.
    pub fn new_ids(&self, count: usize) -> u64 {
        self.ids_used.fetch_add(count as u64, Ordering::Relaxed)
    }

    /// How many messages this rank has announced to `peer`.
    pub fn messages_sent(&self, peer: usize) -> u64 {
        self.lock().peers.get(&peer).map_or(0, |state| state.messages_sent)
    }

    /// How many announcements of messages have come from `peer`.
    pub fn messages_seen(&self, peer: usize) -> u64 {
        self.lock().peers.get(&peer).map_or(0, |state| state.messages_seen)
    }

    /// Withdraws a receive unless a message has matched it, and tells whether it did.
    pub fn cancel(&self, id: u64, source: Option<usize>, tag: u64) -> bool {
        let mut state = self.lock();
        state.posted.remove(&(tag, source, id)).then(|| state.deliver(id, Event::Cancelled)).is_some()
    }

    /// Whether something has happened to request `id` that it has not seen.
    pub fn has_event(&self, id: u64) -> bool {
        self.lock().events.contains_key(&id)
    }

    /// Hands over those of `ids` that have been woken.
    pub fn take_woken(&self, ids: Range<u64>, each: impl FnMut(u64)) {
        self.lock().woken.extract_if(ids, |_| true).for_each(each);
    }

    /// Shows all requests that have been woken.
    pub fn show_woken(&self, each: impl FnMut(u64)) {
        self.lock().woken.iter().copied().for_each(each);
    }

    #[inline]
    pub(super) fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    /// Sorts a link's frames up to the first with bytes of a large message, and gives its
    /// header. That frame stays in the link.
    pub(super) fn drain(
        &self,
        link: &mut PeerLink,
        advanced: &mut bool,
    ) -> Result<Option<MessageHeader>, Fault> {
        let peer = link.peer();
        while let Some((&info, len)) = link.poll()? {
            let (header, payload): (MessageHeader, _) = (bytemuck::cast(info), link.payload());
            let mut state = self.lock();
            match header.kind {
                DATA | REFERENCE => {
                    state.wake(header.id);
                    return Ok(Some(header));
                }
                CLEAR_TO_SEND => state.deliver(header.id, Event::Reply(header)),
                CREDIT => state.peer(peer).spent = state.peer(peer).spent.saturating_sub(header.count),
                EAGER | REQUEST_TO_SEND if len <= EAGER_BYTES => state.arrive(link, header),
                NAMES => state.peer(peer).names_seen = (len > 0).then(|| payload.into()),
                _ => return Err(Fault::Malformed(peer)),
            }
            drop(state);
            link.release(len);
            *advanced = true;
        }
        Ok(None)
    }
}

impl State {
    #[inline]
    pub fn peer(&mut self, peer: usize) -> &mut PeerState {
        self.peers.entry(peer).or_default()
    }

    /// Tells whether the send may be announced now. If not, it will get [`Event::Next`].
    pub fn post_send(&mut self, id: u64, peer: usize, tag: u64) -> bool {
        self.last_sends.insert((peer, tag), id).map(|earlier| self.next_sends.insert(earlier, id)).is_none()
    }

    /// Notes that the first frame of a send has gone.
    pub fn announced(&mut self, id: u64, peer: usize, tag: u64) {
        self.peer(peer).messages_sent += 1;
        match self.next_sends.remove(&id) {
            Some(next) => self.deliver(next, Event::Next),
            None => drop(self.last_sends.remove(&(peer, tag))),
        }
    }

    /// The oldest message that the receive matches. With none, it will get [`Event::Matched`].
    pub fn post_receive(&mut self, id: u64, source: Option<usize>, tag: u64) -> Option<Arrival> {
        let oldest = match source {
            _ if self.unexpected.is_empty() => None,
            Some(peer) => {
                self.unexpected.range((tag, peer, 0)..(tag, peer, u64::MAX)).next().map(|(key, _)| *key)
            }
            None => self
                .unexpected_senders
                .range((tag, 0)..(tag, u64::MAX))
                .next()
                .map(|(&(_, order), &peer)| (tag, peer, order)),
        };
        let Some(key @ (.., order)) = oldest else {
            self.posted.insert((tag, source, id));
            return None;
        };
        self.unexpected_senders.remove(&(tag, order));
        self.unexpected.remove(&key)
    }

    fn arrive(&mut self, link: &PeerLink, header: MessageHeader) {
        let (peer, bytes) = (link.peer(), link.payload());
        let leases =
            if header.kind == REQUEST_TO_SEND && !bytes.is_empty() { link.peer_leases() } else { None };
        let mut payload = self.spare_payloads.pop().unwrap_or_default();
        bytes.clone_into(&mut payload);
        let (tag, sender) = (header.tag, self.peer(peer));
        sender.messages_seen += 1;
        let arrival = Arrival { peer, header, payload, names: sender.names_seen.clone(), leases };
        let oldest = |source| {
            self.posted.range((tag, source, 0)..).next().filter(|key| (key.0, key.1) == (tag, source))
        };
        let receive = match self.posted.first() {
            // Most often there is one receive, or none.
            first if self.posted.len() < 2 => {
                first.filter(|key| key.0 == tag && key.1.is_none_or(|source| source == peer))
            }
            _ => oldest(Some(peer)).into_iter().chain(oldest(None)).min_by_key(|(.., id)| id),
        };
        if let Some(&key @ (.., id)) = receive {
            self.posted.remove(&key);
            self.deliver(id, Event::Matched(arrival));
        } else {
            self.arrivals += 1;
            self.unexpected.insert((tag, peer, self.arrivals), arrival);
            self.unexpected_senders.insert((tag, self.arrivals), peer);
        }
    }

    pub fn recycle(&mut self, payload: Vec<u8>) {
        if self.spare_payloads.len() < SPARE_PAYLOADS {
            self.spare_payloads.push(payload);
        }
    }

    #[inline]
    pub fn take_event(&mut self, id: u64) -> Option<Event> {
        if self.events.is_empty() { None } else { self.events.remove(&id) }
    }

    fn deliver(&mut self, id: u64, event: Event) {
        self.events.insert(id, event);
        self.wake(id);
    }

    fn wake(&mut self, id: u64) {
        if !self.parked.is_empty() && self.parked.remove(&id) {
            self.woken.insert(id);
            self.doorbell.ring();
        }
    }

    /// Notes what a request waits for in place of `old`, and tells whether it is now parked.
    pub fn set_wait(&mut self, id: u64, old: Option<Wait>, new: Option<Wait>) -> bool {
        if old != new {
            if let Some(old) = old.filter(|&old| self.waiting.remove(&(old, id)))
                && let Some(next) = self.oldest_waiting(old)
            {
                self.wake(next);
            }
            self.waiting.extend(new.filter(|&new| new != Wait::Next).map(|new| (new, id)));
        }
        let parks = new.is_some_and(|new| self.oldest_waiting(new) != Some(id));
        parks && !self.events.contains_key(&id) && self.parked.insert(id)
    }

    fn oldest_waiting(&self, wait: Wait) -> Option<u64> {
        self.waiting.range((wait, 0)..(wait, u64::MAX)).next().map(|&(_, id)| id)
    }
}
