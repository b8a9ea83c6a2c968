//! NVIDIA's driver, its GPUs and its run-time compiler.

use allfold::{Cuda, CudaKernel, Local, ReduceOp, cudarc::driver::CudaContext};
use anyhow::{Result, ensure};

use super::Finding;

pub fn gpus() -> Vec<Finding> {
    // Until this has succeeded, cudarc itself may panic.
    let first = match Cuda::new(0) {
        Ok(first) => first,
        Err(error) => {
            let fix = "to use CUDA, nvidia-smi must list a GPU, with driver 525 or later";
            return vec![Finding::good("driver", error).note(fix)];
        }
    };
    let count = CudaContext::device_count().unwrap_or(1) as usize;
    let mut findings = vec![Finding::good("driver", format!("for CUDA 12 or later; GPUs: {count}"))];
    findings.extend((0..count).map(|ordinal| {
        match sum_on(ordinal) {
            Ok(model) => Finding::good(format!("GPU {ordinal}"), model),
            Err(error) => Finding::good(format!("GPU {ordinal}"), error)
                .broken("see in nvidia-smi that it has free memory, and compute capability 7.5 or later"),
        }
    }));
    let snippet = "__device__ float combine(float a, float b) { return a + b; }";
    findings.push(match CudaKernel::<f32>::new(&first, snippet) {
        Ok(_) => Finding::good("NVRTC", "it compiled a reduction"),
        Err(error) => Finding::good("NVRTC", error).note("only your own reductions need it"),
    });
    findings
}

/// Checks a sum on the GPU, and describes it.
fn sum_on(ordinal: usize) -> Result<String> {
    let cuda = Cuda::new(ordinal)?;
    let (stream, context) = (cuda.stream(), cuda.stream().context());
    let (mut a, mut b) = (stream.clone_htod(&[1.5f32, -2.0])?, stream.clone_htod(&[0.25f32, 8.0])?);
    Local::<f32, Cuda>::new([(&cuda, &mut a), (&cuda, &mut b)]).all_reduce(ReduceOp::Sum)?;
    ensure!(stream.clone_dtoh(&b)? == [1.75, 6.0], "a sum was wrong");
    let (major, minor) = context.compute_capability()?;
    Ok(format!("{}, compute capability {major}.{minor}", context.name()?))
}
