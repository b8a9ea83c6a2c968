//! What the benchmark needs of a device, beyond its collectives.

use allfold::{Host, RankDevice};
use anyhow::Result;

/// A device whose buffers can be filled and read by the host, outside the timed calls.
pub trait BenchDevice: RankDevice<u8> {
    /// Replaces the contents of `buffer` with what `fill` writes, and waits until that is done.
    fn write(&self, buffer: &mut Self::Owned, fill: impl FnOnce(&mut [u8])) -> Result<()>;

    /// Shows the contents of `buffer` to `inspect`.
    fn read<R>(&self, buffer: &Self::Owned, inspect: impl FnOnce(&[u8]) -> R) -> Result<R>;
}

impl BenchDevice for Host {
    fn write(&self, buffer: &mut Vec<u8>, fill: impl FnOnce(&mut [u8])) -> Result<()> {
        fill(buffer);
        Ok(())
    }

    fn read<R>(&self, buffer: &Vec<u8>, inspect: impl FnOnce(&[u8]) -> R) -> Result<R> {
        Ok(inspect(buffer))
    }
}
