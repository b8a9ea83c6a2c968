//! Inputs on which other collective libraries have given wrong results.

use allfold::{Collective, Communicator, Element, Host, ReduceOp, bf16, f16};
use allfold_tests::{Case, Counts, Links, Suite, algorithms_for, run_ranks};

/// All that any rank gets at any position, by any algorithm, when rank `r` gives `shares[r]`.
fn results_of<T: Element>(shares: &[T], op: ReduceOp, counts: &[usize]) -> Vec<T> {
    let results = Links::Memory.run(shares.len(), |world| {
        let mut results = Vec::new();
        for &algorithm in algorithms_for(Collective::AllReduce) {
            for &count in counts {
                let mut values = vec![shares[world.rank()]; count];
                world.on(&Host).algorithm(algorithm).all_reduce(&mut values, op).unwrap();
                results.extend(values);
            }
        }
        results
    });
    results.concat()
}

#[track_caller]
fn assert_all<T: PartialEq + std::fmt::Debug>(results: impl IntoIterator<Item = T>, expected: T) {
    results.into_iter().for_each(|result| assert_eq!(result, expected));
}

#[test]
fn empty_calls_leave_nothing_behind_for_the_next() {
    for links in Links::ALL {
        links.run(2, |world| {
            for &collective in Collective::ALL {
                let is_uneven = collective == Collective::AllGatherV;
                let counts = if is_uneven { Counts::PerRank(vec![0, 0]) } else { Counts::Equal(0) };
                let case = Case::new(collective, counts);
                for &form in case.forms() {
                    Suite::default().check(world, &Host, &Case { form, ..case.clone() }).unwrap();
                }
            }
            let mut sum = [world.rank() as u32 + 1];
            world.on(&Host).all_reduce(&mut sum, ReduceOp::Sum).unwrap();
            assert_eq!(sum, [3]);
        });
    }
}

#[test]
fn every_rank_counts_once_in_buffers_about_as_long_as_the_world() {
    for size in (1..=9).chain([12]) {
        let (shares, counts) =
            (Vec::from_iter((0..size).map(|rank| 1u32 << rank)), Vec::from_iter(0..=2 * size));
        assert_all(results_of(&shares, ReduceOp::Sum, &counts), (1 << size) - 1);
    }
}

#[test]
#[ignore = "needs 7 GiB of memory"]
fn counts_beyond_31_bits_are_right_to_the_last_byte() {
    const PERIOD: usize = 1_000_003;
    let period = |factor: u8, start: usize| -> Vec<u8> {
        (start..start + PERIOD).map(|at| ((at % PERIOD % 251) as u8).wrapping_mul(factor)).collect()
    };
    let tiled = |period: Vec<u8>, len: usize| {
        let mut bytes = period.repeat(len.div_ceil(PERIOD));
        bytes.truncate(len);
        bytes
    };
    let repeats = |bytes: &[u8], period: Vec<u8>| bytes.chunks(PERIOD).all(|chunk| period.starts_with(chunk));
    let worlds = Links::Shm.builder(2).timeout(std::time::Duration::from_secs(200)).connect_local(2).unwrap();
    run_ranks(worlds, |world| {
        let (on, rank) = (world.on(&Host), world.rank());
        let len = (1 << 31) + 100;
        if rank == 0 {
            assert_eq!(on.send(&tiled(period(1, 0), len), 1, 0).unwrap().bytes_sent, len as u64);
        } else {
            let mut message = vec![0xff; len];
            on.receive(&mut message, 0, 0).unwrap();
            assert!(repeats(&message, period(1, 0)));
        }
        let block = (1 << 30) + 1;
        let mut shares = tiled(period(1 + rank as u8, 0), 2 * block);
        on.reduce_scatter(&mut shares, ReduceOp::Sum).unwrap();
        for (owner, bytes) in shares.chunks(block).enumerate() {
            assert!(repeats(bytes, period(if owner == rank { 3 } else { 1 + rank as u8 }, owner * block)));
        }
    });
}

#[test]
fn all_gather_v_with_empty_first_and_last_blocks() {
    Links::Memory.run(3, |world| {
        let input: &[u16] = if world.rank() == 1 { &[7, 8] } else { &[] };
        for &algorithm in algorithms_for(Collective::AllGatherV) {
            let (on, mut output) = (world.on(&Host).algorithm(algorithm), [99; 2]);
            on.all_gather_v_into(input, &mut output, &[0, 2, 0]).unwrap();
            assert_eq!(output, [7, 8], "{algorithm}");
            let gathered = on.all_gather_v_new(input).unwrap();
            assert_eq!((gathered.buffer, gathered.offsets), (vec![7, 8], vec![0, 0, 2, 2]), "{algorithm}");
        }
    });
}

#[test]
fn min_and_max_keep_a_nan() {
    for op in [ReduceOp::Min, ReduceOp::Max] {
        assert_all(results_of(&[1.0, f32::NAN, 3.0, 4.0], op, &[1, 33]).into_iter().map(f32::is_nan), true);
    }
}

#[test]
fn minus_zero_is_below_plus_zero() {
    for zeros in [[0.0f32, -0.0], [-0.0, 0.0]] {
        assert_all(results_of(&zeros, ReduceOp::Min, &[1, 33]).into_iter().map(f32::to_bits), 1 << 31);
        assert_all(results_of(&zeros, ReduceOp::Max, &[1, 33]).into_iter().map(f32::to_bits), 0);
    }
}

#[test]
fn integers_wrap() {
    assert_all(results_of(&[16384i16, 16384], ReduceOp::Sum, &[1, 8, 33]), -32768);
}

#[test]
fn u64_is_compared_without_a_sign() {
    assert_all(results_of(&[0, u64::MAX], ReduceOp::Min, &[1, 33]), 0);
    assert_all(results_of(&[0, u64::MAX], ReduceOp::Max, &[1, 33]), u64::MAX);
}

#[test]
fn an_f16_average_that_fits_does_not_overflow() {
    let large = f16::from_f32(60000.0);
    assert_all(results_of(&[large; 2], ReduceOp::Avg, &[1, 33]), large);
    for size in [3, 5, 9] {
        let averages = results_of(&vec![f16::MAX; size], ReduceOp::Avg, &[1, 33]);
        assert_all(
            averages.into_iter().map(|average| (65_000.0..=65_504.0).contains(&average.to_f32())),
            true,
        );
    }
}

#[test]
fn reproducible_sums_are_the_left_fold_in_rank_order() {
    fn check(world: &Communicator) {
        for count in [1, 2, 33, 100_003] {
            let mut small = vec![bf16::from_f32([256.0, 1.0, 1.0][world.rank()]); count];
            world.on(&Host).all_reduce(&mut small, ReduceOp::Sum).unwrap();
            assert_all(small, bf16::from_f32(258.0));
            let mut cancelling = vec![[1e8f32, 1.0, -1e8][world.rank()]; count];
            world.on(&Host).all_reduce(&mut cancelling, ReduceOp::Sum).unwrap();
            assert_all(cancelling, 0.0);
        }
    }
    for links in Links::ALL {
        run_ranks(links.builder(3).reproducible(true).connect_local(3).unwrap(), check);
    }
}

#[test]
#[ignore = "takes a minute on a busy machine"]
fn ten_million_small_messages_are_neither_stale_nor_torn() {
    numbered_messages(10_000_000);
}

#[test]
fn small_messages_are_neither_stale_nor_torn() {
    numbered_messages(200_000);
}

fn numbered_messages(count: u64) {
    Links::Shm.run(2, |world| {
        let on = world.on(&Host);
        for number in 0..count {
            let (words, mut received) = ([number; 11], [u64::MAX; 11]);
            let len = 1 + (number % 11) as usize;
            if world.rank() == 0 {
                on.send(&words[..len], 1, 0).unwrap();
            } else {
                on.receive(&mut received[..len], 0, 0).unwrap();
                assert_eq!(received[..len], words[..len]);
            }
        }
    });
}
