//! The sending end of references.

use std::num::NonZeroU32;

use allfold_device::{Export, Operand, Queue, Route, Span};
use allfold_transport::{Lease, mux::PeerLink};

use super::{ACCEPTED, REFUSED, Reference, sharing};
use crate::{frames::Outbox, outcome::Fault};

/// Enough for two lanes to have two rounds each in a pool.
const SLOTS: usize = 4;
const SLOT_ALIGNMENT: usize = 256;
/// Bytes start as far into their slot as their source is past a multiple of this. The borrower's
/// buffer is likely to be aligned as the lender's, and then its kernel can use wide accesses.
const WIDEST_ACCESS: usize = 16;

/// What one call lends one peer. Dropping it ends the lease.
pub(crate) struct Lender {
    pub route: Route,
    peer: usize,
    _lease: Lease,
    /// The first of the peer's slots in the pool, if the device has one.
    slot: Option<Span>,
    /// How many references have been made, and how many of them released.
    lent: u32,
    released: u32,
}

impl Lender {
    /// A lender and its offer, unless `link` allows none. The link has room for a frame, and its peer
    /// is the `reader`th of the `readers` that share the export's pool.
    pub fn new(link: &PeerLink, export: &Export, reader: usize, readers: usize) -> Option<(Self, Vec<u8>)> {
        let lease = link.own_leases()?.take()?;
        let offer = [&lease.id().to_le_bytes(), &export.handle[..]].concat();
        let slot = export.pool.map(|pool| {
            let len = pool.len / readers / SLOTS / SLOT_ALIGNMENT * SLOT_ALIGNMENT;
            Span { offset: pool.offset + reader * SLOTS * len, len, ..pool }
        });
        let lender =
            Self { route: export.route, peer: link.peer(), _lease: lease, slot, lent: 0, released: 0 };
        (offer.len() <= link.max_payload()).then_some((lender, offer))
    }

    /// Takes a receipt in, and tells whether the offer was accepted.
    pub fn hear(&mut self, receipt: NonZeroU32) -> Result<bool, Fault> {
        match receipt.get().checked_sub(ACCEPTED) {
            Some(released) if (self.released..=self.lent).contains(&released) => self.released = released,
            None if self.lent == 0 => {}
            _ => return Err(Fault::Malformed(self.peer)),
        }
        Ok(receipt.get() != REFUSED)
    }

    /// Whether bytes are copied to a pool, which frees their source at once.
    pub fn has_pool(&self) -> bool {
        self.slot.is_some()
    }

    /// How many references have been made.
    pub fn lent(&self) -> u32 {
        self.lent
    }

    /// Whether the first `count` references have been released.
    pub fn has_released(&self, count: u32) -> bool {
        self.released >= count
    }

    pub fn has_released_all(&self) -> bool {
        self.has_released(self.lent)
    }

    /// Has `send` send a reference to `span`, and tells whether that found room. Gives `None` if the
    /// span lies outside what was exported.
    pub fn lend_in_place(
        &mut self,
        queue: &mut dyn Queue,
        span: Span,
        send: impl FnOnce(&[u8]) -> allfold_transport::Result<bool>,
    ) -> Result<Option<bool>, Fault> {
        let Some(offset) = sharing(queue)?.locate(span, self.route) else { return Ok(None) };
        let reference: Reference = [offset, span.len as u64];
        let is_sent = send(bytemuck::bytes_of(&reference))?;
        self.lent += u32::from(is_sent);
        Ok(Some(is_sent))
    }

    /// Copies some of `bytes_left` to a slot, if one is free, and tells how many. The reference waits in
    /// `outbox`. `next_span` gives the message's next contiguous bytes, up to a limit.
    pub fn lend_from_pool(
        &mut self,
        queue: &mut dyn Queue,
        outbox: &mut Outbox,
        (bytes_left, element_bytes): (usize, usize),
        mut next_span: impl FnMut(usize) -> Span,
    ) -> Result<usize, Fault> {
        let is_free = ((self.lent - self.released) as usize) < SLOTS && !outbox.is_full();
        let Some(slot) = self.slot.filter(|_| is_free) else { return Ok(0) };
        let len = bytes_left.min(slot.len.saturating_sub(WIDEST_ACCESS) / element_bytes * element_bytes);
        if len == 0 {
            return Err(Fault::ElementTooLarge(self.peer));
        }
        let (mut start, mut filled) = (slot.offset + self.lent as usize % SLOTS * slot.len, 0);
        while filled < len {
            let from = next_span(len - filled);
            if filled == 0 {
                start += from.offset % WIDEST_ACCESS;
            }
            queue.copy(Span { offset: start + filled, len: from.len, ..slot }, Operand::Local(from))?;
            filled += from.len;
        }
        outbox.push_reference(sharing(queue)?.mark()?, [start as u64, len as u64]);
        self.lent += 1;
        Ok(len)
    }
}
