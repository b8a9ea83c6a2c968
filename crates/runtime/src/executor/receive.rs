//! From links and the device's memory into the device's memory.

use allfold_device::{Operand, Operands, Queue};
use allfold_transport::{
    Chooser, Cost,
    mux::{LinkGuard, PeerLink},
};

use super::{
    Executor, Run,
    lane::{Cursor, Lane},
    run::Links,
    steps::{Action, Input, MessageRef, WriteStep},
};
use crate::{
    outcome::Fault,
    references::Borrower,
    signature::{DATA, INEXACT, NEGOTIATION, OFFER, PROBE, REFERENCE},
};

impl Executor {
    /// Advances the copies, receives and reductions of `lane`'s round.
    #[inline]
    pub(super) fn write_all(&mut self, run: &Run, queue: &mut dyn Queue, lane: usize) -> Result<(), Fault> {
        let (program, state) = (run.program, self.lanes[lane]);
        let round = &program.rounds[state.round];
        let first_cursor = lane * program.widest_round + round.sends.len();
        for (cursor, write) in (first_cursor..).zip(&round.writes) {
            let is_next = |message: MessageRef| {
                self.partners[message.partner].next_receive
                    == state.sequence(program, message, program.partners[message.partner].receives)
            };
            if !self.cursors[cursor].done
                && write.messages().all(is_next)
                && self.write(run, queue, &state, write, cursor)?
            {
                self.cursors[cursor].done = true;
                write.messages().for_each(|message| self.partners[message.partner].next_receive += 1);
                self.lanes[lane].open_writes -= 1;
                self.advanced = true;
            }
        }
        Ok(())
    }

    /// Writes as much as has arrived from all the step's peers, and tells whether that was the rest.
    #[inline]
    fn write(
        &mut self,
        run: &Run,
        queue: &mut dyn Queue,
        lane: &Lane,
        write: &WriteStep,
        index: usize,
    ) -> Result<bool, Fault> {
        if self.cursors[index].bytes_left == 0 && lane.segment > 0 {
            return Ok(true);
        }
        loop {
            let mut cursor = self.cursors[index];
            let mut links = Links::new();
            let Some(mut len) = self.bytes_arrived(run, &mut links, lane, write, cursor.bytes_left)? else {
                return Ok(false);
            };
            if len > 0 {
                if self.staged && !queue.has_room()? {
                    self.device_busy = true;
                    return Ok(false);
                }
                lane.seek(&write.to, &mut cursor);
                let applied = self.apply(run, &mut links, queue, lane, write, (&cursor, len));
                // Bytes that were no longer lent may be why a kernel failed.
                self.check_reads(write)?;
                len = applied?;
                cursor.advance(len);
                self.cursors[index] = cursor;
            }
            for message in write.messages() {
                let partner = &mut self.partners[message.partner];
                partner.frame_used += len;
                self.counters.bytes_received += len as u64;
                if partner.frame_len == Some(partner.frame_used) {
                    if !std::mem::take(&mut partner.is_reference) {
                        links[message.operand].release(partner.frame_used);
                    } else if let Some(borrower) = &mut self.borrowers[message.partner] {
                        borrower.finish(queue)?;
                    }
                    (partner.frame_len, partner.frame_used) = (None, 0);
                }
            }
            if run.program.may_lend && !self.staged {
                for message in write.messages() {
                    // The step has moved on, so a fault must wait for the next try, at the end of the poll.
                    let _ = self.send_receipt(run, queue, message.partner, Some(&mut links[message.operand]));
                }
            }
            self.advanced = true;
            if cursor.bytes_left == 0 {
                return Ok(true);
            }
        }
    }

    /// How many of `bytes_left` all the step's peers have sent, if each has sent a frame. Their
    /// links are then in `links`.
    #[inline]
    fn bytes_arrived<'a>(
        &mut self,
        run: &Run<'a>,
        links: &mut Links<'a>,
        lane: &Lane,
        write: &WriteStep,
        bytes_left: usize,
    ) -> Result<Option<usize>, Fault> {
        let mut arrived = bytes_left;
        for MessageRef { partner, .. } in write.messages() {
            let mut link = run.lock(partner)?;
            let Some(frame_len) = self.next_frame(run, &mut link, partner)? else { return Ok(None) };
            links.push(link);
            let unused = frame_len - self.partners[partner].frame_used;
            let is_whole = frame_len.is_multiple_of(lane.element_bytes);
            if !is_whole || unused > bytes_left || (unused == 0 && bytes_left > 0) {
                return Err(Fault::Malformed(run.program.partners[partner].rank));
            }
            arrived = arrived.min(unused);
        }
        Ok(Some(arrived))
    }

    /// The length of this call's next frame of data from `partner`, once its signature has been checked.
    #[inline(always)]
    pub(super) fn next_frame(
        &mut self,
        run: &Run,
        link: &mut PeerLink,
        partner: usize,
    ) -> Result<Option<usize>, Fault> {
        if let Some(len) = self.partners[partner].frame_len {
            return Ok(Some(len));
        }
        let Some((marks, len)) = run.peek(link, partner)? else { return Ok(None) };
        // The sender of a token has yet to start the program, and will show its signature again.
        self.unchecked.take_if(|unchecked| *unchecked == partner && marks & NEGOTIATION == 0);
        self.marks |= marks & INEXACT;
        self.advanced = true;
        if marks & PROBE != 0 {
            run.take_probe(link, len);
            return Ok(None);
        } else if marks & (OFFER | REFERENCE) != 0 {
            return self.take_lent(link, partner, (marks, len));
        }
        let state = &mut self.partners[partner];
        (state.frame_len, state.may_offer) = (Some(len), false);
        Ok(Some(len))
    }

    /// What reads the frame that has come from `partner`, if that is a reference.
    #[inline]
    fn borrower(&self, partner: usize) -> Option<&Borrower> {
        if self.partners[partner].is_reference { self.borrowers[partner].as_ref() } else { None }
    }

    /// Fails if `write` has just read what a peer no longer lends.
    #[inline]
    fn check_reads(&self, write: &WriteStep) -> Result<(), Fault> {
        write
            .messages()
            .filter_map(|message| self.borrower(message.partner))
            .try_for_each(Borrower::check_lease)
    }

    /// Gives the device the step's contiguous bytes at `cursor`, up to `limit`, and counts them.
    #[inline]
    fn apply<'a>(
        &mut self,
        run: &Run<'a>,
        links: &mut Links<'a>,
        queue: &mut dyn Queue,
        lane: &Lane,
        write: &WriteStep,
        (cursor, mut limit): (&Cursor, usize),
    ) -> Result<usize, Fault> {
        if !run.output_ends.is_empty() {
            for input in &write.inputs {
                if let Input::Local(extents) = input {
                    limit = lane.span(run, extents, cursor, limit).len;
                }
            }
        }
        let to = lane.span(run, &write.to, cursor, limit);
        if let (Action::Copy, Input::Remote(message)) = (write.action, &write.inputs[0])
            && let Some(Some(borrower)) = self.borrowers.get_mut(message.partner)
        {
            let state = &self.partners[message.partner];
            borrower.copy(queue, to, (!state.is_reference).then(|| links[0].payload()), state.frame_used)?;
            return Ok(to.len);
        }
        let reader = Reader { executor: self, run, lane, write, cursor, len: to.len };
        let divisor = match (write.action, &write.inputs[0]) {
            (Action::Reduce { completes }, _) => run.divisor.filter(|_| completes),
            (Action::Scale, Input::Local(from)) => {
                queue.scale(to, lane.span(run, from, cursor, to.len), run.factor)?;
                self.counters.kernel_launches += 1;
                return Ok(to.len);
            }
            _ => {
                queue.copy(to, reader.operand(0, |at| links[at].payload()))?;
                return Ok(to.len);
            }
        };

        // The whole result can go into the next round's slot in the same pass, if that is free.
        let is_whole = cursor.extent == 0 && cursor.offset == 0 && to.len == cursor.bytes_left;
        if let Some(forward) = write.forward.filter(|_| is_whole && !self.staged) {
            let message = run.program.rounds[lane.round + 1].sends[forward].message;
            // The result may go back to a peer whose frame is an operand.
            let held = write.messages().position(|operand| operand.partner == message.partner);
            if self.may_send(run, lane, message)
                && self.partners[message.partner].lender.is_none()
                && (held.is_some() || run.lock(message.partner).map(|link| links.push(link)).is_ok())
            {
                let target = held.unwrap_or(links.len() - 1);
                let (before, rest) = links.split_at_mut(target);
                let (link, after) = rest.split_first_mut().expect("the target is locked");
                // The kernels have no stores that pass the cache.
                let streams =
                    to.len > Cost::UNTIMED_BYTES && link.stores.as_ref().is_some_and(Chooser::prefers_other);
                if to.len <= link.max_payload()
                    && !streams
                    && let Some((slot, inbox)) = link.reserve(to.len)?
                {
                    let (before, after): (&[LinkGuard], &[LinkGuard]) = (before, after);
                    let payload = |at: usize| match at.checked_sub(target) {
                        None => before[at].payload(),
                        Some(0) => inbox.payload(),
                        Some(past) => after[past - 1].payload(),
                    };
                    let operand = |index| reader.operand(index, payload);
                    queue.reduce_and_forward(
                        to,
                        Operands::new(write.inputs.len(), &operand),
                        divisor,
                        slot,
                    )?;
                    self.check_reads(write)?;
                    link.commit(self.info(run, message.partner, DATA), to.len)?;
                    self.partners[message.partner].next_send += 1;
                    self.lanes[lane.index].forwarded = Some(forward);
                    self.counters.bytes_sent += to.len as u64;
                    self.counters.kernel_launches += 1;
                    return Ok(to.len);
                }
                links.truncate(write.messages().count());
            }
        }
        let operand = |index| reader.operand(index, |at| links[at].payload());
        queue.reduce(to, Operands::new(write.inputs.len(), &operand), divisor)?;
        self.counters.kernel_launches += 1;
        Ok(to.len)
    }
}

/// Finds the next `len` bytes of each of a step's inputs.
struct Reader<'a> {
    executor: &'a Executor,
    run: &'a Run<'a>,
    lane: &'a Lane,
    write: &'a WriteStep,
    cursor: &'a Cursor,
    len: usize,
}

impl<'r> Reader<'r> {
    /// `payload` gives the frame of each of the step's messages.
    #[inline]
    fn operand<'a>(&self, index: usize, payload: impl Fn(usize) -> &'a [u8]) -> Operand<'a>
    where
        'r: 'a,
    {
        match &self.write.inputs[index] {
            Input::Local(extents) => Operand::Local(self.lane.span(self.run, extents, self.cursor, self.len)),
            Input::Remote(MessageRef { partner, operand, .. }) => {
                let used = self.executor.partners[*partner].frame_used;
                match self.executor.borrower(*partner) {
                    Some(borrower) => borrower.operand(used, self.len),
                    None => Operand::Remote(&payload(*operand)[used..][..self.len]),
                }
            }
        }
    }
}
