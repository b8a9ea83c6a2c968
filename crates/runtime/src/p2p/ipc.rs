//! A long message from device to device, in pieces that pass through the slots of the sender's pool.
//!
//! The request to send carries the pool's IPC handle. Both ends cut the message alike, so each tells the
//! other how many pieces its device has copied. The receiver's first count, zero, is its clear to send.

use std::collections::VecDeque;

use allfold_device::{Area, Operand, Queue, Span};
use allfold_transport::mux::Mux;

use super::{MessageHeader, PIECES_READ, PIECES_WRITTEN, TagMatcher};
use crate::executor::{Fault, sharing};

/// Long enough to hide a launch, and short enough for the two devices to overlap.
const PIECE_BYTES: usize = 4 << 20;

pub(super) struct IpcTransfer {
    pool: Span,
    is_send: bool,
    peer: usize,
    /// The sender's name for the message.
    id: u64,
    bytes: usize,
    piece_bytes: usize,
    enqueued: usize,
    /// The marks of the pieces that this rank's device has yet to copy.
    in_flight: VecDeque<u64>,
    told: Option<usize>,
}

impl IpcTransfer {
    /// One end of message `id`, of `bytes` in elements of `element_bytes`.
    pub fn new(
        pool: Span,
        is_send: bool,
        (peer, id): (usize, u64),
        bytes: usize,
        element_bytes: usize,
    ) -> Self {
        let piece_bytes = PIECE_BYTES.min(pool.len) / element_bytes * element_bytes;
        let told = is_send.then_some(0);
        Self { pool, is_send, peer, id, bytes, piece_bytes, enqueued: 0, in_flight: VecDeque::new(), told }
    }

    /// Does what can be done without waiting, and tells whether the message has passed.
    pub fn poll(
        &mut self,
        matcher: &mut TagMatcher,
        mux: &mut Mux,
        queue: &mut dyn Queue,
        (advanced, device_busy): (&mut bool, &mut bool),
    ) -> Result<bool, Fault> {
        let (pieces, slots) = (self.bytes.div_ceil(self.piece_bytes), self.pool.len / self.piece_bytes);
        let (ours, theirs) =
            if self.is_send { (PIECES_WRITTEN, PIECES_READ) } else { (PIECES_READ, PIECES_WRITTEN) };
        let key = (self.peer, self.id, theirs);
        let sorted = matcher.sort(mux, self.peer, advanced);
        let heard = matcher.pieces.get(&key).map_or(0, |&count| count.min(pieces as u64) as usize);
        // A receiver may leave right after its last count.
        if heard < pieces {
            sorted?;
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
        let header =
            MessageHeader { kind: ours, id: self.id, count: copied as u64, ..MessageHeader::default() };
        if self.told != Some(copied) && mux.try_send(matcher.stream, self.peer, header.info(), &[])? {
            (self.told, *advanced) = (Some(copied), true);
        }
        let has_passed = self.told == Some(pieces) && heard == pieces;
        if has_passed {
            sharing(queue)?.set_lent(false);
            matcher.pieces.remove(&key);
        }
        Ok(has_passed)
    }
}
