//! A rank of `benchmarks/compare planner`. Usage: `algorithm_turns NAME,... BYTES,...`
//!
//! It times an all-reduce by each algorithm, or by the planner's choice for the name `planner`. They take
//! short turns in one job, since times differ far more between jobs than between close algorithms.

use std::{env, time::Instant};

use allfold::{Communicator, Host, ReduceOp};
use anyhow::{Result, bail};

const TURNS: usize = 9;
/// A turn moves about this much, in 2 to 50 calls.
const TURN_BYTES: usize = 2 << 20;

fn main() -> Result<()> {
    let [names, sizes] = &env::args().skip(1).collect::<Vec<_>>()[..] else {
        bail!("usage: algorithm_turns NAME,... BYTES,...");
    };
    let world = Communicator::from_env()?;
    for bytes in sizes.split(',') {
        let bytes: usize = bytes.parse()?;
        let (mut values, calls) = (vec![0f32; bytes / 4], (TURN_BYTES / bytes.max(1)).clamp(2, 50));
        // The first turn opens the links and touches their pages.
        for turn in 0..=TURNS {
            for name in names.split(',') {
                let on = if name == "planner" {
                    world.on(&Host)
                } else {
                    world.on(&Host).algorithm(name.parse()?)
                };
                let algorithm = on.all_reduce(&mut values, ReduceOp::Sum)?.algorithm.to_string();
                world.barrier()?;
                let start = Instant::now();
                for _ in 0..calls {
                    on.all_reduce(&mut values, ReduceOp::Sum)?;
                }
                let mut time_us = [start.elapsed().as_secs_f64() * 1e6 / calls as f64];
                world.on(&Host).all_reduce(&mut time_us, ReduceOp::Max)?;
                if turn > 0 && world.rank() == 0 {
                    let time_us = (time_us[0] * 1e3).round() / 1e3;
                    let row = serde_json::json!({"series": name, "bytes": bytes, "algorithm": algorithm, "time_us": time_us});
                    println!("{row}");
                }
            }
        }
    }
    Ok(())
}
