//! Large jobs of real processes, with default settings.

use std::{thread, time::Duration};

use allfold::{Communicator, Host};
use allfold_tests::processes::{Job, Usage, as_rank, checked_sum, cpu_time};

fn run(size: usize, rank: impl Fn(&Communicator)) {
    as_rank(|_| rank(&Communicator::from_env().unwrap()));
    let _alone = crate::alone();
    for transport in ["auto", "tls", "quic", "tcp"] {
        let mut job = Job::default();
        (0..size).for_each(|rank| job.start(job.rank(rank, size, &[]).env("ALLFOLD_TRANSPORT", transport)));
        job.finish().unwrap();
    }
}

#[test]
fn each_of_128_ranks_connects_to_few_others() {
    run(128, |world| {
        [1, 1000].into_iter().for_each(|count| checked_sum(world, count).unwrap());
        let descriptors = Usage::now().descriptors;
        assert!(descriptors < 50, "{descriptors} descriptors");
        world.barrier().unwrap();
    });
}

#[test]
fn every_pair_of_40_ranks_connects_on_first_use() {
    run(40, |world| {
        let (rank, size) = (world.rank(), world.world_size());
        let mut blocks = Vec::from_iter((0..size).map(|to| (rank * size + to) as u32));
        world.on(&Host).algorithm(allfold::Algorithm::Direct).all_to_all(&mut blocks).unwrap();
        assert!(blocks.into_iter().eq((0..size).map(|from| (from * size + rank) as u32)));
    });
}

#[test]
#[ignore = "a measurement"]
fn the_cost_of_64_ranks_that_wait() {
    const WAIT: Duration = Duration::from_secs(10);
    run(64, |world| {
        world.barrier().unwrap();
        let before = cpu_time();
        if world.rank() == 0 {
            thread::sleep(WAIT);
        }
        world.barrier().unwrap();
        let mut seconds = [(cpu_time() - before).as_secs_f64()];
        world.on(&Host).all_reduce(&mut seconds, allfold::ReduceOp::Sum).unwrap();
        let cores = seconds[0] / WAIT.as_secs_f64();
        assert!(cores > 0.0);
        if world.rank() == 0 {
            println!("{}: {cores:.3} cores", world.link_to(1).unwrap());
        }
    });
}
