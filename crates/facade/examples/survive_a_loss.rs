//! Trains a linear model, loses a rank, and finishes with those that are left.
//!
//! ```sh
//! cargo build --example survive_a_loss
//! allfold run --ranks 4 --min-ranks 3 -- target/debug/examples/survive_a_loss
//! ```
//!
//! Rank 0 crashes at step 20, unless it is alone or has only one other.

use allfold::{Communicator, Host, ReduceOp, Result};

/// The weights that made the data, which training should find.
pub const TRUTH: [f64; 4] = [2.0, -3.0, 0.5, 1.0];
const SAMPLES: usize = 600;
const STEPS: u64 = 60;
const LEARNING_RATE: f64 = 0.5;

type Weights = [f64; TRUTH.len()];

fn main() -> Result<()> {
    let world = Communicator::from_env()?;
    let (rank, size) = (world.rank(), world.world_size());
    let weights = train(world, |step| {
        if rank == 0 && size > 2 && step == 20 {
            eprintln!("rank 0 crashes");
            std::process::exit(1);
        }
    })?;
    println!("rank {rank} learnt {weights:.3?}");
    Ok(())
}

/// Trains to the end, for as long as most ranks live.
pub fn train(mut world: Communicator, before_step: impl Fn(u64)) -> Result<Weights> {
    let majority = world.world_size() / 2 + 1;
    let mut model = Model::default();
    while let Err(error) = model.catch_up(&world).and_then(|()| model.descend(&world, &before_step)) {
        world = world.shrink(majority)?;
        eprintln!("{error}; going on with ranks {:?}", world.global_ranks());
    }
    Ok(model.weights)
}

/// It changes only after a call has succeeded, since a failed call leaves its buffer half done.
#[derive(Default)]
struct Model {
    step: u64,
    weights: Weights,
}

impl Model {
    /// Copies the newest model, since the call that failed may have completed on some ranks.
    fn catch_up(&mut self, world: &Communicator) -> Result<()> {
        let mut steps = vec![0; world.world_size()];
        world.on(&Host).all_gather_into(&[self.step], &mut steps)?;
        let newest = (0..steps.len()).max_by_key(|&rank| steps[rank]).unwrap_or(0);
        let mut weights = self.weights;
        world.on(&Host).broadcast(&mut weights, newest)?;
        *self = Self { step: steps[newest], weights };
        Ok(())
    }

    fn descend(&mut self, world: &Communicator, before_step: impl Fn(u64)) -> Result<()> {
        while self.step < STEPS {
            before_step(self.step);
            // The ranks that are left share out all the samples.
            let mut gradient = self.gradient((world.rank()..SAMPLES).step_by(world.world_size()));
            world.on(&Host).all_reduce(&mut gradient, ReduceOp::Sum)?;
            for (weight, slope) in self.weights.iter_mut().zip(gradient) {
                *weight -= LEARNING_RATE * slope / SAMPLES as f64;
            }
            self.step += 1;
        }
        Ok(())
    }

    /// The gradient of half the squared error.
    fn gradient(&self, samples: impl Iterator<Item = usize>) -> Weights {
        let mut gradient = Weights::default();
        for sample in samples {
            let features: Weights = std::array::from_fn(|feature| ((sample * feature) as f64).cos());
            let predict = |weights: Weights| weights.iter().zip(features).map(|(w, x)| w * x).sum::<f64>();
            let error = predict(self.weights) - predict(TRUTH);
            gradient.iter_mut().zip(features).for_each(|(slope, x)| *slope += error * x);
        }
        gradient
    }
}
