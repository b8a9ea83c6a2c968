//! Synchronises a test's ranks through files in a folder, since allfold itself may have failed.

use std::{
    env, fs,
    io::Write,
    path::{Path, PathBuf},
    process, thread,
    time::{Duration, Instant, SystemTime},
};

use allfold::Communicator;
use rustix::process::{Signal, getpid, kill_process};
use tempfile::NamedTempFile;

/// The variable that numbers a job's processes.
pub(super) const NUMBER: &str = "ALLFOLD_TEST_PROCESS";

/// The note that tells of a missed time bound.
pub(super) const TOO_SLOW: &str = "late";

const TIMEOUT: Duration = Duration::from_secs(90);

/// Named notes, which any thread or process of a job can post and wait for.
pub struct Notes(PathBuf);

impl Notes {
    pub(super) fn at(folder: PathBuf) -> Self {
        Self(folder)
    }

    /// Where the notes are. It is removed with the job.
    pub fn folder(&self) -> &Path {
        &self.0
    }

    /// Posts a note that holds `text`.
    pub fn write(&self, name: &str, text: impl ToString) {
        let mut draft = NamedTempFile::new_in(&self.0).unwrap();
        draft.write_all(text.to_string().as_bytes()).unwrap();
        draft.persist(self.0.join(name)).unwrap();
    }

    /// Posts a note that holds the time, for [`Notes::since`].
    pub fn post(&self, name: &str) {
        self.write(name, now().as_nanos());
    }

    /// Whether a note has been posted.
    pub fn has(&self, name: &str) -> bool {
        self.0.join(name).exists()
    }

    /// Waits for a note.
    pub fn wait(&self, name: &str) {
        let start = Instant::now();
        while !self.has(name) {
            assert!(start.elapsed() < TIMEOUT, "no one posted {name:?}");
            thread::sleep(Duration::from_millis(5));
        }
    }

    /// Waits for a note, and gives its text.
    pub fn read(&self, name: &str) -> String {
        self.wait(name);
        fs::read_to_string(self.0.join(name)).unwrap()
    }

    /// The time that has passed since a note was posted.
    pub fn since(&self, name: &str) -> Duration {
        now().saturating_sub(Duration::from_nanos(self.read(name).parse().unwrap()))
    }

    /// Waits until every rank of `world` has come here with this `name`.
    pub fn barrier(&self, name: &str, world: &Communicator) {
        self.barrier_among(name, world.rank(), 0..world.world_size());
    }

    /// Waits until all these `ranks` have come here with this `name`.
    pub fn barrier_among(&self, name: &str, own_rank: usize, ranks: impl IntoIterator<Item = usize>) {
        self.post(&format!("{name} {own_rank}"));
        ranks.into_iter().for_each(|rank| self.wait(&format!("{name} {rank}")));
    }

    /// Makes the run [`TooSlow`](super::TooSlow) if `what` took longer than was `promised`.
    pub fn time(&self, what: &str, took: Duration, promised: Duration) {
        println!("{what} took {took:.1?} of {promised:?}");
        if took > promised {
            self.write(TOO_SLOW, format!("{what} took {took:?}, not {promised:?}"));
        }
    }

    /// Posts the notes `pid` and `death`, and sends this process `signal`, or else just exits.
    pub fn die(&self, signal: Option<Signal>) -> ! {
        self.write("pid", process::id());
        self.post(&died_on_purpose(&env::var(NUMBER).unwrap()));
        self.post("death");
        if let Some(signal) = signal {
            kill_process(getpid(), signal).unwrap();
            thread::sleep(TIMEOUT);
        }
        process::exit(0)
    }
}

pub(super) fn died_on_purpose(number: &str) -> String {
    format!("process {number} died on purpose")
}

fn now() -> Duration {
    SystemTime::UNIX_EPOCH.elapsed().unwrap()
}
