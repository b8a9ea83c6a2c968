//! Up to 100,000 calls or messages in flight. Quadratic work would not end within their timeout.

use allfold::{Communicator, Host, ReduceOp};
use allfold_tests::processes::{Notes, Scenario, cpu_time};

/// Runs `calls` for each count, with a name for its notes.
fn for_each_count(calls: impl Fn(&Communicator, &Notes, &str, u64) + Sync) {
    let _alone = crate::alone();
    Scenario::of(2).in_processes(|world, notes| {
        for count in [1_000, 10_000, 100_000] {
            let before = cpu_time();
            calls(&world, notes, &format!("posted {count}"), count);
            let (link, taken) = (world.link_to(1 - world.rank()).unwrap(), cpu_time() - before);
            println!("{count} over {link}: {taken:.1?} of processor time");
        }
    });
}

#[test]
fn sums() {
    for_each_count(|world, notes, posted, count| {
        // Rank 1 starts late, so that all of rank 0's are in flight at once.
        if world.rank() == 1 {
            notes.wait(posted);
        }
        let on = world.on(&Host).non_blocking();
        let works = Vec::from_iter((0..count).map(|at| on.all_reduce(vec![at], ReduceOp::Sum)));
        notes.post(posted);
        works.into_iter().zip(0..).for_each(|(work, at)| assert_eq!(work.wait().unwrap().0, [2 * at]));
    });
}

#[test]
fn sends_that_are_received_in_reverse() {
    for_each_count(|world, notes, posted, count| {
        if world.rank() == 0 {
            let on = world.on(&Host).non_blocking();
            let works = Vec::from_iter((0..count).map(|tag| on.send(vec![tag; 128], 1, tag)));
            notes.post(posted);
            return works.into_iter().for_each(|work| drop(work.wait().unwrap()));
        }
        notes.wait(posted);
        for tag in (0..count).rev() {
            let mut message = [0; 128];
            world.on(&Host).receive(&mut message, 0, tag).unwrap();
            assert_eq!(message, [tag; 128]);
        }
    });
}

#[test]
fn receives_that_are_sent_to_in_reverse() {
    for_each_count(|world, notes, posted, count| {
        if world.rank() == 0 {
            notes.wait(posted);
            return (0..count).rev().for_each(|tag| _ = world.on(&Host).send(&[tag], 1, tag).unwrap());
        }
        let on = world.on(&Host).non_blocking();
        let works = Vec::from_iter((0..count).map(|tag| on.receive(vec![0u64], 0, tag)));
        notes.post(posted);
        works.into_iter().zip(0..).for_each(|(work, tag)| assert_eq!(work.wait().unwrap().0, [tag]));
    });
}
