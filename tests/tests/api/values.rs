//! Single values, `usize` and arrays as elements, shared options, and worlds for users' tests.

use std::panic::catch_unwind;

use allfold::{Algorithm, Communicator, ErrorKind, Host, HostKernel, ReduceOp::*, Reduction};
use allfold_tests::Links;

#[test]
fn a_value_goes_in_and_one_comes_out() {
    let results = Links::Memory.run(3, |world| {
        let (on, value) = (world.on(&Host), [4, -9, 2isize][world.rank()]);
        let exclusive = on.exclusive_scan_value(value, Sum).unwrap();
        (on.all_reduce_value(value, Min).unwrap(), on.scan_value(value, Prod).unwrap(), exclusive)
    });
    assert_eq!(results, [(-9, 4, None), (-9, -36, Some(4)), (-9, -72, Some(-5))]);
}

#[test]
fn a_scan_applies_a_kernel_in_rank_order() {
    for algorithm in [Algorithm::Direct, Algorithm::Ring, Algorithm::RecursiveDoubling] {
        let numbers = Links::Memory.run(5, |world| {
            // A number and ten to the power of its digits, joined to the next.
            let join =
                |a: &mut [[u32; 2]], b: &[[u32; 2]]| a[0] = [a[0][0] * b[0][1] + b[0][0], a[0][1] * b[0][1]];
            let (on, digit) = (world.on(&Host).algorithm(algorithm), [world.rank() as u32 + 1, 10]);
            on.scan_value(digit, Reduction::kernel(HostKernel::new(join))).unwrap()[0]
        });
        assert_eq!(numbers, [1, 12, 123, 1234, 12345]);
    }
}

#[test]
fn usize_is_the_integer_of_its_width() {
    let sums = Links::Memory.run(2, |world| match world.rank() {
        0 => world.on(&Host).all_reduce_value(usize::MAX - 5, Sum).unwrap() as u64,
        _ => world.on(&Host).all_reduce_value(2u64, Sum).unwrap(),
    });
    assert_eq!(sums, [u64::MAX - 3; 2]);
}

#[test]
fn arrays_are_counted_whole_and_reduced_number_by_number() {
    Links::Memory.run(2, |world| {
        let (on, rank) = (world.on(&Host), world.rank());
        let points =
            [[1.0, 2.0, 3.0], [4.0, 5.0, 6.0], [7.0, 8.0, 9.0]].map(|p| p.map(|x| x * (1 + 2 * rank) as f32));
        assert_eq!(on.all_reduce_value(points[0], Avg).unwrap(), [2.0, 4.0, 6.0]);
        let own = on.reduce_scatter_v_new(&points, Sum, &[2, 1]).unwrap().0;
        let gathered = on.non_blocking().all_gather_v_new(own).wait().unwrap().1;
        assert_eq!(gathered.offsets, [0, 2, 3]);
        assert_eq!(gathered.buffer, [[4.0, 8.0, 12.0], [16.0, 20.0, 24.0], [28.0, 32.0, 36.0]]);
        assert_eq!(on.all_reduce_sparse(&[5], &points[..1], 1).unwrap().rows, [[4.0, 8.0, 12.0]]);
        let nested = world.on(&Host).non_blocking().all_reduce(vec![[[rank, 1], [2, 1 - rank]]], Max);
        assert_eq!(nested.wait().unwrap().0, [[[1, 1], [2, 1]]]);

        let refusal = world.on(&Host).reduce_scatter(&mut [[0u8; 2]; 3], Sum).unwrap_err();
        assert!(refusal.to_string().contains("has 3 elements, which is no multiple"), "{refusal}");
        let refusal = on.all_reduce_value(points[0], Reduction::premul_sum(&points[..1])).unwrap_err();
        assert!(refusal.to_string().ends_with("must be a number"), "{refusal}");
        world.barrier().unwrap();
        let unlike = match rank {
            0 => world.on(&Host).all_reduce(&mut [[1.0f32; 2]], Sum),
            _ => world.on(&Host).all_reduce(&mut [[1u32; 2]], Sum),
        };
        let words = "sum of each f32) but rank 1 called all_reduce(8-byte struct, 1, sum of each u32)";
        assert!(unlike.unwrap_err().to_string().contains(words));
    });
    Links::Memory.run(2, |world| {
        let unlike = match world.rank() {
            0 => world.on(&Host).all_reduce_sparse(&[0], &[[1.0f32; 2]], 1).map(drop),
            _ => world.on(&Host).all_reduce_sparse(&[0], &[[1u32; 2]], 1).map(drop),
        };
        assert_eq!(unlike.unwrap_err().kind(), allfold::ErrorKind::Mismatch);
    });
}

#[test]
fn options_are_set_once_for_any_element_type() {
    Links::Memory.run(2, |world| {
        let options = world.options().algorithm(Algorithm::Tree).label(["left", "right"][world.rank()]);
        let alike = options.label("both");
        assert_eq!(alike.on(&Host).all_reduce(&mut [1u8], Sum).unwrap().algorithm, Algorithm::Tree);
        assert_eq!(alike.on(&Host).broadcast(&mut [0.5], 0).unwrap().algorithm, Algorithm::Tree);
        assert_eq!(options.on(&Host).all_reduce_value(1i16, Sum).unwrap_err().kind(), ErrorKind::Mismatch);
    });
}

#[test]
fn a_test_world_returns_results_in_order_or_the_first_panic() {
    let counts = Communicator::run_local(4, |world| world.on(&Host).scan_value(1, Sum).unwrap());
    assert_eq!(counts.unwrap(), [1, 2, 3, 4]);
    assert_eq!(Communicator::run_local(0, |_| ()).unwrap_err().kind(), ErrorKind::Config);
    let panic = catch_unwind(|| {
        Links::Memory.builder(4).run_local(4, |world| {
            assert!(world.rank() != 2, "the cause");
            world.barrier().unwrap();
        })
    });
    assert_eq!(panic.unwrap_err().downcast_ref(), Some(&"the cause"));
}
