//! Tells a peer that is busy from one that has died or been cut off.

use std::time::Duration;

/// How often peers are checked, which bounds how late an exit is noticed.
pub fn check_interval(liveness: Duration) -> Duration {
    (liveness / 10).clamp(Duration::from_millis(1), Duration::from_millis(200))
}

/// What a check finds.
#[derive(Debug, PartialEq)]
pub(crate) enum Verdict {
    Alive,
    /// The peer is to be pinged. Its reactor answers, so ranks need not agree on the timeout.
    Quiet,
    Silent,
}

/// One peer's signs of life.
#[derive(Default)]
pub(crate) struct Heartbeat {
    heard: u64,
    pub silence: Duration,
}

impl Heartbeat {
    /// Takes in that `elapsed` has passed, and that the count of signs of life is now `heard`.
    pub fn check(&mut self, heard: u64, elapsed: Duration, liveness: Duration) -> Verdict {
        if std::mem::replace(&mut self.heard, heard) != heard {
            self.silence = Duration::ZERO;
        } else {
            // A long gap means that this process was stopped, and asked nothing meanwhile.
            self.silence += elapsed.min(liveness / 4);
        }
        // The peer owes no answer until it is pinged, so its time runs from then.
        match self.silence.checked_sub((liveness / 10).min(Duration::from_secs(1))) {
            Some(unanswered) if unanswered >= liveness => Verdict::Silent,
            Some(_) => Verdict::Quiet,
            None => Verdict::Alive,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIVENESS: Duration = Duration::from_secs(10);

    #[test]
    fn a_silent_peer_is_pinged_and_then_lost() {
        let mut heartbeat = Heartbeat::default();
        let mut check = || heartbeat.check(0, Duration::from_millis(500), LIVENESS);
        assert_eq!(check(), Verdict::Alive);
        for _ in 0..20 {
            assert_eq!(check(), Verdict::Quiet);
        }
        assert_eq!(check(), Verdict::Silent);
    }

    #[test]
    fn time_for_which_this_process_was_stopped_does_not_count() {
        let mut heartbeat = Heartbeat::default();
        assert_eq!(heartbeat.check(0, Duration::from_secs(3600), LIVENESS), Verdict::Quiet);
        assert_eq!(heartbeat.check(1, Duration::from_millis(200), LIVENESS), Verdict::Alive);
    }
}
