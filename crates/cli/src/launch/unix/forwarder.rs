//! Reads the output of all ranks on one thread.

use std::{
    io::{self, IsTerminal, PipeReader, PipeWriter, Read, Write},
    iter,
    sync::mpsc::{self, Receiver, Sender},
};

use rustix::{
    event::{PollFd, PollFlags},
    io::ioctl_fionread,
};

use super::descriptors;
use crate::launch::output::{READ_BYTES, Stream, line_ends};

/// Hands pipes to a [`Forwarder`]. Dropping it tells that to pass on what is there and end.
pub struct Inlet {
    /// Each with its rank. `None` says that no more will come.
    streams: Sender<Option<(usize, Stream)>>,
    wake: PipeWriter,
}

impl Inlet {
    /// Adds `pipe`, in place of any that `rank` had before.
    pub fn add(&self, rank: usize, pipe: PipeReader) {
        self.send(Some((rank, Stream::new(pipe))));
    }

    /// Lets the forwarder end when its pipes have.
    pub fn close(&self) {
        self.send(None);
    }

    fn send(&self, stream: Option<(usize, Stream)>) {
        // These fail only if the forwarder has, and that is reported.
        let _ = self.streams.send(stream);
        let _ = (&self.wake).write_all(&[0]);
    }
}

/// Copies the ranks' standard outputs, or else their standard errors.
pub struct Forwarder {
    incoming: Receiver<Option<(usize, Stream)>>,
    wake: PipeReader,
}

impl Forwarder {
    pub fn new() -> io::Result<(Self, Inlet)> {
        let ((streams, incoming), (reader, writer)) = (mpsc::channel(), io::pipe()?);
        Ok((Self { incoming, wake: reader }, Inlet { streams, wake: writer }))
    }

    /// If writing to what `to` gives fails, that is reported and then the pipe is closed, so the rank
    /// learns of it as it would with no launcher.
    pub fn run<W: Write + IsTerminal>(mut self, to: fn() -> W, report: impl Fn(io::Error)) -> io::Result<()> {
        let (line_ends, mut to) = (line_ends(&to()), to());
        let (mut streams, mut chunk, mut is_open) = (Vec::new(), vec![0; READ_BYTES], true);
        while is_open || !streams.is_empty() {
            let mut readable = self.wait_for_output(&streams)?.into_iter();
            let is_woken = readable.next() == Some(true);
            if is_woken && self.wake.read(&mut chunk)? == 0 {
                break;
            }
            streams.retain_mut(|(_, stream)| {
                readable.next() == Some(false)
                    || stream.pass_lines(&mut chunk, line_ends, &mut to).map_err(&report).unwrap_or(false)
            });
            for new in self.incoming.try_iter() {
                is_open = new.is_some();
                let Some(new) = new else { break };
                for (_, mut old) in streams.extract_if(.., |old| old.0 == new.0) {
                    pass_rest(&mut old, &mut to).unwrap_or_else(&report);
                }
                streams.push(new);
            }
        }
        streams.iter_mut().try_for_each(|(_, stream)| pass_rest(stream, &mut to))
    }

    /// Waits until something can be read, and tells what: first `wake`, then each of `streams`.
    fn wait_for_output(&self, streams: &[(usize, Stream)]) -> io::Result<Vec<bool>> {
        let pipes = iter::once(&self.wake).chain(streams.iter().map(|(_, stream)| &stream.pipe));
        let mut pipes: Vec<_> = pipes.map(|pipe| PollFd::new(pipe, PollFlags::IN)).collect();
        descriptors::poll(&mut pipes)?;
        Ok(pipes.iter().map(|pipe| !pipe.revents().is_empty()).collect())
    }
}

/// Writes only what is there now: a process that has left the job may hold the pipe for ever.
fn pass_rest(stream: &mut Stream, to: &mut impl Write) -> io::Result<()> {
    stream.finish(ioctl_fionread(&stream.pipe)?, to)
}
