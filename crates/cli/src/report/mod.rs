//! `allfold report`

mod clocks;
mod job;
mod page;
mod plots;
mod straggler;
mod summary;
#[cfg(test)]
mod tests;
mod text;
mod timeline;
mod waiting;

use std::{
    fs::{self, File},
    io::{self, BufWriter, Write},
    path::{Path, PathBuf},
    process::ExitCode,
};

use anyhow::{Context, Result};

use self::{job::Job, summary::Summary};

/// Tell where a job's time went, from the traces that it left in the folder ALLFOLD_TRACE.
///
/// It prints each rank's time waiting for others and moving bytes, the straggler, and the bandwidth by call
/// and size. It also writes report.html, and timeline.json for Perfetto.
#[derive(clap::Args)]
pub struct Args {
    /// The folder with every rank's trace
    folder: PathBuf,

    /// Which of the folder's jobs, by the end of its files' names [default: the last to start]
    #[arg(long, value_name = "ID", value_parser = |text: &str| u64::from_str_radix(text.trim(), 16))]
    job: Option<u64>,

    /// Where to write the page and the timeline [default: FOLDER]
    #[arg(short, long, value_name = "FOLDER")]
    output: Option<PathBuf>,

    /// One line of JSON in place of the tables
    #[arg(long)]
    json: bool,
}

pub fn run(args: Args) -> Result<ExitCode> {
    let mut job = Job::load(&args.folder, args.job)?;
    let summary = analyse(&mut job);
    let output = args.output.as_ref().unwrap_or(&args.folder);
    let (page, timeline) = (output.join("report.html"), output.join("timeline.json"));
    let written = write(&page, |file| file.write_all(page::render(&job, &summary).as_bytes()))
        .and_then(|()| write(&timeline, |file| timeline::write(&job, file)));
    let mut text = if args.json { serde_json::to_string(&summary)? } else { text::describe(&summary) };
    if !args.json && written.is_ok() {
        text += &format!("\nWrote {} and, for Perfetto, {}", page.display(), timeline.display());
    }
    io::stdout().write_all((text + "\n").as_bytes())?;
    written.map(|()| ExitCode::SUCCESS)
}

fn analyse(job: &mut Job) -> Summary {
    let collectives = job.collectives();
    clocks::align(job, &collectives);
    job.trim();
    let collectives = job.collectives();
    let delays = waiting::find(job, &collectives);
    Summary::new(job, &collectives, straggler::Lateness::new(job, delays))
}

fn write(path: &Path, fill: impl FnOnce(&mut BufWriter<File>) -> io::Result<()>) -> Result<()> {
    let attempt = || {
        path.parent().map_or(Ok(()), fs::create_dir_all)?;
        let mut file = BufWriter::new(File::create(path)?);
        fill(&mut file).and_then(|()| file.flush())
    };
    attempt().with_context(|| format!("cannot write {} (--output names another folder)", path.display()))
}
