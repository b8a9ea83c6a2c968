//! What each call does in order to be seen: a `tracing` span, a line of the log, a record in the trace,
//! and an entry among the group's waits.

use std::{cell::Cell, mem::ManuallyDrop, sync::atomic::Ordering::Relaxed, time::Instant};

use allfold_algorithms::Algorithm;
use allfold_trace::{End, Handle, Start, Subject};
use allfold_transport::log;
use tracing::{Level, Span, level_filters::LevelFilter};

use super::{Waiting, seconds, stall::StallWatch};
use crate::{
    Counters, Group, Options, describe,
    p2p::{Contents, Transfer},
    requests::describe_own,
    signature::Signature,
};

/// A call's span. It is never entered, since a call is polled millions of times, and on any thread.
struct CallSpan {
    _span: Span,
    /// The same for the log, with the call's start.
    line: Option<(String, Instant)>,
}

impl CallSpan {
    /// The span of `call`, which has a `number` if it is a collective.
    fn open(group: &Group, number: Option<u64>, call: impl FnOnce() -> String) -> Option<Self> {
        if !group.is_logged && !is_subscribed() {
            return None;
        }
        let (is_logged, rank, group, call) = (group.is_logged, group.health.own_rank(), group.name(), call());
        let numbered = || number.map(|number| format!(" number={number}")).unwrap_or_default();
        let line =
            || (format!("call{{rank={rank} group={group:?}{} call={call}}}", numbered()), Instant::now());
        let _span = tracing::debug_span!(target: "allfold", "call", rank, group, number, call = %call);
        Some(Self { _span, line: is_logged.then(line) })
    }
}

impl Drop for CallSpan {
    fn drop(&mut self) {
        if let Some((line, start)) = &self.line {
            log::write(Level::DEBUG, format_args!("{line} took {}", seconds(start.elapsed())));
        }
    }
}

#[inline(always)]
fn is_subscribed() -> bool {
    Level::DEBUG <= LevelFilter::current()
}

/// Holds nothing for a call that nobody observes and that has not waited, which keeps such a call short.
/// [`Probe::end`] has to empty it.
pub(crate) struct Probe(ManuallyDrop<Option<Box<Observed>>>);

#[derive(Default)]
struct Observed {
    span: Option<CallSpan>,
    /// A collective's, or one for each message, until it has ended.
    records: Vec<Option<Handle>>,
    watch: Option<StallWatch>,
    /// The message that the watch shows: the first that is not done.
    shown: usize,
}

thread_local! {
    /// Saves the next call an allocation.
    static SPARE: Cell<Option<Box<Observed>>> = const { Cell::new(None) };
}

impl Probe {
    /// `count` gives the elements of the collective's largest buffer.
    #[inline(always)]
    pub fn of_collective(
        group: &Group,
        number: u64,
        signature: Signature,
        options: &Options,
        count: impl FnOnce() -> usize,
    ) -> Self {
        Self::new(group, move || Observed::collective(group, number, signature, options, count()))
    }

    /// For sends and receives that run together.
    #[inline(always)]
    pub fn of_messages<'t>(
        group: &Group,
        transfers: impl Iterator<Item = &'t Transfer> + Clone,
        options: &Options,
    ) -> Self {
        Self::new(group, move || Observed::messages(group, transfers, options))
    }

    #[inline(always)]
    fn new(group: &Group, observe: impl FnOnce() -> Box<Observed>) -> Self {
        Self(ManuallyDrop::new((group.is_observed || is_subscribed()).then(observe)))
    }

    /// Follows each poll that leaves a collective waiting, once it is its turn.
    #[inline]
    pub fn wait_in_collective(
        &mut self,
        group: &Group,
        number: u64,
        signature: &Signature,
        options: &Options,
    ) {
        let waiting = || Waiting::Collective { number, signature: *signature };
        let start = || StallWatch::start(group, waiting(), options.names.shown_label());
        self.0.get_or_insert_with(Observed::new).watch.get_or_insert_with(start).poll(group, Some(number));
    }

    /// Follows each poll that leaves any of the messages waiting. `at` gives each by its place.
    #[inline(never)]
    pub fn wait_in_messages<'t>(
        &mut self,
        group: &Group,
        at: impl Fn(usize) -> Option<&'t Transfer>,
        options: &Options,
    ) {
        let Observed { watch, shown, .. } = &mut **self.0.get_or_insert_with(Observed::new);
        let mut rest = (*shown..).map_while(|place| Some((place, at(place)?)));
        // If all are done, only their devices are still at work.
        let Some((place, transfer)) = rest.find(|(_, transfer)| !transfer.is_done()) else { return };
        let Transfer { is_send, peer, tag, contents, .. } = *transfer;
        let waiting = Waiting::Message { is_send, peer, tag, contents };
        let watch =
            watch.get_or_insert_with(|| StallWatch::start(group, waiting, options.names.shown_label()));
        if std::mem::replace(shown, place) != place {
            group.health.activity.replace(watch.index, Some(waiting));
        }
        watch.poll(group, None);
    }

    /// The collective has succeeded. This is its end too.
    #[inline(always)]
    pub fn finish_collective(&mut self, group: &Group, counters: &Counters) {
        group.health.activity.count_collective(counters);
        group.engine.monitor.last_group.store(group.health.id, Relaxed);
        if let Some(observed) = &mut *self.0 {
            observed.succeed(group, 0, [counters.bytes_sent, counters.bytes_received], None);
            self.end(group);
        }
    }

    /// The message at `place` has succeeded.
    #[inline(always)]
    pub fn finish_message(&mut self, group: &Group, place: usize, transfer: &Transfer, counters: &Counters) {
        let bytes = [counters.bytes_sent, counters.bytes_received];
        group.health.activity.count_message(transfer.is_send, bytes[0] + bytes[1]);
        if let Some(observed) = &mut *self.0 {
            observed.succeed(group, place, bytes, transfer.peer);
        }
    }

    /// The call is over. What has not succeeded has failed.
    #[inline(always)]
    pub fn end(&mut self, group: &Group) {
        if self.0.is_some() {
            self.0.take().into_iter().for_each(|observed| observed.end(group));
        }
    }
}

impl Observed {
    fn new() -> Box<Self> {
        SPARE.try_with(Cell::take).ok().flatten().unwrap_or_default()
    }

    #[inline(never)]
    fn collective(
        group: &Group,
        number: u64,
        signature: Signature,
        options: &Options,
        count: usize,
    ) -> Box<Self> {
        let (mut observed, Signature { name, element, element_bytes, algorithm, .. }) =
            (Self::new(), signature);
        if let Some(recorder) = &group.engine.monitor.recorder {
            let subject = || {
                let algorithm =
                    Algorithm::ALL.get(usize::from(algorithm)).filter(|_| describe::is_single(name));
                Subject {
                    algorithm: algorithm.map(ToString::to_string),
                    ..subject(group, describe::name(name), options)
                }
            };
            let start = Start { number, bytes: count as u64 * u64::from(element_bytes), peer: None };
            observed.records.push(Some(recorder.begin(
                key(group, [0, name, element, algorithm], options),
                subject,
                start,
            )));
        }
        observed.span = CallSpan::open(group, Some(number), || describe::call(&signature));
        observed
    }

    #[inline(never)]
    fn messages<'t>(
        group: &Group,
        transfers: impl Iterator<Item = &'t Transfer> + Clone,
        options: &Options,
    ) -> Box<Self> {
        let mut observed = Self::new();
        if let Some(recorder) = &group.engine.monitor.recorder {
            observed.records.extend(transfers.clone().map(
                |&Transfer { is_send, peer, tag, contents, .. }| {
                    let subject = || subject(group, if is_send { "send" } else { "receive" }.into(), options);
                    let start = Start {
                        number: tag,
                        bytes: if contents.count == Contents::ANY_COUNT {
                            0
                        } else {
                            contents.count * u64::from(contents.element_bytes)
                        },
                        peer,
                    };
                    Some(recorder.begin(
                        key(group, [1, is_send.into(), contents.element, 0], options),
                        subject,
                        start,
                    ))
                },
            ));
        }
        observed.span =
            CallSpan::open(group, None, || Vec::from_iter(transfers.map(describe_own)).join(", "));
        observed
    }

    #[inline(never)]
    fn succeed(&mut self, group: &Group, place: usize, [sent, received]: [u64; 2], peer: Option<usize>) {
        if let Some(record) = self.records.get_mut(place).and_then(Option::take) {
            end_record(group, record, End { has_failed: false, sent, received }, peer);
        }
    }

    #[inline(never)]
    fn end(mut self: Box<Self>, group: &Group) {
        self.watch.iter().for_each(|watch| group.health.activity.replace(watch.index, None));
        for &record in self.records.iter().flatten() {
            end_record(group, record, End { has_failed: true, ..End::default() }, None);
        }
        self.records.clear();
        (self.span, self.watch, self.shown) = (None, None, 0);
        // A thread that is ending has no place for it.
        let _ = SPARE.try_with(|spare| spare.set(Some(self)));
    }
}

fn end_record(group: &Group, record: Handle, end: End, peer: Option<usize>) {
    group.engine.monitor.recorder.iter().for_each(|recorder| recorder.end(record, end, peer));
}

/// Equal for calls with the same [`subject`], where `codes` stand for the name, the type and the algorithm.
#[inline]
fn key(group: &Group, codes: [u8; 4], options: &Options) -> [u64; 3] {
    let code = (options.element.size() as u64) << 32 | u64::from(u32::from_le_bytes(codes));
    [group.health.id, code, options.names.label_hash()]
}

#[cold]
fn subject(group: &Group, call: String, options: &Options) -> Subject {
    Subject {
        group_id: group.health.id,
        group: group.name().into(),
        ranks: group.size(),
        call,
        element: options.element.to_string(),
        algorithm: None,
        label: options.names.shown_label().into(),
    }
}
