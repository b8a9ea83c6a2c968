//! Checks allfold on this machine's GPU, measures it against its goals, and prints one table.
//!
//! `gpu-check [WORD...]` runs the rows whose device or name holds every word. Each row has processes
//! of its own, so that a crash or a hang costs only that row. The status is non-zero if one fails.

mod checks;
#[cfg(feature = "cuda")]
mod cuda;
mod gloo;
mod launch;
mod row;
mod speed;
mod wgpu;

use std::{
    collections::HashMap,
    env,
    process::ExitCode,
    time::{Duration, Instant},
};

use allfold::{Communicator, Wgpu};
use row::{Finding, OPENS, Row, Verdict, rows_of};

/// The whole run ends within five minutes.
const BUDGET: Duration = Duration::from_secs(290);

/// The rows of every device, with those that only measure last.
fn rows() -> Vec<Row> {
    let mut rows = Vec::new();
    #[cfg(feature = "cuda")]
    rows.extend(rows_of::<allfold::Cuda>().into_iter().chain(cuda::rows()));
    rows.extend(rows_of::<Wgpu>());
    #[cfg(feature = "cuda")]
    rows.push(checks::every_device());
    rows.sort_by_key(|row| (row.name != OPENS, !row.goal.is_empty()));
    rows
}

fn main() -> ExitCode {
    let (rows, words): (_, Vec<String>) = (rows(), env::args().skip(1).collect());
    if let [flag, index] = &words[..]
        && flag == launch::ROW_FLAG
    {
        return run_as_rank(&rows[index.parse::<usize>().expect("a row's number")]);
    }
    let is_wanted =
        |row: &Row| words.iter().all(|word| row.devices.contains(&&**word) || row.name.contains(word));
    if !rows.iter().any(is_wanted) {
        eprintln!("usage: gpu-check [WORD...], where some row has every word, such as: wgpu conformance");
        return ExitCode::from(2);
    }

    let (start, mut absent) = (Instant::now(), HashMap::new());
    let mut table = vec![["device", "check", "result", "goal", "took", "found"].map(String::from)];
    let mut has_failed = false;
    for (index, row) in rows.iter().enumerate().filter(|(_, row)| row.name == OPENS || is_wanted(row)) {
        let (devices, since) = (row.devices.join("+"), Instant::now());
        eprintln!("{devices}: {}", row.name);
        let finding = match row.devices.iter().find_map(|device| absent.get(device)) {
            Some(reason) => Finding::new(Verdict::Skipped, reason),
            None => launch::run(index, row.processes, BUDGET.saturating_sub(start.elapsed())),
        };
        if row.name == OPENS && finding.verdict != Verdict::Passed {
            absent.insert(row.devices[0], format!("{devices} did not open"));
        }
        has_failed |= finding.verdict == Verdict::Failed;
        let took = format!("{:.0?} s", since.elapsed().as_secs_f64());
        table.push([
            devices,
            row.name.into(),
            finding.verdict.to_string(),
            row.goal.into(),
            took,
            finding.text,
        ]);
    }
    print_table(&table);
    if has_failed { ExitCode::FAILURE } else { ExitCode::SUCCESS }
}

fn run_as_rank(row: &Row) -> ExitCode {
    match Communicator::from_env().map_err(Into::into).and_then(|world| (row.run)(&world)) {
        Ok(finding) => {
            println!("{finding}");
            ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("{error}");
            ExitCode::FAILURE
        }
    }
}

fn print_table<const COLUMNS: usize>(table: &[[String; COLUMNS]]) {
    let width = |column: usize| table.iter().map(|line| line[column].chars().count()).max().unwrap_or(0);
    println!();
    for line in table {
        let cells = line.iter().enumerate().map(|(column, cell)| format!("{cell:0$}  ", width(column)));
        println!("{}", cells.collect::<String>().trim_end());
    }
}
