//! Shared buffers and single copies: frames that describe memory in place of carrying it.
#![cfg(target_os = "linux")]

use std::{
    sync::{Arc, Barrier, Once},
    time::Duration,
};

use allfold::{
    Algorithm, Communicator, ErrorKind, Host, HostKernel, Message, RankDevice, ReduceOp, Reduction, Route,
    SharedBuffer,
    device::{Bindings, Result},
};
use allfold_tests::{Links, Suite, TestDevice};

/// A message of this many `u32` is long enough for every route.
const LONG: usize = 300_007;

/// The host, with all its buffers shared.
#[derive(Clone)]
struct SharedHost;

impl RankDevice<u8> for SharedHost {
    type Buffer = [u8];
    type Owned = SharedBuffer<u8>;
    type Kernel = HostKernel<u8>;
    type Queue<'a> = <Host as RankDevice<u8>>::Queue<'a>;

    fn len(&self, buffer: &[u8]) -> usize {
        buffer.len()
    }

    fn allocate(&self, len: usize) -> Result<SharedBuffer<u8>> {
        SharedBuffer::zeroed(len)
    }

    fn begin<'a>(&'a self, bindings: Bindings<'a, [u8], HostKernel<u8>>) -> Result<Self::Queue<'a>> {
        Host.begin(bindings)
    }
}

impl TestDevice for SharedHost {
    type Device = Self;

    fn device(&self) -> &Self {
        self
    }

    fn upload(&self, bytes: &[u8]) -> SharedBuffer<u8> {
        let mut buffer = self.allocate(bytes.len()).unwrap();
        buffer.copy_from_slice(bytes);
        buffer
    }

    fn download(&self, buffer: &[u8]) -> Vec<u8> {
        buffer.to_vec()
    }
}

/// A forced segment makes every message that fills it go by reference.
fn short_segments() -> Suite {
    Suite { segment_bytes: Some(48), long_count: 301, ..Suite::default() }
}

fn ramp(len: usize, times: usize) -> Vec<u32> {
    (1..=len).map(|at| (at * times) as u32).collect()
}

fn shared_ramp(world: &Communicator, len: usize, times: usize) -> SharedBuffer<u32> {
    let mut buffer = world.allocate(len).unwrap();
    buffer.copy_from_slice(&ramp(len, times));
    buffer
}

#[test]
fn shared_buffers_conform() {
    for size in [2, 3, 5] {
        Links::Shm.run(size, |world| {
            for suite in [Suite::default(), short_segments()] {
                suite.run(world, &SharedHost).unwrap();
            }
        });
    }
    Links::Shm.run_narrow(3, |world| Suite::with_least_segments().run(world, &SharedHost).unwrap());
}

/// A pair of which one end lends is where a receipt comes behind frames that have to wait for it.
#[test]
fn shared_buffers_conform_among_ordinary_ones_and_other_hosts() {
    let run = |world: &Communicator, suite: Suite| {
        if world.rank().is_multiple_of(3) { suite.run(world, &Host) } else { suite.run(world, &SharedHost) }
            .unwrap()
    };
    Links::Shm.run(2, |world| run(world, Suite::default()));
    Links::Memory.run_narrow(4, |world| run(world, short_segments()));
    Links::Mixed.run(5, |world| run(world, short_segments()));
}

#[test]
fn statistics_name_the_route() {
    for links in [Links::Memory, Links::Shm, Links::Tcp] {
        links.run(2, |world| {
            let (on, rank, peer) = (world.on(&Host), world.rank(), 1 - world.rank());
            let within_host = |route| if links == Links::Tcp { Route::Link } else { route };
            let sum = |values: &mut [u32]| {
                let route = on.all_reduce(values, ReduceOp::Sum).unwrap().route;
                assert!(values == ramp(values.len(), 3));
                route
            };
            assert_eq!(sum(&mut ramp(LONG, rank + 1)), Route::Link);
            assert_eq!(sum(&mut shared_ramp(world, 100, rank + 1)), Route::Link);
            assert_eq!(sum(&mut shared_ramp(world, 2 * LONG, rank + 1)[..LONG]), within_host(Route::Shared));

            let swap = |values: &[u32]| {
                let mut theirs = vec![0; LONG];
                let stats =
                    on.batch(&[Message::new(values, peer, 0)], &mut [Message::new(&mut theirs, peer, 0)]);
                assert!(theirs == ramp(LONG, peer + 1));
                stats.unwrap().route
            };
            assert_eq!(swap(&ramp(LONG, rank + 1)), within_host(Route::SingleCopy));
            assert_eq!(swap(&shared_ramp(world, LONG, rank + 1)), within_host(Route::Shared));

            // Each size is first tried both ways.
            for route in [Route::SingleCopy, Route::Link, Route::SingleCopy] {
                let mut all = vec![0; 4 * LONG];
                let stats = on.all_gather_into(&ramp(2 * LONG, rank + 1), &mut all).unwrap();
                assert!(all == [ramp(2 * LONG, 1), ramp(2 * LONG, 2)].concat());
                assert_eq!((stats.route, stats.bytes_sent), (within_host(route), 8 * LONG as u64));
            }
        });
    }
}

#[test]
fn one_call_can_have_both_kinds_of_buffer() {
    Links::Shm.run(3, |world| {
        let (on, times) = (world.on(&Host), world.rank() + 1);
        let (mut shared, mut ordinary) = (shared_ramp(world, LONG, times), ramp(LONG, times));
        on.all_reduce_coalesced(&mut [&mut ordinary, &mut shared], ReduceOp::Sum).unwrap();
        assert!(*shared == ramp(LONG, 6) && ordinary == ramp(LONG, 6));
        on.all_reduce_into(&ramp(LONG, times), &mut shared, ReduceOp::Max).unwrap();
        assert!(*shared == ramp(LONG, 3));
        let (shared, _) = on.non_blocking().all_reduce(shared, ReduceOp::Sum).wait().unwrap();
        assert!(*shared == ramp(LONG, 9));
    });
}

#[test]
fn messages_beyond_a_links_leases_are_copied() {
    Links::Shm.run(2, |world| {
        let (on, len) = (world.on(&Host).non_blocking(), 20_000);
        if world.rank() == 0 {
            let sends: Vec<_> =
                (0..40).map(|tag| on.send(shared_ramp(world, len, tag), 1, tag as u64)).collect();
            world.barrier().unwrap();
            let routes: Vec<_> = sends.into_iter().map(|send| send.wait().unwrap().1.route).collect();
            assert!(routes.contains(&Route::Shared) && routes.contains(&Route::Link));
        } else {
            world.barrier().unwrap();
            for tag in (0..40).rev() {
                assert!(on.receive(vec![0; len], 0, tag as u64).wait().unwrap().0 == ramp(len, tag));
            }
        }
    });
}

/// The root is in the middle of its only reduction when its peer gives up, and reuses its buffer.
#[test]
fn what_is_read_after_its_owner_has_failed_is_never_a_result() {
    for links in [Links::Memory, Links::Shm] {
        let meeting = Arc::new(Barrier::new(2));
        links.run(2, |world| {
            let (meeting_in_kernel, once) = (meeting.clone(), Once::new());
            let kernel = HostKernel::new(move |sums: &mut [u32], next: &[u32]| {
                once.call_once(|| (0..2).for_each(|_| _ = meeting_in_kernel.wait()));
                sums.iter_mut().zip(next).for_each(|(sum, next)| *sum += next);
            });
            let on = world.on(&Host).algorithm(Algorithm::Ring).timeout(Duration::from_secs(60));
            let (mut buffer, sum) = (shared_ramp(world, 16 << 10, 1), Reduction::kernel(kernel));
            let error = if world.rank() == 0 {
                on.reduce(&mut buffer, sum, 0).unwrap_err()
            } else {
                let error = std::thread::scope(|scope| {
                    scope.spawn(|| (meeting.wait(), world.abort("enough")));
                    on.reduce(&mut buffer, sum, 0).unwrap_err()
                });
                buffer.fill(7);
                meeting.wait();
                error
            };
            assert_eq!((error.kind(), error.ranks()), (ErrorKind::Aborted, &[1][..]));
        });
    }
}

/// Only the plan for shared buffers is not the ring, so only there does forcing the ring differ.
#[test]
fn ranks_whose_second_plans_differ_are_told_so() {
    Links::Memory.run(4, |world| {
        let (on, len) = (world.on(&Host), 4 << 20);
        assert_eq!(on.all_reduce(&mut vec![0u32; len], ReduceOp::Sum).unwrap().algorithm, Algorithm::Ring);
        let on = if world.rank() == 0 { on.algorithm(Algorithm::Ring) } else { on };
        let error = on.all_reduce(&mut world.allocate(len).unwrap(), ReduceOp::Sum).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Mismatch, "{error}");
    });
}

#[test]
fn a_buffer_starts_as_zeros_where_another_was() {
    let world = &Communicator::local(1).unwrap()[0];
    for len in [0, 1, 5000, 5000, 3] {
        let mut buffer = world.allocate::<u64>(len).unwrap();
        assert!(*buffer == vec![0; len]);
        buffer.fill(u64::MAX);
    }
    for (len, cause) in [(1 << 50, "less memory than that"), (usize::MAX, "the size overflows")] {
        let message = world.allocate::<u32>(len).unwrap_err().to_string();
        assert!(message.contains(&format!("{len} elements of u32")) && message.contains(cause), "{message}");
    }
}
