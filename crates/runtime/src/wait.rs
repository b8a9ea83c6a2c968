//! How a thread waits for its calls, and how their deadlines wake it.

use std::{
    hint,
    sync::{
        Arc,
        atomic::{
            AtomicBool, AtomicU64,
            Ordering::{Relaxed, SeqCst},
        },
    },
    thread,
    time::{Duration, Instant},
};

use allfold_transport::{Doorbell, Transport};

use crate::outcome::Progress;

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
/// A sleep lasts a quarter of the wait so far, within these bounds, unless the doorbell or a deadline
/// ends it. The bounds only matter for a user's transport that fails to ring.
const SHORTEST_SLEEP: Duration = Duration::from_millis(20);
const LONGEST_SLEEP: Duration = Duration::from_secs(5);
/// The longest sleep of a caller that has an interrupt to ask.
const INTERRUPTIBLE_SLEEP: Duration = Duration::from_millis(80);
/// The longest sleep while a device is at work or a link is locked, since neither rings the doorbell.
const BUSY_SLEEP: Duration = Duration::from_micros(50);

/// Time as allfold's own simulation tells it. It is no part of the API, and may change.
pub trait SimulatedClock: Send + Sync {
    /// The time since the simulation began.
    fn now(&self) -> Duration;

    /// Lets the other ranks run, for `longest` or until this one is woken.
    fn pause(&self, longest: Duration);
}

/// Tells whether a wait should end, as after Ctrl-C.
pub(crate) type Interrupt = Arc<dyn Fn() -> bool + Send + Sync>;

/// A span of time that starts when it is first asked about, so that a quick call never reads the clock.
pub(crate) struct Deadline {
    span: Duration,
    /// In nanoseconds on the waiter's clock.
    end: Option<u64>,
}

impl Deadline {
    #[inline]
    pub fn new(span: Duration) -> Self {
        Self { span, end: None }
    }

    /// One that ends at this time on the waiter's clock.
    #[inline]
    pub fn at(end: Duration) -> Self {
        Self { span: Duration::ZERO, end: Some(nanos(end)) }
    }

    /// Whether it has never been asked.
    #[inline]
    pub fn is_new(&self) -> bool {
        self.end.is_none()
    }

    /// If it has not ended, no thread of the rank sleeps past its end.
    #[inline]
    pub fn has_ended(&mut self, waiter: &Waiter) -> bool {
        let end = match self.end {
            Some(end) if waiter.now.load(Relaxed) >= end => return true,
            Some(end) => end,
            None => *self.end.insert(nanos(waiter.tick().saturating_add(self.span))),
        };
        if end < waiter.alarm.load(SeqCst) {
            waiter.alarm.fetch_min(end, SeqCst);
        }
        false
    }
}

fn nanos(time: Duration) -> u64 {
    time.as_nanos().try_into().unwrap_or(u64::MAX)
}

/// What one rank's waiting threads share. Times are nanoseconds since `epoch`.
pub(crate) struct Waiter {
    transport: Arc<dyn Transport>,
    doorbell: Doorbell,
    interrupt: Option<Interrupt>,
    clock: Option<Arc<dyn SimulatedClock>>,
    pub epoch: Instant,
    /// The time of the last look at the clock.
    now: AtomicU64,
    /// The earliest deadline. Once it passes it is cleared, and every call is polled and sets it anew.
    alarm: AtomicU64,
    alarms_rung: AtomicU64,
    /// Counts the polls that got somewhere.
    advances: AtomicU64,
    /// Counts the polls that found a device or a link busy.
    busy_polls: AtomicU64,
    /// Whether other threads want this core, so that spinning would only hold them up.
    crowded: AtomicBool,
    /// The time before which no thread yields.
    yields_from: AtomicU64,
    /// Whether frames arrive without the transport being polled.
    is_all_shared: bool,
}

impl Waiter {
    pub fn new(
        transport: Arc<dyn Transport>,
        interrupt: Option<Interrupt>,
        clock: Option<Arc<dyn SimulatedClock>>,
        is_all_shared: bool,
    ) -> Self {
        Self {
            doorbell: transport.doorbell().clone(),
            epoch: Instant::now(),
            now: AtomicU64::new(0),
            alarm: AtomicU64::new(u64::MAX),
            alarms_rung: AtomicU64::new(0),
            advances: AtomicU64::new(0),
            busy_polls: AtomicU64::new(0),
            crowded: AtomicBool::new(false),
            yields_from: AtomicU64::new(if clock.is_some() { u64::MAX } else { 0 }),
            transport,
            interrupt,
            clock,
            is_all_shared,
        }
    }

    /// Changes whenever a deadline has passed.
    pub fn alarms_rung(&self) -> u64 {
        self.alarms_rung.load(SeqCst)
    }

    /// How often a caller's first poll may look for a frame that is about to come.
    #[inline]
    pub fn quick_spins(&self) -> u32 {
        if self.is_all_shared && !self.crowded.load(Relaxed) { QUICK_SPINS } else { 0 }
    }

    /// Tells the waiting threads what a poll achieved.
    #[inline]
    pub fn report(&self, progress: Progress) {
        match progress {
            Progress::Stalled => {}
            Progress::Busy => drop(self.busy_polls.fetch_add(1, Relaxed)),
            Progress::Advanced | Progress::Finished => {
                self.advances.fetch_add(1, Relaxed);
                self.wake_others();
            }
        }
    }

    /// Wakes this rank's other threads, whose calls may have been stuck behind the one that moved.
    #[inline]
    pub fn wake_others(&self) {
        self.doorbell.ring();
    }

    /// Polls until `is_done`, and no further. With nothing to do it spins, then yields, then sleeps.
    ///
    /// A caller's thread gives `abort`, which is called if the interrupt says so.
    pub fn wait_until(&self, abort: Option<&dyn Fn()>, is_done: &mut dyn FnMut() -> bool) {
        let mut interrupt = self.interrupt.as_ref().zip(abort);
        let mut advances = self.advances.load(Relaxed);
        let (mut polls, mut idle_polls, mut advancing_polls) = (0u32, 0, 0u32);
        let (mut idle_since, mut asked_at) = (None, None);
        while !is_done() {
            polls = polls.wrapping_add(1);
            let mut time = polls.is_multiple_of(SPINS).then(|| self.tick());
            let seen = std::mem::replace(&mut advances, self.advances.load(Relaxed));
            if seen != advances {
                (idle_polls, idle_since, advancing_polls) = (0, None, advancing_polls.saturating_add(1));
                if advancing_polls > QUICK_ADVANCES {
                    time = Some(self.tick());
                }
            } else if idle_polls < SPINS && !self.crowded.load(Relaxed) {
                idle_polls += 1;
                hint::spin_loop();
            } else {
                let now = *time.insert(self.tick());
                let idle = now - *idle_since.get_or_insert(now);
                if idle < YIELD_FOR && nanos(now) >= self.yields_from.load(Relaxed) {
                    self.yield_core(now);
                } else {
                    let longest = if interrupt.is_some() { INTERRUPTIBLE_SLEEP } else { LONGEST_SLEEP };
                    if self.sleep(now, (idle / 4).clamp(SHORTEST_SLEEP, longest), advances, is_done) {
                        return;
                    }
                    time = Some(self.tick());
                }
            }
            if let (Some(now), Some((is_interrupted, abort))) = (time, interrupt)
                && now - *asked_at.get_or_insert(now) >= INTERRUPT_INTERVAL
            {
                asked_at = Some(now);
                // The question may block, as Python's does for its lock.
                self.transport.rest();
                if is_interrupted() {
                    abort();
                    interrupt = None;
                }
            }
            self.transport.poll();
        }
    }

    /// Yields, and learns from how long that takes who else wants the core.
    fn yield_core(&self, now: Duration) {
        thread::yield_now();
        let taken = self.tick() - now;
        self.crowded.store(taken > CONTENDED_YIELD, Relaxed);
        if taken > LOST_SLICE {
            // One lost slice alone may be a passing daemon.
            let is_habit = now < Duration::from_nanos(self.yields_from.load(Relaxed)).saturating_add(taken);
            let ban = if is_habit { YIELD_BAN * taken.min(SHORTEST_SLEEP) } else { Duration::ZERO };
            self.yields_from.store((now + taken + ban).as_nanos() as u64, Relaxed);
        }
    }

    /// Sleeps for `longest` at most after one last poll, and tells whether that poll was the end.
    fn sleep(
        &self,
        now: Duration,
        longest: Duration,
        advances: u64,
        is_done: &mut dyn FnMut() -> bool,
    ) -> bool {
        let (alarm, busy_polls) = (self.alarm.load(SeqCst), self.busy_polls.load(Relaxed));
        let timeout = longest.min(Duration::from_nanos(alarm).saturating_sub(now));
        let (mut done, mut is_busy) = (false, false);
        let mut has_work = || {
            done = is_done();
            is_busy = self.busy_polls.load(Relaxed) != busy_polls;
            done || is_busy || self.advances.load(Relaxed) != advances || self.alarm.load(SeqCst) < alarm
        };
        self.transport.rest();
        match &self.clock {
            Some(clock) => drop((!has_work()).then(|| clock.pause(timeout))),
            None => self.doorbell.sleep_unless(timeout, has_work),
        }
        if is_busy && !done && self.advances.load(Relaxed) == advances {
            thread::sleep(BUSY_SLEEP);
        }
        done
    }

    /// What [`Waiter::tick`] last read, on any thread.
    #[inline]
    pub fn last_tick(&self) -> Duration {
        Duration::from_nanos(self.now.load(Relaxed))
    }

    /// Reads the clock, and rings the alarm if it is due.
    pub fn tick(&self) -> Duration {
        let now = self.clock.as_ref().map_or_else(|| self.epoch.elapsed(), |clock| clock.now());
        self.now.fetch_max(nanos(now), Relaxed);
        if nanos(now) >= self.alarm.load(SeqCst) {
            self.alarm.store(u64::MAX, SeqCst);
            self.alarms_rung.fetch_add(1, SeqCst);
            self.wake_others();
        }
        now
    }
}
