//! From the device's memory into links.

use std::collections::VecDeque;

use allfold_device::{BULK_BYTES, DeviceError, DeviceErrorKind, Download, Queue, Span, copy_bytes};
use allfold_transport::mux::{FrameInfo, Mux, Stream};

use super::{
    Executor, Fault, Run,
    program::{MessageRef, SendStep},
    run::Lane,
    signature::DATA,
};

/// Enough downloads in flight to one peer for copying and sending to overlap.
const DOWNLOADS_PER_PEER: usize = 8;

/// The bytes of `span` on a device that is not staged.
#[inline]
pub(crate) fn memory(queue: &dyn Queue, span: Span) -> Result<&[u8], DeviceError> {
    let refusal = || {
        DeviceError::new(DeviceErrorKind::Unsupported, "the device neither shows its memory nor is staged")
    };
    queue.memory(span).ok_or_else(refusal)
}

/// Sends `payload` as one frame, and tells whether there was room.
#[inline(always)]
pub(crate) fn send_bytes(
    mux: &mut Mux,
    stream: Stream,
    peer: usize,
    info: FrameInfo,
    payload: &[u8],
) -> Result<bool, Fault> {
    if payload.len() < BULK_BYTES {
        return Ok(mux.try_send(stream, peer, info, payload)?);
    }
    let Some((slot, _)) = mux.reserve(stream, peer, payload.len())? else { return Ok(false) };
    copy_bytes(slot, payload);
    mux.commit(stream, peer, info, payload.len())?;
    Ok(true)
}

/// Frames for one peer whose bytes are on their way from a staged device. `None` is an empty frame.
#[derive(Default)]
pub(crate) struct Outbox(VecDeque<Option<Download>>);

impl Outbox {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn is_full(&self) -> bool {
        self.0.len() == DOWNLOADS_PER_PEER
    }

    pub(crate) fn push(&mut self, queue: &mut dyn Queue, span: Option<Span>) -> Result<(), Fault> {
        self.0.push_back(span.map(|span| queue.start_download(span)).transpose()?);
        Ok(())
    }

    /// Sends the oldest frame, and tells whether it could. Sets `device_busy` if that is why not.
    pub(crate) fn deliver(
        &mut self,
        mux: &mut Mux,
        queue: &mut dyn Queue,
        (stream, peer): (Stream, usize),
        info: FrameInfo,
        device_busy: &mut bool,
    ) -> Result<bool, Fault> {
        let Some(&download) = self.0.front() else { return Ok(false) };
        let Some(payload) = download.map_or(Ok(Some(&[][..])), |download| queue.poll_download(download))?
        else {
            *device_busy = true;
            return Ok(false);
        };
        if !mux.try_send(stream, peer, info, payload)? {
            return Ok(false);
        }
        if let Some(download) = download {
            queue.end_download(download);
        }
        self.0.pop_front();
        Ok(true)
    }

    /// The bytes of the next frame to `peer`: whole elements, and at most `bytes_left`.
    #[inline]
    pub(crate) fn frame_len(
        mux: &mut Mux,
        peer: usize,
        bytes_left: usize,
        element_bytes: usize,
    ) -> Result<usize, Fault> {
        match mux.max_payload(peer)? {
            limit if bytes_left <= limit => Ok(bytes_left),
            limit if limit < element_bytes => Err(Fault::ElementTooLarge(peer)),
            limit => Ok(limit - limit % element_bytes),
        }
    }
}

impl Executor {
    /// Advances the sends of `lane`'s round.
    #[inline]
    pub(super) fn send_all(
        &mut self,
        run: &Run,
        mux: &mut Mux,
        queue: &mut dyn Queue,
        lane: usize,
    ) -> Result<(), Fault> {
        let state = self.lanes[lane];
        if state.open_sends == 0 {
            return Ok(());
        }
        let first_cursor = lane * run.program.widest_round;
        for (cursor, send) in (first_cursor..).zip(&run.program.rounds[state.round].sends) {
            if !self.cursors[cursor].done
                && self.may_send(run, &state, send.message)
                && self.send(run, mux, queue, &state, send, cursor)?
            {
                self.cursors[cursor].done = true;
                self.partners[send.message.partner].next_send += 1;
                self.lanes[lane].open_sends -= 1;
                self.advanced = true;
            }
        }
        Ok(())
    }

    /// Whether `message` is the next for its partner.
    #[inline]
    pub(super) fn may_send(&self, run: &Run, lane: &Lane, message: MessageRef) -> bool {
        let sequence = lane.sequence(run.program, message, run.program.partners[message.partner].sends);
        self.partners[message.partner].next_send == sequence && self.probe != Some(message.partner)
    }

    /// Sends as much of a message as fits, and tells whether that was the rest.
    #[inline]
    fn send(
        &mut self,
        run: &Run,
        mux: &mut Mux,
        queue: &mut dyn Queue,
        lane: &Lane,
        send: &SendStep,
        cursor: usize,
    ) -> Result<bool, Fault> {
        let partner = send.message.partner;
        let (peer, info) = (run.program.partners[partner].rank, self.info(run, partner, DATA));
        let cursor = &mut self.cursors[cursor];
        // An empty message is a signal, which only the first segment needs.
        if cursor.bytes_left == 0 && lane.segment > 0 {
            return Ok(true);
        }
        loop {
            let mut len = Outbox::frame_len(mux, peer, cursor.bytes_left, run.program.element_bytes)?;
            let mut whole = None;
            if len >= BULK_BYTES && !self.staged && mux.sends_in_place(peer)? {
                lane.seek(run.program, &send.from, cursor);
                whole = Some(lane.span(run, &send.from, cursor, len)).filter(|span| span.len == len);
            }
            let mut next_span = |limit| {
                lane.seek(run.program, &send.from, cursor);
                let span = lane.span(run, &send.from, cursor, limit);
                cursor.advance(span.len);
                span
            };
            if self.staged {
                let outbox = &mut self.partners[partner].outbox;
                if outbox.is_full() {
                    return Ok(false);
                }
                let span = (len > 0).then(|| next_span(len));
                len = span.map_or(0, |span| span.len);
                outbox.push(queue, span)?;
            } else if let Some(span) = whole {
                if !mux.try_send(run.stream, peer, info, memory(queue, span)?)? {
                    return Ok(false);
                }
                cursor.advance(len);
            } else {
                let Some((slot, _)) = mux.reserve(run.stream, peer, len)? else { return Ok(false) };
                let mut filled = 0;
                while filled < len {
                    let span = next_span(len - filled);
                    copy_bytes(&mut slot[filled..][..span.len], memory(queue, span)?);
                    filled += span.len;
                }
                mux.commit(run.stream, peer, info, len)?;
            }
            self.counters.bytes_sent += len as u64;
            self.advanced = true;
            if cursor.bytes_left == 0 {
                return Ok(true);
            }
        }
    }

    /// Sends the downloads that have arrived, and tells whether none remains.
    pub(super) fn deliver_downloads(
        &mut self,
        run: &Run,
        mux: &mut Mux,
        queue: &mut dyn Queue,
    ) -> Result<bool, Fault> {
        let mut delivered = true;
        for (index, partner) in run.program.partners.iter().enumerate() {
            let info = self.info(run, index, DATA);
            let outbox = &mut self.partners[index].outbox;
            while outbox.deliver(mux, queue, (run.stream, partner.rank), info, &mut self.device_busy)? {
                self.advanced = true;
            }
            delivered &= outbox.is_empty();
        }
        Ok(delivered)
    }
}
