//! The quick way through a short call, which spends most of its time on bookkeeping otherwise.
//!
//! If every step is one small span, a program is just a list of moves.
//! The executor walks that list for as long as each message leaves or arrives as one frame. At the
//! first that does not, it sets up its lanes as they would stand, and goes on in the general way.

use allfold_device::{Operand, Operands, Queue, Span};
use allfold_transport::mux::{LinkGuard, PeerLink};

use super::{
    Executor, Program, Run,
    moves::{Kind, Move, Origin},
    run::{Links, Walk},
    steps::Action,
};
use crate::{
    frames::{memory, send_bytes},
    outcome::Fault,
    signature::DATA,
};

impl Executor {
    /// Makes the moves that can be made without waiting.
    #[inline]
    pub(super) fn walk(&mut self, run: &Run, moves: &[Move], queue: &mut dyn Queue) -> Result<Walk, Fault> {
        while let Some(next) = moves.get(self.moves_made) {
            let Move { span, .. } = *next;
            match &next.kind {
                Kind::Send { partner } => {
                    let link = &mut *run.lock(*partner)?;
                    let payload = if span.len == 0 { &[][..] } else { memory(queue, span)? };
                    let fits = span.len <= link.max_payload();
                    if !(fits && send_bytes(link, self.info(run, *partner, DATA), payload)?) {
                        return Ok(self.hand_over(run.program, moves));
                    }
                    self.counters.bytes_sent += span.len as u64;
                }
                Kind::Write { action, origins } => {
                    let mut links = Links::new();
                    for partner in next.partners() {
                        let mut link = run.lock(partner)?;
                        match self.await_frame(run, &mut link, partner)? {
                            Some(len) if len == span.len => links.push(link),
                            Some(_) => return Ok(self.hand_over(run.program, moves)),
                            None => {
                                drop((link, links));
                                return self.look_ahead(run, moves);
                            }
                        }
                    }
                    if span.len > 0 {
                        self.write_whole(run, &links, queue, span, *action, origins)?;
                    }
                    for (partner, link) in next.partners().zip(&mut links) {
                        link.release(span.len);
                        self.partners[partner].frame_len = None;
                        self.counters.bytes_received += span.len as u64;
                    }
                }
            }
            self.counters.steps += u64::from(next.ends_step);
            self.moves_made += 1;
            self.advanced = true;
        }
        Ok(Walk::Ended)
    }

    /// [`Executor::next_frame`], asked again for as long as the run has spins left.
    #[inline(always)]
    fn await_frame(
        &mut self,
        run: &Run,
        link: &mut PeerLink,
        partner: usize,
    ) -> Result<Option<usize>, Fault> {
        loop {
            let found = self.next_frame(run, link, partner)?;
            if found.is_some() || !self.spin() {
                return Ok(found);
            }
        }
    }

    #[inline(always)]
    fn write_whole(
        &mut self,
        run: &Run,
        links: &[LinkGuard],
        queue: &mut dyn Queue,
        to: Span,
        action: Action,
        origins: &[Origin],
    ) -> Result<(), Fault> {
        let operand = |index: usize| match origins[index] {
            Origin::Local(span) => Operand::Local(span),
            Origin::Remote(message) => Operand::Remote(links[message.operand].payload()),
        };
        match (action, origins) {
            (Action::Reduce { completes }, _) => {
                queue.reduce(
                    to,
                    Operands::new(origins.len(), &operand),
                    run.divisor.filter(|_| completes),
                )?;
            }
            (Action::Scale, [Origin::Local(from)]) => queue.scale(to, *from, run.factor)?,
            _ => return Ok(queue.copy(to, operand(0))?),
        }
        self.counters.kernel_launches += 1;
        Ok(())
    }

    /// Looks at the links of the round's later writes while one write waits. A peer whose message
    /// is stuck behind another group's, or comes in parts, may be what that write is waiting for.
    #[inline(never)]
    fn look_ahead(&mut self, run: &Run, moves: &[Move]) -> Result<Walk, Fault> {
        let round = moves[self.moves_made].round;
        for later in moves[self.moves_made + 1..].iter().take_while(|later| later.round == round) {
            for partner in later.partners() {
                if self
                    .next_frame(run, &mut *run.lock(partner)?, partner)?
                    .is_some_and(|len| len != later.span.len)
                {
                    return Ok(self.hand_over(run.program, moves));
                }
            }
        }
        Ok(Walk::Waiting)
    }

    #[cold]
    fn hand_over(&mut self, program: &Program, moves: &[Move]) -> Walk {
        let (made, Move { round, step, .. }) = (&moves[..self.moves_made], &moves[self.moves_made]);
        self.start_lanes(program, *round);
        for past in made {
            if let Kind::Send { partner } = past.kind {
                self.partners[partner].next_send += 1;
            }
            past.partners().for_each(|partner| self.partners[partner].next_receive += 1);
        }
        self.cursors[..*step].iter_mut().for_each(|cursor| cursor.done = true);
        let lane = &mut self.lanes[0];
        let sends_made = lane.open_sends.min(*step);
        lane.open_sends -= sends_made;
        lane.open_writes -= step - sends_made;
        Walk::HandedOver
    }
}
