//! What the benchmark needs of a device, beyond its collectives.

use std::borrow::BorrowMut;

use allfold::{Host, RankDevice};
use anyhow::Result;

/// A device whose buffers, of type `B`, can be filled and read by the host, outside the timed calls.
pub trait BenchDevice<B>: RankDevice<u8> {
    /// Replaces the contents of `buffer` with what `fill` writes, and waits until that is done.
    fn write(&self, buffer: &mut B, fill: impl FnOnce(&mut [u8])) -> Result<()>;

    /// Shows the contents of `buffer` to `inspect`.
    fn read<R>(&self, buffer: &B, inspect: impl FnOnce(&[u8]) -> R) -> Result<R>;
}

impl<B: BorrowMut<[u8]>> BenchDevice<B> for Host {
    fn write(&self, buffer: &mut B, fill: impl FnOnce(&mut [u8])) -> Result<()> {
        fill(buffer.borrow_mut());
        Ok(())
    }

    fn read<R>(&self, buffer: &B, inspect: impl FnOnce(&[u8]) -> R) -> Result<R> {
        Ok(inspect(buffer.borrow()))
    }
}
