//! Calls one rank at each of its addresses, again and again, until one authenticates.

use std::{
    fmt,
    time::{Duration, Instant},
};

use super::message::{Contact, MAX_ADDRESSES};
use crate::quic::{ConnectionId, End, Endpoint};

/// The head start that an address has over the next, so that the likeliest wins if it works.
const STAGGER: Duration = Duration::from_millis(25);

/// The pause after all addresses were tried. QUIC repeats each call meanwhile, ever more slowly.
const ROUND_PAUSE: Duration = Duration::from_secs(1);

/// The same for a rank that is known to listen. If it is slow to answer, more calls only slow it more.
const LISTENER_PAUSE: Duration = Duration::from_secs(10);

/// A refusal comes from the last job on that port, which may be just about to close.
const FIRST_REFUSAL_PAUSE: Duration = Duration::from_millis(1);

pub(super) struct Dialer {
    contact: Contact,
    next_address: usize,
    due: Instant,
    round_pause: Duration,
    refusal_pause: Duration,
    calls: Vec<ConnectionId>,
    last_answer: Option<End>,
    /// While one call has got through, no other is made.
    is_answered: bool,
}

impl Dialer {
    pub fn new(mut contact: Contact) -> Self {
        contact.addresses.truncate(MAX_ADDRESSES);
        Self {
            contact,
            next_address: 0,
            due: Instant::now(),
            round_pause: ROUND_PAUSE,
            refusal_pause: FIRST_REFUSAL_PAUSE,
            calls: Vec::new(),
            last_answer: None,
            is_answered: false,
        }
    }

    /// For a rank on the roster, which has come already.
    pub fn to_listener(contact: Contact) -> Self {
        Self { round_pause: LISTENER_PAUSE, ..Self::new(contact) }
    }

    /// Makes the next call if it is due, and tells when the one after is.
    pub fn advance(&mut self, endpoint: &Endpoint, now: Instant) -> Instant {
        if self.is_answered {
            return now + ROUND_PAUSE;
        }
        while self.due <= now {
            let address = self.contact.addresses.get(self.next_address);
            let call = address.and_then(|&address| endpoint.dial(address, self.contact.door));
            self.calls.extend(call);
            self.next_address += 1;
            if self.next_address >= self.contact.addresses.len() {
                (self.next_address, self.due) = (0, now + self.round_pause);
            } else if call.is_some() {
                self.due = now + STAGGER;
            }
        }
        self.due
    }

    pub fn made(&self, call: ConnectionId) -> bool {
        self.calls.contains(&call)
    }

    pub fn call_failed(&mut self, call: ConnectionId, end: End) {
        self.calls.retain(|&other| other != call);
        self.is_answered = false;
        if !matches!(end, End::Silent(_)) {
            self.due = self.due.min(Instant::now() + self.refusal_pause);
            self.refusal_pause = (2 * self.refusal_pause).min(ROUND_PAUSE);
            self.last_answer = Some(end);
        }
    }

    /// Gives up every call but `winner`, and lists them. Calling resumes if the winner fails.
    pub fn keep_only(&mut self, winner: Option<ConnectionId>) -> impl Iterator<Item = ConnectionId> {
        self.is_answered = winner.is_some();
        self.calls.extract_if(.., move |&mut call| Some(call) != winner)
    }

    /// The addresses that are tried, as a list in words.
    pub fn addresses(&self) -> String {
        self.contact.addresses.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ")
    }
}

/// What was tried, and what to check.
impl fmt::Display for Dialer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "tried {}; ", self.addresses())?;
        match (&self.last_answer, &self.contact.addresses[..]) {
            (Some(End::Refused), _) => f.write_str("a job there has formed already, or is another one"),
            (Some(end), _) => write!(f, "what answered {end}"),
            (None, [only]) if only.ip().is_loopback() => f.write_str(
                "it must be running on this host, UDP must be open, and all ranks must use the same one of \
                 127.0.0.1 and ::1",
            ),
            (None, _) => f.write_str("it must be running, and UDP must be open between the hosts"),
        }
    }
}
