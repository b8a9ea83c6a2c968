//! The timeline, in the JSON trace event format that Perfetto and Chrome open.

use std::{
    collections::BTreeMap,
    io::{self, Write},
};

use serde_json::{Value, json};

use super::job::{Job, Rank, Span};

/// A viewer is slow with more, so earlier calls are left out.
const MAX_CALLS: usize = 250_000;

/// How many of a group's messages may overlap on tracks of their own. Any more are left out.
const MAX_LANES: usize = 64;

/// A rank is a process. Each of its groups has a track for collectives, and tracks for messages.
pub fn write(job: &Job, file: &mut impl Write) -> io::Result<()> {
    let mut ends = Vec::from_iter(job.spans().map(|(_, span)| span.end));
    let from =
        ends.len().checked_sub(MAX_CALLS).map_or(i64::MIN, |skipped| *ends.select_nth_unstable(skipped).1);
    writeln!(file, "{{\"displayTimeUnit\":\"ns\",\"traceEvents\":[")?;
    let mut separator = "";
    let mut emit = |event: Value| writeln!(file, "{}{event}", std::mem::replace(&mut separator, ","));
    job.ranks.iter().try_for_each(|rank| write_rank(job, rank, from, &mut emit))?;
    writeln!(file, "]}}")
}

fn write_rank(
    job: &Job,
    rank: &Rank,
    from: i64,
    emit: &mut impl FnMut(Value) -> io::Result<()>,
) -> io::Result<()> {
    // Viewers take process 0 and thread 0 for the system's.
    let (pid, mut tracks) = (rank.header.rank.saturating_add(1), 0);
    let name = format!("rank {} ({})", rank.header.rank, rank.header.host);
    emit(json!({ "ph": "M", "name": "process_name", "pid": pid, "args": { "name": name } }))?;
    // Each lane's track, and the end of its last span: spans of one track must not overlap.
    let mut lanes = BTreeMap::<_, Vec<(usize, i64)>>::new();
    for span in rank.spans.iter().filter(|span| span.end >= from) {
        let lanes = lanes.entry((span.subject.group_id, span.is_message())).or_default();
        let lane = lanes.iter().position(|&(_, end)| end <= span.start).unwrap_or(lanes.len());
        if lane == MAX_LANES {
            continue;
        } else if lane == lanes.len() {
            tracks += 1;
            lanes.push((tracks, 0));
            let name =
                format!("{}{}", span.subject.group, if span.is_message() { " (messages)" } else { "" });
            emit(
                json!({ "ph": "M", "name": "thread_name", "pid": pid, "tid": tracks, "args": { "name": name } }),
            )?;
        }
        let (tid, end) = (lanes[lane].0, if span.outcome.is_some() { span.end } else { job.duration });
        lanes[lane].1 = end;
        let slice = |name: &str, end: i64, args: Value| {
            let [ts, dur] = [span.start, end - span.start].map(|nanos| nanos as f64 / 1e3);
            json!({ "ph": "X", "name": name, "pid": pid, "tid": tid, "ts": ts, "dur": dur, "args": args })
        };
        emit(slice(&span.title(), end, arguments(span)))?;
        if span.ready > span.start {
            emit(slice("waiting for others", span.ready, json!({})))?;
        }
    }
    Ok(())
}

fn arguments(span: &Span) -> Value {
    let (subject, number) = (&*span.subject, if span.is_message() { "tag" } else { "number" });
    let outcome =
        span.outcome.map_or("never ended", |end| if end.has_failed { "failed" } else { "succeeded" });
    let mut arguments = json!({
        number: span.call.number, "bytes": span.call.bytes, "type": subject.element, "outcome": outcome,
        "algorithm": subject.algorithm, "peer": span.call.peer,
    });
    arguments.as_object_mut().expect("it is one").retain(|_, value| !value.is_null());
    arguments
}
