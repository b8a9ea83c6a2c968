//! A job on one screen, with like ranks in one row.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use allfold_runtime::observe::{RankSet, seconds};

use super::job::{Job, Rank, State};
use crate::table::{Table, bytes, counted};

const MAX_HOLDUPS: usize = 3;
const MAX_ROWS: usize = 12;

pub fn describe(job: &Job) -> String {
    let hosts = BTreeSet::from_iter(job.ranks.iter().filter_map(|rank| rank.host.as_ref())).len();
    let command =
        job.command.as_ref().map(|command| format!(": {:.100}", command.replace(char::is_control, " ")));
    let (ranks, hosts) = (counted(job.ranks.len(), "rank"), counted(hosts, "host"));
    let mut lines = vec![format!("{ranks} on {hosts}{}", command.unwrap_or_default())];
    lines.push(match RankSet::from_iter(job.behind.iter().copied()) {
        behind if !behind.is_empty() => format!("Behind: {}", behind.named()),
        _ if job.holdups.is_empty() => "No rank is behind.".into(),
        _ => "Every rank that is waited for is in a call itself.".into(),
    });
    lines.extend(job.holdups.iter().take(MAX_HOLDUPS).map(|holdup| format!("  {holdup}")));
    let more = job.holdups.len().saturating_sub(MAX_HOLDUPS);
    lines.extend((more > 0).then(|| format!("  and {more} more")));

    let alike = [2, 1, 0].into_iter().map(|detail| alike(job, detail)).find(|rows| rows.len() <= MAX_ROWS);
    let rows = alike.expect("there are only so many states").into_iter().map(|ranks| row(&ranks)).collect();
    let table = Table { header: &["ranks", "host", "links", "sent", "received", "now"], rows };
    format!("{}\n\n{}", lines.join("\n"), table.to_text())
}

/// Sets of ranks that are alike in more or less `detail`. Those that are behind come first.
fn alike(job: &Job, detail: u8) -> Vec<Vec<&Rank>> {
    let mut sets = BTreeMap::<_, Vec<_>>::new();
    for rank in &job.ranks {
        let call = (detail > 0).then_some(&rank.call);
        let rest = (detail > 1).then(|| (&rank.group, &rank.cause, links(rank)));
        sets.entry((!job.behind.contains(&rank.rank), rank.state, call, rest)).or_default().push(rank);
    }
    sets.into_values().collect()
}

fn row(ranks: &[&Rank]) -> Vec<String> {
    let hosts = BTreeSet::from_iter(ranks.iter().filter_map(|rank| rank.host.as_deref()));
    let host = match (ranks, hosts.first(), hosts.len()) {
        ([Rank { pid: Some(pid), .. }], Some(host), _) => format!("{host}, pid {pid}"),
        ([only], None, _) => only.location.clone(),
        (_, host, 0 | 1) => host.copied().unwrap_or_default().into(),
        (.., count) => counted(count, "host"),
    };
    let kinds = BTreeSet::from_iter(ranks.iter().flat_map(|rank| links(rank)));
    vec![
        RankSet::from_iter(ranks.iter().map(|rank| rank.rank)).to_string(),
        host,
        Vec::from_iter(kinds).join("+"),
        range(ranks.iter().filter_map(|rank| rank.bytes_sent), bytes).unwrap_or_default(),
        range(ranks.iter().filter_map(|rank| rank.bytes_received), bytes).unwrap_or_default(),
        now(ranks),
    ]
}

fn now(ranks: &[&Rank]) -> String {
    let common = |of: fn(&Rank) -> &Option<String>| {
        of(ranks[0]).clone().filter(|_| ranks.iter().all(|rank| of(rank) == of(ranks[0])))
    };
    let number = range(ranks.iter().filter_map(|rank| rank.number), |number| number.to_string());
    let call = match (common(|rank| &rank.call), common(|rank| &rank.group), number) {
        (Some(call), Some(group), Some(number)) => format!("call {number} in group {group:?}, {call}"),
        (Some(call), Some(group), None) => format!("{call} in group {group:?}"),
        (Some(call), None, _) => format!("{call} in several groups"),
        _ if ranks.iter().all(|rank| rank.call.is_none()) => "no collective yet".into(),
        _ => "several calls".into(),
    };
    let ages = ranks.iter().filter_map(|rank| rank.age_s).map(Duration::from_secs_f64);
    match (ranks[0].state, ages.max(), common(|rank| &rank.cause)) {
        (State::NoAnswer, ..) => "no answer: stopped, frozen or cut off".into(),
        (State::Gone, _, cause) => cause.unwrap_or("gone".into()),
        (State::Failed, _, cause) => format!("failed: {}", cause.unwrap_or("several causes".into())),
        (State::BetweenCalls, ..) => format!("between calls; last: {call}"),
        (State::InCall, Some(age), _) => format!("{} in {call}", seconds(age)),
        (State::InCall, None, _) => format!("in {call}"),
    }
}

fn links(rank: &Rank) -> BTreeSet<&str> {
    rank.links.iter().map(|links| &*links.kind).collect()
}

/// The least and the most of `values`, or one if they read alike.
fn range(values: impl Iterator<Item = u64> + Clone, show: fn(u64) -> String) -> Option<String> {
    let [least, most] = [values.clone().min()?, values.max()?].map(show);
    Some(if least == most { least } else { format!("{least} to {most}") })
}

#[test]
fn a_job_of_512_ranks_in_256_groups_fits_a_screen_and_shows_who_is_behind() {
    let rank = |rank: usize| Rank {
        rank,
        state: if rank == 77 { State::BetweenCalls } else { State::InCall },
        host: Some(format!("node{}", rank / 8)),
        call: Some(format!("all_reduce(f32, {}, sum)", rank / 2)),
        group: Some(format!("pair {}", rank / 2)),
        number: Some(3),
        ..Rank::default()
    };
    let text = describe(&Job {
        command: None,
        behind: [77].into(),
        holdups: Vec::new(),
        ranks: (0..512).map(rank).collect(),
    });
    let lines = Vec::from_iter(text.lines());
    assert_eq!(lines[..2], ["512 ranks on 64 hosts", "Behind: rank 77"]);
    assert!(
        lines[4].starts_with("77 ") && lines[4].contains("node9") && lines[4].contains("\"pair 38\""),
        "{text}"
    );
    assert!(lines[5].starts_with("0-76, 78-511") && lines.len() == 6, "{text}");
}
