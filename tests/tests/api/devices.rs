//! Devices whose work completes late, or that round differently, alone and among host ranks.

use allfold::{Collective, Communicator, DType, ErrorKind, Host, ReduceOp};
use allfold_tests::{Links, Suite, TestDevice, algorithms_for};

use crate::deferred_device::Deferred;

const EXACT: Deferred = Deferred { truncates: false };
const TRUNCATING: Deferred = Deferred { truncates: true };

impl TestDevice for Deferred {
    type Device = Self;

    fn device(&self) -> &Self {
        self
    }

    fn upload(&self, bytes: &[u8]) -> Vec<u8> {
        bytes.to_vec()
    }

    fn download(&self, buffer: &[u8]) -> Vec<u8> {
        buffer.to_vec()
    }
}

fn run_among_hosts(world: &Communicator, suite: &Suite, device: Deferred, uses_it: bool) {
    if uses_it { suite.run(world, &device) } else { suite.run(world, &Host) }.unwrap();
}

#[test]
fn a_deferring_device_conforms() {
    for size in [1, 2, 3, 6] {
        Links::Memory.run_narrow(size, |world| Suite::with_least_segments().run(world, &EXACT).unwrap());
    }
    Links::Shm.run(3, |world| Suite::default().run(world, &EXACT).unwrap());
}

#[test]
fn a_deferring_device_conforms_among_host_ranks() {
    let suite = Suite { segment_bytes: Some(200), long_count: 601, ..Suite::default() };
    Links::Memory.run_narrow(4, |world| run_among_hosts(world, &suite, EXACT, world.rank() % 2 == 0));
    Links::Mixed.run(5, |world| run_among_hosts(world, &Suite::default(), EXACT, world.rank() % 2 == 1));
}

#[test]
fn a_device_that_rounds_differently_conforms_among_host_ranks() {
    let suite =
        Suite { exact: false, types: vec![DType::F32, DType::I32], long_count: 601, ..Suite::default() };
    for size in [2, 3, 5] {
        Links::Mixed.run(size, |world| run_among_hosts(world, &suite, TRUNCATING, world.rank() == size - 1));
    }
}

fn thirds(rank: usize, count: usize) -> Vec<f32> {
    (0..count).map(|at| (1 + at + 7 * rank) as f32 / 3.0).collect()
}

#[test]
fn the_truncating_device_does_round_differently() {
    Links::Memory.run(2, |world| {
        let [mut nearest, mut truncated] = [(); 2].map(|()| thirds(world.rank(), 100));
        world.on(&Host).all_reduce(&mut nearest, ReduceOp::Sum).unwrap();
        world.on(&TRUNCATING).all_reduce(&mut truncated, ReduceOp::Sum).unwrap();
        assert_ne!(nearest, truncated);
    });
}

#[test]
fn ranks_get_the_same_bits_wherever_the_odd_device_is() {
    for size in [2, 3, 4, 7] {
        let sums = Links::Mixed.run(size, |world| {
            let mut sums = Vec::new();
            for odd_rank in 0..size {
                for &algorithm in algorithms_for(Collective::AllReduce) {
                    let mut values = thirds(world.rank(), 100);
                    if world.rank() == odd_rank {
                        world.on(&TRUNCATING).algorithm(algorithm).all_reduce(&mut values, ReduceOp::Sum)
                    } else {
                        world.on(&Host).algorithm(algorithm).all_reduce(&mut values, ReduceOp::Sum)
                    }
                    .unwrap();
                    sums.push((odd_rank, algorithm, values));
                }
            }
            sums
        });
        for theirs in &sums[1..] {
            theirs.iter().zip(&sums[0]).for_each(|(theirs, first)| assert_eq!(theirs, first));
        }
    }
}

#[test]
fn reproducible_mode_refuses_a_device_that_rounds_differently() {
    Links::Memory.run(3, |world| {
        let mut values = thirds(world.rank(), 100);
        let refused = world.on(&TRUNCATING).reproducible(true).all_reduce(&mut values, ReduceOp::Sum);
        assert_eq!(refused.unwrap_err().kind(), ErrorKind::Unsupported);
        assert_eq!(values, thirds(world.rank(), 100));

        let mut integers = [1 << world.rank()];
        world.on(&TRUNCATING).reproducible(true).all_reduce(&mut integers, ReduceOp::Sum).unwrap();
        assert_eq!(integers, [7]);
    });
}
