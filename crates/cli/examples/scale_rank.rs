//! A rank of `benchmarks/compare scale`, as `benchmarks/mpi_scale_rank.c` is for MPI.
//!
//! It joins the job and checks one sum. Then it adds a byte to the file that its argument names, and
//! sleeps until that file is unlocked, so that it can be measured from outside.

use std::{env, fs::File, io::Write};

use allfold::{Communicator, Host, ReduceOp};
use anyhow::{Context, Result, ensure};

fn main() -> Result<()> {
    let path = env::args_os().nth(1).context("usage: scale_rank FILE")?;
    let world = Communicator::from_env()?;
    let (mut sum, ranks) = ([world.rank() as u64 + 1], world.world_size() as u64);
    world.on(&Host).all_reduce(&mut sum, ReduceOp::Sum)?;
    ensure!(sum == [ranks * (ranks + 1) / 2], "the sum is wrong");

    let mut file = File::options().append(true).open(path)?;
    file.write_all(b".")?;
    Ok(file.lock_shared()?)
}
