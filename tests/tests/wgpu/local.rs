//! Collectives over several wgpu buffers of one process.

use allfold::{DType, ErrorKind, Host, Local, ReduceOp};
use allfold_tests::{Links, TypedDevice, check_local};

use crate::{GPU, assert_refused, least_limits, own_device, part};

#[test]
fn every_type_and_operation_has_the_hosts_bits() {
    for (buffers, len) in [(1, 67), (2, 0), (2, 20_001), (3, 2003)] {
        check_local(&vec![&*GPU; buffers], DType::ALL, len).unwrap();
    }
}

#[test]
fn more_buffers_than_a_dispatch_binds() {
    check_local(&[&*GPU; 19], &[DType::F32], 301).unwrap();
    check_local(&[&own_device(least_limits()); 5], &[DType::U8, DType::F16], 40_003).unwrap();
}

#[test]
fn buffers_on_several_devices() {
    let (first, second) = (own_device(least_limits()), own_device(Default::default()));
    check_local(&[&first, &second, &first, &*GPU, &second], &[DType::F16], 40_003).unwrap();
}

#[test]
fn views_of_one_buffer_at_every_byte() {
    for len in [1, 2, 3, 4, 5, 301, 17_001, 17_008] {
        let bytes: Vec<u8> = (0..4 * len + 2).map(|at| (at * 7 + 1) as u8).collect();
        let whole = GPU.put(&bytes);
        let mut views: Vec<_> = (0..4).map(|n| part(&GPU, &whole, 1 + n * len..1 + (n + 1) * len)).collect();
        Local::new(views.iter_mut().map(|view| (&*GPU, view))).all_reduce(ReduceOp::Sum).unwrap();

        let sum = |at: usize| (0..4).map(|n| bytes[1 + n * len + at]).fold(0, u8::wrapping_add);
        let sums: Vec<u8> = (0..len).map(sum).collect();
        assert_eq!(GPU.get(&whole), [&bytes[..1], &sums.repeat(4), &bytes[4 * len + 1..]].concat());
    }
}

#[test]
fn views_that_overlap_are_refused() {
    let whole = GPU.put(&[1u32, 2, 3]);
    let (mut a, mut b) = (part(&GPU, &whole, 0..2), part(&GPU, &whole, 1..3));
    let outcome = Local::new([(&*GPU, &mut a), (&*GPU, &mut b)]).all_reduce(ReduceOp::Sum);
    assert_refused(outcome, ErrorKind::InvalidArgument, "overlap");
    assert_eq!(GPU.get(&whole), [1, 2, 3]);
}

#[test]
fn ranks_with_several_buffers_average_with_a_host_rank() {
    Links::Mixed.run(3, |world| {
        let row = |times: f32| vec![times, 2.0 * times, -4.0 * times];
        let mut rows: Vec<_> = [1..2, 2..4, 4..7][world.rank()].clone().map(|n| row(n as f32)).collect();
        if world.rank() == 0 {
            Local::new([(&Host, &mut rows[0])]).all_reduce_across(world, ReduceOp::Avg).unwrap();
        } else {
            let mut buffers: Vec<_> = rows.iter().map(|row| GPU.put(row)).collect();
            let mut local = Local::new(buffers.iter_mut().map(|buffer| (&*GPU, buffer)));
            local.all_reduce_across(world, ReduceOp::Avg).unwrap();
            rows = buffers.iter().map(|buffer| GPU.get(buffer)).collect();
        }
        assert_eq!(rows, vec![row(3.5); world.rank() + 1]);
    });
}
