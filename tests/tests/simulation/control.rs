//! Each rank's real control plane, on simulated connections: messages come late, and paths are cut.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use allfold::transport::{Event, Listener, TransportError};
use allfold_transport::control::{Connections, End, Membership, Message, check_interval, neighbours};

use crate::scheduler::Scheduler;

const MESSAGE_DELAY: Duration = Duration::from_millis(20);
const EXIT_DELAY: Duration = Duration::from_millis(80);

/// Pairs of ranks that lose each other when `rank` is about to send for the `step`th time.
#[derive(Clone, Debug)]
pub struct Cut {
    pub rank: usize,
    pub step: usize,
    /// Whether only notices are counted, which puts the cut in the middle of a failure or a shrink.
    pub counts_notices: bool,
    pub pairs: Vec<(usize, usize)>,
    pub signs: Signs,
}

/// What the ranks of a cut pair see of it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Signs {
    /// Some see an exit, the rest a silence.
    Mixed,
    Silence,
    /// The process that counts the steps dies, and its peers see that unless it `is_silent`.
    Death {
        is_silent: bool,
    },
}

/// What the control planes have done between them.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    /// Every control message but pings and their answers.
    pub messages: usize,
    pub heartbeats: usize,
    /// Those made on demand, after set-up.
    pub connections: usize,
}

/// What travels from one rank to another, in order.
enum Packet {
    Dial,
    Accept,
    Message(Message),
    HangUp,
    Exit,
}

/// One direction between two ranks.
#[derive(Default)]
pub struct Path {
    pub is_cut: bool,
    /// Whether the receiver counts itself connected, or once did.
    pub is_connected: bool,
    /// Why the receiver's link from the sender has ended.
    pub ending: Option<TransportError>,
    /// Whether the sender has accepted the receiver's dial.
    is_accepted: bool,
    last_arrival: Duration,
    heard: u64,
    has_sent_frames: bool,
}

pub struct Control {
    pub scheduler: Arc<Scheduler>,
    state: Mutex<(Vec<Membership>, Wires)>,
}

struct Wires {
    /// By sender and receiver.
    paths: BTreeMap<(usize, usize), Path>,
    listeners: Vec<Option<Listener>>,
    closed: BTreeSet<usize>,
    /// Those of them that said no goodbye.
    dead: BTreeSet<usize>,
    /// The ranks that each has in its job. A process that waits to join has none.
    members: Vec<Arc<[usize]>>,
    /// Each with the steps that it has counted.
    cuts: Vec<(Cut, usize)>,
    counts: Counts,
}

/// The connections of `rank`.
pub struct Io<'a> {
    control: &'a Arc<Control>,
    wires: &'a mut Wires,
    rank: usize,
    events: VecDeque<Event>,
}

impl Control {
    /// `size` ranks after set-up, on as many hosts, and `spares` that may join them.
    pub fn new(
        scheduler: Arc<Scheduler>,
        (size, spares): (usize, usize),
        liveness: Duration,
        cuts: &[Cut],
    ) -> Arc<Self> {
        let wires = Wires {
            paths: BTreeMap::new(),
            listeners: vec![None; size + spares],
            members: [vec![(0..size).collect(); size], vec![Arc::default(); spares]].concat(),
            closed: BTreeSet::new(),
            dead: BTreeSet::new(),
            cuts: cuts.iter().map(|cut| (cut.clone(), 0)).collect(),
            counts: Counts::default(),
        };
        let members =
            (0..size + spares).map(|rank| Membership::new(rank, (0..size).collect(), liveness)).collect();
        let control = Arc::new(Self { scheduler, state: Mutex::new((members, wires)) });
        for rank in 0..size {
            control.act(rank, |membership, io| {
                neighbours(rank, size).into_iter().for_each(|peer| io.path(peer, rank).is_connected = true);
                membership.join(io, |_| false);
                neighbours(rank, size).into_iter().for_each(|peer| membership.connected(io, peer));
            });
            let interval = check_interval(liveness);
            control.tick(rank, control.scheduler.delay(1, interval), interval);
        }
        control
    }

    /// Starts the control plane of a newcomer among `members`.
    pub fn start(self: &Arc<Self>, rank: usize, members: &[usize], liveness: Duration) {
        self.act(rank, |membership, io| {
            (*membership, io.wires.members[rank]) =
                (Membership::new(rank, members.to_vec(), liveness), members.into());
            membership.join(io, |_| false);
        });
        self.tick(rank, self.scheduler.now() + check_interval(liveness), check_interval(liveness));
    }

    pub fn regroup(self: &Arc<Self>, rank: usize, members: &[usize]) {
        self.act(rank, |membership, io| {
            io.wires.members[rank] = members.into();
            membership.regroup(io, members.to_vec(), |_| false);
        });
    }

    pub fn membership<R>(&self, rank: usize, look: impl FnOnce(&Membership) -> R) -> R {
        look(&self.lock().0[rank])
    }

    pub fn has_died(&self, rank: usize) -> bool {
        self.lock().1.dead.contains(&rank)
    }

    pub fn has_ended(&self, rank: usize) -> bool {
        self.lock().1.closed.contains(&rank)
    }

    fn lock(&self) -> MutexGuard<'_, (Vec<Membership>, Wires)> {
        self.state.lock().unwrap()
    }

    pub fn counts(&self) -> Counts {
        self.lock().1.counts
    }

    pub fn path<R>(&self, from: usize, to: usize, look: impl FnOnce(&Path) -> R) -> R {
        look(self.lock().1.paths.get(&(from, to)).unwrap_or(&Path::default()))
    }

    pub fn listen(&self, rank: usize, listener: Listener) {
        self.lock().1.listeners[rank] = Some(listener);
    }

    /// Runs `action` on the control plane of `rank`, and then gives its listener the events.
    pub fn act(self: &Arc<Self>, rank: usize, action: impl FnOnce(&mut Membership, &mut Io)) {
        let mut state = self.lock();
        let (members, wires) = &mut *state;
        if wires.closed.contains(&rank) {
            return;
        }
        let mut io = Io { control: self, wires, rank, events: VecDeque::new() };
        action(&mut members[rank], &mut io);
        let (events, listener) = (io.events, wires.listeners[rank].clone());
        drop(state);
        if let Some(listener) = listener.filter(|_| !events.is_empty()) {
            events.into_iter().for_each(&*listener);
            self.scheduler.wake(rank);
        }
    }

    /// Counts a frame from `rank` to `peer`, and tells whether it gets through.
    pub fn send_frame(self: &Arc<Self>, rank: usize, peer: usize) -> bool {
        self.act(rank, |_, io| {
            io.step(false);
            io.path(rank, peer).has_sent_frames = true;
        });
        self.path(rank, peer, |path| !path.is_cut)
    }

    pub fn close(self: &Arc<Self>, rank: usize) {
        self.act(rank, |membership, io| {
            membership.spread_goodbyes(io);
            let peers = io.wires.paths.range((rank, 0)..(rank + 1, 0)).map(|(&(_, peer), _)| peer);
            for peer in Vec::from_iter(peers) {
                let path = io.path(peer, rank);
                if path.ending.is_none() && (path.is_connected || path.is_accepted) {
                    io.send(peer, &Message::Goodbye);
                }
            }
            io.wires.listeners[rank] = None;
            io.wires.closed.insert(rank);
        });
    }

    /// Ends the process of `rank`, as far as the others can tell.
    pub fn kill(self: &Arc<Self>, rank: usize, is_silent: bool) {
        self.act(rank, |_, io| io.die(is_silent));
    }

    fn tick(self: &Arc<Self>, rank: usize, time: Duration, interval: Duration) {
        let control = self.clone();
        self.scheduler.at(time, move || {
            control.act(rank, |membership, io| {
                membership.tick(io, interval);
                control.tick(rank, time + interval, interval);
            });
        });
    }

    fn arrive(self: &Arc<Self>, from: usize, to: usize, packet: Packet) {
        self.act(to, |membership, io| {
            let is_known = io.wires.members[to].binary_search(&from).is_ok();
            let path = io.path(from, to);
            let (is_connected, has_ended) = (path.is_connected, path.ending.is_some());
            path.heard += u64::from(is_connected);
            match packet {
                Packet::Dial if has_ended => {
                    membership.refusal(from).iter().for_each(|why| io.send(from, why))
                }
                _ if has_ended => {}
                // It is refused, and the dialer tries again.
                Packet::Dial if !is_known => {
                    let control = self.clone();
                    self.scheduler.at(self.scheduler.now() + MESSAGE_DELAY, move || {
                        control.act(from, |_, io| io.dial(to));
                    });
                }
                Packet::Dial | Packet::Accept if is_connected => {}
                Packet::Dial | Packet::Accept => {
                    if matches!(packet, Packet::Dial) {
                        io.wires.counts.connections += usize::from(!io.path(from, to).is_accepted);
                        io.path(to, from).is_accepted = true;
                        io.post(from, Packet::Accept);
                    }
                    io.path(from, to).is_connected = true;
                    membership.connected(io, from);
                }
                Packet::Message(Message::Goodbye) => membership.said_goodbye(io, from),
                Packet::Message(message) => membership.receive(io, from, message),
                Packet::HangUp if is_connected => membership.lose(io, from, End::HungUp),
                Packet::Exit if is_connected => membership.exited(io, from),
                Packet::HangUp | Packet::Exit => {}
            }
        });
    }
}

impl Io<'_> {
    fn path(&mut self, from: usize, to: usize) -> &mut Path {
        self.wires.paths.entry((from, to)).or_default()
    }

    fn die(&mut self, is_silent: bool) {
        let peers = self.wires.paths.range((self.rank, 0)..(self.rank + 1, 0)).map(|(&(_, peer), _)| peer);
        Vec::from_iter(peers.filter(|_| !is_silent))
            .into_iter()
            .for_each(|peer| self.post(peer, Packet::Exit));
        self.wires.listeners[self.rank] = None;
        self.wires.closed.insert(self.rank);
        self.wires.dead.insert(self.rank);
    }

    /// Sends `packet` behind those sent before.
    fn post(&mut self, to: usize, packet: Packet) {
        let (control, from) = (self.control.clone(), self.rank);
        let (scheduler, path) = (&self.control.scheduler, self.wires.paths.entry((from, to)).or_default());
        if !path.is_cut {
            path.last_arrival = path.last_arrival.max(scheduler.now() + scheduler.delay(2, MESSAGE_DELAY));
            scheduler.at(path.last_arrival, move || control.arrive(from, to, packet));
        }
    }

    /// Counts one more frame or notice from this rank, and makes the cuts that are due.
    fn step(&mut self, is_notice: bool) {
        let mut due = Vec::new();
        for (cut, steps) in &mut self.wires.cuts {
            if cut.rank == self.rank && (is_notice || !cut.counts_notices) {
                due.extend((*steps == cut.step).then(|| cut.clone()));
                *steps += 1;
            }
        }
        for Cut { pairs, signs, .. } in due {
            if let Signs::Death { is_silent } = signs {
                self.die(is_silent);
            }
            for (from, to) in pairs.into_iter().flat_map(|(a, b)| [(a, b), (b, a)]) {
                // Messages that are on their way may still arrive.
                self.path(from, to).is_cut = true;
                let (control, scheduler) = (self.control.clone(), &self.control.scheduler);
                let delay = scheduler.delay(2, EXIT_DELAY);
                if signs == Signs::Mixed && !delay.is_zero() {
                    scheduler.at(scheduler.now() + delay, move || control.arrive(from, to, Packet::Exit));
                }
            }
        }
    }
}

impl Connections for Io<'_> {
    fn dial(&mut self, peer: usize) {
        let path = self.path(peer, self.rank);
        if !path.is_connected && path.ending.is_none() {
            self.post(peer, Packet::Dial);
        }
    }

    fn send(&mut self, peer: usize, message: &Message) {
        match message {
            Message::Ping | Message::Pong => self.wires.counts.heartbeats += 1,
            _ => self.wires.counts.messages += 1,
        }
        if matches!(message, Message::Notice(_)) {
            self.step(true);
        }
        self.post(peer, Packet::Message(message.clone()));
    }

    fn hang_up(&mut self, peer: usize, error: Option<TransportError>, last_message: Option<&Message>) {
        let path = self.path(peer, self.rank);
        let was_open = path.ending.is_none() && (path.is_connected || path.is_accepted);
        path.ending = path.ending.take().or(error);
        if was_open {
            last_message.iter().for_each(|message| self.send(peer, message));
            self.post(peer, Packet::HangUp);
        }
    }

    fn heard(&self, peer: usize) -> u64 {
        self.wires.paths.get(&(peer, self.rank)).map_or(0, |path| path.heard)
    }

    fn take_link_use(&mut self, peer: usize) -> bool {
        std::mem::take(&mut self.path(self.rank, peer).has_sent_frames)
    }

    fn is_half_open(&self, peer: usize) -> bool {
        self.wires.paths.get(&(peer, self.rank)).is_some_and(|path| path.is_accepted && !path.is_cut)
    }

    fn name(&self, peer: usize) -> String {
        format!("rank {peer}")
    }

    fn attempts(&self, _: usize) -> String {
        "tried the simulated network".into()
    }

    fn report(&mut self, event: Event) {
        self.events.push_back(event);
    }
}
