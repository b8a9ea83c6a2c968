//! Puts a stream's pieces in order. quinn would, but it closes a stream that has over 1,024 gaps,
//! as a long fast path with a shallow queue makes.

use std::collections::{BTreeMap, VecDeque};

use bytes::{Buf, Bytes};

#[derive(Default)]
pub(super) struct Reassembly {
    ready: VecDeque<Bytes>,
    /// The offset of the first gap.
    next: u64,
    /// The pieces beyond it, by offset.
    ahead: BTreeMap<u64, Bytes>,
    /// The bytes in both.
    pub held: usize,
}

impl Reassembly {
    /// Takes a piece that overlaps no other.
    pub fn insert(&mut self, offset: u64, piece: Bytes) {
        self.held += piece.len();
        let mut next = match offset == self.next {
            true => Some(piece),
            false => return drop(self.ahead.insert(offset, piece)),
        };
        while let Some(piece) = next {
            self.next += piece.len() as u64;
            self.ready.push_back(piece);
            next = self.ahead.remove(&self.next);
        }
    }

    /// Copies what is in order to `room`, and counts it.
    pub fn read(&mut self, room: &mut [u8]) -> usize {
        let mut count = 0;
        while let Some(piece) = self.ready.front_mut().filter(|_| count < room.len()) {
            let len = piece.len().min(room.len() - count);
            piece.copy_to_slice(&mut room[count..][..len]);
            count += len;
            if piece.is_empty() {
                self.ready.pop_front();
            }
        }
        self.held -= count;
        count
    }

    pub fn is_readable(&self) -> bool {
        !self.ready.is_empty()
    }
}

#[test]
fn any_number_of_gaps_is_filled() {
    let stream = Bytes::from_iter((0..30_000).map(|at| (at % 251) as u8));
    let (mut pieces, mut room) = (Reassembly::default(), vec![0; stream.len()]);
    for at in (3..stream.len()).step_by(6).chain((0..stream.len()).step_by(6).rev()) {
        assert_eq!(pieces.read(&mut room), 0);
        pieces.insert(at as u64, stream.slice(at..at + 3));
    }
    assert_eq!([pieces.read(&mut room[..4]), pieces.read(&mut room[4..])], [4, stream.len() - 4]);
    assert!(room == stream && pieces.held == 0);
}
