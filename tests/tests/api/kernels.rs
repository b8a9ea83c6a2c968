//! Users' own reductions, on their own structs.

use allfold::{Collective, Host, HostKernel, PlainData, Reduction};
use allfold_tests::{Links, algorithms_for};
use bytemuck::{Pod, Zeroable};

use crate::deferred_device::Deferred;

/// A bin of a gradient-boosting histogram. Its 24 bytes divide no frame.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
struct Bin {
    gradient: f64,
    hessian: f64,
    rows: u64,
}

impl PlainData for Bin {}

/// The bin at `position`, for `weight` times the rows of the first rank.
fn bin(weight: u64, position: usize) -> Bin {
    let rows = weight * (position as u64 + 1);
    Bin { gradient: rows as f64 * -0.5, hessian: rows as f64 * 0.25, rows }
}

fn merge_bins() -> HostKernel<Bin> {
    HostKernel::new(|merged: &mut [Bin], next: &[Bin]| {
        for (bin, next) in merged.iter_mut().zip(next) {
            bin.gradient += next.gradient;
            bin.hessian += next.hessian;
            bin.rows += next.rows;
        }
    })
}

#[test]
fn histograms_merge_by_every_algorithm() {
    for links in Links::ALL {
        links.run_narrow(5, |world| {
            let (rank, kernel) = (world.rank(), merge_bins());
            let merge = Reduction::kernel(&kernel);
            let own: Vec<Bin> = (0..40).map(|position| bin(1 << rank, position)).collect();
            let merged: Vec<Bin> = (0..40).map(|position| bin(31, position)).collect();
            let on = |algorithm| world.on(&Host).algorithm(algorithm).segment_bytes(100);
            for &algorithm in algorithms_for(Collective::AllReduce) {
                let mut bins = own.clone();
                on(algorithm).all_reduce(&mut bins, &merge).unwrap();
                assert_eq!(bins, merged, "{algorithm}");
            }
            for &algorithm in algorithms_for(Collective::ReduceScatter) {
                let (bins, _) = on(algorithm).reduce_scatter_v_new(&own, &merge, &[3, 0, 20, 1, 16]).unwrap();
                assert_eq!(bins, merged[[0..3, 3..3, 3..23, 23..24, 24..40][rank].clone()], "{algorithm}");
            }
            for &algorithm in algorithms_for(Collective::Reduce) {
                let mut bins = own.clone();
                on(algorithm).reduce(&mut bins, &merge, 3).unwrap();
                assert_eq!(&bins, if rank == 3 { &merged } else { &own }, "{algorithm}");
            }
        });
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
struct Split {
    gain: f32,
    feature: u32,
    threshold: f32,
}

impl PlainData for Split {}

fn better(a: Split, b: Split) -> Split {
    if (b.gain, a.feature) > (a.gain, b.feature) { b } else { a }
}

#[test]
fn the_best_split_wins_on_any_device() {
    let split = |rank: usize, leaf: usize| Split {
        gain: ((rank + 1) * (leaf + 2) % 4) as f32,
        feature: rank as u32,
        threshold: (100 * rank + leaf) as f32,
    };
    let best: Vec<Split> =
        (0..9).map(|leaf| (0..6).map(|rank| split(rank, leaf)).reduce(better).unwrap()).collect();
    Links::Mixed.run(6, |world| {
        let kernel = HostKernel::new(|best: &mut [Split], next: &[Split]| {
            best.iter_mut().zip(next).for_each(|(best, next)| *best = better(*best, *next));
        });
        let mut splits: Vec<Split> = (0..9).map(|leaf| split(world.rank(), leaf)).collect();
        if world.rank() % 2 == 0 {
            splits = world
                .on(&Host)
                .non_blocking()
                .all_reduce(splits, Reduction::kernel(kernel))
                .wait()
                .unwrap()
                .0;
        } else {
            world
                .on(&Deferred { truncates: false })
                .all_reduce(&mut splits, Reduction::kernel(kernel))
                .unwrap();
        }
        assert_eq!(splits, best);
    });
}

#[test]
fn in_reproducible_mode_a_kernel_need_not_commute_or_associate() {
    Links::Mixed.run(7, |world| {
        let append_digit = Reduction::kernel(HostKernel::new(|number: &mut [u32], digit: &[u32]| {
            number.iter_mut().zip(digit).for_each(|(number, digit)| *number = *number * 10 + digit);
        }));
        for count in [1, 100_003] {
            let mut numbers = vec![world.rank() as u32 + 1; count];
            world.on(&Host).reproducible(true).all_reduce(&mut numbers, &append_digit).unwrap();
            assert!(numbers.iter().all(|&number| number == 1_234_567));
        }
    });
}

#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
struct Page([u64; 2048]);

impl PlainData for Page {}

#[test]
fn the_largest_struct_crosses_every_link() {
    let page = |rank: usize| Page(std::array::from_fn(|at| (at * 3 + rank) as u64));
    for links in Links::ALL {
        links.run(3, |world| {
            let mut pages = vec![Page::zeroed(); 3];
            world.on(&Host).all_gather_into(&[page(world.rank())], &mut pages).unwrap();
            assert!(pages.into_iter().eq((0..3).map(page)));
        });
    }
}
