//! One socket, as a link's two halves and the reactor share it.

use std::{
    collections::VecDeque,
    io::{IoSlice, Read},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use bytes::{Buf, Bytes};
use parking_lot::Mutex;

use super::{End, Workers};
use crate::reactor::{Backlog, Reactor};

/// Well over what can be on its way when a peer says goodbye: a window, or both sockets' buffers.
pub(super) const MAX_DRAINED_BYTES: usize = 128 << 20;

/// A reliable byte stream in each direction. No method blocks.
///
/// A write to a socket that has failed takes everything: the failure shows when it is read.
pub(crate) trait Socket: Send {
    /// Goes on with the handshake, if the socket has one, and tells whether it has ended well.
    fn handshake(&mut self) -> Result<bool, End> {
        Ok(true)
    }

    /// Reads what has come, and counts it. `None` is the orderly end of the stream.
    fn read(&mut self, room: &mut [u8]) -> Result<Option<usize>, End>;

    /// Takes what it has room for from the front of `bytes`.
    fn write(&mut self, bytes: &mut Bytes) {
        // Only a write that is refused makes every system signal new room.
        while !bytes.is_empty()
            && let count @ 1.. = self.write_in_place(&[IoSlice::new(bytes)])
        {
            bytes.advance(count);
        }
    }

    /// [`Socket::write`] of borrowed bytes, which counts them. A socket that keeps them takes none.
    fn write_in_place(&mut self, parts: &[IoSlice]) -> usize;

    /// Whether it has passed on all that it took. Otherwise it needs [`Socket::flush`].
    fn is_flushed(&self) -> bool {
        true
    }

    /// Passes on what it can, and tells whether that was all.
    fn flush(&mut self) -> bool {
        true
    }

    /// Ends the outgoing stream after what was written.
    fn finish(&mut self);
}

pub(crate) struct Stream {
    pub reactor: Arc<Reactor>,
    state: Mutex<State>,
    /// The socket has not yet taken all that was sent.
    is_full: AtomicBool,
    was_used: AtomicBool,
    is_read_queued: AtomicBool,
}

struct State {
    /// `None` once nothing more can come.
    socket: Option<Box<dyn Socket>>,
    /// How the incoming stream ended.
    end: Option<Result<(), End>>,
    outbox: VecDeque<Bytes>,
    is_finishing: bool,
    /// What was read ahead.
    drained: VecDeque<u8>,
}

impl Stream {
    pub fn new(socket: impl Socket + 'static, reactor: &Arc<Reactor>) -> Arc<Self> {
        let state = State {
            socket: Some(Box::new(socket)),
            end: None,
            outbox: VecDeque::new(),
            is_finishing: false,
            drained: VecDeque::new(),
        };
        let (is_full, was_used, is_read_queued) = Default::default();
        Arc::new(Self {
            reactor: reactor.clone(),
            state: Mutex::new(state),
            is_full,
            was_used,
            is_read_queued,
        })
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        self.is_full.load(Ordering::Acquire)
    }

    /// Whether anything was sent since the last time that this was asked.
    pub fn take_use(&self) -> bool {
        self.was_used.swap(false, Ordering::Relaxed)
    }

    /// Gives the socket what it will take of `parts` without a copy, and counts it. The stream must
    /// not be full.
    pub fn send_in_place(self: &Arc<Self>, parts: &[IoSlice]) -> usize {
        self.was_used.store(true, Ordering::Relaxed);
        let mut state = self.state.lock();
        let Some(socket) = &mut state.socket else { return 0 };
        let count = socket.write_in_place(parts);
        if !socket.is_flushed() {
            self.keep_flushing();
        }
        count
    }

    /// Sends `bytes`, with no further call. The stream is full until the socket has taken them.
    pub fn send(self: &Arc<Self>, bytes: Bytes) {
        self.was_used.store(true, Ordering::Relaxed);
        let mut state = self.state.lock();
        state.outbox.push_back(bytes);
        if !self.is_full() && !state.write() {
            self.keep_flushing();
        }
    }

    /// [`Stream::send`] on a worker's thread.
    pub fn send_on(self: &Arc<Self>, workers: &Workers, bytes: Bytes) {
        self.was_used.store(true, Ordering::Relaxed);
        let (stream, mut state) = (self.clone(), self.state.lock());
        state.outbox.push_back(bytes);
        self.is_full.store(true, Ordering::Release);
        drop(state);
        workers.spawn(move || {
            if stream.flush() {
                stream.reactor.keep_flushing(stream.clone());
            }
        });
    }

    /// The state must be locked, so that no flush ends meanwhile.
    fn keep_flushing(self: &Arc<Self>) {
        if !self.is_full.swap(true, Ordering::AcqRel) {
            self.reactor.keep_flushing(self.clone());
        }
    }

    /// See [`Socket::handshake`].
    pub fn handshake(&self) -> Result<bool, End> {
        self.state.lock().socket.as_mut().map_or(Err(End::HungUp), |socket| socket.handshake())
    }

    /// Reads what has come, and counts it. It gives 0 at the end too: see [`Stream::end`].
    pub fn read(&self, room: &mut [u8]) -> usize {
        let mut state = self.state.lock();
        match state.drained.is_empty() {
            true => state.read(room),
            false => state.drained.read(room).unwrap_or_default(),
        }
    }

    /// How the incoming stream ended, once a read has found that it has.
    pub fn end(&self) -> Option<Result<(), End>> {
        self.state.lock().end.clone()
    }

    /// Gives up on what is still to come.
    pub fn reject(&self, end: End) {
        self.state.lock().end = Some(Err(end));
    }

    /// Ends the outgoing stream after what was sent.
    pub fn finish(self: &Arc<Self>) {
        let mut state = self.state.lock();
        state.is_finishing = true;
        if !state.write() {
            self.keep_flushing();
        }
    }

    /// Reads ahead all that has come, so that a peer that is leaving need not wait for a call.
    pub fn drain(&self) {
        self.read_ahead(MAX_DRAINED_BYTES);
    }

    /// Has a worker read ahead what has come, up to about `limit` bytes, unless one is about to.
    pub fn read_ahead_on(self: &Arc<Self>, workers: &Workers, limit: usize) {
        if !self.is_read_queued.swap(true, Ordering::AcqRel) {
            let stream = self.clone();
            workers.spawn(move || {
                stream.is_read_queued.store(false, Ordering::Release);
                stream.read_ahead(limit);
                // The socket may no longer signal what was read.
                stream.reactor.ring();
            });
        }
    }

    fn read_ahead(&self, limit: usize) {
        let (mut state, mut room) = (self.state.lock(), [0; 64 << 10]);
        while state.drained.len() < limit
            && let count @ 1.. = state.read(&mut room)
        {
            state.drained.extend(&room[..count]);
        }
    }

    /// Drops the socket. What was drained can still be read.
    pub fn close(&self) {
        let mut state = self.state.lock();
        state.socket = None;
        state.outbox.clear();
    }
}

impl Backlog for Stream {
    fn flush(&self) -> bool {
        let mut state = self.state.lock();
        let is_empty = state.write();
        if is_empty {
            self.is_full.store(false, Ordering::Release);
            self.reactor.ring();
        }
        !is_empty
    }
}

impl State {
    fn read(&mut self, room: &mut [u8]) -> usize {
        let Some(socket) = self.socket.as_mut().filter(|_| self.end.is_none()) else { return 0 };
        match socket.read(room) {
            Ok(Some(count)) => return count,
            last => self.end = Some(last.map(drop)),
        }
        0
    }

    /// Gives the socket what it will take of the outbox, and tells whether that was all.
    fn write(&mut self) -> bool {
        let Some(socket) = &mut self.socket else {
            self.outbox.clear();
            return true;
        };
        while let Some(bytes) = self.outbox.front_mut() {
            socket.write(bytes);
            if !bytes.is_empty() {
                return false;
            }
            self.outbox.pop_front();
        }
        if std::mem::take(&mut self.is_finishing) {
            socket.finish();
        }
        socket.flush()
    }
}
