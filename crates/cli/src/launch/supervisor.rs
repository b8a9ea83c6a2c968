//! Watches the ranks, and ends them all when too many fail or the launcher is told to stop.

use std::{
    io::{self, ErrorKind, IsTerminal, PipeReader, PipeWriter, Write},
    os::fd::OwnedFd,
    process::{Command, ExitCode},
    sync::{
        Arc,
        mpsc::{self, Receiver, Sender},
    },
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use rustix::{
    io::retry_on_intr,
    process::{Pid, Signal, WaitId, WaitIdOptions, waitid},
};
use signal_hook::{
    consts::{SIGCONT, SIGINT, SIGTERM, SIGTSTP},
    iterator::Signals,
    low_level::{emulate_default_handler, signal_name},
};

use super::{group::ProcessGroup, output};
use crate::complain;

/// After a rank fails, how long the others get to notice and print their own errors.
const TIME_TO_NOTICE: Duration = Duration::from_secs(1);
/// How long they then get between SIGTERM and SIGKILL.
const TIME_TO_TERMINATE: Duration = Duration::from_secs(2);
/// How long ranks get to act on the user's Ctrl-C or SIGTERM. A second one cuts it short.
const TIME_TO_CLEAN_UP: Duration = Duration::from_secs(5);
/// How long what the ranks leave behind, such as a `tee`, gets to finish writing.
const TIME_TO_FLUSH: Duration = Duration::from_millis(250);

enum Event {
    Exited(Result<(), Failure>),
    /// One of a rank's two streams has ended, or could not be passed on.
    Forwarded(io::Result<()>),
    Signalled(Signal),
}

/// What most programs exit with after any error, such as that a peer has left.
const PLAIN_FAILURE: u8 = 1;
/// How many further failed ranks the last line lists.
const MOST_LISTED: usize = 8;

struct Failure {
    rank: usize,
    message: String,
    /// What a shell would give for it.
    status: u8,
}

/// The running ranks of a job. Dropping it kills them.
pub struct Supervisor {
    group: ProcessGroup,
    events: Receiver<Event>,
    sender: Sender<Event>,
    /// Closing the writer tells the threads that forward output to finish.
    stop: (Arc<PipeReader>, Option<PipeWriter>),
    running: usize,
    open_streams: usize,
    /// How many more ranks may fail without ending the job.
    spare_ranks: usize,
    /// The failure that ended the job, and those that followed before the launcher stepped in.
    failures: Vec<Failure>,
    has_terminated: bool,
    lost_output: Option<io::Error>,
    /// The user's signals that ask for an end.
    interruptions: Vec<Signal>,
}

impl Supervisor {
    pub fn new(spare_ranks: usize) -> Result<Self> {
        let (sender, events) = mpsc::channel();
        let mut signals =
            Signals::new([SIGINT, SIGTERM, SIGTSTP, SIGCONT]).context("cannot catch signals")?;
        let signalled = sender.clone();
        spawn(move || {
            for signal in signals.forever().filter_map(Signal::from_named_raw) {
                let _ = signalled.send(Event::Signalled(signal));
            }
        })
        .context("cannot start a thread")?;
        let (stop_reader, stop_writer) = io::pipe().context("cannot make a pipe")?;
        Ok(Self {
            group: ProcessGroup::new().context("cannot start /bin/sh to guard the ranks")?,
            events,
            sender,
            stop: (Arc::new(stop_reader), Some(stop_writer)),
            running: 0,
            open_streams: 0,
            spare_ranks,
            failures: Vec::new(),
            has_terminated: false,
            lost_output: None,
            interruptions: Vec::new(),
        })
    }

    /// Starts `command` as `rank`, and passes on those of its streams that are piped.
    pub fn start(&mut self, rank: usize, command: &mut Command) -> io::Result<()> {
        let child = self.group.spawn(command)?;
        let (pid, stdout, stderr) = (Pid::from_child(child), child.stdout.take(), child.stderr.take());
        if let Some(stdout) = stdout {
            self.forward(stdout.into(), io::stdout())?;
        }
        if let Some(stderr) = stderr {
            self.forward(stderr.into(), io::stderr())?;
        }
        let sender = self.sender.clone();
        self.running += 1;
        spawn(move || {
            let _ = sender.send(Event::Exited(wait_for_exit(rank, pid)));
        })
    }

    fn forward(&mut self, from: OwnedFd, to: impl Write + IsTerminal + Send + 'static) -> io::Result<()> {
        let (stop, sender) = (self.stop.0.clone(), self.sender.clone());
        self.open_streams += 1;
        spawn(move || {
            let _ = sender.send(Event::Forwarded(output::forward(from.into(), to, &stop)));
        })
    }

    /// Waits for the job's end, says what went wrong if anything did, and gives the exit status.
    pub fn wait(mut self) -> ExitCode {
        self.end_ranks();
        self.wait_until(Some(TIME_TO_FLUSH), |job| job.open_streams == 0);
        self.group.signal(Signal::KILL);
        self.stop.1 = None;
        // A slow reader of the output may take as long as it likes, unless the user wants an end.
        self.wait_until(None, |job| job.open_streams == 0 || !job.interruptions.is_empty());
        self.wait_until(Some(TIME_TO_FLUSH), |job| job.open_streams == 0);
        self.report()
    }

    fn end_ranks(&mut self) {
        let ended = |job: &Self| job.running == 0 || !job.interruptions.is_empty();
        self.wait_until(None, |job| ended(job) || !job.failures.is_empty());
        self.wait_until(Some(TIME_TO_NOTICE), ended);
        if !ended(self) {
            self.has_terminated = true;
            self.group.signal(Signal::TERM);
            self.wait_until(Some(TIME_TO_TERMINATE), ended);
        }
        if !self.interruptions.is_empty() {
            self.wait_until(Some(TIME_TO_CLEAN_UP), |job| job.running == 0 || job.interruptions.len() > 1);
        }
        if self.running > 0 {
            self.group.signal(Signal::KILL);
            self.wait_until(Some(TIME_TO_TERMINATE), |job| job.running == 0);
        }
    }

    fn wait_until(&mut self, limit: Option<Duration>, is_done: impl Fn(&Self) -> bool) {
        let deadline = limit.map(|limit| Instant::now() + limit);
        while !is_done(self) {
            let event = match deadline {
                Some(deadline) => self.events.recv_timeout(deadline.duration_since(Instant::now())).ok(),
                None => self.events.recv().ok(),
            };
            let Some(event) = event else { return };
            self.handle(event);
        }
    }

    fn handle(&mut self, event: Event) {
        match event {
            Event::Exited(outcome) => {
                self.running -= 1;
                match outcome.err().filter(|_| !self.has_terminated && self.interruptions.is_empty()) {
                    Some(failure) if self.spare_ranks > 0 => {
                        self.spare_ranks -= 1;
                        complain(format_args!("{}; the job goes on", failure.message));
                    }
                    Some(failure) => self.failures.push(failure),
                    None => {}
                }
            }
            Event::Forwarded(outcome) => {
                self.open_streams -= 1;
                // A reader that has seen enough, such as `head`, is no failure of the job.
                if let Some(error) = outcome.err().filter(|error| error.kind() != ErrorKind::BrokenPipe) {
                    self.lost_output.get_or_insert(error);
                }
            }
            Event::Signalled(signal) => {
                self.group.signal(signal);
                match signal.as_raw() {
                    SIGTSTP => drop(emulate_default_handler(SIGTSTP)),
                    SIGCONT => {}
                    _ => self.interruptions.push(signal),
                }
            }
        }
    }

    fn report(&self) -> ExitCode {
        if let Some(error) = &self.lost_output {
            complain(format_args!("cannot pass on the ranks' output: {error}"));
        }
        // The culprit says goodbye before it exits, so the ranks that it fails can exit sooner.
        if let Some(failure) = self.failures.iter().min_by_key(|failure| failure.status == PLAIN_FAILURE) {
            let others = self.failures.iter().map(|other| other.rank).filter(|&rank| rank != failure.rank);
            complain(format_args!("{}{}", failure.message, also_failed(others.collect())));
            return failure.status.into();
        }
        match self.interruptions.first() {
            Some(signal) => status_of_signal(signal.as_raw()).into(),
            None if self.lost_output.is_some() => ExitCode::FAILURE,
            None => ExitCode::SUCCESS,
        }
    }
}

fn also_failed(mut ranks: Vec<usize>) -> String {
    ranks.sort_unstable();
    let listed = ranks.iter().take(MOST_LISTED).map(usize::to_string).collect::<Vec<_>>().join(", ");
    match ranks.len() {
        0 => String::new(),
        1 => format!("; rank {listed} failed too"),
        2..=MOST_LISTED => format!("; ranks {listed} failed too"),
        count => format!("; ranks {listed} and {} more failed too", count - MOST_LISTED),
    }
}

/// Waits for a rank to end, without reaping it.
fn wait_for_exit(rank: usize, pid: Pid) -> Result<(), Failure> {
    let exit = retry_on_intr(|| waitid(WaitId::Pid(pid), WaitIdOptions::EXITED | WaitIdOptions::NOWAIT));
    let (how, status) = match exit.ok().flatten().map(|exit| (exit.exit_status(), exit.terminating_signal()))
    {
        Some((Some(0), _)) => return Ok(()),
        Some((Some(status), _)) => (format!("exited with status {status}"), status as u8),
        Some((_, Some(signal))) => {
            let name = signal_name(signal).map(|name| format!(" ({name})")).unwrap_or_default();
            (format!("was killed by signal {signal}{name}"), status_of_signal(signal))
        }
        _ => ("ended with an unknown status".to_owned(), 1),
    };
    Err(Failure { rank, message: format!("rank {rank} (pid {}) {how}", pid.as_raw_pid()), status })
}

fn status_of_signal(signal: i32) -> u8 {
    (128 + signal) as u8
}

fn spawn(work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    thread::Builder::new().spawn(work).map(drop)
}
