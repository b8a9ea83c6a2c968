//! Runs a program among devices that can read each other's memory, such as GPUs of one host.
//!
//! A GPU needs segments of megabytes, and all ranks must cut alike, so a call starts with a
//! negotiation: tokens go round the ring until every rank knows that all have such a device. Any other
//! rank runs the ordinary executor, which skips tokens. Its first frame tells its successor to do
//! the same, and so on round the ring.
//!
//! Then each pair that has messages tries to open each other's pool. Where both can, only notes
//! travel on their link. Any other pair stages its bytes through the link as usual.
//!
//! There is one lane, since the host runs ahead of the device anyway. Empty messages are left out:
//! after the negotiation they would tell nothing.

mod route;
mod steps;
mod wire;

use allfold_device::{Queue, Sharing};
use route::Route;
use wire::Wire;

use super::{
    Run,
    run::{Cursor, Lane, Links},
};
use crate::{
    frames::sharing,
    outcome::{Counters, Fault, Progress},
    signature::{INEXACT, NEGOTIATION, PROBE},
};

/// One segment of all ranks' chunks together, which bounds the scratch too.
const BYTES_OF_ALL_SEGMENTS: usize = 24 << 20;
const LEAST_SEGMENT_BYTES: usize = 256 << 10;

/// The state of a run from device to device. It keeps its memory from one run to the next.
#[derive(Default)]
pub(crate) struct IpcExecutor {
    stage: Stage,
    /// How many tokens each rank sends and receives.
    tokens: usize,
    routes: Vec<Route>,
    lane: Lane,
    /// The round's sends, then its writes.
    cursors: Vec<Cursor>,
    marks: u8,
    counters: Counters,
}

#[derive(Clone, Copy, Default)]
enum Stage {
    Negotiation {
        sent: usize,
        received: usize,
    },
    Handshakes,
    Steps,
    #[default]
    Declined,
}

impl IpcExecutor {
    /// The elements of each chunk in a segment, in a group of `ranks`.
    pub fn segment(ranks: usize, element_bytes: usize) -> usize {
        let bytes = (BYTES_OF_ALL_SEGMENTS / ranks.next_power_of_two()).max(LEAST_SEGMENT_BYTES);
        // Sixteen elements of any size keep 128-bit accesses aligned.
        (bytes / element_bytes / 16).max(1) * 16
    }

    /// Prepares for `run`, whose program has one lane, among two `ranks` or more.
    pub fn start(&mut self, run: &Run, ranks: usize, queue: &dyn Queue) {
        self.tokens = ranks - 1;
        self.stage = Stage::Negotiation { sent: 0, received: 0 };
        self.routes.resize_with(run.program.partners.len().max(self.routes.len()), Route::default);
        self.marks = if queue.is_exact() { 0 } else { INEXACT };
        self.counters = Counters::default();
    }

    /// Does what can be done without waiting.
    pub fn poll(&mut self, run: &Run, queue: &mut dyn Queue) -> Result<Progress, Fault> {
        let wire =
            &mut Wire { run, links: Links::new(), marks: self.marks, advanced: false, device_busy: false };
        let ended = self.advance(wire, queue);
        self.marks = wire.marks;
        Ok(match wire {
            _ if ended? => Progress::Finished,
            Wire { advanced: true, .. } => Progress::Advanced,
            Wire { device_busy: true, .. } => Progress::Busy,
            _ => Progress::Stalled,
        })
    }

    fn advance(&mut self, wire: &mut Wire, queue: &mut dyn Queue) -> Result<bool, Fault> {
        self.negotiate(wire)?;
        if matches!(self.stage, Stage::Handshakes) && self.shake_hands(wire, sharing(queue)?)? {
            self.start_steps(wire.run);
        }
        match self.stage {
            Stage::Steps => self.poll_steps(wire, queue),
            stage => Ok(matches!(stage, Stage::Declined)),
        }
    }

    /// What a finished run did, and whether a device that rounds in its own way took part.
    ///
    /// After `None` no buffer has been touched, and the ordinary executor must run the same call.
    pub fn outcome(&self) -> Option<(Counters, bool)> {
        matches!(self.stage, Stage::Steps).then_some((self.counters, self.marks & INEXACT != 0))
    }

    /// A rank's nth token says that it and the n - 1 ranks before it take part.
    fn negotiate(&mut self, wire: &mut Wire) -> Result<(), Fault> {
        let predecessor = wire.run.program.predecessor.expect("the group has two ranks or more");
        let successor = wire.run.program.successor.expect("the group has two ranks or more");
        while let Stage::Negotiation { sent, received } = self.stage {
            self.stage = if sent < self.tokens
                && sent <= received
                && wire.send_probe(successor, NEGOTIATION | PROBE)?
            {
                Stage::Negotiation { sent: sent + 1, received }
            } else if received < self.tokens
                && let Some(marks) = wire.peek(predecessor)?
            {
                if marks & NEGOTIATION == 0 {
                    Stage::Declined
                } else {
                    wire.take_probe(predecessor);
                    Stage::Negotiation { sent, received: received + 1 }
                }
            } else if sent.min(received) < self.tokens {
                break;
            } else {
                self.routes.iter_mut().for_each(Route::reset);
                Stage::Handshakes
            };
        }
        Ok(())
    }

    /// Tells whether every route is settled, and if so shares out this rank's pool among them.
    fn shake_hands(&mut self, wire: &mut Wire, device: &mut dyn Sharing) -> Result<bool, Fault> {
        let program = wire.run.program;
        let mut settled = true;
        for (partner, route) in self.routes.iter_mut().enumerate().take(program.partners.len()) {
            if program.partners[partner].sends + program.partners[partner].receives > 0 {
                wire.links.clear();
                settled &= route.shake_hands(wire, partner, device)?;
            }
        }
        if !settled {
            return Ok(false);
        }
        device.grow_scratch(program.scratch_bytes());
        let readers = || {
            self.routes
                .iter()
                .zip(&program.partners)
                .map(|(route, partner)| route.is_ipc() && partner.sends > 0)
        };
        let count = readers().filter(|&reads| reads).count();
        if count > 0
            && let Some((mut pool, _)) = device.export()
        {
            pool.len /= count;
            for (route, partner) in self.routes.iter_mut().zip(&program.partners) {
                if route.is_ipc() && partner.sends > 0 {
                    pool.offset += route.take_slots(pool);
                }
            }
            device.set_lent(true);
        }
        Ok(true)
    }
}
