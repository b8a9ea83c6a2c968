//! Runs one case and verifies its result.

use std::hash::{DefaultHasher, Hash, Hasher};

use allfold::{Collective, Communicator, ErrorKind, Host, ReduceOp};

use super::{Case, Failure, Suite, Values, call::call, numbers, reference::Expectation, sweeps};
use crate::TestDevice;

impl Suite {
    /// Makes this rank's call of `case`, and compares its buffers with the reference.
    pub fn check(&self, world: &Communicator, device: &impl TestDevice, case: &Case) -> Result<(), Failure> {
        self.verify(world, device, case).map_err(|fault| Failure::new(world, fault, case))
    }

    fn verify(&self, world: &Communicator, device: &impl TestDevice, case: &Case) -> Result<(), String> {
        let expected = Expectation::of(case, world.rank(), world.world_size());
        let outcome = match call(world, device, case, &expected) {
            Ok(outcome) => outcome,
            Err(error) if error.kind() == ErrorKind::Unsupported && sweeps::may_be_refused(case) => {
                return Ok(());
            }
            Err(error) => return Err(format!("the call failed with {error:?}")),
        };
        let rounds = case.reduces() && numbers::epsilon(case.dtype).is_some();
        let rounds = rounds && (case.values == Values::Rounding || case.op == ReduceOp::Avg && !self.exact);
        let is_near = |ours, reference| {
            let slack = if rounds && !case.reproducible { world.world_size() as f64 } else { 0.0 };
            case.reduces() && is_within_rounding(case, slack, ours, reference)
        };
        compare("the output", case, &outcome.output, &expected.output_after, is_near)?;
        compare("the input", case, &outcome.input, &expected.input, |_, _| false)?;
        if outcome.offsets.as_ref().is_some_and(|offsets| *offsets != expected.offsets) {
            return Err(format!("the offsets are {:?}, not {:?}", outcome.offsets, expected.offsets));
        }
        if case.algorithm.is_some_and(|algorithm| algorithm != outcome.stats.algorithm) {
            return Err(format!("{} ran", outcome.stats.algorithm));
        }
        if !rounds {
            return Ok(());
        }
        let rerun = call(world, device, case, &expected).map_err(|error| format!("the rerun: {error:?}"))?;
        compare("the rerun's output", case, &rerun.output, &outcome.output, |_, _| false)?;
        if case.collective == Collective::AllReduce {
            same_on_every_rank(world, &outcome.output)
        } else {
            Ok(())
        }
    }
}

fn compare(
    name: &str,
    case: &Case,
    ours: &[u8],
    reference: &[u8],
    is_near: impl Fn(u64, u64) -> bool,
) -> Result<(), String> {
    if ours == reference {
        return Ok(());
    }
    if ours.len() != reference.len() {
        return Err(format!("{name} has {} bytes, not {}", ours.len(), reference.len()));
    }
    let [ours, reference] =
        [ours, reference].map(|bytes| bytes.chunks(case.dtype.size()).map(numbers::from_bytes));
    let mut wrong = ours.zip(reference).enumerate().filter(|&(_, (a, b))| a != b && !is_near(a, b));
    wrong.next().map_or(Ok(()), |(position, (ours, reference))| {
        let others = wrong.count();
        Err(format!("element {position} of {name} is {ours:#x}, not {reference:#x}; {others} more are wrong"))
    })
}

/// Whether two floats are both NaN, or as near as reducing in another order among `ranks` leaves them.
fn is_within_rounding(case: &Case, ranks: f64, ours: u64, reference: u64) -> bool {
    let Some(epsilon) = numbers::epsilon(case.dtype) else { return false };
    let [ours, reference] = [ours, reference].map(|bits| numbers::to_float(case.dtype, bits));
    let largest_partial = match case.op {
        ReduceOp::Min | ReduceOp::Max => 0.0,
        ReduceOp::Prod => reference.abs(),
        ReduceOp::Avg => 5.0,
        _ => 4.0 * ranks,
    };
    (ours.is_nan() && reference.is_nan())
        || (ours - reference).abs() < 2.0 * ranks * epsilon * largest_partial
}

fn same_on_every_rank(world: &Communicator, bytes: &[u8]) -> Result<(), String> {
    let mut hasher = DefaultHasher::new();
    bytes.hash(&mut hasher);
    let mut digests = vec![0; world.world_size()];
    world.on(&Host).all_gather_into(&[hasher.finish()], &mut digests).map_err(|error| error.to_string())?;
    match digests.iter().position(|&digest| digest != hasher.finish()) {
        Some(rank) => Err(format!("rank {rank} got other bits")),
        None => Ok(()),
    }
}
