//! TLS over another [`Socket`], by rustls's unbuffered API, which copies the least.

use std::{
    collections::VecDeque,
    io::{IoSlice, Read},
    mem,
    sync::Arc,
};

use rustls::{
    AlertDescription, CertificateError, ClientConfig, CommonState, Error, ServerConfig,
    client::UnbufferedClientConnection,
    server::UnbufferedServerConnection,
    unbuffered::{ConnectionState, UnbufferedStatus},
};

use super::credentials::{SERVER_NAME, general};
use crate::sockets::{End, Socket};

/// The most that is encrypted for one write, or decrypted after one read, so that it stays in cache.
const BATCH_BYTES: usize = 128 << 10;

/// Room for a flight of the handshake, a key update or an alert.
const CONTROL_BYTES: usize = 2 << 10;

/// At least the size of `len` bytes as records.
fn encrypted_len(len: usize) -> usize {
    len + len / 512 + CONTROL_BYTES
}

pub(crate) struct TlsSocket<S> {
    socket: S,
    side: Side,
    /// Between reads this holds no whole record.
    incoming: Buffer,
    outgoing: Buffer,
    /// What was decrypted, and did not fit the reader's room.
    plain: VecDeque<u8>,
    end: Option<Result<(), End>>,
}

enum Side {
    Client(UnbufferedClientConnection),
    Server(UnbufferedServerConnection),
}

impl Side {
    fn state(&self) -> &CommonState {
        match self {
            Self::Client(client) => client,
            Self::Server(server) => server,
        }
    }
}

/// What to send, once TLS has nothing of its own to do.
#[derive(Clone, Copy)]
enum Send<'a> {
    Nothing,
    Data(&'a [u8]),
    Close,
}

enum Step {
    Again,
    PeerClosed,
    /// Nothing is left to do until more comes. It tells whether the [`Send`] was done.
    Idle(bool),
}

impl<S: Socket> TlsSocket<S> {
    pub fn client(socket: S, config: Arc<ClientConfig>) -> Result<Self, Error> {
        let name = SERVER_NAME.try_into().map_err(general)?;
        Ok(Self::new(socket, Side::Client(UnbufferedClientConnection::new(config, name)?)))
    }

    pub fn server(socket: S, config: Arc<ServerConfig>) -> Result<Self, Error> {
        Ok(Self::new(socket, Side::Server(UnbufferedServerConnection::new(config)?)))
    }

    fn new(socket: S, side: Side) -> Self {
        let (incoming, outgoing, plain, end) = Default::default();
        let mut tls = Self { socket, side, incoming, outgoing, plain, end };
        tls.process(&mut &mut [][..], Send::Nothing);
        tls
    }

    fn is_handshaking(&self) -> bool {
        self.side.state().is_handshaking()
    }

    /// Decrypts the records that are whole into `room`, which it advances. Tells whether `send` was done.
    fn process(&mut self, room: &mut &mut [u8], send: Send) -> bool {
        let Self { side, incoming, outgoing, plain, end, .. } = self;
        let mut has_failed = false;
        loop {
            let mut deliver = |bytes: &[u8]| {
                let (fits, rest) = bytes.split_at(bytes.len().min(room.len()));
                let (filled, left) = mem::take(room).split_at_mut(fits.len());
                filled.copy_from_slice(fits);
                *room = left;
                plain.extend(rest);
            };
            let records = incoming.filled();
            let (count, outcome) = match side {
                Side::Client(client) => {
                    step(client.process_tls_records(records), &mut deliver, outgoing, send)
                }
                Side::Server(server) => {
                    step(server.process_tls_records(records), &mut deliver, outgoing, send)
                }
            };
            incoming.consume(count);
            match outcome {
                Ok(Step::Again) => {}
                Ok(Step::PeerClosed) => drop(end.get_or_insert(Ok(()))),
                Ok(Step::Idle(is_sent)) => return is_sent,
                Err(error) => (*end, has_failed) = (Some(Err(error.into())), true),
            }
            // Until then, steps only encode the alert that tells the peer why.
            if has_failed && !side.state().wants_write() {
                return false;
            }
        }
    }

    fn has_failed(&self) -> bool {
        matches!(self.end, Some(Err(_)))
    }
}

/// Does what `status` asks for, and gives the count of bytes that rustls has finished with.
fn step<Data>(
    UnbufferedStatus { mut discard, state }: UnbufferedStatus<Data>,
    deliver: &mut impl FnMut(&[u8]),
    outgoing: &mut Buffer,
    send: Send,
) -> (usize, Result<Step, Error>) {
    let outcome = state.and_then(|state| {
        let (count, step) = match (state, send) {
            (ConnectionState::ReadTraffic(mut traffic), _) => {
                while let Some(record) = traffic.next_record().transpose()? {
                    discard += record.discard;
                    deliver(record.payload);
                }
                (0, Step::Again)
            }
            (ConnectionState::EncodeTlsData(mut data), _) => {
                (data.encode(outgoing.room(CONTROL_BYTES)).map_err(general)?, Step::Again)
            }
            (ConnectionState::TransmitTlsData(data), _) => {
                data.done();
                (0, Step::Again)
            }
            (ConnectionState::WriteTraffic(mut traffic), Send::Data(data)) => {
                let room = outgoing.room(encrypted_len(data.len()));
                (traffic.encrypt(data, room).map_err(general)?, Step::Idle(true))
            }
            (ConnectionState::WriteTraffic(mut traffic), Send::Close) => {
                (traffic.queue_close_notify(outgoing.room(CONTROL_BYTES)).map_err(general)?, Step::Idle(true))
            }
            (ConnectionState::PeerClosed, _) => (0, Step::PeerClosed),
            (ConnectionState::Closed, _) => (0, Step::Idle(true)),
            _ => (0, Step::Idle(false)),
        };
        outgoing.end += count;
        Ok(step)
    });
    (discard, outcome)
}

impl<S: Socket> Socket for TlsSocket<S> {
    fn handshake(&mut self) -> Result<bool, End> {
        if self.is_handshaking() {
            self.read(&mut [])?.ok_or(End::HungUp)?;
        }
        Ok(!self.is_handshaking())
    }

    fn read(&mut self, mut room: &mut [u8]) -> Result<Option<usize>, End> {
        if !self.plain.is_empty() {
            return Ok(Some(self.plain.read(room).unwrap_or_default()));
        }
        let len = room.len();
        while room.len() == len && self.plain.is_empty() {
            // The handshake's messages, which may have waited for the socket to connect.
            self.flush();
            if let Some(end) = &self.end {
                return end.clone().map(|()| None);
            }
            // Little more than fills the room, since what is left over is copied twice.
            let wanted = encrypted_len(len.min(BATCH_BYTES)).saturating_sub(self.incoming.filled().len());
            match self.socket.read(self.incoming.room(wanted.max(CONTROL_BYTES))) {
                Ok(Some(0)) => break,
                Ok(Some(count)) => {
                    self.incoming.end += count;
                    self.process(&mut room, Send::Nothing);
                }
                // A peer that hangs up sends an alert first.
                Ok(None) if self.is_handshaking() => self.end = Some(Err(End::HungUp)),
                last => self.end = Some(Err(last.err().unwrap_or(End::Exited))),
            }
        }
        Ok(Some(len - room.len()))
    }

    fn write_in_place(&mut self, parts: &[IoSlice]) -> usize {
        let mut count = 0;
        if self.flush() {
            for batch in parts.iter().flat_map(|part| part.chunks(BATCH_BYTES)) {
                // A short part shares a system call with the next.
                let is_full = self.outgoing.filled().len() >= BATCH_BYTES && !self.flush();
                if is_full || !(self.has_failed() || self.process(&mut &mut [][..], Send::Data(batch))) {
                    break;
                }
                count += batch.len();
            }
            self.flush();
        }
        count
    }

    fn flush(&mut self) -> bool {
        while !self.is_flushed()
            && let count @ 1.. = self.socket.write_in_place(&[IoSlice::new(self.outgoing.filled())])
        {
            self.outgoing.consume(count);
        }
        self.is_flushed()
    }

    fn is_flushed(&self) -> bool {
        self.outgoing.start == self.outgoing.end
    }

    fn finish(&mut self) {
        if !self.has_failed() {
            self.process(&mut &mut [][..], Send::Close);
        }
    }
}

/// A queue of bytes that are in one piece. It grows as needed, so that a quiet connection costs little.
#[derive(Default)]
struct Buffer {
    bytes: Vec<u8>,
    start: usize,
    end: usize,
}

impl Buffer {
    fn filled(&mut self) -> &mut [u8] {
        &mut self.bytes[self.start..self.end]
    }

    fn consume(&mut self, count: usize) {
        self.start += count;
    }

    /// The `len` bytes from `end` on.
    fn room(&mut self, len: usize) -> &mut [u8] {
        if self.start > 0 {
            self.bytes.copy_within(self.start..self.end, 0);
            self.end -= mem::take(&mut self.start);
        }
        if self.bytes.len() < self.end + len {
            self.bytes.resize(self.end + len, 0);
        }
        &mut self.bytes[self.end..][..len]
    }
}

impl From<Error> for End {
    fn from(error: Error) -> Self {
        match error {
            Error::InvalidCertificate(CertificateError::ApplicationVerificationFailure)
            | Error::AlertReceived(AlertDescription::AccessDenied) => Self::WrongSecret,
            Error::NoApplicationProtocol | Error::AlertReceived(AlertDescription::NoApplicationProtocol) => {
                Self::Refused
            }
            other => Self::Broke(other.to_string()),
        }
    }
}
