//! The caller's buffers, on any device, read and written as `f32` values.

use std::{collections::VecDeque, ops::Range};

use allfold_device::{Area, Download, Encoding, Operand, Queue, ReduceOp, Result, Span};

use crate::{Descriptor, executor::within_one_buffer, frames::memory};

/// Downloads in flight at once. Only coalesced buffers need more than one.
const DOWNLOADS: usize = 8;

/// Host memory is read and written at once. A staged device's values are fetched before they are read, and
/// flushed after they are written, many at a time.
pub(super) struct Buffers<'a> {
    pub device: &'a mut dyn Queue,
    encoding: Encoding,
    value_bytes: usize,
    shares: Area,
    output_ends: &'a [usize],
    is_average: bool,
    /// The bytes that have arrived of those from `fetched_from` on, and how many have been asked for.
    fetched: Vec<u8>,
    fetched_from: usize,
    requested: usize,
    downloads: VecDeque<Download>,
    /// Bytes for the output, which end at `written_to`.
    written: Vec<u8>,
    written_to: usize,
}

impl<'a> Buffers<'a> {
    pub fn new(device: &'a mut dyn Queue, encoding: Encoding, descriptor: &'a Descriptor) -> Self {
        Self {
            device,
            encoding,
            value_bytes: encoding.block_bytes() / Encoding::BLOCK,
            shares: if descriptor.input.is_some() { Area::Input } else { Area::Output(0) },
            output_ends: &descriptor.output_ends,
            is_average: descriptor.reducer.op() == Some(ReduceOp::Avg),
            fetched: Vec::new(),
            fetched_from: 0,
            requested: 0,
            downloads: VecDeque::new(),
            written: Vec::new(),
            written_to: 0,
        }
    }

    /// Tells whether this rank's `values` can be read. Until they can, no others may be asked for.
    pub fn poll_fetch(&mut self, values: &Range<usize>) -> Result<bool> {
        if !self.device.is_staged() {
            return Ok(true);
        }
        if self.downloads.is_empty() {
            self.fetched.clear();
            (self.fetched_from, self.requested) = (values.start * self.value_bytes, 0);
        }
        let len = values.len() * self.value_bytes;
        loop {
            while self.requested < len && self.downloads.len() < DOWNLOADS {
                let span = self.span(self.shares, self.fetched_from + self.requested, len - self.requested);
                self.downloads.push_back(self.device.start_download(span)?);
                self.requested += span.len;
            }
            let Some(&download) = self.downloads.front() else { return Ok(true) };
            let Some(bytes) = self.device.poll_download(download)? else { return Ok(false) };
            self.fetched.extend_from_slice(bytes);
            self.device.end_download(download);
            self.downloads.pop_front();
        }
    }

    /// Fills `values` with this rank's, from `start` on.
    pub fn read(&self, start: usize, mut values: &mut [f32]) -> Result<()> {
        let mut offset = start * self.value_bytes;
        while !values.is_empty() {
            let len = values.len() * self.value_bytes;
            let bytes = match self.device.is_staged() {
                true => &self.fetched[offset - self.fetched_from..][..len],
                false => memory(self.device, self.span(self.shares, offset, len))?,
            };
            let to = values.split_off_mut(..bytes.len() / self.value_bytes).expect("it keeps to the limit");
            self.encoding.decode(bytes, to);
            offset += bytes.len();
        }
        Ok(())
    }

    /// Puts `values` into the output from `start` on, which follows any that are not flushed yet.
    pub fn write(&mut self, start: usize, values: &[f32]) -> Result<()> {
        let (earlier, len) = (self.written.len(), values.len() * self.value_bytes);
        self.written.resize(earlier + len, 0);
        self.encoding.encode(values, &mut self.written[earlier..], self.is_average);
        self.written_to = start * self.value_bytes + len;
        if self.device.is_staged() { Ok(()) } else { self.flush() }
    }

    pub fn flush(&mut self) -> Result<()> {
        let mut bytes = &self.written[..];
        while !bytes.is_empty() {
            let span = self.span(Area::Output(0), self.written_to - bytes.len(), bytes.len());
            self.device.copy(span, Operand::Remote(&bytes[..span.len]))?;
            bytes = &bytes[span.len..];
        }
        self.written.clear();
        Ok(())
    }

    fn span(&self, area: Area, offset: usize, len: usize) -> Span {
        within_one_buffer(Span { area, offset, len }, self.output_ends)
    }
}
