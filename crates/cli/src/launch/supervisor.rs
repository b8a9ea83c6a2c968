//! Watches the ranks, and ends them all when too many fail or the launcher is told to stop.

use std::{
    io::{self, ErrorKind, IsTerminal, PipeReader, PipeWriter, Write},
    mem,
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
use nix::sys::signal::SigSet;
use rustix::process::{Pid, Signal, WaitId, WaitIdOptions, waitid};
use signal_hook::{
    consts::{SIGCHLD, SIGCONT, SIGINT, SIGTERM, SIGTSTP},
    iterator::Signals,
    low_level::{emulate_default_handler, signal_name},
};

use super::{
    descriptors::{self, DescriptorLimit},
    group::ProcessGroup,
    output,
};
use crate::print_message;

/// After a rank fails, how long the others get to notice and print their own errors.
const TIME_TO_NOTICE: Duration = Duration::from_secs(1);
/// How long they then get between SIGTERM and SIGKILL.
const TIME_TO_TERMINATE: Duration = Duration::from_secs(2);
/// How long ranks get to act on the user's Ctrl-C or SIGTERM. A second one cuts it short.
const TIME_TO_CLEAN_UP: Duration = Duration::from_secs(5);
/// How long what the ranks leave behind, such as a `tee`, gets to finish writing.
const TIME_TO_FLUSH: Duration = Duration::from_millis(250);

enum Event {
    /// The ranks' standard outputs have all ended, or else their standard errors.
    Forwarded(io::Result<()>),
    Signalled(Signal),
}

/// What most programs exit with after any error, such as that a peer has left.
const PLAIN_FAILURE: u8 = 1;
/// How many further failed ranks the last line lists.
const MAX_LISTED: usize = 8;

struct Failure {
    rank: usize,
    message: String,
    /// What a shell would give for it.
    status: u8,
}

/// The running ranks of a job. Dropping it kills them.
pub struct Supervisor {
    group: ProcessGroup,
    limit: DescriptorLimit,
    events: Receiver<Event>,
    sender: Sender<Event>,
    /// Closing the writer tells the threads that forward output to finish.
    stop: (Arc<PipeReader>, Option<PipeWriter>),
    /// The ranks' standard outputs and standard errors, until all ranks have started.
    pipes: [Vec<PipeReader>; 2],
    running: Vec<(usize, Pid)>,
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
    pub fn new(ranks: usize, spare_ranks: usize) -> Result<Self> {
        let limit = DescriptorLimit::raise(ranks)?;
        let (sender, events) = mpsc::channel();
        let mut signals =
            Signals::new([SIGCHLD, SIGINT, SIGTERM, SIGTSTP, SIGCONT]).context("cannot catch signals")?;
        // A parent may have left it blocked, and then no rank's end would be seen.
        SigSet::from(nix::sys::signal::SIGCHLD).thread_unblock().context("cannot unblock SIGCHLD")?;
        let signalled = sender.clone();
        spawn(move || {
            for signal in signals.forever().filter_map(Signal::from_named_raw) {
                let _ = signalled.send(Event::Signalled(signal));
            }
        })?;
        let (stop_reader, stop_writer) = io::pipe().context("cannot make a pipe")?;
        Ok(Self {
            group: ProcessGroup::new().context("cannot start /bin/sh to guard the ranks")?,
            limit,
            events,
            sender,
            stop: (Arc::new(stop_reader), Some(stop_writer)),
            pipes: Default::default(),
            running: Vec::new(),
            open_streams: 0,
            spare_ranks,
            failures: Vec::new(),
            has_terminated: false,
            lost_output: None,
            interruptions: Vec::new(),
        })
    }

    /// Starts `command` as `rank`, and takes those of its streams that are piped.
    pub fn start(&mut self, rank: usize, command: &mut Command) -> io::Result<()> {
        let child = self.limit.lowered(|| self.group.spawn(command))?;
        self.running.push((rank, Pid::from_child(child)));
        let streams = [child.stdout.take().map(OwnedFd::from), child.stderr.take().map(OwnedFd::from)];
        for (pipes, stream) in self.pipes.iter_mut().zip(streams) {
            pipes.extend(stream.map(descriptors::move_up).transpose()?.map(PipeReader::from));
        }
        // Failures are noted as they come, since their order decides the status.
        while let Ok(event) = self.events.try_recv() {
            self.handle(event);
        }
        Ok(())
    }

    /// Whether the user has asked for an end.
    pub fn is_interrupted(&self) -> bool {
        !self.interruptions.is_empty()
    }

    fn forward(
        &mut self,
        pipes: Vec<PipeReader>,
        to: impl Write + IsTerminal + Send + 'static,
    ) -> Result<()> {
        let (stop, sender) = (self.stop.0.clone(), self.sender.clone());
        self.open_streams += 1;
        spawn(move || {
            let _ = sender.send(Event::Forwarded(output::forward(pipes, to, &stop)));
        })
    }

    /// Passes on the output until the job's end, says what went wrong if anything did, and gives
    /// the exit status.
    pub fn wait(mut self) -> Result<ExitCode> {
        let [outputs, errors] = mem::take(&mut self.pipes);
        self.forward(outputs, io::stdout())?;
        self.forward(errors, io::stderr())?;
        self.end_ranks();
        self.wait_until(Some(TIME_TO_FLUSH), |job| job.open_streams == 0);
        self.group.signal(Signal::KILL);
        self.stop.1 = None;
        // A slow reader of the output may take as long as it likes, unless the user wants an end.
        self.wait_until(None, |job| job.open_streams == 0 || job.is_interrupted());
        self.wait_until(Some(TIME_TO_FLUSH), |job| job.open_streams == 0);
        Ok(self.report())
    }

    fn end_ranks(&mut self) {
        let ended = |job: &Self| job.running.is_empty() || job.is_interrupted();
        self.wait_until(None, |job| ended(job) || !job.failures.is_empty());
        self.wait_until(Some(TIME_TO_NOTICE), ended);
        if !ended(self) {
            self.has_terminated = true;
            self.group.signal(Signal::TERM);
            self.wait_until(Some(TIME_TO_TERMINATE), ended);
        }
        if self.is_interrupted() {
            self.wait_until(Some(TIME_TO_CLEAN_UP), |job| {
                job.running.is_empty() || job.interruptions.len() > 1
            });
        }
        if !self.running.is_empty() {
            self.group.signal(Signal::KILL);
            self.wait_until(Some(TIME_TO_TERMINATE), |job| job.running.is_empty());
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
            Event::Signalled(Signal::CHILD) => self.collect_exits(),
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

    /// One SIGCHLD can stand for any number of ranks.
    fn collect_exits(&mut self) {
        for (rank, pid) in mem::take(&mut self.running) {
            match exit_of(rank, pid) {
                None => self.running.push((rank, pid)),
                Some(Err(failure)) if !self.has_terminated && !self.is_interrupted() => {
                    if self.spare_ranks > 0 {
                        self.spare_ranks -= 1;
                        print_message(format_args!("{}; the job goes on", failure.message));
                    } else {
                        self.failures.push(failure);
                    }
                }
                Some(_) => {}
            }
        }
    }

    fn report(&self) -> ExitCode {
        if let Some(error) = &self.lost_output {
            print_message(format_args!("cannot pass on the ranks' output: {error}"));
        }
        // The culprit says goodbye before it exits, so the ranks that it fails can exit sooner.
        if let Some(failure) = self.failures.iter().min_by_key(|failure| failure.status == PLAIN_FAILURE) {
            let others = self.failures.iter().map(|other| other.rank).filter(|&rank| rank != failure.rank);
            print_message(format_args!("{}{}", failure.message, also_failed(others.collect())));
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
    let listed = ranks.iter().take(MAX_LISTED).map(usize::to_string).collect::<Vec<_>>().join(", ");
    match ranks.len() {
        0 => String::new(),
        1 => format!("; rank {listed} failed too"),
        2..=MAX_LISTED => format!("; ranks {listed} failed too"),
        count => format!("; ranks {listed} and {} more failed too", count - MAX_LISTED),
    }
}

/// How a rank ended, if it has. It is not reaped.
fn exit_of(rank: usize, pid: Pid) -> Option<Result<(), Failure>> {
    let options = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT | WaitIdOptions::NOHANG;
    let exit = waitid(WaitId::Pid(pid), options).transpose()?;
    let (how, status) = match exit.ok().map(|exit| (exit.exit_status(), exit.terminating_signal())) {
        Some((Some(0), _)) => return Some(Ok(())),
        Some((Some(status), _)) => (format!("exited with status {status}"), status as u8),
        Some((_, Some(signal))) => {
            let name = signal_name(signal).map(|name| format!(" ({name})")).unwrap_or_default();
            (format!("was killed by signal {signal}{name}"), status_of_signal(signal))
        }
        _ => ("ended with an unknown status".to_owned(), 1),
    };
    Some(Err(Failure { rank, message: format!("rank {rank} (pid {}) {how}", pid.as_raw_pid()), status }))
}

fn status_of_signal(signal: i32) -> u8 {
    (128 + signal) as u8
}

fn spawn(work: impl FnOnce() + Send + 'static) -> Result<()> {
    thread::Builder::new().spawn(work).map(drop).context("cannot start a thread")
}
