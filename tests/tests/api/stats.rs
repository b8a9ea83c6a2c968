//! Counted steps and bytes, against the formulas in the literature.
//!
//! `p` is the number of ranks and `n` the bytes of the whole array. The sources are Thakur,
//! Rabenseifner and Gropp 2005, Bruck et al. 1997 and Träff 2024.

use allfold::{
    Algorithm::{self, *},
    CollectiveStats, Communicator, DeviceCollective, Host, ReduceOp, Result,
};
use allfold_tests::{Links, run_ranks};

type On<'a> = DeviceCollective<'a, u8, Host>;
type Call = fn(On, &mut [u8]) -> Result<CollectiveStats>;

const BLOCK: u64 = 24;
const SIZES: [u64; 8] = [2, 3, 4, 5, 6, 7, 8, 12];
const POWERS_OF_TWO: [u64; 3] = [2, 4, 8];

const ALL_REDUCE: Call = |on, buffer| on.all_reduce(buffer, ReduceOp::Sum);
const REDUCE: Call = |on, buffer| on.reduce(buffer, ReduceOp::Sum, 0);
const REDUCE_SCATTER: Call = |on, buffer| on.reduce_scatter(buffer, ReduceOp::Sum);
const BROADCAST: Call = |on, buffer| on.broadcast(buffer, 0);
const ALL_GATHER: Call = |on, buffer| on.all_gather(buffer);
const ALL_TO_ALL: Call = |on, buffer| on.all_to_all(buffer);
const GATHER: Call = |on, buffer| on.gather_into(&[0; BLOCK as usize], buffer, 0);
const SCATTER: Call = |on, buffer| on.scatter_into(buffer, &mut [0; BLOCK as usize], 0);
const BARRIER: Call = |on, _| on.barrier();

fn ceil_log2(p: u64) -> u64 {
    p.next_power_of_two().ilog2().into()
}

/// Each rank's steps, bytes sent and bytes received, for an array of `n` bytes.
fn count_on(
    worlds: Vec<Communicator>,
    n: u64,
    call: Call,
    options: impl Fn(On) -> On + Sync,
) -> Vec<[u64; 3]> {
    let counts = run_ranks(worlds, |world| {
        let stats = call(options(world.on(&Host)), &mut vec![1; n as usize]).unwrap();
        [stats.steps, stats.bytes_sent, stats.bytes_received]
    });
    assert_eq!(total(&counts, 1), total(&counts, 2), "all that is sent is received");
    counts
}

fn count(p: u64, call: Call, algorithm: Algorithm) -> Vec<[u64; 3]> {
    count_on(world(p), p * BLOCK, call, |on| on.algorithm(algorithm))
}

fn world(p: u64) -> Vec<Communicator> {
    Links::Memory.builder(p as usize).connect_local(p as usize).unwrap()
}

fn total(counts: &[[u64; 3]], column: usize) -> u64 {
    counts.iter().map(|count| count[column]).sum()
}

#[track_caller]
fn assert_each_rank(p: u64, call: Call, algorithm: Algorithm, steps: u64, bytes: u64) {
    assert_eq!(count(p, call, algorithm), vec![[steps, bytes, bytes]; p as usize], "{algorithm}, {p} ranks");
}

#[test]
fn algorithms_with_optimal_bytes() {
    for p in SIZES {
        let others = (p - 1) * BLOCK;
        for (algorithm, steps) in [(Ring, p - 1), (Pairwise, p - 1), (Circulant, ceil_log2(p))] {
            assert_each_rank(p, REDUCE_SCATTER, algorithm, steps, others);
            assert_each_rank(p, ALL_GATHER, algorithm, steps, others);
            assert_each_rank(p, ALL_REDUCE, algorithm, 2 * steps, 2 * others);
        }
        for call in [REDUCE_SCATTER, ALL_GATHER, ALL_TO_ALL] {
            assert_each_rank(p, call, Direct, 1, others);
        }
        assert_each_rank(p, ALL_GATHER, Bruck, ceil_log2(p), others);
        assert_each_rank(p, ALL_TO_ALL, Pairwise, p - 1, others);
    }
}

#[test]
fn direct_all_reduce_sends_short_buffers_whole_and_long_ones_by_blocks() {
    for p in [3, 5] {
        assert_each_rank(p, ALL_REDUCE, Direct, 1, (p - 1) * p * BLOCK);
        let bytes = (2 * (p - 1)) << 20;
        let counts = count_on(world(p), p << 20, ALL_REDUCE, |on| on.algorithm(Direct));
        assert_eq!(counts, vec![[2, bytes, bytes]; p as usize]);
    }
}

#[test]
fn recursive_algorithms_on_a_power_of_two() {
    for p in POWERS_OF_TWO {
        let (log, others) = (ceil_log2(p), (p - 1) * BLOCK);
        assert_each_rank(p, ALL_REDUCE, RecursiveDoubling, log, log * p * BLOCK);
        assert_each_rank(p, ALL_GATHER, RecursiveDoubling, log, others);
        assert_each_rank(p, REDUCE_SCATTER, RecursiveHalving, log, others);
        assert_each_rank(p, ALL_REDUCE, RecursiveHalving, 2 * log, 2 * others);
    }
}

#[test]
fn surplus_ranks_cost_recursive_algorithms_two_steps_and_two_buffers() {
    for p in [3u64, 5, 6, 7, 12] {
        let (log, n) = (u64::from(p.ilog2()), p * BLOCK);
        let (q, surplus) = (1 << log, p - (1 << log));
        for (algorithm, steps, buffers) in
            [(RecursiveDoubling, log, q * log), (RecursiveHalving, 2 * log, 2 * (q - 1))]
        {
            let counts = count(p, ALL_REDUCE, algorithm);
            assert_eq!(counts.iter().map(|count| count[0]).max(), Some(steps + 2), "{algorithm}, {p} ranks");
            assert_eq!(total(&counts, 1), (buffers + 2 * surplus) * n, "{algorithm}, {p} ranks");
        }
    }
}

#[test]
fn bruck_forwards_a_block_once_for_each_bit_of_its_distance() {
    for p in SIZES {
        let hops: u32 = (1..p).map(u64::count_ones).sum();
        assert_each_rank(p, ALL_TO_ALL, Bruck, ceil_log2(p), u64::from(hops) * BLOCK);
    }
}

#[test]
fn broadcasts_and_reductions_move_one_buffer_for_each_other_rank() {
    for p in SIZES {
        let (log, n) = (ceil_log2(p), p * BLOCK);
        // The root's steps and children. The planner takes a binomial or a binary tree.
        let roots: [(_, &[_]); 3] =
            [(Direct, &[(1, p - 1)]), (Ring, &[(1, 1)]), (Tree, &[(log, log), (1, 2)])];
        for (algorithm, roots) in roots {
            let (down, up) = (count(p, BROADCAST, algorithm), count(p, REDUCE, algorithm));
            let context = format!("{algorithm}, {p} ranks: {down:?}, {up:?}");
            assert!(roots.iter().any(|&(steps, children)| down[0] == [steps, children * n, 0]), "{context}");
            assert!(roots.iter().any(|&(steps, children)| up[0] == [steps, 0, children * n]), "{context}");
            assert!((1..p as usize).all(|rank| down[rank][2] == n && up[rank][1] == n), "{context}");
        }
        assert_eq!(total(&count(p, ALL_REDUCE, Tree), 1), 2 * (p - 1) * n);
        assert!(count(p, ALL_GATHER, Broadcast).iter().all(|count| count[2] == (p - 1) * BLOCK));
    }
}

#[test]
fn the_root_of_a_gather_or_a_scatter_moves_each_other_block_once() {
    for p in SIZES {
        let others = (p - 1) * BLOCK;
        for (algorithm, steps) in [(Direct, 1), (Tree, ceil_log2(p))] {
            assert_eq!(count(p, SCATTER, algorithm)[0], [steps, others, 0], "{algorithm}, {p} ranks");
            assert_eq!(count(p, GATHER, algorithm)[0], [steps, 0, others], "{algorithm}, {p} ranks");
        }
    }
}

#[test]
fn a_pipelined_tree_sends_a_long_buffer_to_two_children_at_most() {
    let (p, n) = (12, 8 << 20);
    let counts = count_on(world(p), n, BROADCAST, |on| on.algorithm(Tree));
    assert_eq!((counts.iter().map(|count| count[1]).max(), total(&counts, 1)), (Some(2 * n), (p - 1) * n));
}

#[test]
fn hierarchical_all_reduce_has_optimal_bytes_on_equal_hosts() {
    let worlds = Links::Memory.builder(6).hosts([0, 1, 0, 1, 0, 1]).connect_local(6).unwrap();
    for [_, sent, received] in count_on(worlds, 6 << 20, ALL_REDUCE, |on| on.algorithm(Hierarchical)) {
        assert_eq!([sent, received], [(2 * 5) << 20; 2]);
    }
}

#[test]
fn barriers_carry_no_bytes() {
    for p in SIZES {
        assert_each_rank(p, BARRIER, Dissemination, ceil_log2(p), 0);
        assert_each_rank(p, BARRIER, Direct, 1, 0);
    }
}

#[test]
fn links_segments_and_channels_add_no_steps_or_bytes() {
    for links in Links::ALL {
        let worlds = links.builder(5).link_capacity(Links::MIN_CAPACITY).connect_local(5).unwrap();
        let counts = count_on(worlds, 1500, ALL_REDUCE, |on| on.algorithm(Ring).channels(3).segment_bytes(7));
        assert_eq!(counts, [[8, 2400, 2400]; 5], "{links:?}");
    }
}

#[test]
fn only_reductions_launch_kernels_and_a_world_of_one_sends_nothing() {
    Links::Memory.run(4, |world| {
        let on = world.on(&Host).algorithm(Ring);
        assert_eq!(ALL_REDUCE(on, &mut [1; 8]).unwrap().kernel_launches, 3);
        assert_eq!(ALL_GATHER(on, &mut [1; 8]).unwrap().kernel_launches, 0);
    });
    assert_eq!(count(1, ALL_REDUCE, Ring), [[0; 3]]);
}

#[test]
fn sparse_traffic_follows_the_rows_that_are_given() {
    const ROW_LEN: usize = 64;
    Links::Memory.run(4, |world| {
        let received = |rows: usize| {
            let indices: Vec<u64> = (0..rows).map(|row| ((row * 4 + world.rank()) as u64) << 40).collect();
            let sum =
                world.on(&Host).all_reduce_sparse(&indices, &vec![1f32; rows * ROW_LEN], ROW_LEN).unwrap();
            assert_eq!((sum.indices.len(), sum.rows), (4 * rows, vec![1.0; 4 * rows * ROW_LEN]));
            sum.stats.bytes_received as usize
        };
        // From each other rank: a count, and then an index and a row for each.
        for rows in [0, 1, 100] {
            assert_eq!(received(rows), 3 * (8 + rows * (8 + 4 * ROW_LEN)));
        }
    });
}

#[test]
fn a_coalesced_call_costs_as_much_as_one_buffer() {
    Links::Memory.run(4, |world| {
        let on = world.on(&Host).algorithm(Ring);
        let mut buffers = vec![[1u8; 10]; 100];
        let mut lent: Vec<&mut [u8]> = buffers.iter_mut().map(|buffer| &mut buffer[..]).collect();
        let stats = on.all_reduce_coalesced(&mut lent, ReduceOp::Sum).unwrap();
        assert_eq!((stats.steps, stats.bytes_sent), (6, 1500));
        assert_eq!(buffers, [[4; 10]; 100]);
    });
}
