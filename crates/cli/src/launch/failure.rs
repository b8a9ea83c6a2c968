//! How a rank failed, in words and as an exit status.

use std::{
    ffi::OsStr,
    io::{self, ErrorKind},
};

use signal_hook::low_level::signal_name;

use super::system::Member;

/// What most programs exit with after any error, such as that a peer has left.
pub const PLAIN_FAILURE: u8 = 1;
/// The shell's statuses for a program that could not be started.
const NOT_FOUND: u8 = 127;
const NOT_EXECUTABLE: u8 = 126;

/// How many ranks a message lists.
const MAX_LISTED: usize = 8;

pub struct Failure {
    pub rank: usize,
    pub message: String,
    /// What a shell would give for it.
    pub status: u8,
}

impl Failure {
    pub fn to_start(rank: usize, program: &OsStr, error: io::Error) -> Self {
        let status = if error.kind() == ErrorKind::NotFound { NOT_FOUND } else { NOT_EXECUTABLE };
        Self { rank, message: format!("cannot start {program:?} as rank {rank}: {error}"), status }
    }
}

/// How a process ended.
pub enum Ending {
    Exited(i32),
    /// By this signal.
    #[cfg_attr(windows, expect(dead_code))]
    Killed(i32),
    Unknown,
}

/// How a rank ended, if it has.
pub fn exit_of(rank: usize, process: &mut Member) -> Option<Result<(), Failure>> {
    let (how, status) = match process.ending()? {
        Ending::Exited(0) => return Some(Ok(())),
        Ending::Exited(status) => {
            (format!("exited with status {status}"), status.try_into().unwrap_or(PLAIN_FAILURE))
        }
        Ending::Killed(signal) => {
            let name = signal_name(signal).map(|name| format!(" ({name})")).unwrap_or_default();
            (format!("was killed by signal {signal}{name}"), status_of_signal(signal))
        }
        Ending::Unknown => ("ended with an unknown status".to_owned(), PLAIN_FAILURE),
    };
    Some(Err(Failure { rank, message: format!("rank {rank} (pid {}) {how}", process.id()), status }))
}

pub fn status_of_signal(signal: i32) -> u8 {
    (128 + signal) as u8
}

/// Such as "rank 1" or "ranks 1, 2".
pub fn list_ranks(mut ranks: Vec<usize>) -> String {
    ranks.sort_unstable();
    let listed = ranks.iter().take(MAX_LISTED).map(usize::to_string).collect::<Vec<_>>().join(", ");
    match ranks.len() {
        1 => format!("rank {listed}"),
        ..=MAX_LISTED => format!("ranks {listed}"),
        count => format!("ranks {listed} and {} more", count - MAX_LISTED),
    }
}
