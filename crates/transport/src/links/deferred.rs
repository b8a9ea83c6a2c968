//! A link that was opened before its peer was connected. Until then it is full, and has no frames.

use std::sync::Arc;

use parking_lot::Mutex;

use super::TerminalError;
use crate::{Frame, Header, Leases, Link, Receiver, Result, Sender};

/// Where the halves of a link wait for their user.
#[derive(Default)]
pub(crate) struct Slot {
    sender: Mutex<Option<Box<dyn Sender>>>,
    receiver: Mutex<Option<Box<dyn Receiver>>>,
}

impl Slot {
    pub fn fill(&self, link: Link) {
        *self.receiver.lock() = Some(link.receiver);
        *self.sender.lock() = Some(link.sender);
    }

    /// The link, which takes its halves from here as soon as they come.
    pub fn open(self: &Arc<Self>, error: &TerminalError, max_payload: usize) -> Link {
        let sender = Half { inner: None, slot: self.clone(), error: error.clone() };
        let receiver = Half { inner: None, slot: self.clone(), error: error.clone() };
        let mut link = Link::new(sender, receiver, max_payload);
        link.sender = self.sender.lock().take().unwrap_or(link.sender);
        link.receiver = self.receiver.lock().take().unwrap_or(link.receiver);
        link
    }
}

struct Half<T: ?Sized> {
    inner: Option<Box<T>>,
    slot: Arc<Slot>,
    error: TerminalError,
}

impl<T: ?Sized> Half<T> {
    #[inline]
    fn get(&mut self, part: fn(&Slot) -> &Mutex<Option<Box<T>>>) -> Result<Option<&mut T>> {
        if self.inner.is_none() {
            // Read first: a peer that connected and then left may have sent frames.
            let error = self.error.get();
            self.inner = part(&self.slot).lock().take();
            if let (None, Some(error)) = (&self.inner, error) {
                return Err(error.clone());
            }
        }
        Ok(self.inner.as_deref_mut())
    }
}

impl Sender for Half<dyn Sender> {
    fn reserve(&mut self, len: usize) -> Result<Option<&mut [u8]>> {
        self.get(|slot| &slot.sender)?.map_or(Ok(None), |sender| sender.reserve(len))
    }

    fn commit(&mut self, header: &Header) -> Result<()> {
        self.inner.as_mut().expect("a slot is reserved before it is committed").commit(header)
    }

    fn send(&mut self, header: &Header, payload: &[u8]) -> Result<bool> {
        self.get(|slot| &slot.sender)?.map_or(Ok(false), |sender| sender.send(header, payload))
    }

    fn leases(&self) -> Option<Leases> {
        self.inner.as_ref()?.leases()
    }
}

impl Receiver for Half<dyn Receiver> {
    fn poll(&mut self) -> Result<bool> {
        self.get(|slot| &slot.receiver)?.map_or(Ok(false), Receiver::poll)
    }

    fn frame(&self) -> Frame<'_> {
        self.inner.as_ref().expect("a frame is polled before it is read").frame()
    }

    fn release(&mut self) {
        self.inner.iter_mut().for_each(|receiver| receiver.release());
    }

    fn leases(&self) -> Option<Leases> {
        self.inner.as_ref()?.leases()
    }
}
