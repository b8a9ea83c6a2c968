//! The rows that check results.

use allfold::{Communicator, DType, Host, ReduceOp};
use allfold_tests::{Links, Suite, TestDevice, check_local};

use crate::row::{Finding, Gpu, Result, Verdict};

pub fn opens<G: Gpu>(_: &Communicator) -> Result<Finding> {
    Ok(match G::open() {
        Ok(gpu) => Finding::new(Verdict::Passed, gpu.describe()?),
        Err(error) => Finding::new(Verdict::Skipped, error),
    })
}

pub fn conformance<G: Gpu>(world: &Communicator) -> Result<Finding> {
    let gpu = G::open()?;
    run_suite(world, &gpu, &gpu.types())
}

pub fn among_hosts<G: Gpu>(world: &Communicator) -> Result<Finding> {
    if world.rank() == 1 { conformance::<G>(world) } else { run_suite(world, &Host, DType::ALL) }
}

/// One group of a host rank, a CUDA rank and a wgpu rank.
#[cfg(feature = "cuda")]
pub fn every_device() -> crate::row::Row {
    use allfold::{Cuda, Wgpu};
    let run = |world: &Communicator| match world.rank() {
        2 => conformance::<Wgpu>(world),
        _ => among_hosts::<Cuda>(world),
    };
    let row = crate::row::Row::check::<Cuda>("conformance among host ranks", 3, run);
    crate::row::Row { devices: vec![Cuda::NAME, Wgpu::NAME], ..row }
}

/// Runs the suite on the types that every rank has, and then arrays of many segments.
pub fn run_suite(world: &Communicator, device: &impl TestDevice, types: &[DType]) -> Result<Finding> {
    let mut shared: Vec<bool> = DType::ALL.iter().map(|dtype| types.contains(dtype)).collect();
    world.on(&Host).all_reduce(&mut shared, ReduceOp::Band)?;
    let types: Vec<_> =
        DType::ALL.iter().zip(shared).filter_map(|(&dtype, has)| has.then_some(dtype)).collect();
    let suite = Suite { types, ..Suite::default() };
    let long = Suite { long_count: 3_000_017, ..suite.clone() }.random_cases(world.world_size(), 12);
    suite.check_all(world, device, &long)?;
    let cases = long.len() + suite.run(world, device)?;
    Ok(Finding::new(Verdict::Passed, format!("{cases} cases, {} types", suite.types.len())))
}

/// The job's ranks share memory, where nothing is compressed, so this makes a world of threads on sockets.
pub fn compressed<G: Gpu>(_: &Communicator) -> Result<Finding> {
    let check = |world: &Communicator| -> Result<usize> {
        let gpu = G::open()?;
        Ok(Suite { types: gpu.types(), ..Suite::default() }.check_compressed(world, &gpu, 36)?)
    };
    let calls = Links::Mixed.run(3, |world| check(world).map_err(|error| error.to_string()));
    let calls = calls.into_iter().collect::<std::result::Result<Vec<_>, _>>()?;
    Ok(Finding::new(Verdict::Passed, format!("{} calls", calls[0])))
}

pub fn local<G: Gpu>(_: &Communicator) -> Result<Finding> {
    let (gpu, mut calls) = (G::open()?, 0);
    for (buffers, len) in [(1, 67), (2, 100_003), (3, 2003)] {
        calls += check_local(&vec![&gpu; buffers], &gpu.types(), len)?;
    }
    calls += check_local(&[&gpu; 19], &[DType::F16, DType::I32], 301)?;
    Ok(Finding::new(Verdict::Passed, format!("{calls} calls")))
}
