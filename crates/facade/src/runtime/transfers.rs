//! Running sends and receives to their end, all at once.

use std::{future::poll_fn, sync::atomic::Ordering, task::Poll};

use allfold_algorithms::{
    executor::{Names, PeerLabel, Progress, Tally},
    post::{Contents, PostFault, PostOffice, Transfer},
};
use allfold_device::Queue;

use super::{
    CallOptions, Group, describe,
    trace::CallSpan,
    watch::{Countdown, Patience, contain, explain},
};
use crate::{Error, ErrorKind, Result, error::Cause};

/// A send or a receive, with its buffer bound to a queue.
pub(crate) struct Parcel<Q> {
    pub queue: Q,
    pub label: ParcelLabel,
}

/// The part of a [`Parcel`] that does not depend on the device.
pub(crate) struct ParcelLabel {
    id: u64,
    is_send: bool,
    /// A rank of the world; `None` until a receive from any rank has its message.
    peer: Option<usize>,
    tag: u64,
    contents: Contents,
    transfer: Option<Transfer>,
    finished: bool,
}

impl<Q> Parcel<Q> {
    pub fn new(queue: Q, id: u64, is_send: bool, peer: Option<usize>, tag: u64, contents: Contents) -> Self {
        Self {
            queue,
            label: ParcelLabel { id, is_send, peer, tag, contents, transfer: None, finished: false },
        }
    }

    /// The other rank's number in the world, once the transfer has ended.
    pub fn peer(&self) -> Option<usize> {
        self.label.peer
    }
}

impl Group {
    /// A name for a send or a receive, which no other of this rank in the group has.
    pub fn transfer_id(&self) -> u64 {
        self.transfers.fetch_add(1, Ordering::Relaxed)
    }

    /// Withdraws receive `id` unless a message has matched it, and tells whether it did.
    pub fn cancel(&self, id: u64) -> bool {
        let is_cancelled = self.office.lock().cancel(id);
        self.engine.wake_others();
        is_cancelled
    }

    /// Runs `parcels` together, so that their order cannot cause a deadlock.
    pub async fn transfer<Q: Queue>(
        &self,
        parcels: &mut [Parcel<Q>],
        options: &CallOptions<'_>,
    ) -> Result<Tally> {
        let (mut deadline, mut patience) = (Countdown::new(options.timeout), Patience::default());
        let mut tally = Tally { steps: 1, ..Tally::default() };
        let calls = || parcels.iter().map(|parcel| parcel.label.describe()).collect::<Vec<_>>().join(", ");
        let _span = CallSpan::open(&self.health, None, calls);
        let unfinished = Unfinished(self);
        let outcome = poll_fn(|_| {
            if let [Parcel { label, .. }] = parcels
                && !options.is_blocking
                && self.office.lock().take_cancellation(label.id)
            {
                let message = format!("{} was cancelled", label.describe());
                return Poll::Ready(Err(Error::new(ErrorKind::Cancelled, message)));
            }
            if self.health.has_news()
                && let Some(failure) = self.health.failure()
            {
                // Once this rank has seen the failure, it must not be waited for in a collective.
                return Poll::Ready(Err(self.fail_now(failure.cause)));
            }
            for Parcel { queue, label } in parcels.iter_mut().filter(|parcel| !parcel.label.finished) {
                let cause = match contain(self, || label.poll(self, &options.names, queue, &mut tally)) {
                    Ok(None) => None,
                    Ok(Some(certain)) => Some(certain),
                    Err(cause) => patience.filter(cause, self.engine.now()),
                };
                if let Some(cause) = cause {
                    return Poll::Ready(Err(self.fail_now(cause)));
                }
            }
            match parcels.iter().find(|parcel| !parcel.label.finished) {
                None => Poll::Ready(Ok(tally)),
                Some(Parcel { label, .. }) if deadline.has_ended(self.engine.now()) => {
                    let message = deadline.timed_out(&label.describe(), self);
                    Poll::Ready(Err(self.fail_now(Cause::new(
                        ErrorKind::Timeout,
                        message,
                        label.peer.as_slice(),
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

impl ParcelLabel {
    /// Advances the transfer. A cause in `Ok` is a goodbye that leaves it no way to end.
    fn poll(
        &mut self,
        group: &Group,
        names: &Names,
        queue: &mut dyn Queue,
        tally: &mut Tally,
    ) -> Result<Option<Cause>, Cause> {
        let mut office = group.office.lock();
        // What happens to a rank after it has left the group is no matter for a receive from any rank.
        let remaining: Option<Vec<_>> = (self.peer.is_none() && group.health.has_news()).then(|| {
            group.health.members.iter().copied().filter(|&rank| !self.is_gone(group, &office, rank)).collect()
        });
        let senders = remaining.as_ref().unwrap_or(&group.health.members);
        let transfer = self.transfer.get_or_insert_with(|| match self.peer {
            Some(peer) if self.is_send => Transfer::send(&mut office, self.id, peer, self.tag, self.contents),
            peer => Transfer::receive(&mut office, self.id, peer, self.tag, self.contents),
        });
        let outcome = group.engine.with_links(|mux| transfer.poll(&mut office, senders, names, mux, queue));
        let (awaits_peer, bytes) = (transfer.awaits_peer(), transfer.bytes_moved() as u64);
        self.peer = transfer.peer();
        let progress = match outcome {
            Ok(progress) => Ok(progress),
            Err(PostFault::Fault(fault)) => Err(explain(group, names, fault)),
            Err(PostFault::Contents(peer, sent, label)) => {
                return Err(self.mismatch(group, peer, sent, [&label, &names.into()]));
            }
        };
        if awaits_peer
            && group.health.has_news()
            && matches!(progress, Ok(Progress::Stalled) | Err(Cause { kind: ErrorKind::Left, .. }))
            && let Some(cause) = self.forsaken(group, &office)
        {
            return Ok(Some(cause));
        }
        let progress = progress?;
        group.engine.report(progress);
        if progress == Progress::Finished {
            self.finished = true;
            *(if self.is_send { &mut tally.bytes_sent } else { &mut tally.bytes_received }) += bytes;
        }
        Ok(None)
    }

    /// The cause, if every rank that could end this transfer has left and all its messages are in.
    fn forsaken(&self, group: &Group, office: &PostOffice) -> Option<Cause> {
        let others: Vec<usize> = self.peer.map_or_else(|| group.health.peers().collect(), |peer| vec![peer]);
        let cause = match others[..] {
            [] => return None,
            [only] => group.health.left(only),
            _ => Cause::new(ErrorKind::Left, format!("{} left", describe::ranks(&others)), others.clone()),
        };
        others
            .into_iter()
            .all(|rank| self.is_gone(group, office, rank))
            .then(|| cause.within(self.describe()))
    }

    /// Whether `rank` has left, and can do no more for this transfer.
    fn is_gone(&self, group: &Group, office: &PostOffice, rank: usize) -> bool {
        let departure = group.health.departure(rank);
        departure.is_some_and(|departure| self.is_send || office.messages_seen(rank) >= departure.messages)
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
