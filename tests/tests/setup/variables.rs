//! What a process makes of a bad environment.

use std::env;

use allfold::{Communicator, ErrorKind};
use allfold_tests::processes::{Job, as_rank};

use crate::support::assert_error;

/// Changes to a good environment, where no value removes a variable, and what the error must say.
const FAULTS: [(&str, &str); 20] = [
    ("RANK", "WORLD_SIZE is set but RANK is not"),
    ("WORLD_SIZE", "RANK is set but WORLD_SIZE is not"),
    ("MASTER_ADDR", "MASTER_PORT is set but MASTER_ADDR is not"),
    ("MASTER_PORT", "MASTER_ADDR is set but MASTER_PORT is not"),
    ("MASTER_ADDR MASTER_PORT", "MASTER_ADDR and MASTER_PORT are not set"),
    ("RANK=first", "RANK is \"first\""),
    ("WORLD_SIZE=0", "WORLD_SIZE is 0"),
    ("LOCAL_RANK=-1", "LOCAL_RANK is \"-1\""),
    ("MASTER_ADDR=localhost:29500", "MASTER_ADDR is \"localhost:29500\""),
    ("MASTER_ADDR=0.0.0.0", "ALLFOLD_SECRET is not set"),
    ("MASTER_PORT=70000", "MASTER_PORT is \"70000\""),
    ("ALLFOLD_SECRET=short", "ALLFOLD_SECRET needs 16 characters"),
    ("ALLFOLD_TRANSPORT=pigeon", "ALLFOLD_TRANSPORT is \"pigeon\""),
    ("ALLFOLD_TIMEOUT=soon", "ALLFOLD_TIMEOUT is \"soon\""),
    ("ALLFOLD_LIVENESS=0", "ALLFOLD_LIVENESS must be longer than zero"),
    ("ALLFOLD_REPRODUCIBLE=maybe", "ALLFOLD_REPRODUCIBLE is \"maybe\""),
    ("ALLFOLD_ALGORITHM=magic", "ALLFOLD_ALGORITHM is \"magic\""),
    ("ALLFOLD_PORT=any", "ALLFOLD_PORT is \"any\""),
    ("ALLFOLD_INTERFACE=nothing0", "ALLFOLD_INTERFACE is \"nothing0\""),
    ("ALLFOLD_ADVERTISE=localhost:x", "ALLFOLD_ADVERTISE is \"localhost:x\""),
];

#[test]
fn a_missing_or_malformed_variable_is_named() {
    as_rank(|_| {
        let outcome = Communicator::from_env().map(drop);
        assert_error(&outcome, ErrorKind::Config, &[&env::var("EXPECTED").unwrap()]);
    });
    let mut job = Job::default();
    for (changes, expected) in FAULTS {
        let mut command = job.rank(1, 2, &[]);
        for change in changes.split(' ') {
            match change.split_once('=') {
                Some((name, value)) => command.env(name, value),
                None => command.env_remove(change),
            };
        }
        job.start(command.env("EXPECTED", expected));
    }
    job.finish().unwrap();
}
