//! Starts a test's processes, and sees that each passes and none outlives the test.

use std::{
    env,
    fs::{self, File},
    net::Ipv4Addr,
    process::{self, Child, Command, Stdio},
    sync::atomic::{AtomicU16, Ordering},
    thread,
    time::Duration,
};

use rustix::process::{Pid, Signal, kill_process, set_parent_process_death_signal};
use tempfile::TempDir;

use super::{
    Notes,
    notes::{NUMBER, TOO_SLOW, died_on_purpose},
};
use crate::watchdog;

const ROLE: &str = "ALLFOLD_TEST_ROLE";
const FOLDER: &str = "ALLFOLD_TEST_NOTES";

/// The rest of the environment is dropped, so that a user's own settings change no test.
const INHERITED: [&str; 4] = ["PATH", "LD_LIBRARY_PATH", "TMPDIR", "RUST_BACKTRACE"];

/// Below the ports that the system hands out, so that no socket takes one by chance.
static NEXT_PORT: AtomicU16 = AtomicU16::new(21_000);

/// In a process that was started as a rank, runs `body` and exits. Elsewhere it does nothing.
pub fn as_rank(body: impl FnOnce(&Notes)) {
    as_role("rank", body);
}

/// [`as_rank`] for a process that [`Job::command`] gave another `role`.
pub fn as_role(role: &str, body: impl FnOnce(&Notes)) {
    if env::var(ROLE).is_ok_and(|own| own == role) {
        set_parent_process_death_signal(Some(Signal::KILL)).unwrap();
        let notes = Notes::at(env::var_os(FOLDER).unwrap().into());
        body(&notes);
        notes.post(&passed(&env::var(NUMBER).unwrap()));
        process::exit(0);
    }
}

/// A run in which all went right, but something took longer than allfold promises.
#[derive(Debug)]
pub struct TooSlow(pub(super) String);

/// Runs `attempt` until it is in time. A busy machine can make one run late, but not all.
pub fn retry_if_slow(mut attempt: impl FnMut() -> Result<(), TooSlow>) {
    let misses: Vec<_> = (0..4).map_while(|_| attempt().err()).map(|TooSlow(miss)| miss).collect();
    assert!(misses.len() < 4, "every attempt was late: {misses:#?}");
}

/// The processes of one run of a test. Dropping it kills them.
pub struct Job {
    /// Shared with all of the job's processes.
    pub notes: Notes,
    /// A loopback address that no other test process uses.
    pub master_addr: Ipv4Addr,
    /// A port that no other job of this process uses.
    pub master_port: u16,
    test: String,
    processes: Vec<Child>,
    folder: TempDir,
}

impl Default for Job {
    fn default() -> Self {
        let folder = tempfile::tempdir().unwrap();
        Self {
            notes: Notes::at(folder.path().into()),
            // A process id has at most 22 bits.
            master_addr: Ipv4Addr::from_bits(Ipv4Addr::new(127, 64, 0, 0).to_bits() | process::id()),
            master_port: NEXT_PORT.fetch_add(1, Ordering::Relaxed),
            test: thread::current().name().expect("a test's thread has its name").to_owned(),
            processes: Vec::new(),
            folder,
        }
    }
}

impl Job {
    /// Runs this test in `role`, through the words of `wrapper` if there are any.
    pub fn command(&self, role: &str, wrapper: &[&str]) -> Command {
        let binary = env::current_exe().unwrap();
        let test = [binary.to_str().unwrap(), &self.test, "--exact", "--include-ignored", "--nocapture"];
        let words = [wrapper, &test].concat();
        let mut command = Command::new(words[0]);
        command.args(&words[1..]).env_clear().env(ROLE, role).env(FOLDER, self.folder.path());
        command.envs(env::vars_os().filter(|(name, _)| INHERITED.iter().any(|kept| name == kept)));
        command
    }

    /// Runs this test as `rank` of `size`, with the variables that a launcher would set.
    pub fn rank(&self, rank: usize, size: usize, wrapper: &[&str]) -> Command {
        let mut command = self.command("rank", wrapper);
        command.env("RANK", rank.to_string()).env("WORLD_SIZE", size.to_string());
        command.env("MASTER_ADDR", self.master_addr.to_string());
        command.env("MASTER_PORT", self.master_port.to_string()).env("ALLFOLD_TIMEOUT", "60s");
        command
    }

    /// Starts a process of the job.
    pub fn start(&mut self, command: &mut Command) {
        let number = self.processes.len().to_string();
        let log = File::create(self.folder.path().join(format!("{number}.log"))).unwrap();
        command.env(NUMBER, number).stdin(Stdio::null()).stdout(log.try_clone().unwrap()).stderr(log);
        let started = command.spawn();
        self.processes.push(started.unwrap_or_else(|error| panic!("{:?}: {error}", command.get_program())));
    }

    /// Sends `signal` to the process that was started as `number`. It may die of that.
    pub fn signal(&mut self, number: usize, signal: Signal) {
        kill_process(Pid::from_child(&self.processes[number]), signal).unwrap();
        if signal == Signal::KILL {
            self.notes.post(&died_on_purpose(&number.to_string()));
            self.processes[number].wait().unwrap();
        }
    }

    /// Waits until every process has passed, or has died on purpose. Panics if one fails.
    pub fn finish(self) -> Result<(), TooSlow> {
        let _watchdog = watchdog();
        self.finish_unwatched()
    }

    /// [`Job::finish`] with no time limit, for a job that has its own.
    pub fn finish_unwatched(mut self) -> Result<(), TooSlow> {
        let mut running: Vec<usize> = (0..self.processes.len()).collect();
        while !running.is_empty() {
            thread::sleep(Duration::from_millis(10));
            running.retain(|&number| {
                // One that died on purpose is not reaped yet: the others must notice its death without that.
                let name = number.to_string();
                if self.notes.has(&died_on_purpose(&name)) {
                    return false;
                }
                let Some(status) = self.processes[number].try_wait().unwrap() else { return true };
                let has_passed = status.success() && self.notes.has(&passed(&name));
                assert!(has_passed || self.notes.has(&died_on_purpose(&name)), "process {number}: {status}");
                false
            });
        }
        if self.notes.has(TOO_SLOW) { Err(TooSlow(self.notes.read(TOO_SLOW))) } else { Ok(()) }
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        for (number, process) in self.processes.iter_mut().enumerate() {
            let _ = process.kill();
            let _ = process.wait();
            let log =
                fs::read_to_string(self.folder.path().join(format!("{number}.log"))).unwrap_or_default();
            for line in log.lines().filter(|line| !line.is_empty() && *line != "running 1 test") {
                println!("[job {}, process {number}] {line}", self.master_port);
            }
        }
    }
}

fn passed(number: &str) -> String {
    format!("process {number} passed")
}
