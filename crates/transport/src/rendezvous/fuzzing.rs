//! The decoders of the control stream and the store, for the fuzz target.

use bytes::Bytes;

use super::message::{Message, Posting, Version, decode, encode, unwrap_notice};
use crate::quic::{Assembler, MAX_MESSAGE};

/// Reads `bytes` as each thing that a peer or a store can hold.
pub fn read_message(bytes: &[u8]) {
    let _ = (decode::<Version>(bytes), decode::<Posting>(bytes), unwrap_notice(bytes));
    let Some(message) = decode::<Message>(bytes) else { return };
    assert!(encode(&message).len() <= bytes.len(), "a message grew as it was read");
    #[cfg(target_os = "linux")]
    if let Message::Hello(super::message::Card { offer: Some(offer), .. }) = message {
        decode::<crate::shm::Offer>(&offer);
    }
}

/// Reads `stream` as a control stream that arrives in pieces of `piece_len` bytes.
pub fn read_stream(stream: &[u8], piece_len: usize) {
    let mut assembler = Assembler::new(0..=MAX_MESSAGE);
    for mut piece in stream.chunks(piece_len).map(Bytes::copy_from_slice) {
        loop {
            match assembler.feed(&mut piece) {
                Ok(true) => read_message(assembler.record()),
                Ok(false) => break,
                Err(_) => return,
            }
            assembler.clear();
        }
    }
}
