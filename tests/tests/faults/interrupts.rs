//! The interrupt with which a program ends a wait, as on Ctrl-C.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    thread,
    time::Duration,
};

use allfold::{Builder, Communicator, ErrorKind, Host, HostKernel, MemoryStore};
use allfold_tests::{Links, processes::assert_cause, run_ranks, watchdog};

/// Settings whose interrupt says yes from its `nth` question on, and the count of its questions.
fn interrupted_at(nth: usize, links: Links) -> (Builder, Arc<AtomicUsize>) {
    let questions = Arc::new(AtomicUsize::new(0));
    let counter = questions.clone();
    (links.builder(2).interrupt(move || counter.fetch_add(1, Relaxed) + 1 >= nth), questions)
}

#[test]
fn it_ends_set_up() {
    let _watchdog = watchdog();
    for rank in 0..2 {
        let builder = interrupted_at(3, Links::Quic).0.store(MemoryStore::default());
        let error = builder.rank(rank).world_size(2).connect().unwrap_err();
        assert_cause(&error, ErrorKind::Setup, &[], "set-up was interrupted");
    }
}

#[test]
fn it_ends_a_wait_and_aborts_the_group() {
    let calls: [fn(&Communicator) -> allfold::Result<()>; 3] = [
        Communicator::barrier,
        |world| world.on(&Host).receive(&mut [0u8], 1, 0).map(drop),
        |world| world.split("part", None, 0).map(drop),
    ];
    for call in calls {
        let (builder, questions) = interrupted_at(3, Links::Memory);
        let worlds = builder.connect_local(2).unwrap();
        for error in [call(&worlds[0]).unwrap_err(), worlds[1].barrier().unwrap_err()] {
            assert_cause(&error, ErrorKind::Aborted, &[0], "rank 0 aborted: it was interrupted");
        }
        assert_eq!(questions.load(Relaxed), 3);
    }
}

#[test]
fn it_ends_a_shrink() {
    let worlds = interrupted_at(3, Links::Memory).0.connect_local(2).unwrap();
    assert_cause(&worlds[0].shrink(1).unwrap_err(), ErrorKind::Aborted, &[0], "rank 0 aborted");
    assert_eq!(worlds[1].shrink(1).unwrap().global_ranks(), [1]);
}

/// Runs an all-reduce that never waits long, and would take a minute.
fn slow_sum(builder: Builder, timeout: Duration) -> Vec<allfold::Error> {
    let kernel = HostKernel::new(|_: &mut [u8], _: &[u8]| thread::sleep(Duration::from_millis(1)));
    run_ranks(builder.connect_local(2).unwrap(), |world| {
        let mut values = vec![0u8; 120_000 * 64];
        world
            .on(&Host)
            .timeout(timeout)
            .segment_bytes(64)
            .all_reduce(&mut values, allfold::Reduction::kernel(&kernel))
            .unwrap_err()
    })
}

#[test]
fn it_ends_a_call_that_keeps_advancing() {
    let errors = slow_sum(interrupted_at(3, Links::Memory).0, Duration::MAX);
    assert!(errors.iter().all(|error| error.kind() == ErrorKind::Aborted), "{errors:?}");
}

#[test]
fn so_does_a_deadline() {
    let errors = slow_sum(Links::Memory.builder(2), Duration::from_millis(100));
    assert!(errors.iter().all(|error| error.kind() == ErrorKind::Timeout), "{errors:?}");
}

#[test]
fn neither_a_quick_call_nor_the_progress_thread_asks_it() {
    let (builder, questions) = interrupted_at(1, Links::Memory);
    let worlds = builder.connect_local(2).unwrap();
    let barrier = |rank: usize| worlds[rank].on::<u8, _>(&Host).non_blocking().barrier();
    let first = barrier(0);
    assert!(!first.wait_for(Duration::from_millis(200)));
    // Rank 0's frame is there already.
    worlds[1].barrier().unwrap();
    first.wait().unwrap();
    assert_eq!(questions.load(Relaxed), 0);
}
