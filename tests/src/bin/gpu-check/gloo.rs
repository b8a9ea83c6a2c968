//! The same all-reduce by PyTorch's Gloo, on CUDA tensors.

use std::{env, process::Command, time::Duration};

use crate::{launch::run_ranks, row::Result};

const SCRIPT: &str = include_str!("gloo.py");
const LIMIT: Duration = Duration::from_secs(50);

/// The seconds of one call on `bytes`, with the interpreter that `PYTHON` names.
pub fn all_reduce_seconds(bytes: usize) -> Result<f64> {
    let folder = tempfile::tempdir()?;
    let mut command = Command::new(env::var_os("PYTHON").unwrap_or("python3".into()));
    command.args(["-c", SCRIPT, &bytes.to_string()]).arg(folder.path().join("store"));
    let output = run_ranks(command.env("GLOO_SOCKET_IFNAME", "lo"), 2, LIMIT)?;
    Ok(output.lines().last().unwrap_or_default().parse()?)
}
