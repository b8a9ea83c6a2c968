//! Who started a process, as far as Linux's `/proc` tells.

use std::{fs, iter, process};

struct Process {
    pid: u32,
    name: String,
    parent: u32,
    group: u32,
    session: u32,
    has_terminal: bool,
}

impl Process {
    fn read(pid: u32) -> Option<Self> {
        let stat = fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
        let (name, rest) = stat.split_once('(')?.1.rsplit_once(')')?;
        let mut numbers = rest.split_whitespace().skip(1).map(|field| field.parse().ok());
        let mut next = || numbers.next().flatten();
        let (parent, group, session, terminal) = (next()?, next()?, next()?, next()?);
        Some(Self { pid, name: name.into(), parent, group, session, has_terminal: terminal != 0 })
    }
}

/// The id of the nearest ancestor with this `name`.
pub(super) fn find(name: &str) -> Option<u32> {
    line_of(process::id()).find(|process| process.name == name).map(|process| process.pid)
}

/// Whether process `pid` is `ancestor`, or was started by it.
pub(crate) fn descends_from(pid: u32, ancestor: u32) -> bool {
    line_of(pid).any(|process| process.pid == ancestor)
}

/// Process `pid`, and then its ancestors.
fn line_of(pid: u32) -> impl Iterator<Item = Process> {
    iter::successors(Process::read(pid), |child| Process::read(child.parent))
}

pub(super) fn parent() -> Option<u32> {
    #[cfg(unix)]
    return Some(std::os::unix::process::parent_id());
    #[cfg(not(unix))]
    None
}

/// Whether an interactive shell started it. Only such a shell gives each command a group of its own.
pub(super) fn is_shell_job() -> bool {
    Process::read(process::id()).is_some_and(|own| own.has_terminal && own.group != own.session)
}
