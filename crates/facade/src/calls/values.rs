//! Reductions of one value, which they return.

use std::slice;

use allfold_device::{Element, Host};

use super::DeviceCollective;
use crate::{Reduction, Result};

impl<T: Element> DeviceCollective<'_, T, Host> {
    /// Returns the reduction of all ranks' values: an [`all_reduce`](Self::all_reduce) of one element.
    pub fn all_reduce_value<'r>(&self, mut value: T, op: impl Into<Reduction<'r, T, Host>>) -> Result<T> {
        self.all_reduce(slice::from_mut(&mut value), op).map(|_| value)
    }

    /// Returns the reduction of the values of this rank and those before it.
    pub fn scan_value<'r>(&self, mut value: T, op: impl Into<Reduction<'r, T, Host>>) -> Result<T> {
        self.scan(slice::from_mut(&mut value), op).map(|_| value)
    }

    /// Returns the reduction of the values of the ranks before this one, which is `None` on rank 0.
    ///
    /// ```
    /// use allfold::{Communicator, Host, ReduceOp};
    ///
    /// let first_rows = Communicator::run_local(3, |world| {
    ///     let rows = 10 + world.rank();
    ///     world.on(&Host).exclusive_scan_value(rows, ReduceOp::Sum).unwrap().unwrap_or(0)
    /// })?;
    /// assert_eq!(first_rows, [0, 10, 21]);
    /// # Ok::<(), allfold::Error>(())
    /// ```
    pub fn exclusive_scan_value<'r>(
        &self,
        mut value: T,
        op: impl Into<Reduction<'r, T, Host>>,
    ) -> Result<Option<T>> {
        self.exclusive_scan(slice::from_mut(&mut value), op)?;
        Ok((self.group.position() > 0).then_some(value))
    }
}
