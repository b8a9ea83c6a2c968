//! One connection, as its link's two halves and the background thread share it.
//!
//! A rank says goodbye by ending its outgoing stream and then leaving over QUIC. Its peer reads the
//! stream to the end, whether or not a call is waiting for the data, and answers by hanging up.

use std::{
    collections::VecDeque,
    io::{self, IoSlice, Read, Write},
    net::Shutdown,
    ops::Range,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
    thread::Thread,
    time::{Duration, Instant},
};

use mio::net::TcpStream;
use parking_lot::{Mutex, MutexGuard};

use crate::{
    Doorbell, Result, TransportError, TransportErrorKind,
    fork::Owner,
    quic::{ConnectionId, End, Remote},
    record::Draft,
};

/// Well over what the sockets of both ends can hold when a peer says goodbye.
const MAX_PARTING_BYTES: usize = 128 << 20;

/// What all of a rank's connections have in common.
pub(super) struct Attention {
    pub owner: Owner,
    pub control: Remote,
    pub doorbell: Doorbell,
    pub liveness: Duration,
    pub waker: mio::Waker,
    pub thread: OnceLock<Thread>,
    /// How many connections hold a frame that their socket has not taken.
    pub backlogs: AtomicUsize,
    /// A connection has begun to end since the background thread last looked.
    pub has_endings: AtomicBool,
}

impl Attention {
    pub fn unpark(&self) {
        if let Some(thread) = self.thread.get() {
            thread.unpark();
        }
    }

    pub fn wake(&self) {
        self.unpark();
        let _ = self.waker.wake();
    }
}

pub(super) struct Stream {
    state: Mutex<State>,
    /// The socket has not yet taken all of the last frame.
    is_full: AtomicBool,
    /// Why the peer is gone.
    pub fate: OnceLock<TransportError>,
    connection: ConnectionId,
    attention: Arc<Attention>,
}

#[derive(Default)]
struct State {
    /// `None` once nothing more can come or go.
    socket: Option<TcpStream>,
    backlog: Vec<u8>,
    unsent: Range<usize>,
    is_leaving: bool,
    /// The data that was unread when the peer said goodbye.
    parting: VecDeque<u8>,
    ending: Option<Ending>,
}

/// Either waits for at most the liveness timeout since its `Instant`.
enum Ending {
    /// The socket failed in this way. QUIC usually follows with the cause: a goodbye or a death.
    Broken(Instant, String),
    /// The peer said goodbye, and its last bytes came at this time.
    Parting(Instant),
}

impl Stream {
    pub fn new(socket: TcpStream, connection: ConnectionId, attention: Arc<Attention>) -> Self {
        let state = Mutex::new(State { socket: Some(socket), ..State::default() });
        Self { state, is_full: AtomicBool::new(false), fate: OnceLock::new(), connection, attention }
    }

    pub fn is_full(&self) -> bool {
        self.is_full.load(Ordering::Acquire)
    }

    /// Sends a sealed `draft`. If the socket fills first, the draft's buffer is swapped for a spare.
    pub fn send(&self, draft: &mut Draft) -> Result<()> {
        let mut state = self.lock()?;
        let sent = self.write(&mut state, &draft.buffer[..draft.end]);
        if sent < draft.end {
            std::mem::swap(&mut state.backlog, &mut draft.buffer);
            self.hold_back(&mut state, sent..draft.end);
        }
        Ok(())
    }

    /// Sends a record from where its two parts are. Only what the socket refuses is copied.
    pub fn send_parts(&self, head: &[u8], payload: &[u8]) -> Result<()> {
        let mut state = self.lock()?;
        let parts = [IoSlice::new(head), IoSlice::new(payload)];
        // A failure shows again below.
        let sent = state.socket.as_ref().and_then(|socket| write_parts(socket, &parts).ok()).unwrap_or(0);
        if sent < head.len() + payload.len() {
            state.backlog.clear();
            state.backlog.extend_from_slice(head.get(sent..).unwrap_or_default());
            state.backlog.extend_from_slice(&payload[sent.saturating_sub(head.len())..]);
            let unsent = 0..state.backlog.len();
            self.hold_back(&mut state, unsent);
            drop(state);
            // Only a write that is refused makes every system signal new room.
            self.flush();
        }
        Ok(())
    }

    fn hold_back(&self, state: &mut State, unsent: Range<usize>) {
        state.unsent = unsent;
        self.is_full.store(true, Ordering::Release);
        self.attention.backlogs.fetch_add(1, Ordering::Relaxed);
    }

    /// Gives the socket what it will take of the frame that was held back.
    ///
    /// It asks under the lock: the one signal of new room can come before a sender has set `is_full`.
    pub fn flush(&self) {
        let Some(mut state) = self.lock().ok().filter(|state| !state.unsent.is_empty()) else { return };
        let (backlog, unsent) = (std::mem::take(&mut state.backlog), state.unsent.clone());
        state.unsent.start += self.write(&mut state, &backlog[unsent]);
        state.backlog = backlog;
        if state.unsent.is_empty() {
            self.is_full.store(false, Ordering::Release);
            self.attention.backlogs.fetch_sub(1, Ordering::Relaxed);
            state.finish_if_leaving();
            self.attention.doorbell.ring();
        }
    }

    /// Reads what has come, and counts it. Fails once the peer is gone and nothing more will come.
    pub fn receive(&self, room: &mut [u8]) -> Result<usize> {
        let mut state = self.lock()?;
        if !state.parting.is_empty() {
            return Ok(state.parting.read(room).unwrap_or_default());
        }
        let Some(socket) = &mut state.socket else {
            return Err(self
                .fate
                .get()
                .cloned()
                .unwrap_or_else(|| refusal("this rank has closed its connections")));
        };
        match socket.read(room) {
            Ok(0) => self.fail(&mut state, &"the other end closed it"),
            Ok(count) => {
                if let Some(Ending::Parting(last_heard)) = &mut state.ending {
                    *last_heard = Instant::now();
                }
                return Ok(count);
            }
            Err(error) if is_transient(&error) => {}
            Err(error) => self.fail(&mut state, &error),
        }
        Ok(0)
    }

    /// Gives up on a peer that broke the protocol. The loss comes back as this link's fate.
    pub fn reject(&self, reason: String) {
        self.attention.control.end(self.connection, End::Broke(reason));
    }

    pub fn say_goodbye(&self) {
        if let Ok(mut state) = self.lock() {
            state.is_leaving = true;
            state.finish_if_leaving();
        }
    }

    pub fn hear_goodbye(&self, cause: TransportError) {
        self.fate.get_or_init(|| cause);
        self.begin(&mut self.state.lock(), Ending::Parting(Instant::now()));
    }

    pub fn lose(&self, cause: TransportError) {
        self.fate.get_or_init(|| cause);
        self.close();
        self.attention.control.hang_up(self.connection);
    }

    pub fn close(&self) {
        let mut state = self.state.lock();
        state.ending = None;
        if !std::mem::take(&mut state.unsent).is_empty() {
            self.attention.backlogs.fetch_sub(1, Ordering::Relaxed);
        }
        self.is_full.store(false, Ordering::Release);
        if let Some(socket) = state.socket.take() {
            // Closing alone tells the peer nothing while a forked child holds the socket.
            let _ = socket.shutdown(Shutdown::Both);
        }
        self.attention.doorbell.ring();
    }

    /// Moves a connection that is ending along, and tells whether to come back.
    pub fn watch_ending(&self) -> bool {
        let mut state = self.state.lock();
        let is_overdue = |since: Instant| since.elapsed() >= self.attention.liveness;
        let end = match state.ending.take() {
            None => return false,
            Some(Ending::Broken(since, reason)) if is_overdue(since) => End::Severed(reason),
            Some(Ending::Parting(last_heard)) => {
                let before = state.parting.len();
                let has_all = state.read_parting();
                let last_heard = if state.parting.len() > before { Instant::now() } else { last_heard };
                if !has_all && !is_overdue(last_heard) {
                    state.ending = Some(Ending::Parting(last_heard));
                    return true;
                }
                End::HungUp
            }
            waiting => {
                state.ending = waiting;
                return true;
            }
        };
        drop(state);
        if end == End::HungUp {
            self.close();
        }
        self.attention.control.end(self.connection, end);
        false
    }

    /// Writes until the socket is full, and counts the bytes.
    fn write(&self, state: &mut State, bytes: &[u8]) -> usize {
        let mut sent = 0;
        while sent < bytes.len()
            && let Some(socket) = &mut state.socket
        {
            match socket.write(&bytes[sent..]) {
                Ok(count) => sent += count,
                Err(error) if is_transient(&error) => break,
                Err(error) => {
                    self.fail(state, &error);
                    break;
                }
            }
        }
        sent
    }

    #[cold]
    fn fail(&self, state: &mut State, reason: &dyn std::fmt::Display) {
        if state.ending.is_none() {
            self.begin(state, Ending::Broken(Instant::now(), reason.to_string()));
        }
    }

    fn begin(&self, state: &mut State, ending: Ending) {
        state.ending = Some(ending);
        self.attention.has_endings.store(true, Ordering::Release);
        self.attention.wake();
    }

    fn lock(&self) -> Result<MutexGuard<'_, State>> {
        match self.attention.owner.is_forked() {
            true => Err(refusal("a forked child cannot use its parent's connections")),
            false => Ok(self.state.lock()),
        }
    }
}

impl State {
    fn finish_if_leaving(&self) {
        if self.is_leaving
            && self.unsent.is_empty()
            && let Some(socket) = &self.socket
        {
            let _ = socket.shutdown(Shutdown::Write);
        }
    }

    /// Takes in what a peer that said goodbye has sent, and tells whether that was the last.
    fn read_parting(&mut self) -> bool {
        let Some(socket) = &self.socket else { return true };
        let room = MAX_PARTING_BYTES - self.parting.len();
        match io::copy(&mut socket.take(room as u64), &mut self.parting) {
            Ok(count) => count < room as u64,
            Err(error) => !is_transient(&error),
        }
    }
}

/// Unlike `write_vectored`, this raises no `SIGPIPE`, which may end a program that is not Rust's.
fn write_parts(socket: &TcpStream, parts: &[IoSlice]) -> io::Result<usize> {
    #[cfg(target_os = "linux")]
    const FLAGS: i32 = libc::MSG_NOSIGNAL;
    #[cfg(not(target_os = "linux"))]
    const FLAGS: i32 = 0;
    socket.try_io(|| socket2::SockRef::from(socket).send_vectored_with_flags(parts, FLAGS))
}

fn is_transient(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted)
}

#[cold]
fn refusal(reason: &str) -> TransportError {
    TransportError::new(TransportErrorKind::Io, reason)
}
