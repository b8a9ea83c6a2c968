//! A minimum or a maximum with its location.

use allfold::{Element, ErrorKind, Host, ReduceOp, f16};
use allfold_tests::{Links, Random};

/// Every rank's result, where rank `r` gives `shares[r]`.
fn locate<T: Element>(shares: &[(T, u64)], op: ReduceOp) -> Vec<(T, u64)> {
    Links::Memory.run(shares.len(), |world| {
        let (mut value, mut at) = ([shares[world.rank()].0], [shares[world.rank()].1]);
        world.on(&Host).all_reduce_loc(&mut value, &mut at, op).unwrap();
        (value[0], at[0])
    })
}

#[test]
fn each_element_gets_the_extreme_and_its_least_location() {
    for (size, count) in [(1, 3), (2, 0), (3, 50), (6, 5_000)] {
        let pairs_of = |rank: usize| {
            let mut random = Random::new(&[rank as u64]);
            Vec::from_iter((0..count).map(|_| (random.below(5) as i16 - 2, random.bits())))
        };
        let all = Vec::from_iter((0..size).map(pairs_of));
        Links::Memory.run(size, |world| {
            let (mut values, mut at): (Vec<_>, Vec<_>) = all[world.rank()].iter().copied().unzip();
            let work =
                world.on(&Host).non_blocking().all_reduce_loc(values.clone(), at.clone(), ReduceOp::Max);
            world.on(&Host).all_reduce_loc(&mut values, &mut at, ReduceOp::Min).unwrap();
            let ((largest, largest_at), _) = work.wait().unwrap();
            for index in 0..count {
                let shares = all.iter().map(|pairs| pairs[index]);
                assert_eq!(Some((values[index], at[index])), shares.clone().min());
                let expected = shares.min_by_key(|&(value, at)| (-value, at));
                assert_eq!(Some((largest[index], largest_at[index])), expected);
            }
        });
    }
}

#[test]
fn a_nan_of_any_bits_wins_and_zeros_are_ordered() {
    let odd_nan = f64::from_bits(0xfff8_0000_0000_0123);
    for op in [ReduceOp::Min, ReduceOp::Max] {
        for shares in [&[(1.0, 0), (f64::NAN, 9), (odd_nan, 7)][..], &[(odd_nan, 7)]] {
            assert!(locate(shares, op).iter().all(|&(value, at)| value.is_nan() && at == 7));
        }
        let halves = locate(&[(f16::ONE, 0), (f16::from_bits(0xfe01), 7)], op);
        assert!(halves.iter().all(|&(value, at)| value.is_nan() && at == 7));
    }
    assert_eq!(locate(&[(0.0f32, 1), (-0.0, 2)], ReduceOp::Min), [(0.0, 2); 2]);
    assert_eq!(locate(&[(0.0f32, 2), (-0.0, 1)], ReduceOp::Max), [(0.0, 2); 2]);
}

#[test]
fn wrong_arguments_are_refused_and_ranks_that_disagree_fail() {
    Links::Memory.run(2, |world| {
        let on = world.on(&Host);
        let refusal = on.all_reduce_loc(&mut [1u8], &mut [0], ReduceOp::Sum).unwrap_err();
        assert_eq!(refusal.to_string(), "all_reduce_loc: the operation is min or max, not sum");
        let refusal = on.all_reduce_loc(&mut [1], &mut [0, 1], ReduceOp::Min).unwrap_err();
        assert_eq!(refusal.to_string(), "all_reduce_loc: there are 2 locations for 1 values");

        let error =
            on.all_reduce_loc(&mut [1], &mut [0], [ReduceOp::Min, ReduceOp::Max][world.rank()]).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Mismatch);
        let words = "rank 0 called all_reduce_loc(u8, 1, min) but rank 1 called all_reduce_loc(u8, 1, max)";
        assert!(error.to_string().contains(words), "{error}");
    });
}
