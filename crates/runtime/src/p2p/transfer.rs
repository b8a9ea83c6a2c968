//! One send or one receive, from its call to its last byte.

use allfold_device::{Area, Operand, Queue, Span};
use allfold_transport::{
    TransportErrorKind,
    mux::{Endpoint, PeerLink},
};

use super::{
    header::{
        CLEAR_TO_SEND, CREDIT, Contents, DATA, EAGER, EAGER_BYTES, EAGER_CREDIT, MESSAGE_COST, MessageHeader,
        NAMES, REQUEST_TO_SEND,
    },
    ipc::IpcTransfer,
    matcher::{Arrival, Event, TagMatcher, Wait},
};
use crate::{
    frames::{LEAST_IPC_BYTES, Outbox, frame_len, lock, memory, send_bytes},
    names::{self, Names, PeerLabel},
    outcome::{Fault, Progress},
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
    Receiving,
    /// A send or a receive whose bytes go from device to device.
    Ipc,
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
    pub bytes_moved: usize,
    stage: Stage,
    endpoint: Option<Endpoint>,
    arrival: Option<Arrival>,
    outbox: Outbox,
    ipc: Option<Box<IpcTransfer>>,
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
            ipc: None,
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

    /// Whether the transfer can go on only if its peer makes or continues a call.
    pub fn awaits_peer(&self) -> bool {
        !matches!(self.stage, Stage::Matched | Stage::Receiving | Stage::Ipc | Stage::Done)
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
                Stage::Matched => self.collect(matcher, names, queue)?,
                Stage::Done => break,
                _ => self.with_link(matcher, |this, link| this.advance(matcher, link, names, queue))?,
            }
            if self.stage == before {
                break;
            }
            self.advanced = true;
        }
        self.device_busy |= !queue.is_finished()?;
        Ok(if self.stage == Stage::Done && !self.device_busy {
            Progress::Finished
        } else if self.advanced {
            Progress::Advanced
        } else if self.device_busy {
            Progress::Busy
        } else {
            Progress::Stalled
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
            self.announce(matcher, link, names, queue)?;
        }
        match self.stage {
            Stage::Requested => self.await_reply(matcher, link, queue)?,
            Stage::Sending(kind, id) => self.send_frames(matcher, link, queue, self.header(kind, id))?,
            Stage::Clearing(id) => {
                let clear =
                    MessageHeader { kind: CLEAR_TO_SEND, id, tag: self.id, ..MessageHeader::default() };
                if link.try_send(clear.info(), &[])? {
                    self.stage = Stage::Receiving;
                } else {
                    self.stall(matcher, link, Wait::Room)?;
                }
            }
            Stage::Receiving => self.receive_frames(matcher, link, queue)?,
            Stage::Ipc => {
                let ipc = self.ipc.as_mut().expect("the stage has one");
                if ipc.poll(matcher, link, queue, (&mut self.advanced, &mut self.device_busy))? {
                    (self.stage, self.bytes_moved) = (Stage::Done, self.bytes());
                }
            }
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

    fn announce(
        &mut self,
        matcher: &TagMatcher,
        link: &mut PeerLink,
        names: &Names,
        queue: &mut dyn Queue,
    ) -> Result<(), Fault> {
        // Holding the link keeps other sends to this peer out, while the matcher is unlocked.
        let (peer, names, mut state) = (link.peer(), names.encode(), matcher.lock());
        if state.peer(peer).names_sent != names {
            let others_are_leaving = state.peer(peer).leaving > 0;
            drop(state);
            let header = MessageHeader { kind: NAMES, ..MessageHeader::default() };
            if others_are_leaving {
                return self.stall(matcher, link, Wait::Names);
            } else if !link.try_send(header.info(), &names[..names.len().min(link.max_payload())])? {
                return self.stall(matcher, link, Wait::Room);
            }
            state = matcher.lock();
            state.peer(peer).names_sent = names;
        }
        let cost = self.bytes() as u64 + MESSAGE_COST;
        let is_small = self.bytes() <= EAGER_BYTES.min(link.max_payload());
        if is_small && state.peer(peer).spent + cost > EAGER_CREDIT {
            drop(state);
            matcher.drain(link, &mut self.advanced)?;
            state = matcher.lock();
        }
        let receiver = state.peer(peer);
        if is_small && receiver.spent + cost <= EAGER_CREDIT {
            (receiver.spent, receiver.leaving) = (receiver.spent + cost, receiver.leaving + 1);
            self.stage = Stage::Sending(EAGER, self.id);
            return Ok(());
        }
        drop(state);
        let handle = self.pool(link, queue).map(|(_, handle)| handle);
        if !link.try_send(self.header(REQUEST_TO_SEND, self.id).info(), handle.unwrap_or_default())? {
            return self.stall(matcher, link, Wait::Room);
        }
        matcher.lock().announced(self.id, peer, self.tag);
        self.stage = Stage::Requested;
        Ok(())
    }

    /// The pool through which a send could go from device to device, with its IPC handle.
    fn pool<'a>(&self, link: &PeerLink, queue: &'a mut dyn Queue) -> Option<(Span, &'a [u8])> {
        let device = queue.sharing().filter(|_| self.bytes() >= LEAST_IPC_BYTES)?;
        device.export().filter(|(_, handle)| handle.len() <= link.max_payload())
    }

    fn start_ipc(&mut self, pool: Span, peer_id: u64) {
        let element_bytes = self.contents.element_bytes.into();
        let ipc = IpcTransfer::new(pool, self.is_send, (self.id, peer_id), self.bytes(), element_bytes);
        (self.stage, self.ipc) = (Stage::Ipc, Some(Box::new(ipc)));
    }

    fn await_reply(
        &mut self,
        matcher: &TagMatcher,
        link: &mut PeerLink,
        queue: &mut dyn Queue,
    ) -> Result<(), Fault> {
        matcher.drain(link, &mut self.advanced)?;
        let event = matcher.lock().take_event(self.id);
        match event {
            Some(Event::Reply(reply)) if reply.kind == CLEAR_TO_SEND => {
                self.stage = Stage::Sending(DATA, reply.tag)
            }
            Some(Event::Reply(reply)) => {
                let (pool, _) = self.pool(link, queue).ok_or(Fault::Malformed(link.peer()))?;
                self.start_ipc(pool, reply.tag);
            }
            _ => self.wait = Some(Wait::Frame(self.peer)),
        }
        Ok(())
    }

    fn send_frames(
        &mut self,
        matcher: &TagMatcher,
        link: &mut PeerLink,
        queue: &mut dyn Queue,
        header: MessageHeader,
    ) -> Result<(), Fault> {
        let (info, bytes) = (header.info(), self.bytes());
        let mut is_full = bytes == 0 && !link.try_send(info, &[])?;
        let pause = bytes.min(self.bytes_moved + BYTES_PER_POLL);
        while self.bytes_moved < pause && !self.outbox.is_full() && !is_full {
            let len = frame_len(link, bytes - self.bytes_moved, self.contents.element_bytes.into())?;
            let span = Span { area: Area::Input, offset: self.bytes_moved, len };
            if queue.is_staged() {
                self.outbox.push(queue, Some(span))?;
            } else {
                is_full = !send_bytes(link, info, memory(queue, span)?)?;
            }
            if !is_full {
                self.bytes_moved += len;
                self.advanced = true;
            }
        }
        while self.outbox.deliver(link, queue, info, &mut self.device_busy)? {
            self.advanced = true;
        }
        if is_full || !self.outbox.is_empty() {
            return self.stall(matcher, link, Wait::Room);
        } else if self.bytes_moved < bytes {
            return matcher.drain(link, &mut self.advanced).map(drop);
        }
        if header.kind == EAGER {
            let mut state = matcher.lock();
            state.peer(link.peer()).leaving -= 1;
            state.announced(self.id, link.peer(), self.tag);
        }
        self.stage = Stage::Done;
        Ok(())
    }

    fn await_match(&mut self, matcher: &TagMatcher, members: &[usize]) -> Result<(), TransferFault> {
        let drained = match self.peer {
            Some(_) => {
                self.with_link(matcher, |this, link| matcher.drain(link, &mut this.advanced).map(drop))
            }
            None => self.drain_all(matcher, members),
        };
        // A message that has come is good, whatever happened to its link afterwards.
        match matcher.lock().take_event(self.id) {
            Some(Event::Matched(arrival)) => (self.stage, self.arrival) = (Stage::Matched, Some(arrival)),
            Some(Event::Cancelled) => return Err(TransferFault::Cancelled),
            _ => self.wait = drained.map(|()| Some(Wait::Frame(self.peer)))?,
        }
        Ok(())
    }

    fn drain_all(&mut self, matcher: &TagMatcher, members: &[usize]) -> Result<(), Fault> {
        let mut outcome = Ok(());
        for &peer in members.iter().filter(|&&peer| matcher.stream.may_hear_from(peer)) {
            match lock(&matcher.stream.to(peer))
                .and_then(|mut link| matcher.drain(&mut link, &mut self.advanced))
            {
                Err(Fault::Transport(error)) if matches!(error.kind(), TransportErrorKind::Left(_)) => {}
                Err(fault) => outcome = Err(fault),
                Ok(_) => {}
            }
        }
        outcome
    }

    fn collect(
        &mut self,
        matcher: &TagMatcher,
        names: &Names,
        queue: &mut dyn Queue,
    ) -> Result<(), TransferFault> {
        if !queue.has_room()? {
            self.device_busy = true;
            return Ok(());
        }
        let Arrival { peer, header, payload, names: their_names } =
            self.arrival.take().expect("the stage has one");
        self.peer = Some(peer);
        let their_names = their_names.as_deref().unwrap_or_default();
        let their_label = names::decode(their_names).0;
        if header.contents() != self.contents || their_label.hash != names.label_hash() {
            return Err(TransferFault::Contents(peer, header.contents(), their_label));
        }
        if !their_names.is_empty() {
            names.compare_types(peer, their_names);
        }
        if header.kind == REQUEST_TO_SEND {
            match queue.sharing().and_then(|device| device.import(&payload)) {
                Some(pool) => self.start_ipc(pool, header.id),
                None => self.stage = Stage::Clearing(header.id),
            }
            return Ok(());
        }
        if payload.len() != self.bytes() {
            return Err(Fault::Malformed(peer).into());
        }
        self.store(queue, &payload)?;
        self.stage = Stage::Done;

        let mut state = matcher.lock();
        state.recycle(payload);
        let sender = state.peer(peer);
        sender.owed += self.bytes() as u64 + MESSAGE_COST;
        if sender.owed >= EAGER_CREDIT / 4 {
            let credit = MessageHeader {
                kind: CREDIT,
                count: std::mem::take(&mut sender.owed),
                ..MessageHeader::default()
            };
            drop(state);
            // If credit cannot go now, the peer only uses requests to send for a while.
            let sent =
                lock(&matcher.stream.to(peer)).and_then(|mut link| Ok(link.try_send(credit.info(), &[])?));
            if !matches!(sent, Ok(true)) {
                matcher.lock().peer(peer).owed += credit.count;
            }
        }
        Ok(())
    }

    fn receive_frames(
        &mut self,
        matcher: &TagMatcher,
        link: &mut PeerLink,
        queue: &mut dyn Queue,
    ) -> Result<(), Fault> {
        let pause = self.bytes_moved + BYTES_PER_POLL;
        // An empty message has one frame too, so that its receiver cannot leave before its sender is done.
        while self.stage != Stage::Done && self.bytes_moved < pause {
            if matcher.drain(link, &mut self.advanced)? != Some(self.id) {
                self.wait = Some(Wait::Frame(self.peer));
                return Ok(());
            }
            if !queue.has_room()? {
                self.device_busy = true;
                return Ok(());
            }
            let (payload, element_bytes) = (link.payload(), self.contents.element_bytes.into());
            let len = payload.len();
            if len > self.bytes() - self.bytes_moved || !len.is_multiple_of(element_bytes) {
                return Err(Fault::Malformed(link.peer()));
            }
            self.store(queue, payload)?;
            link.release(len);
            self.advanced = true;
            if self.bytes_moved == self.bytes() {
                self.stage = Stage::Done;
            }
        }
        Ok(())
    }

    fn store(&mut self, queue: &mut dyn Queue, payload: &[u8]) -> Result<(), Fault> {
        if !payload.is_empty() {
            let to = Span { area: Area::Output(0), offset: self.bytes_moved, len: payload.len() };
            queue.copy(to, Operand::Remote(payload))?;
        }
        self.bytes_moved += payload.len();
        Ok(())
    }
}
