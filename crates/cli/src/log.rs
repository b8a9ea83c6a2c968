//! The library's spans and events on standard error, as `ALLFOLD_LOG` asks.

use std::{env, io};

use anyhow::{Context, Result};
use tracing_subscriber::{filter::Targets, fmt, fmt::format::FmtSpan, prelude::*};

pub fn start() -> Result<()> {
    let Some(filter) = env::var_os("ALLFOLD_LOG").filter(|filter| !filter.is_empty()) else { return Ok(()) };
    let filter = filter.to_string_lossy().to_lowercase();
    let targets: Targets = filter.parse().with_context(|| format!("ALLFOLD_LOG is {filter:?}"))?;
    let lines = fmt::layer().with_ansi(false).with_writer(io::stderr).with_span_events(FmtSpan::CLOSE);
    Ok(tracing_subscriber::registry().with(lines).with(targets).try_init()?)
}
