//! A transport of the in-memory links, whose frames come late, and the simulated control plane.

use std::{sync::Arc, time::Duration};

use allfold::transport::{
    Doorbell, Frame, Header, Link, Listener, MemoryTransport, Receiver, Result, Sender, Transport,
    TransportErrorKind,
};

use allfold_transport::Admission;

use crate::{admission::Member, control::Control};

const FRAME_DELAY: Duration = Duration::from_millis(1);

/// One rank's transport.
pub struct Port {
    pub control: Arc<Control>,
    /// Of all ranks, since dropping one would end its links at once.
    pub memory: Arc<Vec<MemoryTransport>>,
    pub rank: usize,
    /// Set if the job can grow.
    pub member: Option<Member>,
}

impl Transport for Port {
    fn rank(&self) -> usize {
        self.rank
    }

    fn world_size(&self) -> usize {
        self.memory.len()
    }

    fn open(&self, peer: usize) -> Result<Link> {
        self.watch(peer);
        let (Self { control, rank, .. }, inner) = (self, self.memory[self.rank].open(peer)?);
        let sender = Half { control: control.clone(), rank: *rank, peer, inner: inner.sender, due: None };
        let receiver = Half { control: control.clone(), rank: *rank, peer, inner: inner.receiver, due: None };
        let mut link = Link::new(sender, receiver, inner.max_payload);
        link.window = inner.window;
        Ok(link)
    }

    fn doorbell(&self) -> &Doorbell {
        self.memory[self.rank].doorbell()
    }

    fn notify(&self, peer: usize, notice: &[u8]) {
        self.control.act(self.rank, |membership, io| membership.notify(io, peer, notice));
    }

    fn watch(&self, peer: usize) {
        self.control.act(self.rank, |membership, io| membership.watch(io, peer));
    }

    fn is_connected(&self, peer: usize) -> bool {
        self.control.path(peer, self.rank, |path| path.is_connected)
    }

    fn listen(&self, listener: Listener) {
        self.control.listen(self.rank, listener);
    }

    fn close(&self, _: Duration) {
        self.control.close(self.rank);
    }

    fn admission(&self) -> Option<&dyn Admission> {
        self.member.as_ref().map(|member| member as _)
    }
}

struct Half<T> {
    control: Arc<Control>,
    rank: usize,
    peer: usize,
    inner: T,
    /// When the oldest frame may be seen.
    due: Option<Duration>,
}

impl Sender for Half<Box<dyn Sender>> {
    fn reserve(&mut self, len: usize) -> Result<Option<&mut [u8]>> {
        match self
            .control
            .path(self.peer, self.rank, |path| path.ending.clone().map_or(Ok(path.is_connected), Err))?
        {
            true => self.inner.reserve(len),
            false => Ok(None),
        }
    }

    fn commit(&mut self, header: &Header) -> Result<()> {
        let scheduler = &self.control.scheduler;
        if self.control.send_frame(self.rank, self.peer) {
            self.inner.commit(header)?;
            scheduler.wake(self.peer);
        }
        // A real rank can lose its core at any moment.
        scheduler.stall(self.rank, scheduler.delay(16, FRAME_DELAY));
        Ok(())
    }
}

impl Receiver for Half<Box<dyn Receiver>> {
    fn poll(&mut self) -> Result<bool> {
        let (scheduler, rank) = (&self.control.scheduler, self.rank);
        let (is_connected, ending) =
            self.control.path(self.peer, rank, |path| (path.is_connected, path.ending.clone()));
        let has_frame = is_connected && self.inner.poll()?;
        if let Some(ending) = ending
            && (!has_frame || ending.kind() == TransportErrorKind::Lost(self.peer))
        {
            return Err(ending);
        }
        let arrival = || {
            let (due, waker) = (scheduler.now() + scheduler.delay(4, FRAME_DELAY), scheduler.clone());
            scheduler.at(due, move || waker.wake(rank));
            due
        };
        Ok(has_frame && *self.due.get_or_insert_with(arrival) <= scheduler.now())
    }

    fn frame(&self) -> Frame<'_> {
        self.inner.frame()
    }

    fn release(&mut self) {
        self.due = None;
        self.inner.release();
        self.control.scheduler.wake(self.peer);
    }
}
