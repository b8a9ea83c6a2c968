//! Fits a small Burn network to a curve, each rank with a share of the samples. Then each rank trains alone
//! on all of them, and fails unless that gives the same network.
//!
//! ```sh
//! cargo build
//! allfold run --ranks 2 -- target/debug/allfold-burn-example
//! ```

mod data_parallel;

use std::ops::Range;

use allfold::Communicator;
use anyhow::{Result, ensure};
use burn::{
    module::Module,
    nn::{Linear, LinearConfig},
    optim::{GradientsParams, SgdConfig},
    tensor::{Device, Tensor, TensorData},
};

use data_parallel::{average_gradients, broadcast_parameters};

const SAMPLES_PER_RANK: usize = 32;
const HIDDEN: usize = 16;
const STEPS: usize = 200;
const LEARNING_RATE: f64 = 0.05;
/// The two trainings add the samples' gradients in different orders.
const TOLERANCE: f32 = 1e-4;

#[derive(Module, Debug)]
struct Network {
    hidden: Linear,
    output: Linear,
}

impl Network {
    fn new(device: &Device) -> Self {
        Self {
            hidden: LinearConfig::new(1, HIDDEN).init(device),
            output: LinearConfig::new(HIDDEN, 1).init(device),
        }
    }

    fn forward(&self, inputs: Tensor<2>) -> Tensor<2> {
        self.output.forward(self.hidden.forward(inputs).tanh())
    }

    fn loss(&self, inputs: &Tensor<2>) -> Tensor<1> {
        (self.forward(inputs.clone()) - inputs.clone().square()).square().mean()
    }
}

fn main() -> Result<()> {
    let world = Communicator::from_env()?;
    let device = Device::flex().autodiff();
    device.seed(world.rank() as u64);
    let untrained = broadcast_parameters(&world, Network::new(&device), 0)?;

    let (first, total) = (world.rank() * SAMPLES_PER_RANK, world.world_size() * SAMPLES_PER_RANK);
    let (own, all) =
        (points(first..first + SAMPLES_PER_RANK, total, &device), points(0..total, total, &device));
    let together =
        train(untrained.clone(), &own, |network, gradients| average_gradients(&world, network, gradients))?;
    let alone = train(untrained.clone(), &all, |_, _| Ok(()))?;

    let [before, after] = [&untrained, &together].map(|network| network.loss(&all).into_scalar::<f32>());
    let difference: f32 = (together.forward(all.clone()) - alone.forward(all)).abs().max().into_scalar();
    println!(
        "rank {}: the loss fell from {before:.4} to {after:.4}; outputs are within {difference:.1e} of one rank's",
        world.rank()
    );
    ensure!(after < before / 10.0, "the network did not learn");
    ensure!(difference < TOLERANCE, "the network differs from the one that was trained alone");
    Ok(())
}

/// Some of `total` points that are spread evenly from -2 to 2.
fn points(range: Range<usize>, total: usize, device: &Device) -> Tensor<2> {
    let shape = [range.len(), 1];
    let points = range.map(|at| 4.0 * at as f32 / total as f32 - 2.0).collect();
    Tensor::from_data(TensorData::new::<f32, _>(points, shape), device)
}

fn train(
    mut network: Network,
    inputs: &Tensor<2>,
    combine: impl Fn(&Network, &mut GradientsParams) -> Result<()>,
) -> Result<Network> {
    let mut optimizer = SgdConfig::new().init();
    for _ in 0..STEPS {
        let mut gradients = GradientsParams::from_grads(network.loss(inputs).backward(), &network);
        combine(&network, &mut gradients)?;
        network = optimizer.step(LEARNING_RATE, network, gradients);
    }
    Ok(network)
}
