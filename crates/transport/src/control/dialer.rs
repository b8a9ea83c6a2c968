//! When to dial each of a rank's addresses by each protocol, again and again until one answers.

use std::{
    fmt,
    net::SocketAddr,
    ops::RangeInclusive,
    time::{Duration, Instant},
};

use super::peers::MAX_ADDRESSES;
use crate::sockets::{End, Protocol};

/// The head start that an address has over the next, so that the likeliest wins if it works.
const STAGGER: Duration = Duration::from_millis(25);

/// A refusal may come from the last job on that port, which is just about to close.
const FIRST_RETRY: Duration = Duration::from_millis(1);
const LONGEST_RETRY: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct Dialer(Vec<Schedule>);

struct Schedule {
    protocol: Protocol,
    addresses: Vec<SocketAddr>,
    next: usize,
    due: Instant,
    /// The pause after this round, and the longest.
    pauses: RangeInclusive<Duration>,
    retry: Duration,
    last_answer: Option<End>,
}

impl Dialer {
    /// Also dials `addresses` by `protocol`, after `delay`. The pause after each round doubles
    /// within `pauses`. The system or QUIC repeats each attempt meanwhile.
    pub fn with(
        mut self,
        protocol: Protocol,
        addresses: impl IntoIterator<Item = SocketAddr>,
        delay: Duration,
        pauses: RangeInclusive<Duration>,
    ) -> Self {
        let (addresses, due) = (addresses.into_iter().take(MAX_ADDRESSES).collect(), Instant::now() + delay);
        self.0.push(Schedule {
            protocol,
            addresses,
            next: 0,
            due,
            pauses,
            retry: FIRST_RETRY,
            last_answer: None,
        });
        self
    }

    /// What to try now, if anything.
    pub fn next(&mut self, now: Instant) -> Option<(Protocol, SocketAddr)> {
        let schedule = self.0.iter_mut().find(|schedule| schedule.due <= now)?;
        let address = schedule.addresses.get(schedule.next).copied();
        schedule.next = (schedule.next + 1) % schedule.addresses.len().max(1);
        schedule.due = now + STAGGER;
        if schedule.next == 0 {
            let (pause, longest) = schedule.pauses.clone().into_inner();
            (schedule.due, schedule.pauses) = (now + pause, (2 * pause).min(longest)..=longest);
        }
        Some((schedule.protocol, address?))
    }

    /// When [`Dialer::next`] next gives something.
    pub fn due(&self) -> Option<Instant> {
        self.0.iter().map(|schedule| schedule.due).min()
    }

    /// Takes in that an attempt has failed, which brings the next by that protocol forward.
    pub fn failed(&mut self, protocol: Protocol, end: End) {
        if let Some(schedule) = self.schedule(protocol).filter(|_| !matches!(end, End::Silent(_))) {
            schedule.due = schedule.due.min(Instant::now() + schedule.retry);
            schedule.retry = (2 * schedule.retry).min(LONGEST_RETRY);
            schedule.last_answer = Some(end);
        }
    }

    /// Starts a round by `protocol` at once.
    pub fn hurry(&mut self, protocol: Protocol) {
        if let Some(schedule) = self.schedule(protocol) {
            (schedule.next, schedule.due) = (0, Instant::now());
        }
    }

    /// The addresses that are tried first, as a list in words.
    pub fn addresses(&self) -> String {
        let addresses = self.0.iter().take(1).flat_map(|schedule| &schedule.addresses);
        addresses.map(ToString::to_string).collect::<Vec<_>>().join(", ")
    }

    fn schedule(&mut self, protocol: Protocol) -> Option<&mut Schedule> {
        self.0.iter_mut().find(|schedule| schedule.protocol == protocol)
    }
}

impl Schedule {
    /// How the last attempt that got an answer failed.
    fn last_answer(&self) -> String {
        match &self.last_answer {
            None => "no answer".into(),
            Some(End::Failed(reason)) => reason.clone(),
            Some(End::Refused) => "a job there has formed already, or is another one".into(),
            Some(end) => format!("what answered {end}"),
        }
    }
}

/// What was tried, and what to check.
impl fmt::Display for Dialer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some((first, others)) = self.0.split_first() else { return Ok(()) };
        let (addresses, answer) = (self.addresses(), first.last_answer());
        let ports = if others.is_empty() { "UDP" } else { "TCP or UDP" };
        match (first.protocol, &first.addresses[..]) {
            (Protocol::Unix, _) => write!(f, "tried its socket on this host ({answer})"),
            (Protocol::Tls, _) => write!(
                f,
                "tried TCP at {addresses} ({answer}); it must be open between the hosts (ALLFOLD_PORT fixes the port)"
            ),
            _ if first.last_answer.is_some() => write!(f, "tried {addresses}; {answer}"),
            (_, [only]) if only.ip().is_loopback() => write!(
                f,
                "tried {addresses}; it must be running on this host, {ports} must be open, and all ranks must use \
                 the same one of 127.0.0.1 and ::1"
            ),
            _ => {
                write!(f, "tried {addresses}; it must be running, and {ports} must be open between the hosts")
            }
        }?;
        others.iter().try_for_each(|tls| write!(f, " (over TCP: {})", tls.last_answer()))
    }
}
