//! Buffers of Rust's own types, alone and in one call with ranks that name the type at run time.

use allfold::{Communicator, DType, Element, ElementType, Host, ReduceOp, Reduction, bf16, bytemuck, f16};
use allfold_tests::Links;

/// Rank 0 has the type, and rank 1 has bytes at an odd address.
fn assert_sum<T: Element>(world: &Communicator, shares: [T; 2], sum: T) {
    let mut typed = vec![shares[world.rank()]; 37];
    let mut bytes = [&[0], bytemuck::cast_slice::<T, u8>(&typed)].concat();
    let result = if world.rank() == 0 {
        world.on(&Host).all_reduce(&mut typed, ReduceOp::Sum).unwrap();
        bytemuck::cast_slice(&typed)
    } else {
        world.on(&Host).as_type(T::TYPE).all_reduce(&mut bytes[1..], ReduceOp::Sum).unwrap();
        &bytes[1..]
    };
    assert_eq!(result, bytemuck::bytes_of(&sum).repeat(37), "{}", T::TYPE);
}

#[test]
fn typed_ranks_and_ranks_with_bytes_share_a_call() {
    Links::Memory.run(2, |world| {
        assert_sum(world, [-1i8, 3], 2);
        assert_sum(world, [-1i16, 3], 2);
        assert_sum(world, [-1i32, 3], 2);
        assert_sum(world, [-1i64, 3], 2);
        assert_sum(world, [u8::MAX, 3], 2);
        assert_sum(world, [u16::MAX, 3], 2);
        assert_sum(world, [u32::MAX, 3], 2);
        assert_sum(world, [u64::MAX, 3], 2);
        assert_sum(world, [1.5, 0.25].map(f16::from_f32), f16::from_f32(1.75));
        assert_sum(world, [1.5, 0.25].map(bf16::from_f32), bf16::from_f32(1.75));
        assert_sum(world, [1.5f32, 0.25], 1.75);
        assert_sum(world, [1.5f64, 0.25], 1.75);
        assert_sum(world, [true, true], true);
    });
}

#[test]
fn counts_and_offsets_are_in_elements_of_the_named_type() {
    Links::Memory.run(2, |world| {
        if world.rank() == 0 {
            let on = world.on(&Host);
            let gathered = on.all_gather_v_new(&[1u32]).unwrap();
            assert_eq!((gathered.buffer, gathered.offsets), (vec![1, 2, 3], vec![0, 1, 3]));
            on.send(&[4, 5], 1, 0).unwrap();
        } else {
            let on = world.on::<u8, _>(&Host).as_type(ElementType::Builtin(DType::U32));
            let gathered = on.all_gather_v_new(bytemuck::cast_slice(&[2u32, 3])).unwrap();
            assert_eq!((gathered.buffer.len(), gathered.offsets), (12, vec![0, 1, 3]));
            let mut message = [0u32; 2];
            on.receive(bytemuck::cast_slice_mut(&mut message), 0, 0).unwrap();
            assert_eq!(message, [4, 5]);
        }
    });
}

#[test]
fn a_peers_bytes_never_become_an_invalid_bool() {
    Links::Memory.run(2, |world| {
        let mut flags = [[false; 3]; 3];
        if world.rank() == 0 {
            let (on, [broadcast, reduced, received]) = (world.on(&Host), &mut flags);
            on.broadcast(broadcast, 1).unwrap();
            on.all_reduce(reduced, ReduceOp::Bxor).unwrap();
            on.receive(received, 1, 0).unwrap();
            assert_eq!(bytemuck::cast_slice::<bool, u8>(flags.as_flattened()), [0, 1, 1].repeat(3));
        } else {
            let (on, bytes) = (world.on(&Host).as_type(DType::Bool), || [0, 2, 0xff]);
            on.broadcast(&mut bytes(), 1).unwrap();
            on.all_reduce(&mut bytes(), ReduceOp::Bxor).unwrap();
            on.send(&bytes(), 0, 0).unwrap();
        }
    });
}

#[test]
fn ranks_may_differ_in_their_factor_and_in_where_it_is() {
    Links::Memory.run(3, |world| {
        let (on, mut values) = (world.on(&Host), [1.0f32, -2.0]);
        match world.rank() {
            0 => on.all_reduce(&mut values, ReduceOp::PremulSum(0.25)),
            1 => on.all_reduce(&mut values, Reduction::premul_sum(&[3.0][..])),
            _ => on.all_reduce_into(&[1.0, -2.0], &mut values, Reduction::premul_sum(vec![10.0])),
        }
        .unwrap();
        assert_eq!(values, [13.25, -26.5]);
    });
}

#[test]
fn the_communicators_algorithm_serves_the_calls_that_it_can() {
    let worlds = Links::Memory.builder(3).algorithm(allfold::Algorithm::Circulant).connect_local(3).unwrap();
    allfold_tests::run_ranks(worlds, |world| {
        let (on, mut values) = (world.on(&Host), [1u8 << world.rank()]);
        assert_eq!(
            on.all_reduce(&mut values, ReduceOp::Sum).unwrap().algorithm,
            allfold::Algorithm::Circulant
        );
        values[0] += world.rank() as u8;
        on.broadcast(&mut values, 2).unwrap();
        assert_eq!(values, [9]);
    });
}
