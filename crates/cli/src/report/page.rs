//! The report as one HTML page. It has no script and loads nothing, and `maud` escapes all text.

use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::{job::Job, plots, summary::Summary, text};
use crate::table::Table;

/// A job may give each call a label of its own.
const MAX_GROUP_ROWS: usize = 100;

pub fn render(job: &Job, summary: &Summary) -> String {
    let groups = &summary.groups[..summary.groups.len().min(MAX_GROUP_ROWS)];
    let key = html! {
        p {
            span.key.waiting {} "waiting for other ranks"
            span.key.moving {} "moving bytes"
            span.key.idle {} "in no call"
        }
    };
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                title { "allfold: " (text::heading(summary)) }
                style { (PreEscaped(include_str!("page.css"))) }
            }
            body {
                h1 { (text::heading(summary)) }
                p.verdict.found[summary.straggler.is_some()] { (text::verdict(summary)) }
                @for remark in text::remarks(summary) { p { (remark) } }
                h2 { "Where the time went" }
                (key)
                (plots::times(summary))
                h2 { "Who was late, and when" }
                p { "The redder, the longer that rank kept the others waiting." }
                (plots::lateness(summary))
                h2 { "The last calls" }
                (plots::last_calls(job, summary))
                h2 { "Bandwidth by call and size" }
                p { "The size over the median time moving, once every rank had entered the call." }
                (plots::bandwidth(summary))
                (table(&text::call_table(summary)))
                h2 { "Groups and labels" }
                p { "The mean of the ranks that made such calls, the longest first." }
                (table(&text::group_table(groups)))
                h2 { "Ranks" }
                (table(&text::rank_table(summary, &summary.ranks)))
            }
        }
    }
    .into_string()
}

fn table(table: &Table) -> Markup {
    html! {
        table {
            tr { @for name in table.header { th { (name) } } }
            @for row in &table.rows { tr { @for cell in row { td { (cell) } } } }
        }
    }
}
