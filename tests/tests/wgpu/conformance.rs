//! The conformance suite on wgpu buffers, alone and among host ranks.

use allfold::{DType, Host, Wgpu, WgpuBuffer};
use allfold_tests::{Effort, Links, Suite, TestDevice, TypedDevice};

use crate::{GPU, least_limits, own_device, part};

/// Hands out views that start at byte 4, and checks that the bytes around them stay.
struct Fenced(Wgpu);

const FENCE: [u8; 4] = [0xf0, 0xf1, 0xf2, 0xf3];

impl TestDevice for Fenced {
    type Device = Wgpu;

    fn device(&self) -> &Wgpu {
        &self.0
    }

    fn upload(&self, bytes: &[u8]) -> WgpuBuffer<u8> {
        part(&self.0, &self.0.put(&[&FENCE, bytes, &FENCE].concat()), 4..4 + bytes.len())
    }

    fn download(&self, view: &WgpuBuffer<u8>) -> Vec<u8> {
        // A `_new` call made it.
        if view.byte_offset() == 0 {
            return self.0.get(view);
        }
        let whole = self.0.get(&part(&self.0, view, 0..view.len() + 8));
        let bytes = whole.strip_prefix(&FENCE).and_then(|rest| rest.strip_suffix(&FENCE));
        bytes.expect("the bytes around a view stay").to_vec()
    }
}

#[test]
fn views_conform() {
    let suite = Suite { long_count: 4003, ..Suite::default() };
    Links::Shm.run(3, |world| suite.run(world, &Fenced(GPU.clone())).unwrap());
}

#[test]
fn long_calls_conform_in_large_segments() {
    // Blocks exceed the host's segment, so the scratch has to grow.
    let suite = Suite { types: vec![DType::I32], long_count: 60_003, seed: 3, ..Suite::default() };
    let cases = suite.algorithm_cases(3);
    Links::Shm.run(3, |world| suite.check_all(world, &Fenced(GPU.clone()), &cases).unwrap());
}

#[test]
fn host_and_wgpu_ranks_conform_in_one_group() {
    let suite = Suite { segment_bytes: Some(200), long_count: 301, seed: 1, ..Suite::default() };
    Links::Mixed.run(4, |world| {
        if world.rank() == 1 { suite.run(world, &*GPU) } else { suite.run(world, &Host) }.unwrap();
    });
}

#[test]
fn compressed_calls_keep_their_bound_among_host_ranks() {
    // Ranks 0 and 2 share a host, and rank 1 is alone.
    Links::Mixed.run(3, |world| {
        let suite = Suite::default();
        match world.rank() {
            2 => suite.check_compressed(world, &Host, 36),
            _ => suite.check_compressed(world, &Fenced(GPU.clone()), 36),
        }
        .unwrap();
    });
}

#[test]
fn a_device_with_the_least_limits_conforms() {
    let (gpu, types) = (Fenced(own_device(least_limits())), vec![DType::U8, DType::F16, DType::I32]);
    let suite = Suite { types, seed: 2, ..Suite::default() };
    Links::Memory.run(2, |world| suite.check_all(world, &gpu, &suite.algorithm_cases(2)).unwrap());
}

#[test]
#[ignore = "slow: minutes without a GPU"]
fn every_algorithm_with_every_length_form_type_and_operation() {
    let suite = Suite { effort: Effort::Full, segment_bytes: Some(16), long_count: 101, ..Suite::default() };
    for size in [1, 2, 5] {
        Links::Memory.run(size, |world| suite.run(world, &Fenced(GPU.clone())).unwrap());
    }
}
