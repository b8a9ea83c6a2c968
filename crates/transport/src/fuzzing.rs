//! The decoders of the sockets and the store, for the fuzz target.

use std::io::{IoSlice, Read};

use serde::{Serialize, de::DeserializeOwned};

use crate::{
    bootstrap::message::{self, Posting, Version},
    control,
    sockets::{
        End, Inbox, MAX_MESSAGE, ProtocolId, Socket, decode, encode, record,
        tls::{Credentials, TlsSocket},
    },
    status,
};

/// Reads `bytes` as each thing that a peer or a store can hold.
pub fn read_message(bytes: &[u8]) {
    fn read<T: Serialize + DeserializeOwned>(bytes: &[u8]) {
        let size = decode::<T>(bytes).map_or(0, |message| encode(&message).len());
        assert!(size <= bytes.len(), "a message grew as it was read");
    }
    for read in [read::<Version>, read::<Posting>, read::<message::Message>, read::<control::Message>] {
        read(bytes);
    }
    read::<status::Query>(bytes);
    read::<status::Answer>(bytes);
}

/// Reads `stream`, in pieces of `piece_len` bytes, as control messages, as frames and as a TLS handshake.
pub fn read_stream(stream: &[u8], piece_len: usize) {
    const MAX_PAYLOAD: usize = 64;
    let pieces = || Pieces { rest: stream, piece_len };
    read_records(pieces(), Inbox::new(0..=MAX_MESSAGE), Inbox::room, read_message);
    read_records(
        pieces(),
        Inbox::new(record::frame_lengths(MAX_PAYLOAD)),
        |inbox| inbox.room_in_stripe(record::OVERHEAD + MAX_PAYLOAD),
        |record| assert!(record::frame(record).1.len() <= MAX_PAYLOAD),
    );

    let config = Credentials::new("").and_then(|credentials| credentials.server(ProtocolId(0)));
    let mut tls = TlsSocket::server(pieces(), config.expect("a configuration")).expect("a server");
    assert!(tls.handshake().is_err(), "a stranger was not turned away");
}

fn read_records(mut pieces: Pieces, mut inbox: Inbox, room: fn(&mut Inbox) -> &mut [u8], read: fn(&[u8])) {
    while let Ok(is_whole) = inbox.has_record() {
        if is_whole {
            read(inbox.record());
            inbox.release();
        } else if let Ok(Some(count)) = pieces.read(room(&mut inbox)) {
            assert!(count > 0, "there was no room");
            inbox.fill(count);
        } else {
            return;
        }
    }
}

struct Pieces<'a> {
    rest: &'a [u8],
    piece_len: usize,
}

impl Socket for Pieces<'_> {
    fn read(&mut self, room: &mut [u8]) -> Result<Option<usize>, End> {
        let (has_more, len) = (!self.rest.is_empty(), room.len().min(self.piece_len));
        Ok(self.rest.read(&mut room[..len]).ok().filter(|_| has_more))
    }

    fn write_in_place(&mut self, parts: &[IoSlice]) -> usize {
        parts.iter().map(|part| part.len()).sum()
    }

    fn finish(&mut self) {}
}
