//! Tells a peer that is busy from one that has died or been cut off.

use std::time::Duration;

use super::End;

/// How often peers are checked, which bounds how late an exit is noticed.
pub(super) fn check_interval(liveness: Duration) -> Duration {
    (liveness / 10).clamp(Duration::from_millis(1), Duration::from_millis(200))
}

/// One peer's signs of life.
///
/// A quiet peer is pinged, and QUIC makes its background thread answer. So ranks need not agree on
/// the liveness timeout.
pub(super) struct Pulse {
    liveness: Duration,
    /// The peer's process, if this one can see it.
    pid: Option<u32>,
    frames_heard: u64,
    silence: Duration,
}

impl Pulse {
    pub fn new(liveness: Duration, pid: Option<u32>) -> Self {
        Self { liveness, pid, frames_heard: 0, silence: Duration::ZERO }
    }

    /// Takes in that `elapsed` has passed, and tells whether to ping the peer.
    pub fn check(&mut self, frames_heard: u64, elapsed: Duration) -> Result<bool, End> {
        if std::mem::replace(&mut self.frames_heard, frames_heard) != frames_heard {
            self.silence = Duration::ZERO;
        } else {
            // A long gap means that this process was stopped, and asked nothing meanwhile.
            self.silence += elapsed.min(self.liveness / 4);
        }
        // The peer owes no answer until it is pinged, so its time runs from then.
        let first_ping = (self.liveness / 10).min(Duration::from_secs(1));
        match self.silence.checked_sub(first_ping) {
            Some(unanswered) if unanswered >= self.liveness => Err(End::Silent(self.liveness)),
            unanswered => Ok(unanswered.is_some()),
        }
    }

    pub fn has_exited(&self) -> bool {
        self.pid.is_some_and(has_exited)
    }
}

/// Asks about the process itself, since a forked child may keep its sockets open. Holding no
/// descriptor between checks leaves them to the program, however many peers there are.
#[cfg(target_os = "linux")]
fn has_exited(pid: u32) -> bool {
    use rustix::{
        event::{PollFd, PollFlags, Timespec, poll},
        io::Errno,
        process::{Pid, PidfdFlags, pidfd_open, test_kill_process},
    };

    let Some(pid) = i32::try_from(pid).ok().and_then(Pid::from_raw) else { return false };
    match pidfd_open(pid, PidfdFlags::empty()) {
        Ok(process) => poll(&mut [PollFd::new(&process, PollFlags::IN)], Some(&Timespec::default())) == Ok(1),
        // Where the kernel or a sandbox has no pidfd, an exit shows once the process is reaped.
        Err(_) => test_kill_process(pid) == Err(Errno::SRCH),
    }
}

#[cfg(not(target_os = "linux"))]
fn has_exited(_: u32) -> bool {
    false
}

#[cfg(test)]
mod tests {
    use super::*;

    const LIVENESS: Duration = Duration::from_secs(10);

    #[test]
    fn a_silent_peer_is_pinged_and_then_lost() {
        let mut pulse = Pulse::new(LIVENESS, None);
        let step = Duration::from_millis(500);
        assert_eq!(pulse.check(0, step), Ok(false));
        for _ in 0..20 {
            assert_eq!(pulse.check(0, step), Ok(true));
        }
        assert_eq!(pulse.check(0, step), Err(End::Silent(LIVENESS)));
    }

    #[test]
    fn time_for_which_this_process_was_stopped_does_not_count() {
        let mut pulse = Pulse::new(LIVENESS, None);
        assert_eq!(pulse.check(0, Duration::from_secs(3600)), Ok(true));
        assert_eq!(pulse.check(1, Duration::from_millis(200)), Ok(false));
    }
}
