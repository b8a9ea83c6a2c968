//! The signals that the launcher catches.

use anyhow::{Context, Result};
use nix::sys::signal::SigSet;
pub use rustix::process::Signal;
use signal_hook::{
    consts::{SIGCHLD, SIGCONT, SIGINT, SIGTERM, SIGTSTP},
    iterator::Signals,
    low_level::emulate_default_handler,
};

/// Catches signals from now on, and gives what waits for the next one.
pub fn catch_signals() -> Result<impl Iterator<Item = Signal> + Send> {
    let mut signals =
        Signals::new([SIGCHLD, SIGINT, SIGTERM, SIGTSTP, SIGCONT]).context("cannot catch signals")?;
    // A parent may have left it blocked, and then no rank's end would be seen.
    SigSet::from(nix::sys::signal::SIGCHLD).thread_unblock().context("cannot unblock SIGCHLD")?;
    Ok(std::iter::repeat_with(move || signals.wait()).flatten().filter_map(Signal::from_named_raw))
}

/// Stops the launcher if the user's `signal` says so, and tells whether that asks for the job's end.
pub fn obey(signal: Signal) -> bool {
    if signal == Signal::TSTP {
        let _ = emulate_default_handler(SIGTSTP);
    }
    ![SIGTSTP, SIGCONT].contains(&signal.as_raw())
}
