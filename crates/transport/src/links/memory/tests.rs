use std::{sync::mpsc, thread};

use proptest::proptest;

use super::*;
use crate::links::checks::{
    actions, check_against_a_queue, seeded, sleep_until, stream, try_receive, try_send, wake,
};

fn pair(max_payload: usize, frames: usize) -> ([MemoryTransport; 2], Link, Link) {
    let ranks: [_; 2] = MemoryTransport::world_with_capacity(2, max_payload, frames).try_into().ok().unwrap();
    let (from, to) = (ranks[0].open(1).unwrap(), ranks[1].open(0).unwrap());
    (ranks, from, to)
}

fn events_of(rank: &MemoryTransport) -> mpsc::Receiver<Event> {
    let (heard, events) = mpsc::channel();
    rank.listen(Arc::new(move |event| drop(heard.send(event))));
    events
}

fn notices(events: &mpsc::Receiver<Event>) -> Vec<(usize, u8)> {
    let notice = |event| match event {
        Event::Notice(from, bytes) => (from, bytes[0]),
        other => panic!("{other:?}"),
    };
    events.try_iter().map(notice).collect()
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn a_link_is_a_queue(actions in actions(250), frames in 1..5_usize) {
        let (_ranks, mut from, mut to) = pair(250, frames);
        check_against_a_queue(&mut from, &mut to, &actions);
    }
}

#[test]
fn the_least_link_holds_one_small_frame() {
    let (_ranks, mut from, mut to) = pair(0, 0);
    assert_eq!((from.max_payload, from.window), (Link::MIN_PAYLOAD, 4 * Link::MIN_PAYLOAD));
    assert!(try_send(&mut from, 0, 64).unwrap());
    assert!(to.receiver.poll().unwrap() && !try_send(&mut from, 1, 0).unwrap());
    assert!(try_receive(&mut to, 0, 64).unwrap() && try_send(&mut from, 1, 0).unwrap());
}

#[test]
fn no_wake_up_is_lost() {
    let (ranks, mut from, mut to) = pair(0, 0);
    stream((&mut from, ranks[0].doorbell()), (&mut to, ranks[1].doorbell()), 10_000, |number| {
        number as usize % 65
    });
}

#[test]
fn buffers_are_reused() {
    let (_ranks, mut from, mut to) = pair(1000, 4);
    let first = from.sender.reserve(1000).unwrap().unwrap().as_ptr();
    for len in [1000, 3, 0, 1000] {
        assert_eq!(from.sender.reserve(len).unwrap().unwrap().as_ptr(), first);
        assert!(try_send(&mut from, 0, len).unwrap() && try_receive(&mut to, 0, len).unwrap());
    }
}

#[test]
fn a_goodbye_follows_the_last_frame_even_on_a_link_opened_later() {
    let mut ranks = MemoryTransport::world(2);
    let events = events_of(&ranks[1]);
    let leaver = ranks.remove(0);
    assert!(try_send(&mut leaver.open(1).unwrap(), 7, 100).unwrap());
    leaver.close(Duration::ZERO);
    drop(leaver);

    let mut link = ranks[0].open(0).unwrap();
    assert_eq!(try_send(&mut link, 0, 0).unwrap_err().to_string(), "rank 0 left");
    assert!(try_receive(&mut link, 7, 100).unwrap());
    assert_eq!(link.receiver.poll().unwrap_err().kind(), TransportErrorKind::Left(0));
    assert!(events.try_recv().is_err());
}

#[test]
fn a_dropped_rank_is_lost_at_once_to_every_peer() {
    let mut ranks = MemoryTransport::world(3);
    let (crashing, early) = (ranks.pop().unwrap(), events_of(&ranks[0]));
    let mut link = ranks[0].open(2).unwrap();
    assert!(try_send(&mut crashing.open(0).unwrap(), 0, 8).unwrap());
    wake(|| sleep_until(ranks[0].doorbell(), || link.receiver.poll().is_err()), || drop(crashing));

    assert_eq!(link.receiver.poll().unwrap_err().kind(), TransportErrorKind::Lost(2));
    for events in [early, events_of(&ranks[1])] {
        assert!(matches!(events.try_iter().collect::<Vec<_>>()[..], [Event::Lost(2, _)]));
    }
}

#[test]
fn notices_wait_for_a_listener_and_keep_their_order() {
    let ranks = MemoryTransport::world(3);
    let events = thread::scope(|scope| {
        for rank in &ranks[1..] {
            rank.notify(0, &[0]);
            scope.spawn(|| (1..=255).for_each(|number| rank.notify(0, &[number])));
        }
        events_of(&ranks[0])
    });
    let notices = notices(&events);
    for rank in [1, 2] {
        assert!(notices.iter().filter(|(from, _)| *from == rank).map(|(_, number)| *number).eq(0..=255));
    }
}

#[test]
fn listeners_may_notify_each_other_and_are_dropped_by_the_goodbye() {
    let ranks: Vec<_> = MemoryTransport::world(2).into_iter().map(Arc::new).collect();
    let (heard, events) = mpsc::channel();
    for rank in &ranks {
        let (own, heard) = (rank.clone(), heard.clone());
        rank.listen(Arc::new(move |event| {
            heard.send(event.clone()).unwrap();
            if let Event::Notice(from, bytes) = event
                && bytes[0] > 0
            {
                own.notify(from, &[bytes[0] - 1]);
            }
        }));
    }
    ranks[0].notify(1, &[3]);
    assert_eq!(notices(&events), [(0, 3), (1, 2), (0, 1), (1, 0)]);

    ranks.iter().for_each(|rank| rank.close(Duration::ZERO));
    assert!(ranks.iter().all(|rank| Arc::strong_count(rank) == 1));
}
