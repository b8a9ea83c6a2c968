//! Exchange from device to device, and staging where the driver refuses it.

use allfold::{Algorithm, Collective, Communicator, DType, Host, ReduceOp, Route};
use allfold_tests::{
    Case, Counts, Links, Suite, TypedDevice,
    cuda_checks::{self, ramp},
};

use crate::{
    LONG, checked_sum, in_processes,
    stand_in::{self, ISOLATED, PLAIN, gpu},
};

/// A forced segment makes every call that fills it go from device to device.
fn short_segments() -> Suite {
    Suite { segment_bytes: Some(48), long_count: 301, ..Suite::default() }
}

fn downloaded_bytes(world: &Communicator, ordinal: usize) -> u64 {
    checked_sum(world, &gpu(ordinal), LONG).downloaded_bytes
}

#[test]
fn threads_conform_on_one_gpu_and_on_peers() {
    for size in [2, 3, 4, 7] {
        Links::Memory.run(size, |world| {
            assert_eq!(downloaded_bytes(world, world.rank() % 2), 0);
            short_segments().run(world, &gpu(world.rank() % 2)).unwrap();
        });
    }
}

#[test]
fn processes_conform_through_ipc() {
    in_processes(3, &[], |world| {
        assert_eq!(downloaded_bytes(world, world.rank() % 2), 0);
        for suite in [short_segments(), Suite::default()] {
            suite.run(world, &gpu(world.rank() % 2)).unwrap();
        }
    });
}

/// Only what goes to or from the last rank is staged.
fn refuse_one_of_three(world: &Communicator, refused: usize) {
    let cuda = gpu([0, 1, refused][world.rank()]);
    let (input, mut output) = (cuda.put(&ramp(3 * LONG, 1)), cuda.put(&vec![0_u32; 3 * LONG]));
    let on = world.on(&cuda).algorithm(Algorithm::Direct);
    let counts = stand_in::count(|| _ = on.all_to_all_into(&input, &mut output).unwrap());
    assert_eq!(counts.downloaded_bytes, [1, 1, 2][world.rank()] * 4 * LONG as u64);
    assert!(cuda.get(&output) == ramp(3 * LONG, 1)[world.rank() * LONG..][..LONG].repeat(3));
    short_segments().run(world, &cuda).unwrap();
    checked_sum(world, &cuda, 5 * LONG);
}

#[test]
fn a_pair_without_peer_access_stages() {
    Links::Shm.run(3, |world| refuse_one_of_three(world, ISOLATED));
}

#[test]
fn a_pair_whose_handles_do_not_open_stages() {
    in_processes(3, &[], |world| refuse_one_of_three(world, ISOLATED));
}

#[test]
fn a_driver_without_ipc_stages() {
    in_processes(2, &[], |world| {
        assert_eq!(downloaded_bytes(world, PLAIN), 4 * LONG as u64);
        checked_sum(world, &gpu([0, PLAIN][world.rank()]), LONG);
    });
}

#[test]
fn links_too_narrow_for_an_ipc_handle_stage() {
    Links::Memory.run_narrow(3, |world| {
        // On wider links the same call downloads nothing: see `threads_conform_on_one_gpu_and_on_peers`.
        let staged = downloaded_bytes(world, 0);
        assert!(staged >= 4 * LONG as u64, "only {staged} bytes were staged");
        short_segments().run(world, &gpu(0)).unwrap();
    });
}

#[test]
fn a_group_of_several_hosts_conforms() {
    Links::Mixed.run(5, |world| {
        short_segments().run(world, &gpu([0, ISOLATED, 1, 0, ISOLATED][world.rank()])).unwrap()
    });
}

#[test]
fn one_rank_can_turn_it_off() {
    Links::Shm.run(4, |world| {
        for objector in 0..4 {
            assert!(checked_sum(world, &gpu(0).direct(world.rank() != objector), LONG).downloaded_bytes > 0);
            assert_eq!(downloaded_bytes(world, 0), 0);
        }
    });
}

#[test]
fn the_environment_can_turn_it_off() {
    in_processes(2, &[("ALLFOLD_CUDA_DIRECT", "0")], |world| {
        assert_eq!(downloaded_bytes(world, 0), 4 * LONG as u64)
    });
}

#[test]
fn messages_longer_than_all_slots_arrive() {
    let long = |collective, count| Case { dtype: DType::U64, ..Case::new(collective, Counts::Equal(count)) };
    let in_one_segment = Case { segment_bytes: Some(1 << 30), ..long(Collective::Broadcast, 9_000_001) };
    let cases = [long(Collective::AllReduce, 3_500_001), in_one_segment];
    Links::Shm.run(2, |world| Suite::default().check_all(world, &gpu(0), &cases).unwrap());
}

/// Sends a long message to the next rank, and tells how many bytes of it were staged.
fn pass_on(world: &Communicator, ordinal: usize) -> u64 {
    let (cuda, rank, size) = (gpu(ordinal), world.rank(), world.world_size());
    let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
    let receive = world.on(&cuda).non_blocking().receive(cuda.put(&vec![0_u32; LONG]), previous, 0);
    let sent = cuda.put(&ramp(LONG, rank + 1));
    let counts = stand_in::count(|| _ = world.on(&cuda).send(&sent, next, 0).unwrap());
    assert!(cuda.get(&receive.wait().unwrap().0) == ramp(LONG, previous + 1));
    counts.downloaded_bytes
}

#[test]
fn a_long_message_goes_direct_where_it_can() {
    in_processes(3, &[], |world| {
        assert_eq!(pass_on(world, [0, 1, ISOLATED][world.rank()]), [0, 4, 4][world.rank()] * LONG as u64);
        assert_eq!(pass_on(&world.group("alone", &[world.rank()]).unwrap(), 0), 0);
    });
}

#[test]
fn messages_outgrow_a_pool_and_outnumber_the_pools() {
    in_processes(2, &[], |world| cuda_checks::long_messages(world, &gpu(world.rank())));
}

#[test]
fn a_receiver_may_leave_at_once() {
    for links in [Links::Memory, Links::Shm, Links::Quic].repeat(4) {
        links.run(2, |world| {
            let cuda = gpu(1);
            let (on, mut buffer) = (world.on(&cuda), cuda.put(&ramp(LONG, world.rank() + 1)));
            if world.rank() == 0 { on.send(&buffer, 1, 0) } else { on.receive(&mut buffer, 0, 0) }.unwrap();
            assert!(cuda.get(&buffer) == ramp(LONG, 1));
        });
    }
}

#[test]
fn stats_count_the_same_bytes_either_way() {
    Links::Shm.run(3, |world| {
        let [direct, staged] = [true, false].map(|is_direct| {
            let cuda = gpu(0).direct(is_direct);
            let on = world.on(&cuda).algorithm(Algorithm::Ring);
            let stats = on.all_reduce(&mut cuda.put(&ramp(LONG, 1)), ReduceOp::Max).unwrap();
            assert_eq!(stats.route, if is_direct { Route::DeviceToDevice } else { Route::Staged });
            (stats.algorithm, stats.steps, stats.bytes_sent, stats.bytes_received)
        });
        assert_eq!(direct, staged);
    });
}

#[test]
fn a_host_rank_keeps_to_the_plan_that_gpus_agreed_on() {
    Links::Shm.run(4, |world| {
        let (cuda, len) = (gpu(0), 20 * LONG);
        let on_host = || {
            let mut values = ramp(len, world.rank() + 1);
            let stats = world.on(&Host).all_reduce(&mut values, ReduceOp::Sum).unwrap();
            assert!(values == ramp(len, 10));
            stats.algorithm
        };
        assert_ne!(on_host(), Algorithm::Direct);
        checked_sum(world, &cuda, len);
        if world.rank() == 2 {
            assert_eq!(on_host(), Algorithm::Direct);
        } else {
            // Its share for rank 2, and its result for the same.
            assert_eq!(checked_sum(world, &cuda, len).downloaded_bytes, 2 * len as u64);
        }
    });
}

/// In processes, since threads would take each other's workspaces.
#[test]
fn a_repeated_call_neither_allocates_nor_blocks() {
    in_processes(2, &[], |world| {
        let cuda = gpu(0);
        checked_sum(world, &cuda, LONG);
        let counts = checked_sum(world, &cuda, 20 * LONG);
        assert_eq!((counts.allocations, counts.waits), (0, 0));

        checked_sum(world, &cuda, 1);
        let counts = checked_sum(world, &cuda, 1);
        assert_eq!((counts.allocations, counts.waits, counts.launches), (0, 0, 1));
        assert!(counts.calls <= 20 && counts.copies <= 2, "{counts:?}");

        // Staging grows to the most blocks that are in flight at once, however many frames pass.
        let counts = checked_sum(world, &cuda.direct(false), 80 * LONG);
        assert!(counts.launches > 100 && counts.allocations < 24 && counts.waits == 0, "{counts:?}");
    });
}
