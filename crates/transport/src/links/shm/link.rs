//! A pair of rings as a [`Link`].

#![allow(unsafe_code)]

use std::sync::{Arc, atomic::AtomicU64};

use super::{
    PeerMemory,
    layout::Layout,
    ring::{Consumer, Found, INLINE_PAYLOAD, Producer, Progress, Shape, Shared, Slot},
    segment::{InlinePayload, RingMemory, Segment},
};
use crate::{
    Frame, Header, Leases, Link, Receiver, Result, Sender, TransportError, TransportErrorKind,
    doorbell::Futex, links::TerminalError,
};

/// After a frame of up to this size, the sender fetches the lines for another like it. That takes
/// them back from the receiver's cache while the sender would only be waiting.
const CLAIMED_AHEAD: usize = 2 << 10;

/// The unsafe blocks below rely on each ring having one producer and one consumer.
pub fn open(peer: usize, layout: Layout, inbound: Segment, theirs: PeerMemory, error: TerminalError) -> Link {
    let (peer_doorbell, outbound) = (Arc::new(theirs.doorbell), theirs.ring);
    let end = |segment: Segment| End {
        memory: RingMemory::new(segment, layout),
        peer_doorbell: peer_doorbell.clone(),
        error: error.clone(),
    };
    let sender = ShmSender {
        end: end(outbound),
        producer: Producer::default(),
        reserved: None,
        inline: Default::default(),
    };
    let receiver = ShmReceiver { peer, end: end(inbound), consumer: Consumer::default(), oldest: None };
    Link::new(sender, receiver, layout.shape.max_payload as usize)
}

struct End {
    memory: RingMemory,
    peer_doorbell: Arc<Segment>,
    error: TerminalError,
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
    fn ring_peer(&self) {
        self.peer_doorbell.ring();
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
        if let Some(error) = self.end.error.get() {
            return Err(copy(error));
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

    fn leases(&self) -> Option<Leases> {
        Some(self.end.memory.leases())
    }
}

struct ShmReceiver {
    peer: usize,
    end: End,
    consumer: Consumer,
    oldest: Option<Slot>,
}

impl Receiver for ShmReceiver {
    fn poll(&mut self) -> Result<bool> {
        // Read before the ring, so that a goodbye cannot overtake the last frame.
        let ending = self.end.error.get();
        if let Some(lost) = ending.filter(|error| !matches!(error.kind(), TransportErrorKind::Left(_))) {
            return Err(copy(lost));
        }
        match self.consumer.poll(&self.end) {
            Found::Frame(slot) => {
                self.oldest = Some(slot);
                Ok(true)
            }
            Found::Nothing => ending.map_or(Ok(false), |left| Err(copy(left))),
            Found::Oversized(len) => Err(self.fail_for_length(len)),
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

    fn leases(&self) -> Option<Leases> {
        Some(self.end.memory.leases())
    }
}

impl ShmReceiver {
    #[cold]
    fn fail_for_length(&self, len: u32) -> TransportError {
        let message = format!("rank {} sent a frame of {len} bytes, more than its link carries", self.peer);
        copy(self.end.error.get_or_init(|| TransportError::new(TransportErrorKind::Lost(self.peer), message)))
    }
}

/// Keeps the allocation out of the paths of small calls.
#[cold]
fn copy(error: &TransportError) -> TransportError {
    error.clone()
}
