//! One connection: a stream of control messages and a stream of data in each direction.
//!
//! A rank says goodbye by finishing both of its streams. Its peer reads them to their ends, whether
//! or not a call is waiting for the data, and answers by closing the connection.

use std::{
    collections::VecDeque,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering},
    },
    time::{Duration, Instant},
};

use bytes::Bytes;
use quinn_proto::{ConnectionHandle, Dir, Event, ReadError, StreamEvent, StreamId, WriteError};

use super::{
    ConnectionId, End, MAX_MESSAGE, News, assembler::Assembler, liveness::Pulse, tuning::STREAM_WINDOW,
};
use crate::{TransportError, record};

/// The streams, by the order in which each side opens them.
const CONTROL: usize = 0;
const DATA: usize = 1;

/// Well over what a peer can have sent unread when it says goodbye: a window and one frame.
const MAX_PARTING_BYTES: usize = 2 * STREAM_WINDOW;

/// A handshake that takes longer is forgotten. A busy host of a large job can need many seconds.
const HANDSHAKE_LIMIT: Duration = Duration::from_secs(30);

/// What a link can learn about its connection without taking the endpoint's lock.
#[derive(Default)]
pub(crate) struct Signals {
    /// Data may be waiting.
    pub(super) readable: AtomicBool,
    /// QUIC has not yet taken all of the last frame.
    pub(super) full: AtomicBool,
    /// Why the peer is gone.
    pub(super) fate: OnceLock<TransportError>,
}

/// What connections have to tell the rest of the process.
#[derive(Default)]
pub(super) struct Reports {
    pub news: VecDeque<(ConnectionId, News)>,
    /// A link has become readable or has room again.
    pub ring: bool,
}

/// An outgoing stream, and the bytes that flow control keeps out of it for now.
#[derive(Default)]
struct Outbox {
    stream: Option<StreamId>,
    waiting: VecDeque<Bytes>,
}

pub(super) struct Connection {
    id: ConnectionId,
    pub handle: ConnectionHandle,
    pub quic: quinn_proto::Connection,
    pub signals: Arc<Signals>,
    /// Present once the peer is known to be a rank.
    pub pulse: Option<Pulse>,
    /// Whether the engine has it on its list of those that may have something to send.
    pub is_listed: bool,
    started: Instant,
    outboxes: [Outbox; 2],
    /// The peer's streams, from their first bytes until they have been read to the end.
    incoming: [Option<StreamId>; 2],
    finished: [bool; 2],
    message: Assembler,
    /// The data that was unread when the peer said goodbye.
    parting: VecDeque<Bytes>,
    parting_room: usize,
    is_leaving: bool,
    has_ended: bool,
}

impl Connection {
    pub fn new(
        id: ConnectionId,
        handle: ConnectionHandle,
        quic: quinn_proto::Connection,
        now: Instant,
    ) -> Self {
        Self {
            id,
            handle,
            quic,
            signals: Arc::default(),
            pulse: None,
            is_listed: false,
            started: now,
            outboxes: Default::default(),
            incoming: [None; 2],
            finished: [false; 2],
            message: Assembler::new(0..=MAX_MESSAGE),
            parting: VecDeque::new(),
            parting_room: MAX_PARTING_BYTES,
            is_leaving: false,
            has_ended: false,
        }
    }

    /// Whether the handshake is over, and the peer is not known to be gone.
    pub fn is_open(&self) -> bool {
        !self.has_ended && !self.quic.is_handshaking()
    }

    pub fn send_message(&mut self, message: &[u8]) {
        if !self.has_ended {
            self.outboxes[CONTROL]
                .waiting
                .push_back([&record::prefix(message.len()), message].concat().into());
        }
    }

    /// Queues a record of data. The link is full until QUIC has taken all of it.
    pub fn send_data(&mut self, record: Bytes) {
        self.outboxes[DATA].waiting.push_back(record);
        let is_full = !self.flush(DATA);
        self.signals.full.store(is_full, Ordering::Release);
    }

    /// Moves about `limit` bytes of data, or as many as there are, to `pieces`.
    pub fn read_data(&mut self, limit: usize, pieces: &mut VecDeque<Bytes>) {
        pieces.append(&mut self.parting);
        let (incoming, finished) = (&mut self.incoming[DATA], &mut self.finished[DATA]);
        let count = read(&mut self.quic, incoming, finished, limit, pieces);
        self.signals.readable.store(count >= limit, Ordering::Release);
    }

    pub fn say_goodbye(&mut self) {
        self.is_leaving = true;
    }

    /// Closes the connection, and reports `end` unless it had ended already.
    pub fn end(&mut self, end: End, now: Instant, reports: &mut Reports) {
        let (code, reason) = end.farewell();
        self.quic.close(now, code, reason);
        self.outboxes = Default::default();
        self.report_end(end, reports);
    }

    fn report_end(&mut self, end: End, reports: &mut Reports) {
        if !std::mem::replace(&mut self.has_ended, true) {
            reports.news.push_back((self.id, News::Ended(end)));
        }
    }

    /// Acts on what QUIC has to tell, and gives it what waits to be sent.
    pub fn digest(&mut self, now: Instant, reports: &mut Reports) {
        while let Some(event) = self.quic.poll() {
            match event {
                Event::Connected => {
                    self.open_streams();
                    reports.news.push_back((self.id, News::Connected));
                }
                Event::Stream(StreamEvent::Opened { .. }) => {
                    while let Some(stream) = self.quic.streams().accept(Dir::Uni) {
                        if let Some(slot) = self.incoming.get_mut(stream.index() as usize) {
                            *slot = Some(stream);
                        }
                    }
                    self.announce_data(reports);
                    self.read_messages(now, reports);
                }
                Event::Stream(StreamEvent::Readable { id }) if id.index() == DATA as u64 => {
                    self.announce_data(reports);
                }
                Event::Stream(StreamEvent::Readable { .. }) => self.read_messages(now, reports),
                Event::ConnectionLost { reason } => {
                    self.hear_goodbye(reports);
                    self.end(reason.into(), now, reports);
                }
                _ => {}
            }
        }
        self.hear_goodbye(reports);
        if self.is_leaving && self.has_ended {
            self.end(End::Left, now, reports);
        }
        self.flush(CONTROL);
        if self.flush(DATA) && self.signals.full.load(Ordering::Relaxed) {
            self.signals.full.store(false, Ordering::Release);
            reports.ring = true;
        }
    }

    /// Pings a quiet peer, and ends the connection to a silent one.
    pub fn check_pulse(&mut self, now: Instant, elapsed: Duration, reports: &mut Reports) {
        if self.quic.is_handshaking() && now > self.started + HANDSHAKE_LIMIT {
            self.end(End::Silent(HANDSHAKE_LIMIT), now, reports);
        }
        let Some(pulse) = self.pulse.as_mut().filter(|_| !self.has_ended) else { return };
        // Frames are counted after decryption, so a forged packet keeps no one alive.
        let frames = self.quic.stats().frame_rx;
        match pulse.check(frames.acks + frames.ping + frames.stream, elapsed) {
            Ok(true) => self.quic.ping(),
            Ok(false) => {}
            Err(end) => self.end(end, now, reports),
        }
    }

    fn open_streams(&mut self) {
        for outbox in &mut self.outboxes {
            outbox.stream = self.quic.streams().open(Dir::Uni);
        }
        if let Some(control) = self.outboxes[CONTROL].stream {
            let _ = self.quic.send_stream(control).set_priority(1);
        }
    }

    fn announce_data(&self, reports: &mut Reports) {
        self.signals.readable.store(true, Ordering::Release);
        reports.ring = true;
    }

    fn read_messages(&mut self, now: Instant, reports: &mut Reports) {
        let mut pieces = VecDeque::new();
        let (incoming, finished) = (&mut self.incoming[CONTROL], &mut self.finished[CONTROL]);
        read(&mut self.quic, incoming, finished, usize::MAX, &mut pieces);
        for mut piece in pieces {
            while !self.has_ended {
                match self.message.feed(&mut piece) {
                    Ok(true) => {
                        reports.news.push_back((self.id, News::Message(self.message.record().into())))
                    }
                    Ok(false) => break,
                    Err(error) => return self.end(End::Broke(error.to_string()), now, reports),
                }
                self.message.clear();
            }
        }
    }

    /// After the peer's last message, takes in the rest of its data so that it can go.
    fn hear_goodbye(&mut self, reports: &mut Reports) {
        if !self.finished[CONTROL] || self.has_ended {
            return;
        }
        let (incoming, finished) = (&mut self.incoming[DATA], &mut self.finished[DATA]);
        self.parting_room -= read(&mut self.quic, incoming, finished, self.parting_room, &mut self.parting);
        if self.finished[DATA] {
            self.report_end(End::Left, reports);
        }
    }

    /// Gives QUIC what it will take of one outbox, and tells whether that was all.
    fn flush(&mut self, which: usize) -> bool {
        let outbox = &mut self.outboxes[which];
        let Some(id) = outbox.stream else { return outbox.waiting.is_empty() };
        let mut stream = self.quic.send_stream(id);
        while let Some(bytes) = outbox.waiting.front_mut() {
            match stream.write_chunks(std::slice::from_mut(bytes)) {
                Ok(_) if bytes.is_empty() => drop(outbox.waiting.pop_front()),
                Ok(_) => {}
                Err(WriteError::Blocked) => return false,
                Err(_) => outbox.waiting.clear(),
            }
        }
        if self.is_leaving {
            let _ = stream.finish();
            outbox.stream = None;
        }
        true
    }
}

/// Moves up to `limit` bytes from `stream` to `pieces`, and counts them.
fn read(
    quic: &mut quinn_proto::Connection,
    stream: &mut Option<StreamId>,
    finished: &mut bool,
    limit: usize,
    pieces: &mut VecDeque<Bytes>,
) -> usize {
    let Some(id) = *stream else { return 0 };
    let mut source = quic.recv_stream(id);
    let Ok(mut chunks) = source.read(true) else { return 0 };
    let mut count = 0;
    while count < limit {
        match chunks.next(limit - count) {
            Ok(Some(chunk)) => {
                count += chunk.bytes.len();
                pieces.push_back(chunk.bytes);
            }
            Err(ReadError::Blocked) => break,
            last => {
                (*stream, *finished) = (None, last.is_ok());
                break;
            }
        }
    }
    // The caller transmits next in any case.
    let _ = chunks.finalize();
    count
}
