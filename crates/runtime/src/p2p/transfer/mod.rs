//! One send or one receive, from its call to its last byte.

mod receive;
mod send;

use allfold_device::{Export, Queue, Route};
use allfold_transport::mux::{Endpoint, PeerLink};

use super::{
    header::{Contents, MessageHeader},
    matcher::{Arrival, TagMatcher, Wait},
};
use crate::{
    frames::{Outbox, lock},
    names::{Names, PeerLabel},
    outcome::{Counters, Fault, Progress},
    references::{Borrower, LEAST_SHARED_BYTES, Lender},
};

/// Between two polls the deadline is checked, and other calls get to run.
const BYTES_PER_POLL: usize = 4 << 20;

/// Why a transfer cannot go on.
pub(crate) enum TransferFault {
    /// The matching message from this rank of the world holds something else, or has another label.
    Contents(usize, Contents, PeerLabel),
    Cancelled,
    /// A link or the device failed.
    Fault(Fault),
}

impl<E: Into<Fault>> From<E> for TransferFault {
    fn from(fault: E) -> Self {
        Self::Fault(fault.into())
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    New,
    /// A send behind an unannounced one with its peer and tag.
    Queued,
    /// A send that its peer has not heard of.
    Unannounced,
    /// A send that waits for its receive.
    Requested,
    /// A send whose bytes go out in frames of this kind, with this id.
    Sending(u8, u64),
    /// A receive that waits for a message.
    Posted,
    /// A receive that has its message, and waits for room on the device.
    Matched,
    /// A receive that has yet to clear the send with this id.
    Clearing(u64),
    /// A receive whose bytes come from the send with this id.
    Receiving(u64),
    /// A send whose references have all gone, until they are released.
    Lent,
    /// Only the device may still be at work.
    Done,
}

/// A send of a queue's input, or a receive into its output.
pub(crate) struct Transfer {
    pub is_send: bool,
    /// A rank of the world; `None` until a receive from any rank has its message.
    pub peer: Option<usize>,
    pub tag: u64,
    pub contents: Contents,
    pub id: u64,
    bytes_moved: usize,
    route: Route,
    stage: Stage,
    endpoint: Option<Endpoint>,
    arrival: Option<Arrival>,
    outbox: Outbox,
    export: Option<Box<Export>>,
    lender: Option<Box<Lender>>,
    borrower: Option<Box<Borrower>>,
    /// What the matcher has been told that this waits for.
    known_wait: Option<Wait>,
    /// What the last poll found.
    wait: Option<Wait>,
    advanced: bool,
    device_busy: bool,
}

impl Transfer {
    /// Its first poll posts it, after all earlier ones.
    #[inline]
    pub fn new(is_send: bool, peer: Option<usize>, tag: u64, contents: Contents) -> Self {
        Self {
            is_send,
            peer,
            tag,
            contents,
            id: 0,
            bytes_moved: 0,
            stage: Stage::New,
            endpoint: None,
            arrival: None,
            outbox: Outbox::default(),
            export: None,
            lender: None,
            borrower: None,
            route: Route::Link,
            known_wait: None,
            wait: None,
            advanced: false,
            device_busy: false,
        }
    }

    /// Whether only its device may still be at work.
    pub fn is_done(&self) -> bool {
        self.stage == Stage::Done
    }

    /// What a finished transfer on `queue` did.
    #[inline]
    pub fn counters(&self, queue: &dyn Queue) -> Counters {
        let (bytes, least) =
            (self.bytes_moved as u64, if queue.is_staged() { Route::Staged } else { Route::Link });
        let (bytes_sent, bytes_received) = if self.is_send { (bytes, 0) } else { (0, bytes) };
        Counters { bytes_sent, bytes_received, route: self.route.max(least), ..Counters::default() }
    }

    /// The count of the message that has matched a receive of any count, if it has the right type.
    pub fn probed_count(&self) -> Option<u64> {
        let sent = self.arrival.as_ref()?.header.contents();
        (self.contents == Contents { count: Contents::ANY_COUNT, ..sent }).then_some(sent.count)
    }

    /// Whether the transfer can go on only if its peer makes or continues a call.
    pub fn awaits_peer(&self) -> bool {
        !matches!(self.stage, Stage::Matched | Stage::Receiving(_) | Stage::Lent | Stage::Done)
    }

    /// Does what can be done without waiting. A receive from any rank listens to `members`.
    pub fn poll(
        &mut self,
        matcher: &TagMatcher,
        members: &[usize],
        names: &Names,
        queue: &mut dyn Queue,
    ) -> Result<Progress, TransferFault> {
        (self.advanced, self.device_busy) = (false, false);
        loop {
            let before = self.stage;
            self.wait = None;
            match self.stage {
                Stage::New => self.post(matcher),
                Stage::Queued if matcher.lock().take_event(self.id).is_some() => {
                    self.stage = Stage::Unannounced
                }
                Stage::Queued => self.wait = Some(Wait::Next),
                Stage::Posted => self.await_match(matcher, members)?,
                Stage::Matched if self.probed_count().is_some() => return Ok(Progress::Finished),
                Stage::Matched => self.collect(matcher, names, queue)?,
                Stage::Done => break,
                _ => self.with_link(matcher, |this, link| this.advance(matcher, link, names, queue))?,
            }
            if self.stage == before {
                break;
            } else if self.stage == Stage::Unannounced && self.bytes() >= LEAST_SHARED_BYTES {
                self.export(queue);
            }
            self.advanced = true;
        }
        self.device_busy |= !queue.is_finished()?;
        Ok(if self.stage == Stage::Done && !self.device_busy {
            Progress::Finished
        } else {
            Progress::unfinished(self.advanced, self.device_busy)
        })
    }

    /// After a poll, tells whether the transfer needs no more until the matcher wakes it.
    pub fn park(&mut self, matcher: &TagMatcher) -> bool {
        let wait = self.wait.filter(|_| !self.device_busy);
        let known = std::mem::replace(&mut self.known_wait, wait);
        wait.or(known).is_some() && matcher.lock().set_wait(self.id, known, wait)
    }

    fn post(&mut self, matcher: &TagMatcher) {
        let mut state = matcher.lock();
        self.stage = match self.peer.filter(|_| self.is_send) {
            Some(peer) if state.post_send(self.id, peer, self.tag) => Stage::Unannounced,
            Some(_) => Stage::Queued,
            None => {
                self.arrival = state.post_receive(self.id, self.peer, self.tag);
                if self.arrival.is_some() { Stage::Matched } else { Stage::Posted }
            }
        };
    }

    /// Runs `body` with the link to the peer, which is known.
    #[inline]
    fn with_link(
        &mut self,
        matcher: &TagMatcher,
        body: impl FnOnce(&mut Self, &mut PeerLink) -> Result<(), Fault>,
    ) -> Result<(), Fault> {
        let endpoint =
            self.endpoint.take().unwrap_or_else(|| matcher.stream.to(self.peer.expect("the peer is known")));
        let outcome = lock(&endpoint).and_then(|mut link| body(self, &mut link));
        self.endpoint = Some(endpoint);
        outcome
    }

    fn advance(
        &mut self,
        matcher: &TagMatcher,
        link: &mut PeerLink,
        names: &Names,
        queue: &mut dyn Queue,
    ) -> Result<(), Fault> {
        if self.stage == Stage::Unannounced {
            self.announce(matcher, link, names)?;
        }
        match self.stage {
            Stage::Requested | Stage::Lent => self.await_reply(matcher, link)?,
            Stage::Sending(kind, id) => self.send_frames(matcher, link, queue, self.header(kind, id))?,
            Stage::Clearing(id) => self.clear(matcher, link, queue, id)?,
            Stage::Receiving(id) => self.receive_frames(matcher, link, queue, id)?,
            _ => {}
        }
        Ok(())
    }

    fn bytes(&self) -> usize {
        self.contents.count as usize * usize::from(self.contents.element_bytes)
    }

    fn header(&self, kind: u8, id: u64) -> MessageHeader {
        let Contents { element, element_bytes, count } = self.contents;
        MessageHeader { kind, element, element_bytes, id, tag: self.tag, count }
    }

    /// Reads from a peer that cannot be sent to, since it may be waiting for just that.
    fn stall(
        &mut self,
        matcher: &TagMatcher,
        link: &mut PeerLink,
        wait: fn(usize) -> Wait,
    ) -> Result<(), Fault> {
        self.wait = Some(wait(link.peer()));
        matcher.drain(link, &mut self.advanced).map(drop)
    }
}
