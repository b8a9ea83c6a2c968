//! Calls whose lengths only the sender knows. The conformance suite has their results on every device.

use allfold::{Communicator, ErrorKind, Host, Result};
use allfold_tests::Links;

#[test]
fn messages_of_any_length_keep_their_order_among_other_receives() {
    const LENGTHS: [usize; 5] = [3, 40_000, 0, 5_000, 1];
    Links::Shm.run(3, |world| {
        let on = world.on(&Host);
        let message = |rank: usize, len: usize| Vec::from_iter((0..len).map(|at| (at * 3 + rank) as u32));
        if world.rank() > 0 {
            for len in LENGTHS {
                on.send(&message(world.rank(), len), 0, world.rank() as u64).unwrap();
            }
            return;
        }
        for from in [2, 1] {
            let (tag, mut third) = (from as u64, []);
            let first = on.non_blocking().receive_new(None, tag);
            let second = on.non_blocking().receive_new(Some(from), tag);
            on.receive(&mut third, from, tag).unwrap();
            let [fourth, fifth] = [None, Some(from)].map(|from| on.receive_new(from, tag).unwrap());
            let all = [first.wait().unwrap().1, second.wait().unwrap().1, fourth, fifth];
            for (received, len) in all.into_iter().zip([3, 40_000, 5_000, 1]) {
                assert_eq!((received.from, received.stats.bytes_received), (from, 4 * len as u64));
                assert_eq!(received.buffer, message(from, len));
            }
        }
    });
}

#[test]
fn a_cancelled_receive_of_any_length_leaves_its_message() {
    Links::Memory.run(1, |world| {
        let on = world.on(&Host);
        let work = on.non_blocking().receive_new(None, 0);
        assert!(work.cancel());
        assert_eq!(work.wait().unwrap_err().error.kind(), ErrorKind::Cancelled);
        on.send(&[1.5, 2.5], 0, 0).unwrap();
        assert_eq!(on.receive_new(None, 0).unwrap().buffer, [1.5, 2.5]);
    });
}

#[track_caller]
fn assert_mismatch(words: &str, call: impl Fn(&Communicator) -> Result<()> + Sync) {
    for error in Links::Memory.run(2, |world| call(world).and_then(|()| world.barrier()).unwrap_err()) {
        assert!(error.kind() == ErrorKind::Mismatch && error.to_string().contains(words), "{error}");
    }
}

#[test]
fn types_roots_and_counts_must_still_agree() {
    assert_mismatch("but rank 1 called receive(i32, any length, from rank 0, tag 4)", |world| {
        match world.rank() {
            0 => world.on(&Host).send(&[1.0f32], 1, 4).map(drop),
            _ => world.on::<i32, _>(&Host).receive_new(Some(0), 4).map(drop),
        }
    });
    assert_mismatch("broadcast_new(u8, root 0) but rank 1 called broadcast_new(u8, root 1)", |world| {
        world.on(&Host).broadcast_new(&[1u8], world.rank()).map(drop)
    });
    assert_mismatch("gather_v_new(u8, root 0) but rank 1 called gather_v_new(u8, root 1)", |world| {
        world.on(&Host).gather_v_new(&[1u8], world.rank()).map(drop)
    });
    assert_mismatch("with other block counts", |world| match world.rank() {
        0 => world.on(&Host).gather_v(&mut [0u8; 3], 0, &[1, 2]).map(drop),
        _ => world.on(&Host).gather_v(&mut [0u8], 0, &[2, 1]).map(drop),
    });
}
