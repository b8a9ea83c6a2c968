//! One of a connection's two pairs of streams, as a [`Socket`].

use std::sync::{Arc, atomic::Ordering};

use bytes::Bytes;
use quinn_proto::{ReadError, WriteError};

use super::connection::{CONTROL, Connection, DATA, State};
use crate::sockets::{End, Socket};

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
        QuicStream { connection: self.clone(), index: DATA }
    }
}

impl Socket for QuicStream {
    fn read(&mut self, room: &mut [u8]) -> Result<Option<usize>, End> {
        let is_readable = &self.connection.is_readable[self.index];
        if !is_readable.load(Ordering::Acquire) {
            return Ok(Some(0));
        }
        self.connection.update(|state| {
            let (count, is_finished) = read(state, self.index, room);
            if is_finished {
                state.incoming[self.index] = None;
                state.is_finished[self.index] = true;
            }
            match &state.end {
                _ if count == 0 && state.is_finished[self.index] => return Ok(None),
                Some(end) if count == 0 => return Err(end.clone()),
                None if count < room.len() && !is_finished => is_readable.store(false, Ordering::Release),
                _ => {}
            }
            Ok(Some(count))
        })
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

/// Copies what has come to `room`. Gives its length, and whether the stream ends after it.
fn read(state: &mut State, index: usize, room: &mut [u8]) -> (usize, bool) {
    let Some(id) = state.incoming[index] else { return (0, false) };
    let mut stream = state.quic.recv_stream(id);
    let Ok(mut chunks) = stream.read(true) else { return (0, false) };
    let (mut count, mut is_finished) = (0, false);
    while count < room.len() && !is_finished {
        match chunks.next(room.len() - count) {
            Ok(Some(chunk)) => {
                room[count..][..chunk.bytes.len()].copy_from_slice(&chunk.bytes);
                count += chunk.bytes.len();
            }
            Ok(None) => is_finished = true,
            Err(ReadError::Blocked | ReadError::Reset(_)) => break,
        }
    }
    // The caller transmits next in any case.
    let _ = chunks.finalize();
    (count, is_finished)
}
