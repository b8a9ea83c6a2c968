//! From the device's memory into links.

use allfold_device::{BULK_BYTES, Queue, copy_bytes};

use super::{
    Executor, Run,
    run::Lane,
    steps::{MessageRef, SendStep},
};
use crate::{
    frames::{frame_len, memory},
    outcome::Fault,
    signature::DATA,
};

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
            if !self.cursors[cursor].done
                && self.may_send(run, &state, send.message)
                && self.send(run, queue, &state, send, cursor)?
            {
                self.cursors[cursor].done = true;
                self.partners[send.message.partner].next_send += 1;
                self.lanes[lane].open_sends -= 1;
                self.advanced = true;
            }
        }
        Ok(())
    }

    /// Whether `message` is the next for its partner.
    #[inline]
    pub(super) fn may_send(&self, run: &Run, lane: &Lane, message: MessageRef) -> bool {
        let sequence = lane.sequence(run.program, message, run.program.partners[message.partner].sends);
        self.partners[message.partner].next_send == sequence && self.probe != Some(message.partner)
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
        let info = self.info(run, partner, DATA);
        let cursor = &mut self.cursors[cursor];
        // An empty message is a signal, which only the first segment needs.
        if cursor.bytes_left == 0 && lane.segment > 0 {
            return Ok(true);
        }
        let link = &mut *run.lock(partner)?;
        loop {
            let mut len = frame_len(link, cursor.bytes_left, run.program.element_bytes)?;
            let mut whole = None;
            if len >= BULK_BYTES && !self.staged && link.sends_in_place() {
                lane.seek(run.program, &send.from, cursor);
                whole = Some(lane.span(run, &send.from, cursor, len)).filter(|span| span.len == len);
            }
            let mut next_span = |limit| {
                lane.seek(run.program, &send.from, cursor);
                let span = lane.span(run, &send.from, cursor, limit);
                cursor.advance(span.len);
                span
            };
            if self.staged {
                let outbox = &mut self.partners[partner].outbox;
                if outbox.is_full() {
                    return Ok(false);
                }
                let span = (len > 0).then(|| next_span(len));
                len = span.map_or(0, |span| span.len);
                outbox.push(queue, span)?;
            } else if let Some(span) = whole {
                if !link.try_send(info, memory(queue, span)?)? {
                    return Ok(false);
                }
                cursor.advance(len);
            } else {
                let Some((slot, _)) = link.reserve(len)? else { return Ok(false) };
                let mut filled = 0;
                while filled < len {
                    let span = next_span(len - filled);
                    copy_bytes(&mut slot[filled..][..span.len], memory(queue, span)?);
                    filled += span.len;
                }
                link.commit(info, len)?;
            }
            self.counters.bytes_sent += len as u64;
            self.advanced = true;
            if cursor.bytes_left == 0 {
                return Ok(true);
            }
        }
    }

    /// Sends the downloads that have arrived, and tells whether none remains.
    pub(super) fn deliver_downloads(&mut self, run: &Run, queue: &mut dyn Queue) -> Result<bool, Fault> {
        let mut delivered = true;
        for index in 0..run.program.partners.len() {
            let info = self.info(run, index, DATA);
            let outbox = &mut self.partners[index].outbox;
            while !outbox.is_empty()
                && outbox.deliver(&mut *run.lock(index)?, queue, info, &mut self.device_busy)?
            {
                self.advanced = true;
            }
            delivered &= outbox.is_empty();
        }
        Ok(delivered)
    }
}
