//! The decoders of the control connections and the store, for the fuzz target.

use std::io::Read;

use serde::{Serialize, de::DeserializeOwned};

use crate::{
    bootstrap::message::{self, Posting, Version},
    control,
    sockets::{Inbox, MAX_MESSAGE, decode, encode},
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
}

/// Reads `stream` as a control stream that arrives in pieces of `piece_len` bytes.
pub fn read_stream(stream: &[u8], piece_len: usize) {
    let mut inbox = Inbox::new(0..=MAX_MESSAGE);
    for mut piece in stream.chunks(piece_len) {
        loop {
            match inbox.has_record() {
                Ok(true) => {
                    read_message(inbox.record());
                    inbox.release();
                }
                Ok(false) if !piece.is_empty() => {
                    let count = piece.read(inbox.room()).unwrap_or_default();
                    inbox.fill(count);
                }
                Ok(false) => break,
                Err(_) => return,
            }
        }
    }
}
