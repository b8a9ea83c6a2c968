//! Many streams over one link to each peer.
//!
//! A frame that is wanted is read where the link put it. One that stands in the way of another
//! stream is set aside, so that one group's unread messages never block another's. Credit bounds
//! what can be set aside: a stream has at most the link's window on the way to a peer.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
};

use bytemuck::{Pod, Zeroable};

use crate::{Header, Link, MemoryTransport, Receiver, Result, Sender, Transport};

/// The part of a header that a stream's user fills in. It is never all zeros.
pub type FrameInfo = [u32; 7];

/// The info of a frame that only returns credit.
const CREDIT_ONLY: FrameInfo = [0; 7];

/// What a frame costs beyond its payload, so that empty frames are bounded too.
const FRAME_COST: u32 = 64;

/// How many closed streams are remembered, so that their late frames are dropped and not kept.
const CLOSED_STREAMS: usize = 1024;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Envelope {
    stream: u64,
    /// The cost of all that the sender has consumed on this stream, wrapping.
    consumed: u32,
    info: FrameInfo,
}

/// Word by word, because the first nearly always decides.
#[inline]
fn is_credit_only(info: &FrameInfo) -> bool {
    info.iter().all(|&word| word == 0)
}

/// An ordered stream of frames to and from every peer.
#[derive(Clone, Copy, Debug)]
pub struct Stream {
    id: u64,
    slot: usize,
}

/// One stream's traffic with one peer. Costs wrap.
#[derive(Default)]
struct Flow {
    sent: u32,
    acknowledged: u32,
    consumed: u32,
    reported: u32,
    set_aside: VecDeque<(FrameInfo, Vec<u8>)>,
}

#[derive(Clone, Copy)]
struct Head {
    slot: usize,
    info: FrameInfo,
    len: usize,
}

struct PeerLink {
    receiver: Box<dyn Receiver>,
    max_payload: usize,
    window: u32,
    /// How much is owed before credit is sent by itself. The peer's window is at least twice this.
    max_debt: u32,
    sends_in_place: bool,
    /// The link's oldest frame, once it has been looked at.
    head: Option<Head>,
    /// By stream slot.
    flows: Vec<Flow>,
}

impl PeerLink {
    #[inline]
    fn flow(&mut self, slot: usize) -> &mut Flow {
        if slot >= self.flows.len() {
            self.add_flows(slot);
        }
        &mut self.flows[slot]
    }

    #[inline]
    fn has_credit(&mut self, slot: usize) -> bool {
        let flow = self.flow(slot);
        flow.sent.wrapping_sub(flow.acknowledged) < self.window
    }

    #[cold]
    fn add_flows(&mut self, slot: usize) {
        self.flows.resize_with(slot + 1, Flow::default);
    }

    #[cold]
    fn set_head_aside(&mut self) {
        if let Some(Head { slot, info, .. }) = self.head.take() {
            let payload = self.receiver.frame().1.to_vec();
            self.receiver.release();
            self.flow(slot).set_aside.push_back((info, payload));
        }
    }
}

/// The frames that [`Mux::poll`] has found.
#[derive(Clone, Copy)]
pub struct Inbox<'a>(&'a [Option<PeerLink>]);

impl<'a> Inbox<'a> {
    /// The payload of the oldest frame from `peer`, which [`Mux::poll`] must have found.
    #[inline]
    pub fn payload(self, stream: Stream, peer: usize) -> &'a [u8] {
        let peer = self.0[peer].as_ref().expect("a polled link is open");
        match peer.flows[stream.slot].set_aside.front() {
            Some((_, payload)) => payload,
            None => peer.receiver.frame().1,
        }
    }
}

/// All of one rank's links, shared between streams. Peers are ranks of the world, this one too.
pub struct Mux {
    transport: Arc<dyn Transport>,
    // Apart from `peers`, so that a slot and received frames can be borrowed together.
    senders: Vec<Option<Box<dyn Sender>>>,
    peers: Vec<Option<PeerLink>>,
    slots: HashMap<u64, usize>,
    free_slots: Vec<usize>,
    closed: VecDeque<u64>,
    /// The two ends of the link from this rank to itself.
    loopback: Vec<MemoryTransport>,
}

impl Mux {
    /// Shares out the links of `transport`, each opened on first use.
    pub fn new(transport: Arc<dyn Transport>) -> Self {
        let ranks = 0..transport.world_size();
        Self {
            senders: ranks.clone().map(|_| None).collect(),
            peers: ranks.map(|_| None).collect(),
            transport,
            slots: HashMap::new(),
            free_slots: Vec::new(),
            closed: VecDeque::new(),
            loopback: Vec::new(),
        }
    }

    /// The stream that all ranks know as `id`. Frames that came early are waiting in it.
    pub fn stream(&mut self, id: u64) -> Stream {
        let unused = self.slots.len();
        let slot = *self.slots.entry(id).or_insert_with(|| self.free_slots.pop().unwrap_or(unused));
        Stream { id, slot }
    }

    /// Forgets `stream` and its unread frames, those still on their way too.
    pub fn close(&mut self, stream: Stream) {
        for peer in self.peers.iter_mut().flatten() {
            if peer.head.is_some_and(|head| head.slot == stream.slot) {
                peer.set_head_aside();
            }
            *peer.flow(stream.slot) = Flow::default();
        }
        self.slots.remove(&stream.id);
        self.free_slots.push(stream.slot);
        self.closed.truncate(CLOSED_STREAMS - 1);
        self.closed.push_front(stream.id);
    }

    /// The info and the length of the oldest frame from `peer`, if one has come.
    #[inline(always)]
    pub fn poll(&mut self, stream: Stream, peer: usize) -> Result<Option<(&FrameInfo, usize)>> {
        loop {
            let link = self.peer(peer)?;
            if !link.flow(stream.slot).set_aside.is_empty() {
                break;
            }
            match &link.head {
                Some(head) if head.slot == stream.slot => break,
                Some(_) => link.set_head_aside(),
                None => {}
            }
            if !link.receiver.poll()? {
                // The peer may be waiting for credit that found the link full.
                self.return_credit(stream, peer);
                return Ok(None);
            }
            if self.look_at_next(stream, peer) {
                break;
            }
        }
        let link = self.peers[peer].as_ref().expect("the link was just opened");
        let set_aside = link.flows[stream.slot].set_aside.front().map(|(info, bytes)| (info, bytes.len()));
        Ok(set_aside.or(link.head.as_ref().map(|head| (&head.info, head.len))))
    }

    /// The frames that have been found.
    #[inline]
    pub fn inbox(&self) -> Inbox<'_> {
        Inbox(&self.peers)
    }

    /// Drops the frame that [`Mux::poll`] found, whose payload has `len` bytes.
    #[inline(always)]
    pub fn release(&mut self, stream: Stream, peer: usize, len: usize) {
        let link = self.peers[peer].as_mut().expect("a polled link is open");
        let flow = &mut link.flows[stream.slot];
        flow.consumed = flow.consumed.wrapping_add(len as u32 + FRAME_COST);
        if flow.set_aside.pop_front().is_none() {
            link.head = None;
            link.receiver.release();
        }
        self.return_credit(stream, peer);
    }

    /// The largest payload that the link to `peer` takes.
    #[inline]
    pub fn max_payload(&mut self, peer: usize) -> Result<usize> {
        Ok(self.peer(peer)?.max_payload)
    }

    /// Whether [`Mux::try_send`] to `peer` spares a copy, compared with filling a slot.
    #[inline]
    pub fn sends_in_place(&mut self, peer: usize) -> Result<bool> {
        Ok(self.peer(peer)?.sends_in_place)
    }

    /// Lends a slot of `len` bytes to `peer`, if there is room and credit, beside the inbox.
    ///
    /// An empty frame needs no credit, so its sender must bound their number.
    #[inline]
    pub fn reserve(
        &mut self,
        stream: Stream,
        peer: usize,
        len: usize,
    ) -> Result<Option<(&mut [u8], Inbox<'_>)>> {
        if len > 0 && !self.has_credit(stream, peer)? {
            return Ok(None);
        }
        self.peer(peer)?;
        let sender = self.senders[peer].as_mut().expect("the link was just opened");
        Ok(sender.reserve(len)?.map(|slot| (slot, Inbox(&self.peers))))
    }

    /// Sends the slot of `len` bytes that [`Mux::reserve`] has just lent.
    #[inline]
    pub fn commit(&mut self, stream: Stream, peer: usize, info: FrameInfo, len: usize) -> Result<()> {
        self.send_with(stream, peer, info, len, |sender, header| sender.commit(header).map(|()| true))
            .map(drop)
    }

    /// Sends `payload` as one frame, and tells whether there was room.
    #[inline(always)]
    pub fn try_send(&mut self, stream: Stream, peer: usize, info: FrameInfo, payload: &[u8]) -> Result<bool> {
        if !payload.is_empty() && !self.has_credit(stream, peer)? {
            return Ok(false);
        }
        self.send_with(stream, peer, info, payload.len(), |sender, header| sender.send(header, payload))
    }

    /// Gives `send` the header of a frame of `len` bytes, and counts the frame if it went.
    #[inline(always)]
    fn send_with(
        &mut self,
        stream: Stream,
        peer: usize,
        info: FrameInfo,
        len: usize,
        send: impl FnOnce(&mut dyn Sender, &Header) -> Result<bool>,
    ) -> Result<bool> {
        self.peer(peer)?;
        let (Some(link), Some(sender)) = (&mut self.peers[peer], &mut self.senders[peer]) else {
            unreachable!("the link was just opened")
        };
        let flow = link.flow(stream.slot);
        let envelope = Envelope { stream: stream.id, consumed: flow.consumed, info };
        if !send(&mut **sender, bytemuck::cast_ref(&envelope))? {
            return Ok(false);
        }
        flow.reported = flow.consumed;
        if !is_credit_only(&info) {
            flow.sent = flow.sent.wrapping_add(len as u32 + FRAME_COST);
        }
        Ok(true)
    }

    #[inline(always)]
    fn has_credit(&mut self, stream: Stream, peer: usize) -> Result<bool> {
        Ok(self.peer(peer)?.has_credit(stream.slot) || self.look_for_credit(stream, peer)?)
    }

    #[cold]
    fn look_for_credit(&mut self, stream: Stream, peer: usize) -> Result<bool> {
        loop {
            let link = self.peer(peer)?;
            if link.has_credit(stream.slot) {
                return Ok(true);
            }
            link.set_head_aside();
            if !link.receiver.poll()? {
                self.return_credit(stream, peer);
                return Ok(false);
            }
            self.look_at_next(stream, peer);
        }
    }

    /// Reads the header of the frame that the link has found, and tells whether it is now the head
    /// and for `wanted`.
    #[inline(always)]
    fn look_at_next(&mut self, wanted: Stream, peer: usize) -> bool {
        let link = self.peers[peer].as_mut().expect("a polled link is open");
        let (header, payload) = link.receiver.frame();
        let (envelope, len): (Envelope, _) = (bytemuck::cast(*header), payload.len());
        if envelope.stream != wanted.id || is_credit_only(&envelope.info) {
            self.sort_unwanted(peer, envelope, len);
            return false;
        }
        link.flow(wanted.slot).acknowledged = envelope.consumed;
        link.head = Some(Head { slot: wanted.slot, info: envelope.info, len });
        true
    }

    #[inline(never)]
    fn sort_unwanted(&mut self, peer: usize, Envelope { stream, consumed, info }: Envelope, len: usize) {
        let has_data = !is_credit_only(&info);
        // Neither credit nor a late frame may bring a closed stream back.
        let slot = self.slots.get(&stream).copied();
        let slot =
            slot.or_else(|| (has_data && !self.closed.contains(&stream)).then(|| self.stream(stream).slot));
        let link = self.peers[peer].as_mut().expect("a polled link is open");
        if let Some(slot) = slot {
            link.flow(slot).acknowledged = consumed;
        }
        match slot {
            Some(slot) if has_data => link.head = Some(Head { slot, info, len }),
            _ => link.receiver.release(),
        }
    }

    /// Sends credit by itself, once much is owed and no frame of ours has carried it.
    #[inline]
    fn return_credit(&mut self, stream: Stream, peer: usize) {
        let Some(link) = &self.peers[peer] else { return };
        let flow = &link.flows[stream.slot];
        if flow.consumed.wrapping_sub(flow.reported) >= link.max_debt {
            self.send_credit(stream, peer);
        }
    }

    #[cold]
    fn send_credit(&mut self, stream: Stream, peer: usize) {
        // A peer that has gone needs no credit, and what it sent before is still good.
        let _ = self.try_send(stream, peer, CREDIT_ONLY, &[]);
    }

    #[inline(always)]
    fn peer(&mut self, peer: usize) -> Result<&mut PeerLink> {
        if self.peers[peer].is_none() {
            self.open(peer)?;
        }
        Ok(self.peers[peer].as_mut().expect("the link was just opened"))
    }

    #[cold]
    fn open(&mut self, peer: usize) -> Result<()> {
        let link = if peer == self.transport.rank() {
            self.loopback = MemoryTransport::world(2);
            Link { receiver: self.loopback[1].open(0)?.receiver, ..self.loopback[0].open(1)? }
        } else {
            self.transport.open(peer)?
        };
        // Wrapping 32-bit costs need a window and a frame to stay well below 4 GiB together.
        let window = link.window.clamp(FRAME_COST as usize, 1 << 30) as u32;
        let max_payload = link.max_payload.min(1 << 30);
        self.senders[peer] = Some(link.sender);
        self.peers[peer] = Some(PeerLink {
            receiver: link.receiver,
            max_payload,
            window,
            max_debt: window.min(Link::WINDOW as u32) / 2,
            sends_in_place: link.sends_in_place,
            head: None,
            flows: Vec::new(),
        });
        Ok(())
    }
}
