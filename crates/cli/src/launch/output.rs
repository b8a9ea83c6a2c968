//! Passes the ranks' output on by whole lines.

use std::{
    io::{self, ErrorKind, IsTerminal, PipeReader, Read, Write},
    iter,
    sync::Mutex,
};

use rustix::{
    event::{PollFd, PollFlags, poll},
    io::{ioctl_fionread, retry_on_intr},
};

/// A longer line goes out in pieces, so that a rank cannot fill the launcher's memory.
const LONGEST_LINE: usize = 16 << 20;
const READ_BYTES: usize = 64 << 10;

/// One lock for standard output and standard error, which are often the same pipe.
static WRITING: Mutex<()> = Mutex::new(());

/// Copies each of `pipes` to `to`, until they have ended or the other end of `stop` is closed.
/// Returns the first error.
///
/// If `to` fails, the pipe is closed, so the rank learns of it as it would with no launcher.
pub fn forward(pipes: Vec<PipeReader>, mut to: impl Write + IsTerminal, stop: &PipeReader) -> io::Result<()> {
    // On a terminal a carriage return ends a line too, or progress bars would show only when done.
    let line_ends: &[u8] = if to.is_terminal() { b"\n\r" } else { b"\n" };
    let mut streams: Vec<_> = pipes.into_iter().map(|pipe| Stream { pipe, pending: Vec::new() }).collect();
    let (mut chunk, mut first_error) = (vec![0; READ_BYTES], None);
    while !streams.is_empty()
        && let Some(readable) = wait_for_output(&streams, stop)?
    {
        let mut readable = readable.into_iter();
        streams.retain_mut(|stream| {
            readable.next() == Some(false)
                || stream.pass_lines(&mut chunk, line_ends, &mut to).unwrap_or_else(|error| {
                    first_error.get_or_insert(error);
                    false
                })
        });
    }
    first_error.map_or(Ok(()), Err).and(streams.iter_mut().try_for_each(|stream| stream.pass_rest(&mut to)))
}

/// Waits until some of `streams` can be read, and tells which. Returns `None` when told to stop.
fn wait_for_output(streams: &[Stream], stop: &PipeReader) -> io::Result<Option<Vec<bool>>> {
    let pipes = iter::once(stop).chain(streams.iter().map(|stream| &stream.pipe));
    let mut pipes: Vec<_> = pipes.map(|pipe| PollFd::new(pipe, PollFlags::IN)).collect();
    retry_on_intr(|| poll(&mut pipes, None))?;
    let is_readable = |pipe: &PollFd| !pipe.revents().is_empty();
    Ok((!is_readable(&pipes[0])).then(|| pipes[1..].iter().map(is_readable).collect()))
}

/// One rank's standard output or standard error.
struct Stream {
    pipe: PipeReader,
    /// The start of a line.
    pending: Vec<u8>,
}

impl Stream {
    /// Reads once, writes the lines that are whole, and tells whether more may come.
    fn pass_lines(&mut self, chunk: &mut [u8], line_ends: &[u8], to: &mut impl Write) -> io::Result<bool> {
        let chunk = match self.pipe.read(chunk) {
            Ok(0) => return self.pass_rest(to).map(|()| false),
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

    /// Writes only what is there now: a process that has left the job may hold the pipe for ever.
    fn pass_rest(&mut self, to: &mut impl Write) -> io::Result<()> {
        let waiting = ioctl_fionread(&self.pipe)?;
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
