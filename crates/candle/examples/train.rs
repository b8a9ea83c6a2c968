//! Fits a small network to a curve. Each rank has a share of the samples.
//!
//! ```sh
//! cargo build --release --example train
//! allfold run --ranks 4 -- target/release/examples/train
//! ```

use allfold::{Communicator, Host, ReduceOp};
use allfold_candle::{average_gradients, broadcast_variables};
use anyhow::Result;
use candle_core::{DType, Device, Module, Tensor};
use candle_nn::{AdamW, Optimizer, VarBuilder, VarMap, linear, loss::mse};

const SAMPLES_PER_RANK: usize = 32;
const HIDDEN: usize = 16;
const STEPS: usize = 300;
const LEARNING_RATE: f64 = 0.02;

fn main() -> Result<()> {
    let world = Communicator::from_env()?;
    let losses = train(&world)?;
    if world.rank() == 0 {
        println!("the loss fell from {:.4} to {:.4}", losses[0], losses[STEPS - 1]);
    }
    Ok(())
}

/// Returns each step's loss over all ranks' samples.
fn train(world: &Communicator) -> Result<Vec<f32>> {
    let variables = VarMap::new();
    let builder = VarBuilder::from_varmap(&variables, DType::F32, &Device::Cpu);
    let (hidden, output) =
        (linear(1, HIDDEN, builder.pp("hidden"))?, linear(HIDDEN, 1, builder.pp("output"))?);
    broadcast_variables(world, &variables, 0)?;
    let mut optimizer = AdamW::new_lr(variables.all_vars(), LEARNING_RATE)?;

    // Each rank sees only its own stretch of the curve, from -2 to 2 in all.
    let (first, total) = (world.rank() * SAMPLES_PER_RANK, world.world_size() * SAMPLES_PER_RANK);
    let points = (first..first + SAMPLES_PER_RANK).map(|at| 4.0 * at as f32 / total as f32 - 2.0);
    let inputs = Tensor::from_iter(points, &Device::Cpu)?.unsqueeze(1)?;
    let targets = inputs.sqr()?;

    let mut losses = Vec::new();
    for _ in 0..STEPS {
        let loss = mse(&output.forward(&hidden.forward(&inputs)?.tanh()?)?, &targets)?;
        let mut gradients = loss.backward()?;
        average_gradients(world, &variables, &mut gradients)?;
        optimizer.step(&gradients)?;
        losses.push(world.on(&Host).all_reduce_value(loss.to_scalar::<f32>()?, ReduceOp::Avg)?);
    }
    Ok(losses)
}

#[test]
fn three_ranks_fit_the_curve() {
    // The best straight line leaves 1.4. The first weights are random, and end near 0.002.
    let losses = Communicator::run_local(3, |world| train(world).unwrap()).unwrap();
    assert!(losses[0][STEPS - 1] < 0.2, "{:?}", losses[0]);
}
