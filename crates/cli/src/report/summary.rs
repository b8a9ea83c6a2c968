//! A job's figures. This is also what `--json` prints.

use std::collections::{BTreeMap, BTreeSet};

use allfold_runtime::observe::RankSet;
use serde::Serialize;

use super::{
    job::{Job, Place, Rank, Span},
    straggler::{Lateness, quantile},
    text::time,
};

/// If a job has more sizes of call than this, those within a power of two go together.
const MAX_EXACT_SIZES: usize = 32;

#[derive(Serialize)]
pub struct Summary {
    pub straggler: Option<usize>,
    pub duration_s: f64,
    pub hosts: usize,
    pub ranks: Vec<RankTimes>,
    pub calls: Vec<Bandwidth>,
    /// Those that took the longest come first.
    pub groups: Vec<GroupTimes>,
    /// In words.
    pub longest_wait: Option<String>,
    /// The calls that failed or never ended, in words.
    pub unfinished: Vec<String>,
    pub notes: Vec<String>,
    #[serde(skip)]
    pub lateness: Lateness,
}

#[derive(Serialize)]
pub struct RankTimes {
    pub rank: usize,
    pub host: String,
    pub calls: usize,
    pub waiting_s: f64,
    pub moving_s: f64,
    pub bytes_sent: u64,
    pub bytes_received: u64,
    pub lateness: f64,
    pub clock_offset_s: f64,
}

/// The calls of one name, number of ranks and size.
#[derive(Serialize)]
pub struct Bandwidth {
    pub call: String,
    pub ranks: usize,
    pub bytes: u64,
    pub count: usize,
    /// The median of the slowest rank's time moving.
    pub time_us: f64,
    /// In GB/s.
    pub algbw: f64,
}

/// The calls of one group's name, and one label. Times are the mean of its ranks'.
#[derive(Serialize)]
pub struct GroupTimes {
    pub group: String,
    pub label: String,
    pub calls: usize,
    pub waiting_s: f64,
    pub moving_s: f64,
}

impl Summary {
    pub fn new(job: &Job, collectives: &[Vec<Place>], lateness: Lateness) -> Self {
        Self {
            straggler: lateness.straggler().map(|place| job.ranks[place].header.rank),
            duration_s: seconds(job.duration),
            hosts: BTreeSet::from_iter(job.ranks.iter().map(|rank| rank.header.clock)).len(),
            ranks: job
                .ranks
                .iter()
                .zip(0..)
                .map(|(rank, place)| RankTimes::new(rank, lateness.median(place)))
                .collect(),
            calls: bandwidths(job, collectives),
            groups: groups(job),
            longest_wait: longest_wait(job, collectives),
            unfinished: unfinished(job),
            notes: job.notes.clone(),
            lateness,
        }
    }
}

impl RankTimes {
    fn new(Rank { header, spans, offset, .. }: &Rank, lateness: f64) -> Self {
        // Calls may overlap. A rank is moving bytes while any of them is.
        let busy = covered(spans.iter().map(|span| (span.start, span.end)).collect());
        let moving = covered(spans.iter().map(|span| (span.ready, span.end)).collect());
        let outcomes = || spans.iter().filter_map(|span| span.outcome);
        Self {
            rank: header.rank,
            host: header.host.clone(),
            calls: spans.len(),
            waiting_s: seconds(busy - moving),
            moving_s: seconds(moving),
            bytes_sent: outcomes().map(|end| end.sent).fold(0, u64::saturating_add),
            bytes_received: outcomes().map(|end| end.received).fold(0, u64::saturating_add),
            lateness,
            clock_offset_s: seconds(*offset),
        }
    }
}

/// The length of the union of `intervals`.
fn covered(mut intervals: Vec<(i64, i64)>) -> i64 {
    intervals.sort_unstable();
    let add = |(total, until): (i64, i64), (start, end): (i64, i64)| {
        (total + (end - start.max(until)).max(0), until.max(end))
    };
    intervals.into_iter().fold((0, 0), add).0
}

fn bandwidths(job: &Job, collectives: &[Vec<Place>]) -> Vec<Bandwidth> {
    let receives = Vec::from_iter(
        job.spans().filter(|(_, span)| span.subject.call == "receive").map(|(place, _)| place),
    );
    let mut samples = Vec::new();
    for places in collectives.iter().map(Vec::as_slice).chain(receives.chunks(1)) {
        let (spans, first) = (|| places.iter().map(|&place| &job[place]), &job[places[0]]);
        if spans().all(Span::has_succeeded) {
            // A call of several collectives does not know its size when it starts.
            let size = |span: &Span| {
                if span.call.bytes > 0 { span.call.bytes } else { span.outcome.map_or(0, |end| end.received) }
            };
            let kind = (&*first.subject.call, if first.is_message() { 2 } else { first.subject.ranks });
            let time = spans().map(|span| span.end - span.ready).max().unwrap_or(0);
            samples.push((kind, spans().map(size).max().unwrap_or(0), time));
        }
    }
    samples.sort_unstable();
    let is_exact = samples.chunk_by(|a, b| (a.0, a.1) == (b.0, b.1)).count() <= MAX_EXACT_SIZES;
    let class = |bytes: u64| if is_exact { bytes } else { bytes.leading_zeros().into() };
    let row = |alike: &[((&str, usize), u64, i64)]| {
        let ((call, ranks), bytes, _) = alike[alike.len() / 2];
        let nanos = quantile(alike.iter().map(|&(.., time)| time as f64).collect(), 0.5).max(1.0);
        Bandwidth {
            call: call.into(),
            ranks,
            bytes,
            count: alike.len(),
            time_us: nanos / 1e3,
            algbw: bytes as f64 / nanos,
        }
    };
    samples.chunk_by(|a, b| (a.0, class(a.1)) == (b.0, class(b.1))).map(row).collect()
}

fn groups(job: &Job) -> Vec<GroupTimes> {
    let mut sums = BTreeMap::<_, (BTreeSet<_>, usize, f64, f64)>::new();
    for ((rank, _), span) in job.spans() {
        let (ranks, calls, waiting, moving) =
            sums.entry((&span.subject.group, &span.subject.label)).or_default();
        ranks.insert(rank);
        *calls += 1;
        *waiting += seconds(span.ready - span.start);
        *moving += seconds(span.end - span.ready);
    }
    let mut groups =
        Vec::from_iter(sums.into_iter().map(|((group, label), (ranks, calls, waiting, moving))| {
            GroupTimes {
                group: group.clone(),
                label: label.clone(),
                calls: calls.div_ceil(ranks.len()),
                waiting_s: waiting / ranks.len() as f64,
                moving_s: moving / ranks.len() as f64,
            }
        }));
    groups.sort_by(|a, b| (b.waiting_s + b.moving_s).total_cmp(&(a.waiting_s + a.moving_s)));
    groups
}

fn longest_wait(job: &Job, collectives: &[Vec<Place>]) -> Option<String> {
    let waits = job.spans().filter(|(_, span)| span.has_succeeded() && span.ready > span.start);
    let (place, span) = waits.max_by_key(|(_, span)| span.ready - span.start)?;
    let others = collectives.iter().find(|places| places.contains(&place));
    let last = others.and_then(|places| places.iter().find(|&&other| job[other].start == span.ready));
    let last = last.map(|&(rank, _)| job.ranks[rank].header.rank).or(span.call.peer)?;
    let (rank, length) = (job.ranks[place.0].header.rank, time(seconds(span.ready - span.start)));
    Some(format!("The longest wait was {length}, of rank {rank} for rank {last}, in {}.", span.name()))
}

/// Of each rank, the first collective and the first message that did not succeed.
fn unfinished(job: &Job) -> Vec<String> {
    let mut alike = BTreeMap::<_, Vec<_>>::new();
    for (rank, is_message) in job.ranks.iter().flat_map(|rank| [(rank, false), (rank, true)]) {
        let Some(span) =
            rank.spans.iter().find(|span| !span.has_succeeded() && span.is_message() == is_message)
        else {
            continue;
        };
        let call = span.name();
        alike
            .entry((call, if span.outcome.is_some() { "failed" } else { "never ended" }))
            .or_default()
            .push(rank.header.rank);
    }
    alike
        .into_iter()
        .map(|((call, how), ranks)| format!("On {}, this {how}: {call}.", RankSet::from_iter(ranks).named()))
        .collect()
}

fn seconds(nanos: i64) -> f64 {
    nanos as f64 / 1e9
}
