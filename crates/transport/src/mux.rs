//! Many channels over one link to each peer.
//!
//! A frame that is wanted is read where the link put it. One that stands in the way of another
//! channel is set aside, so that one group's unread messages never block another's. Credit bounds
//! what can be set aside: a channel has at most the link's window on the way to a peer.

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
};

use bytemuck::{Pod, Zeroable};

use crate::{Header, Link, MemoryTransport, Receiver, Result, Sender, Transport};

/// The part of a header that a channel's user fills in. It is never all zeros.
pub type Label = [u32; 7];

/// The label of a frame that only returns credit.
const CREDIT_ONLY: Label = [0; 7];

/// What a frame costs beyond its payload, so that empty frames are bounded too.
const FRAME_COST: u32 = 64;

/// How many closed channels are remembered, so that their late frames are dropped and not kept.
const CLOSED_CHANNELS: usize = 1024;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Envelope {
    channel: u64,
    /// The cost of all that the sender has consumed on this channel, wrapping.
    consumed: u32,
    label: Label,
}

/// An ordered stream of frames to and from every peer.
#[derive(Clone, Copy, Debug)]
pub struct Channel {
    id: u64,
    slot: usize,
}

/// One channel's traffic with one peer. Costs wrap.
#[derive(Default)]
struct Flow {
    sent: u32,
    acknowledged: u32,
    consumed: u32,
    reported: u32,
    set_aside: VecDeque<(Label, Vec<u8>)>,
}

struct Peer {
    receiver: Box<dyn Receiver>,
    max_payload: usize,
    window: u32,
    /// The slot and label of the link's oldest frame, once it has been looked at.
    head: Option<(usize, Label)>,
    /// By channel slot.
    flows: Vec<Flow>,
}

impl Peer {
    #[inline]
    fn flow(&mut self, slot: usize) -> &mut Flow {
        if slot >= self.flows.len() {
            self.add_flows(slot);
        }
        &mut self.flows[slot]
    }

    #[cold]
    fn add_flows(&mut self, slot: usize) {
        self.flows.resize_with(slot + 1, Flow::default);
    }

    fn set_head_aside(&mut self) {
        if let Some((slot, label)) = self.head.take() {
            let payload = self.receiver.frame().1.to_vec();
            self.receiver.release();
            self.flow(slot).set_aside.push_back((label, payload));
        }
    }
}

/// The frames that [`Mux::poll`] has found.
#[derive(Clone, Copy)]
pub struct Inbox<'a>(&'a [Option<Peer>]);

impl<'a> Inbox<'a> {
    /// The payload of the oldest frame from `peer`, which [`Mux::poll`] must have found.
    #[inline]
    pub fn payload(self, channel: Channel, peer: usize) -> &'a [u8] {
        let peer = self.0[peer].as_ref().expect("a polled link is open");
        match peer.flows[channel.slot].set_aside.front() {
            Some((_, payload)) => payload,
            None => peer.receiver.frame().1,
        }
    }
}

/// All of one rank's links, shared between channels. Peers are ranks of the world, this one too.
pub struct Mux {
    transport: Arc<dyn Transport>,
    // Apart from `peers`, so that a slot and received frames can be borrowed together.
    senders: Vec<Option<Box<dyn Sender>>>,
    peers: Vec<Option<Peer>>,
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

    /// The channel that all ranks know as `id`. Frames that came early are waiting in it.
    pub fn channel(&mut self, id: u64) -> Channel {
        let unused = self.slots.len();
        let slot = *self.slots.entry(id).or_insert_with(|| self.free_slots.pop().unwrap_or(unused));
        Channel { id, slot }
    }

    /// Forgets `channel` and its unread frames, those still on their way too.
    pub fn close(&mut self, channel: Channel) {
        for peer in self.peers.iter_mut().flatten() {
            if peer.head.is_some_and(|(slot, _)| slot == channel.slot) {
                peer.set_head_aside();
            }
            *peer.flow(channel.slot) = Flow::default();
        }
        self.slots.remove(&channel.id);
        self.free_slots.push(channel.slot);
        self.closed.truncate(CLOSED_CHANNELS - 1);
        self.closed.push_front(channel.id);
    }

    /// The label of the oldest frame from `peer`, if one has come.
    #[inline]
    pub fn poll(&mut self, channel: Channel, peer: usize) -> Result<Option<Label>> {
        loop {
            let link = self.peer(peer)?;
            if let Some((label, _)) = link.flow(channel.slot).set_aside.front() {
                return Ok(Some(*label));
            }
            match link.head {
                Some((slot, label)) if slot == channel.slot => return Ok(Some(label)),
                Some(_) => link.set_head_aside(),
                None => {}
            }
            if !self.look_at_next(channel, peer)? {
                // The peer may be waiting for credit that found the link full.
                self.return_credit(channel, peer);
                return Ok(None);
            }
        }
    }

    /// The frames that have been found.
    #[inline]
    pub fn inbox(&self) -> Inbox<'_> {
        Inbox(&self.peers)
    }

    /// Drops the frame that [`Mux::poll`] found, whose payload has `len` bytes.
    #[inline]
    pub fn release(&mut self, channel: Channel, peer: usize, len: usize) {
        let link = self.peers[peer].as_mut().expect("a polled link is open");
        let flow = &mut link.flows[channel.slot];
        flow.consumed = flow.consumed.wrapping_add(len as u32 + FRAME_COST);
        if flow.set_aside.pop_front().is_none() {
            link.head = None;
            link.receiver.release();
        }
        self.return_credit(channel, peer);
    }

    /// The largest payload that the link to `peer` takes.
    #[inline]
    pub fn max_payload(&mut self, peer: usize) -> Result<usize> {
        Ok(self.peer(peer)?.max_payload)
    }

    /// Lends a slot of `len` bytes to `peer`, if there is room and credit, beside the inbox.
    ///
    /// An empty frame needs no credit, so its sender must bound their number.
    #[inline]
    pub fn reserve(
        &mut self,
        channel: Channel,
        peer: usize,
        len: usize,
    ) -> Result<Option<(&mut [u8], Inbox<'_>)>> {
        loop {
            let link = self.peer(peer)?;
            let window = link.window;
            let flow = link.flow(channel.slot);
            if flow.sent.wrapping_sub(flow.acknowledged) < window || len == 0 {
                break;
            }
            link.set_head_aside();
            if !self.look_at_next(channel, peer)? {
                self.return_credit(channel, peer);
                return Ok(None);
            }
        }
        let sender = self.senders[peer].as_mut().expect("the link was just opened");
        Ok(sender.reserve(len)?.map(|slot| (slot, Inbox(&self.peers))))
    }

    /// Sends the slot of `len` bytes that [`Mux::reserve`] has just lent.
    #[inline]
    pub fn commit(&mut self, channel: Channel, peer: usize, label: Label, len: usize) -> Result<()> {
        let flow = self.peer(peer)?.flow(channel.slot);
        if label != CREDIT_ONLY {
            flow.sent = flow.sent.wrapping_add(len as u32 + FRAME_COST);
        }
        flow.reported = flow.consumed;
        let envelope = Envelope { channel: channel.id, consumed: flow.consumed, label };
        self.senders[peer]
            .as_mut()
            .expect("a reserved link is open")
            .commit(&bytemuck::cast::<_, Header>(envelope))
    }

    /// Sends `payload` as one frame, and tells whether there was room.
    #[inline]
    pub fn try_send(&mut self, channel: Channel, peer: usize, label: Label, payload: &[u8]) -> Result<bool> {
        let Some((slot, _)) = self.reserve(channel, peer, payload.len())? else { return Ok(false) };
        slot.copy_from_slice(payload);
        self.commit(channel, peer, label, payload.len())?;
        Ok(true)
    }

    /// Reads the header of the link's next frame, if there is one. `wanted` saves a look-up.
    #[inline]
    fn look_at_next(&mut self, wanted: Channel, peer: usize) -> Result<bool> {
        let link = self.peer(peer)?;
        if !link.receiver.poll()? {
            return Ok(false);
        }
        let envelope: Envelope = bytemuck::cast(*link.receiver.frame().0);
        let has_news = envelope.label != CREDIT_ONLY;
        let slot = match envelope.channel {
            id if id == wanted.id => Some(wanted.slot),
            // Neither credit nor a late frame may bring a closed channel back.
            id if has_news && !self.slots.contains_key(&id) && !self.closed.contains(&id) => {
                Some(self.channel(id).slot)
            }
            id => self.slots.get(&id).copied(),
        };
        let link = self.peer(peer)?;
        if let Some(slot) = slot {
            link.flow(slot).acknowledged = envelope.consumed;
        }
        match slot {
            Some(slot) if has_news => link.head = Some((slot, envelope.label)),
            _ => link.receiver.release(),
        }
        Ok(true)
    }

    /// Sends credit by itself, once much is owed and no frame of ours has carried it.
    #[inline]
    fn return_credit(&mut self, channel: Channel, peer: usize) {
        let Some(link) = &self.peers[peer] else { return };
        let flow = &link.flows[channel.slot];
        if flow.consumed.wrapping_sub(flow.reported) >= link.window / 2 {
            self.send_credit(channel, peer);
        }
    }

    #[cold]
    fn send_credit(&mut self, channel: Channel, peer: usize) {
        // A peer that has gone needs no credit, and what it sent before is still good.
        let _ = self.try_send(channel, peer, CREDIT_ONLY, &[]);
    }

    #[inline]
    fn peer(&mut self, peer: usize) -> Result<&mut Peer> {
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
        self.peers[peer] =
            Some(Peer { receiver: link.receiver, max_payload, window, head: None, flows: Vec::new() });
        Ok(())
    }
}
