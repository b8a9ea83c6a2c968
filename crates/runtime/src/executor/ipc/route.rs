//! The way to and from one peer: through each other's pools, or staged through the link.
//!
//! On an IPC route the sender copies a *piece* into a slot of its pool. Once the device has done
//! that, a note tells the receiver where. The receiver's device reads the piece in place, and once
//! it has, an empty frame frees the slot. So no device ever waits for a peer.

use std::collections::VecDeque;

use allfold_device::{Operand, Queue, Sharing, Span};

use super::wire::Wire;
use crate::{
    frames::{Outbox, frame_len, sharing},
    outcome::Fault,
    signature::DATA,
};

/// Enough for copying, telling and reading to overlap.
const SLOTS: usize = 4;
const SLOT_ALIGNMENT: usize = 256;
/// A piece starts as far into its slot as its source is past a multiple of this. The receiver's
/// buffer is likely to be aligned as the sender's, and then its kernel can use wide accesses.
const WIDEST_ACCESS: usize = 16;

/// The offset and the length of a piece.
type Note = [u64; 2];

#[derive(Default)]
pub(super) struct Route {
    /// The index of the next message in each direction, within the segment.
    pub next_send: usize,
    pub next_receive: usize,
    /// How many of the handshake's two frames have gone, and have come.
    handshakes_sent: u8,
    handshakes_received: u8,
    /// The peer's pool. After the handshake, only if the peer can read this rank's too.
    their_pool: Option<Span>,
    first_slot: Option<Span>,
    slots_filled: usize,
    slots_freed: usize,
    /// Pieces for the peer, each with the mark after which it is in its slot.
    unannounced: VecDeque<(u64, Note)>,
    arrived: VecDeque<Span>,
    /// For each piece that has been used, the mark after which the device has read it.
    unfreed: VecDeque<u64>,
    /// How much of the oldest piece or frame has been used.
    used: usize,
    outbox: Outbox,
}

impl Route {
    /// A run that finished has left the queues empty, and after any other the group is dead.
    pub fn reset(&mut self) {
        (self.handshakes_sent, self.handshakes_received, self.their_pool, self.first_slot) =
            (0, 0, None, None);
        (self.slots_filled, self.slots_freed) = (0, 0);
    }

    pub fn is_ipc(&self) -> bool {
        self.their_pool.is_some()
    }

    /// Each side sends its IPC handle, then whether the other's opened. Tells whether that is over.
    pub fn shake_hands(
        &mut self,
        wire: &mut Wire,
        partner: usize,
        device: &mut dyn Sharing,
    ) -> Result<bool, Fault> {
        if self.handshakes_sent == 0 {
            let limit = wire.link(partner)?.max_payload();
            let handle = device.export().map(|(_, handle)| handle).filter(|handle| handle.len() <= limit);
            self.handshakes_sent += u8::from(wire.send(partner, DATA, handle.unwrap_or_default())?);
        }
        if self.handshakes_received == 0 && wire.peek(partner)?.is_some() {
            self.their_pool = device.import(wire.payload(partner));
            wire.release(partner);
            self.handshakes_received = 1;
        }
        if (self.handshakes_sent, self.handshakes_received) == (1, 1) {
            self.handshakes_sent += u8::from(wire.send(partner, DATA, &[self.is_ipc().into()])?);
        }
        if (self.handshakes_sent, self.handshakes_received) == (2, 1) && wire.peek(partner)?.is_some() {
            self.their_pool = self.their_pool.filter(|_| wire.payload(partner) == [1]);
            wire.release(partner);
            self.handshakes_received = 2;
        }
        Ok(self.handshakes_received == 2)
    }

    /// Cuts this route's slots from the start of `share`, and tells how much of it they take.
    pub fn take_slots(&mut self, share: Span) -> usize {
        let len = share.len / SLOTS / SLOT_ALIGNMENT * SLOT_ALIGNMENT;
        self.first_slot = Some(Span { len, ..share });
        SLOTS * len
    }

    /// Sends some of `bytes_left` if there is room, and tells how many. `next_span` gives the
    /// message's next contiguous bytes, up to a limit.
    pub fn send(
        &mut self,
        wire: &mut Wire,
        partner: usize,
        queue: &mut dyn Queue,
        bytes_left: usize,
        mut next_span: impl FnMut(usize) -> Span,
    ) -> Result<usize, Fault> {
        let (peer, element_bytes) = (wire.peer(partner), wire.run.program.element_bytes);
        let Some(slot) = self.first_slot else {
            if self.outbox.is_full() {
                return Ok(0);
            }
            let span = next_span(frame_len(wire.link(partner)?, bytes_left, element_bytes)?);
            self.outbox.push(queue, Some(span))?;
            return Ok(span.len);
        };
        if self.slots_filled - self.slots_freed == SLOTS {
            return Ok(0);
        }
        let len = bytes_left.min(slot.len.saturating_sub(WIDEST_ACCESS) / element_bytes * element_bytes);
        if len == 0 {
            return Err(Fault::ElementTooLarge(peer));
        }
        let (mut start, mut filled) = (slot.offset + self.slots_filled % SLOTS * slot.len, 0);
        while filled < len {
            let from = next_span(len - filled);
            if filled == 0 {
                start += from.offset % WIDEST_ACCESS;
            }
            queue.copy(Span { offset: start + filled, len: from.len, ..slot }, Operand::Local(from))?;
            filled += from.len;
        }
        self.unannounced.push_back((sharing(queue)?.mark()?, [start as u64, len as u64]));
        self.slots_filled += 1;
        Ok(len)
    }

    /// How many bytes are left of the oldest piece or frame from the peer, if there is one.
    pub fn bytes_arrived(&mut self, wire: &mut Wire, partner: usize) -> Result<Option<usize>, Fault> {
        let len = if self.is_ipc() {
            while self.arrived.is_empty() && self.read_note(wire, partner)? {}
            self.arrived.front().map(|piece| piece.len)
        } else {
            wire.peek(partner)?.map(|_| wire.payload(partner).len())
        };
        if len.is_some_and(|len| len == 0 || !len.is_multiple_of(wire.run.program.element_bytes)) {
            return Err(Fault::Malformed(wire.peer(partner)));
        }
        Ok(len.map(|len| len - self.used))
    }

    /// The next `len` of the bytes that have arrived.
    pub fn operand<'a>(&self, wire: &'a Wire, partner: usize, len: usize) -> Operand<'a> {
        match self.arrived.front() {
            Some(&piece) => Operand::Local(Span { offset: piece.offset + self.used, len, ..piece }),
            None => Operand::Remote(&wire.payload(partner)[self.used..][..len]),
        }
    }

    /// Notes that the work on that operand has been enqueued.
    pub fn consume(
        &mut self,
        wire: &mut Wire,
        partner: usize,
        queue: &mut dyn Queue,
        len: usize,
    ) -> Result<(), Fault> {
        self.used += len;
        if self.arrived.pop_front_if(|piece| piece.len == self.used).is_some() {
            self.unfreed.push_back(sharing(queue)?.mark()?);
            self.used = 0;
        } else if !self.is_ipc() && wire.payload(partner).len() == self.used {
            wire.release(partner);
            self.used = 0;
        }
        Ok(())
    }

    /// Tells the peer what the device has completed, and hears which slots are free. Tells whether
    /// nothing is outstanding.
    pub fn settle(&mut self, wire: &mut Wire, partner: usize, queue: &mut dyn Queue) -> Result<bool, Fault> {
        let (info, mut device_busy) = (wire.info(partner, DATA), false);
        while !self.outbox.is_empty()
            && self.outbox.deliver(wire.link(partner)?, queue, info, &mut device_busy)?
        {
            wire.advanced = true;
        }
        wire.device_busy |= device_busy;
        let device = sharing(queue)?;
        let mut tell_after = |mark, payload: &[u8]| {
            let has_passed = device.has_passed(mark)?;
            wire.device_busy |= !has_passed;
            Ok::<_, Fault>(has_passed && wire.send(partner, DATA, payload)?)
        };
        while let Some((mark, note)) = self.unannounced.front()
            && tell_after(*mark, bytemuck::bytes_of(note))?
        {
            self.unannounced.pop_front();
        }
        while let Some(&mark) = self.unfreed.front()
            && tell_after(mark, &[])?
        {
            self.unfreed.pop_front();
        }
        // A peer that owes nothing may have left, so its link is read only while it does.
        while self.slots_lent() > 0 && self.read_note(wire, partner)? {}
        Ok(self.outbox.is_empty() && self.unfreed.is_empty() && self.slots_freed == self.slots_filled)
    }

    /// The slots that the peer has been told of, and has not freed.
    fn slots_lent(&self) -> usize {
        self.slots_filled - self.slots_freed - self.unannounced.len()
    }

    /// Takes the next frame of an IPC route, and tells whether there was one.
    fn read_note(&mut self, wire: &mut Wire, partner: usize) -> Result<bool, Fault> {
        let (Some(pool), Some(_)) = (self.their_pool, wire.peek(partner)?) else { return Ok(false) };
        let payload = wire.payload(partner);
        match bytemuck::try_pod_read_unaligned::<Note>(payload) {
            Ok([offset, len])
                if offset.saturating_add(len) <= pool.len as u64 && self.arrived.len() < SLOTS =>
            {
                self.arrived.push_back(Span { offset: offset as usize, len: len as usize, ..pool });
            }
            _ if payload.is_empty() && self.slots_lent() > 0 => self.slots_freed += 1,
            _ => return Err(Fault::Malformed(wire.peer(partner))),
        }
        wire.release(partner);
        Ok(true)
    }
}
