//! The device that the executor sees in a compressed call.

use std::collections::VecDeque;

use allfold_device::{Area, Download, Operand, Operands, Queue, Result, Span};
use smallvec::SmallVec;

use super::{
    RESULTS,
    buffers::Buffers,
    coder::{Coder, Kept},
    layout::{Layout, Piece},
};
use crate::Descriptor;

/// The memory of compressed calls. A group keeps it, since new pages cost as much as the codec.
#[derive(Default)]
pub(crate) struct Workspace {
    kept: Kept,
    frames: Vec<Vec<u8>>,
}

/// A staged device whose downloads encode, and whose copies and reductions decode.
///
/// A job that needs this rank's values from a GPU waits for them, and so do the jobs after it. Meanwhile the
/// queue has no room, so nothing that they need is overwritten.
pub(crate) struct CodecQueue<'a> {
    coder: Coder<'a>,
    jobs: VecDeque<Job>,
    /// By download.
    frames: &'a mut Vec<Vec<u8>>,
    free_frames: Vec<usize>,
}

struct Job {
    area: Area,
    piece: Piece,
    task: Task,
}

enum Task {
    Send { frame: usize },
    Fold { peers: Vec<Vec<u8>>, divisor: Option<f32> },
}

impl<'a> CodecQueue<'a> {
    pub fn new(
        device: &'a mut dyn Queue,
        layout: &'a Layout,
        descriptor: &'a Descriptor,
        Workspace { kept, frames }: &'a mut Workspace,
    ) -> Self {
        let buffers = Buffers::new(device, layout.stored, descriptor);
        let coder =
            Coder { layout, buffers, feedback: descriptor.options.feedback, kept, has_overflowed: false };
        Self { coder, jobs: VecDeque::new(), free_frames: (0..frames.len()).rev().collect(), frames }
    }

    /// Ends a call that has succeeded.
    pub fn finish(self) {
        // A loss scaler skips such a step, whose finite values may be huge too.
        if let Some(feedback) = self.coder.feedback.filter(|_| self.coder.has_overflowed) {
            feedback.forget();
        }
    }

    fn piece(&self, span: Span) -> Piece {
        self.coder.layout.piece(span, self.coder.encoding(span.area))
    }

    /// Does the jobs that it can, and tells whether that was all.
    fn advance(&mut self) -> Result<bool> {
        while self.poll_job()? {}
        Ok(self.jobs.is_empty())
    }

    /// Does the first job, unless there is none or it has to wait.
    fn poll_job(&mut self) -> Result<bool> {
        let Some(Job { area, piece, task }) = self.jobs.front() else { return Ok(false) };
        let needs_share = *area != RESULTS || matches!(task, Task::Fold { .. });
        if needs_share && self.coder.reads_buffers(*area) && !self.coder.buffers.poll_fetch(&piece.values)? {
            return Ok(false);
        }
        match task {
            Task::Send { frame } => self.coder.send(*area, piece, &mut self.frames[*frame])?,
            Task::Fold { peers, divisor } => {
                self.coder.fold(*area, piece, &Vec::from_iter(peers.iter().map(Vec::as_slice)), *divisor)?;
            }
        }
        self.jobs.pop_front();
        Ok(true)
    }
}

impl Queue for CodecQueue<'_> {
    fn copy(&mut self, to: Span, from: Operand<'_>) -> Result<()> {
        let Operand::Remote(frame) = from else { unreachable!("no result is copied within a rank") };
        self.coder.receive(&self.piece(to), frame)
    }

    /// The one local operand is this rank's share of the same piece.
    fn reduce(&mut self, to: Span, operands: Operands<'_>, divisor: Option<f64>) -> Result<()> {
        let (area, piece, divisor) = (to.area, self.piece(to), divisor.map(|divisor| divisor as f32));
        let peers = operands.iter().filter_map(|operand| match operand {
            Operand::Remote(share) => Some(share),
            _ => None,
        });
        if self.coder.buffers.device.is_staged() {
            let task = Task::Fold { peers: peers.map(<[u8]>::to_vec).collect(), divisor };
            self.jobs.push_back(Job { area, piece, task });
            return self.advance().map(drop);
        }
        self.coder.fold(area, &piece, &peers.collect::<SmallVec<[_; 8]>>(), divisor)
    }

    fn scale(&mut self, _: Span, _: Span, _: Option<f64>) -> Result<()> {
        unreachable!("shares are not scaled")
    }

    fn is_staged(&self) -> bool {
        true
    }

    fn start_download(&mut self, from: Span) -> Result<Download> {
        let frame = self.free_frames.pop().unwrap_or_else(|| {
            self.frames.push(Vec::new());
            self.frames.len() - 1
        });
        self.frames[frame].resize(from.len, 0);
        self.jobs.push_back(Job { area: from.area, piece: self.piece(from), task: Task::Send { frame } });
        Ok(frame as Download)
    }

    fn poll_download(&mut self, download: Download) -> Result<Option<&[u8]>> {
        let is_due = |job: &Job| matches!(job.task, Task::Send { frame } if frame as Download == download);
        // No further, so that this frame travels while the next is encoded.
        while self.jobs.iter().any(is_due) {
            if !self.poll_job()? {
                return Ok(None);
            }
        }
        Ok(Some(&self.frames[download as usize]))
    }

    fn end_download(&mut self, download: Download) {
        self.free_frames.push(download as usize);
    }

    fn has_room(&mut self) -> Result<bool> {
        Ok(self.advance()? && self.coder.buffers.device.has_room()?)
    }

    fn is_finished(&mut self) -> Result<bool> {
        // The device submits its work when it is asked, so it always is.
        Ok(self.advance()? & self.coder.buffers.device.is_finished()?)
    }
}
