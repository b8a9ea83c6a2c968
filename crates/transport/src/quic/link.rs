//! The `quic` link: each frame is one record on the connection's data stream.

use std::{
    collections::VecDeque,
    sync::{Arc, atomic::Ordering},
};

use bytes::Bytes;

use super::{
    ConnectionId, End, Signals, assembler::Assembler, connection::Connection, driver::Driver, pool::Pool,
};
use crate::{
    Frame, Header, Link, Receiver, Result, Sender, TransportError, TransportErrorKind,
    record::{self, Draft, OVERHEAD},
};

pub(super) fn open(
    driver: Arc<Driver>,
    id: ConnectionId,
    signals: Arc<Signals>,
    pool: Arc<Pool>,
    max_payload: usize,
) -> Link {
    let peer = Peer { driver, id, signals };
    let sender = QuicSender { peer: peer.clone(), pool, draft: Draft::default() };
    let receiver = QuicReceiver {
        peer,
        pieces: VecDeque::new(),
        read_ahead: OVERHEAD + max_payload,
        frame: Assembler::new(record::frame_lengths(max_payload)),
        has_frame: false,
    };
    Link::new(sender, receiver, max_payload)
}

#[derive(Clone)]
struct Peer {
    driver: Arc<Driver>,
    id: ConnectionId,
    signals: Arc<Signals>,
}

impl Peer {
    fn update(&self, change: impl FnOnce(&mut Connection)) -> Result<()> {
        let done = self.driver.with(|engine, _| engine.update(self.id, |connection, _| change(connection)));
        done.flatten().ok_or_else(|| {
            let reason = match self.driver.is_forked() {
                true => "a forked child cannot use its parent's connections",
                false => "this rank has closed its connections",
            };
            TransportError::new(TransportErrorKind::Io, reason)
        })
    }
}

struct QuicSender {
    peer: Peer,
    pool: Arc<Pool>,
    draft: Draft,
}

impl Sender for QuicSender {
    fn reserve(&mut self, len: usize) -> Result<Option<&mut [u8]>> {
        if let Some(fate) = self.peer.signals.fate.get() {
            return Err(fate.clone());
        }
        if self.peer.signals.full.load(Ordering::Acquire) {
            return Ok(None);
        }
        Ok(Some(self.draft.payload(len)))
    }

    fn commit(&mut self, header: &Header) -> Result<()> {
        self.draft.seal(header);
        let record = self.pool.share(&mut self.draft.buffer, self.draft.end);
        self.peer.update(|connection| connection.send_data(record))
    }
}

struct QuicReceiver {
    peer: Peer,
    /// Taken from the stream, but not yet part of `frame`.
    pieces: VecDeque<Bytes>,
    read_ahead: usize,
    frame: Assembler,
    has_frame: bool,
}

impl Receiver for QuicReceiver {
    fn poll(&mut self) -> Result<bool> {
        // Read before the data: a goodbye seen here comes after everything that is found below.
        let fate = self.peer.signals.fate.get();
        if let Some(lost) = fate.filter(|fate| !matches!(fate.kind(), TransportErrorKind::Left(_))) {
            return Err(lost.clone());
        }
        while !self.has_frame {
            if self.pieces.is_empty()
                && (fate.is_some() || self.peer.signals.readable.load(Ordering::Acquire))
            {
                self.peer.update(|connection| connection.read_data(self.read_ahead, &mut self.pieces))?;
            }
            let Some(piece) = self.pieces.front_mut() else {
                return fate.map_or(Ok(false), |left| Err(left.clone()));
            };
            match self.frame.feed(piece) {
                Ok(is_complete) => self.has_frame = is_complete,
                Err(error) => {
                    // The loss comes back as this link's fate, in words that name the rank.
                    let end = End::Broke(error.to_string());
                    let id = self.peer.id;
                    self.peer
                        .driver
                        .with(|engine, now| engine.update(id, |c, reports| c.end(end, now, reports)));
                    return fate.map_or(Ok(false), |left| Err(left.clone()));
                }
            }
            if piece.is_empty() {
                self.pieces.pop_front();
            }
        }
        Ok(true)
    }

    fn frame(&self) -> Frame<'_> {
        record::frame(self.frame.record())
    }

    fn release(&mut self) {
        self.frame.clear();
        self.has_frame = false;
    }
}
