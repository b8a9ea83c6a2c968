//! Compressed calls: their bound on many hosts, what they send, error feedback, and refusals.

use allfold::{
    Algorithm, Codec, Communicator, ErrorFeedback, ErrorKind, Host, HostKernel,
    ReduceOp::{Avg, Max, PremulSum, Sum},
    Route, f16,
};
use allfold_tests::{Links, Random, Suite, run_ranks, unequal_hosts};

use crate::deferred_device::Deferred;

fn on_hosts<R: Send>(hosts: &[usize], rank: impl Fn(&Communicator) -> R + Sync) -> Vec<R> {
    let builder = Links::Memory.builder(hosts.len()).hosts(hosts.to_vec());
    run_ranks(builder.connect_local(hosts.len()).unwrap(), rank)
}

/// Values in -1..1 that no codec holds exactly.
fn noise(seed: usize, len: usize) -> Vec<f32> {
    let mut random = Random::new(&[seed as u64]);
    (0..len).map(|_| random.below(1 << 24) as f32 / (1 << 23) as f32 - 1.0).collect()
}

#[test]
fn the_bound_holds_for_2_to_16_ranks_however_they_share_hosts() {
    for size in 2..=16 {
        let layouts = [(0..size).collect(), (0..size).map(|rank| rank / 2).collect(), unequal_hosts(size)];
        for (seed, hosts) in (0..).zip(layouts) {
            let suite = Suite { seed, ..Suite::default() };
            on_hosts(&hosts, |world| suite.check_compressed(world, &Host, 24).unwrap());
        }
    }
}

#[test]
fn the_bound_holds_on_every_link() {
    for (seed, links) in (10..).zip(Links::ALL) {
        links.run(5, |world| Suite { seed, ..Suite::default() }.check_compressed(world, &Host, 48).unwrap());
    }
}

#[test]
fn the_bound_holds_on_a_device_whose_values_arrive_later() {
    for hosts in [vec![0, 1], vec![0, 1, 2], unequal_hosts(6)] {
        on_hosts(&hosts, |world| {
            Suite::default().check_compressed(world, &Deferred { truncates: false }, 48).unwrap()
        });
    }
}

#[test]
fn a_codec_sends_its_share_of_the_bytes_and_gives_the_same_bits_at_any_segment_size() {
    const BLOCKS: usize = 3 * 4000;
    for (codec, block_bytes) in [(Codec::Int8, 132), (Codec::Bf16, 256)] {
        // Narrow links cut each segment into frames.
        run_ranks(Links::Tcp.builder(3).link_capacity(3000).connect_local(3).unwrap(), |world| {
            let on = world.on(&Host).compress(codec);
            let [mut first, mut second] = [0; 2].map(|_| noise(world.rank(), BLOCKS * 128));
            let stats = on.all_reduce(&mut first, Sum).unwrap();
            assert_eq!(stats.bytes_sent as usize, 2 * 2 * (BLOCKS / 3) * block_bytes);
            assert_eq!((stats.algorithm, stats.route), (Algorithm::Direct, Route::Link));
            on.segment_bytes(5000).all_reduce(&mut second, Sum).unwrap();
            assert!(first == second);
        });
    }
}

#[test]
fn the_ranks_of_a_host_are_summed_exactly() {
    // On each host large values cancel, which rounding them first would not survive.
    on_hosts(&[0, 0, 1, 1], |world| {
        let large = noise(world.rank() / 2, 1000).into_iter().map(|value| (value * 1e6).round());
        let mut values: Vec<f32> =
            large.map(|large| if world.rank() % 2 == 0 { large } else { 1.0 - large }).collect();
        let stats = world.on(&Host).compress(Codec::Int8).all_reduce(&mut values, Sum).unwrap();
        assert_eq!((values, stats.algorithm), (vec![2.0; 1000], Algorithm::Hierarchical));
    });
    Links::Shm.run(2, |world| {
        let [mut compressed, mut plain] = [0; 2].map(|_| noise(world.rank(), 1000));
        world.on(&Host).compress(Codec::Int8).all_reduce(&mut compressed, Avg).unwrap();
        world.on(&Host).all_reduce(&mut plain, Avg).unwrap();
        assert_eq!(compressed, plain);
    });
}

#[test]
fn ranks_get_the_same_bits_beside_a_device_that_rounds_in_its_own_way() {
    for hosts in [[0, 0], [0, 1]] {
        let sums = on_hosts(&hosts, |world| {
            let (device, mut values) = (Deferred { truncates: world.rank() == 1 }, noise(world.rank(), 100));
            values.iter_mut().for_each(|value| *value /= 3.0);
            world.on(&device).compress(Codec::Int8).all_reduce(&mut values, Sum).unwrap();
            values
        });
        assert_eq!(sums[0], sums[1]);
    }
}

#[test]
fn the_largest_values_stay_finite() {
    on_hosts(&[0, 1], |world| {
        for (&codec, giver) in Codec::ALL.iter().flat_map(|codec| [(codec, 0), (codec, 1)]) {
            let on = world.options().compress(codec);
            let mut values = if world.rank() == giver { [f32::MAX, f32::MIN] } else { [0.0; 2] };
            on.on(&Host).all_reduce(&mut values, Sum).unwrap();
            assert!(values[0] == -values[1] && (0.996..=1.0).contains(&(values[0] / f32::MAX)), "{values:?}");
            assert_eq!(on.on(&Host).all_reduce_value(f16::MAX, Avg).unwrap(), f16::MAX);
        }
    });
}

#[test]
fn arrays_are_compressed_as_their_numbers() {
    on_hosts(&[0, 1], |world| {
        let (mut flat, feedback) = (noise(world.rank(), 600), ErrorFeedback::new());
        let mut triples: Vec<[f32; 3]> = flat.as_chunks().0.to_vec();
        world.on(&Host).compress(Codec::Int8).reduce_scatter(&mut flat, Sum).unwrap();
        world
            .on(&Host)
            .compress_with_feedback(Codec::Int8, &feedback)
            .reduce_scatter(&mut triples, Sum)
            .unwrap();
        assert_eq!(triples.as_flattened(), flat);
    });
}

/// The largest error in the total of 200 averages of the same values, with and without feedback.
fn drift(world: &Communicator, codec: Codec, has_feedback: bool, scatters: bool) -> f64 {
    const CALLS: usize = 200;
    let (size, len) = (world.world_size(), 300 * world.world_size());
    let (feedback, on) = (ErrorFeedback::new(), world.on(&Host).segment_bytes(1));
    let on = if has_feedback { on.compress_with_feedback(codec, &feedback) } else { on.compress(codec) };
    let start = |_| match scatters {
        true => on.non_blocking().reduce_scatter(noise(world.rank(), len), Avg),
        false => on.non_blocking().all_reduce(noise(world.rank(), len), Avg),
    };
    let mut errors = vec![0.0; len];
    let mut add = |values: Vec<f32>, weight: f64| {
        errors.iter_mut().zip(values).for_each(|(error, value)| *error += f64::from(value) * weight);
    };
    Vec::from_iter((0..CALLS).map(start)).into_iter().for_each(|work| add(work.wait().unwrap().0, 1.0));
    (0..size).for_each(|rank| add(noise(rank, len), -(CALLS as f64) / size as f64));
    let results = if scatters { &errors[300 * world.rank()..][..300] } else { &errors };
    results.iter().fold(0.0, |largest, error| error.abs().max(largest))
}

#[test]
fn with_feedback_many_calls_are_off_by_no_more_than_one() {
    for hosts in [vec![0, 1], vec![0, 1, 2], unequal_hosts(5)] {
        on_hosts(&hosts, |world| {
            for (&codec, scatters) in Codec::ALL.iter().flat_map(|codec| [(codec, false), (codec, true)]) {
                assert!(drift(world, codec, true, scatters) < 2.0 / 250.0, "{codec}");
                assert!(drift(world, codec, false, scatters) > 10.0 / 250.0, "{codec}");
            }
        });
    }
}

#[test]
fn feedback_carries_nothing_over_from_a_call_that_overflowed() {
    on_hosts(&[0, 1, 1], |world| {
        for &codec in Codec::ALL {
            let feedback = ErrorFeedback::new();
            let on = world.on(&Host).compress_with_feedback(codec, &feedback);
            let mut values: Vec<f32> = noise(world.rank(), 600).iter().map(|value| value * 1e30).collect();
            if world.rank() == 1 {
                (values[597], values[598]) = (f32::NAN, f32::INFINITY);
            }
            on.all_reduce(&mut values, Sum).unwrap();
            assert!(values[597].is_nan() && values[598] == f32::INFINITY);
            values.fill(1.0);
            on.all_reduce(&mut values, Sum).unwrap();
            assert!(values.iter().all(|sum| (sum - 3.0).abs() < 0.05), "{values:?}");
        }
    });
}

#[test]
fn what_a_codec_cannot_serve_is_refused_alike_on_one_host_and_on_two() {
    for hosts in [[0, 0], [0, 1]] {
        on_hosts(&hosts, |world| {
            let (options, feedback) = (world.options().compress(Codec::Int8), ErrorFeedback::new());
            let (on, values) = (options.on(&Host), &mut [1f32; 4]);
            let kernel = allfold::Reduction::kernel(HostKernel::new(<[f32]>::copy_from_slice));
            let with_feedback = on.compress_with_feedback(Codec::Int8, &feedback);
            with_feedback.all_reduce(&mut [0.0; 6], Sum).unwrap();
            for (words, refused) in [
                ("not max", on.all_reduce(values, Max).err()),
                ("not premul-sum", on.all_reduce(values, PremulSum(2.0)).err()),
                ("not a kernel", on.all_reduce(values, &kernel).err()),
                ("not i32", options.on(&Host).all_reduce(&mut [1i32], Sum).err()),
                ("reproducible mode", on.reproducible(true).all_reduce(values, Sum).err()),
                ("ring cannot be set", on.algorithm(Algorithm::Ring).all_reduce(values, Sum).err()),
                ("6 values, not 4", with_feedback.all_reduce(values, Sum).err()),
                ("not this call", on.reduce(values, Sum, 0).err()),
                ("not this call", on.scan(values, Sum).err()),
                ("not this call", on.broadcast_new(values, 0).err()),
                ("not this call", on.all_gather_v_new(values).err()),
                ("not this call", on.all_reduce_sparse(&[0], values, 4).err()),
                ("not max", on.all_reduce_loc(values, &mut [0; 4], Max).err()),
                ("not messages", on.send(values, 0, 0).err()),
                ("not messages", on.receive_new(None, 0).err()),
            ] {
                let error = refused.expect(words);
                assert!(
                    error.kind() == ErrorKind::InvalidArgument && error.to_string().contains(words),
                    "{error}"
                );
            }
            on.barrier().unwrap();
            on.all_reduce(values, Sum).unwrap();
            assert_eq!(values, &[2.0; 4]);
        });
    }
}

#[test]
fn ranks_that_differ_in_their_codec_are_told_so() {
    for hosts in [[0, 0, 0], [0, 0, 1], [0, 1, 2]] {
        for (other, len) in [(None, 4), (Some(Codec::Bf16), 4), (None, 1 << 20)] {
            on_hosts(&hosts, |world| {
                let codec = if world.rank() == 1 { Some(Codec::Int8) } else { other };
                let on = codec.into_iter().fold(world.on(&Host), |on, codec| on.compress(codec));
                let error = on.all_reduce(&mut vec![1f32; len], Sum).unwrap_err();
                let call = format!("rank 1 called all_reduce(f32, {len}, sum, compressed to int8)");
                assert!(error.kind() == ErrorKind::Mismatch && error.to_string().contains(&call), "{error}");
            });
        }
    }
}
