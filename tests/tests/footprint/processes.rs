//! Runs a test's ranks as processes, each of which is this binary running only that test.

use std::{
    env,
    process::{Command, Stdio},
    thread,
};

use allfold::{FolderStore, TransportKind};
use allfold_tests::{Links, watchdog};

/// Set in the ranks, to the folder in which they meet.
const STORE: &str = "ALLFOLD_TEST_STORE";

pub fn in_processes(size: usize, transport: TransportKind, rank: impl FnOnce(&allfold::Communicator)) {
    if let Some(folder) = env::var_os(STORE) {
        let _watchdog = watchdog();
        let builder = Links::Shm.builder(size).transport(transport).interface("lo");
        return rank(&builder.store(FolderStore::new(folder)).connect().unwrap());
    }
    let (folder, test) = (tempfile::tempdir().unwrap(), thread::current());
    let start = |rank: usize| {
        Command::new(env::current_exe().unwrap())
            .args([test.name().unwrap(), "--exact", "--include-ignored", "--nocapture"])
            .envs([("RANK", rank.to_string()), ("WORLD_SIZE", size.to_string())])
            .env(STORE, folder.path())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap()
    };
    let ranks: Vec<_> = (0..size).map(start).collect();
    let mut failures = 0;
    for output in ranks.into_iter().map(|rank| rank.wait_with_output().unwrap()) {
        let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        print!("{text}");
        failures += usize::from(!output.status.success() || !text.contains(" 1 passed"));
    }
    assert_eq!(failures, 0, "ranks failed");
}
