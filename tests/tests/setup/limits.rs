//! Ranks with few descriptors to spare.

use std::env;

use allfold::Communicator;
use allfold_tests::processes::{Job, as_rank, checked_sum};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

#[test]
fn eight_ranks_work_with_16_descriptors_and_name_a_lower_limit() {
    as_rank(|_| {
        let (limit, before) = (env::var("LIMIT").unwrap().parse().unwrap(), getrlimit(Resource::Nofile));
        setrlimit(Resource::Nofile, Rlimit { current: Some(limit), ..before }).unwrap();
        let outcome = Communicator::from_env().and_then(|world| checked_sum(&world, 100_000));
        setrlimit(Resource::Nofile, before).unwrap();
        if let Err(error) = outcome {
            assert!(limit < 16 && error.to_string().contains("ulimit -n"), "with {limit}: {error}");
        }
    });
    // Each limit runs out at another step of set-up.
    for limit in (3..=10).chain([16]) {
        for transport in ["auto", "quic"] {
            let mut job = Job::default();
            let variables = [("LIMIT", &*limit.to_string()), ("ALLFOLD_TRANSPORT", transport)];
            (0..8).for_each(|rank| job.start(job.rank(rank, 8, &[]).envs(variables)));
            job.finish().unwrap();
        }
    }
}
