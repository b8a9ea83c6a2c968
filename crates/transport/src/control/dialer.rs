//! When to dial each of a rank's addresses, again and again until one answers.

use std::{
    fmt,
    net::SocketAddr,
    time::{Duration, Instant},
};

use super::peers::MAX_ADDRESSES;
use crate::sockets::End;

/// The head start that an address has over the next, so that the likeliest wins if it works.
const STAGGER: Duration = Duration::from_millis(25);

/// A refusal may come from the last job on that port, which is just about to close.
const FIRST_RETRY: Duration = Duration::from_millis(1);
const LONGEST_RETRY: Duration = Duration::from_secs(1);

pub(crate) struct Dialer {
    addresses: Vec<SocketAddr>,
    next: usize,
    /// When [`Dialer::next`] next gives an address.
    pub due: Instant,
    round_pause: Duration,
    retry: Duration,
    last_answer: Option<End>,
}

impl Dialer {
    /// Waits `round_pause` after each round. The system or QUIC repeats each attempt meanwhile.
    pub fn new(mut addresses: Vec<SocketAddr>, round_pause: Duration) -> Self {
        addresses.truncate(MAX_ADDRESSES);
        Self { addresses, next: 0, due: Instant::now(), round_pause, retry: FIRST_RETRY, last_answer: None }
    }

    /// The address to try now, if any.
    pub fn next(&mut self, now: Instant) -> Option<SocketAddr> {
        if now < self.due {
            return None;
        }
        let address = self.addresses.get(self.next).copied();
        self.next = (self.next + 1) % self.addresses.len().max(1);
        self.due = now + if self.next == 0 { self.round_pause } else { STAGGER };
        address
    }

    /// Takes in that an attempt has failed, which brings the next one forward.
    pub fn failed(&mut self, end: End) {
        if !matches!(end, End::Silent(_)) {
            self.due = self.due.min(Instant::now() + self.retry);
            self.retry = (2 * self.retry).min(LONGEST_RETRY);
            self.last_answer = Some(end);
        }
    }

    /// The addresses that are tried, as a list in words.
    pub fn addresses(&self) -> String {
        self.addresses.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")
    }

    /// How the last attempt that got an answer failed.
    pub fn last_answer(&self) -> String {
        match &self.last_answer {
            None => "no answer".into(),
            Some(End::Failed(reason)) => reason.clone(),
            Some(end) => format!("what answered {end}"),
        }
    }
}

/// What was tried over QUIC, and what to check.
impl fmt::Display for Dialer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "tried {}; ", self.addresses())?;
        match (&self.last_answer, &self.addresses[..]) {
            (Some(End::Refused), _) => f.write_str("a job there has formed already, or is another one"),
            (Some(_), _) => f.write_str(&self.last_answer()),
            (None, [only]) if only.ip().is_loopback() => f.write_str(
                "it must be running on this host, UDP must be open, and all ranks must use the same one of \
                 127.0.0.1 and ::1",
            ),
            (None, _) => f.write_str("it must be running, and UDP must be open between the hosts"),
        }
    }
}
