//! The benchmark's buffers on CUDA.

use allfold::{Communicator, Cuda, cudarc::driver::CudaSlice};
use anyhow::Result;

use super::device::BenchDevice;

/// This rank's GPU. The ranks of a host take them in turn.
pub fn open(world: &Communicator) -> Result<Cuda> {
    Ok(Cuda::new(world.local_rank() % Cuda::count()?.max(1))?)
}

impl BenchDevice<CudaSlice<u8>> for Cuda {
    fn write(&self, buffer: &mut CudaSlice<u8>, fill: impl FnOnce(&mut [u8])) -> Result<()> {
        let mut bytes = vec![0; buffer.len()];
        fill(&mut bytes);
        self.stream().memcpy_htod(&bytes, buffer)?;
        Ok(self.stream().synchronize()?)
    }

    fn read<R>(&self, buffer: &CudaSlice<u8>, inspect: impl FnOnce(&[u8]) -> R) -> Result<R> {
        let bytes = self.stream().clone_dtoh(buffer)?;
        self.stream().synchronize()?;
        Ok(inspect(&bytes))
    }
}
