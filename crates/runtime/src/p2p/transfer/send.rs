//! The stages of a send.

use std::num::NonZeroU32;

use allfold_device::{Area, Queue, Span};
use allfold_transport::mux::PeerLink;

use super::{BYTES_PER_POLL, Stage, Transfer};
use crate::{
    frames::{frame_len, memory, send_bytes},
    names::Names,
    outcome::Fault,
    p2p::{
        header::{
            DATA, EAGER, EAGER_BYTES, EAGER_CREDIT, MESSAGE_COST, MessageHeader, NAMES, REFERENCE,
            REQUEST_TO_SEND,
        },
        matcher::{Event, TagMatcher, Wait},
    },
    references::{self, LEAST_DEVICE_BYTES, LEAST_SINGLE_COPY_BYTES, Lender},
};

impl Transfer {
    /// No link is held yet, since a GPU may have to make a pool.
    pub(super) fn export(&mut self, queue: &mut dyn Queue) {
        if self.bytes() >= LEAST_DEVICE_BYTES || !queue.is_staged() {
            self.export = references::export(queue, self.bytes() >= LEAST_SINGLE_COPY_BYTES).map(Box::new);
        }
    }

    pub(super) fn announce(
        &mut self,
        matcher: &TagMatcher,
        link: &mut PeerLink,
        names: &Names,
    ) -> Result<(), Fault> {
        // Holding the link keeps other sends to this peer out, while the matcher is unlocked.
        let (peer, names, mut state) = (link.peer(), names.encode(), matcher.lock());
        if state.peer(peer).names_sent != names {
            let others_are_leaving = state.peer(peer).leaving > 0;
            drop(state);
            let header = MessageHeader { kind: NAMES, ..MessageHeader::default() };
            if others_are_leaving {
                return self.stall(matcher, link, Wait::Names);
            } else if !link.try_send(header.info(), &names[..names.len().min(link.max_payload())])? {
                return self.stall(matcher, link, Wait::Room);
            }
            state = matcher.lock();
            state.peer(peer).names_sent = names;
        }
        let cost = self.bytes() as u64 + MESSAGE_COST;
        let is_small = self.bytes() <= EAGER_BYTES.min(link.max_payload());
        if is_small && state.peer(peer).spent + cost > EAGER_CREDIT {
            drop(state);
            matcher.drain(link, &mut self.advanced)?;
            state = matcher.lock();
        }
        let receiver = state.peer(peer);
        if is_small && receiver.spent + cost <= EAGER_CREDIT {
            (receiver.spent, receiver.leaving) = (receiver.spent + cost, receiver.leaving + 1);
            self.stage = Stage::Sending(EAGER, self.id);
            return Ok(());
        }
        drop(state);
        if link.reserve(0)?.is_none() {
            return self.stall(matcher, link, Wait::Room);
        }
        let (lender, offer) = self.export.as_ref().and_then(|export| Lender::new(link, export, 0, 1)).unzip();
        if !link.try_send(self.header(REQUEST_TO_SEND, self.id).info(), &offer.unwrap_or_default())? {
            return self.stall(matcher, link, Wait::Room);
        }
        matcher.lock().announced(self.id, peer, self.tag);
        (self.stage, self.lender) = (Stage::Requested, lender.map(Box::new));
        Ok(())
    }

    /// Takes in the receiver's latest reply, if one has come, and gives the id of its receive.
    fn take_reply(&mut self, matcher: &TagMatcher, link: &mut PeerLink) -> Result<Option<u64>, Fault> {
        let drained = matcher.drain(link, &mut self.advanced);
        // A receiver may leave right after its last receipt.
        let Some(Event::Reply(reply)) = matcher.lock().take_event(self.id) else {
            return drained.map(|_| None);
        };
        if let Some(lender) = &mut self.lender {
            let receipt = u32::try_from(reply.count).ok().and_then(NonZeroU32::new);
            if !lender.hear(receipt.ok_or(Fault::Malformed(link.peer()))?)? {
                self.lender = None;
            }
        }
        self.advanced = true;
        Ok(Some(reply.tag))
    }

    pub(super) fn await_reply(&mut self, matcher: &TagMatcher, link: &mut PeerLink) -> Result<(), Fault> {
        match self.take_reply(matcher, link)? {
            Some(id) if self.stage == Stage::Requested => self.stage = Stage::Sending(DATA, id),
            _ if self.stage == Stage::Lent
                && self.lender.take_if(|lender| lender.has_released_all()).is_some() =>
            {
                self.stage = Stage::Done
            }
            _ => self.wait = Some(Wait::Frame(self.peer)),
        }
        Ok(())
    }

    /// Sends the next bytes, up to `limit`, by reference if it can. Tells how many found room.
    fn lend(
        &mut self,
        link: &mut PeerLink,
        queue: &mut dyn Queue,
        header: MessageHeader,
        limit: usize,
    ) -> Result<Option<usize>, Fault> {
        let Some(lender) = &mut self.lender else { return Ok(None) };
        let span = Span { area: Area::Input, offset: self.bytes_moved, len: limit };
        self.route = lender.route;
        if lender.has_pool() {
            let sizes = (limit, self.contents.element_bytes.into());
            return lender
                .lend_from_pool(queue, &mut self.outbox, sizes, |len| Span { len, ..span })
                .map(Some);
        }
        let send =
            |reference: &[u8]| link.try_send(MessageHeader { kind: REFERENCE, ..header }.info(), reference);
        Ok(lender.lend_in_place(queue, span, send)?.map(|is_sent| if is_sent { limit } else { 0 }))
    }

    pub(super) fn send_frames(
        &mut self,
        matcher: &TagMatcher,
        link: &mut PeerLink,
        queue: &mut dyn Queue,
        header: MessageHeader,
    ) -> Result<(), Fault> {
        let (info, bytes) = (header.info(), self.bytes());
        let mut is_full = bytes == 0 && !link.try_send(info, &[])?;
        let element_bytes = usize::from(self.contents.element_bytes);
        if self.lender.is_some() {
            self.take_reply(matcher, link)?;
        }
        let pause = bytes.min(self.bytes_moved + BYTES_PER_POLL);
        while self.bytes_moved < pause && !self.outbox.is_full() && !is_full {
            let left = bytes - self.bytes_moved;
            let mut len = frame_len(link, left, element_bytes)?;
            let span = Span { area: Area::Input, offset: self.bytes_moved, len };
            if self.lender.is_some()
                && let Some(lent) =
                    self.lend(link, queue, header, left.min(BYTES_PER_POLL / element_bytes * element_bytes))?
            {
                (len, is_full) = (lent, lent == 0);
            } else if queue.is_staged() {
                self.outbox.push(queue, Some(span))?;
            } else {
                is_full = !send_bytes(link, info, memory(queue, span)?)?;
            }
            if !is_full {
                self.bytes_moved += len;
                self.advanced = true;
            }
        }
        while self.outbox.deliver(queue, &mut self.device_busy, |is_reference, payload| {
            let kind = if is_reference { REFERENCE } else { header.kind };
            Ok(link.try_send(MessageHeader { kind, ..header }.info(), payload)?)
        })? {
            self.advanced = true;
        }
        if is_full && self.outbox.is_empty() && self.lender.as_ref().is_some_and(|lender| lender.has_pool()) {
            // Only a receipt frees a slot, and those that wait for room must not wait behind that.
            return self.stall(matcher, link, |peer| Wait::Frame(Some(peer)));
        } else if is_full || !self.outbox.is_empty() {
            return self.stall(matcher, link, Wait::Room);
        } else if self.bytes_moved < bytes {
            return matcher.drain(link, &mut self.advanced).map(drop);
        }
        if header.kind == EAGER {
            let mut state = matcher.lock();
            state.peer(link.peer()).leaving -= 1;
            state.announced(self.id, link.peer(), self.tag);
        }
        self.stage = if self.lender.is_some() { Stage::Lent } else { Stage::Done };
        Ok(())
    }
}
