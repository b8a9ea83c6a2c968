//! What collectives and messages both do to move a device's bytes into a link.

use std::{collections::VecDeque, time::Instant};

use allfold_device::{
    BULK_BYTES, DeviceError, DeviceErrorKind, Download, Queue, Span, copy_bytes, stream_bytes,
};
use allfold_transport::{
    Chooser, Cost,
    mux::{Endpoint, FrameInfo, LinkGuard, PeerLink},
};

use crate::{
    outcome::Fault,
    references::{Reference, sharing},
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

#[inline(always)]
pub(crate) fn lock(endpoint: &Endpoint) -> Result<LinkGuard<'_>, Fault> {
    endpoint.lock()?.ok_or(Fault::LinkBusy)
}

/// Sends `payload` as one frame, and tells whether there was room.
#[inline(always)]
pub(crate) fn send_bytes(link: &mut PeerLink, info: FrameInfo, payload: &[u8]) -> Result<bool, Fault> {
    if payload.len() < BULK_BYTES {
        return Ok(link.try_send(info, payload)?);
    }
    send_pieces(link, info, payload.len(), |_| Ok(payload))
}

/// Sends `len` bytes as one frame, and tells whether there was room. `next` gives the next of them, up to a
/// limit.
#[inline]
pub(crate) fn send_pieces<'a>(
    link: &mut PeerLink,
    info: FrameInfo,
    len: usize,
    mut next: impl FnMut(usize) -> Result<&'a [u8], DeviceError>,
) -> Result<bool, Fault> {
    let streams = link.stores.as_ref().filter(|_| len > Cost::UNTIMED_BYTES).map(Chooser::takes_other);
    let Some((mut slot, _)) = link.reserve(len)? else { return Ok(false) };
    let timing = streams.map(|streams| (streams, Instant::now()));
    while !slot.is_empty() {
        let from = next(slot.len())?;
        let to = slot.split_off_mut(..from.len()).expect("it keeps to the limit");
        if streams == Some(true) { stream_bytes(to, from) } else { copy_bytes(to, from) }
    }
    link.commit(info, len)?;
    if let Some((chooser, (streams, start))) = link.stores.as_mut().zip(timing) {
        chooser.record(streams, Cost::new(len, start.elapsed()));
    }
    Ok(true)
}

/// The bytes of the next frame: whole elements, and at most `bytes_left`.
#[inline]
pub(crate) fn frame_len(link: &PeerLink, bytes_left: usize, element_bytes: usize) -> Result<usize, Fault> {
    match link.max_payload() {
        limit if bytes_left <= limit => Ok(bytes_left),
        limit if limit < element_bytes => Err(Fault::ElementTooLarge(link.peer())),
        limit => Ok(limit - limit % element_bytes),
    }
}

/// Frames for one peer that wait for a staged device.
#[derive(Default)]
pub(crate) struct Outbox(VecDeque<Waiting>);

#[derive(Clone, Copy)]
enum Waiting {
    Empty,
    Download(Download),
    /// With the mark after which its bytes are in their pool.
    Reference(u64, Reference),
}

impl Outbox {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn is_full(&self) -> bool {
        self.0.len() == DOWNLOADS_PER_PEER
    }

    /// Adds a frame with the bytes of `span`, or an empty one.
    pub(crate) fn push(&mut self, queue: &mut dyn Queue, span: Option<Span>) -> Result<(), Fault> {
        let download = span.map(|span| queue.start_download(span)).transpose()?;
        self.0.push_back(download.map_or(Waiting::Empty, Waiting::Download));
        Ok(())
    }

    pub(crate) fn push_reference(&mut self, mark: u64, reference: Reference) {
        self.0.push_back(Waiting::Reference(mark, reference));
    }

    /// Has `send` send the oldest frame, given whether that is a reference, and tells whether it went.
    /// Sets `device_busy` if that is why not.
    pub(crate) fn deliver(
        &mut self,
        queue: &mut dyn Queue,
        device_busy: &mut bool,
        send: impl FnOnce(bool, &[u8]) -> Result<bool, Fault>,
    ) -> Result<bool, Fault> {
        let Some(&oldest) = self.0.front() else { return Ok(false) };
        let payload = match &oldest {
            Waiting::Empty => Some(&[][..]),
            Waiting::Download(download) => queue.poll_download(*download)?,
            Waiting::Reference(mark, reference) => {
                sharing(queue)?.has_passed(*mark)?.then(|| bytemuck::bytes_of(reference))
            }
        };
        let Some(payload) = payload else {
            *device_busy = true;
            return Ok(false);
        };
        if !send(matches!(oldest, Waiting::Reference(..)), payload)? {
            return Ok(false);
        }
        if let Waiting::Download(download) = oldest {
            queue.end_download(download);
        }
        self.0.pop_front();
        Ok(true)
    }
}
