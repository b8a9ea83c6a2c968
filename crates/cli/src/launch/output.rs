//! Passes a rank's output on by whole lines.

use std::{
    io::{self, ErrorKind, IsTerminal, PipeReader, Read, Write},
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

/// Copies `from` to `to`, until `from` ends or the other end of `stop` is closed.
///
/// If `to` fails, `from` is closed, so the rank learns of it as it would with no launcher.
pub fn forward(mut from: PipeReader, mut to: impl Write + IsTerminal, stop: &PipeReader) -> io::Result<()> {
    // On a terminal a carriage return ends a line too, or progress bars would show only when done.
    let line_ends: &[u8] = if to.is_terminal() { b"\n\r" } else { b"\n" };
    let mut chunk = vec![0; READ_BYTES];
    let mut pending = Vec::new();
    while wait_for_output(&from, stop)? {
        let chunk = match from.read(&mut chunk) {
            Ok(0) => break,
            Ok(count) => &chunk[..count],
            Err(error) if error.kind() == ErrorKind::Interrupted => continue,
            Err(error) => return Err(error),
        };
        pending.extend_from_slice(chunk);
        let unfinished = chunk.iter().rev().position(|byte| line_ends.contains(byte));
        if let Some(unfinished) = unfinished.or((pending.len() > LONGEST_LINE).then_some(0)) {
            let whole = pending.len() - unfinished;
            write(&mut to, &pending[..whole])?;
            pending.drain(..whole);
        }
    }
    // Only what is there now: a process that has left the job may hold the pipe for ever.
    let waiting = ioctl_fionread(&from)?;
    from.take(waiting).read_to_end(&mut pending)?;
    if pending.last().is_some_and(|byte| *byte != b'\n') {
        pending.push(b'\n');
    }
    write(&mut to, &pending)
}

/// Waits until `from` can be read, or returns `false` when told to stop.
fn wait_for_output(from: &PipeReader, stop: &PipeReader) -> io::Result<bool> {
    let mut pipes = [PollFd::new(from, PollFlags::IN), PollFd::new(stop, PollFlags::IN)];
    retry_on_intr(|| poll(&mut pipes, None))?;
    Ok(pipes[1].revents().is_empty())
}

fn write(to: &mut impl Write, lines: &[u8]) -> io::Result<()> {
    let _turn = WRITING.lock();
    to.write_all(lines)?;
    to.flush()
}
