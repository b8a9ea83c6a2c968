//! The page's plots, as inline SVG. Each mark has a tooltip.

use maud::{Markup, html};

use super::{
    job::Job,
    summary::{Bandwidth, Summary},
    text::{percent, time},
};
use crate::table::bytes;

/// The plotted area's left edge and width, in a picture that is [`PICTURE`] wide.
const LEFT: f64 = 70.0;
const WIDTH: f64 = 810.0;
const PICTURE: f64 = 920.0;

/// The lateness that gets the full colour.
const VERY_LATE: f64 = 0.25;

/// How many calls of the busiest rank the last ones are, and how many of all ranks at most.
const LAST_CALLS: (usize, usize) = (40, 5000);

/// Okabe and Ito's colours, which the colour-blind can tell apart.
const COLOURS: [&str; 6] = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#56b4e9", "#e69f00"];

pub fn times(summary: &Summary) -> Markup {
    by_rank(
        summary,
        |share| format!("{:.0}%", 100.0 * share),
        |place, row| {
            let rank = &summary.ranks[place];
            let [waiting, moving] =
                [rank.waiting_s, rank.moving_s].map(|span| span / summary.duration_s.max(1e-9));
            html! {
                (row.bar("waiting", 0.0, waiting, format!("waiting for {}", time(rank.waiting_s))))
                (row.bar("moving", waiting, waiting + moving, format!("moving for {}", time(rank.moving_s))))
            }
        },
    )
}

pub fn lateness(summary: &Summary) -> Markup {
    let at = |nanos: i64| nanos as f64 / 1e9 / summary.duration_s.max(1e-9);
    by_rank(
        summary,
        |share| time(share * summary.duration_s),
        |place, row| {
            let stretches = summary.lateness.stretches().zip(&summary.lateness.shares[place]);
            html! {
                @for ((from, to), &share) in stretches.filter(|(_, share)| **share > 0.005) {
                    g opacity=(round((share / VERY_LATE).min(1.0))) { (row.bar("late", at(from), at(to), percent(share))) }
                }
            }
        },
    )
}

pub fn last_calls(job: &Job, summary: &Summary) -> Markup {
    let count = (LAST_CALLS.1 / job.ranks.len()).clamp(1, LAST_CALLS.0);
    let firsts = job.ranks.iter().filter_map(|rank| rank.spans.iter().rev().nth(count));
    let from = firsts.map(|span| span.start).max().unwrap_or(0);
    let length = (job.duration - from).max(1) as f64;
    let at = |nanos: i64| (nanos - from).max(0) as f64 / length;
    by_rank(
        summary,
        |share| format!("+{}", time(share * length / 1e9)),
        |place, row| {
            html! {
                @for span in job.ranks[place].spans.iter().filter(|span| span.end > from || span.outcome.is_none()).take(2 * count) {
                    @let tip = format!("{}, {}, in group {:?}", span.title(), bytes(span.call.bytes), span.subject.group);
                    @let ready = if span.outcome.is_some() { span.ready } else { job.duration };
                    (row.bar("waiting", at(span.start), at(ready), tip.clone()))
                    (row.bar("moving", at(ready), at(span.end), tip))
                }
            }
        },
    )
}

/// One rank's strip of a plot.
struct Row {
    top: f64,
    height: f64,
    rank: usize,
}

impl Row {
    /// `from` and `to` are shares of the width.
    fn bar(&self, class: &str, from: f64, to: f64, tip: String) -> Markup {
        html! {
            @if to > from {
                rect class=(class) x=(round(LEFT + from * WIDTH)) width=(round(((to - from) * WIDTH).max(0.5)))
                    y=(round(self.top)) height=(round(self.height)) { title { "rank " (self.rank) ": " (tip) } }
            }
        }
    }
}

/// A strip for each rank, which `fill` draws in, over an axis whose shares `tick` names.
fn by_rank(summary: &Summary, tick: impl Fn(f64) -> String, fill: impl Fn(usize, &Row) -> Markup) -> Markup {
    let count = summary.ranks.len();
    let pitch = (400.0 / count as f64).clamp(1.0, 22.0);
    let (bottom, labelled) = (6.0 + pitch * count as f64, (14.0 / pitch).ceil() as usize);
    let straggler = summary.ranks.iter().position(|rank| Some(rank.rank) == summary.straggler);
    html! {
        svg viewBox={ "0 0 " (PICTURE) " " (round(bottom + 18.0)) } role="img" {
            @for (place, rank) in summary.ranks.iter().enumerate() {
                @let row = Row { top: 6.0 + pitch * place as f64, height: if pitch > 4.0 { 0.85 * pitch } else { pitch }, rank: rank.rank };
                @let is_clear = straggler.is_none_or(|other| other.abs_diff(place) >= labelled);
                @if straggler == Some(place) || (place % labelled == 0 && is_clear) {
                    text.named[straggler == Some(place)] x=(LEFT - 8.0) y=(round(row.top + row.height / 2.0)) text-anchor="end" { "rank " (rank.rank) }
                }
                (row.bar("idle", 0.0, 1.0, rank.host.clone()))
                (fill(place, &row))
            }
            @for share in [0.0, 0.25, 0.5, 0.75, 1.0] {
                text x=(LEFT + share * WIDTH) y=(round(bottom + 9.0)) text-anchor="middle" { @if share > 0.0 { (tick(share)) } @else { "0" } }
            }
        }
    }
}

/// A line for each call, with sizes on a logarithmic axis.
pub fn bandwidth(summary: &Summary) -> Markup {
    const TOP: f64 = 30.0;
    const HEIGHT: f64 = 150.0;
    let points = Vec::from_iter(summary.calls.iter().filter(|point| point.bytes > 0));
    let Some(most) = points.iter().map(|point| point.algbw).max_by(f64::total_cmp) else { return html! {} };
    let powers = || points.iter().map(|point| point.bytes.ilog2());
    let (first, last) =
        (powers().min().unwrap_or(0).saturating_sub(1), (powers().max().unwrap_or(0) + 1).min(63));
    let x = |bytes: u64| {
        round(LEFT + WIDTH * ((bytes as f64).log2() - f64::from(first)) / f64::from(last - first))
    };
    let y = |algbw: f64| round(TOP + HEIGHT * (1.0 - algbw / most));
    let lines = points.chunk_by(|a, b| (&a.call, a.ranks) == (&b.call, b.ranks)).zip(COLOURS).enumerate();
    let tip = |it: &Bandwidth| format!("{} of {}: {:.3} GB/s", it.call, bytes(it.bytes), it.algbw);
    html! {
        svg viewBox={ "0 0 " (PICTURE) " " (TOP + HEIGHT + 22.0) } role="img" {
            text x=(LEFT - 8.0) y="10" text-anchor="end" { "GB/s" }
            @for algbw in [0.0, most / 2.0, most] {
                line x1=(LEFT) x2=(LEFT + WIDTH) y1=(y(algbw)) y2=(y(algbw)) {}
                text x=(LEFT - 8.0) y=(y(algbw)) text-anchor="end" { (format!("{algbw:.*}", if most < 0.1 { 4 } else { 2 })) }
            }
            @for power in (first..=last).step_by((last - first).div_ceil(10) as usize) {
                text x=(x(1 << power)) y=(TOP + HEIGHT + 14.0) text-anchor="middle" { (bytes(1 << power)) }
            }
            @for (at, (line, colour)) in lines {
                text x=(LEFT + 140.0 * at as f64) y="10" style={ "fill:" (colour) } { (line[0].call) " of " (line[0].ranks) }
                polyline fill="none" stroke=(colour) stroke-width="2" points={ @for it in line { (x(it.bytes)) "," (y(it.algbw)) " " } } {}
                @for it in line { circle cx=(x(it.bytes)) cy=(y(it.algbw)) r="4" fill=(colour) { title { (tip(it)) } } }
            }
        }
    }
}

fn round(value: f64) -> f64 {
    (100.0 * value).round() / 100.0
}
