//! The benchmark's buffers on wgpu.

use allfold::{Communicator, Wgpu, WgpuBuffer, wgpu::PollType};
use anyhow::Result;

use super::device::BenchDevice;

/// This rank's GPU, with its full limits and features. The ranks of a host take its best kind in turn.
pub fn open(world: &Communicator) -> Result<Wgpu> {
    let adapters = Wgpu::adapters().into_iter().map(|adapter| adapter.get_info());
    let kinds: Vec<_> = adapters.map(|info| (info.device_type, info.backend)).collect();
    let best = kinds.iter().take_while(|&kind| *kind == kinds[0]).count();
    Ok(Wgpu::open(world.local_rank() % best.max(1))?)
}

impl BenchDevice<WgpuBuffer<u8>> for Wgpu {
    fn write(&self, buffer: &mut WgpuBuffer<u8>, fill: impl FnOnce(&mut [u8])) -> Result<()> {
        let mut bytes = vec![0; buffer.len()];
        fill(&mut bytes);
        *buffer = self.upload(&bytes)?;
        self.device().poll(PollType::wait_indefinitely())?;
        Ok(())
    }

    fn read<R>(&self, buffer: &WgpuBuffer<u8>, inspect: impl FnOnce(&[u8]) -> R) -> Result<R> {
        Ok(inspect(&self.download(buffer)?))
    }
}
