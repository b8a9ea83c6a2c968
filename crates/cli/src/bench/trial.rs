//! The measurement of one size.

use std::{
    borrow::BorrowMut,
    num::NonZeroUsize,
    time::{Duration, Instant},
};

use allfold::{Algorithm, CollectiveStats, Communicator, DeviceCollective, Host, Message, ReduceOp, Route};
use anyhow::Result;

use super::{
    Args,
    device::BenchDevice,
    pattern::{Layout, Pattern},
    values::{self, Values},
};

/// The time of a size is the median of this many batches.
pub const BATCHES: usize = 7;
/// Unless told otherwise, a batch moves about this much, in at most [`MAX_ITERATIONS`] calls.
const BATCH_BYTES: usize = 32 << 20;
const MAX_ITERATIONS: usize = 1000;
/// Fills an output before it is checked, so that a call that skips a part of it is noticed.
const UNWRITTEN: u8 = 0xa5;

/// What all ranks found for one size.
pub struct Measurement {
    pub bytes: usize,
    pub count: usize,
    pub algorithm: Algorithm,
    pub route: Route,
    /// For one call: the median over the batches of the slowest rank's mean.
    pub seconds: f64,
    /// The wrong elements of all ranks together.
    pub wrong: u64,
}

/// One rank's buffers and call for one size.
pub struct Trial<'a, D, B> {
    args: &'a Args,
    world: &'a Communicator,
    device: &'a D,
    calls: DeviceCollective<'a, u8, D>,
    op: ReduceOp,
    layout: Layout,
    values: Values,
    /// Empty for a call that is in place.
    input: B,
    output: B,
}

impl<'a, D: BenchDevice<B>, B: BorrowMut<D::Buffer>> Trial<'a, D, B> {
    pub fn new(
        args: &'a Args,
        world: &'a Communicator,
        device: &'a D,
        bytes: usize,
        allocate: impl Fn(usize) -> Result<B>,
    ) -> Result<Self> {
        let Args { pattern, dtype, root, .. } = *args;
        let (rank, ranks) = (world.rank(), world.world_size());
        let mut calls = world.on(device).as_type(dtype);
        if let Some(algorithm) = args.algorithm {
            calls = calls.algorithm(algorithm);
        }
        if args.reproducible {
            calls = calls.reproducible(true);
        }
        if let Some(codec) = args.compress {
            calls = calls.compress(codec);
        }
        let op = match args.op {
            ReduceOp::PremulSum(_) => ReduceOp::PremulSum(values::factor(rank)),
            op => op,
        };
        let layout = pattern.layout(bytes / dtype.size(), rank, ranks, root);
        let output_len: usize = layout.output.iter().map(|(_, positions)| positions.len()).sum();
        let input = allocate(if pattern.is_in_place() { 0 } else { layout.input * dtype.size() })?;
        let output = allocate(output_len * dtype.size())?;
        let values =
            Values { dtype, op: pattern.reduces().then_some(op), ranks, is_rounded: args.compress.is_some() };
        Ok(Self { args, world, device, calls, op, layout, values, input, output })
    }

    /// Checks a call, times the batches, and checks again, in case repeating it left anything stale.
    pub fn measure(mut self, mut after_batch: impl FnMut()) -> Result<Measurement> {
        let bytes = self.layout.total * self.args.dtype.size();
        let default_iterations = (BATCH_BYTES / bytes.max(1)).clamp(1, MAX_ITERATIONS);
        let iterations = self.args.iters.map_or(default_iterations, NonZeroUsize::get);

        let (CollectiveStats { algorithm, route, .. }, wrong_before) = self.checked_call()?;
        let mut seconds = [0.0; BATCHES];
        for batch in &mut seconds {
            *batch = self.time_batch(iterations)?;
            after_batch();
        }
        let mut wrong = [wrong_before.max(self.checked_call()?.1)];

        // A rank's own findings count even if these two calls are what is broken.
        let own_wrong = wrong[0];
        self.world.on(&Host).all_reduce(&mut wrong, ReduceOp::Sum)?;
        self.world.on(&Host).all_reduce(&mut seconds, ReduceOp::Max)?;
        seconds.sort_by(f64::total_cmp);
        let (seconds, wrong) = (seconds[BATCHES / 2], wrong[0].max(own_wrong));
        Ok(Measurement { bytes, count: self.layout.count, algorithm, route, seconds, wrong })
    }

    fn time_batch(&mut self, iterations: usize) -> Result<f64> {
        let (runs, calls) = if self.args.rewrite { (iterations, 1) } else { (1, iterations) };
        let mut time = Duration::ZERO;
        for _ in 0..runs {
            // An all-reduce's result is its next input, and only zeros neither overflow nor go subnormal.
            if self.args.rewrite || self.args.pattern == Pattern::AllReduce {
                let values = if self.args.pattern.is_in_place() { &mut self.output } else { &mut self.input };
                self.device.write(values, |bytes| bytes.fill(0))?;
            }
            self.world.barrier()?;
            let start = Instant::now();
            for _ in 0..calls {
                self.call()?;
            }
            time += start.elapsed();
        }
        Ok(time.as_secs_f64() / iterations as f64)
    }

    /// The statistics of one call on fresh values, and how many elements it got wrong on this rank.
    fn checked_call(&mut self) -> Result<(CollectiveStats, u64)> {
        let fill = |bytes: &mut [u8]| self.values.fill(bytes, self.world.rank());
        if self.args.pattern.is_in_place() {
            self.device.write(&mut self.output, fill)?;
        } else {
            self.device.write(&mut self.input, fill)?;
            self.device.write(&mut self.output, |bytes| bytes.fill(UNWRITTEN))?;
        }
        let stats = self.call()?;
        let wrong = self.device.read(&self.output, |mut bytes| {
            let pieces = self.layout.output.iter().cloned().map(|(origin, positions)| {
                let piece = bytes.split_off(..positions.len() * self.args.dtype.size());
                self.values.count_wrong(piece.expect("the output holds every piece"), origin, positions)
            });
            pieces.sum()
        })?;
        Ok((stats, wrong))
    }

    fn call(&mut self) -> allfold::Result<CollectiveStats> {
        let (input, output) = (self.input.borrow(), self.output.borrow_mut());
        let (calls, op, root) = (&self.calls, self.op, self.args.root);
        match self.args.pattern {
            Pattern::AllReduce => calls.all_reduce(output, op),
            Pattern::Reduce => calls.reduce_into(input, output, op, root),
            Pattern::ReduceScatter => calls.reduce_scatter_into(input, output, op),
            Pattern::Broadcast => calls.broadcast(output, root),
            Pattern::AllGather => calls.all_gather_into(input, output),
            Pattern::AllGatherV => calls.all_gather_v_into(input, output, &self.layout.blocks),
            Pattern::Gather => calls.gather_into(input, output, root),
            Pattern::Scatter => calls.scatter_into(input, output, root),
            Pattern::AllToAll => calls.all_to_all_into(input, output),
            Pattern::SendRecv => {
                let (rank, ranks) = (self.world.rank(), self.world.world_size());
                let (next, previous) = ((rank + 1) % ranks, (rank + ranks - 1) % ranks);
                calls.batch(&[Message::new(input, next, 0)], &mut [Message::new(output, previous, 0)])
            }
            Pattern::Barrier => calls.barrier(),
        }
    }
}
