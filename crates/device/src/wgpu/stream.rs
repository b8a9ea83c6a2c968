//! The submissions and downloads of one call on one device.

use std::{
    collections::VecDeque,
    ops::Range,
    thread,
    time::{Duration, Instant},
};

use super::{
    batch::Batch,
    context::Context,
    errors::{checked, lost},
    pool::{Mapping, READBACK},
    region::{Place, Region},
};
use crate::{
    Download, Result,
    error::{failed, invalid},
};

/// Enough for the host to fill one batch while the device has the next one waiting.
const BATCHES_IN_FLIGHT: usize = 3;
/// How many chunks of a long buffer are on their way to the host at once.
pub const CHUNKS_AHEAD: usize = 2;

/// Dropping it drops the work that has not been submitted. wgpu keeps alive what the rest uses.
pub struct Stream<'a> {
    pub context: &'a Context,
    open: Option<Batch>,
    in_flight: VecDeque<Mapping>,
    /// By their [`Download`].
    readbacks: Vec<Option<Readback>>,
}

struct Readback {
    view: Option<wgpu::BufferView>,
    buffer: wgpu::Buffer,
    mapping: Mapping,
    /// The bytes that were asked for, among the whole words that were copied.
    bytes: Range<usize>,
}

impl<'a> Stream<'a> {
    pub fn new(context: &'a Context) -> Self {
        Self { context, open: None, in_flight: VecDeque::new(), readbacks: Vec::new() }
    }

    /// The batch to add to, with room to stage `bytes`.
    pub fn batch(&mut self, bytes: u64) -> Result<&mut Batch> {
        let batch = match self.open.take_if(|batch| batch.fits(bytes)) {
            Some(batch) => batch,
            None => {
                self.submit()?;
                Batch::new(self.context, bytes)?
            }
        };
        Ok(self.open.insert(batch))
    }

    pub fn submit(&mut self) -> Result<()> {
        if let Some(batch) = self.open.take() {
            self.in_flight.push_back(batch.submit(self.context)?);
        }
        Ok(())
    }

    pub fn has_room(&mut self) -> Result<bool> {
        if self.in_flight.len() >= BATCHES_IN_FLIGHT {
            self.retire()?;
        }
        Ok(self.in_flight.len() < BATCHES_IN_FLIGHT)
    }

    /// Submits, and tells whether everything has completed.
    pub fn is_finished(&mut self) -> Result<bool> {
        self.submit()?;
        self.retire()?;
        Ok(self.in_flight.is_empty())
    }

    fn retire(&mut self) -> Result<()> {
        if !self.in_flight.is_empty() {
            self.context.poll()?;
        }
        while self.in_flight.front().map_or(Ok(false), Mapping::is_done)? {
            self.in_flight.pop_front();
        }
        Ok(())
    }

    pub fn start_download(&mut self, from: Place<'_>, len: u64) -> Result<Download> {
        let (first_word, whole_len) = from.words(len);
        let buffer = self.context.borrow_buffer(READBACK, whole_len)?;
        let mapping = self.batch(0)?.read_back(&buffer, first_word, whole_len);
        let bytes = from.phase() as usize..(from.phase() + len) as usize;
        let index = self.readbacks.iter().position(Option::is_none).unwrap_or_else(|| {
            self.readbacks.push(None);
            self.readbacks.len() - 1
        });
        self.readbacks[index] = Some(Readback { view: None, buffer, mapping, bytes });
        Ok(index as Download)
    }

    /// Whether [`Stream::downloaded`] has the bytes.
    pub fn has_arrived(&mut self, download: Download) -> Result<bool> {
        if !self.readback(download)?.mapping.is_done()? {
            self.is_finished()?;
        }
        let readback = self.readback(download)?;
        if readback.view.is_none() && readback.mapping.is_done()? {
            let whole_len = readback.bytes.end.next_multiple_of(4) as u64;
            readback.view = Some(readback.buffer.get_mapped_range(..whole_len).map_err(|_| lost())?);
        }
        Ok(readback.view.is_some())
    }

    pub fn downloaded(&self, download: Download) -> Option<&[u8]> {
        let readback = self.readbacks.get(download as usize)?.as_ref()?;
        Some(&readback.view.as_ref()?[readback.bytes.clone()])
    }

    pub fn end_download(&mut self, download: Download) {
        let ended = self.readbacks.get_mut(download as usize).and_then(Option::take);
        if let Some(Readback { view: Some(view), buffer, .. }) = ended {
            drop(view);
            if checked(&self.context.device, || buffer.unmap()).is_ok() {
                self.context.pool.give(buffer, None);
            }
        }
    }

    fn readback(&mut self, download: Download) -> Result<&mut Readback> {
        let readback = self.readbacks.get_mut(download as usize).and_then(Option::as_mut);
        readback.ok_or_else(|| invalid(format!("download {download} is not in flight")))
    }

    /// Waits for each chunk of `region` in turn, and gives it to `take` with its offset.
    pub fn read_in_chunks(
        &mut self,
        region: &Region,
        deadline: &Deadline,
        mut take: impl FnMut(u64, &[u8]) -> Result<()>,
    ) -> Result<()> {
        let chunk_bytes = self.context.limits.batch_bytes;
        let mut offsets = (0..region.len).step_by(chunk_bytes as usize);
        let mut started = VecDeque::new();
        loop {
            for offset in offsets.by_ref().take(CHUNKS_AHEAD - started.len()) {
                let len = chunk_bytes.min(region.len - offset);
                started.push_back((offset, self.start_download(region.start().skip(offset), len)?));
                self.submit()?;
            }
            let Some((offset, download)) = started.pop_front() else { return Ok(()) };
            deadline.wait(|| self.has_arrived(download))?;
            take(offset, self.downloaded(download).ok_or_else(lost)?)?;
            self.end_download(download);
        }
    }
}

/// Bounds the waits of a call that has no communicator to wait for it.
pub struct Deadline {
    start: Instant,
    timeout: Duration,
}

impl Deadline {
    /// Short work is over before a sleep would be.
    const YIELD_FOR: Duration = Duration::from_micros(200);
    const SLEEP: Duration = Duration::from_micros(50);

    pub fn after(timeout: Duration) -> Self {
        Self { start: Instant::now(), timeout }
    }

    /// Polls. A wait inside wgpu would hold a lock that other threads' calls on the device need.
    pub fn wait(&self, mut is_done: impl FnMut() -> Result<bool>) -> Result<()> {
        let since = Instant::now();
        while !is_done()? {
            if self.start.elapsed() > self.timeout {
                return Err(failed(format!("the wgpu device did not finish within {:?}", self.timeout)));
            }
            if since.elapsed() < Self::YIELD_FOR { thread::yield_now() } else { thread::sleep(Self::SLEEP) }
        }
        Ok(())
    }
}
