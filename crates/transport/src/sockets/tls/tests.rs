//! TLS between two ends in memory.

use std::{
    collections::VecDeque,
    io::{IoSlice, Read},
    sync::Arc,
};

use parking_lot::Mutex;
use proptest::{collection::vec, prelude::*};

use super::{Credentials, ProtocolId, TlsSocket, provider::ring_and_reference};
use crate::{
    links::checks::seeded,
    sockets::{End, Socket},
};

const SECRET: &str = "long enough that it is taken to be random";

type Wire = Arc<Mutex<VecDeque<u8>>>;

/// One end of two wires that hold `capacity` bytes each.
struct Pipe {
    incoming: Wire,
    outgoing: Wire,
    capacity: usize,
}

impl Socket for Pipe {
    fn read(&mut self, room: &mut [u8]) -> Result<Option<usize>, End> {
        Ok(self.incoming.lock().read(room).ok())
    }

    fn write_in_place(&mut self, parts: &[IoSlice]) -> usize {
        let mut wire = self.outgoing.lock();
        let count = parts[0].len().min(self.capacity - wire.len());
        wire.extend(&parts[0][..count]);
        count
    }

    fn finish(&mut self) {}
}

/// A client and a server, and the wire from the first to the second.
fn pair([client, server]: [&Credentials; 2], dialed: u64, capacity: usize) -> ([TlsSocket<Pipe>; 2], Wire) {
    let [there, back]: [Wire; 2] = Default::default();
    let near = Pipe { incoming: back.clone(), outgoing: there.clone(), capacity };
    let far = Pipe { incoming: there.clone(), outgoing: back, capacity };
    let client = TlsSocket::client(near, client.client(ProtocolId(dialed)).unwrap()).unwrap();
    ([client, TlsSocket::server(far, server.server(ProtocolId(0)).unwrap()).unwrap()], there)
}

fn shake_hands(ends: &mut [TlsSocket<Pipe>; 2]) -> [Result<bool, End>; 2] {
    for turn in 0..400 {
        let _ = ends[turn % 2].handshake();
        ends[turn % 2].flush();
    }
    ends.each_mut().map(Socket::handshake)
}

#[test]
fn both_ends_learn_why_a_handshake_failed() {
    let (ours, theirs) = (Credentials::new(SECRET).unwrap(), Credentials::new(&SECRET[1..]).unwrap());
    for (client, dialed, end) in [(&theirs, 0, End::WrongSecret), (&ours, 1, End::Refused)] {
        let outcomes = shake_hands(&mut pair([client, &ours], dialed, 1 << 20).0);
        assert_eq!(outcomes, [Err(end.clone()), Err(end)]);
    }
}

proptest! {
    #![proptest_config(seeded(64))]

    #[test]
    fn bytes_survive_any_cut_between_our_ciphers_and_the_reference(
        sender in 0..2usize,
        capacity in prop_oneof![20..200usize, 1000..400_000usize],
        lens in vec(prop_oneof![1..100usize, 1..200_000usize], 1..5),
        rooms in vec(prop_oneof![1..100usize, 1..300_000usize], 1..4),
    ) {
        let [ring, reference] = ring_and_reference().map(|provider| Credentials::using(provider, SECRET).unwrap());
        let (mut ends, _) = pair([&ring, &reference], 0, capacity);
        prop_assert_eq!(shake_hands(&mut ends), [Ok(true), Ok(true)]);
        ends.swap(0, sender);
        let [mut from, mut to] = ends;
        let sent = Vec::from_iter((0..lens.iter().sum()).map(|at: usize| (at % 251) as u8));
        let (mut rest, mut received, mut room) = (&sent[..], Vec::<u8>::new(), vec![0; 300_000]);
        for (len, room_len) in lens.iter().cycle().zip(rooms.iter().cycle()).take(4 * sent.len() + 100) {
            if !rest.is_empty() {
                rest = &rest[from.write_in_place(&[IoSlice::new(&rest[..rest.len().min(*len)])])..];
                if rest.is_empty() {
                    from.finish();
                }
            }
            from.flush();
            let Some(count) = to.read(&mut room[..*room_len]).unwrap() else { break };
            received.extend(&room[..count]);
        }
        prop_assert!(received == sent);
        prop_assert_eq!(to.read(&mut room), Ok(None));
    }

    #[test]
    fn a_changed_bit_never_gives_changed_bytes(place in 0..1022usize, bit in 0..8u8) {
        let credentials = Credentials::new(SECRET).unwrap();
        let (mut ends, wire) = pair([&credentials; 2], 0, 1 << 20);
        prop_assert_eq!(shake_hands(&mut ends), [Ok(true), Ok(true)]);
        prop_assert_eq!(ends[0].write_in_place(&[IoSlice::new(&[7; 1000])]), 1000);
        wire.lock()[place] ^= 1 << bit;
        let mut room = [0; 2000];
        // TLS ignores the version in a record's header, and waits if its length grows.
        if let Ok(count) = ends[1].read(&mut room) {
            prop_assert!(place < 5 && room[..count.unwrap()].iter().all(|&byte| byte == 7));
        }
    }
}
