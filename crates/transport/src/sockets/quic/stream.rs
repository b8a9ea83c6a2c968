//! One of a connection's two pairs of streams, as a [`Socket`].

use std::{
    io::IoSlice,
    sync::{Arc, atomic::Ordering},
};

use bytes::Bytes;
use quinn_proto::{StreamId, WriteError};

use super::{
    connection::{CONTROL, Connection, DATA},
    reassembly::Reassembly,
};
use crate::sockets::{End, Socket, stream::MAX_DRAINED_BYTES};

pub(crate) struct QuicStream {
    connection: Arc<Connection>,
    index: usize,
}

impl Connection {
    /// The stream that goes ahead of the other.
    pub fn control_stream(self: &Arc<Self>) -> QuicStream {
        QuicStream { connection: self.clone(), index: CONTROL }
    }

    pub fn data_stream(self: &Arc<Self>) -> QuicStream {
        self.endpoint.upgrade().inspect(|endpoint| endpoint.has_links.store(true, Ordering::Relaxed));
        QuicStream { connection: self.clone(), index: DATA }
    }
}

impl Socket for QuicStream {
    fn handshake(&mut self) -> Result<bool, End> {
        self.connection.handshake()
    }

    fn read(&mut self, room: &mut [u8]) -> Result<Option<usize>, End> {
        let is_readable = &self.connection.is_readable[self.index];
        if !is_readable.load(Ordering::Acquire) {
            return Ok(Some(0));
        }
        self.connection.update(|state| {
            let incoming = &mut state.incoming[self.index];
            let count = incoming.pieces.read(room);
            incoming.fetch(&mut state.quic);
            match (&state.end, incoming.is_finished) {
                _ if incoming.pieces.is_readable() => {
                    return Ok(Some(count + incoming.pieces.read(&mut room[count..])));
                }
                (_, true) if count == 0 => return Ok(None),
                (Some(end), _) if count == 0 => return Err(end.clone()),
                (None, false) => is_readable.store(false, Ordering::Release),
                _ => {}
            }
            Ok(Some(count))
        })
    }

    fn write_in_place(&mut self, _: &[IoSlice]) -> usize {
        0
    }

    fn write(&mut self, bytes: &mut Bytes) {
        self.connection.update(|state| {
            if state.end.is_some() {
                return bytes.clear();
            }
            let Some(id) = state.outgoing[self.index] else { return };
            while !bytes.is_empty() {
                match state.quic.send_stream(id).write_chunks(std::slice::from_mut(bytes)) {
                    Ok(_) => {}
                    Err(WriteError::Blocked) => break,
                    Err(_) => bytes.clear(),
                }
            }
        });
    }

    fn finish(&mut self) {
        self.connection
            .update(|state| state.outgoing[self.index].map(|id| state.quic.send_stream(id).finish()));
    }
}

/// A stream from the peer.
pub(super) struct Incoming {
    pub id: Option<StreamId>,
    pieces: Reassembly,
    /// Once this many bytes are held, more wait in quinn, which then stops the sender.
    window: usize,
    /// Whether quinn has given all of it.
    is_finished: bool,
}

impl Incoming {
    pub fn new(window: usize) -> Self {
        Self { id: None, pieces: Reassembly::default(), window, is_finished: false }
    }

    /// Takes what has come from quinn, in any order. The caller transmits next in any case.
    pub fn fetch(&mut self, quic: &mut quinn_proto::Connection) {
        let Some(id) = self.id.filter(|_| !self.is_finished) else { return };
        let mut stream = quic.recv_stream(id);
        let Ok(mut chunks) = stream.read(false) else { return };
        // What fills the first gap may be behind the others.
        while self.pieces.held < if self.pieces.is_readable() { self.window } else { MAX_DRAINED_BYTES } {
            match chunks.next(usize::MAX) {
                Ok(Some(chunk)) => self.pieces.insert(chunk.offset, chunk.bytes),
                last => return self.is_finished = last.is_ok(),
            }
        }
    }
}
