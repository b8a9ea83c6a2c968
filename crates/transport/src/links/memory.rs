//! Ranks as threads of one process, for tests.

use std::{
    collections::{HashMap, VecDeque},
    mem,
    sync::{Arc, OnceLock},
    time::Duration,
};

use parking_lot::{Mutex, MutexGuard};

use crate::{
    Doorbell, Event, Frame, Header, Leases, Link, Listener, Receiver, Result, Sender, Transport,
    TransportError, TransportErrorKind, lease,
};

const DEFAULT_MAX_PAYLOAD: usize = 128 << 10;
const DEFAULT_FRAMES: usize = 8;
/// More than one, so that a sender meets both a full link and a full window.
const LINKFULS_PER_WINDOW: usize = 4;

/// One rank of a world whose ranks all live in this process.
///
/// [`Transport::close`] is its goodbye. Dropping it without that is, to its peers, a crash.
pub struct MemoryTransport {
    rank: usize,
    world: Arc<World>,
}

impl MemoryTransport {
    /// `size` connected ranks, in rank order.
    pub fn world(size: usize) -> Vec<Self> {
        Self::world_with_capacity(size, DEFAULT_MAX_PAYLOAD, DEFAULT_FRAMES)
    }

    /// `size` connected ranks whose links hold `frames` frames of up to `max_payload` bytes.
    ///
    /// Values below the minimum, one frame of [`Link::MIN_PAYLOAD`] bytes, are raised to it. The
    /// window is four times what a link holds.
    pub fn world_with_capacity(size: usize, max_payload: usize, frames: usize) -> Vec<Self> {
        let world = Arc::new(World {
            ranks: (0..size).map(|_| Endpoint::default()).collect(),
            queues: Mutex::default(),
            max_payload: max_payload.max(Link::MIN_PAYLOAD),
            frames: frames.max(1),
        });
        (0..size).map(|rank| Self { rank, world: world.clone() }).collect()
    }

    /// Ends this rank, unless it has ended already, and tells the others.
    fn end(&self, cause: TransportError) {
        let own = &self.world.ranks[self.rank];
        if own.ending.set(cause.clone()).is_err() {
            return;
        }
        // A listener often owns its transport. It is dropped once the lock is free.
        let listener = own.mailbox.lock().listener.take();
        drop(listener);
        for peer in &self.world.ranks {
            if is_loss(&cause) {
                peer.deliver(Event::Lost(self.rank, cause.clone()));
            }
            peer.doorbell.ring();
        }
    }
}

impl Transport for MemoryTransport {
    fn rank(&self) -> usize {
        self.rank
    }

    fn world_size(&self) -> usize {
        self.world.ranks.len()
    }

    fn open(&self, peer: usize) -> Result<Link> {
        let world = &self.world;
        let end = |from, to| QueueEnd { world: world.clone(), peer, queue: world.queue(from, to) };
        let sender = MemorySender { end: end(self.rank, peer), reserved: None };
        let receiver = MemoryReceiver { end: end(peer, self.rank), oldest: None };
        let mut link = Link::new(sender, receiver, world.max_payload);
        link.window = world.max_payload.saturating_mul(world.frames).saturating_mul(LINKFULS_PER_WINDOW);
        Ok(link)
    }

    fn doorbell(&self) -> &Doorbell {
        &self.world.ranks[self.rank].doorbell
    }

    fn notify(&self, peer: usize, notice: &[u8]) {
        self.world.ranks[peer].deliver(Event::Notice(self.rank, notice.to_vec()));
    }

    fn listen(&self, listener: Listener) {
        let mut mailbox = self.world.ranks[self.rank].mailbox.lock();
        mailbox.listener = Some(listener);
        Mailbox::hand_over(mailbox);
    }

    fn close(&self, _timeout: Duration) {
        self.end(TransportError::left(self.rank));
    }

    fn link_name(&self, _peer: usize) -> &'static str {
        "memory"
    }
}

impl Drop for MemoryTransport {
    fn drop(&mut self) {
        let message = format!("rank {} ended without a goodbye", self.rank);
        self.end(TransportError::new(TransportErrorKind::Lost(self.rank), message));
    }
}

fn is_loss(cause: &TransportError) -> bool {
    matches!(cause.kind(), TransportErrorKind::Lost(_))
}

struct World {
    ranks: Vec<Endpoint>,
    /// By sender and receiver.
    queues: Mutex<HashMap<(usize, usize), SharedQueue>>,
    max_payload: usize,
    frames: usize,
}

impl World {
    fn queue(&self, from: usize, to: usize) -> SharedQueue {
        self.queues.lock().entry((from, to)).or_default().clone()
    }
}

/// What the others see of a rank.
#[derive(Default)]
struct Endpoint {
    doorbell: Doorbell,
    ending: OnceLock<TransportError>,
    mailbox: Mutex<Mailbox>,
}

impl Endpoint {
    fn deliver(&self, event: Event) {
        if self.ending.get().is_none() {
            let mut mailbox = self.mailbox.lock();
            mailbox.events.push_back(event);
            Mailbox::hand_over(mailbox);
        }
    }
}

#[derive(Default)]
struct Mailbox {
    listener: Option<Listener>,
    events: VecDeque<Event>,
    handing_over: bool,
}

impl Mailbox {
    /// Calls the listener with no lock held. One thread does so at a time, which keeps the order.
    fn hand_over(mut mailbox: MutexGuard<'_, Self>) {
        if mem::replace(&mut mailbox.handing_over, true) {
            return;
        }
        while !mailbox.events.is_empty()
            && let Some(listener) = mailbox.listener.clone()
            && let Some(event) = mailbox.events.pop_front()
        {
            MutexGuard::unlocked(&mut mailbox, move || listener(event));
        }
        mailbox.handing_over = false;
    }
}

type SharedQueue = Arc<Mutex<Queue>>;

/// The frames of one direction of a link.
#[derive(Default)]
struct Queue {
    committed: VecDeque<(Header, Payload)>,
    spare: Vec<Payload>,
    /// Payloads that are reserved, committed or being read.
    in_use: usize,
    wants_room: bool,
    leases: Arc<lease::Words>,
}

/// A buffer that keeps its largest size, so that reusing it neither allocates nor clears it.
#[derive(Default)]
struct Payload {
    storage: Vec<u8>,
    len: usize,
}

impl Payload {
    fn resized(&mut self, len: usize) -> &mut [u8] {
        self.storage.resize(self.storage.len().max(len), 0);
        self.len = len;
        &mut self.storage[..len]
    }
}

struct QueueEnd {
    world: Arc<World>,
    peer: usize,
    queue: SharedQueue,
}

impl QueueEnd {
    fn peer(&self) -> &Endpoint {
        &self.world.ranks[self.peer]
    }

    fn leases(&self) -> Leases {
        Leases(self.queue.lock().leases.clone())
    }
}

struct MemorySender {
    end: QueueEnd,
    reserved: Option<Payload>,
}

impl Sender for MemorySender {
    fn reserve(&mut self, len: usize) -> Result<Option<&mut [u8]>> {
        assert!(len <= self.end.world.max_payload, "a payload of {len} bytes is too large for the link");
        if let Some(cause) = self.end.peer().ending.get() {
            return Err(cause.clone());
        }
        if self.reserved.is_none() {
            let mut queue = self.end.queue.lock();
            queue.wants_room = queue.in_use == self.end.world.frames;
            if !queue.wants_room {
                queue.in_use += 1;
                self.reserved = Some(queue.spare.pop().unwrap_or_default());
            }
        }
        Ok(self.reserved.as_mut().map(|payload| payload.resized(len)))
    }

    fn commit(&mut self, header: &Header) -> Result<()> {
        let payload = self.reserved.take().expect("a slot is reserved before it is committed");
        self.end.queue.lock().committed.push_back((*header, payload));
        self.end.peer().doorbell.ring();
        Ok(())
    }

    fn leases(&self) -> Option<Leases> {
        Some(self.end.leases())
    }
}

struct MemoryReceiver {
    end: QueueEnd,
    oldest: Option<(Header, Payload)>,
}

impl Receiver for MemoryReceiver {
    fn poll(&mut self) -> Result<bool> {
        // Read before the queue: whatever was sent before a goodbye is then in it.
        let ending = self.end.world.ranks[self.end.peer].ending.get();
        if self.oldest.is_none() {
            self.oldest = self.end.queue.lock().committed.pop_front();
        }
        match ending {
            Some(cause) if is_loss(cause) || self.oldest.is_none() => Err(cause.clone()),
            _ => Ok(self.oldest.is_some()),
        }
    }

    fn frame(&self) -> Frame<'_> {
        let (header, payload) = self.oldest.as_ref().expect("a frame is polled before it is read");
        (header, &payload.storage[..payload.len])
    }

    fn release(&mut self) {
        let Some((_, payload)) = self.oldest.take() else { return };
        let mut queue = self.end.queue.lock();
        queue.spare.push(payload);
        queue.in_use -= 1;
        let sender_waits = mem::take(&mut queue.wants_room);
        drop(queue);
        if sender_waits {
            self.end.peer().doorbell.ring();
        }
    }

    fn leases(&self) -> Option<Leases> {
        Some(self.end.leases())
    }
}

#[cfg(test)]
mod tests;
