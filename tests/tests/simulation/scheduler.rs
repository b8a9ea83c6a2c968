//! Simulated time. Each rank has a thread, but only one runs at once, so a seed fixes a whole run.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{Arc, Condvar, Mutex, MutexGuard},
    time::Duration,
};

use allfold::SimulatedClock;
use allfold_tests::Random;

/// Far beyond all the deadlines of a run together.
const END_OF_TIME: Duration = Duration::from_secs(120);

type Action = Box<dyn FnOnce() + Send>;

pub struct Scheduler {
    state: Mutex<State>,
    turns: Vec<Condvar>,
}

struct State {
    now: Duration,
    random: Random,
    running: Option<usize>,
    /// When each rank runs next; `None` once it has ended.
    alarms: Vec<Option<Duration>>,
    /// The same, in order of time.
    queue: BTreeSet<(Duration, usize)>,
    /// By time, and then in the order of their making.
    actions: BTreeMap<(Duration, u64), Action>,
    actions_made: u64,
}

impl State {
    fn set_alarm(&mut self, rank: usize, alarm: Option<Duration>) {
        if let Some(old) = std::mem::replace(&mut self.alarms[rank], alarm) {
            self.queue.remove(&(old, rank));
        }
        self.queue.extend(alarm.map(|alarm| (alarm, rank)));
    }
}

impl Scheduler {
    pub fn new(size: usize, random: Random) -> Arc<Self> {
        let (now, alarms) = (Duration::ZERO, vec![Some(Duration::ZERO); size]);
        let queue = (0..size).map(|rank| (now, rank)).collect();
        let state =
            State { now, random, running: None, alarms, queue, actions: BTreeMap::new(), actions_made: 0 };
        Arc::new(Self { state: Mutex::new(state), turns: (0..size).map(|_| Condvar::new()).collect() })
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn now(&self) -> Duration {
        self.lock().now
    }

    /// A time up to `longest`, once in `odds` times, and otherwise none.
    pub fn delay(&self, odds: usize, longest: Duration) -> Duration {
        let random = &mut self.lock().random;
        let micros = if random.below(odds) == 0 { random.below(longest.as_micros() as usize) } else { 0 };
        Duration::from_micros(micros as u64)
    }

    /// Runs `action` at `time`, as a transport's background thread would.
    pub fn at(&self, time: Duration, action: impl FnOnce() + Send + 'static) {
        let state = &mut *self.lock();
        state.actions_made += 1;
        state.actions.insert((time, state.actions_made), Box::new(action));
    }

    /// Ends the pause of `rank`.
    pub fn wake(&self, rank: usize) {
        let state = &mut *self.lock();
        state.set_alarm(rank, state.alarms[rank].map(|alarm| alarm.min(state.now)));
    }

    /// Runs `body` as `rank`, in its turns.
    pub fn run<R>(&self, rank: usize, body: impl FnOnce() -> R) -> R {
        struct End<'a>(&'a Scheduler, usize);
        impl Drop for End<'_> {
            fn drop(&mut self) {
                self.0.lock().set_alarm(self.1, None);
                self.0.hand_on();
            }
        }
        self.await_turn(rank);
        let _end = End(self, rank);
        body()
    }

    /// Lets the others run for `longest`, or until `rank` is woken.
    pub fn pause(&self, rank: usize, longest: Duration) {
        let now = self.now();
        assert!(now < END_OF_TIME, "rank {rank} hangs");
        self.lock().set_alarm(rank, Some(now + longest));
        self.hand_on();
        self.await_turn(rank);
    }

    /// Keeps `rank` from running for `span`, as if it computed.
    pub fn stall(&self, rank: usize, span: Duration) {
        let end = self.now() + span;
        while self.now() < end {
            self.pause(rank, end - self.now());
        }
    }

    fn await_turn(&self, rank: usize) {
        drop(self.turns[rank].wait_while(self.lock(), |state| state.running != Some(rank)));
    }

    /// Runs the actions that are due before any rank, and then gives the next rank its turn.
    pub fn hand_on(&self) {
        loop {
            let mut state = self.lock();
            let Some(&(alarm, _)) = state.queue.first() else {
                // The actions hold this scheduler, and heartbeats would go on for ever.
                let actions = std::mem::take(&mut state.actions);
                return drop((state, actions));
            };
            if let Some(next) = state.actions.first_entry()
                && next.key().0 <= alarm
            {
                let ((time, _), action) = next.remove_entry();
                state.now = state.now.max(time);
                drop(state);
                action();
                continue;
            }
            state.now = state.now.max(alarm) + Duration::from_micros(1);
            let due = state.queue.range(..=(state.now, usize::MAX)).take(16);
            let due: Vec<usize> = due.map(|&(_, rank)| rank).collect();
            let rank = state.random.pick(&due);
            state.running = Some(rank);
            drop(state);
            return self.turns[rank].notify_one();
        }
    }
}

/// One rank's view of the time.
pub struct Clock(pub Arc<Scheduler>, pub usize);

impl SimulatedClock for Clock {
    fn now(&self) -> Duration {
        self.0.now()
    }

    fn pause(&self, longest: Duration) {
        self.0.pause(self.1, longest);
    }
}
