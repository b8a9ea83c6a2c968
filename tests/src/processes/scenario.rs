//! One piece of rank code, run over each kind of link.

use std::{thread, time::Duration};

use allfold::{Builder, Communicator};

use super::{Job, Notes, TooSlow, as_rank, retry_if_slow};
use crate::{CALL_TIMEOUT, watchdog};

/// The ranks of a test. A test runs one scenario, and nothing before it.
pub struct Scenario {
    size: usize,
    builder: Builder,
}

impl Scenario {
    /// A world of `size`, whose timeouts no busy machine reaches.
    pub fn of(size: usize) -> Self {
        Self { size, builder: Communicator::builder().timeout(2 * CALL_TIMEOUT).liveness(CALL_TIMEOUT) }
    }

    /// Sets the liveness timeout.
    pub fn liveness(self, liveness: Duration) -> Self {
        Self { builder: self.builder.liveness(liveness), ..self }
    }

    /// Runs `rank` in processes over shared memory and each socket link, and in threads over memory.
    pub fn on_every_link(self, rank: impl Fn(Communicator, &Notes) + Sync) {
        self.run(&["memory", "shm", "tls", "quic", "tcp"], rank);
    }

    /// Runs `rank` in processes over shared memory and each socket link.
    pub fn in_processes(self, rank: impl Fn(Communicator, &Notes) + Sync) {
        self.run(&["shm", "tls", "quic", "tcp"], rank);
    }

    /// Runs `rank` in processes over shared memory.
    pub fn over_shared_memory(self, rank: impl Fn(Communicator, &Notes) + Sync) {
        self.run(&["shm"], rank);
    }

    fn run(self, links: &[&str], rank: impl Fn(Communicator, &Notes) + Sync) {
        as_rank(|notes| rank(self.builder.clone().connect().unwrap(), notes));
        let attempt = |link| if link == "memory" { self.in_threads(&rank) } else { self.over(link) };
        let test = thread::current();
        // Most of these tests only wait, so the links run side by side.
        thread::scope(|scope| {
            for &link in links {
                let thread = thread::Builder::new().name(test.name().unwrap().to_owned());
                thread.spawn_scoped(scope, move || retry_if_slow(|| attempt(link))).unwrap();
            }
        });
    }

    fn over(&self, link: &str) -> Result<(), TooSlow> {
        let mut job = Job::default();
        println!("job {} is over {link}", job.master_port);
        for rank in 0..self.size {
            job.start(job.rank(rank, self.size, &[]).env("ALLFOLD_TRANSPORT", link));
        }
        job.finish()
    }

    fn in_threads(&self, rank: &(impl Fn(Communicator, &Notes) + Sync)) -> Result<(), TooSlow> {
        let (job, _watchdog) = (Job::default(), watchdog());
        thread::scope(|scope| {
            for world in self.builder.clone().connect_local(self.size).unwrap() {
                scope.spawn(|| rank(world, &job.notes));
            }
        });
        job.finish()
    }
}
