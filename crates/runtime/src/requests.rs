//! Running sends and receives to their end, all at once.

use std::{future::poll_fn, sync::atomic::Ordering, task::Poll};

use crate::{
    executor::{Counters, Names, PeerLabel, Progress},
    p2p::{Contents, TagMatcher, Transfer, TransferFault},
};
use allfold_device::Queue;

use crate::{
    CallOptions, Group,
    deadline::{Deadline, GracePeriod, contain, explain},
    describe,
    trace::CallSpan,
};
use crate::{Error, ErrorKind, Result, error::Cause};

/// A send or a receive, with its buffer bound to a queue.
pub struct Request<Q> {
    pub queue: Q,
    pub state: RequestState,
}

/// The part of a [`Request`] that does not depend on the device.
pub struct RequestState {
    id: u64,
    is_send: bool,
    /// A rank of the world; `None` until a receive from any rank has its message.
    peer: Option<usize>,
    tag: u64,
    contents: Contents,
    transfer: Option<Transfer>,
    finished: bool,
}

impl<Q> Request<Q> {
    pub fn new(queue: Q, id: u64, is_send: bool, peer: Option<usize>, tag: u64, contents: Contents) -> Self {
        Self {
            queue,
            state: RequestState { id, is_send, peer, tag, contents, transfer: None, finished: false },
        }
    }

    /// The other rank's number in the world, once the transfer has ended.
    pub fn peer(&self) -> Option<usize> {
        self.state.peer
    }
}

impl Group {
    /// A name for a send or a receive, which no other of this rank in the group has.
    pub fn transfer_id(&self) -> u64 {
        self.transfers.fetch_add(1, Ordering::Relaxed)
    }

    /// Withdraws receive `id` unless a message has matched it, and tells whether it did.
    pub fn cancel(&self, id: u64) -> bool {
        let is_cancelled = self.matcher.lock().cancel(id);
        self.engine.wake_others();
        is_cancelled
    }

    /// Runs `requests` together, so that their order cannot cause a deadlock.
    pub async fn transfer<Q: Queue>(
        &self,
        requests: &mut [Request<Q>],
        options: &CallOptions<'_>,
    ) -> Result<Counters> {
        let (mut deadline, mut grace) = (Deadline::new(options.timeout), GracePeriod::default());
        let mut counters = Counters { steps: 1, ..Counters::default() };
        let calls = || requests.iter().map(|request| request.state.describe()).collect::<Vec<_>>().join(", ");
        let _span = CallSpan::open(&self.health, None, calls);
        if requests.iter().any(|request| request.state.peer.is_none()) {
            self.health.watch_a_member(&*self.engine.transport);
        }
        let unfinished = Unfinished(self);
        let outcome = poll_fn(|_| {
            if let [Request { state, .. }] = requests
                && !options.is_blocking
                && self.matcher.lock().take_cancellation(state.id)
            {
                let message = format!("{} was cancelled", state.describe());
                return Poll::Ready(Err(Error::new(ErrorKind::Cancelled, message)));
            }
            if self.health.is_disturbed()
                && let Some(failure) = self.health.failure()
            {
                // Once this rank has seen the failure, it must not be waited for in a collective.
                return Poll::Ready(Err(self.fail_now(failure.cause)));
            }
            for Request { queue, state } in requests.iter_mut().filter(|request| !request.state.finished) {
                let cause = match contain(self, || state.poll(self, &options.names, queue, &mut counters)) {
                    Ok(None) => None,
                    Ok(Some(certain)) => Some(certain),
                    Err(cause) => grace.filter(cause, self.engine.now()),
                };
                if let Some(cause) = cause {
                    return Poll::Ready(Err(self.fail_now(cause)));
                }
            }
            match requests.iter().find(|request| !request.state.finished) {
                None => Poll::Ready(Ok(counters)),
                Some(Request { state, .. }) if deadline.has_ended(self.engine.now()) => {
                    let message = deadline.timed_out(&state.describe(), self);
                    Poll::Ready(Err(self.fail_now(Cause::new(
                        ErrorKind::Timeout,
                        message,
                        state.peer.as_slice(),
                    ))))
                }
                Some(_) => Poll::Pending,
            }
        })
        .await;
        std::mem::forget(unfinished);
        outcome
    }
}

/// Fails the group if a panic abandons its transfers, which would take the messages of later ones.
struct Unfinished<'a>(&'a Group);

impl Drop for Unfinished<'_> {
    fn drop(&mut self) {
        self.0.abort("it abandoned a send or a receive");
    }
}

impl RequestState {
    /// Advances the transfer. A cause in `Ok` is a goodbye that leaves it no way to end.
    fn poll(
        &mut self,
        group: &Group,
        names: &Names,
        queue: &mut dyn Queue,
        counters: &mut Counters,
    ) -> Result<Option<Cause>, Cause> {
        let mut matcher = group.matcher.lock();
        // What happens to a rank after it has left the group is no matter for a receive from any rank.
        let remaining: Option<Vec<_>> = (self.peer.is_none() && group.health.is_disturbed()).then(|| {
            group
                .health
                .members
                .iter()
                .copied()
                .filter(|&rank| !self.is_gone(group, &matcher, rank))
                .collect()
        });
        let senders = remaining.as_ref().unwrap_or(&group.health.members);
        let transfer = self.transfer.get_or_insert_with(|| match self.peer {
            Some(peer) if self.is_send => {
                Transfer::send(&mut matcher, self.id, peer, self.tag, self.contents)
            }
            peer => Transfer::receive(&mut matcher, self.id, peer, self.tag, self.contents),
        });
        let outcome = group.engine.with_links(|mux| transfer.poll(&mut matcher, senders, names, mux, queue));
        let (awaits_peer, bytes) = (transfer.awaits_peer(), transfer.bytes_moved() as u64);
        self.peer = transfer.peer();
        let progress = match outcome {
            Ok(progress) => Ok(progress),
            Err(TransferFault::Fault(fault)) => Err(explain(group, names, fault)),
            Err(TransferFault::Contents(peer, sent, label)) => {
                return Err(self.mismatch(group, peer, sent, [&label, &names.into()]));
            }
        };
        if awaits_peer
            && group.health.is_disturbed()
            && matches!(progress, Ok(Progress::Stalled) | Err(Cause { kind: ErrorKind::Left, .. }))
            && let Some(cause) = self.all_gone(group, &matcher)
        {
            return Ok(Some(cause));
        }
        let progress = progress?;
        group.engine.report(progress);
        if progress == Progress::Finished {
            self.finished = true;
            *(if self.is_send { &mut counters.bytes_sent } else { &mut counters.bytes_received }) += bytes;
        }
        Ok(None)
    }

    /// The cause, if every rank that could end this transfer has left and all its messages are in.
    fn all_gone(&self, group: &Group, matcher: &TagMatcher) -> Option<Cause> {
        let others: Vec<usize> = self.peer.map_or_else(|| group.health.peers().collect(), |peer| vec![peer]);
        let cause = match others[..] {
            [] => return None,
            [only] => group.health.left(only),
            _ => Cause::new(ErrorKind::Left, format!("{} left", describe::ranks(&others)), others.clone()),
        };
        others
            .into_iter()
            .all(|rank| self.is_gone(group, matcher, rank))
            .then(|| cause.within(self.describe()))
    }

    /// Whether `rank` has left, and can do no more for this transfer.
    fn is_gone(&self, group: &Group, matcher: &TagMatcher, rank: usize) -> bool {
        let departure = group.health.departure(rank);
        departure.is_some_and(|departure| self.is_send || matcher.messages_seen(rank) >= departure.messages)
    }

    fn mismatch(&self, group: &Group, peer: usize, sent: Contents, labels: [&PeerLabel; 2]) -> Cause {
        let [theirs, ours] = describe::labels(labels);
        let rank = group.health.own_rank();
        let (send, receive) = (describe(true, Some(rank), self.tag, sent), self.describe());
        let message = format!("rank {peer} called {send}{theirs} but rank {rank} called {receive}{ours}");
        Cause::new(ErrorKind::Mismatch, message, [peer, rank])
    }

    fn describe(&self) -> String {
        describe(self.is_send, self.peer, self.tag, self.contents)
    }
}

fn describe(is_send: bool, peer: Option<usize>, tag: u64, contents: Contents) -> String {
    let (name, direction) = if is_send { ("send", "to") } else { ("receive", "from") };
    let peer = peer.map_or("any rank".to_owned(), |peer| format!("rank {peer}"));
    let element = describe::element(contents.element, contents.element_bytes);
    format!("{name}({element}, {}, {direction} {peer}, tag {tag})", contents.count)
}
