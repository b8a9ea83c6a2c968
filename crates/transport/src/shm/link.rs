//! A pair of rings as a [`Link`].

#![allow(unsafe_code)]

use std::sync::{
    Arc, OnceLock,
    atomic::{AtomicBool, AtomicU64, Ordering},
};

use super::{
    ring::{Consumer, Found, Goodbye, INLINE_PAYLOAD, Producer, Progress, Shape, Shared, Slot},
    segment::{InlinePayload, RingMemory, Segment},
};
use crate::{
    Frame, Header, Link, Receiver, Result, Sender, TransportError, TransportErrorKind, doorbell::Futex,
};

/// After a frame of up to this size, the sender fetches the lines for another like it. That takes
/// them back from the receiver's cache while the sender would only be waiting.
const CLAIMED_AHEAD: usize = 2 << 10;

/// A ring of some segment.
pub struct RingAddress {
    pub segment: Arc<Segment>,
    pub ring: u32,
}

/// A rank that shares memory with this one.
pub struct Peer {
    rank: usize,
    /// In this rank's segment. No other peer has it.
    inbound: RingAddress,
    /// In the peer's segment.
    outbound: RingAddress,
    opened: AtomicBool,
    failure: OnceLock<TransportError>,
}

impl Peer {
    pub fn new(rank: usize, inbound: RingAddress, outbound: RingAddress) -> Self {
        Self { rank, inbound, outbound, opened: AtomicBool::new(false), failure: OnceLock::new() }
    }

    pub fn open(self: &Arc<Self>) -> Link {
        // The unsafe blocks below rely on each ring having one producer and one consumer.
        assert!(!self.opened.swap(true, Ordering::Relaxed), "the link to rank {} is open already", self.rank);
        let end = |address: &RingAddress| End {
            memory: RingMemory::new(&address.segment, address.ring),
            peer_segment: self.outbound.segment.clone(),
            peer: self.clone(),
        };
        let sender = ShmSender {
            end: end(&self.outbound),
            producer: Producer::default(),
            reserved: None,
            inline: InlinePayload::default(),
        };
        let receiver = ShmReceiver { end: end(&self.inbound), consumer: Consumer::default(), oldest: None };
        // The two ranks may have sized their rings differently.
        let (own, theirs) = (self.inbound.segment.layout(), self.outbound.segment.layout());
        let mut link =
            Link::new(sender, receiver, own.shape.max_payload.min(theirs.shape.max_payload) as usize);
        link.window = own.window.min(theirs.window) as usize;
        link
    }

    /// Ends the link, and returns its first cause.
    #[cold]
    pub fn fail(&self, cause: TransportError) -> TransportError {
        self.failure.get_or_init(|| cause).clone()
    }

    pub fn ring(&self) {
        self.outbound.segment.ring();
    }

    #[cold]
    fn ending(&self) -> TransportError {
        self.failure.get().cloned().unwrap_or_else(|| TransportError::left(self.rank))
    }

    #[cold]
    fn fail_for_length(&self, len: u32) -> TransportError {
        let message = format!("rank {} sent a frame of {len} bytes, more than its link carries", self.rank);
        self.fail(TransportError::new(TransportErrorKind::Lost(self.rank), message))
    }
}

struct End {
    memory: RingMemory,
    peer_segment: Arc<Segment>,
    peer: Arc<Peer>,
}

impl Shared for End {
    #[inline]
    fn shape(&self) -> Shape {
        self.memory.shape()
    }

    #[inline]
    fn stamp(&self, cell: usize) -> &AtomicU64 {
        self.memory.stamp(cell)
    }

    #[inline]
    fn progress(&self) -> &Progress {
        self.memory.progress()
    }

    #[inline]
    fn peer_goodbye(&self) -> &Goodbye {
        self.peer_segment.goodbye()
    }

    #[inline]
    fn ring_peer(&self) {
        self.peer_segment.ring();
    }
}

struct ShmSender {
    end: End,
    producer: Producer,
    reserved: Option<Slot>,
    /// A tiny payload waits here, so that its cell is written in one burst: the receiver spins on
    /// that line, and would take it back between two writes.
    inline: InlinePayload,
}

impl Sender for ShmSender {
    #[inline(always)]
    fn reserve(&mut self, len: usize) -> Result<Option<&mut [u8]>> {
        if self.end.peer.failure.get().is_some() || self.end.peer_goodbye().was_said() {
            return Err(self.end.peer.ending());
        }
        self.reserved = self.producer.reserve(&self.end, len);
        Ok(match self.reserved {
            None => None,
            Some(slot) if slot.is_inline() => Some(&mut self.inline.0[..len]),
            // SAFETY: the slot stays reserved until `commit`, which ends this borrow.
            Some(slot) => Some(unsafe { self.end.memory.payload_mut(slot) }),
        })
    }

    #[inline(always)]
    fn commit(&mut self, header: &Header) -> Result<()> {
        let slot = self.reserved.take().expect("a slot is reserved before it is committed");
        // SAFETY: the slot is reserved, and is published only below.
        unsafe { self.end.memory.fill_cell(slot, header, &self.inline) };
        self.producer.publish(&self.end, slot);
        if (INLINE_PAYLOAD + 1..=CLAIMED_AHEAD).contains(&slot.len) {
            self.end.memory.claim_after(slot);
        }
        Ok(())
    }
}

struct ShmReceiver {
    end: End,
    consumer: Consumer,
    oldest: Option<Slot>,
}

impl Receiver for ShmReceiver {
    fn poll(&mut self) -> Result<bool> {
        let peer = &self.end.peer;
        // Read before the ring, so that news of a goodbye cannot overtake the last frame.
        let failure = peer.failure.get();
        if failure.is_some_and(|cause| !matches!(cause.kind(), TransportErrorKind::Left(_))) {
            return Err(peer.ending());
        }
        match self.consumer.poll(&self.end) {
            Found::Frame(slot) => {
                self.oldest = Some(slot);
                Ok(true)
            }
            Found::Nothing if failure.is_none() => Ok(false),
            Found::Nothing | Found::Goodbye => Err(peer.ending()),
            Found::Oversized(len) => Err(peer.fail_for_length(len)),
        }
    }

    fn frame(&self) -> Frame<'_> {
        let slot = self.oldest.expect("a frame is polled before it is read");
        // SAFETY: `poll` found the slot, and it is kept until `release`, which ends this borrow.
        unsafe { self.end.memory.frame(slot) }
    }

    fn release(&mut self) {
        if let Some(slot) = self.oldest.take() {
            self.consumer.release(&self.end, slot);
        }
    }
}
