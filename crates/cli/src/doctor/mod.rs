//! `allfold doctor`

#[cfg(feature = "cuda")]
mod cuda;
mod host;
#[cfg(feature = "wgpu")]
mod wgpu;

use std::{
    fmt::{self, Display},
    io::{self, Write},
    process::ExitCode,
};

use anyhow::Result;

/// Try this machine's links and GPUs, show its limits, and say what to fix.
///
/// The status is non-zero only if something is broken. A GPU that is absent is not.
#[derive(clap::Args)]
pub struct Args {}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Status {
    Good,
    /// Absent, or slower than it could be.
    Note,
    Broken,
}

/// One line of the report.
struct Finding {
    status: Status,
    subject: String,
    fact: String,
    fix: Option<String>,
}

impl Finding {
    fn good(subject: impl Display, fact: impl Display) -> Self {
        Self { status: Status::Good, subject: subject.to_string(), fact: fact.to_string(), fix: None }
    }

    fn note(self, fix: impl Display) -> Self {
        Self { status: Status::Note, fix: Some(fix.to_string()), ..self }
    }

    fn broken(self, fix: impl Display) -> Self {
        Self { status: Status::Broken, ..self.note(fix) }
    }
}

impl Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let status = ["ok", "note", "BROKEN"][self.status as usize];
        writeln!(f, "  {status:6}  {:14}  {}", self.subject, self.fact)?;
        self.fix.iter().try_for_each(|fix| writeln!(f, "{:26}fix: {fix}", ""))
    }
}

type Section = (&'static str, fn() -> Vec<Finding>);

const SECTIONS: [Section; 5] = [
    ("Settings", host::settings),
    ("Links", host::links),
    ("Limits", host::limits),
    #[cfg(feature = "wgpu")]
    ("wgpu", wgpu::adapters),
    #[cfg(not(feature = "wgpu"))]
    ("wgpu", || not_built("wgpu")),
    #[cfg(feature = "cuda")]
    ("CUDA", cuda::gpus),
    #[cfg(not(feature = "cuda"))]
    ("CUDA", || not_built("cuda")),
];

#[cfg(not(all(feature = "wgpu", feature = "cuda")))]
fn not_built(feature: &str) -> Vec<Finding> {
    let fix = format!("to use it, build allfold-cli with --features {feature}");
    vec![Finding::good("back end", "not in this build").note(fix)]
}

pub fn run(_: Args) -> Result<ExitCode> {
    let (mut out, mut is_broken) = (io::stdout(), false);
    writeln!(out, "allfold {}", env!("CARGO_PKG_VERSION"))?;
    for (title, examine) in SECTIONS {
        // First, so that a driver that crashes shows where.
        writeln!(out, "\n{title}")?;
        for finding in examine() {
            is_broken |= finding.status == Status::Broken;
            write!(out, "{finding}")?;
        }
    }
    Ok(if is_broken { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}
