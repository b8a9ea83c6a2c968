//! What all of one rank's groups share, and how a thread waits for it.

use std::{
    hint,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use crate::executor::Progress;
use allfold_algorithms::Algorithm;
use allfold_transport::{Doorbell, Site, Transport, mux::Mux};
use parking_lot::Mutex;

use crate::{
    Group,
    control::{ControlMessage, GroupEvent},
    progress::ProgressThread,
    registry::Registry,
};

/// Polls between looks at the clock, and before the first yield: a few microseconds.
const SPINS: u32 = 64;
/// Looks for a frame within the first poll of a short call: about two microseconds.
const QUICK_SPINS: u32 = 48;
/// A call that gets somewhere in more polls than this is long, and looks at the clock after each.
const QUICK_ADVANCES: u32 = 8;
/// How long a caller waits between two questions to its interrupt.
const INTERRUPT_INTERVAL: Duration = Duration::from_millis(20);
/// How long a thread with nothing to do yields before it sleeps. Waking costs tens of microseconds.
const YIELD_FOR: Duration = Duration::from_micros(500);
/// A yield that takes longer than this has let another thread run.
const CONTENDED_YIELD: Duration = Duration::from_micros(3);
/// A yield that takes longer than this has lost a time slice, to a thread that does not yield back.
const LOST_SLICE: Duration = Duration::from_micros(700);
/// Sleeping gets the core back sooner from such a thread, so it replaces yielding for this many
/// times as long as was lost.
const YIELD_BAN: u32 = 16;
/// The longest sleep, which is how late a deadline can be noticed.
const SLEEP: Duration = Duration::from_millis(20);
/// The longest sleep while a device is at work, since a device rings no doorbell.
const DEVICE_SLEEP: Duration = Duration::from_micros(50);
/// The longest wait for another thread to let go of the links.
const LINKS_WAIT: Duration = Duration::from_millis(1);

/// Time as allfold's own simulation tells it. It is no part of the API, and may change.
pub trait SimulatedClock: Send + Sync {
    /// The time since the simulation began.
    fn now(&self) -> Duration;

    /// Lets the other ranks run, for `longest` or until this one is woken.
    fn pause(&self, longest: Duration);
}

/// The defaults of every call, and the limits of the whole communicator.
pub struct Settings {
    pub timeout: Duration,
    pub liveness: Duration,
    pub reproducible: bool,
    pub algorithm: Option<Algorithm>,
    pub tuning: allfold_planner::Tuning,
    pub interrupt: Option<Arc<dyn Fn() -> bool + Send + Sync>>,
    pub clock: Option<Arc<dyn SimulatedClock>>,
}

/// One rank's links, clock and threads.
pub struct Engine {
    pub transport: Arc<dyn Transport>,
    pub settings: Settings,
    /// By rank of the world.
    pub sites: Vec<Site>,
    pub progress: ProgressThread,
    pub(crate) mux: Mutex<Mux>,
    pub(crate) registry: Arc<Registry>,
    pub(crate) doorbell: Doorbell,
    epoch: Instant,
    /// Nanoseconds since `epoch`, as last read by a waiting thread. A quick call never reads the clock.
    now: AtomicU64,
    /// Counts the polls that got somewhere.
    advances: AtomicU64,
    /// Counts the polls that found a device at work.
    device_waits: AtomicU64,
    /// Whether other threads want this core, so that spinning would only hold them up.
    crowded: AtomicBool,
    /// Nanoseconds since `epoch` before which no thread yields.
    yields_from: AtomicU64,
    /// Whether frames arrive without the transport being polled.
    is_all_shared: bool,
}

impl Engine {
    pub fn new(transport: Arc<dyn Transport>, settings: Settings, sites: Vec<Site>) -> Self {
        Self {
            mux: Mutex::new(Mux::new(transport.clone())),
            registry: Registry::listening_to(&transport),
            doorbell: transport.doorbell().clone(),
            progress: ProgressThread::default(),
            epoch: Instant::now(),
            now: AtomicU64::new(0),
            advances: AtomicU64::new(0),
            device_waits: AtomicU64::new(0),
            crowded: AtomicBool::new(false),
            is_all_shared: sites.iter().all(|site| site.shares_memory && site.host == sites[0].host),
            yields_from: AtomicU64::new(if settings.clock.is_some() { u64::MAX } else { 0 }),
            transport,
            settings,
            sites,
        }
    }

    /// Ends the threads and says goodbye, which may take `timeout`.
    pub fn close(&self, timeout: Duration) {
        self.progress.stop();
        let (transport, message) = (
            &*self.transport,
            ControlMessage { group: 0, event: GroupEvent::Closed { panicked: thread::panicking() } },
        );
        let peers = (0..transport.world_size()).filter(|&peer| peer != transport.rank());
        // The transport tells the others, if it has not connected them all.
        message.send(transport, peers.filter(|&peer| transport.is_connected(peer)));
        transport.close(timeout);
    }

    /// Polls with the links. Another call may hold them in a user's kernel, which must not keep this
    /// one from its deadline.
    #[inline(always)]
    pub(crate) fn with_links<E>(
        &self,
        poll: impl FnOnce(&mut Mux) -> Result<Progress, E>,
    ) -> Result<Progress, E> {
        self.mux.try_lock_for(LINKS_WAIT).map_or(Ok(Progress::DeviceBusy), |mut mux| poll(&mut mux))
    }

    /// The time of the last look at the clock.
    #[inline]
    pub(crate) fn now(&self) -> Duration {
        Duration::from_nanos(self.now.load(Relaxed))
    }

    /// How often a caller's first poll may look for a frame that is about to come.
    #[inline]
    pub(crate) fn quick_spins(&self) -> u32 {
        if self.is_all_shared && !self.crowded.load(Relaxed) { QUICK_SPINS } else { 0 }
    }

    /// Tells the waiting threads what a poll achieved.
    #[inline]
    pub(crate) fn report(&self, progress: Progress) {
        match progress {
            Progress::Stalled => {}
            Progress::DeviceBusy => drop(self.device_waits.fetch_add(1, Relaxed)),
            Progress::Advanced | Progress::Finished => {
                self.advances.fetch_add(1, Relaxed);
                self.wake_others();
            }
        }
    }

    /// Wakes this rank's other threads, whose calls may have been stuck behind the one that moved.
    #[inline]
    pub(crate) fn wake_others(&self) {
        self.doorbell.ring();
    }

    /// Polls until `is_done`, and no further. With nothing to do it spins, then yields, then sleeps.
    ///
    /// A caller's thread gives the group of its call, which the interrupt aborts.
    pub(crate) fn wait_until(&self, mut caller: Option<&Group>, is_done: &mut dyn FnMut() -> bool) {
        let mut advances = self.advances.load(Relaxed);
        let (mut polls, mut idle_polls, mut busy_polls) = (0u32, 0, 0u32);
        let (mut idle_since, mut asked_at) = (None, None);
        while !is_done() {
            polls = polls.wrapping_add(1);
            let mut time = polls.is_multiple_of(SPINS).then(|| self.tick());
            let seen = std::mem::replace(&mut advances, self.advances.load(Relaxed));
            if seen != advances {
                (idle_polls, idle_since, busy_polls) = (0, None, busy_polls.saturating_add(1));
                if busy_polls > QUICK_ADVANCES {
                    time = Some(self.tick());
                }
            } else if idle_polls < SPINS && !self.crowded.load(Relaxed) {
                idle_polls += 1;
                hint::spin_loop();
            } else {
                let now = *time.insert(self.tick());
                let may_yield = now.as_nanos() as u64 >= self.yields_from.load(Relaxed);
                if may_yield && now - *idle_since.get_or_insert(now) < YIELD_FOR {
                    self.yield_core(now);
                } else if self.sleep(advances, is_done) {
                    return;
                }
            }
            if let Some(now) = time
                && now - *asked_at.get_or_insert(now) >= INTERRUPT_INTERVAL
            {
                asked_at = Some(now);
                caller = caller.filter(|group| !self.interrupts(group));
            }
            self.transport.poll();
        }
    }

    /// Asks the user's interrupt, and aborts `group` if it says so.
    #[cold]
    fn interrupts(&self, group: &Group) -> bool {
        let Some(interrupt) = &self.settings.interrupt else { return false };
        // The question may block, as Python's does for its lock.
        self.transport.rest();
        interrupt().then(|| group.abort("it was interrupted")).is_some()
    }

    /// Yields, and learns from how long that takes who else wants the core.
    fn yield_core(&self, now: Duration) {
        thread::yield_now();
        let taken = self.tick() - now;
        self.crowded.store(taken > CONTENDED_YIELD, Relaxed);
        if taken > LOST_SLICE {
            // One lost slice alone may be a passing daemon.
            let is_habit = now < Duration::from_nanos(self.yields_from.load(Relaxed)).saturating_add(taken);
            let ban = if is_habit { YIELD_BAN * taken.min(SLEEP) } else { Duration::ZERO };
            self.yields_from.store((now + taken + ban).as_nanos() as u64, Relaxed);
        }
    }

    /// Sleeps after one last poll, and tells whether that poll was the end.
    fn sleep(&self, advances: u64, is_done: &mut dyn FnMut() -> bool) -> bool {
        if let Some(clock) = &self.settings.clock {
            clock.pause(SLEEP);
            self.tick();
            return false;
        }
        let device_waits = self.device_waits.load(Relaxed);
        let (mut done, mut device_is_busy) = (false, false);
        self.transport.rest();
        self.doorbell.sleep_unless(SLEEP, || {
            done = is_done();
            device_is_busy = self.device_waits.load(Relaxed) != device_waits;
            done || device_is_busy || self.advances.load(Relaxed) != advances
        });
        if device_is_busy && !done && self.advances.load(Relaxed) == advances {
            thread::sleep(DEVICE_SLEEP);
        }
        self.tick();
        done
    }

    fn tick(&self) -> Duration {
        let now = self.settings.clock.as_ref().map_or_else(|| self.epoch.elapsed(), |clock| clock.now());
        self.now.fetch_max(now.as_nanos() as u64, Relaxed);
        now
    }
}
