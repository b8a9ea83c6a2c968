//! What a member holds after many deaths and returns.

use std::env;

use allfold::Elastic;
use allfold_tests::processes::{Job, Model, Usage, as_rank, train};
use rustix::process::Signal;

use crate::{await_group, builder, finish, start};

/// The cycles after which every buffer has been touched.
const WARM_UP: u64 = 20;

fn stay_flat(cycles: usize, links: &[&str]) {
    as_rank(|notes| {
        let mut samples = Vec::new();
        let sample =
            |group: &[u64]| samples.extend((group.len() == 3 && group[2] > WARM_UP).then(Usage::now));
        train(&mut Elastic::connect(builder(notes), 2).unwrap(), &mut Model::new(1000), notes, sample)
            .unwrap();
        if env::var("RANK").unwrap() == "2" {
            return;
        }
        // A connection may be closing at any one moment.
        let least = |samples: &[Usage]| {
            let of = |count: fn(&Usage) -> usize| samples.iter().map(count).min().unwrap();
            (
                [of(|it| it.descriptors), of(|it| it.threads), of(|it| it.shared_mappings)],
                of(|it| it.resident_kib),
            )
        };
        let (early, late) = (least(&samples[..10]), least(&samples[samples.len() - 10..]));
        println!("descriptors, threads, mappings and KiB: {early:?}, then {late:?}");
        assert!(late.0.iter().zip(early.0).all(|(&late, early)| late <= early) && late.1 < early.1 + 2048);
    });
    for link in links {
        let mut job = Job::default();
        for rank in 0..3 {
            // So that the same member has the job's port throughout.
            let waiting = job.notes.folder().join(format!("waiting {rank}"));
            start(&mut job, rank, |it| {
                it.env("ALLFOLD_TRANSPORT", link).env("ALLFOLD_WAITING_FILE", waiting)
            });
            job.notes.wait("waiting 0");
        }
        for number in 2..2 + cycles {
            await_group(&job, &[0, 1, number]);
            job.signal(number, Signal::KILL);
            start(&mut job, 2, |it| it.env("ALLFOLD_TRANSPORT", link));
        }
        await_group(&job, &[0, 1, 2 + cycles]);
        finish(job);
    }
}

#[test]
fn nothing_piles_up_in_sixty_cycles() {
    stay_flat(60, &["shm", "tls"]);
}

#[test]
#[ignore = "slow: 1,000 cycles on each link"]
fn nor_in_a_thousand() {
    stay_flat(1000, &["shm", "tls", "quic"]);
}
