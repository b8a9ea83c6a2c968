//! Jobs that grow, with ranks as real processes on loopback.

#![cfg(target_os = "linux")]

mod cycles;
mod growing;
mod outsiders;
mod replacing;

use std::{env, process::Command};

use allfold::{Builder, Communicator, Elastic, FolderStore, Result};
use allfold_tests::processes::{Job, Model, Notes, train};

/// Long enough to come from several members at once.
const WEIGHTS: usize = 100_000;

/// Meets through a store if the variable `STORE` is set.
fn builder(notes: &Notes) -> Builder {
    match env::var_os("STORE") {
        Some(_) => {
            Communicator::builder().store(FolderStore::new(notes.folder().join("store"))).interface("lo")
        }
        None => Communicator::builder(),
    }
}

/// Trains as a member of a job that needs `min_ranks`.
fn member(notes: &Notes, min_ranks: usize) -> Result<()> {
    train(&mut Elastic::connect(builder(notes), min_ranks)?, &mut Model::new(WEIGHTS), notes, |_| {})
}

/// Starts a process with this `RANK` of three.
fn start(job: &mut Job, rank: usize, change: impl FnOnce(&mut Command) -> &mut Command) {
    job.start(change(&mut job.rank(rank, 3, &[])));
}

fn await_group(job: &Job, numbers: &[usize]) {
    job.notes.wait(&format!("group {numbers:?}"));
}

fn finish(job: Job) {
    job.notes.post("finish");
    job.finish().unwrap();
}
