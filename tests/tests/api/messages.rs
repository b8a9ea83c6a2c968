//! Sends and receives.

use allfold::{Host, Message, ReduceOp};
use allfold_tests::{Links, Random};

/// The message that these words select, in which every position differs.
pub fn message(words: &[u64], len: usize) -> Vec<u32> {
    let first = Random::new(words).bits() as u32;
    (0..len as u32).map(|at| first.wrapping_add(at)).collect()
}

#[test]
fn tags_are_taken_in_any_order_at_any_size() {
    const LENGTHS: [usize; 8] = [0, 1, 100, 4095, 4096, 4097, 4096, 20_000];
    let tag = |number: usize| u64::MAX - ((number as u64) << 32);
    let message_of = |number: usize| message(&[number as u64], LENGTHS[number % LENGTHS.len()]);
    let exchange = |world: &allfold::Communicator| {
        let (on, peer) = (world.on(&Host), 1 - world.rank());
        // More small messages than may wait at their receiver.
        let mut numbers: Vec<usize> = (0..64).collect();
        let sends: Vec<_> =
            numbers.iter().map(|&at| on.non_blocking().send(message_of(at), peer, tag(at))).collect();
        if world.rank() == 0 {
            numbers.reverse()
        } else {
            Random::new(&[]).shuffle(&mut numbers)
        }
        for number in numbers {
            let mut received = vec![7; message_of(number).len()];
            let stats = on.receive(&mut received, peer, tag(number)).unwrap();
            assert!(received == message_of(number), "message {number}");
            assert_eq!((stats.bytes_sent, stats.bytes_received), (0, 4 * received.len() as u64));
        }
        sends.into_iter().for_each(|send| drop(send.wait().unwrap()));
    };
    for links in [Links::Memory, Links::Shm, Links::Tls, Links::Quic, Links::Tcp] {
        links.run(2, exchange);
        links.run_narrow(2, exchange);
    }
}

#[test]
fn messages_with_one_tag_arrive_in_order_whatever_their_size() {
    let message_of = |number: u64| message(&[number], [3, 50_000, 0, 4096][number as usize % 4]);
    for links in [Links::Memory, Links::Shm, Links::Tls, Links::Quic, Links::Tcp] {
        links.run(2, |world| {
            let on = world.on(&Host).non_blocking();
            let start = |number| match world.rank() {
                0 => on.send(message_of(number), 1, 5),
                _ => on.receive(vec![7; message_of(number).len()], 0, 5),
            };
            for (work, number) in Vec::from_iter((0..100).map(start)).into_iter().zip(0..) {
                assert!(work.wait().unwrap().0 == message_of(number), "message {number}");
            }
        });
    }
}

#[test]
fn a_blocking_send_does_not_overtake_a_non_blocking_one() {
    Links::Memory.run(2, |world| {
        let on = world.on(&Host);
        for round in 0..200u32 {
            if world.rank() == 0 {
                let first = on.non_blocking().send(vec![2 * round], 1, 0);
                on.send(&[2 * round + 1], 1, 0).unwrap();
                first.wait().unwrap();
            } else {
                let (first, mut second) = (on.non_blocking().receive(vec![0], 0, 0), [0]);
                on.receive(&mut second, 0, 0).unwrap();
                assert_eq!((first.wait().unwrap().0[0], second[0]), (2 * round, 2 * round + 1));
            }
        }
    });
}

#[test]
fn a_receive_from_any_rank_names_the_sender_within_its_group() {
    for links in Links::ALL {
        links.run(5, |world| {
            let group = world.group("reversed", &[4, 3, 2, 1, 0]).unwrap();
            let (on, rank) = (group.on(&Host), group.rank() as u64);
            for len in [2, 30_000] {
                if rank != 1 {
                    on.send(&[rank as u32], 1, 99).unwrap();
                    (0..3).for_each(|number| {
                        _ = on.send(&message(&[rank, number], len), 1, len as u64).unwrap()
                    });
                    continue;
                }
                let mut taken = [0; 5];
                for round in 0..12 {
                    let (mut received, from) = (vec![7; len], &mut 0);
                    if round % 2 == 0 {
                        *from = on.receive_any(&mut received, len as u64).unwrap().0;
                    } else {
                        (received, (*from, _)) =
                            on.non_blocking().receive_any(received, len as u64).wait().unwrap();
                    }
                    assert!(received == message(&[*from as u64, taken[*from]], len));
                    taken[*from] += 1;
                }
                assert_eq!(taken, [3, 0, 3, 3, 3]);
                for from in [0, 2, 3, 4] {
                    let mut passed_over = [7];
                    on.receive(&mut passed_over, from, 99).unwrap();
                    assert_eq!(passed_over, [from as u32]);
                }
            }
        });
    }
}

#[test]
fn a_rank_sends_to_itself() {
    for size in [1, 2] {
        Links::Memory.run(size, |world| {
            let (on, rank) = (world.on(&Host), world.rank());
            for len in [0, 5, 300_000] {
                let sent = message(&[len as u64], len);
                let (send, mut received) = (on.non_blocking().send(sent.clone(), rank, 1), vec![7; len]);
                assert_eq!(on.receive_any(&mut received, 1).unwrap().0, rank);
                assert!(received == send.wait().unwrap().0);

                let receive = on.non_blocking().receive(vec![7; len], rank, 2);
                on.send(&sent, rank, 2).unwrap();
                assert!(receive.wait().unwrap().0 == sent);
            }
        });
    }
}

#[test]
fn batches_between_all_ranks_do_not_deadlock_in_any_order() {
    let message_of =
        |from: usize, to: usize, tag: u64| message(&[from as u64, to as u64, tag], [5, 5000][tag as usize]);
    for links in Links::ALL {
        links.run_narrow(4, |world| {
            let (on, rank) = (world.on(&Host), world.rank());
            let mut pairs: Vec<(usize, u64)> = (0..4).flat_map(|peer| [(peer, 0), (peer, 1)]).collect();
            Random::new(&[rank as u64]).shuffle(&mut pairs);
            let sends: Vec<_> =
                pairs.iter().map(|&(to, tag)| Message::new(message_of(rank, to, tag), to, tag)).collect();
            let blank =
                |send: &Message<Vec<u32>>| Message::new(vec![7; send.buffer.len()], send.peer, send.tag);
            let blanks = || sends.iter().rev().map(blank).collect::<Vec<_>>();

            let mut receives = blanks();
            let lent: Vec<_> =
                sends.iter().map(|send| Message::new(&send.buffer[..], send.peer, send.tag)).collect();
            let mut lent_mutably: Vec<_> =
                receives.iter_mut().map(|own| Message::new(&mut own.buffer[..], own.peer, own.tag)).collect();
            on.batch(&lent, &mut lent_mutably).unwrap();
            let ((_, more), _) = on.non_blocking().batch(sends.clone(), blanks()).wait().unwrap();
            for receive in receives.iter().chain(&more) {
                assert!(receive.buffer == message_of(receive.peer, rank, receive.tag));
            }
            assert_eq!(on.batch(&[], &mut []).unwrap().bytes_sent, 0);
        });
    }
}

#[test]
fn both_ranks_send_64_mib_before_they_receive() {
    const LEN: usize = 16 << 20;
    // A capacity also shrinks TCP's socket buffers to 4 KiB.
    let narrow_tcp = Links::Tcp.builder(2).link_capacity(64 << 10);
    let usual =
        [Links::Memory, Links::Shm, Links::Tls, Links::Quic, Links::Tcp].map(|links| links.builder(2));
    for builder in usual.into_iter().chain([narrow_tcp]) {
        allfold_tests::run_ranks(builder.connect_local(2).unwrap(), |world| {
            let (on, peer) = (world.on(&Host), 1 - world.rank());
            let send = on.non_blocking().send(message(&[world.rank() as u64], LEN), peer, 0);
            let mut received = vec![7; LEN];
            on.receive(&mut received, peer, 0).unwrap();
            assert_eq!(send.wait().unwrap().1.bytes_sent, 64 << 20);
            assert!(received == message(&[peer as u64], LEN));
        });
    }
}

#[test]
fn a_large_send_waits_for_its_receive_while_collectives_go_on() {
    Links::Memory.run_narrow(2, |world| {
        let on = world.on(&Host);
        let send = (world.rank() == 0).then(|| on.non_blocking().send(message(&[], 10_000), 1, 0));
        for _ in 0..20 {
            let mut sum = [1];
            on.all_reduce(&mut sum, ReduceOp::Sum).unwrap();
            assert_eq!(sum, [2]);
        }
        assert!(!send.as_ref().is_some_and(|send| send.is_finished()));
        world.barrier().unwrap();
        let work = send.unwrap_or_else(|| on.non_blocking().receive(vec![7; 10_000], 0, 0));
        assert!(work.wait().unwrap().0 == message(&[], 10_000));
    });
}
