//! The stages of a receive.

use allfold_device::{Area, Operand, Queue, Span};
use allfold_transport::{TransportErrorKind, mux::PeerLink};

use super::{BYTES_PER_POLL, Stage, Transfer, TransferFault};
use crate::{
    frames::lock,
    names::{self, Names},
    outcome::Fault,
    p2p::{
        header::{
            CLEAR_TO_SEND, CREDIT, EAGER_CREDIT, MESSAGE_COST, MessageHeader, REFERENCE, REQUEST_TO_SEND,
        },
        matcher::{Arrival, Event, TagMatcher, Wait},
    },
    references::{Borrower, Offer},
};

impl Transfer {
    pub(super) fn await_match(
        &mut self,
        matcher: &TagMatcher,
        members: &[usize],
    ) -> Result<(), TransferFault> {
        let drained = match self.peer {
            Some(_) => {
                self.with_link(matcher, |this, link| matcher.drain(link, &mut this.advanced).map(drop))
            }
            None => self.drain_all(matcher, members),
        };
        // A message that has come is good, whatever happened to its link afterwards.
        match matcher.lock().take_event(self.id) {
            Some(Event::Matched(arrival)) => (self.stage, self.arrival) = (Stage::Matched, Some(arrival)),
            Some(Event::Cancelled) => return Err(TransferFault::Cancelled),
            _ => self.wait = drained.map(|()| Some(Wait::Frame(self.peer)))?,
        }
        Ok(())
    }

    fn drain_all(&mut self, matcher: &TagMatcher, members: &[usize]) -> Result<(), Fault> {
        let mut outcome = Ok(());
        for &peer in members.iter().filter(|&&peer| matcher.stream.may_hear_from(peer)) {
            match lock(&matcher.stream.to(peer))
                .and_then(|mut link| matcher.drain(&mut link, &mut self.advanced))
            {
                Err(Fault::Transport(error)) if matches!(error.kind(), TransportErrorKind::Left(_)) => {}
                Err(fault) => outcome = Err(fault),
                Ok(_) => {}
            }
        }
        outcome
    }

    pub(super) fn collect(
        &mut self,
        matcher: &TagMatcher,
        names: &Names,
        queue: &mut dyn Queue,
    ) -> Result<(), TransferFault> {
        if !queue.has_room()? {
            self.device_busy = true;
            return Ok(());
        }
        let Arrival { peer, header, payload, names: their_names, leases } =
            self.arrival.take().expect("the stage has one");
        self.peer = Some(peer);
        let their_names = their_names.as_deref().unwrap_or_default();
        let their_label = names::decode(their_names).0;
        if header.contents() != self.contents || their_label.hash != names.label_hash() {
            return Err(TransferFault::Contents(peer, header.contents(), their_label));
        }
        if !their_names.is_empty() {
            names.compare_types(peer, their_names);
        }
        if header.kind == REQUEST_TO_SEND {
            let (bytes, has_offer) = (self.bytes(), !payload.is_empty());
            let open =
                || Box::new(Borrower::new(peer, bytes, Offer { payload, leases }, queue, &matcher.imports));
            (self.stage, self.borrower) = (Stage::Clearing(header.id), has_offer.then(open));
            return Ok(());
        }
        if payload.len() != self.bytes() {
            return Err(Fault::Malformed(peer).into());
        }
        self.store(queue, &payload)?;
        self.stage = Stage::Done;

        let mut state = matcher.lock();
        state.recycle(payload);
        let sender = state.peer(peer);
        sender.owed += self.bytes() as u64 + MESSAGE_COST;
        if sender.owed >= EAGER_CREDIT / 4 {
            let credit = MessageHeader {
                kind: CREDIT,
                count: std::mem::take(&mut sender.owed),
                ..MessageHeader::default()
            };
            drop(state);
            // If credit cannot go now, the peer only uses requests to send for a while.
            let sent =
                lock(&matcher.stream.to(peer)).and_then(|mut link| Ok(link.try_send(credit.info(), &[])?));
            if !matches!(sent, Ok(true)) {
                matcher.lock().peer(peer).owed += credit.count;
            }
        }
        Ok(())
    }

    pub(super) fn clear(
        &mut self,
        matcher: &TagMatcher,
        link: &mut PeerLink,
        queue: &mut dyn Queue,
        id: u64,
    ) -> Result<(), Fault> {
        if !self.reply(link, queue, id)? {
            return self.stall(matcher, link, Wait::Room);
        }
        self.stage = Stage::Receiving(id);
        Ok(())
    }

    /// Sends the send with `id` its clear to send, or a later receipt if one is due. Tells whether one went.
    fn reply(&mut self, link: &mut PeerLink, queue: &mut dyn Queue, id: u64) -> Result<bool, Fault> {
        let tag = self.id;
        let mut send = |count| {
            let header = MessageHeader { kind: CLEAR_TO_SEND, id, tag, count, ..MessageHeader::default() };
            Ok(link.try_send(header.info(), &[])?)
        };
        match &mut self.borrower {
            Some(borrower) => borrower.send_receipt(queue, |receipt| send(receipt.get().into())),
            None => send(0),
        }
    }

    pub(super) fn receive_frames(
        &mut self,
        matcher: &TagMatcher,
        link: &mut PeerLink,
        queue: &mut dyn Queue,
        send_id: u64,
    ) -> Result<(), Fault> {
        let pause = self.bytes_moved + BYTES_PER_POLL;
        // An empty message has one frame too, so that its receiver cannot leave before its sender is done.
        let mut has_all = self.bytes_moved > 0 && self.bytes_moved == self.bytes();
        while !has_all && self.bytes_moved < pause {
            let Some(header) =
                matcher.drain(link, &mut self.advanced)?.filter(|header| { header.id } == self.id)
            else {
                self.wait = Some(Wait::Frame(self.peer));
                break;
            };
            if !queue.has_room()? {
                self.device_busy = true;
                break;
            }
            self.take_frame(link, queue, header.kind == REFERENCE)?;
            (self.advanced, has_all) = (true, self.bytes_moved == self.bytes());
        }
        if self.borrower.is_some() {
            self.advanced |= self.reply(link, queue, send_id)?;
        }
        match &self.borrower {
            Some(borrower) if borrower.is_reading() => self.device_busy = true,
            Some(borrower) if !borrower.is_settled() => self.stall(matcher, link, Wait::Room)?,
            _ if has_all => self.stage = Stage::Done,
            _ => {}
        }
        Ok(())
    }

    fn take_frame(
        &mut self,
        link: &mut PeerLink,
        queue: &mut dyn Queue,
        is_reference: bool,
    ) -> Result<(), Fault> {
        let (payload, left) = (link.payload(), self.bytes() - self.bytes_moved);
        let len = match &mut self.borrower {
            Some(borrower) if is_reference => borrower.take(payload)?,
            None if is_reference => return Err(Fault::Malformed(link.peer())),
            _ => payload.len(),
        };
        if len > left || !len.is_multiple_of(self.contents.element_bytes.into()) {
            return Err(Fault::Malformed(link.peer()));
        }
        match &mut self.borrower {
            Some(borrower) if len > 0 => {
                let to = Span { area: Area::Output(0), offset: self.bytes_moved, len };
                borrower.copy(queue, to, (!is_reference).then_some(payload), 0)?;
                if is_reference {
                    borrower.finish(queue)?;
                }
                (self.bytes_moved, self.route) = (self.bytes_moved + len, borrower.route());
            }
            _ => self.store(queue, payload)?,
        }
        link.release(payload.len());
        Ok(())
    }

    fn store(&mut self, queue: &mut dyn Queue, payload: &[u8]) -> Result<(), Fault> {
        if !payload.is_empty() {
            let to = Span { area: Area::Output(0), offset: self.bytes_moved, len: payload.len() };
            queue.copy(to, Operand::Remote(payload))?;
        }
        self.bytes_moved += payload.len();
        Ok(())
    }
}
