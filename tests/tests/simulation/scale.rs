//! Large jobs: how the control plane's messages grow with the number of ranks.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use allfold::{Communicator, ErrorKind, Host};

use crate::{
    control::{Control, Counts},
    story::{LIVENESS, TIMEOUT, run_job},
};

/// One rank of `size` dies while all others wait for their next. Gives the counts once all have
/// heard of it, and once all have agreed on the survivors.
fn lose_a_rank(size: usize, is_silent: bool) -> [Counts; 2] {
    let (victim, counts) = (size / 3, Mutex::new([Counts::default(); 2]));
    let rank = |world: Communicator, control: &Arc<Control>| {
        let (rank, scheduler) = (world.rank(), &control.scheduler);
        if rank == victim {
            return control.kill(rank, is_silent);
        }
        let error = world.on(&Host).receive(&mut [0u8], (rank + 1) % size, 0).unwrap_err();
        assert_eq!((error.kind(), error.ranks()), (ErrorKind::Lost, &[victim][..]), "{error}");
        assert!(scheduler.now() < 2 * LIVENESS, "rank {rank} heard after {:?}", scheduler.now());
        scheduler.stall(rank, 3 * LIVENESS - scheduler.now());
        counts.lock().unwrap()[0] = control.counts();
        scheduler.stall(rank, Duration::from_millis(1));

        let next = world.shrink(size - 1).unwrap();
        assert!(next.global_ranks().iter().copied().eq((0..size).filter(|&rank| rank != victim)));
        scheduler.stall(rank, (3 * LIVENESS + TIMEOUT / 3).saturating_sub(scheduler.now()));
        counts.lock().unwrap()[1] = control.counts();
        scheduler.stall(rank, Duration::from_millis(1));
    };
    run_job(1, size, &[], rank).unwrap();
    counts.into_inner().unwrap()
}

fn grows_no_faster_than_n_log_n(sizes: &[usize]) {
    for (&size, is_silent) in sizes.iter().flat_map(|size| [(size, false), (size, true)]) {
        let [heard, agreed] = lose_a_rank(size, is_silent);
        let n_log_n = size * size.ilog2() as usize;
        let (spreading, agreement) = (heard.messages, agreed.messages - heard.messages);
        println!(
            "{size} ranks, {}: {spreading} messages to spread it ({:.2} N log N), {agreement} to agree ({:.2}), \
             {} new connections ({:.2}), {} heartbeats",
            if is_silent { "silence" } else { "exit" },
            spreading as f64 / n_log_n as f64,
            agreement as f64 / n_log_n as f64,
            agreed.connections,
            agreed.connections as f64 / n_log_n as f64,
            agreed.heartbeats,
        );
        assert!(
            spreading >= size
                && spreading <= 6 * n_log_n
                && agreement <= 10 * n_log_n
                && agreed.connections <= n_log_n
        );
    }
}

#[test]
fn a_death_and_the_agreement_take_n_log_n_messages() {
    grows_no_faster_than_n_log_n(&[16, 64, 256]);
}

#[test]
#[ignore = "slow: 4,096 ranks"]
fn so_they_do_among_4096_ranks() {
    grows_no_faster_than_n_log_n(&[1024, 4096]);
}

#[test]
fn when_all_time_out_at_once_one_rank_asks_the_others() {
    const SIZE: usize = 128;
    let rank = |world: Communicator, control: &Arc<Control>| {
        if world.rank() == 77 {
            control.scheduler.stall(77, 2 * TIMEOUT);
        }
        // Its rounds are between neighbours, so that only the questions make connections.
        let error =
            world.on::<u8, _>(&Host).algorithm(allfold::Algorithm::Dissemination).barrier().unwrap_err();
        assert!(error.to_string().ends_with("rank 77 never entered it"), "{error}");
        control.counts().connections
    };
    let connections = run_job(1, SIZE, &[], rank).unwrap().into_iter().max().unwrap();
    assert!(connections <= 3 * SIZE, "{connections} connections");
}

#[test]
fn a_rank_that_left_a_group_is_named_by_one_that_had_no_connection_to_it() {
    let rank = |world: Communicator, control: &Arc<Control>| {
        let rank = world.rank();
        if [2, 13].contains(&rank) {
            let pairs = [(); 2].map(|()| world.group("pair", &[2, 13]).unwrap());
            if rank == 2 {
                control.scheduler.stall(rank, LIVENESS);
                let from_any = pairs[0].on(&Host).receive_any(&mut [0u8], 0).map(drop);
                for error in [from_any.unwrap_err(), pairs[1].barrier().unwrap_err()] {
                    assert!(error.to_string().ends_with("rank 13 left"), "{error}");
                }
            }
        }
        world.barrier().unwrap();
    };
    (0..10).for_each(|seed| drop(run_job(seed, 32, &[], rank).unwrap()));
}
