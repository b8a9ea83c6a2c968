//! Callers that do not belong to the job, which must go on without them.

use std::{
    io::{Read, Write},
    net::{TcpListener, TcpStream, UdpSocket},
    thread,
    time::{Duration, Instant},
};

use allfold::{Builder, ErrorKind::Setup, MemoryStore, TransportKind};
use allfold_tests::{
    Random,
    processes::{Job, checked_sum, retry_if_slow},
    watchdog,
};

use crate::support::{SECRET, assert_all_join, assert_error, join, rank, rank_at};

/// Between rank 0 and rank 1, others come as rank 1 with the wrong secret and with none.
fn turn_strangers_away(
    job: Job,
    at: impl Fn(usize) -> Builder,
) -> Result<(), allfold_tests::processes::TooSlow> {
    let first = at(0).secret(SECRET);
    let first = thread::spawn(|| join(first));
    let strangers = [(at(1).secret("the secret of another job"), "is not the same"), (at(1), "is not set")];
    for (stranger, fault) in strangers {
        let started = Instant::now();
        assert_error(&join(stranger), Setup, &["wrong secret", "ALLFOLD_SECRET", fault, "rank 0"]);
        job.notes.time("the refusal", started.elapsed(), Duration::from_secs(1));
    }
    join(at(1).secret(SECRET)).unwrap();
    first.join().unwrap().unwrap();
    job.finish()
}

#[test]
fn a_wrong_secret_at_an_address_fails_the_joiner_within_a_second() {
    let place = Job::default();
    retry_if_slow(|| turn_strangers_away(Job::default(), |number| rank_at(&place, number, 2)));
}

#[test]
fn a_wrong_secret_at_a_store_fails_the_joiner_within_a_second() {
    retry_if_slow(|| {
        let store = MemoryStore::new();
        turn_strangers_away(Job::default(), |number| rank(number, 2).store(store.clone()))
    });
}

#[test]
fn a_latecomer_is_told_that_the_job_has_formed() {
    let (job, _watchdog) = (Job::default(), watchdog());
    let worlds = [0, 1].map(|number| rank_at(&job, number, 2)).map(|rank| thread::spawn(|| rank.connect()));
    let worlds = worlds.map(|world| world.join().unwrap().unwrap());
    let outcome = join(rank_at(&job, 1, 2).timeout(Duration::from_secs(2)));
    assert_error(&outcome, Setup, &["a job there has formed already"]);
    allfold_tests::run_ranks(worlds.into(), |world| checked_sum(world, 100).unwrap());
}

#[test]
fn junk_and_abandoned_handshakes_do_not_hold_up_set_up() {
    let (job, decoy) = (Job::default(), Job::default());
    // A joiner's first packet, caught on its way to a port where no rank listens.
    let stranger = UdpSocket::bind((decoy.master_addr, decoy.master_port)).unwrap();
    stranger.set_read_timeout(Some(Duration::from_millis(100))).unwrap();
    join(rank_at(&decoy, 1, 2).timeout(Duration::from_secs(1))).unwrap_err();
    let mut greeting = vec![0; 1 << 16];
    let len = stranger.recv(&mut greeting).unwrap();
    greeting.truncate(len);

    let [first, others @ ..] = [0, 1, 2].map(|number| rank_at(&job, number, 3).secret(SECRET));
    let first = thread::spawn(|| join(first));
    let caller = UdpSocket::bind((job.master_addr, 0)).unwrap();
    caller.set_read_timeout(Some(Duration::from_millis(100))).unwrap();
    let send = |packet: &[u8]| caller.send_to(packet, (job.master_addr, job.master_port)).unwrap();
    let is_answered = |_| (send(&greeting), caller.recv(&mut [0; 2048])).1.is_ok();
    assert!((0..300).any(is_answered), "rank 0 began no handshake");

    let mut random = Random::new(&[1]);
    for _ in 0..200 {
        send(&(0..random.below(1500)).map(|_| random.bits() as u8).collect::<Vec<_>>());
        send(&greeting[..random.below(len)]);
        let mut damaged = greeting.clone();
        damaged[random.below(64)] ^= 1 << random.below(8);
        send(&damaged);
    }
    assert_all_join(others);
    first.join().unwrap().unwrap();
}

#[test]
fn junk_and_abandoned_handshakes_over_tcp_hold_up_neither_set_up_nor_calls() {
    let (job, decoy, _watchdog) = (Job::default(), Job::default(), watchdog());
    // A joiner's greeting, caught on a port where no rank listens.
    let stranger = TcpListener::bind((decoy.master_addr, decoy.master_port)).unwrap();
    join(rank_at(&decoy, 1, 2).timeout(Duration::from_secs(1))).unwrap_err();
    let mut greeting = Vec::new();
    stranger.accept().unwrap().0.read_to_end(&mut greeting).unwrap();

    let mut random = Random::new(&[2]);
    let mut pester = |port: u16| {
        let connect =
            || std::iter::repeat_with(|| TcpStream::connect((job.master_addr, port))).flatten().next();
        let mut callers = Vec::new();
        for _ in 0..40 {
            let mut damaged = greeting.clone();
            damaged[random.below(64)] ^= 1 << random.below(8);
            let junk = Vec::from_iter((0..random.below(1500)).map(|_| random.bits() as u8));
            for bytes in [&[][..], &greeting, &greeting[..random.below(greeting.len())], &damaged, &junk] {
                let mut caller = connect().unwrap();
                // The rank may have hung up already.
                let _ = caller.write_all(bytes);
                callers.push(caller);
            }
        }
        callers
    };
    let at = |number| rank_at(&job, number, 2).secret(SECRET).transport(TransportKind::Tls);
    let first = at(0).port(decoy.master_port + 5000);
    let first = thread::spawn(|| first.connect());
    let _during_set_up = pester(job.master_port);
    let second = at(1).connect().unwrap();
    let _later = pester(decoy.master_port + 5000);
    let worlds = vec![first.join().unwrap().unwrap(), second];
    allfold_tests::run_ranks(worlds, |world| (0..3).for_each(|_| checked_sum(world, 1 << 20).unwrap()));
}
