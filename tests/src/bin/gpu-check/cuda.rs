//! The rows' device on the first CUDA GPU, and the rows that only CUDA has.
#![allow(unsafe_code)]

use allfold::{Communicator, Cuda, CudaKernel, DType, cudarc::driver::CudaSlice, device::DeviceErrorKind};
use allfold_tests::{check_local, cuda_checks};

use crate::{
    checks,
    row::{Direction, Finding, Gpu, Result, Row, Verdict},
    speed,
};

impl Gpu for Cuda {
    const NAME: &str = "cuda";

    fn open() -> Result<Self> {
        open(0)
    }

    fn describe(&self) -> Result<String> {
        let context = self.stream().context();
        let (major, minor) = context.compute_capability()?;
        Ok(format!("{}, compute capability {major}.{minor}; GPUs: {}", context.name()?, Cuda::count()?))
    }

    fn copy(&self, to: &mut CudaSlice<f32>, from: &CudaSlice<f32>) -> Result<()> {
        Ok(self.stream().memcpy_dtod(from, to)?)
    }

    fn finish(&self) -> Result<()> {
        Ok(self.stream().synchronize()?)
    }

    fn time_pinned_copy(&self, buffer: &mut CudaSlice<f32>, direction: Direction) -> Result<f64> {
        let stream = self.stream();
        // SAFETY: it is filled before it is read.
        let mut pinned = unsafe { stream.context().alloc_pinned_with_flags::<f32>(buffer.len(), 0) }?;
        stream.memcpy_dtoh(buffer, &mut pinned)?;
        speed::seconds(|times| {
            (0..times).try_for_each(|_| match direction {
                Direction::ToHost => stream.memcpy_dtoh(buffer, &mut pinned),
                Direction::FromHost => stream.memcpy_htod(&pinned, buffer),
            })?;
            self.finish()
        })
    }
}

fn open(ordinal: usize) -> Result<Cuda> {
    Ok(Cuda::on_stream(Cuda::new(ordinal)?.stream().context().new_stream()?)?)
}

/// Beside those that every kind of GPU has.
pub fn rows() -> [Row; 5] {
    let row = Row::check::<Cuda>;
    [
        row("conformance without IPC", 2, |world| {
            checks::run_suite(world, &open(0)?.direct(false), DType::ALL)
        }),
        row("conformance on every GPU", 4, on_every_gpu),
        row("views, streams and messages", 2, views_and_streams),
        row("snippets", 3, snippets),
        row("local collectives on every GPU", 1, local_on_every_gpu),
    ]
}

fn on_every_gpu(world: &Communicator) -> Result<Finding> {
    match Cuda::count()? {
        1 => Ok(Finding::new(Verdict::Skipped, "there is one GPU")),
        count => checks::run_suite(world, &open(world.rank() % count)?, DType::ALL),
    }
}

fn local_on_every_gpu(world: &Communicator) -> Result<Finding> {
    let devices = (0..Cuda::count()?).map(open).collect::<Result<Vec<_>>>()?;
    if devices.len() == 1 {
        return Ok(Finding::new(Verdict::Skipped, "there is one GPU"));
    }
    cuda_checks::several_buffers_a_rank(world, &devices);
    let calls = check_local(&Vec::from_iter(&devices), DType::ALL, 2003)?;
    Ok(Finding::new(Verdict::Passed, format!("{calls} calls on {} GPUs", devices.len())))
}

fn views_and_streams(world: &Communicator) -> Result<Finding> {
    let cuda = open(0)?;
    cuda_checks::unaligned_views(world, &cuda);
    cuda_checks::long_messages(world, &cuda);
    cuda_checks::foreign_memory(world, 0);
    cuda_checks::freed_and_reused(world, &cuda);
    cuda_checks::several_buffers_a_rank(world, &[cuda, open(0)?, open(0)?]);
    Ok(Finding::new(Verdict::Passed, ""))
}

fn snippets(world: &Communicator) -> Result<Finding> {
    let cuda = open(0)?;
    match CudaKernel::<u32>::new(&cuda, "__device__ T combine(T a, T b) { return a + b; }") {
        Err(error) if error.kind() == DeviceErrorKind::Unsupported => {
            return Ok(Finding::new(Verdict::Skipped, error));
        }
        outcome => outcome?,
    };
    cuda_checks::snippets_compile(&cuda);
    cuda_checks::snippets_reduce(world, &cuda);
    Ok(Finding::new(Verdict::Passed, ""))
}
