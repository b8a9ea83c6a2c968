//! Watches the ranks, replaces those that fail if it is asked to, and ends them all when too many
//! fail or the launcher is told to stop.

use std::{
    io::{self, ErrorKind, IsTerminal, Write},
    mem,
    process::ExitCode,
    sync::mpsc::{self, Receiver, Sender},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};

use super::{
    Launch,
    failure::{Failure, PLAIN_FAILURE, exit_of, list_ranks, status_of_signal},
    restart::Restarts,
    spawner::{Process, Spawner},
    system::{Forwarder, Inlet, Signal, catch_signals, obey},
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
/// How often the waiting files are looked at, once a rank has succeeded.
const WAITING_CHECK: Duration = Duration::from_millis(100);

enum Event {
    /// The ranks' standard outputs have all ended, or else their standard errors.
    Forwarded,
    CannotForward(io::Error),
    Signalled(Signal),
}

/// The running ranks of a job. Dropping it kills them.
pub struct Supervisor<'a> {
    spawner: Spawner<'a>,
    events: Receiver<Event>,
    /// For standard output and standard error.
    inlets: Vec<Inlet>,
    running: Vec<Process>,
    open_streams: usize,
    restarts: Option<Restarts>,
    /// Whether a rank has succeeded, so that the job admits no more.
    is_finishing: bool,
    /// How many more ranks may fail without ending the job.
    spare_ranks: usize,
    /// The failure that ended the job, and those that followed before the launcher stepped in.
    failures: Vec<Failure>,
    has_terminated: bool,
    lost_output: Option<io::Error>,
    /// Whether the reader of the output has left, which would fail every replacement too.
    is_unread: bool,
    /// The user's signals that ask for an end.
    interruptions: Vec<Signal>,
}

impl<'a> Supervisor<'a> {
    pub fn new(launch: &'a Launch) -> Result<Self> {
        let spawner = Spawner::new(launch)?;
        let (sender, events) = mpsc::channel();
        let (signals, signalled) = (catch_signals()?, sender.clone());
        spawn(move || signals.for_each(|signal| drop(signalled.send(Event::Signalled(signal)))))?;
        Ok(Self {
            spawner,
            events,
            inlets: vec![forward(io::stdout, sender.clone())?, forward(io::stderr, sender)?],
            running: Vec::new(),
            open_streams: 2,
            restarts: launch.max_restarts.map(Restarts::new),
            is_finishing: false,
            spare_ranks: launch.ranks - launch.min_ranks,
            failures: Vec::new(),
            has_terminated: false,
            lost_output: None,
            is_unread: false,
            interruptions: Vec::new(),
        })
    }

    /// Starts `rank`, and passes its output on. The errors are those of [`Spawner::spawn`].
    pub fn start(&mut self, rank: usize) -> Result<Result<(), Failure>> {
        let started = self.spawner.spawn(rank)?.map(|mut process| {
            for (inlet, pipe) in self.inlets.iter().zip(mem::take(&mut process.pipes)) {
                pipe.into_iter().for_each(|pipe| inlet.add(rank, pipe));
            }
            self.running.push(process);
        });
        // Failures are noted as they come, since their order decides the status.
        while let Ok(event) = self.events.try_recv() {
            self.handle(event);
        }
        Ok(started)
    }

    /// Whether the user has asked for an end.
    pub fn is_interrupted(&self) -> bool {
        !self.interruptions.is_empty()
    }

    /// Waits for the job's end, says what went wrong if anything did, and gives the exit status.
    pub fn wait(mut self) -> ExitCode {
        self.watch();
        self.inlets.iter().for_each(Inlet::close);
        self.end_ranks();
        self.wait_until(Some(TIME_TO_FLUSH), |job| job.open_streams == 0);
        self.spawner.signal(Signal::KILL);
        self.inlets.clear();
        // A slow reader of the output may take as long as it likes, unless the user wants an end.
        self.wait_until(None, |job| job.open_streams == 0 || job.is_interrupted());
        self.wait_until(Some(TIME_TO_FLUSH), |job| job.open_streams == 0);
        self.report()
    }

    /// Starts replacements as they fall due, until the job is over or has to be ended.
    fn watch(&mut self) {
        while self.failures.is_empty() && !self.is_interrupted() {
            let now = Instant::now();
            if let Some(rank) = self.restarts.as_mut().and_then(|restarts| restarts.take_due(now)) {
                self.restart(rank);
            } else if let Some(due) = self.restarts.as_ref().and_then(Restarts::next) {
                self.handle_next(Some(due));
            } else if self.running.is_empty() {
                return;
            } else if !self.is_finishing || self.restarts.is_none() {
                self.handle_next(None);
            } else if self.running.iter().all(Process::is_waiting) {
                let ranks = list_ranks(self.running.iter().map(|process| process.rank).collect());
                return print_message(format_args!(
                    "the job is over; ending {ranks}, still waiting to join it"
                ));
            } else {
                self.handle_next(Some(now + WAITING_CHECK));
            }
        }
    }

    fn restart(&mut self, rank: usize) {
        let started = self.start(rank).unwrap_or_else(|error| {
            let message = format!("cannot restart rank {rank}: {error:#}");
            Err(Failure { rank, message, status: PLAIN_FAILURE })
        });
        if let Err(failure) = started {
            self.note(failure, Duration::ZERO);
        }
    }

    fn end_ranks(&mut self) {
        let ended = |job: &Self| job.running.is_empty() || job.is_interrupted();
        self.wait_until(Some(TIME_TO_NOTICE), |job| ended(job) || job.failures.is_empty());
        if !ended(self) {
            self.has_terminated = true;
            self.spawner.signal(Signal::TERM);
            self.wait_until(Some(TIME_TO_TERMINATE), ended);
        }
        if self.is_interrupted() {
            self.wait_until(Some(TIME_TO_CLEAN_UP), |job| {
                job.running.is_empty() || job.interruptions.len() > 1
            });
        }
        if !self.running.is_empty() {
            self.spawner.signal(Signal::KILL);
            self.wait_until(Some(TIME_TO_TERMINATE), |job| job.running.is_empty());
        }
    }

    fn wait_until(&mut self, limit: Option<Duration>, is_done: impl Fn(&Self) -> bool) {
        let deadline = limit.map(|limit| Instant::now() + limit);
        while !is_done(self) && self.handle_next(deadline) {}
    }

    /// Handles one event, and tells whether one came in time.
    fn handle_next(&mut self, deadline: Option<Instant>) -> bool {
        let event = match deadline {
            Some(deadline) => self.events.recv_timeout(deadline.duration_since(Instant::now())).ok(),
            None => self.events.recv().ok(),
        };
        event.map(|event| self.handle(event)).is_some()
    }

    fn handle(&mut self, event: Event) {
        match event {
            Event::Signalled(Signal::CHILD) => self.collect_exits(),
            Event::Forwarded => self.open_streams -= 1,
            // A reader that has seen enough, such as `head`, is no failure of the job.
            Event::CannotForward(error) if error.kind() == ErrorKind::BrokenPipe => self.is_unread = true,
            Event::CannotForward(error) => _ = self.lost_output.get_or_insert(error),
            Event::Signalled(signal) => {
                self.spawner.signal(signal);
                if obey(signal) {
                    self.interruptions.push(signal);
                }
            }
        }
    }

    /// One SIGCHLD can stand for any number of ranks.
    fn collect_exits(&mut self) {
        let mut failed = Vec::new();
        for mut process in mem::take(&mut self.running) {
            match exit_of(process.rank, &mut process.member) {
                None => self.running.push(process),
                Some(Ok(())) => self.is_finishing = true,
                Some(Err(failure)) => failed.push((process, failure)),
            }
        }
        if self.has_terminated || self.is_interrupted() {
            return;
        }
        for (process, failure) in failed {
            if !process.is_waiting() {
                self.note(failure, process.started.elapsed());
            } else if self.is_finishing {
                print_message(format_args!("{} while waiting to join a job that is over", failure.message));
            } else {
                // Waiting is not work, or a rank whose job has gone would be restarted for ever.
                self.note(failure, Duration::ZERO);
            }
        }
    }

    /// Decides what follows from the failure of a process that had `worked` so long.
    fn note(&mut self, mut failure: Failure, worked: Duration) {
        if let Some(restarts) = self.restarts.as_mut().filter(|_| self.failures.is_empty() && !self.is_unread)
        {
            if let Some((count, delay)) = restarts.plan(failure.rank, worked, Instant::now()) {
                let (message, limit) = (failure.message, restarts.limit);
                return print_message(format_args!("{message}; restart {count} of {limit} in {delay:?}"));
            }
            failure.message += "; it has no restarts left";
        }
        if self.spare_ranks > 0 {
            self.spare_ranks -= 1;
            print_message(format_args!("{}; the job goes on", failure.message));
        } else {
            self.failures.push(failure);
        }
    }

    fn report(&self) -> ExitCode {
        if let Some(error) = &self.lost_output {
            print_message(format_args!("cannot pass on the ranks' output: {error}"));
        }
        // The culprit says goodbye before it exits, so the ranks that it fails can exit sooner.
        if let Some(failure) = self.failures.iter().min_by_key(|failure| failure.status == PLAIN_FAILURE) {
            let others = self.failures.iter().map(|other| other.rank).filter(|&rank| rank != failure.rank);
            let others =
                (self.failures.len() > 1).then(|| format!("; {} failed too", list_ranks(others.collect())));
            print_message(format_args!("{}{}", failure.message, others.unwrap_or_default()));
            return failure.status.into();
        }
        match self.interruptions.first() {
            Some(signal) => status_of_signal(signal.as_raw()).into(),
            None if self.lost_output.is_some() => ExitCode::FAILURE,
            None => ExitCode::SUCCESS,
        }
    }
}

/// Starts the thread that writes to what `to` gives.
fn forward<W: Write + IsTerminal + 'static>(to: fn() -> W, events: Sender<Event>) -> Result<Inlet> {
    let (forwarder, inlet) = Forwarder::new().context("cannot make a pipe")?;
    spawn(move || {
        let report = |error| drop(events.send(Event::CannotForward(error)));
        forwarder.run(to, report).unwrap_or_else(report);
        let _ = events.send(Event::Forwarded);
    })?;
    Ok(inlet)
}

fn spawn(work: impl FnOnce() + Send + 'static) -> Result<()> {
    thread::Builder::new().spawn(work).map(drop).context("cannot start a thread")
}
