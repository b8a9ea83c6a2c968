//! Time that passes only while the rank waits, and at no cost.

use std::{sync::Mutex, time::Duration};

use allfold::SimulatedClock;

/// The deadline of each call.
pub const TIMEOUT: Duration = Duration::from_secs(1);

/// Far past the deadlines of all calls together, and the goodbye.
const HANG: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Clock(Mutex<Duration>);

impl SimulatedClock for Clock {
    fn now(&self) -> Duration {
        *self.0.lock().unwrap()
    }

    fn pause(&self, longest: Duration) {
        *self.0.lock().unwrap() += longest;
        assert!(self.now() < HANG, "a call hangs");
    }
}
