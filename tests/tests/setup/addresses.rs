//! Where ranks meet: addresses, ports and stores, and using them again.

use std::{
    fs,
    net::{Ipv6Addr, UdpSocket},
    thread,
    time::Duration,
};

use allfold::{ErrorKind::Setup, FolderStore, TransportKind};
use allfold_tests::{
    processes::{Job, as_rank, checked_sum},
    watchdog,
};

use crate::support::{SECRET, assert_all_join, assert_error, join, join_all, rank, rank_at};

fn free_ipv6_port() -> u16 {
    UdpSocket::bind((Ipv6Addr::LOCALHOST, 0)).unwrap().local_addr().unwrap().port()
}

#[test]
fn ranks_meet_over_ipv6() {
    let port = free_ipv6_port();
    let at =
        |number, host| rank(number, 3).master_addr(host).master_port(port).transport(TransportKind::Quic);
    assert_all_join([at(0, "::1"), at(1, "[::1]"), at(2, "0:0:0:0:0:0:0:1")]);
}

#[test]
fn ranks_on_different_loopbacks_name_both() {
    let port = free_ipv6_port();
    // Held, so that the call to it reaches no one else.
    let _silent = UdpSocket::bind(("127.0.0.1", port)).unwrap();
    let at =
        |number, host| rank(number, 2).master_addr(host).master_port(port).timeout(Duration::from_secs(1));
    let outcomes = join_all([at(0, "::1"), at(1, "127.0.0.1")]);
    assert_error(&outcomes[0], Setup, &["rank 1 did not join", &format!("[::1]:{port}")]);
    assert_error(&outcomes[1], Setup, &[&format!("tried 127.0.0.1:{port}"), "127.0.0.1 and ::1", "UDP"]);
}

#[test]
fn twenty_jobs_at_once_do_not_clash() {
    let (jobs, folder) = ([(); 10].map(|()| Job::default()), tempfile::tempdir().unwrap());
    let builders = jobs.iter().enumerate().flat_map(|(index, job)| {
        // Their sizes differ, so a rank that strayed into another job would end it.
        let (size, store) = (2 + index % 3, FolderStore::new(folder.path().join(index.to_string())));
        (0..size).flat_map(move |number| {
            [rank_at(job, number, size), rank(number, size).store(store.clone()).interface("lo")]
        })
    });
    assert_all_join(builders);
}

#[test]
fn a_taken_port_is_named() {
    let job = Job::default();
    let _holder = UdpSocket::bind((job.master_addr, job.master_port)).unwrap();
    let port = format!("UDP port {}", job.master_port);
    assert_error(&join(rank_at(&job, 0, 2)), Setup, &[&port, "MASTER_PORT", "taken"]);
    assert_error(&join(rank_at(&job, 1, 2).port(job.master_port)), Setup, &[&port, "ALLFOLD_PORT", "taken"]);
}

#[test]
fn a_rank_is_called_at_the_address_that_it_advertises() {
    let (job, own_port) = (Job::default(), Job::default().master_port);
    let world = |advertised: String, timeout| {
        let at = |number| rank_at(&job, number, 3).transport(TransportKind::Quic).timeout(timeout);
        [at(0), at(1).port(own_port).advertise(advertised), at(2)]
    };
    assert_all_join(world(job.master_addr.to_string(), allfold_tests::CALL_TIMEOUT));

    let silent = UdpSocket::bind((job.master_addr, 0)).unwrap();
    let wrong = silent.local_addr().unwrap().to_string();
    let [first, second, third] = world(wrong.clone(), allfold_tests::CALL_TIMEOUT);
    for outcome in join_all([first, second, third.timeout(Duration::from_secs(3))]) {
        assert_error(&outcome, Setup, &["rank 2 could not reach rank 1", &format!("tried {wrong}"), "UDP"]);
    }
}

#[test]
fn world_after_world_forms_on_the_same_port() {
    as_rank(|_| {
        for round in 0..30 {
            let world = allfold::Communicator::from_env().unwrap();
            checked_sum(&world, round).unwrap();
            // The others are back for the next world while one rank still holds this one.
            if world.rank() == round % 6 {
                thread::sleep(Duration::from_millis(20));
            }
        }
    });
    for transport in ["shm", "quic"] {
        let mut job = Job::default();
        (0..3).for_each(|number| job.start(job.rank(number, 3, &[]).env("ALLFOLD_TRANSPORT", transport)));
        job.finish().unwrap();
    }
}

#[test]
fn a_restart_forms_on_a_store_that_holds_the_last_attempt() {
    let (folder, port, _watchdog) = (tempfile::tempdir().unwrap(), Job::default().master_port, watchdog());
    let at = |number| rank(number, 3).store(FolderStore::new(folder.path())).interface("lo");
    assert_error(&join(at(0).timeout(Duration::from_millis(10))), Setup, &["ranks 1, 2 did not join"]);
    // With a fixed port, the stale entry leads to the new rank 0, which has another secret.
    for first in [at(0), at(0).port(port), at(0).port(port)] {
        let others = [1, 2].map(at);
        let others = thread::spawn(|| assert_all_join(others));
        thread::sleep(Duration::from_millis(100));
        join(first).unwrap();
        others.join().unwrap();
    }
}

#[test]
fn a_given_secret_never_enters_the_store() {
    let folder = tempfile::tempdir().unwrap();
    let at = |number| rank(number, 2).store(FolderStore::new(folder.path())).interface("lo").secret(SECRET);
    assert_all_join([at(0), at(1)]);
    let entries = fs::read_dir(folder.path()).unwrap().map(|file| fs::read(file.unwrap().path()).unwrap());
    let entries: Vec<_> = entries.map(|entry| String::from_utf8_lossy(&entry).into_owned()).collect();
    assert!(!entries.is_empty() && entries.iter().all(|entry| !entry.contains(SECRET)), "{entries:?}");
}
