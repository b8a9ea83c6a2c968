//! Runs a few processes side by side, within a time limit.

use std::{
    env,
    fs::File,
    io::{self, Seek},
    net::{Ipv4Addr, UdpSocket},
    process::{Child, Command, Stdio},
    thread,
    time::{Duration, Instant},
};

use crate::row::{Finding, Result, Verdict};

/// Followed by a row's number, it makes this program one of that row's ranks.
pub const ROW_FLAG: &str = "--rank-of-row";
/// So that one row that hangs leaves time for the others.
const ROW_LIMIT: Duration = Duration::from_secs(80);
/// A row that is cut shorter than this would fail for no fault of its own.
const MIN_LIMIT: Duration = Duration::from_secs(15);

/// Runs the row with this `index`.
pub fn run(index: usize, processes: usize, time_left: Duration) -> Finding {
    if time_left < MIN_LIMIT {
        return Finding::new(Verdict::Skipped, "the five minutes are over; name the row to run it alone");
    }
    let attempt = || -> Result<Finding> {
        let port = UdpSocket::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port();
        let mut command = Command::new(env::current_exe()?);
        command.args([ROW_FLAG, &index.to_string()]);
        command.env("MASTER_ADDR", "127.0.0.1").env("MASTER_PORT", port.to_string());
        let output = run_ranks(&mut command, processes, time_left.min(ROW_LIMIT))?;
        Ok(output.lines().rev().find_map(Finding::parse).ok_or("it printed no result")?)
    };
    attempt().unwrap_or_else(|error| Finding::new(Verdict::Failed, error))
}

/// Runs `command` as each of `size` ranks, and returns what rank 0 printed, or the first error.
pub fn run_ranks(command: &mut Command, size: usize, limit: Duration) -> Result<String> {
    let mut ranks = Vec::new();
    for rank in 0..size {
        let (stdout, stderr) = (tempfile::tempfile()?, tempfile::tempfile()?);
        command.env("RANK", rank.to_string()).env("WORLD_SIZE", size.to_string());
        command.stdin(Stdio::null()).stdout(stdout.try_clone()?).stderr(stderr.try_clone()?);
        ranks.push(Rank { process: command.spawn()?, stdout, stderr });
    }
    let start = Instant::now();
    loop {
        let mut is_running = false;
        for (index, rank) in ranks.iter_mut().enumerate() {
            match rank.process.try_wait()? {
                Some(status) if !status.success() => {
                    return Err(format!("process {index}, {status}: {}", last_errors(&mut ranks)?).into());
                }
                status => is_running |= status.is_none(),
            }
        }
        if !is_running {
            return Ok(read(&mut ranks[0].stdout)?);
        }
        if start.elapsed() > limit {
            return Err(format!("it did not end within {} s", limit.as_secs()).into());
        }
        thread::sleep(Duration::from_millis(20));
    }
}

/// Passes on the ranks' standard error, and returns the last line of each.
fn last_errors(ranks: &mut [Rank]) -> io::Result<String> {
    // The rank that found the fault may be the last to say so.
    thread::sleep(Duration::from_millis(300));
    let mut last_lines = Vec::new();
    for rank in ranks {
        let text = read(&mut rank.stderr)?;
        eprint!("{text}");
        last_lines.extend(text.lines().rfind(|line| !line.starts_with("note:")).map(str::to_owned));
    }
    last_lines.dedup();
    Ok(last_lines.join("; "))
}

fn read(file: &mut File) -> io::Result<String> {
    file.rewind()?;
    io::read_to_string(file)
}

struct Rank {
    process: Child,
    stdout: File,
    stderr: File,
}

impl Drop for Rank {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
