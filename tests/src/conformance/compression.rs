//! The suite's compressed calls, held to the documented error bound against sums in `f64`.

use std::{
    borrow::{Borrow, BorrowMut},
    hash::{DefaultHasher, Hash, Hasher},
    ops::Range,
};

use allfold::{Codec, Communicator, DType, Host, ReduceOp};

use super::{Failure, Suite, numbers};
use crate::{Random, TestDevice};

/// The values that share a scale in `int8`.
const BLOCK: usize = 128;

impl Suite {
    /// Runs `count` compressed calls, drawn by the seed, and returns that number. A link's frames must
    /// hold 512 bytes, and within shared memory nothing is compressed.
    pub fn check_compressed(
        &self,
        world: &Communicator,
        device: &impl TestDevice,
        count: usize,
    ) -> Result<usize, Failure> {
        let floats: Vec<DType> = self.types.iter().copied().filter(|dtype| dtype.is_float()).collect();
        for number in 0..count as u64 {
            let case = CompressedCase::draw(self, &floats, world.world_size(), number);
            case.verify(world, device).map_err(|fault| Failure::new(world, fault, &case))?;
        }
        Ok(count)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Form {
    AllReduce,
    AllReduceInto,
    Coalesced,
    NonBlocking,
    ReduceScatter,
    ReduceScatterInto,
}

#[derive(Debug)]
struct CompressedCase {
    form: Form,
    dtype: DType,
    codec: Codec,
    op: ReduceOp,
    /// The length of each rank's result in a reduce-scatter, and otherwise of each coalesced buffer.
    counts: Vec<usize>,
    segment_bytes: Option<usize>,
    seed: u64,
}

impl CompressedCase {
    fn draw(suite: &Suite, floats: &[DType], size: usize, number: u64) -> Self {
        use Form::*;
        let mut random = Random::new(&[suite.seed, size as u64, number]);
        let longest = random.pick(&[2usize, 130, 700, 3000, 9000]).div_ceil(size);
        let forms = [AllReduce, AllReduceInto, Coalesced, NonBlocking, ReduceScatter, ReduceScatterInto];
        Self {
            form: forms[number as usize % forms.len()],
            dtype: random.pick(floats),
            codec: random.pick(Codec::ALL),
            op: random.pick(&[ReduceOp::Sum, ReduceOp::Avg]),
            counts: (0..size).map(|_| random.below(2 * longest)).collect(),
            segment_bytes: suite.segment_bytes.or(random.pick(&[None, Some(1), Some(600)])),
            seed: random.bits(),
        }
    }

    fn scatters(&self) -> bool {
        matches!(self.form, Form::ReduceScatter | Form::ReduceScatterInto)
    }

    fn part(&self, rank: usize) -> Range<usize> {
        let start = self.counts[..rank].iter().sum();
        start..start + self.counts[rank]
    }

    /// Stretches of values of one magnitude, from subnormal to the most that cannot overflow, among which
    /// are zeros, outliers and values that are not finite.
    fn input(&self, rank: usize) -> Vec<u64> {
        let (least, most) = match self.dtype {
            DType::F16 => (6e-8, 65504.0),
            _ => (1.5e-45, f64::from(f32::MAX)),
        };
        let most = most / 1.02 / self.counts.len() as f64;
        let value = |position: usize| {
            let mut stretch = Random::new(&[self.seed, position as u64 / 300]);
            let mut random = Random::new(&[self.seed, rank as u64, position as u64]);
            let scale = stretch.pick(&[0.0, least * 3.0, least * 1e3, least * 1e7, 1e-3, 1.0, 1.0, most]);
            let (has_specials, sign) = (stretch.below(5) == 0, stretch.pick(&[0.0, 0.5, 0.5]));
            match random.below(200) {
                0 if has_specials => random.pick(&[f64::NAN, -f64::NAN, f64::INFINITY, f64::NEG_INFINITY]),
                1 => most.min(scale * 1000.0),
                2 => 0.0,
                _ => scale * (random.below(1 << 30) as f64 / f64::from(1 << 30) - sign),
            }
        };
        (0..self.counts.iter().sum())
            .map(|position| numbers::from_float(self.dtype, value(position)))
            .collect()
    }

    /// The bytes of this rank's result.
    fn call<D: TestDevice>(&self, world: &Communicator, device: &D) -> Result<Vec<u8>, String> {
        let mut on = world.on(device.device()).as_type(self.dtype).compress(self.codec);
        on = self.segment_bytes.map_or(on, |bytes| on.segment_bytes(bytes));
        let (op, counts) = (self.op, &self.counts[..]);
        let in_bytes =
            |values: Range<usize>| values.start * self.dtype.size()..values.end * self.dtype.size();
        let (bytes, own) =
            (numbers::to_bytes(self.dtype, self.input(world.rank())), in_bytes(self.part(world.rank())));
        let mut input = device.upload(&bytes);
        let mut outputs = match self.form {
            Form::Coalesced => {
                (0..counts.len()).map(|at| device.upload(&bytes[in_bytes(self.part(at))])).collect()
            }
            Form::AllReduceInto => vec![device.upload(&vec![0xa5; bytes.len()])],
            Form::ReduceScatterInto => vec![device.upload(&vec![0xa5; own.len()])],
            _ => vec![device.upload(&bytes)],
        };
        let called = match self.form {
            Form::AllReduce => on.all_reduce(outputs[0].borrow_mut(), op),
            Form::AllReduceInto => on.all_reduce_into(input.borrow(), outputs[0].borrow_mut(), op),
            Form::Coalesced => on
                .all_reduce_coalesced(&mut Vec::from_iter(outputs.iter_mut().map(BorrowMut::borrow_mut)), op),
            Form::NonBlocking => {
                let work = on.non_blocking().all_reduce_into(input, outputs.remove(0), op);
                let ((same_input, output), stats) = work.wait().map_err(|failed| failed.to_string())?;
                (input, outputs) = (same_input, vec![output]);
                Ok(stats)
            }
            Form::ReduceScatter => on.reduce_scatter_v(outputs[0].borrow_mut(), op, counts),
            Form::ReduceScatterInto => {
                on.reduce_scatter_v_into(input.borrow(), outputs[0].borrow_mut(), op, counts)
            }
        };
        called.map_err(|error| error.to_string())?;
        let mut result: Vec<u8> =
            outputs.iter().flat_map(|output| device.download(output.borrow())).collect();
        let mut is_intact = device.download(input.borrow()) == bytes;
        if self.form == Form::ReduceScatter {
            is_intact &= result[..own.start] == bytes[..own.start] && result[own.end..] == bytes[own.end..];
            result = result[own].to_vec();
        }
        if is_intact { Ok(result) } else { Err("what is no result has changed".to_owned()) }
    }

    fn verify(&self, world: &Communicator, device: &impl TestDevice) -> Result<(), String> {
        let (result, size) = (self.call(world, device)?, world.world_size());
        let checked = if self.scatters() { self.part(world.rank()) } else { 0..self.counts.iter().sum() };
        let floats = |rank| -> Vec<f64> {
            self.input(rank)[checked.clone()]
                .iter()
                .map(|&bits| numbers::to_float(self.dtype, bits))
                .collect()
        };
        if !self.scatters() {
            let mut hasher = DefaultHasher::new();
            result.hash(&mut hasher);
            let mut hashes = vec![0; size];
            world
                .on(&Host)
                .all_gather_into(&[hasher.finish()], &mut hashes)
                .map_err(|error| error.to_string())?;
            if hashes.iter().any(|&hash| hash != hashes[0]) {
                return Err("the ranks' bits differ".to_owned());
            }
            // All have the same, so one reference is enough.
            if world.rank() != self.seed as usize % size {
                return Ok(());
            }
        }
        let mut arrays: Vec<Vec<f64>> = (0..size).map(floats).collect();
        arrays.push((0..checked.len()).map(|at| arrays.iter().map(|share| share[at]).sum()).collect());
        let divisor = if self.op == ReduceOp::Avg { size as f64 } else { 1.0 };
        arrays.iter_mut().flatten().for_each(|value| *value /= divisor);
        let magnitudes: Vec<Vec<f64>> = arrays.iter().map(|values| self.magnitudes(values)).collect();
        for (at, element) in result.chunks(self.dtype.size()).enumerate() {
            let bits = numbers::from_bytes(element);
            let (found, exact) = (numbers::to_float(self.dtype, bits), arrays[size][at]);
            let bound = magnitudes.iter().map(|each| each[at]).sum::<f64>() / 250.0;
            let is_right = match exact {
                _ if exact.is_nan() => bits == numbers::from_float(self.dtype, f64::NAN),
                _ if exact.is_infinite() => found == exact,
                _ => (found - exact).abs() <= bound + self.storing_error(exact.abs() + bound),
            };
            if !is_right {
                return Err(format!("element {at} is {found:e}, not within {bound:e} of {exact:e}"));
            }
        }
        Ok(())
    }

    /// What each of `values` adds to its element's bound.
    fn magnitudes(&self, values: &[f64]) -> Vec<f64> {
        let (block, least) = (if self.codec == Codec::Int8 { BLOCK } else { 1 }, f32::MIN_POSITIVE.into());
        let peak = |block: &[f64]| {
            block.iter().filter(|it| it.is_finite()).fold(least, |peak, it| it.abs().max(peak))
        };
        values.chunks(block).flat_map(|block| vec![peak(block); block.len()]).collect()
    }

    /// How far a 16-bit type rounds a result of this `magnitude`.
    fn storing_error(&self, magnitude: f64) -> f64 {
        match self.dtype {
            DType::F16 => magnitude.max(2f64.powi(-14)) * 2f64.powi(-11),
            DType::Bf16 => magnitude.max(2f64.powi(-126)) * 2f64.powi(-8),
            _ => 0.0,
        }
    }
}
