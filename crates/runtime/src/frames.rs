//! What collectives and messages both do to move a device's bytes into a link.

use std::collections::VecDeque;

use allfold_device::{BULK_BYTES, DeviceError, DeviceErrorKind, Download, Queue, Sharing, Span, copy_bytes};
use allfold_transport::mux::{Endpoint, FrameInfo, LinkGuard, PeerLink};

use crate::outcome::Fault;

/// Below this many bytes, staging takes no longer than setting up a device-to-device transfer.
pub(crate) const LEAST_IPC_BYTES: usize = 128 << 10;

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
    let Some((slot, _)) = link.reserve(payload.len())? else { return Ok(false) };
    copy_bytes(slot, payload);
    link.commit(info, payload.len())?;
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
        link: &mut PeerLink,
        queue: &mut dyn Queue,
        info: FrameInfo,
        device_busy: &mut bool,
    ) -> Result<bool, Fault> {
        let Some(&download) = self.0.front() else { return Ok(false) };
        let Some(payload) = download.map_or(Ok(Some(&[][..])), |download| queue.poll_download(download))?
        else {
            *device_busy = true;
            return Ok(false);
        };
        if !link.try_send(info, payload)? {
            return Ok(false);
        }
        if let Some(download) = download {
            queue.end_download(download);
        }
        self.0.pop_front();
        Ok(true)
    }
}

pub(crate) fn sharing(queue: &mut dyn Queue) -> Result<&mut dyn Sharing, DeviceError> {
    let refusal = || DeviceError::new(DeviceErrorKind::Unsupported, "the device does not share its memory");
    queue.sharing().ok_or_else(refusal)
}
