//! The program's rounds, segment after segment, over the routes.

use allfold_device::{Operand, Operands, Queue};

use super::{IpcExecutor, Stage, wire::Wire};
use crate::{
    executor::{
        Program, Run,
        run::{Cursor, Lane},
        steps::{Action, Extent, Input, SendStep, WriteStep},
    },
    frames::sharing,
    outcome::Fault,
};

impl IpcExecutor {
    pub(super) fn start_steps(&mut self, run: &Run) {
        let program = run.program;
        let segment = if program.rounds.is_empty() { program.segments } else { 0 };
        (self.stage, self.lane) = (Stage::Steps, Lane { segment, ..Lane::default() });
        self.enter_round(program);
    }

    /// Moves through as many rounds as it can, up to the next segment. Tells whether all is done.
    pub(super) fn poll_steps(&mut self, wire: &mut Wire, queue: &mut dyn Queue) -> Result<bool, Fault> {
        let (program, segment) = (wire.run.program, self.lane.segment);
        while self.lane.segment == segment && segment < program.segments && self.advance_round(wire, queue)? {
            wire.advanced = true;
            self.counters.steps += u64::from(segment == 0 && program.rounds[self.lane.round].communicates);
            self.lane.round = (self.lane.round + 1) % program.rounds.len();
            self.lane.segment += usize::from(self.lane.round == 0);
            self.enter_round(program);
        }
        let mut settled = self.lane.segment == program.segments;
        for (partner, route) in self.routes.iter_mut().enumerate().take(program.partners.len()) {
            wire.links.clear();
            settled &= route.settle(wire, partner, queue)?;
        }
        if !settled {
            return Ok(false);
        }
        sharing(queue)?.set_lent(false);
        wire.device_busy = !queue.is_finished()?;
        Ok(!wire.device_busy)
    }

    fn enter_round(&mut self, program: &Program) {
        let Some(round) = program.rounds.get(self.lane.round) else { return };
        if self.lane.round == 0 {
            self.routes.iter_mut().for_each(|route| (route.next_send, route.next_receive) = (0, 0));
        }
        let start = |extents: &Vec<Extent>| {
            let bytes_left = extents.iter().map(|extent| self.lane.bytes_of(program, extent)).sum();
            Cursor { bytes_left, ..Cursor::default() }
        };
        let steps =
            round.sends.iter().map(|send| &send.from).chain(round.writes.iter().map(|write| &write.to));
        self.cursors.clear();
        self.cursors.extend(steps.map(start));
    }

    /// Tells whether all the round's work has been enqueued.
    fn advance_round(&mut self, wire: &mut Wire, queue: &mut dyn Queue) -> Result<bool, Fault> {
        let round = &wire.run.program.rounds[self.lane.round];
        for index in 0..self.cursors.len() {
            let mut cursor = self.cursors[index];
            wire.links.clear();
            let done = match round.sends.get(index) {
                _ if cursor.done => continue,
                Some(send) => self.send(wire, queue, send, &mut cursor),
                None => self.write(wire, queue, &round.writes[index - round.sends.len()], &mut cursor),
            };
            // A step that meets a busy link goes on later from where it stood.
            self.cursors[index] = cursor;
            self.cursors[index].done = done?;
        }
        Ok(self.cursors.iter().all(|cursor| cursor.done))
    }

    /// Sends as much of a message as fits, and tells whether that was the rest.
    fn send(
        &mut self,
        wire: &mut Wire,
        queue: &mut dyn Queue,
        send: &SendStep,
        cursor: &mut Cursor,
    ) -> Result<bool, Fault> {
        let (run, lane, route) = (wire.run, self.lane, &mut self.routes[send.message.partner]);
        if route.next_send != send.message.index {
            return Ok(false);
        }
        while cursor.bytes_left > 0 {
            let sent = route.send(wire, send.message.partner, queue, cursor.bytes_left, |limit| {
                lane.seek(run.program, &send.from, cursor);
                let span = lane.span(run, &send.from, cursor, limit);
                cursor.advance(span.len);
                span
            })?;
            if sent == 0 {
                return Ok(false);
            }
            self.counters.bytes_sent += sent as u64;
            wire.advanced = true;
        }
        route.next_send += 1;
        Ok(true)
    }

    /// Writes as much as has arrived from all the step's peers, and tells whether that was the rest.
    fn write(
        &mut self,
        wire: &mut Wire,
        queue: &mut dyn Queue,
        write: &WriteStep,
        cursor: &mut Cursor,
    ) -> Result<bool, Fault> {
        if write.messages().any(|message| self.routes[message.partner].next_receive != message.index) {
            return Ok(false);
        }
        while cursor.bytes_left > 0 {
            let mut len = cursor.bytes_left;
            for partner in write.messages().map(|message| message.partner) {
                match self.routes[partner].bytes_arrived(wire, partner)? {
                    Some(arrived) if arrived <= cursor.bytes_left => len = len.min(arrived),
                    Some(_) => return Err(Fault::Malformed(wire.peer(partner))),
                    None => return Ok(false),
                }
            }
            if !queue.has_room()? {
                wire.device_busy = true;
                return Ok(false);
            }
            self.lane.seek(wire.run.program, &write.to, cursor);
            let len = self.apply(wire, queue, write, cursor, len)?;
            cursor.advance(len);
            for partner in write.messages().map(|message| message.partner) {
                self.routes[partner].consume(wire, partner, queue, len)?;
                self.counters.bytes_received += len as u64;
            }
            wire.advanced = true;
        }
        write.messages().for_each(|message| self.routes[message.partner].next_receive += 1);
        Ok(true)
    }

    /// Gives the device the step's contiguous bytes at `cursor`, up to `limit`, and counts them.
    fn apply(
        &mut self,
        wire: &Wire,
        queue: &mut dyn Queue,
        write: &WriteStep,
        cursor: &Cursor,
        limit: usize,
    ) -> Result<usize, Fault> {
        let run = wire.run;
        let span = |extents, limit| self.lane.span(run, extents, cursor, limit);
        let limit = write.inputs.iter().fold(limit, |limit, input| match input {
            Input::Local(extents) => span(extents, limit).len,
            Input::Remote(_) => limit,
        });
        let to = span(&write.to, limit);
        let operand = |index: usize| match &write.inputs[index] {
            Input::Local(extents) => Operand::Local(span(extents, to.len)),
            Input::Remote(message) => self.routes[message.partner].operand(wire, message.partner, to.len),
        };
        match (write.action, operand(0)) {
            (Action::Reduce { completes }, _) => {
                queue.reduce(
                    to,
                    Operands::new(write.inputs.len(), &operand),
                    run.divisor.filter(|_| completes),
                )?;
            }
            (Action::Scale, Operand::Local(from)) => queue.scale(to, from, run.factor)?,
            (_, from) => queue.copy(to, from)?,
        }
        self.counters.kernel_launches += u64::from(write.action != Action::Copy);
        Ok(to.len)
    }
}
