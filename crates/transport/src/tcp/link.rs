//! The two halves of the link: each frame is one record on the connection.

use std::sync::Arc;

use super::{inbox::Inbox, stream::Stream};
use crate::{
    Frame, Header, Link, Receiver, Result, Sender, TransportErrorKind,
    record::{self, Draft},
};

/// Below this, a copy is cheaper than a write from two places.
const MIN_GATHERED: usize = 2 << 10;

pub(super) fn open(stream: Arc<Stream>, max_payload: usize) -> Link {
    let sender = TcpSender { stream: stream.clone(), draft: Draft::default() };
    let receiver = TcpReceiver { stream, inbox: Inbox::new(max_payload) };
    Link { sends_in_place: true, ..Link::new(sender, receiver, max_payload) }
}

struct TcpSender {
    stream: Arc<Stream>,
    draft: Draft,
}

impl Sender for TcpSender {
    fn reserve(&mut self, len: usize) -> Result<Option<&mut [u8]>> {
        match self.stream.fate.get() {
            Some(fate) => Err(fate.clone()),
            None => Ok((!self.stream.is_full()).then(|| self.draft.payload(len))),
        }
    }

    fn commit(&mut self, header: &Header) -> Result<()> {
        self.draft.seal(header);
        self.stream.send(&mut self.draft)
    }

    fn send(&mut self, header: &Header, payload: &[u8]) -> Result<bool> {
        let Some(slot) = self.reserve(payload.len())? else { return Ok(false) };
        if payload.len() < MIN_GATHERED {
            slot.copy_from_slice(payload);
            self.commit(header)?;
        } else {
            self.stream.send_parts(&record::head(header, payload.len()), payload)?;
        }
        Ok(true)
    }
}

struct TcpReceiver {
    stream: Arc<Stream>,
    inbox: Inbox,
}

impl Receiver for TcpReceiver {
    fn poll(&mut self) -> Result<bool> {
        let fate = self.stream.fate.get();
        if let Some(lost) = fate.filter(|fate| !matches!(fate.kind(), TransportErrorKind::Left(_))) {
            return Err(lost.clone());
        }
        loop {
            match self.inbox.has_frame() {
                Ok(true) => return Ok(true),
                Ok(false) => {}
                Err(error) => {
                    self.stream.reject(error.to_string());
                    return fate.map_or(Ok(false), |left| Err(left.clone()));
                }
            }
            match self.stream.receive(self.inbox.room())? {
                0 => return Ok(false),
                count => self.inbox.fill(count),
            }
        }
    }

    fn frame(&self) -> Frame<'_> {
        self.inbox.frame()
    }

    fn release(&mut self) {
        self.inbox.release();
    }
}
