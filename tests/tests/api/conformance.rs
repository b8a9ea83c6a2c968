//! The conformance suite on host buffers, over every link.

use allfold::{Algorithm, Collective, Communicator, DType, Host};
use allfold_tests::{Case, Counts, Effort, Links, Suite, algorithms_for, run_ranks, unequal_hosts};

const SIZES: [usize; 10] = [1, 2, 3, 4, 5, 6, 7, 8, 9, 12];

fn assert_links(world: &Communicator, links: Links) {
    let hosts = unequal_hosts(world.world_size());
    for peer in (0..world.world_size()).filter(|&peer| peer != world.rank()) {
        let expected = match links {
            Links::Memory => "memory",
            Links::Shm => "shm",
            Links::Tcp => "tcp",
            Links::Mixed if hosts[peer] == hosts[world.rank()] => "shm",
            Links::Mixed | Links::Tls => "tls",
            Links::Quic => "quic",
        };
        assert_eq!(world.link_to(peer), Some(expected));
    }
}

fn run(world: &Communicator, links: Links, suite: Suite) {
    assert_links(world, links);
    let (suite, size) = (Suite { seed: links as u64, ..suite }, world.world_size());
    // Of the suite's sweeps, only that of the algorithms has more to find in larger worlds.
    if size <= 4 || (links == Links::Memory && size <= 7) {
        suite.run(world, &Host).unwrap();
    } else {
        suite.check_all(world, &Host, &suite.algorithm_cases(size)).unwrap();
    }
}

macro_rules! over_each {
    ($($module:ident: $links:expr,)*) => {$(
        mod $module {
            use super::*;

            #[test]
            fn with_default_segments_and_links() {
                for size in SIZES {
                    $links.run(size, |world| run(world, $links, Suite::default()));
                }
            }

            #[test]
            fn with_least_segments_and_links() {
                for size in SIZES {
                    $links.run_narrow(size, |world| run(world, $links, Suite::with_least_segments()));
                }
            }

            #[test]
            fn with_segments_longer_than_frames() {
                let suite = Suite { segment_bytes: Some(200), long_count: 601, ..Suite::default() };
                $links.run_narrow(3, |world| run(world, $links, suite.clone()));
            }

            /// Only such lengths make the planner take an algorithm's form for long buffers.
            #[test]
            fn with_many_default_segments() {
                let suite = Suite { long_count: 600_011, types: vec![DType::I32], ..Suite::default() };
                $links.run(4, |world| suite.check_all(world, &Host, &suite.algorithm_cases(4)).unwrap());
            }
        }
    )*};
}

over_each! {
    memory: Links::Memory,
    shm: Links::Shm,
    quic: Links::Quic,
    mixed: Links::Mixed,
    tcp: Links::Tcp,
    tls: Links::Tls,
}

fn with_full_effort(sizes: &[usize]) {
    let suite = Suite { effort: Effort::Full, segment_bytes: Some(16), long_count: 101, ..Suite::default() };
    for &size in sizes {
        let worlds = Links::Memory.builder(size).hosts(unequal_hosts(size)).connect_local(size).unwrap();
        run_ranks(worlds, |world| suite.run(world, &Host).unwrap());
    }
}

#[test]
fn every_algorithm_with_every_length_form_type_and_operation() {
    with_full_effort(&SIZES[..5]);
}

#[test]
#[ignore = "takes most of a minute"]
fn every_algorithm_with_every_length_form_type_and_operation_in_larger_worlds() {
    with_full_effort(&SIZES[5..]);
}

#[test]
fn hierarchical_on_hosts_of_any_shape() {
    let layouts: [&[usize]; 6] = [
        &[0, 1, 2, 3, 4],
        &[0, 0, 0, 1, 1, 1],
        &[0, 1, 0, 1, 0, 1, 0, 1],
        &[1, 0, 0, 0, 0, 0],
        &[9, 9, 9, 9, 3],
        &[3, 1, 2, 3, 2, 3, 0, 3, 2, 1],
    ];
    for hosts in layouts {
        let size = hosts.len();
        let suites = [Suite::with_least_segments(), Suite { long_count: 300_007, ..Suite::default() }];
        run_ranks(Links::Memory.builder(size).hosts(hosts).connect_local(size).unwrap(), |world| {
            for suite in &suites {
                let mut cases = suite.algorithm_cases(size);
                cases.retain(|case| case.algorithm == Some(Algorithm::Hierarchical));
                suite.check_all(world, &Host, &cases).unwrap();
            }
        });
    }
}

#[test]
fn every_root() {
    use Collective::{Broadcast, Gather, Reduce, Scatter};
    Links::Mixed.run(7, |world| {
        for collective in [Reduce, Broadcast, Gather, Scatter] {
            for &algorithm in algorithms_for(collective) {
                for root in 0..7 {
                    let case = Case::new(collective, Counts::Equal(5));
                    let case = Case { root, seed: root as u64, algorithm: Some(algorithm), ..case };
                    Suite::default().check(world, &Host, &case).unwrap();
                }
            }
        }
    });
}

#[test]
fn a_world_of_256() {
    const SIZE: usize = 256;
    let hosts: Vec<usize> = (0..SIZE).map(|rank| rank * rank % 17).collect();
    let worlds = Links::Memory.builder(SIZE).hosts(hosts).link_capacity(256).connect_local(SIZE).unwrap();
    let uneven = Counts::PerRank((0..SIZE).map(|rank| rank % 3).collect());
    run_ranks(worlds, |world| {
        let check = |case| Suite::default().check(world, &Host, &case).unwrap();
        for &collective in Collective::ALL {
            let counts = if collective == Collective::AllGatherV { uneven.clone() } else { Counts::Equal(2) };
            check(Case { root: 201, ..Case::new(collective, counts) });
        }
        // Every rank's reference would cost 256 times as much as this closed form.
        for &algorithm in algorithms_for(Collective::AllReduce) {
            let mut values: Vec<u32> = (0..300).map(|at| (world.rank() as u32 + 1) * at).collect();
            world.on(&Host).algorithm(algorithm).all_reduce(&mut values, allfold::ReduceOp::Sum).unwrap();
            assert!(values.into_iter().eq((0..300).map(|at| 256 * 257 / 2 * at)), "{algorithm}");
        }
    });
}
