//! The `allfold` command. Each subcommand is a module with its `Args` and a `run`.

#![forbid(unsafe_code)]

mod bench;
mod launch;
mod run;
mod size;

use std::{
    fmt::Display,
    io::{self, Write},
    process::ExitCode,
};

use clap::Parser;

/// Collective communication: launch ranks and measure them.
#[derive(Parser)]
#[command(name = "allfold", version)]
enum Command {
    Run(run::Args),
    Bench(bench::Args),
}

fn main() -> ExitCode {
    let outcome = match Command::parse() {
        Command::Run(args) => run::run(args),
        Command::Bench(args) => bench::run(args),
    };
    outcome.unwrap_or_else(|error| {
        complain(format_args!("{error:#}"));
        ExitCode::FAILURE
    })
}

/// Prints a line on standard error in one write, and unlike `eprintln!` survives a closed pipe.
fn complain(message: impl Display) {
    let _ = io::stderr().write_all(format!("allfold: {message}\n").as_bytes());
}
