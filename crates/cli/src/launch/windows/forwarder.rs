//! Reads the ranks' output with a thread for each pipe, since Windows cannot poll them.

use std::{
    io::{self, IsTerminal, PipeReader, Write},
    sync::mpsc::{self, Receiver, Sender},
    thread,
};

use crate::launch::output::{READ_BYTES, Stream, line_ends};

/// Hands pipes to a [`Forwarder`]. `None` says that no more will come.
pub struct Inlet(Sender<Option<PipeReader>>);

impl Inlet {
    pub fn add(&self, _rank: usize, pipe: PipeReader) {
        // It fails only if the forwarder has, and that is reported.
        let _ = self.0.send(Some(pipe));
    }

    /// Lets the forwarder end when its pipes have, which they do with the job object at the latest.
    pub fn close(&self) {
        let _ = self.0.send(None);
    }
}

/// Copies the ranks' standard outputs, or else their standard errors.
pub struct Forwarder(Receiver<Option<PipeReader>>);

impl Forwarder {
    pub fn new() -> io::Result<(Self, Inlet)> {
        let (sender, receiver) = mpsc::channel();
        Ok((Self(receiver), Inlet(sender)))
    }

    /// If writing to what `to` gives fails, that is reported and then the pipe is closed.
    pub fn run<W: Write + IsTerminal>(
        self,
        to: fn() -> W,
        report: impl Fn(io::Error) + Sync,
    ) -> io::Result<()> {
        let pass_all = |mut stream: Stream| {
            let (mut to, mut chunk) = (to(), vec![0; READ_BYTES]);
            let line_ends = line_ends(&to);
            while stream.pass_lines(&mut chunk, line_ends, &mut to).map_err(&report).unwrap_or(false) {}
        };
        thread::scope(|scope| {
            self.0.iter().map_while(|pipe| pipe).try_for_each(|pipe| {
                thread::Builder::new().spawn_scoped(scope, || pass_all(Stream::new(pipe))).map(drop)
            })
        })
    }
}
