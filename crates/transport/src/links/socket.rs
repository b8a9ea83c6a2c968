//! The link over any socket: each frame is one record on a stream.

use std::{io::IoSlice, sync::Arc};

use bytes::Buf;

use super::{LinkKind, TerminalError};
use crate::{
    Frame, Header, Link, Receiver, Result, Sender, TransportError, TransportErrorKind,
    sockets::{
        End, Inbox, Pool, Stream,
        record::{self, OVERHEAD},
    },
};

/// How many frames a link holds when a test has shrunk them.
pub(crate) const SHRUNK_FRAMES: usize = 4;

/// Below this, a copy is cheaper than a write from two places.
const MIN_GATHERED: usize = 2 << 10;

/// The largest payload of a frame: long enough to hide its overhead, short enough to stay in cache.
pub(crate) fn max_payload(kind: LinkKind, shrunk_to: Option<usize>) -> usize {
    let usual = if kind == LinkKind::Tcp { 256 << 10 } else { 128 << 10 };
    shrunk_to.unwrap_or(usize::MAX).min(usual)
}

/// The link on `stream`.
pub(crate) fn open(stream: Arc<Stream>, error: TerminalError, pool: Arc<Pool>, max_payload: usize) -> Link {
    let shared = Shared { stream, error };
    let sender = SocketSender { shared: shared.clone(), pool, buffer: Vec::new(), end: 0 };
    let receiver = SocketReceiver { shared, inbox: Inbox::new(record::frame_lengths(max_payload)) };
    Link::new(sender, receiver, max_payload)
}

#[derive(Clone)]
struct Shared {
    stream: Arc<Stream>,
    error: TerminalError,
}

impl Shared {
    #[inline]
    fn check_process(&self) -> Result<()> {
        match self.stream.reactor.owner.is_forked() {
            true => Err(TransportError::new(
                TransportErrorKind::Io,
                "a forked child cannot use its parent's connections",
            )),
            false => Ok(()),
        }
    }
}

struct SocketSender {
    shared: Shared,
    pool: Arc<Pool>,
    /// The next record is `buffer[..end]`. The buffer never shrinks, so it is zeroed only once.
    buffer: Vec<u8>,
    end: usize,
}

impl SocketSender {
    /// Sends the record in the buffer, of which the socket has taken `sent` bytes already.
    fn send_rest(&mut self, sent: usize) {
        if sent < self.end {
            let mut rest = self.pool.share(&mut self.buffer, self.end);
            rest.advance(sent);
            self.shared.stream.send(rest);
        }
    }
}

impl Sender for SocketSender {
    fn reserve(&mut self, len: usize) -> Result<Option<&mut [u8]>> {
        self.shared.check_process()?;
        if let Some(error) = self.shared.error.get() {
            return Err(error.clone());
        } else if self.shared.stream.is_full() {
            return Ok(None);
        }
        self.end = OVERHEAD + len;
        if self.buffer.len() < self.end {
            self.buffer = vec![0; self.end];
        }
        Ok(Some(&mut self.buffer[OVERHEAD..self.end]))
    }

    fn commit(&mut self, header: &Header) -> Result<()> {
        self.buffer[..OVERHEAD].copy_from_slice(&record::head(header, self.end - OVERHEAD));
        self.send_rest(self.shared.stream.send_in_place(&[IoSlice::new(&self.buffer[..self.end])]));
        Ok(())
    }

    fn send(&mut self, header: &Header, payload: &[u8]) -> Result<bool> {
        let Some(slot) = self.reserve(payload.len())? else { return Ok(false) };
        if payload.len() < MIN_GATHERED {
            slot.copy_from_slice(payload);
            return self.commit(header).map(|()| true);
        }
        let head = record::head(header, payload.len());
        let sent = self.shared.stream.send_in_place(&[IoSlice::new(&head), IoSlice::new(payload)]);
        // Only what the socket refused is copied.
        let first = sent.max(OVERHEAD);
        self.buffer[..OVERHEAD].copy_from_slice(&head);
        self.buffer[first..self.end].copy_from_slice(&payload[first - OVERHEAD..]);
        self.send_rest(sent);
        Ok(true)
    }
}

struct SocketReceiver {
    shared: Shared,
    inbox: Inbox,
}

impl Receiver for SocketReceiver {
    fn poll(&mut self) -> Result<bool> {
        self.shared.check_process()?;
        let Shared { stream, error } = &self.shared;
        // Read before the data: a goodbye seen here comes after everything that is found below.
        let ending = error.get();
        if let Some(lost) = ending.filter(|error| !matches!(error.kind(), TransportErrorKind::Left(_))) {
            return Err(lost.clone());
        }
        loop {
            match self.inbox.has_record() {
                Ok(true) => return Ok(true),
                Ok(false) => {}
                Err(length) => {
                    // The control plane then loses the peer, in words that name it.
                    stream.reject(End::Broke(length.to_string()));
                    return ending.map_or(Ok(false), |left| Err(left.clone()));
                }
            }
            match stream.read(self.inbox.room()) {
                0 => return ending.map_or(Ok(false), |left| Err(left.clone())),
                count => self.inbox.fill(count),
            }
        }
    }

    fn frame(&self) -> Frame<'_> {
        record::frame(self.inbox.record())
    }

    fn release(&mut self) {
        self.inbox.release();
    }
}
