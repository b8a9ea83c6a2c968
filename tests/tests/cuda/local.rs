//! Collectives over the buffers of one process.

use std::time::Duration;

use allfold::{Cuda, CudaKernel, DType, Local, ReduceOp, Reduction};
use allfold_tests::{
    Links, TypedDevice, check_local,
    cuda_checks::{self, ramp},
};

use crate::{
    in_processes,
    stand_in::{self, Hold, ISOLATED, PLAIN, gpu},
};

/// This many `u32` give each of four GPUs a shard.
const SHARDED: usize = (1 << 20) + 3;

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
fn long_buffers_are_shared_out_among_their_gpus() {
    let devices = [0, 1, 0, ISOLATED, PLAIN].map(gpu);
    let shares = [1, 2, 3, 4, 5];
    let check = |call: &dyn Fn(&mut Local<u32, Cuda>), results: [usize; 5], launches| {
        let mut buffers = [0, 1, 2, 3, 4].map(|index| devices[index].put(&ramp(SHARDED, shares[index])));
        let counts = stand_in::count(|| call(&mut Local::new(devices.iter().zip(&mut buffers))));
        assert_eq!((counts.launches, counts.waits), (launches, 0));
        for ((device, buffer), times) in devices.iter().zip(&buffers).zip(results).rev() {
            assert!(device.get(buffer) == ramp(SHARDED, times));
        }
    };
    check(&|local| local.all_reduce(ReduceOp::Sum).unwrap(), [15; 5], 4);
    check(&|local| local.reduce(ReduceOp::Sum, 2).unwrap(), [1, 2, 15, 4, 5], 4);
    check(&|local| local.broadcast(2).unwrap(), [3; 5], 4);
    check(&|local| local.broadcast(1).unwrap(), [2; 5], 3);
    let digits =
        CudaKernel::new(&devices[0], "__device__ T combine(T a, T b) { return 10 * a + b; }").unwrap();
    check(&|local| local.all_reduce(Reduction::kernel(&digits)).unwrap(), [12345; 5], 1);
}

#[test]
fn shards_give_the_references_bits() {
    check_local(&[0, 1, ISOLATED].map(gpu).each_ref(), &[DType::F64], (3 << 17) + 1).unwrap();
}

/// In a process, since other tests would take the scratch.
#[test]
fn a_repeated_call_on_several_gpus_allocates_nothing_though_the_last_has_not_run() {
    in_processes(1, &[], |_| {
        let devices = [0, 1, ISOLATED, PLAIN].map(gpu);
        let hold = Hold::new(devices[1].stream());
        let mut buffers = devices.each_ref().map(|device| device.put(&ramp(SHARDED, 1)));
        let mut local = Local::<u32, Cuda>::new(devices.iter().zip(&mut buffers));
        local.all_reduce(ReduceOp::Sum).unwrap();
        let counts = stand_in::count(|| local.all_reduce(ReduceOp::Sum).unwrap());
        assert_eq!((counts.copies, counts.waits, counts.allocations), (4 * 6, 0, 0));

        // Other streams do not wait for that scratch.
        let others = [0, 1].map(|ordinal| Cuda::new(ordinal).unwrap());
        let mut small = others.each_ref().map(|device| device.put(&ramp(99, 1)));
        let unrelated = Local::<u32, Cuda>::new(others.iter().zip(&mut small));
        unrelated.timeout(Duration::from_secs(60)).all_reduce(ReduceOp::Sum).unwrap();

        drop((local, hold));
        assert!(devices.iter().zip(&buffers).all(|(device, buffer)| device.get(buffer) == ramp(SHARDED, 16)));
    });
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
