//! The in-memory transport, with frames and notices that come late, and links that are cut.

use std::{
    sync::{
        Arc, Mutex, MutexGuard,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use allfold::transport::{
    Doorbell, Event, Frame, Header, Link, Listener, MemoryTransport, Receiver, Result, Sender, Transport,
    TransportError, TransportErrorKind,
};

use crate::scheduler::Scheduler;

const FRAME_DELAY: Duration = Duration::from_millis(1);
const NOTICE_DELAY: Duration = Duration::from_millis(20);
const DETECTION_DELAY: Duration = Duration::from_millis(80);

/// Pairs of ranks that lose each other when `rank` is about to send for the `step`th time.
#[derive(Clone, Debug)]
pub struct Cut {
    pub rank: usize,
    pub step: usize,
    /// Whether only notices are counted, which puts the cut in the middle of a failure or a shrink.
    pub counts_notices: bool,
    pub pairs: Vec<(usize, usize)>,
}

pub struct Network {
    scheduler: Arc<Scheduler>,
    memory: Vec<MemoryTransport>,
    listeners: Mutex<Vec<Option<Listener>>>,
    /// By sender, then receiver.
    paths: Vec<Vec<Mutex<Path>>>,
    cuts: Vec<(Cut, AtomicUsize)>,
}

#[derive(Default)]
struct Path {
    is_cut: bool,
    /// What the receiver has learnt of the sender's end.
    ending: Option<TransportError>,
    last_arrival: Duration,
}

impl Network {
    pub fn new(scheduler: Arc<Scheduler>, memory: Vec<MemoryTransport>, cuts: &[Cut]) -> Arc<Self> {
        let ranks = || 0..memory.len();
        Arc::new(Self {
            listeners: Mutex::new(ranks().map(|_| None).collect()),
            paths: ranks().map(|_| ranks().map(|_| Mutex::default()).collect()).collect(),
            cuts: cuts.iter().map(|cut| (cut.clone(), AtomicUsize::new(0))).collect(),
            scheduler,
            memory,
        })
    }

    fn path(&self, from: usize, to: usize) -> MutexGuard<'_, Path> {
        self.paths[from][to].lock().unwrap()
    }

    /// Counts one more frame or notice from `rank`, and makes the cuts that are due.
    fn step(self: &Arc<Self>, rank: usize, is_notice: bool) {
        let counts = |cut: &Cut| cut.rank == rank && (is_notice || !cut.counts_notices);
        let due =
            self.cuts.iter().filter(|(cut, steps)| counts(cut) && steps.fetch_add(1, Relaxed) == cut.step);
        for (from, to) in due.flat_map(|(cut, _)| &cut.pairs).flat_map(|&(a, b)| [(a, b), (b, a)]) {
            // Notices that are on their way may still arrive.
            let (network, start) = (self.clone(), self.scheduler.now());
            let last_arrival = self.path(from, to).last_arrival;
            let noticed = start + self.scheduler.delay(1, DETECTION_DELAY);
            let noticed =
                if noticed.as_micros().is_multiple_of(2) { noticed.max(last_arrival) } else { noticed };
            self.path(from, to).is_cut = true;
            self.scheduler.at(noticed, move || {
                let error =
                    TransportError::new(TransportErrorKind::Lost(from), format!("rank {from} is cut off"));
                network.arrive(from, to, Some(error.clone()), Some(Event::Lost(from, error)));
            });
        }
    }

    /// Sends an event or a goodbye, behind those sent before.
    fn post(self: &Arc<Self>, from: usize, to: usize, ending: Option<TransportError>, event: Option<Event>) {
        let (network, mut path) = (self.clone(), self.path(from, to));
        if !path.is_cut {
            path.last_arrival =
                path.last_arrival.max(self.scheduler.now() + self.scheduler.delay(2, NOTICE_DELAY));
            self.scheduler.at(path.last_arrival, move || network.arrive(from, to, ending, event));
        }
    }

    fn arrive(&self, from: usize, to: usize, ending: Option<TransportError>, event: Option<Event>) {
        if self.path(from, to).ending.is_some() {
            return;
        }
        self.path(from, to).ending = ending;
        let listener = self.listeners.lock().unwrap()[to].clone();
        if let (Some(listener), Some(event)) = (listener, event) {
            listener(event);
        }
        self.scheduler.wake(to);
    }
}

/// One rank's transport.
pub struct Port(pub Arc<Network>, pub usize);

impl Transport for Port {
    fn rank(&self) -> usize {
        self.1
    }

    fn world_size(&self) -> usize {
        self.0.memory.len()
    }

    fn open(&self, peer: usize) -> Result<Link> {
        let (Self(network, rank), inner) = (self, self.0.memory[self.1].open(peer)?);
        let sender = Half { network: network.clone(), rank: *rank, peer, inner: inner.sender, due: None };
        let receiver = Half { network: network.clone(), rank: *rank, peer, inner: inner.receiver, due: None };
        let mut link = Link::new(sender, receiver, inner.max_payload);
        link.window = inner.window;
        Ok(link)
    }

    fn doorbell(&self) -> &Doorbell {
        self.0.memory[self.1].doorbell()
    }

    fn notify(&self, peer: usize, notice: &[u8]) {
        self.0.step(self.1, true);
        self.0.post(self.1, peer, None, Some(Event::Notice(self.1, notice.to_vec())));
    }

    fn listen(&self, listener: Listener) {
        self.0.listeners.lock().unwrap()[self.1] = Some(listener);
    }

    fn close(&self, _: Duration) {
        self.0.listeners.lock().unwrap()[self.1] = None;
        for peer in (0..self.world_size()).filter(|&peer| peer != self.1) {
            self.0.post(self.1, peer, Some(TransportError::left(self.1)), None);
        }
    }
}

struct Half<T> {
    network: Arc<Network>,
    rank: usize,
    peer: usize,
    inner: T,
    /// When the oldest frame may be seen.
    due: Option<Duration>,
}

impl Sender for Half<Box<dyn Sender>> {
    fn reserve(&mut self, len: usize) -> Result<Option<&mut [u8]>> {
        let path = self.network.path(self.peer, self.rank);
        path.ending.clone().map_or(Ok(()), Err)?;
        self.inner.reserve(len)
    }

    fn commit(&mut self, header: &Header) -> Result<()> {
        let scheduler = &self.network.scheduler;
        self.network.step(self.rank, false);
        if !self.network.path(self.rank, self.peer).is_cut {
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
        let (scheduler, rank) = (&self.network.scheduler, self.rank);
        let has_frame = self.inner.poll()?;
        if let Some(ending) = self.network.path(self.peer, rank).ending.clone()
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
        self.network.scheduler.wake(self.peer);
    }
}
