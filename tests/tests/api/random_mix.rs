//! Seeded mixes of collectives and messages in overlapping groups, with much in flight at once.

use allfold::{Communicator, Host, ReduceOp, Work};
use allfold_tests::{Links, Random, Suite};

use crate::messages::message;

const SIZE: usize = 5;
const STEPS: u64 = 150;

/// Every rank walks the same script and plays its part, so no order of steps can deadlock.
fn play(world: &Communicator, seed: u64) {
    let mut script = Random::new(&[seed]);
    let mut own_choices = Random::new(&[seed, world.rank() as u64]);
    let groups = [SIZE, SIZE, 4, 3, 2, 1].map(|size| {
        let mut ranks: Vec<usize> = (0..SIZE).collect();
        script.shuffle(&mut ranks);
        ranks[..size].contains(&world.rank()).then(|| world.group("mix", &ranks[..size]).unwrap())
    });
    let mut in_flight: Vec<(u64, Work<Vec<u32>>, Vec<u32>)> = Vec::new();
    let finish = |(step, work, expected): (u64, Work<Vec<u32>>, Vec<u32>)| {
        let outcome = work.wait().unwrap_or_else(|error| panic!("seed {seed}, step {step}: {error}"));
        assert!(outcome.0 == expected, "seed {seed}, step {step}");
    };
    for step in 0..STEPS {
        let Some(group) = &groups[script.below(groups.len())] else { continue };
        let mut random = Random::new(&[seed, step, 0]);
        let (on, rank, size) = (group.on(&Host).non_blocking(), group.rank(), group.world_size());
        let (len, from, to) = (random.pick(&[0, 1, 50, 700, 4200]), random.below(size), random.below(size));
        let data = message(&[seed, step], len);
        match random.below(5) {
            0 => {
                let suite = Suite { seed: random.bits(), ..Suite::with_least_segments() };
                let mut case = suite.random_cases(size, 1).remove(0);
                case.non_blocking = own_choices.below(2) == 0;
                suite.check(group, &Host, &case).unwrap();
            }
            1 => {
                let times = |factor: u32| data.iter().map(|value| value.wrapping_mul(factor)).collect();
                in_flight.push((
                    step,
                    on.all_reduce(times(1 << rank), ReduceOp::Sum),
                    times((1 << size) - 1),
                ));
            }
            2 => in_flight.push((
                step,
                on.broadcast(if rank == from { data.clone() } else { vec![7; len] }, from),
                data,
            )),
            _ => {
                let tag = random.below(2) as u64;
                if rank == from {
                    in_flight.push((step, on.send(data.clone(), to, tag), data.clone()));
                }
                if rank == to {
                    in_flight.push((step, on.receive(vec![7; len], from, tag), data));
                }
            }
        }
        if !in_flight.is_empty() && own_choices.below(3) == 0 {
            finish(in_flight.swap_remove(own_choices.below(in_flight.len())));
        }
    }
    in_flight.into_iter().for_each(finish);
}

#[test]
fn on_the_narrowest_links() {
    for (links, seeds) in [
        (Links::Memory, 0..8),
        (Links::Shm, 8..12),
        (Links::Quic, 12..14),
        (Links::Mixed, 14..16),
        (Links::Tcp, 16..18),
        (Links::Tls, 18..20),
    ] {
        for seed in seeds {
            links.run_narrow(SIZE, |world| play(world, seed));
        }
    }
}
