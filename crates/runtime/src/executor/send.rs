//! From the device's memory into links.

use allfold_device::{BULK_BYTES, Queue, Span};
use allfold_transport::mux::PeerLink;

use super::{
    Executor, Run,
    lane::{Cursor, Lane},
    lending::check_leases,
    steps::{Extent, MessageRef, SendStep},
};
use crate::{
    frames::{frame_len, memory, send_pieces},
    outcome::Fault,
    signature::{DATA, REFERENCE},
};

/// The system copies less than 2 GiB at once, and a call's deadline is checked only between copies.
const LONGEST_REFERENCE: usize = 64 << 20;

impl Executor {
    /// Advances the sends of `lane`'s round.
    #[inline]
    pub(super) fn send_all(&mut self, run: &Run, queue: &mut dyn Queue, lane: usize) -> Result<(), Fault> {
        let state = self.lanes[lane];
        if state.open_sends == 0 {
            return Ok(());
        }
        let first_cursor = lane * run.program.widest_round;
        for (cursor, send) in (first_cursor..).zip(&run.program.rounds[state.round].sends) {
            let partner = send.message.partner;
            if self.cursors[cursor].done {
                continue;
            } else if self.cursors[cursor].awaited.is_none() {
                if !(self.may_send(run, &state, send.message)
                    && self.send(run, queue, &state, send, cursor)?)
                {
                    continue;
                }
                self.partners[partner].next_send += 1;
                self.advanced = true;
            }
            if let Some(lender) = &self.partners[partner].lender
                && send.is_overwritten
                && !lender.has_pool()
                && !lender.has_released(*self.cursors[cursor].awaited.get_or_insert(lender.lent()))
            {
                continue;
            }
            self.cursors[cursor].done = true;
            self.lanes[lane].open_sends -= 1;
            self.advanced = true;
        }
        Ok(())
    }

    /// Whether `message` is the next for its partner.
    #[inline]
    pub(super) fn may_send(&self, run: &Run, lane: &Lane, message: MessageRef) -> bool {
        let sequence = lane.sequence(run.program, message, run.program.partners[message.partner].sends);
        let partner = &self.partners[message.partner];
        partner.next_send == sequence && !partner.awaits_answer && self.probe != Some(message.partner)
    }

    /// Sends as much of a message as fits, and tells whether that was the rest.
    #[inline]
    fn send(
        &mut self,
        run: &Run,
        queue: &mut dyn Queue,
        lane: &Lane,
        send: &SendStep,
        cursor: usize,
    ) -> Result<bool, Fault> {
        let partner = send.message.partner;
        // An empty message is a signal, which only the first segment needs.
        if self.cursors[cursor].bytes_left == 0 && lane.segment > 0 {
            return Ok(true);
        }
        let link = &mut *run.lock(partner)?;
        loop {
            let mut source = Source { run, lane, extents: &send.from, cursor: self.cursors[cursor] };
            let sent = if source.cursor.bytes_left > 0 && self.partners[partner].lender.is_some() {
                self.lend(link, queue, partner, &mut source)?
            } else {
                self.send_frame(link, queue, partner, &mut source)?
            };
            let Some(len) = sent else { return Ok(false) };
            self.cursors[cursor] = source.cursor;
            self.counters.bytes_sent += len as u64;
            self.advanced = true;
            if source.cursor.bytes_left == 0 {
                return Ok(true);
            }
        }
    }

    /// Sends the next bytes of `source` if there is room, and tells how many.
    #[inline]
    fn send_frame(
        &mut self,
        link: &mut PeerLink,
        queue: &mut dyn Queue,
        partner: usize,
        source: &mut Source,
    ) -> Result<Option<usize>, Fault> {
        let len = frame_len(link, source.cursor.bytes_left, source.lane.element_bytes)?;
        if self.staged {
            let outbox = &mut self.partners[partner].outbox;
            if outbox.is_full() {
                return Ok(None);
            }
            let span = (len > 0).then(|| source.take(len));
            outbox.push(queue, span)?;
            return Ok(Some(span.map_or(0, |span| span.len)));
        }
        let info = self.info(source.run, partner, DATA);
        if len >= BULK_BYTES && link.sends_in_place() && source.peek(len).len == len {
            return Ok(link.try_send(info, memory(queue, source.take(len))?)?.then_some(len));
        }
        Ok(send_pieces(link, info, len, |limit| memory(queue, source.take(limit)))?.then_some(len))
    }

    /// [`Executor::send_frame`] by reference, unless the bytes lie where the peer cannot read them.
    #[inline(never)]
    fn lend(
        &mut self,
        link: &mut PeerLink,
        queue: &mut dyn Queue,
        partner: usize,
        source: &mut Source,
    ) -> Result<Option<usize>, Fault> {
        let (info, bytes_left) = (self.info(source.run, partner, REFERENCE), source.cursor.bytes_left);
        let (state, element_bytes) = (&mut self.partners[partner], source.lane.element_bytes);
        let lender = state.lender.as_mut().expect("the partner has one");
        let len = if lender.has_pool() {
            lender.lend_from_pool(queue, &mut state.outbox, (bytes_left, element_bytes), |limit| {
                source.take(limit)
            })?
        } else {
            let span = source.peek(bytes_left.min(LONGEST_REFERENCE / element_bytes * element_bytes));
            match lender.lend_in_place(queue, span, |reference| link.try_send(info, reference))? {
                Some(true) => source.take(span.len).len,
                Some(false) => 0,
                None => return self.send_frame(link, queue, partner, source),
            }
        };
        self.counters.route = self.counters.route.max(lender.route);
        Ok((len > 0).then_some(len))
    }

    /// Sends the frames that the device has made ready, and tells whether none remains.
    pub(super) fn deliver_outboxes(&mut self, run: &Run, queue: &mut dyn Queue) -> Result<bool, Fault> {
        let mut delivered = true;
        for partner in 0..run.program.partners.len() {
            let send = |is_reference, payload: &[u8]| {
                check_leases(&self.borrowers)?;
                let info = run.info(partner, self.marks | if is_reference { REFERENCE } else { DATA });
                Ok(run.lock(partner)?.try_send(info, payload)?)
            };
            let outbox = &mut self.partners[partner].outbox;
            while outbox.deliver(queue, &mut self.device_busy, send)? {
                self.advanced = true;
            }
            delivered &= outbox.is_empty();
        }
        Ok(delivered)
    }
}

/// What is left of a message in one segment.
struct Source<'a> {
    run: &'a Run<'a>,
    lane: &'a Lane,
    extents: &'a [Extent],
    cursor: Cursor,
}

impl Source<'_> {
    /// The next contiguous bytes, up to `limit`.
    #[inline]
    fn peek(&mut self, limit: usize) -> Span {
        self.lane.seek(self.extents, &mut self.cursor);
        self.lane.span(self.run, self.extents, &self.cursor, limit)
    }

    /// The same, and moves past them.
    #[inline]
    fn take(&mut self, limit: usize) -> Span {
        let span = self.peek(limit);
        self.cursor.advance(span.len);
        span
    }
}
