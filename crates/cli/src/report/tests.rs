//! The analysis, on made-up jobs whose truth is known.

use std::sync::Arc;

use allfold_trace::{Call, End, Header, Start, Subject, Trace};

use super::{Job, Summary, analyse, page, timeline};

const MS: u64 = 1_000_000;
const MOVING: u64 = 2 * MS;

fn call(name: &str, start: Start, from: u64, to: u64) -> Call {
    let (group, label) = ("<script>alert(1)</script>".into(), "a&b\"</td>".into());
    let subject = Arc::new(Subject { group, label, ranks: 4, call: name.into(), ..Subject::default() });
    Call { subject, start: (from, start), end: Some((to, End { has_failed: false, sent: 3, received: 5 })) }
}

fn trace(rank: usize, calls: Vec<Call>) -> Trace {
    Trace { header: Header { rank, ranks: 4, ..Header::default() }, calls, has_wrapped: false }
}

/// Four ranks that each compute for `compute(rank, step)`, and then all-reduce 1 MB.
fn steps(count: u64, compute: impl Fn(usize, u64) -> u64) -> Vec<Trace> {
    let (mut traces, mut now) = (Vec::from_iter((0..4).map(|rank| trace(rank, Vec::new()))), 0);
    for number in 0..count {
        let end = now + (0..4).map(|rank| compute(rank, number)).max().unwrap() + MOVING;
        for (rank, trace) in traces.iter_mut().enumerate() {
            let start = Start { number, bytes: 1_000_000, peer: None };
            trace.calls.push(call("all_reduce", start, now + compute(rank, number), end));
        }
        now = end;
    }
    traces
}

fn slow_rank_2(rank: usize, _: u64) -> u64 {
    if rank == 2 { 12 * MS } else { 10 * MS }
}

fn summary(traces: Vec<Trace>) -> Summary {
    analyse(&mut Job::new(traces, Vec::new()))
}

#[track_caller]
fn assert_near(actual: f64, expected: f64, tolerance: f64) {
    assert!((actual - expected).abs() <= tolerance, "{actual} is not {expected}");
}

#[test]
fn waiting_is_told_from_moving_and_the_slow_rank_is_named() {
    let summary = summary(steps(100, slow_rank_2));
    assert_eq!(summary.straggler, Some(2));
    for rank in &summary.ranks {
        assert_near(rank.waiting_s, if rank.rank == 2 { 0.0 } else { 0.2 }, 1e-9);
        assert_near(rank.moving_s, 0.2, 1e-9);
        assert_near(rank.lateness, if rank.rank == 2 { 2.0 / 14.0 } else { 0.0 }, 1e-6);
        assert_eq!((rank.calls, rank.bytes_sent, rank.bytes_received), (100, 300, 500));
    }
    let [only] = &summary.calls[..] else { panic!("there is one size") };
    assert_eq!((only.bytes, only.count, only.time_us, only.algbw), (1_000_000, 100, 2000.0, 0.5));
}

#[test]
fn neither_noise_nor_one_long_pause_nor_a_trifle_makes_a_straggler() {
    let noise = |rank: usize, step: u64| 10 * MS + allfold_runtime::digest(step, [rank as u64]) % (4 * MS);
    assert_eq!(summary(steps(200, noise)).straggler, None);
    assert_eq!(
        summary(steps(200, |rank, step| if (rank, step) == (0, 1) { 9000 * MS } else { 10 * MS })).straggler,
        None
    );
    assert_eq!(summary(steps(200, |rank, _| 10 * MS + rank as u64 * MS / 10)).straggler, None);
    assert_eq!(summary(steps(3, slow_rank_2)).straggler, None);
}

#[test]
fn a_long_start_does_not_hide_the_straggler() {
    let compute = |rank, step| if (rank, step) == (0, 1) { 9000 * MS } else { slow_rank_2(rank, step) };
    let summary = summary(steps(30, compute));
    assert_eq!(summary.straggler, Some(2));
    assert!(
        summary
            .longest_wait
            .unwrap()
            .starts_with("The longest wait was 9.0 s, of rank 3 for rank 0, in call 1 ")
    );
}

#[test]
fn clocks_that_are_wrong_and_drift_change_nothing() {
    let mut traces = steps(5000, slow_rank_2);
    for (trace, (epoch, drift)) in
        traces.iter_mut().zip([(7000, 0.0), (0, 1e-4), (3_600_000, -1e-4), (7001, 0.0)])
    {
        (trace.header.clock, trace.header.epoch) = (trace.header.rank as u64, epoch * MS);
        for call in &mut trace.calls {
            for time in [&mut call.start.0, &mut call.end.as_mut().unwrap().0] {
                *time = (*time as f64 * (1.0 + drift)) as u64;
            }
        }
    }
    let summary = summary(traces);
    assert_eq!((summary.straggler, summary.hosts), (Some(2), 4));
    assert_near(summary.ranks[1].clock_offset_s, 7.0, 0.01);
    for rank in &summary.ranks {
        assert_near(rank.waiting_s, if rank.rank == 2 { 0.0 } else { 10.0 }, 0.02);
        assert_near(rank.moving_s, 10.0, 0.02);
    }
}

#[test]
fn queued_calls_count_from_their_turn() {
    let queue = |rank, first_start| {
        let sum = |number| {
            call(
                "all_reduce",
                Start { number, bytes: 8, peer: None },
                first_start + number,
                (11 + number) * MS,
            )
        };
        trace(rank, (0..3).map(sum).collect())
    };
    let summary = summary(vec![queue(0, 0), queue(1, 10 * MS)]);
    assert_near(summary.ranks[0].waiting_s, 0.010, 1e-9);
    assert_near(summary.ranks[0].moving_s, 0.003, 1e-9);
    assert_near(summary.calls[0].time_us, 1000.0, 1e-9);
    assert!(summary.notes[0].contains("no trace of ranks 2-3"));
}

#[test]
fn a_receive_waits_for_its_send_and_blames_the_sender() {
    let messages = |name, peer, delay| {
        let start = Start { number: 7, bytes: 8, peer: Some(peer) };
        (0..50).map(|step| call(name, start, step * 10 * MS + delay, (step + 1) * 10 * MS - 1)).collect()
    };
    let summary = summary(vec![trace(0, messages("receive", 1, 0)), trace(1, messages("send", 0, 9 * MS))]);
    assert_eq!(summary.straggler, Some(1));
    assert_near(summary.ranks[0].waiting_s, 0.45, 1e-9);
    assert_near(summary.ranks[1].waiting_s, 0.0, 1e-9);
}

#[test]
fn the_page_keeps_names_as_text_and_the_timeline_is_json() {
    let mut traces = steps(10, slow_rank_2);
    traces[1].calls[9].end = None;
    let mut job = Job::new(traces, Vec::new());
    let summary = analyse(&mut job);
    assert!(summary.unfinished[0].starts_with("On rank 1, this never ended: call 9 "));

    let page = page::render(&job, &summary);
    assert!(page.contains("<td>&lt;script&gt;alert(1)&lt;/script&gt;</td><td>a&amp;b&quot;&lt;/td&gt;</td>"));
    assert!(["<script", "src=", "href=", "NaN"].iter().all(|text| !page.contains(text)));

    let mut json = Vec::new();
    timeline::write(&job, &mut json).unwrap();
    let timeline: serde_json::Value = serde_json::from_slice(&json).unwrap();
    let named = |name: &str| {
        timeline["traceEvents"].as_array().unwrap().iter().filter(|it| it["name"] == name).count()
    };
    assert_eq!(
        [named(&job[(0, 0)].title()), named("waiting for others"), named("process_name")],
        [40, 29, 4]
    );
}
