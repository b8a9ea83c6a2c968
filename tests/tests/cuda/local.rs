//! Collectives over the buffers of one process.

use std::time::Duration;

use allfold::{Cuda, DType, Local, ReduceOp};
use allfold_tests::{
    Links, TypedDevice, check_local,
    cuda_checks::{self, ramp},
};

use crate::stand_in::{self, Hold, ISOLATED, PLAIN, gpu};

#[test]
fn every_type_and_operation_gives_the_references_bits() {
    let cuda = gpu(0);
    for (buffers, len) in [(1, 67), (2, 4099), (5, 301)] {
        check_local(&vec![&cuda; buffers], DType::ALL, len).unwrap();
    }
}

#[test]
fn more_buffers_than_a_kernel_takes_as_parameters() {
    check_local(&[&gpu(0); 70], &[DType::F16, DType::I32], 35).unwrap();
}

#[test]
fn buffers_on_several_streams_and_gpus() {
    let devices = [0, 1, 0, ISOLATED, PLAIN].map(gpu);
    check_local(&devices.each_ref(), DType::ALL, 67).unwrap();
    Links::Shm.run(2, |world| cuda_checks::several_buffers_a_rank(world, &[0, 1, 0, ISOLATED].map(gpu)));
}

#[test]
fn buffers_on_two_gpus_go_piece_by_piece() {
    let (devices, len) = ([0, 1].map(gpu), (4 << 20) + 3);
    let mut buffers = [0, 1].map(|index| devices[index].put(&ramp(len, index + 1)));
    Local::<u32, Cuda>::new(devices.iter().zip(&mut buffers)).all_reduce(ReduceOp::Sum).unwrap();
    assert!(devices.iter().zip(&buffers).all(|(device, buffer)| device.get(buffer) == ramp(len, 3)));
}

#[test]
fn on_the_callers_streams_it_is_one_launch_and_no_wait() {
    let devices = [0, 0, 0].map(gpu);
    let hold = Hold::new(devices[1].stream());
    let mut buffers = [0, 1, 2].map(|index| devices[index].put(&ramp(99, index + 1)));
    let mut local = Local::<u32, Cuda>::new(devices.iter().zip(&mut buffers));
    let counts = stand_in::count(|| local.all_reduce(ReduceOp::Sum).unwrap());
    assert_eq!((counts.launches, counts.waits, counts.allocations), (1, 0, 0));
    drop((local, hold));
    assert!(devices.iter().zip(&buffers).rev().all(|(device, buffer)| device.get(buffer) == ramp(99, 6)));
}

#[test]
fn without_a_stream_it_waits_up_to_its_deadline() {
    let devices = [gpu(0), Cuda::new(1).unwrap()];
    let mut buffers = [0, 1].map(|index| devices[index].put(&ramp(99, index + 1)));
    let hold = Hold::new(devices[0].stream());
    let mut local =
        Local::<u32, Cuda>::new(devices.iter().zip(&mut buffers)).timeout(Duration::from_millis(50));
    let error = local.all_reduce(ReduceOp::Sum).unwrap_err();
    assert!(error.to_string().contains("has not finished within 50ms"), "{error}");
    drop((local, hold));
    assert!(devices[1].get(&buffers[1]) == ramp(99, 3));
}
