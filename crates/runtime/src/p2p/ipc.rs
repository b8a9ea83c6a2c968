//! A long message from device to device, in pieces that pass through the slots of the sender's pool.
//!
//! The request to send carries the pool's IPC handle. Both ends cut the message alike, so each tells the
//! other how many pieces its device has copied. The receiver's first count, zero, is its clear to send.

use std::collections::VecDeque;

use allfold_device::{Area, Operand, Queue, Span};
use allfold_transport::mux::PeerLink;

use super::{
    header::{MessageHeader, PIECES},
    matcher::{Event, TagMatcher},
};
use crate::{frames::sharing, outcome::Fault};

/// Long enough to hide a launch, and short enough for the two devices to overlap.
const PIECE_BYTES: usize = 4 << 20;

pub(super) struct IpcTransfer {
    pool: Span,
    is_send: bool,
    /// The requests at this end and at the other.
    id: u64,
    peer_id: u64,
    bytes: usize,
    piece_bytes: usize,
    enqueued: usize,
    /// The marks of the pieces that this rank's device has yet to copy.
    in_flight: VecDeque<u64>,
    told: Option<usize>,
    heard: u64,
}

impl IpcTransfer {
    /// One end of a message of `bytes` in elements of `element_bytes`.
    pub fn new(
        pool: Span,
        is_send: bool,
        (id, peer_id): (u64, u64),
        bytes: usize,
        element_bytes: usize,
    ) -> Self {
        let piece_bytes = PIECE_BYTES.min(pool.len) / element_bytes * element_bytes;
        let told = is_send.then_some(0);
        Self {
            pool,
            is_send,
            id,
            peer_id,
            bytes,
            heard: 0,
            piece_bytes,
            enqueued: 0,
            in_flight: VecDeque::new(),
            told,
        }
    }

    /// Does what can be done without waiting, and tells whether the message has passed.
    pub fn poll(
        &mut self,
        matcher: &TagMatcher,
        link: &mut PeerLink,
        queue: &mut dyn Queue,
        (advanced, device_busy): (&mut bool, &mut bool),
    ) -> Result<bool, Fault> {
        let (pieces, slots) = (self.bytes.div_ceil(self.piece_bytes), self.pool.len / self.piece_bytes);
        let drained = matcher.drain(link, advanced);
        if let Some(Event::Reply(header)) = matcher.lock().take_event(self.id) {
            self.heard = header.count;
        }
        let heard = self.heard.min(pieces as u64) as usize;
        // A receiver may leave right after its last count.
        if heard < pieces {
            drained?;
        }

        while self.enqueued < pieces.min(if self.is_send { heard + slots } else { heard }) {
            let offset = self.enqueued * self.piece_bytes;
            let len = self.piece_bytes.min(self.bytes - offset);
            let slot = Span { offset: self.enqueued % slots * self.piece_bytes, len, ..self.pool };
            if self.is_send {
                sharing(queue)?.set_lent(true);
                queue.copy(slot, Operand::Local(Span { area: Area::Input, offset, len }))?;
            } else {
                queue.copy(Span { area: Area::Output(0), offset, len }, Operand::Local(slot))?;
            }
            self.in_flight.push_back(sharing(queue)?.mark()?);
            self.enqueued += 1;
            *advanced = true;
        }
        while let Some(&mark) = self.in_flight.front()
            && sharing(queue)?.has_passed(mark)?
        {
            self.in_flight.pop_front();
        }
        *device_busy |= !self.in_flight.is_empty();

        let copied = self.enqueued - self.in_flight.len();
        let header = MessageHeader {
            kind: PIECES,
            id: self.peer_id,
            tag: self.id,
            count: copied as u64,
            ..MessageHeader::default()
        };
        if self.told != Some(copied) && link.try_send(header.info(), &[])? {
            (self.told, *advanced) = (Some(copied), true);
        }
        let has_passed = self.told == Some(pieces) && heard == pieces;
        if has_passed {
            sharing(queue)?.set_lent(false);
        }
        Ok(has_passed)
    }
}
