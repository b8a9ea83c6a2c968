//! Finds out whether all ranks of a call are on GPUs, or all have shared buffers. Another plan then suits
//! them, but every rank must cut and order a call alike.
//!
//! Tokens go round the ring: a rank's nth says that it and the n - 1 ranks before it have its kind. A rank
//! with neither just starts its run, which skips tokens, so it pays no message for this. Its first frame
//! tells its successor to do the same, and so on round the ring.

use allfold_device::{Queue, Route};
use allfold_planner::Buffers;

use super::Run;
use crate::{
    CachedPlan,
    outcome::{Fault, Progress},
    references,
    signature::{NEGOTIATION, ON_GPU, PROBE, STAGED},
};

/// One rank's part in that.
pub(crate) struct Negotiation {
    buffers: Buffers,
    /// How many tokens each rank sends and receives.
    tokens: usize,
    sent: usize,
    received: usize,
}

impl Negotiation {
    /// For the call of `plan` on the buffers of `queue`, among two `ranks` or more.
    pub fn new(plan: &CachedPlan, queue: &mut dyn Queue, ranks: usize) -> Self {
        Self { buffers: own_buffers(plan, queue), tokens: ranks - 1, sent: 0, received: 0 }
    }

    /// Does what can be done without waiting.
    pub fn poll(&mut self, run: &Run) -> Result<Progress, Fault> {
        let neighbours = run.program.predecessor.zip(run.program.successor);
        let (predecessor, successor) = neighbours.expect("the group has two ranks or more");
        let mut progress = Progress::Stalled;
        let kind = NEGOTIATION | PROBE | if self.buffers.are_on_gpus() { ON_GPU } else { 0 };
        while self.buffers != Buffers::Any && self.outcome() == Buffers::Any {
            let token = run.info(successor, kind | if self.buffers == Buffers::Staged { STAGED } else { 0 });
            if self.sent < self.tokens.min(self.received + 1)
                && run.send_probe(&mut *run.lock(successor)?, token)?
            {
                self.sent += 1;
            } else {
                let link = &mut *run.lock(predecessor)?;
                match if self.received < self.tokens { run.peek(link, predecessor)? } else { None } {
                    Some((marks, len)) if marks & !STAGED == kind => {
                        run.take_probe(link, len);
                        if marks & STAGED != 0 {
                            self.buffers = Buffers::Staged;
                        }
                    }
                    Some(_) => break,
                    None => return Ok(progress),
                }
                self.received += 1;
            }
            progress = Progress::Advanced;
        }
        Ok(Progress::Finished)
    }

    /// What all ranks are known to have. Once it has ended, they all find the same.
    pub fn outcome(&self) -> Buffers {
        if self.sent.min(self.received) == self.tokens { self.buffers } else { Buffers::Any }
    }
}

fn own_buffers(plan: &CachedPlan, queue: &mut dyn Queue) -> Buffers {
    if queue.is_staged() {
        return queue
            .sharing()
            .map_or(Buffers::Any, |gpu| if gpu.has_pools() { Buffers::Gpu } else { Buffers::Staged });
    }
    let export = plan.suits_shared_buffers.then(|| references::export(queue, false)).flatten();
    if export.is_some_and(|export| export.route == Route::Shared) { Buffers::Shared } else { Buffers::Any }
}
