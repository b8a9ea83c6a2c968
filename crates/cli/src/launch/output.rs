//! Passes a rank's output on by whole lines.

use std::{
    io::{self, ErrorKind, IsTerminal, PipeReader, Read, Write},
    sync::Mutex,
};

/// A longer line goes out in pieces, so that a rank cannot fill the launcher's memory.
const LONGEST_LINE: usize = 16 << 20;
pub const READ_BYTES: usize = 64 << 10;

/// One lock for standard output and standard error, which are often the same pipe.
static WRITING: Mutex<()> = Mutex::new(());

/// On a terminal a carriage return ends a line too, or progress bars would show only when done.
pub fn line_ends(to: &impl IsTerminal) -> &'static [u8] {
    if to.is_terminal() { b"\n\r" } else { b"\n" }
}

/// One rank's standard output or standard error.
pub struct Stream {
    pub pipe: PipeReader,
    /// The start of a line.
    pending: Vec<u8>,
}

impl Stream {
    pub fn new(pipe: PipeReader) -> Self {
        Self { pipe, pending: Vec::new() }
    }

    /// Reads once, writes the lines that are whole, and tells whether more may come.
    pub fn pass_lines(
        &mut self,
        chunk: &mut [u8],
        line_ends: &[u8],
        to: &mut impl Write,
    ) -> io::Result<bool> {
        let chunk = match self.pipe.read(chunk) {
            Ok(0) => return self.finish(0, to).map(|()| false),
            Ok(count) => &chunk[..count],
            Err(error) if error.kind() == ErrorKind::Interrupted => return Ok(true),
            Err(error) => return Err(error),
        };
        self.pending.extend_from_slice(chunk);
        let unfinished = chunk.iter().rev().position(|byte| line_ends.contains(byte));
        if let Some(unfinished) = unfinished.or((self.pending.len() > LONGEST_LINE).then_some(0)) {
            let whole = self.pending.len() - unfinished;
            write(to, &self.pending[..whole])?;
            self.pending.drain(..whole);
        }
        Ok(true)
    }

    /// Writes the unfinished line and the pipe's next `waiting` bytes, and ends their line.
    pub fn finish(&mut self, waiting: u64, to: &mut impl Write) -> io::Result<()> {
        (&self.pipe).take(waiting).read_to_end(&mut self.pending)?;
        if self.pending.last().is_some_and(|byte| *byte != b'\n') {
            self.pending.push(b'\n');
        }
        write(to, &self.pending)
    }
}

fn write(to: &mut impl Write, lines: &[u8]) -> io::Result<()> {
    let _lock = WRITING.lock();
    to.write_all(lines)?;
    to.flush()
}
