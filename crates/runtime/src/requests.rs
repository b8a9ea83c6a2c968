//! Running sends and receives to their end, all at once.

use std::{future::poll_fn, task::Poll};

use allfold_device::Queue;
use smallvec::SmallVec;

use crate::{
    Counters, Error, ErrorKind, Group, Options, Result, compression, describe,
    error::Cause,
    fault::{GracePeriod, contain, explain, local_cause},
    names::{Names, PeerLabel},
    observe::Probe,
    outcome::Progress,
    p2p::{Contents, Transfer, TransferFault},
    progress::{self, Blocker},
    wait::Deadline,
};

/// A blocking call with no more requests than this polls them all, which is quicker than parking them.
const FEW_REQUESTS: usize = 16;

/// Which way a message goes. Ranks are numbered within the group.
#[derive(Clone, Copy)]
pub enum Direction {
    /// A send to this rank.
    To(usize),
    /// A receive from this rank, or from any.
    From(Option<usize>),
}

/// A send or a receive, with its buffer bound to a queue.
pub struct Request<Q> {
    /// Dropped first, so that a lease ends before its memory is given back.
    transfer: Transfer,
    queue: Q,
}

impl<Q> Request<Q> {
    /// Makes a receive end as soon as a message of any length has matched it. [`Group::resume`] goes on.
    pub fn of_any_length(mut self) -> Self {
        self.transfer.contents.count = Contents::ANY_COUNT;
        self
    }
}

/// What a poll made of one request.
enum Step {
    Active,
    Parked,
    Finished,
    Cancelled,
    Failed(Cause),
}

impl Group {
    /// Checks a send or a receive of `bytes`, and only then makes its queue.
    #[inline]
    pub fn request<Q, E: Into<Error>>(
        &self,
        direction: Direction,
        tag: u64,
        bytes: usize,
        options: &Options,
        begin: impl FnOnce() -> Result<Q, E>,
    ) -> Result<Request<Q>> {
        if let Some(codec) = options.codec {
            return Err(Error::invalid(compression::refusal(codec, "messages")));
        }
        let (is_send, peer) = match direction {
            Direction::To(to) => (true, Some(self.member("send", to)?)),
            Direction::From(from) => (false, from.map(|from| self.member("receive", from)).transpose()?),
        };
        let (element, count) = (options.element, options.count(bytes)? as u64);
        let contents = Contents {
            element: describe::element_code(element),
            element_bytes: element.size() as u16,
            count,
        };
        Ok(Request {
            queue: begin().map_err(E::into)?,
            transfer: Transfer::new(is_send, peer, tag, contents),
        })
    }

    /// The rest of a receive of any length, into the buffer that `begin` makes for its count. An error
    /// fails the group, since the message has been taken.
    pub fn resume<P, Q>(
        &self,
        probe: Request<P>,
        begin: impl FnOnce(usize) -> Result<Q>,
    ) -> Result<Request<Q>> {
        let mut transfer = probe.transfer;
        transfer.contents.count = transfer.probed_count().expect("the probe has ended");
        let queue = begin(transfer.contents.count.try_into().unwrap_or(usize::MAX));
        Ok(Request {
            queue: queue.map_err(|error| self.fail_now(local_cause(&self.health, error)))?,
            transfer,
        })
    }

    /// The number in the world of the group's `rank`.
    fn member(&self, call: &str, rank: usize) -> Result<usize> {
        let refusal = || Error::invalid(format!("{call}: rank {rank} is not in a group of {}", self.size()));
        self.members().get(rank).copied().ok_or_else(refusal)
    }

    /// The group's rank that a finished receive got its message from.
    pub fn sender<Q>(&self, receive: &Request<Q>) -> usize {
        let position = self.members().iter().position(|&rank| Some(rank) == receive.transfer.peer);
        position.expect("messages come from members")
    }

    /// The first of `count` new ids, for the requests of one [`Group::transfer`].
    #[inline]
    pub fn request_ids(&self, count: usize) -> u64 {
        self.matcher.new_ids(count)
    }

    /// Withdraws receive `id` unless a message has matched it, and tells whether it did.
    pub fn cancel(&self, id: u64, from: Option<usize>, tag: u64) -> bool {
        let source = from.map(|from| self.member("receive", from)).transpose();
        let is_cancelled = source.is_ok_and(|source| self.matcher.cancel(id, source, tag));
        self.engine.waiter.wake_others();
        is_cancelled
    }

    /// Runs `requests` together, so that their order cannot cause a deadlock.
    pub async fn transfer<Q: Queue>(
        &self,
        requests: &mut [Request<Q>],
        first_id: u64,
        options: &Options<'_>,
    ) -> Result<Counters> {
        let (health, waiter) = (&*self.health, &self.engine.waiter);
        let (mut deadline, mut grace) = (Deadline::new(options.timeout), GracePeriod::default());
        let mut counters = Counters { steps: 1, ..Counters::default() };
        let mut probe = Probe::of_messages(self, requests.iter().map(|request| &request.transfer), options);
        let ids = first_id..first_id + requests.len() as u64;
        requests.iter_mut().zip(ids.clone()).for_each(|(request, id)| request.transfer.id = id);
        let may_park = !options.is_blocking || requests.len() > FEW_REQUESTS;
        let (mut active, mut parked): (SmallVec<[usize; 2]>, usize) = ((0..requests.len()).collect(), 0);

        if requests.iter().any(|request| request.transfer.peer.is_none()) {
            health.watch_a_member(&*self.engine.transport);
        }
        let unfinished = Unfinished(self);
        let outcome = poll_fn(|_| {
            if health.is_disturbed()
                && let Some(failure) = health.failure()
            {
                // Once this rank has seen the failure, it must not be waited for in a collective.
                return Poll::Ready(Err(self.fail_now(failure.cause)));
            }
            if parked > 0 {
                self.matcher.take_woken(ids.clone(), |id| {
                    active.push((id - first_id) as usize);
                    parked -= 1;
                });
            }
            let mut kept = 0;
            for at in 0..active.len() {
                let Request { queue, transfer } = &mut requests[active[at]];
                let step = contain(health, || self.step(transfer, &options.names, may_park, queue));
                match step
                    .unwrap_or_else(|cause| grace.filter(cause, waiter).map_or(Step::Active, Step::Failed))
                {
                    Step::Active => {
                        active[kept] = active[at];
                        kept += 1;
                    }
                    Step::Parked => parked += 1,
                    Step::Finished => {
                        let done = transfer.counters(queue);
                        probe.finish_message(self, active[at], transfer, &done);
                        counters += done;
                    }
                    Step::Cancelled => {
                        let message = format!("{} was cancelled", describe_own(transfer));
                        return Poll::Ready(Err(Error::new(ErrorKind::Cancelled, message)));
                    }
                    Step::Failed(cause) => return Poll::Ready(Err(self.fail_now(cause))),
                }
            }
            active.truncate(kept);
            if kept + parked == 0 {
                return Poll::Ready(Ok(counters));
            }
            if deadline.has_ended(waiter) {
                let transfers = requests.iter().map(|request| &request.transfer);
                return Poll::Ready(Err(
                    self.time_out(transfers.min_by_key(|transfer| transfer.is_done()), options)
                ));
            }
            probe.wait_in_messages(
                self,
                |place| requests.get(place).map(|request| &request.transfer),
                options,
            );
            if kept == 0 && !options.is_blocking {
                progress::park(Blocker::Requests(ids.clone()));
            }
            Poll::Pending
        })
        .await;
        std::mem::forget(unfinished);
        probe.end(self);
        outcome
    }

    fn step(
        &self,
        transfer: &mut Transfer,
        names: &Names,
        may_park: bool,
        queue: &mut dyn Queue,
    ) -> Result<Step, Cause> {
        let health = &*self.health;
        // What happens to a rank after it has left the group is no matter for a receive from any rank.
        let remaining: Option<Vec<_>> = (transfer.peer.is_none() && health.is_disturbed())
            .then(|| health.members.iter().copied().filter(|&rank| !self.is_gone(transfer, rank)).collect());
        let outcome =
            transfer.poll(&self.matcher, remaining.as_ref().unwrap_or(&health.members), names, queue);
        let has_polled = outcome.is_ok();
        let progress = match outcome {
            Ok(progress) => Ok(progress),
            Err(TransferFault::Fault(fault)) => explain(health, names, fault),
            Err(TransferFault::Contents(peer, sent, label)) => {
                return Err(self.mismatch(transfer, peer, sent, [&label, &names.into()]));
            }
            Err(TransferFault::Cancelled) => {
                transfer.park(&self.matcher);
                return Ok(Step::Cancelled);
            }
        };
        if health.is_disturbed()
            && transfer.awaits_peer()
            && matches!(progress, Ok(Progress::Stalled) | Err(Cause { kind: ErrorKind::Left, .. }))
            && let Some(cause) = self.all_gone(transfer)
        {
            return Ok(Step::Failed(cause));
        }
        let progress = progress?;
        let is_parked = may_park && has_polled && transfer.park(&self.matcher);
        self.engine.waiter.report(progress);
        Ok(match progress {
            Progress::Finished => Step::Finished,
            _ if is_parked => Step::Parked,
            _ => Step::Active,
        })
    }

    /// The cause, if every rank that could end `transfer` has left and all its messages are in.
    fn all_gone(&self, transfer: &Transfer) -> Option<Cause> {
        let others: Vec<usize> =
            transfer.peer.map_or_else(|| self.health.peers().collect(), |peer| vec![peer]);
        let cause = match others[..] {
            [] => return None,
            _ if !others.iter().all(|&rank| self.is_gone(transfer, rank)) => return None,
            [only] => self.health.left(only),
            _ => Cause::new(ErrorKind::Left, format!("{} left", describe::ranks(&others)), others),
        };
        // Another thread may have sorted the last message since the poll, and matched it.
        (!self.matcher.has_event(transfer.id)).then(|| cause.within(describe_own(transfer)))
    }

    /// Whether `rank` has left, and can do no more for `transfer`.
    fn is_gone(&self, transfer: &Transfer, rank: usize) -> bool {
        let departure = self.health.departure(rank);
        departure.is_some_and(|departure| {
            transfer.is_send || self.matcher.messages_seen(rank) >= departure.messages
        })
    }

    #[cold]
    fn time_out(&self, transfer: Option<&Transfer>, options: &Options) -> Error {
        let transfer = transfer.expect("a call that waits has a request");
        let call = describe_own(transfer) + &describe::labelled(options.names.shown_label());
        let message = describe::timed_out(&call, self.health.own_rank(), options.timeout);
        self.fail_now(Cause::new(ErrorKind::Timeout, message, transfer.peer.as_slice()))
    }

    fn mismatch(&self, transfer: &Transfer, peer: usize, sent: Contents, labels: [&PeerLabel; 2]) -> Cause {
        let ([theirs, ours], rank) = (describe::labels(labels), self.health.own_rank());
        let (send, receive) = (describe(true, Some(rank), transfer.tag, sent), describe_own(transfer));
        let message = format!("rank {peer} called {send}{theirs} but rank {rank} called {receive}{ours}");
        Cause::new(ErrorKind::Mismatch, message, [peer, rank])
    }
}

/// Fails the group if a panic abandons its transfers, which would take the messages of later ones.
struct Unfinished<'a>(&'a Group);

impl Drop for Unfinished<'_> {
    fn drop(&mut self) {
        self.0.abort("it abandoned a send or a receive");
    }
}

pub(crate) fn describe_own(transfer: &Transfer) -> String {
    describe(transfer.is_send, transfer.peer, transfer.tag, transfer.contents)
}

pub(crate) fn describe(is_send: bool, peer: Option<usize>, tag: u64, contents: Contents) -> String {
    let (name, direction) = if is_send { ("send", "to") } else { ("receive", "from") };
    let peer = peer.map_or("any rank".to_owned(), |peer| format!("rank {peer}"));
    let element = describe::element(contents.element, contents.element_bytes);
    let count = match contents.count {
        Contents::ANY_COUNT => "any length".to_owned(),
        count => count.to_string(),
    };
    format!("{name}({element}, {count}, {direction} {peer}, tag {tag})")
}
