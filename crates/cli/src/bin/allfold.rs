//! The `allfold` program.

use std::{env, process::ExitCode};

use allfold_cli::Invocation;

fn main() -> ExitCode {
    let program = env::current_exe().map_or_else(|_| env::args_os().next().unwrap_or_default(), Into::into);
    allfold_cli::main(Invocation { program, prefix: Vec::new(), arguments: env::args_os().skip(1).collect() })
}
