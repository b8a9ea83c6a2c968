//! A job's figures in words and tables, which the terminal and the page share.

use std::time::Duration;

use allfold_runtime::observe::seconds;

use super::summary::{Bandwidth, GroupTimes, RankTimes, Summary};
use crate::table::{Table, bytes, counted};

/// How many ranks, groups or unfinished calls a terminal gets.
const SHOWN: usize = 16;

pub fn describe(summary: &Summary) -> String {
    let mut lines = vec![heading(summary), verdict(summary)];
    lines.extend(remarks(summary).map(|remark| remark.replace(char::is_control, " ")));
    let mut ranks = Vec::from_iter(&summary.ranks);
    if ranks.len() > SHOWN {
        ranks.sort_by(|a, b| b.lateness.total_cmp(&a.lateness));
        ranks.truncate(SHOWN);
        lines.push(format!("These are the {SHOWN} latest ranks. The page and --json have all."));
    }
    let tables = [rank_table(summary, ranks), call_table(summary)].map(|table| table.to_text());
    format!("{}\n\n{}", lines.join("\n"), tables.join("\n"))
}

pub fn heading(summary: &Summary) -> String {
    let (ranks, hosts) = (counted(summary.ranks.len(), "rank"), counted(summary.hosts, "host"));
    format!("{ranks} on {hosts}, for {}", time(summary.duration_s))
}

pub fn verdict(summary: &Summary) -> String {
    match summary.ranks.iter().find(|rank| Some(rank.rank) == summary.straggler) {
        Some(RankTimes { rank, host, lateness, .. }) => {
            let host = host.escape_debug();
            format!(
                "Straggler: rank {rank} on {host}. It keeps the others waiting for {:.0}% of the time.",
                100.0 * lateness
            )
        }
        None if summary.lateness.is_telling() => "No straggler: no rank is late again and again.".into(),
        None => "No straggler: there are too few calls between ranks to tell.".into(),
    }
}

pub fn remarks(summary: &Summary) -> impl Iterator<Item = &String> {
    summary.longest_wait.iter().chain(summary.unfinished.iter().take(SHOWN)).chain(&summary.notes)
}

pub fn rank_table<'a>(summary: &Summary, ranks: impl IntoIterator<Item = &'a RankTimes>) -> Table {
    let part = |span: f64| format!("{} ({:.0}%)", time(span), 100.0 * span / summary.duration_s.max(1e-9));
    let row = |it: &RankTimes| {
        let (sent, received, late) = (bytes(it.bytes_sent), bytes(it.bytes_received), percent(it.lateness));
        vec![
            it.rank.to_string(),
            it.host.clone(),
            it.calls.to_string(),
            part(it.waiting_s),
            part(it.moving_s),
            sent,
            received,
            late,
        ]
    };
    let header = &["rank", "host", "calls", "waiting", "moving", "sent", "received", "lateness"];
    Table { header, rows: ranks.into_iter().map(row).collect() }
}

pub fn call_table(summary: &Summary) -> Table {
    let row = |it: &Bandwidth| {
        let algbw = if it.bytes > 0 { format!("{:.3}", it.algbw) } else { String::new() };
        vec![
            it.call.clone(),
            it.ranks.to_string(),
            bytes(it.bytes),
            it.count.to_string(),
            time(it.time_us / 1e6),
            algbw,
        ]
    };
    Table {
        header: &["call", "ranks", "size", "count", "moving", "GB/s"],
        rows: summary.calls.iter().map(row).collect(),
    }
}

pub fn group_table(groups: &[GroupTimes]) -> Table {
    let row = |it: &GroupTimes| {
        vec![it.group.clone(), it.label.clone(), it.calls.to_string(), time(it.waiting_s), time(it.moving_s)]
    };
    Table {
        header: &["group", "label", "calls", "waiting", "moving"],
        rows: groups.iter().map(row).collect(),
    }
}

pub fn time(span: f64) -> String {
    seconds(Duration::try_from_secs_f64(span).unwrap_or_default())
}

pub fn percent(share: f64) -> String {
    format!("{:+}%", (100.0 * share).round() as i64)
}
