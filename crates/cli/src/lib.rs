//! The `allfold` command. Each subcommand is a module with its `Args` and a `run`.
//!
//! It is a library only so that the Python package can carry the command: this is no public API.

#![forbid(unsafe_code)]

mod bench;
mod doctor;
mod launch;
mod plan;
mod report;
mod run;
mod size;
mod status;
mod table;
mod tune;

use std::{
    ffi::OsString,
    fmt::Display,
    io::{self, Write},
    process::ExitCode,
    sync::OnceLock,
};

use clap::Parser;

/// Collective communication: launch ranks, measure them, and see inside a job.
#[derive(Parser)]
#[command(name = "allfold", version)]
enum Command {
    Run(run::Args),
    Bench(bench::Args),
    Plan(plan::Args),
    Doctor(doctor::Args),
    Tune(tune::Args),
    Status(status::Args),
    Report(report::Args),
}

/// How this process was started, so that it can start itself again as a job's ranks.
pub struct Invocation {
    /// The program that runs the command.
    pub program: OsString,
    /// What the program needs before the command's own arguments, such as Python's `-c` and its code.
    pub prefix: Vec<OsString>,
    /// The subcommand, and what follows it.
    pub arguments: Vec<OsString>,
}

static INVOCATION: OnceLock<Invocation> = OnceLock::new();

/// Runs the command, once in a process.
pub fn main(invocation: Invocation) -> ExitCode {
    let arguments = INVOCATION.get_or_init(|| invocation).arguments.iter().cloned();
    let command = Command::parse_from(["allfold".into()].into_iter().chain(arguments));
    let outcome = match command {
        Command::Run(args) => run::run(args),
        Command::Bench(args) => bench::run(args),
        Command::Plan(args) => plan::run(args),
        Command::Doctor(args) => doctor::run(args),
        Command::Tune(args) => tune::run(args),
        Command::Status(args) => status::run(args),
        Command::Report(args) => report::run(args),
    };
    outcome.unwrap_or_else(|error| {
        print_message(format_args!("{error:#}"));
        ExitCode::FAILURE
    })
}

/// The program and the arguments that run this same command line, with `flag` after the subcommand.
fn own_command_with(flag: &str) -> (OsString, Vec<OsString>) {
    let Invocation { program, prefix, arguments } = INVOCATION.get().expect("`main` has set it");
    (program.clone(), [prefix, &arguments[..1], &[flag.into()], &arguments[1..]].concat())
}

/// Prints a line on standard error in one write, and unlike `eprintln!` survives a closed pipe.
fn print_message(message: impl Display) {
    let _ = io::stderr().write_all(format!("allfold: {message}\n").as_bytes());
}
