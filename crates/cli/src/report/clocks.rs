//! Lining up the hosts' clocks, by the calls themselves.
//!
//! No rank leaves an all-reduce before all have entered it, and all leave it at about the same moment. The
//! first fact bounds the offset between two clocks, and the second estimates it. Clocks drift, so that is
//! done afresh for each stretch of the job.

use std::collections::{BTreeMap, BTreeSet};

use allfold_runtime::observe::RankSet;

use super::job::{Job, Place, Span};

/// A stretch has at least this many calls and nanoseconds, unless the whole job has less.
const STRETCH: (usize, i64) = (16, 1_000_000_000);

/// What one call says of the offset to add to a clock.
struct Sample {
    /// On that clock.
    time: i64,
    estimate: i64,
    least: i64,
    most: i64,
}

/// Moves every span to the clock of the first rank.
pub fn align(job: &mut Job, collectives: &[Vec<Place>]) {
    let mut aligned = BTreeSet::from_iter(job.ranks.first().map(|rank| rank.header.clock));
    loop {
        let samples = sample(job, collectives, &aligned);
        if samples.is_empty() {
            break;
        }
        for (clock, samples) in samples {
            let knots = fit(samples);
            for rank in job.ranks.iter_mut().filter(|rank| rank.header.clock == clock) {
                rank.spans.iter_mut().for_each(|span| span.shift(offset_at(&knots, span.start)));
                rank.offset = knots[knots.len() / 2].1;
            }
            aligned.insert(clock);
        }
    }
    let others =
        job.ranks.iter().filter(|rank| !aligned.contains(&rank.header.clock) && !rank.spans.is_empty());
    let others = RankSet::from_iter(others.map(|rank| rank.header.rank));
    if !others.is_empty() {
        job.notes.push(format!(
            "No all-reduce or barrier ties the clocks of {} to the others, so they are taken as they are.",
            others.named()
        ));
    }
}

/// The samples of each clock that shares a call with one that is `aligned`.
fn sample(job: &Job, collectives: &[Vec<Place>], aligned: &BTreeSet<u64>) -> BTreeMap<u64, Vec<Sample>> {
    let (mut samples, clock) = (BTreeMap::<_, Vec<_>>::new(), |place: Place| job.ranks[place.0].header.clock);
    for places in collectives {
        let places = || places.iter().copied().filter(|&place| needs_every_rank(&job[place]));
        let Some(known) = places().find(|&place| aligned.contains(&clock(place))).map(|place| &job[place])
        else {
            continue;
        };
        for place in places().filter(|&place| !aligned.contains(&clock(place))) {
            let Span { start, end, .. } = job[place];
            let sample = Sample {
                time: end,
                estimate: known.end - end,
                least: known.start - end,
                most: known.end - start,
            };
            samples.entry(clock(place)).or_default().push(sample);
        }
    }
    samples
}

fn needs_every_rank(span: &Span) -> bool {
    let has_data =
        ["all_reduce", "all_gather", "reduce_scatter"].contains(&&*span.subject.call) && span.call.bytes > 0;
    span.has_succeeded() && (has_data || span.subject.call == "barrier")
}

/// The middle of each stretch, and the offset there.
fn fit(mut samples: Vec<Sample>) -> Vec<(i64, i64)> {
    samples.sort_by_key(|sample| sample.time);
    let (mut rest, mut knots) = (&mut samples[..], Vec::new());
    while let Some(first) = rest.first() {
        let len = rest.partition_point(|sample| sample.time < first.time + STRETCH.1).max(STRETCH.0);
        let len = if len + STRETCH.0 > rest.len() { rest.len() } else { len };
        let (stretch, later) = std::mem::take(&mut rest).split_at_mut(len);
        let time = stretch[len / 2].time;
        let estimate = stretch.select_nth_unstable_by_key(len / 2, |sample| sample.estimate).1.estimate;
        let (least, most) = stretch
            .iter()
            .fold((i64::MIN, i64::MAX), |(least, most), it| (least.max(it.least), most.min(it.most)));
        // Drift within the stretch can leave no offset that fits all of it.
        knots.push((time, if least <= most { estimate.clamp(least, most) } else { estimate }));
        rest = later;
    }
    knots
}

fn offset_at(knots: &[(i64, i64)], time: i64) -> i64 {
    let after = knots.partition_point(|&(knot, _)| knot <= time);
    let ((from, first), (to, last)) = (knots[after.saturating_sub(1)], knots[after.min(knots.len() - 1)]);
    first
        + if to > from {
            ((last - first) as f64 * (time - from) as f64 / (to - from) as f64) as i64
        } else {
            0
        }
}
