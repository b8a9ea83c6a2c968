//! One send or one receive, from its call to its last byte.

use allfold_device::{Area, Operand, Queue, Span};
use allfold_transport::{TransportErrorKind, mux::Mux};

use super::{
    CLEAR_TO_SEND, DATA, EAGER, EAGER_BYTES, EAGER_CREDIT, MESSAGE_COST, MessageHeader, NAMES, PIECES_READ,
    REQUEST_TO_SEND, TagMatcher, ipc::IpcTransfer,
};
use crate::executor::{Fault, IpcExecutor, Names, Outbox, PeerLabel, Progress, memory, names};

/// Between two polls the deadline is checked, and other calls get their turn.
const BYTES_PER_POLL: usize = 4 << 20;

/// What a message holds. Its sender and its receiver must agree on it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Contents {
    /// The caller's code for the element type.
    pub element: u8,
    /// The size of an element.
    pub element_bytes: u16,
    /// The number of elements.
    pub count: u64,
}

/// Why a transfer cannot go on.
#[derive(Debug)]
pub enum TransferFault {
    /// The matching message from this rank of the world holds something else, or has another label.
    Contents(usize, Contents, PeerLabel),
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
    /// A send that its peer has not heard of.
    Unannounced,
    /// A send that waits for its receive.
    Requested,
    /// A send whose bytes go out in frames of this kind.
    Sending(u8),
    /// A receive that waits for a message.
    Posted,
    /// A receive that has yet to clear the send with this id.
    Clearing(u64),
    /// A receive that takes the frames with this id.
    Receiving(u64),
    /// A send or a receive whose bytes go from device to device.
    Ipc,
    /// Only the device may still be at work.
    Done,
}

/// A send of a queue's input, or a receive into its output. Peers are ranks of the world.
pub struct Transfer {
    id: u64,
    peer: Option<usize>,
    tag: u64,
    contents: Contents,
    stage: Stage,
    bytes_moved: usize,
    outbox: Outbox,
    /// From the request to send on, if the message may go from device to device.
    ipc: Option<IpcTransfer>,
    advanced: bool,
    device_busy: bool,
}

impl Transfer {
    /// Posts a send, after all earlier ones to `peer` with `tag`.
    pub fn send(matcher: &mut TagMatcher, id: u64, peer: usize, tag: u64, contents: Contents) -> Self {
        matcher.post_send(id, peer, tag);
        Self::new(id, Some(peer), tag, contents, Stage::Unannounced)
    }

    /// Posts a receive from `peer`, or from any, after all earlier ones.
    pub fn receive(
        matcher: &mut TagMatcher,
        id: u64,
        peer: Option<usize>,
        tag: u64,
        contents: Contents,
    ) -> Self {
        matcher.post_receive(id, peer, tag);
        Self::new(id, peer, tag, contents, Stage::Posted)
    }

    fn new(id: u64, peer: Option<usize>, tag: u64, contents: Contents, stage: Stage) -> Self {
        Self {
            id,
            peer,
            tag,
            contents,
            stage,
            bytes_moved: 0,
            outbox: Outbox::default(),
            ipc: None,
            advanced: false,
            device_busy: false,
        }
    }

    /// The other rank, once it is known.
    pub fn peer(&self) -> Option<usize> {
        self.peer
    }

    /// The bytes that have been sent or received.
    pub fn bytes_moved(&self) -> usize {
        self.bytes_moved
    }

    /// Whether the transfer can go on only if its peer makes or continues a call.
    pub fn awaits_peer(&self) -> bool {
        !matches!(self.stage, Stage::Receiving(_) | Stage::Ipc | Stage::Done)
    }

    /// Does what can be done without waiting. A receive from any rank listens to `members`.
    pub fn poll(
        &mut self,
        matcher: &mut TagMatcher,
        members: &[usize],
        names: &Names,
        mux: &mut Mux,
        queue: &mut dyn Queue,
    ) -> Result<Progress, TransferFault> {
        (self.advanced, self.device_busy) = (false, false);
        loop {
            let before = self.stage;
            match (self.stage, self.peer) {
                (Stage::Posted, _) => self.collect(matcher, members, names, mux, queue)?,
                (Stage::Done, _) | (_, None) => {}
                (Stage::Unannounced, Some(peer)) => self.announce(matcher, names, mux, queue, peer)?,
                (Stage::Requested, Some(peer)) => {
                    matcher.sort(mux, peer, &mut self.advanced)?;
                    if matcher.cleared.remove(&self.id) {
                        self.stage = Stage::Sending(DATA);
                    } else if self.ipc.is_some() && matcher.pieces.contains_key(&(peer, self.id, PIECES_READ))
                    {
                        self.stage = Stage::Ipc;
                    }
                }
                (Stage::Ipc, _) => {
                    let ipc = self.ipc.as_mut().expect("the stage has one");
                    if ipc.poll(matcher, mux, queue, (&mut self.advanced, &mut self.device_busy))? {
                        (self.stage, self.bytes_moved) = (Stage::Done, self.bytes());
                    }
                }
                (Stage::Sending(kind), Some(peer)) => self.send_frames(matcher, mux, queue, peer, kind)?,
                (Stage::Clearing(id), Some(peer)) => {
                    let accept = MessageHeader { kind: CLEAR_TO_SEND, id, ..MessageHeader::default() };
                    if mux.try_send(matcher.stream, peer, accept.info(), &[])? {
                        self.stage = Stage::Receiving(id);
                    } else {
                        self.unblock(matcher, mux, peer)?;
                    }
                }
                (Stage::Receiving(id), Some(peer)) => self.receive_frames(matcher, mux, queue, peer, id)?,
            }
            if self.stage == before {
                break;
            }
            self.advanced = true;
        }
        let idle = queue.is_finished()?;
        Ok(if self.stage == Stage::Done && idle {
            Progress::Finished
        } else if self.advanced {
            Progress::Advanced
        } else if self.device_busy || !idle {
            Progress::DeviceBusy
        } else {
            Progress::Stalled
        })
    }

    fn bytes(&self) -> usize {
        self.contents.count as usize * usize::from(self.contents.element_bytes)
    }

    fn header(&self, kind: u8) -> MessageHeader {
        let Contents { element, element_bytes, count } = self.contents;
        MessageHeader { kind, element, element_bytes, id: self.id, tag: self.tag, count }
    }

    /// Reads from a peer whose link is full, since it may be waiting for just that.
    fn unblock(&mut self, matcher: &mut TagMatcher, mux: &mut Mux, peer: usize) -> Result<(), Fault> {
        matcher.sort(mux, peer, &mut self.advanced).map(drop)
    }

    fn announce(
        &mut self,
        matcher: &mut TagMatcher,
        names: &Names,
        mux: &mut Mux,
        queue: &mut dyn Queue,
        peer: usize,
    ) -> Result<(), Fault> {
        let first_with_tag = matcher.peer_state(peer).unannounced.iter().find(|(_, tag)| *tag == self.tag);
        if first_with_tag.is_some_and(|(id, _)| *id != self.id) {
            return Ok(());
        }
        let (names, stream, peer_state) = (names.encode(), matcher.stream, matcher.peer_state(peer));
        if peer_state.names_sent != names {
            let (header, len) = (
                MessageHeader { kind: NAMES, ..MessageHeader::default() },
                names.len().min(mux.max_payload(peer)?),
            );
            if peer_state.leaving > 0 || !mux.try_send(stream, peer, header.info(), &names[..len])? {
                return self.unblock(matcher, mux, peer);
            }
            peer_state.names_sent = names;
        }
        let cost = self.bytes() as u64 + MESSAGE_COST;
        let is_small = self.bytes() <= EAGER_BYTES.min(mux.max_payload(peer)?);
        if is_small && matcher.peer_state(peer).spent + cost > EAGER_CREDIT {
            matcher.sort(mux, peer, &mut self.advanced)?;
        }
        if is_small && matcher.peer_state(peer).spent + cost <= EAGER_CREDIT {
            matcher.peer_state(peer).spent += cost;
            matcher.peer_state(peer).leaving += 1;
            self.stage = Stage::Sending(EAGER);
        } else if self.request_to_send(matcher, mux, queue, peer)? {
            self.announced(matcher, peer);
            self.stage = Stage::Requested;
        } else {
            self.unblock(matcher, mux, peer)?;
        }
        Ok(())
    }

    /// Sends the request to send, with any IPC handle, and tells whether there was room.
    fn request_to_send(
        &mut self,
        matcher: &TagMatcher,
        mux: &mut Mux,
        queue: &mut dyn Queue,
        peer: usize,
    ) -> Result<bool, Fault> {
        let (is_long, limit) = (self.bytes() >= IpcExecutor::LEAST_CALL_BYTES, mux.max_payload(peer)?);
        let export = queue.sharing().filter(|_| is_long).and_then(|device| device.export());
        let (pool, handle) = export.filter(|(_, handle)| handle.len() <= limit).unzip();
        self.ipc = pool.map(|pool| self.ipc_through(pool, true, (peer, self.id)));
        Ok(mux.try_send(
            matcher.stream,
            peer,
            self.header(REQUEST_TO_SEND).info(),
            handle.unwrap_or_default(),
        )?)
    }

    fn ipc_through(&self, pool: Span, is_send: bool, message: (usize, u64)) -> IpcTransfer {
        IpcTransfer::new(pool, is_send, message, self.bytes(), self.contents.element_bytes.into())
    }

    fn announced(&self, matcher: &mut TagMatcher, peer: usize) {
        let peer_state = matcher.peer_state(peer);
        if let Some(at) = peer_state.unannounced.iter().position(|(id, _)| *id == self.id) {
            peer_state.unannounced.remove(at);
        }
        peer_state.messages_sent += 1;
    }

    fn send_frames(
        &mut self,
        matcher: &mut TagMatcher,
        mux: &mut Mux,
        queue: &mut dyn Queue,
        peer: usize,
        kind: u8,
    ) -> Result<(), Fault> {
        let (info, bytes) = (self.header(kind).info(), self.bytes());
        let mut blocked = bytes == 0 && !mux.try_send(matcher.stream, peer, info, &[])?;
        let pause = bytes.min(self.bytes_moved + BYTES_PER_POLL);
        while self.bytes_moved < pause && !self.outbox.is_full() && !blocked {
            let len =
                Outbox::frame_len(mux, peer, bytes - self.bytes_moved, self.contents.element_bytes.into())?;
            let span = Span { area: Area::Input, offset: self.bytes_moved, len };
            if queue.is_staged() {
                self.outbox.push(queue, Some(span))?;
            } else {
                blocked =
                    !crate::executor::send_bytes(mux, matcher.stream, peer, info, memory(queue, span)?)?;
            }
            if !blocked {
                self.bytes_moved += len;
                self.advanced = true;
            }
        }
        while self.outbox.deliver(mux, queue, (matcher.stream, peer), info, &mut self.device_busy)? {
            self.advanced = true;
        }
        if blocked || self.bytes_moved < bytes || !self.outbox.is_empty() {
            return self.unblock(matcher, mux, peer);
        }
        if kind == EAGER {
            matcher.peer_state(peer).leaving -= 1;
            self.announced(matcher, peer);
        }
        self.stage = Stage::Done;
        Ok(())
    }

    fn collect(
        &mut self,
        matcher: &mut TagMatcher,
        members: &[usize],
        names: &Names,
        mux: &mut Mux,
        queue: &mut dyn Queue,
    ) -> Result<(), TransferFault> {
        // Starting elsewhere each time keeps a busy rank from starving the others.
        let senders = if self.peer.is_some() { self.peer.as_slice() } else { members };
        let (before, after) = senders.split_at(self.id as usize % senders.len());
        for &peer in after.iter().chain(before) {
            if matcher.matched.contains_key(&self.id) {
                break;
            }
            match matcher.sort(mux, peer, &mut self.advanced) {
                Ok(_) => {}
                Err(Fault::Transport(error))
                    if matches!(error.kind(), TransportErrorKind::Left(_))
                        && (self.peer.is_none() || matcher.matched.contains_key(&self.id)) => {}
                Err(fault) => return Err(fault.into()),
            }
        }
        if matcher.matched.contains_key(&self.id) && !queue.has_room()? {
            self.device_busy = true;
            return Ok(());
        }
        let Some(arrival) = matcher.matched.remove(&self.id) else { return Ok(()) };
        self.peer = Some(arrival.peer);
        let their_names = arrival.names.as_deref().unwrap_or_default();
        let their_label = names::decode(their_names).0;
        if arrival.header.contents() != self.contents || their_label.hash != names.label_hash() {
            return Err(TransferFault::Contents(arrival.peer, arrival.header.contents(), their_label));
        }
        if !their_names.is_empty() {
            names.compare_types(arrival.peer, their_names);
        }
        if arrival.header.kind == REQUEST_TO_SEND {
            let pool = queue.sharing().and_then(|device| device.import(&arrival.payload));
            self.ipc = pool.map(|pool| self.ipc_through(pool, false, (arrival.peer, arrival.header.id)));
            self.stage = if pool.is_some() { Stage::Ipc } else { Stage::Clearing(arrival.header.id) };
            return Ok(());
        }
        if arrival.payload.len() != self.bytes() {
            return Err(Fault::Malformed(arrival.peer).into());
        }
        self.store(queue, &arrival.payload)?;
        matcher.settle(mux, arrival);
        self.stage = Stage::Done;
        Ok(())
    }

    fn receive_frames(
        &mut self,
        matcher: &mut TagMatcher,
        mux: &mut Mux,
        queue: &mut dyn Queue,
        peer: usize,
        id: u64,
    ) -> Result<(), Fault> {
        let pause = self.bytes_moved + BYTES_PER_POLL;
        // An empty message has one frame too, so that its receiver cannot leave before its sender is done.
        while self.stage != Stage::Done && self.bytes_moved < pause {
            if matcher.sort(mux, peer, &mut self.advanced)? != Some(id) {
                return Ok(());
            }
            if !queue.has_room()? {
                self.device_busy = true;
                return Ok(());
            }
            let payload = mux.inbox().payload(matcher.stream, peer);
            let len = payload.len();
            if len > self.bytes() - self.bytes_moved
                || !len.is_multiple_of(self.contents.element_bytes.into())
            {
                return Err(Fault::Malformed(peer));
            }
            self.store(queue, payload)?;
            mux.release(matcher.stream, peer, len);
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
