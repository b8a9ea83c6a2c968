//! The log: on standard error as `ALLFOLD_LOG` asks, and to a sink such as Python's `logging`.
//!
//! It installs no `tracing` subscriber, so that the program can have its own, before or after.

use std::{
    fmt,
    io::{self, Write},
    sync::{LazyLock, OnceLock},
    time::SystemTime,
};

pub use tracing::Level;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;

use crate::{Result, config::invalid, env_value, warn_once};

/// Another place for the lines. It is called on any thread, and must not block.
pub struct Sink {
    /// Whether it wants the lines of a level.
    pub is_enabled: fn(Level) -> bool,
    /// Takes one.
    pub write: fn(Level, &str),
}

static SINK: OnceLock<Sink> = OnceLock::new();

static STANDARD_ERROR: LazyLock<Result<LevelFilter>> = LazyLock::new(|| {
    let Some(filter) = env_value::<String>("ALLFOLD_LOG")? else { return Ok(LevelFilter::OFF) };
    let level = parse(&filter).map_err(|error| invalid(format!("ALLFOLD_LOG is {filter:?}: {error}")))?;
    if level.is_none() {
        warn_once(&format!("ALLFOLD_LOG is {filter:?}, which is not warn, info or debug, and is ignored"));
    }
    Ok(level.unwrap_or(LevelFilter::OFF))
});

/// The level that a filter such as `info` or `allfold=debug` gives allfold, if any.
fn parse(filter: &str) -> Result<Option<LevelFilter>, tracing_subscriber::filter::ParseError> {
    let targets: Targets = filter.replace(char::is_whitespace, "").trim_matches(',').parse()?;
    let named = targets.iter().filter(|(target, _)| target.starts_with("allfold"));
    Ok(named.map(|(_, level)| level).max().or(targets.default_level()))
}

/// Fails if `ALLFOLD_LOG` is malformed.
pub(crate) fn check_setting() -> Result<()> {
    STANDARD_ERROR.clone().map(drop)
}

/// Only the first of a process counts.
pub fn set_sink(sink: Sink) {
    SINK.get_or_init(|| sink);
}

/// Whether [`write()`] does anything at `level`.
pub fn is_enabled(level: Level) -> bool {
    is_printed(level) || sink(level).is_some()
}

fn is_printed(level: Level) -> bool {
    STANDARD_ERROR.as_ref().is_ok_and(|filter| level <= *filter)
}

fn sink(level: Level) -> Option<&'static Sink> {
    SINK.get().filter(|sink| (sink.is_enabled)(level))
}

/// Writes a line to standard error and to the sink, where each wants it.
pub fn write(level: Level, line: fmt::Arguments) {
    if is_printed(level) {
        let time = humantime::format_rfc3339_micros(SystemTime::now());
        // One write, so that the lines of ranks that share a terminal do not mix.
        let _ = io::stderr().write_all(format!("{time} {level:>5} allfold: {line}\n").as_bytes());
    }
    sink(level).inspect(|sink| (sink.write)(level, &line.to_string()));
}

/// `log!(INFO, rank, "…")`: a line of the log, and the same as a `tracing` event.
#[macro_export]
macro_rules! log {
    ($level:ident, $rank:expr, $($message:tt)*) => {{
        let (rank, message) = ($rank, format!($($message)*));
        tracing::event!(target: "allfold", tracing::Level::$level, rank, "{message}");
        $crate::log::write(tracing::Level::$level, format_args!("rank {rank}: {message}"));
    }};
}

#[test]
fn a_filter_is_a_level_or_names_allfold() {
    for (filter, level) in [
        ("info", Some(LevelFilter::INFO)),
        ("warn, allfold = debug,", Some(LevelFilter::DEBUG)),
        ("debug,allfold=off", Some(LevelFilter::OFF)),
        ("verbose", None),
    ] {
        assert_eq!(parse(filter).unwrap(), level, "{filter}");
    }
    assert!(parse("allfold=loud").is_err());
}
