//! The quick way through a short call, which spends most of its time on bookkeeping otherwise.
//!
//! If every step is one small span, a program is just a list: each round's sends, then its writes.
//! The executor walks that list for as long as each message leaves or arrives as one frame. At the
//! first that does not, it sets up its lanes as they would stand, and goes on in the general way.

use allfold_device::{Area, Operand, Operands, Queue, Span};
use allfold_transport::mux::Mux;

use super::{
    Executor, Fault, Program, Run, memory,
    program::{Action, BoundRound, Extent, Input},
    send_bytes,
    signature::DATA,
};

/// Past this, fusing a reduction with its send saves more than the list does.
const SHORT_BYTES: usize = 16 << 10;

#[derive(Debug)]
pub(super) struct Move {
    /// What is sent, or written. It is empty for a signal.
    span: Span,
    kind: Kind,
    /// The round and the place in it of the step that this stands for.
    round: usize,
    step: usize,
    /// Whether it is the last move of a round that communicates.
    ends_step: bool,
}

#[derive(Debug)]
enum Kind {
    Send { partner: usize },
    Write { action: Action, origins: Vec<Origin> },
}

#[derive(Clone, Copy, Debug)]
enum Origin {
    Local(Span),
    Remote { partner: usize, rank: usize },
}

/// How a walk along the list stopped.
pub(super) enum Walk {
    Ended,
    Waiting,
    /// The lanes have taken over.
    HandedOver,
}

impl Move {
    /// The list for a program of one segment, if all its steps are short.
    pub(super) fn list(rounds: &[BoundRound], rank_of: impl Fn(usize) -> usize) -> Option<Vec<Self>> {
        let span = |extents: &[Extent]| match *extents {
            [] => Some(Span { area: Area::Scratch, offset: 0, len: 0 }),
            [Extent { area, offset, len }] if len <= SHORT_BYTES => Some(Span { area, offset, len }),
            _ => None,
        };
        let origin = |input: &Input| match input {
            Input::Local(extents) => span(extents).map(Origin::Local),
            Input::Remote(message) => {
                Some(Origin::Remote { partner: message.partner, rank: rank_of(message.partner) })
            }
        };
        let mut moves = Vec::new();
        for (index, round) in rounds.iter().enumerate() {
            let sends = round
                .sends
                .iter()
                .map(|send| Some((span(&send.from)?, Kind::Send { partner: send.message.partner })));
            let writes = round.writes.iter().map(|write| {
                let origins = write.inputs.iter().map(origin).collect::<Option<_>>()?;
                Some((span(&write.to)?, Kind::Write { action: write.action, origins }))
            });
            let steps = round.sends.len() + round.writes.len();
            for (step, described) in sends.chain(writes).enumerate() {
                let (span, kind) = described?;
                let ends_step = round.communicates && step + 1 == steps;
                moves.push(Self { span, kind, round: index, step, ends_step });
            }
        }
        Self::skip_last_copy(&mut moves);
        Some(moves)
    }

    /// A result that goes through scratch only because its place was still being sent can go
    /// straight there, since the list's sends are over by then.
    fn skip_last_copy(moves: &mut Vec<Self>) {
        if let [.., write, copy] = &mut moves[..]
            && let (Kind::Write { .. }, Kind::Write { action: Action::Copy, origins }) =
                (&write.kind, &copy.kind)
            && matches!(origins[..], [Origin::Local(from)] if from == write.span && from.area == Area::Scratch)
            && !copy.ends_step
        {
            write.span = copy.span;
            moves.pop();
        }
    }

    fn partners(&self) -> impl Iterator<Item = (usize, usize)> {
        let origins = match &self.kind {
            Kind::Write { origins, .. } => &origins[..],
            Kind::Send { .. } => &[],
        };
        origins.iter().filter_map(|origin| match *origin {
            Origin::Remote { partner, rank } => Some((partner, rank)),
            Origin::Local(_) => None,
        })
    }
}

impl Executor {
    /// Makes the moves that can be made without waiting.
    #[inline]
    pub(super) fn walk(
        &mut self,
        run: &Run,
        moves: &[Move],
        mux: &mut Mux,
        queue: &mut dyn Queue,
    ) -> Result<Walk, Fault> {
        while let Some(next) = moves.get(self.moves_made) {
            let Move { span, .. } = *next;
            match &next.kind {
                Kind::Send { partner } => {
                    let peer = run.program.partners[*partner].rank;
                    let payload = if span.len == 0 { &[][..] } else { memory(queue, span)? };
                    let fits = span.len <= mux.max_payload(peer)?;
                    if !(fits && send_bytes(mux, run.stream, peer, self.info(run, *partner, DATA), payload)?)
                    {
                        return Ok(self.hand_over(run.program, moves));
                    }
                    self.counters.bytes_sent += span.len as u64;
                }
                Kind::Write { action, origins } => {
                    for (partner, _) in next.partners() {
                        match self.await_frame(run, mux, partner)? {
                            Some(len) if len == span.len => {}
                            Some(_) => return Ok(self.hand_over(run.program, moves)),
                            None => return self.look_ahead(run, moves, mux),
                        }
                    }
                    if span.len > 0 {
                        self.write_whole(run, mux, queue, span, *action, origins)?;
                    }
                    for (partner, rank) in next.partners() {
                        mux.release(run.stream, rank, span.len);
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
    fn await_frame(&mut self, run: &Run, mux: &mut Mux, partner: usize) -> Result<Option<usize>, Fault> {
        loop {
            let found = self.next_frame(run, mux, partner)?;
            if found.is_some() || !self.spin() {
                return Ok(found);
            }
        }
    }

    #[inline(always)]
    fn write_whole(
        &mut self,
        run: &Run,
        mux: &Mux,
        queue: &mut dyn Queue,
        to: Span,
        action: Action,
        origins: &[Origin],
    ) -> Result<(), Fault> {
        let inbox = mux.inbox();
        let operand = |index: usize| match origins[index] {
            Origin::Local(span) => Operand::Local(span),
            Origin::Remote { rank, .. } => Operand::Remote(inbox.payload(run.stream, rank)),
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
    fn look_ahead(&mut self, run: &Run, moves: &[Move], mux: &mut Mux) -> Result<Walk, Fault> {
        let round = moves[self.moves_made].round;
        for later in moves[self.moves_made + 1..].iter().take_while(|later| later.round == round) {
            for (partner, _) in later.partners() {
                if self.next_frame(run, mux, partner)?.is_some_and(|len| len != later.span.len) {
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
            past.partners().for_each(|(partner, _)| self.partners[partner].next_receive += 1);
        }
        self.cursors[..*step].iter_mut().for_each(|cursor| cursor.done = true);
        let lane = &mut self.lanes[0];
        let sends_made = lane.open_sends.min(*step);
        lane.open_sends -= sends_made;
        lane.open_writes -= step - sends_made;
        Walk::HandedOver
    }
}
