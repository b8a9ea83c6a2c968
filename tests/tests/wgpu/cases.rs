//! Inputs that meet wgpu's limits on sizes, alignment and empty bindings.

use allfold::{Host, ReduceOp, f16, wgpu};
use allfold_tests::{Links, TypedDevice};

use crate::{GPU, own_device, part};

#[test]
fn a_sum_longer_than_a_binding_with_default_limits() {
    const LEN: usize = (1 << 25) + 1;
    let gpu = own_device(Default::default());
    let row = |times: f32| (0..LEN).map(move |at| (at % 1021 + 1) as f32 * times);
    Links::Shm.run(2, |world| {
        let mut values: Vec<f32> = row(world.rank() as f32 + 1.0).collect();
        // The last rank owns the last element.
        if world.rank() == 1 {
            let mut buffer = gpu.put(&values);
            world.on(&gpu).all_reduce(&mut buffer, ReduceOp::Sum).unwrap();
            values = gpu.get(&buffer);
        } else {
            world.on(&Host).all_reduce(&mut values, ReduceOp::Sum).unwrap();
        }
        assert!(values.into_iter().eq(row(3.0)));
    });
}

#[test]
fn an_all_gather_of_one_byte_a_rank() {
    Links::Memory.run(3, |world| {
        let (input, whole) = (GPU.put(&[9, 9, 9, world.rank() as u8 + 1]), GPU.put(&[9u8; 8]));
        world.on(&*GPU).all_gather_into(&part(&GPU, &input, 3..4), &mut part(&GPU, &whole, 2..5)).unwrap();
        assert_eq!(GPU.get(&whole), [9, 9, 1, 2, 3, 9, 9, 9]);
    });
}

#[test]
fn a_sum_of_three_f16_at_each_offset() {
    Links::Memory.run(2, |world| {
        for start in 0..3 {
            let row = |times: f32| {
                let mut row = [f16::from_f32(-9.0); 6];
                row[start..start + 3].copy_from_slice(&[1.0, 2.5, -4.0].map(|x| f16::from_f32(x * times)));
                row
            };
            let whole = GPU.put(&row(world.rank() as f32 + 1.0));
            world.on(&*GPU).all_reduce(&mut part(&GPU, &whole, start..start + 3), ReduceOp::Sum).unwrap();
            assert_eq!(GPU.get(&whole), row(3.0));
        }
    });
}

#[test]
fn an_input_and_an_output_in_one_buffer_from_byte_4() {
    Links::Memory.run(2, |world| {
        let share = world.rank() as i32 + 1;
        let whole = GPU.put(&[-1, share, 10 * share, -1, -1, -1]);
        let (input, mut output) = (part(&GPU, &whole, 1..3), part(&GPU, &whole, 3..5));
        world.on(&*GPU).all_reduce_into(&input, &mut output, ReduceOp::Sum).unwrap();
        assert_eq!(GPU.get(&whole), [-1, share, 10 * share, 3, 30, -1]);
    });
}

#[test]
fn empty_blocks() {
    Links::Memory.run(3, |world| {
        let own: &[u16] = if world.rank() == 1 { &[7, 8] } else { &[] };
        let whole = GPU.put(&[9u16; 4]);
        world.on(&*GPU).all_gather_v_into(&GPU.put(own), &mut part(&GPU, &whole, 1..3), &[0, 2, 0]).unwrap();
        world.on(&*GPU).all_reduce(&mut part(&GPU, &whole, 4..4), ReduceOp::Sum).unwrap();
        assert_eq!(GPU.get(&whole), [9, 7, 8, 9]);
    });
}

#[test]
fn an_f16_average_does_not_overflow() {
    Links::Memory.run(2, |world| {
        let large = [f16::from_f32(60000.0), f16::MAX, f16::MIN];
        let mut buffer = GPU.put(&large);
        world.on(&*GPU).all_reduce(&mut buffer, ReduceOp::Avg).unwrap();
        assert_eq!(GPU.get(&buffer), large);
    });
}

#[test]
fn bytes_from_a_peer_become_valid_bools() {
    Links::Memory.run(2, |world| {
        let mut bytes = GPU.put(&[0u8, 1, 2, 255, 0x80]);
        world.on(&*GPU).as_type(allfold::DType::Bool).broadcast(&mut bytes, 0).unwrap();
        assert!(world.rank() == 0 || GPU.get(&bytes) == [0, 1, 1, 1, 1]);
    });
}

#[test]
fn large_segments_need_every_rank_to_have_room_for_them() {
    let small = own_device(wgpu::Limits { max_buffer_size: 64 << 20, ..Default::default() });
    // A rank reduces 512 KiB, in the link's frames of 128 KiB or in the host's segments of 64 KiB.
    for (other, launches) in [(Some(&*GPU), 4), (Some(&small), 8), (None, 8)] {
        Links::Shm.run(2, |world| {
            let row = |times: u32| (0..1 << 18).map(move |at| at * times);
            let mut values: Vec<u32> = row(world.rank() as u32 + 1).collect();
            if let Some(gpu) = [Some(&*GPU), other][world.rank()] {
                let mut buffer = gpu.put(&values);
                let stats = world
                    .on(gpu)
                    .algorithm(allfold::Algorithm::Ring)
                    .all_reduce(&mut buffer, ReduceOp::Sum)
                    .unwrap();
                assert_eq!(stats.kernel_launches, launches);
                values = gpu.get(&buffer);
            } else {
                world
                    .on(&Host)
                    .algorithm(allfold::Algorithm::Ring)
                    .all_reduce(&mut values, ReduceOp::Sum)
                    .unwrap();
            }
            assert!(values.into_iter().eq(row(3)));
        });
    }
}
