//! Passes the ranks' output on by whole lines.

use std::{
    io::{self, ErrorKind, IsTerminal, PipeReader, PipeWriter, Read, Write},
    iter,
    sync::{
        Mutex,
        mpsc::{self, Receiver, Sender},
    },
};

use rustix::{
    event::{PollFd, PollFlags},
    io::ioctl_fionread,
};

use super::descriptors;

/// A longer line goes out in pieces, so that a rank cannot fill the launcher's memory.
const LONGEST_LINE: usize = 16 << 20;
const READ_BYTES: usize = 64 << 10;

/// One lock for standard output and standard error, which are often the same pipe.
static WRITING: Mutex<()> = Mutex::new(());

/// Hands pipes to a [`Forwarder`]. Dropping it tells that to pass on what is there and end.
pub struct Inlet {
    /// `None` says that no more will come.
    streams: Sender<Option<Stream>>,
    wake: PipeWriter,
}

impl Inlet {
    /// Adds `pipe`, in place of any that `rank` had before.
    pub fn add(&self, rank: usize, pipe: PipeReader) {
        self.send(Some(Stream { rank, pipe, pending: Vec::new() }));
    }

    /// Lets the forwarder end when its pipes have.
    pub fn close(&self) {
        self.send(None);
    }

    fn send(&self, stream: Option<Stream>) {
        // These fail only if the forwarder has, and that is reported.
        let _ = self.streams.send(stream);
        let _ = (&self.wake).write_all(&[0]);
    }
}

/// Copies the ranks' standard outputs, or else their standard errors.
pub struct Forwarder {
    incoming: Receiver<Option<Stream>>,
    wake: PipeReader,
}

impl Forwarder {
    pub fn new() -> io::Result<(Self, Inlet)> {
        let ((streams, incoming), (reader, writer)) = (mpsc::channel(), io::pipe()?);
        Ok((Self { incoming, wake: reader }, Inlet { streams, wake: writer }))
    }

    /// If `to` fails, that is reported and then the pipe is closed, so the rank learns of it as it
    /// would with no launcher.
    pub fn run(mut self, mut to: impl Write + IsTerminal, report: impl Fn(io::Error)) -> io::Result<()> {
        // On a terminal a carriage return ends a line too, or progress bars would show only when done.
        let line_ends: &[u8] = if to.is_terminal() { b"\n\r" } else { b"\n" };
        let (mut streams, mut chunk, mut is_open) = (Vec::new(), vec![0; READ_BYTES], true);
        while is_open || !streams.is_empty() {
            let mut readable = self.wait_for_output(&streams)?.into_iter();
            let is_woken = readable.next() == Some(true);
            if is_woken && self.wake.read(&mut chunk)? == 0 {
                break;
            }
            streams.retain_mut(|stream| {
                readable.next() == Some(false)
                    || stream.pass_lines(&mut chunk, line_ends, &mut to).map_err(&report).unwrap_or(false)
            });
            for new in self.incoming.try_iter() {
                is_open = new.is_some();
                let Some(new) = new else { break };
                for mut old in streams.extract_if(.., |old| old.rank == new.rank) {
                    old.pass_rest(&mut to).unwrap_or_else(&report);
                }
                streams.push(new);
            }
        }
        streams.iter_mut().try_for_each(|stream| stream.pass_rest(&mut to))
    }

    /// Waits until something can be read, and tells what: first `wake`, then each of `streams`.
    fn wait_for_output(&self, streams: &[Stream]) -> io::Result<Vec<bool>> {
        let pipes = iter::once(&self.wake).chain(streams.iter().map(|stream| &stream.pipe));
        let mut pipes: Vec<_> = pipes.map(|pipe| PollFd::new(pipe, PollFlags::IN)).collect();
        descriptors::poll(&mut pipes)?;
        Ok(pipes.iter().map(|pipe| !pipe.revents().is_empty()).collect())
    }
}

/// One rank's standard output or standard error.
struct Stream {
    rank: usize,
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
