//! The streams on the link to one peer: their credit, and the frames that are set aside.

use std::{collections::VecDeque, num::NonZeroU32, sync::Arc};

use bytemuck::{Pod, Zeroable};
use parking_lot::Mutex;

use crate::{Chooser, Header, Leases, Link, MemoryTransport, Receiver, Result, Sender, Transport};

/// The part of a header that a stream's user fills in. Its first word is never zero.
pub type FrameInfo = [u32; 7];

/// The info of a frame that only returns credit, and gives a `receipt` unless that is zero.
const fn credit_only(receipt: u32) -> FrameInfo {
    [0, receipt, 0, 0, 0, 0, 0]
}

/// What a frame costs beyond its payload, so that empty frames are bounded too.
const FRAME_COST: u32 = 64;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Envelope {
    stream: u64,
    /// The cost of all that the sender has consumed on this stream, wrapping.
    consumed: u32,
    info: FrameInfo,
}

#[inline]
fn is_credit_only(info: &FrameInfo) -> bool {
    info[0] == 0
}

/// The streams that were closed last, so that their late frames are dropped and not kept.
#[derive(Default)]
pub(super) struct ClosedStreams(Mutex<VecDeque<u64>>);

impl ClosedStreams {
    const REMEMBERED: usize = 1024;

    pub fn add(&self, stream: u64) {
        let mut streams = self.0.lock();
        streams.truncate(Self::REMEMBERED - 1);
        streams.push_front(stream);
    }

    pub fn contains(&self, stream: u64) -> bool {
        self.0.lock().contains(&stream)
    }
}

/// One stream's traffic on the link. Costs wrap.
#[derive(Default)]
struct Flow {
    stream: u64,
    sent: u32,
    acknowledged: u32,
    consumed: u32,
    reported: u32,
    /// The latest that has come, until it is taken.
    receipt: Option<NonZeroU32>,
    set_aside: VecDeque<(FrameInfo, Vec<u8>)>,
}

#[derive(Clone, Copy)]
struct Head {
    stream: u64,
    info: FrameInfo,
    len: usize,
}

/// The frame that [`PeerLink::poll`] has found.
#[derive(Clone, Copy)]
pub struct Inbox<'a>(&'a Flow, &'a dyn Receiver);

impl<'a> Inbox<'a> {
    /// Its payload.
    #[inline]
    pub fn payload(self) -> &'a [u8] {
        self.0.set_aside.front().map_or_else(|| self.1.frame().1, |(_, payload)| payload)
    }
}

/// The link to one peer. Its methods act on the stream for which it was locked.
pub struct PeerLink {
    peer: usize,
    sender: Box<dyn Sender>,
    receiver: Box<dyn Receiver>,
    max_payload: usize,
    window: u32,
    /// How much is owed before credit is sent by itself. The peer's window is at least twice this.
    max_debt: u32,
    sends_in_place: bool,
    /// Whether to fill slots past the cache, if the peer reads them where they lie.
    pub stores: Option<Chooser>,
    /// The link's oldest frame, once it has been looked at.
    head: Option<Head>,
    /// The flow of the selected stream. Before the first, and after it closes, it is a blank.
    flow: Flow,
    is_selected: bool,
    /// The other streams' flows. Those that were selected last are near the end.
    others: Vec<Flow>,
    closed: Arc<ClosedStreams>,
    /// The two ends of the link from this rank to itself.
    _loopback: Vec<MemoryTransport>,
}

impl PeerLink {
    pub(super) fn open(transport: &dyn Transport, peer: usize, closed: Arc<ClosedStreams>) -> Result<Self> {
        let loopback = if peer == transport.rank() { MemoryTransport::world(2) } else { Vec::new() };
        let link = match &loopback[..] {
            [near, far] => Link { receiver: far.open(0)?.receiver, ..near.open(1)? },
            _ => transport.open(peer)?,
        };
        // Wrapping 32-bit costs need a window and a frame to stay well below 4 GiB together.
        let window = link.window.clamp(FRAME_COST as usize, 1 << 30) as u32;
        Ok(Self {
            peer,
            sender: link.sender,
            receiver: link.receiver,
            max_payload: link.max_payload.min(1 << 30),
            window,
            max_debt: window.min(Link::WINDOW as u32) / 2,
            sends_in_place: link.sends_in_place,
            stores: (peer != transport.rank() && transport.link_name(peer) == "shm")
                .then(Chooser::for_streaming),
            head: None,
            flow: Flow::default(),
            is_selected: false,
            others: Vec::new(),
            closed,
            _loopback: loopback,
        })
    }

    #[inline]
    pub(super) fn is_on(&self, stream: u64) -> bool {
        self.flow.stream == stream && self.is_selected
    }

    pub(super) fn select(&mut self, stream: u64) {
        let known = self.others.iter().rposition(|flow| flow.stream == stream);
        let flow = known.map_or_else(|| Flow { stream, ..Flow::default() }, |at| self.others.swap_remove(at));
        let previous = std::mem::replace(&mut self.flow, flow);
        if std::mem::replace(&mut self.is_selected, true) {
            self.others.push(previous);
        }
    }

    /// Drops the flows and the frames of closed streams.
    pub(super) fn forget(&mut self, is_closed: impl Fn(u64) -> bool) {
        if self.head.take_if(|head| is_closed(head.stream)).is_some() {
            self.receiver.release();
        }
        if is_closed(self.flow.stream) {
            (self.flow, self.is_selected) = (Flow::default(), false);
        }
        self.others.retain(|flow| !is_closed(flow.stream));
    }

    /// The peer's rank in the world.
    #[inline]
    pub fn peer(&self) -> usize {
        self.peer
    }

    /// The largest payload that the link takes.
    #[inline]
    pub fn max_payload(&self) -> usize {
        self.max_payload
    }

    /// Whether [`PeerLink::try_send`] spares a copy, compared with filling a slot.
    #[inline]
    pub fn sends_in_place(&self) -> bool {
        self.sends_in_place
    }

    /// The leases on what this rank lends the peer, once [`PeerLink::reserve`] has found room.
    pub fn own_leases(&self) -> Option<Leases> {
        self.sender.leases()
    }

    /// The leases on what the peer lends this rank, once a frame has come.
    pub fn peer_leases(&self) -> Option<Leases> {
        self.receiver.leases()
    }

    /// Sends a number that does not wait for the stream's earlier frames to be used, and that replaces
    /// any earlier one. Tells whether there was room.
    pub fn send_receipt(&mut self, receipt: NonZeroU32) -> Result<bool> {
        self.try_send(credit_only(receipt.get()), &[])
    }

    /// Takes the peer's latest receipt. To `look_past` this stream's frames costs a copy of each.
    pub fn poll_receipt(&mut self, look_past: bool) -> Result<Option<NonZeroU32>> {
        while self.flow.receipt.is_none() && (look_past || self.head.is_none()) {
            self.set_head_aside();
            if !self.fetch()? {
                break;
            }
        }
        Ok(self.flow.receipt.take())
    }

    /// The info and the length of the oldest frame, if one has come.
    #[inline(always)]
    pub fn poll(&mut self) -> Result<Option<(&FrameInfo, usize)>> {
        while self.flow.set_aside.is_empty() {
            match &self.head {
                Some(head) if head.stream == self.flow.stream => break,
                Some(_) => self.set_head_aside(),
                None => {}
            }
            if !self.fetch()? {
                return Ok(None);
            }
        }
        let set_aside = self.flow.set_aside.front().map(|(info, bytes)| (info, bytes.len()));
        Ok(set_aside.or(self.head.as_ref().map(|head| (&head.info, head.len))))
    }

    /// The frame that [`PeerLink::poll`] has found.
    #[inline]
    pub fn inbox(&self) -> Inbox<'_> {
        Inbox(&self.flow, &*self.receiver)
    }

    /// The payload of that frame.
    #[inline]
    pub fn payload(&self) -> &[u8] {
        self.inbox().payload()
    }

    /// Drops that frame, whose payload has `len` bytes.
    #[inline(always)]
    pub fn release(&mut self, len: usize) {
        self.flow.consumed = self.flow.consumed.wrapping_add(len as u32 + FRAME_COST);
        if self.flow.set_aside.pop_front().is_none() {
            self.head = None;
            self.receiver.release();
        }
        self.return_credit();
    }

    /// Lends a slot of `len` bytes, if there is room and credit, beside the inbox.
    ///
    /// An empty frame needs no credit, so its sender must bound their number.
    #[inline]
    pub fn reserve(&mut self, len: usize) -> Result<Option<(&mut [u8], Inbox<'_>)>> {
        if len > 0 && !self.has_credit() && !self.look_for_credit()? {
            return Ok(None);
        }
        Ok(self.sender.reserve(len)?.map(|slot| (slot, Inbox(&self.flow, &*self.receiver))))
    }

    /// Sends the slot of `len` bytes that [`PeerLink::reserve`] has just lent.
    #[inline]
    pub fn commit(&mut self, info: FrameInfo, len: usize) -> Result<()> {
        self.send_with(info, len, |sender, header| sender.commit(header).map(|()| true)).map(drop)
    }

    /// Sends `payload` as one frame, and tells whether there was room.
    #[inline(always)]
    pub fn try_send(&mut self, info: FrameInfo, payload: &[u8]) -> Result<bool> {
        if !payload.is_empty() && !self.has_credit() && !self.look_for_credit()? {
            return Ok(false);
        }
        self.send_with(info, payload.len(), |sender, header| sender.send(header, payload))
    }

    /// Gives `send` the header of a frame of `len` bytes, and counts the frame if it went.
    #[inline(always)]
    fn send_with(
        &mut self,
        info: FrameInfo,
        len: usize,
        send: impl FnOnce(&mut dyn Sender, &Header) -> Result<bool>,
    ) -> Result<bool> {
        let flow = &mut self.flow;
        let envelope = Envelope { stream: flow.stream, consumed: flow.consumed, info };
        if !send(&mut *self.sender, bytemuck::cast_ref(&envelope))? {
            return Ok(false);
        }
        flow.reported = flow.consumed;
        if !is_credit_only(&info) {
            flow.sent = flow.sent.wrapping_add(len as u32 + FRAME_COST);
        }
        Ok(true)
    }

    #[inline]
    fn has_credit(&self) -> bool {
        self.flow.sent.wrapping_sub(self.flow.acknowledged) < self.window
    }

    #[cold]
    fn look_for_credit(&mut self) -> Result<bool> {
        while !self.has_credit() {
            self.set_head_aside();
            if !self.fetch()? {
                return Ok(false);
            }
        }
        Ok(true)
    }

    /// Reads the header of the link's next frame, and tells whether there was one. The frame becomes
    /// the head, unless it only brought credit or its stream is closed.
    #[inline(always)]
    fn fetch(&mut self) -> Result<bool> {
        if !self.receiver.poll()? {
            // The peer may be waiting for credit that found the link full.
            self.return_credit();
            return Ok(false);
        }
        let (header, payload) = self.receiver.frame();
        let (Envelope { stream, consumed, info }, len) = (bytemuck::cast(*header), payload.len());
        let has_data = !is_credit_only(&info);
        let flow =
            if stream == self.flow.stream { Some(&mut self.flow) } else { self.other_flow(stream, has_data) };
        if let Some(flow) = flow {
            flow.acknowledged = consumed;
            if has_data {
                self.head = Some(Head { stream, info, len });
                return Ok(true);
            }
            flow.receipt = NonZeroU32::new(info[1]).or(flow.receipt);
        }
        self.receiver.release();
        Ok(true)
    }

    /// Neither credit nor a late frame may bring a closed stream back.
    #[inline(never)]
    fn other_flow(&mut self, stream: u64, has_data: bool) -> Option<&mut Flow> {
        match self.others.iter().rposition(|flow| flow.stream == stream) {
            Some(at) => Some(&mut self.others[at]),
            None if has_data && !self.closed.contains(stream) => {
                self.others.push(Flow { stream, ..Flow::default() });
                self.others.last_mut()
            }
            None => None,
        }
    }

    #[cold]
    fn set_head_aside(&mut self) {
        let Some(Head { stream, info, .. }) = self.head.take() else { return };
        let mut flows = [&mut self.flow].into_iter().chain(self.others.iter_mut().rev());
        let flow = flows.find(|flow| flow.stream == stream).expect("the head has a flow");
        flow.set_aside.push_back((info, self.receiver.frame().1.to_vec()));
        self.receiver.release();
    }

    /// Sends credit by itself, once much is owed and no frame of ours has carried it.
    #[inline]
    fn return_credit(&mut self) {
        if self.flow.consumed.wrapping_sub(self.flow.reported) >= self.max_debt {
            self.send_credit();
        }
    }

    #[cold]
    fn send_credit(&mut self) {
        // A peer that has gone needs no credit, and what it sent before is still good.
        let _ = self.try_send(credit_only(0), &[]);
    }
}
