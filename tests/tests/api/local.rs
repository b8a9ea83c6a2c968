//! Collectives over several host buffers of one process.

use allfold::{DType, ErrorKind, Host, HostKernel, Local, ReduceOp, Reduction, f16};
use allfold_tests::{Links, check_local};

#[test]
fn every_type_and_operation() {
    for (buffers, len) in [(1, 67), (2, 0), (2, 1), (3, 1001), (19, 67)] {
        check_local(&vec![&Host; buffers], DType::ALL, len).unwrap();
    }
    check_local(&[&Host; 3], &[DType::F16, DType::I64], 40_003).unwrap();
}

#[test]
fn a_kernel_is_applied_in_the_order_of_the_buffers() {
    let append_digit = Reduction::kernel(HostKernel::new(|number: &mut [u32], digit: &[u32]| {
        number.iter_mut().zip(digit).for_each(|(number, digit)| *number = *number * 10 + digit);
    }));
    let mut buffers = [[1, 5], [2, 6], [3, 7]];
    Local::new(buffers.iter_mut().map(|buffer| (&Host, buffer))).reduce(&append_digit, 1).unwrap();
    assert_eq!(buffers, [[1, 5], [123, 567], [3, 7]]);
}

#[test]
fn ranks_may_hold_different_numbers_of_buffers() {
    // Six buffers in all, which hold 1 to 6 times a row.
    for (op, times) in [(ReduceOp::Sum, 21.0), (ReduceOp::Avg, 3.5), (ReduceOp::PremulSum(0.5), 10.5)] {
        Links::Mixed.run(3, |world| {
            let row = |times: f32| [times, 2.0 * times, -4.0 * times];
            let mut buffers: Vec<_> =
                [1..2, 2..4, 4..7][world.rank()].clone().map(|n| row(n as f32)).collect();
            Local::new(buffers.iter_mut().map(|buffer| (&Host, buffer)))
                .all_reduce_across(world, op)
                .unwrap();
            assert_eq!(buffers, vec![row(times); world.rank() + 1], "{op}");
        });
    }
}

#[test]
fn an_f16_average_across_ranks_does_not_overflow() {
    Links::Memory.run(3, |world| {
        let large = [f16::from_f32(49152.0)];
        let mut buffers = vec![large; world.rank() + 1];
        let mut local = Local::new(buffers.iter_mut().map(|buffer| (&Host, buffer)));
        local.all_reduce_across(world, ReduceOp::Avg).unwrap();
        assert_eq!(buffers, vec![large; world.rank() + 1]);
    });
}

#[test]
fn a_refusal_names_its_cause_and_changes_nothing() {
    let (mut a, mut b, mut short) = (vec![1, 2], vec![3, 4], vec![5]);
    let refusals = [
        (Local::new([(&Host, &mut a), (&Host, &mut short)]).broadcast(0), "buffer 1 has 1 elements but"),
        (Local::new([(&Host, &mut a), (&Host, &mut b)]).broadcast(2), "root 2 is not among 2"),
        (Local::new([(&Host, &mut a), (&Host, &mut b)]).all_reduce(ReduceOp::Avg), "needs a float type"),
        (Local::<i32, Host>::new::<[i32]>([]).all_reduce(ReduceOp::Sum), "among 0 local buffers"),
    ];
    for (outcome, cause) in refusals {
        let error = outcome.unwrap_err();
        assert!(error.kind() == ErrorKind::InvalidArgument && error.to_string().contains(cause), "{error}");
    }
    assert_eq!([a, b, short].concat(), [1, 2, 3, 4, 5]);
}
