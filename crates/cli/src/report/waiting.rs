//! Splitting each call into waiting for other ranks and moving bytes.
//!
//! A call waits until the last of the ranks that it can have needed has entered it: those that did so
//! before its end. The rest is moving. A call that failed only waited.

use std::collections::HashMap;

use super::job::{Job, Place};

/// How much longer a call's ranks were in it on average than one of them was. It is negative for a rank that waited.
pub struct Delay {
    /// The same for all ranks of the call.
    pub time: i64,
    /// The rank's place in the job.
    pub rank: usize,
    pub nanos: i64,
}

/// Sets each span's `ready`, and gives the delays.
pub fn find(job: &mut Job, collectives: &[Vec<Place>]) -> Vec<Delay> {
    let mut delays = in_messages(job);
    for places in collectives {
        let mut starts = Vec::from_iter(places.iter().map(|&place| job[place].start));
        starts.sort_unstable();
        places.iter().for_each(|&place| set_ready(job, place, &starts));
        if places.len() > 1 && places.iter().all(|&place| job[place].has_succeeded()) {
            // Not by the starts: a rank that is the last out of one call is late for the next through no fault of its own.
            let length = |&place: &Place| (job[place].end - job[place].start) as f64;
            let (mean, others) =
                (places.iter().map(length).sum::<f64>() / places.len() as f64, places.len() - 1);
            let nanos = |place| (mean - length(place)) as i64;
            delays.extend(places.iter().map(|place| Delay {
                time: starts[others],
                rank: place.0,
                nanos: nanos(place),
            }));
        }
    }
    delays
}

/// A message waits for the calls of its other end that have its group and its tag.
fn in_messages(job: &mut Job) -> Vec<Delay> {
    let (mut starts, mut messages) = (HashMap::<_, Vec<_>>::new(), Vec::new());
    for (place, span) in job.spans().filter(|(_, span)| span.is_message()) {
        let peer = job.ranks.binary_search_by_key(&span.call.peer, |rank| Some(rank.header.rank)).ok();
        let (route, is_send) = ((span.subject.group_id, span.call.number), span.subject.call == "send");
        starts.entry((route, is_send, Some(place.0), peer)).or_default().push(span.start);
        messages.push((place, peer, (route, !is_send, peer, Some(place.0))));
    }
    let mut delays = Vec::new();
    for (place, peer, other_end) in messages {
        set_ready(job, place, starts.get(&other_end).map_or(&[], Vec::as_slice));
        let (span, rank) = (&job[place], place.0);
        if let Some(peer) = peer.filter(|_| span.has_succeeded() && span.ready > span.start) {
            let (time, nanos) = (span.ready, (span.ready - span.start) / 2);
            delays.extend([Delay { time, rank: peer, nanos }, Delay { time, rank, nanos: -nanos }]);
        }
    }
    delays
}

/// `starts` is sorted.
fn set_ready(job: &mut Job, place: Place, starts: &[i64]) {
    let span = &mut job[place];
    let last = starts[..starts.partition_point(|&start| start <= span.end)].last();
    span.ready =
        if span.has_succeeded() { last.map_or(span.start, |&last| last.max(span.start)) } else { span.end };
}
