//! The link over any sockets: each frame is one record on a stream.
//!
//! A large frame names the stream on which the next follows, so a link can take several in turn.
//! Small frames stay where they are, and the receiver only ever waits on one stream.

use std::{io::IoSlice, sync::Arc};

use bytes::Buf;

use super::TerminalError;
use crate::{
    Frame, Header, Link, Receiver, Result, Sender, TransportError, TransportErrorKind,
    sockets::{
        End, Inbox, MAX_STRIPES, Pool, Stream, Stripes, Workers,
        record::{self, OVERHEAD},
    },
};

/// How many frames a link holds when a test has shrunk them.
pub(crate) const SHRUNK_FRAMES: usize = 4;

/// Below this, a copy is cheaper than a write from two places.
const MIN_GATHERED: usize = 2 << 10;

/// Long enough to hide a frame's overhead, and short enough that a call has two in flight on each stripe.
/// With one, a stripe idles while the receiver waits for a slower one.
pub(crate) const MAX_PAYLOAD: usize = 128 << 10;

/// The least payload of a large frame. A full one has that, whatever the size of its elements.
const LARGE: usize = 112 << 10;

/// The largest payload of a frame.
pub(crate) fn max_payload(shrunk_to: Option<usize>) -> usize {
    shrunk_to.unwrap_or(usize::MAX).min(MAX_PAYLOAD)
}

/// The link on `stripes`. Its large frames are sent and read ahead by the `workers`, if it has any.
pub(crate) fn open(
    stripes: Arc<Stripes>,
    error: TerminalError,
    pool: Arc<Pool>,
    workers: Option<Arc<Workers>>,
    shrunk_to: Option<usize>,
) -> Link {
    let max_payload = max_payload(shrunk_to);
    let half = Half { stripes, stripe: 0, large: LARGE.min(max_payload), error, workers };
    let sender = SocketSender { half: half.clone(), pool, buffer: Vec::new(), end: 0 };
    let receiver = SocketReceiver { half, inbox: Inbox::new(record::frame_lengths(max_payload)) };
    Link::new(sender, receiver, max_payload)
}

/// What both halves have.
#[derive(Clone)]
struct Half {
    stripes: Arc<Stripes>,
    /// The stream of the next frame.
    stripe: usize,
    /// [`LARGE`], unless the link is shrunk.
    large: usize,
    error: TerminalError,
    workers: Option<Arc<Workers>>,
}

impl Half {
    #[inline]
    fn check_process(&self) -> Result<()> {
        match self.stripes.first().reactor.owner.is_forked() {
            true => Err(TransportError::new(
                TransportErrorKind::Io,
                "a forked child cannot use its parent's connections",
            )),
            false => Ok(()),
        }
    }
}

struct SocketSender {
    half: Half,
    pool: Arc<Pool>,
    /// The next record is `buffer[..end]`. The buffer never shrinks, so it is zeroed only once.
    buffer: Vec<u8>,
    end: usize,
}

impl SocketSender {
    #[inline]
    fn stream(&self) -> &Arc<Stream> {
        self.half.stripes.get(self.half.stripe).expect("a sender moves only to a stream that it has")
    }

    /// Sends the reserved frame, whose payload is `elsewhere` or else in the buffer.
    #[inline]
    fn send_record(&mut self, header: &Header, elsewhere: Option<&[u8]>) {
        let len = self.end - OVERHEAD;
        let next = (len >= self.half.large).then(|| self.half.stripes.after(self.half.stripe));
        let has_worker = next.is_some() && self.half.workers.is_some();
        self.buffer[..OVERHEAD].copy_from_slice(&record::head(header, len, next));
        let sent = match elsewhere {
            _ if has_worker => 0,
            Some(payload) => {
                self.stream().send_in_place(&[IoSlice::new(&self.buffer[..OVERHEAD]), IoSlice::new(payload)])
            }
            None => self.stream().send_in_place(&[IoSlice::new(&self.buffer[..self.end])]),
        };
        if sent < self.end {
            // Only what the socket refused is copied.
            let first = sent.max(OVERHEAD);
            elsewhere.inspect(|payload| {
                self.buffer[first..self.end].copy_from_slice(&payload[first - OVERHEAD..])
            });
            let mut rest = self.pool.share(&mut self.buffer, self.end);
            rest.advance(sent);
            match self.half.workers.as_ref().filter(|_| has_worker) {
                Some(workers) => self.stream().send_on(workers, rest),
                None => self.stream().send(rest),
            }
        }
        if let Some(next) = next {
            self.half.stripe = next;
            self.half.stripes.ask_for_more();
        }
    }
}

impl Sender for SocketSender {
    fn reserve(&mut self, len: usize) -> Result<Option<&mut [u8]>> {
        self.half.check_process()?;
        if let Some(error) = self.half.error.get() {
            return Err(error.clone());
        } else if self.stream().is_full() {
            return Ok(None);
        }
        self.end = OVERHEAD + len;
        if self.buffer.len() < self.end {
            self.buffer = vec![0; self.end];
        }
        Ok(Some(&mut self.buffer[OVERHEAD..self.end]))
    }

    fn commit(&mut self, header: &Header) -> Result<()> {
        self.send_record(header, None);
        Ok(())
    }

    fn send(&mut self, header: &Header, payload: &[u8]) -> Result<bool> {
        let Some(slot) = self.reserve(payload.len())? else { return Ok(false) };
        let is_gathered = payload.len() >= MIN_GATHERED;
        if !is_gathered {
            slot.copy_from_slice(payload);
        }
        self.send_record(header, is_gathered.then_some(payload));
        Ok(true)
    }
}

struct SocketReceiver {
    half: Half,
    inbox: Inbox,
}

impl SocketReceiver {
    /// Reads until a record is whole, and tells whether one is.
    #[inline]
    fn fill(&mut self) -> Result<bool, End> {
        while !self.inbox.has_record().map_err(|length| End::Broke(length.to_string()))? {
            let Some(stream) = self.half.stripes.get(self.half.stripe) else {
                let never = || End::Broke(format!("it moved to connection {}", self.half.stripe));
                return if self.half.stripe < MAX_STRIPES { Ok(false) } else { Err(never()) };
            };
            match stream.read(self.inbox.room_in_stripe(OVERHEAD + self.half.large)) {
                0 => return Ok(false),
                count => self.inbox.fill(count),
            }
        }
        Ok(true)
    }

    fn move_to(&mut self, next: usize) {
        let Half { stripes, stripe, workers, large, .. } = &mut self.half;
        *stripe = next;
        stripes.ask_for_more();
        if let Some(workers) = workers {
            let later = stripes.iter().enumerate().filter(|&(index, _)| index != next);
            later.for_each(|(_, stream)| stream.read_ahead_on(workers, 2 * (OVERHEAD + *large)));
        }
    }
}

impl Receiver for SocketReceiver {
    fn poll(&mut self) -> Result<bool> {
        self.half.check_process()?;
        // Read before the data: a goodbye seen here comes after everything that is found below.
        let ending = self.half.error.get().cloned();
        if let Some(lost) =
            ending.as_ref().filter(|error| !matches!(error.kind(), TransportErrorKind::Left(_)))
        {
            return Err(lost.clone());
        }
        match self.fill() {
            Ok(true) => return Ok(true),
            Ok(false) => {}
            // The control plane then loses the peer, in words that name it.
            Err(end) => self.half.stripes.first().reject(end),
        }
        ending.map_or(Ok(false), Err)
    }

    fn frame(&self) -> Frame<'_> {
        record::frame(self.inbox.record())
    }

    fn release(&mut self) {
        // A caller that never has to wait would otherwise share its core with a reactor that each frame wakes.
        self.half.stripes.first().reactor.stand_aside();
        if let Some(next) = self.inbox.next_stripe() {
            self.move_to(next);
        }
        self.inbox.release();
    }
}
