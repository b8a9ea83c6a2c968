//! How far a stream has come, asked without waiting.

use std::{collections::VecDeque, sync::Arc};

use cudarc::driver::{CudaContext, CudaEvent, CudaStream};

use super::driver;
use crate::Result;

/// A stream with numbered *marks* between its work. Its events are reused.
pub struct Timeline {
    stream: Arc<CudaStream>,
    /// The last mark known to have passed.
    passed: u64,
    /// The events of the marks after that one.
    pending: VecDeque<CudaEvent>,
    spare: Vec<CudaEvent>,
    has_unmarked_work: bool,
}

impl Timeline {
    pub fn new(context: &Arc<CudaContext>) -> Result<Self> {
        let stream = driver::new_stream(context)?;
        Ok(Self { stream, passed: 0, pending: VecDeque::new(), spare: Vec::new(), has_unmarked_work: false })
    }

    /// The stream, to enqueue work on.
    pub fn enqueue(&mut self) -> &Arc<CudaStream> {
        self.has_unmarked_work = true;
        &self.stream
    }

    /// A mark that passes when all the work so far has completed.
    pub fn mark(&mut self) -> Result<u64> {
        if self.has_unmarked_work {
            let event = self.spare.pop().map_or_else(|| self.stream.context().new_event(None), Ok)?;
            event.record(&self.stream)?;
            self.pending.push_back(event);
            self.has_unmarked_work = false;
        }
        Ok(self.passed + self.pending.len() as u64)
    }

    pub fn has_passed(&mut self, mark: u64) -> Result<bool> {
        while self.passed < mark
            && let Some(event) = self.pending.front()
            && event.try_is_complete()?
        {
            self.spare.extend(self.pending.pop_front());
            self.passed += 1;
        }
        Ok(self.passed >= mark)
    }

    pub fn is_idle(&mut self) -> Result<bool> {
        let end = self.mark()?;
        self.has_passed(end)
    }

    /// Blocks until all the work so far has completed.
    pub fn wait(&mut self) -> Result<()> {
        driver::wait(&self.stream)?;
        self.passed += self.pending.len() as u64;
        self.spare.extend(self.pending.drain(..));
        self.has_unmarked_work = false;
        Ok(())
    }

    /// The event of `mark`, unless it is known to have passed.
    pub fn event(&self, mark: u64) -> Option<&CudaEvent> {
        self.pending.get(mark.checked_sub(self.passed + 1)? as usize)
    }

    /// Puts this stream's later work after `mark` of `other`.
    pub fn follow(&mut self, other: &Self, mark: u64) -> Result<()> {
        other.event(mark).map_or(Ok(()), |event| Ok(self.enqueue().wait(event)?))
    }
}
