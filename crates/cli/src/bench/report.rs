//! What rank 0 prints: a table or JSON lines, and a progress bar.

use std::{
    collections::BTreeSet,
    io::{self, ErrorKind, Write},
    time::Duration,
};

use allfold::Communicator;
use anyhow::{Context, Result};
use indicatif::{ProgressBar, ProgressDrawTarget, ProgressFinish, ProgressStyle};
use serde::Serialize;

use super::{
    Args,
    trial::{BATCHES, Measurement},
};
use crate::print_message;

/// A sweep that is over sooner shows no progress bar.
const PROGRESS_BAR_DELAY: Duration = Duration::from_millis(500);

const HEADINGS: [[&str; 10]; 2] = [
    ["size", "count", "type", "redop", "root", "time", "algbw", "busbw", "#wrong", "algorithm"],
    ["(B)", "(elements)", "", "", "", "(us)", "(GB/s)", "(GB/s)", "", ""],
];

/// One line of `--json`.
#[derive(Serialize)]
struct Row<'a> {
    collective: String,
    bytes: usize,
    count: usize,
    dtype: String,
    op: String,
    ranks: usize,
    algorithm: String,
    transport: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    route: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    compress: Option<String>,
    time_us: f64,
    algbw: f64,
    busbw: f64,
    wrong: u64,
}

/// The output of a sweep.
pub struct Report<'a> {
    args: &'a Args,
    ranks: usize,
    transport: String,
    bar: ProgressBar,
    bus_bandwidths: Vec<f64>,
}

impl<'a> Report<'a> {
    /// Prints the table's heading, for a sweep of `size_count` sizes.
    pub fn start(args: &'a Args, world: &Communicator, size_count: usize) -> Result<Self> {
        let ranks = world.world_size();
        let links: BTreeSet<_> = (0..ranks).filter_map(|rank| world.link_to(rank)).collect();
        let transport = if links.is_empty() { "none".to_owned() } else { Vec::from_iter(links).join("+") };
        let bar =
            ProgressBar::with_draw_target(Some((size_count * BATCHES) as u64), ProgressDrawTarget::hidden())
                .with_style(ProgressStyle::with_template("{wide_bar} {percent:>3}% {elapsed}")?)
                .with_finish(ProgressFinish::AndClear);
        let report = Self { args, ranks, transport, bar, bus_bandwidths: Vec::new() };
        if !args.json {
            let codec = args.compress.map_or(String::new(), |codec| format!(", compress: {codec}"));
            report.print(&format!(
                "# {}, ranks: {ranks}, transport: {}{codec}\n#",
                args.pattern, report.transport
            ))?;
            HEADINGS.iter().try_for_each(|heading| report.print(&columns('#', heading)))?;
        }
        Ok(report)
    }

    /// Counts one batch. The bar is drawn only here, so it never disturbs a timed call.
    pub fn advance(&self) {
        if self.bar.is_hidden() && self.bar.elapsed() > PROGRESS_BAR_DELAY {
            self.bar.set_draw_target(ProgressDrawTarget::stderr());
        }
        self.bar.inc(1);
    }

    /// Prints the row of the size `asked_bytes`.
    pub fn add(&mut self, asked_bytes: usize, measurement: &Measurement) -> Result<()> {
        let Measurement { bytes, count, algorithm, route, seconds, wrong } = *measurement;
        let Args { pattern, dtype, op, root, json, .. } = *self.args;
        if bytes == 0 && asked_bytes > 0 {
            let share = if pattern.has_equal_blocks() { " for each rank" } else { "" };
            let warning =
                format!("size {asked_bytes} is less than one {dtype}{share}, so an empty call was timed");
            self.bar.suspend(|| print_message(format_args!("warning: {warning}")));
        }
        let algbw = if bytes == 0 { 0.0 } else { bytes as f64 / seconds / 1e9 };
        let row = Row {
            collective: pattern.to_string(),
            bytes,
            count,
            dtype: dtype.to_string(),
            op: if pattern.reduces() { op.to_string() } else { "none".to_owned() },
            ranks: self.ranks,
            algorithm: algorithm.to_string(),
            transport: &self.transport,
            route: self.args.shared.then(|| route.to_string()),
            compress: self.args.compress.map(|codec| codec.to_string()),
            time_us: seconds * 1e6,
            algbw,
            busbw: algbw * pattern.bus_factor(self.ranks),
            wrong,
        };
        self.bus_bandwidths.push(row.busbw);
        if json {
            return self.print(&serde_json::to_string(&row)?);
        }
        let root = if pattern.has_root() { root.to_string() } else { "-1".to_owned() };
        let [time, algbw, busbw] = [row.time_us, row.algbw, row.busbw].map(|figure| format!("{figure:.2}"));
        let [bytes, count, wrong] = [bytes as u64, count as u64, wrong].map(|number| number.to_string());
        let cells = [bytes, count, row.dtype, row.op, root, time, algbw, busbw, wrong, row.algorithm];
        self.print(&columns(' ', &cells.each_ref().map(String::as_str)))
    }

    pub fn finish(self, wrong: u64) -> Result<()> {
        self.bar.finish_and_clear();
        if self.args.json {
            return Ok(());
        }
        let verdict = if wrong == 0 { "OK" } else { "FAILED" };
        let mean = self.bus_bandwidths.iter().sum::<f64>() / self.bus_bandwidths.len() as f64;
        self.print(&format!("# Out of bounds values : {wrong} {verdict}\n# Avg bus bandwidth    : {mean:.4}"))
    }

    fn print(&self, line: &str) -> Result<()> {
        match self.bar.suspend(|| writeln!(io::stdout(), "{line}")) {
            // The reader has seen enough, but the other ranks still count on this one.
            Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(()),
            outcome => outcome.context("cannot print the results"),
        }
    }
}

fn columns(mark: char, cells: &[&str; 10]) -> String {
    let [size, count, dtype, op, root, time, algbw, busbw, wrong, algorithm] = cells;
    let call = format!("{size:>11} {count:>12} {dtype:>5} {op:>10} {root:>5}");
    format!("{mark}{call} {time:>11} {algbw:>8} {busbw:>8} {wrong:>7}  {algorithm}").trim_end().to_owned()
}
