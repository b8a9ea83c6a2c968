//! The sum of sparse arrays: every rank gathers all rows, and merges them on its device.

use std::borrow::{Borrow, BorrowMut};

use allfold_algorithms::Collective;
use allfold_device::{
    Area, Bindings, Combine, Element, Host, Operand, Operands, Queue, RankDevice, ReduceOp, Span,
};
use allfold_runtime::{ActiveCall, CallName, Shape};

use super::{CollectiveStats, DeviceCollective, NonBlocking, execute::Operation, scope::Lends};
use crate::{Error, Result, Work};

/// The sum of all ranks' sparse arrays.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Sparse<B> {
    /// Every index that any rank gave, once, ascending.
    pub indices: Vec<u64>,
    /// For each index, the sum of its rows.
    pub rows: B,
    /// What the call did.
    pub stats: CollectiveStats,
}

impl<T: Element, D: RankDevice<T>> DeviceCollective<'_, T, D> {
    /// Sums sparse arrays. `rows` has `row_len` elements for each of `indices`, which may repeat and
    /// be in any order. Rows are added in rank order, and only those that are given travel.
    pub fn all_reduce_sparse(
        &self,
        indices: &[u64],
        rows: &D::Buffer,
        row_len: usize,
    ) -> Result<Sparse<D::Owned>> {
        self.group.block_on(self.sum_sparse(indices, rows, row_len))
    }

    async fn sum_sparse(
        &self,
        indices: &[u64],
        rows: &D::Buffer,
        row_len: usize,
    ) -> Result<Sparse<D::Owned>> {
        let len = self.count(rows)?;
        let number = self.options.scalar.map_or(self.options.element, Into::into);
        ReduceOp::Sum.check(number)?;
        if indices.len().checked_mul(row_len) != Some(len) {
            let shape = format!("{} rows of {row_len}", indices.len());
            return Err(Error::invalid(format!(
                "all_reduce_sparse: the buffer has {len} elements, not {shape}"
            )));
        }
        self.check_overrides(Collective::AllGatherV)?;
        self.check_input(rows)?;
        let mut active = ActiveCall::enter_composite(self.group, CallName::Sparse, row_len, &self.options);
        let shape = || Shape::of(Collective::AllGatherV);

        let counts = active.exchange_counts(Collective::AllGather, &[indices.len()]).await?;
        let total = active.require(shape().total(&counts, self.group.size()))?;
        let mut all_indices = active.require(RankDevice::<u64>::allocate(&Host, total))?;
        active.exchange(shape().counts(&counts), indices, &mut all_indices).await?;

        let mut all_rows = active.require(self.allocate(total.checked_mul(row_len)))?;
        let lens: Vec<usize> = counts.iter().map(|count| count * row_len).collect();
        let gather = Operation::moving(shape().counts(&lens));
        let algorithm = self.phase(&mut active, gather, rows, all_rows.borrow_mut()).await?;

        let mut order: Vec<(u64, usize)> = all_indices.into_iter().zip(0..).collect();
        order.sort_unstable();
        let mut indices: Vec<u64> = order.iter().map(|(index, _)| *index).collect();
        indices.dedup();
        let mut rows = active.require(self.allocate(Some(indices.len() * row_len)))?;
        let (mut queue, kernel_launches);
        {
            let element = self.options.element;
            let mut bindings =
                Bindings::new(number, Some(D::Owned::borrow(&all_rows)), Some(rows.borrow_mut()));
            bindings.combine = Some(Combine::Op(ReduceOp::Sum));
            queue = active.require(self.begin(bindings))?;
            kernel_launches = active.require(merge(&mut queue, &order, row_len * element.size()))?;
        }
        active.settle(&mut queue).await?;
        drop(queue);
        let mut counters = active.finish();
        counters.kernel_launches += kernel_launches;
        Ok(Sparse { indices, rows, stats: CollectiveStats::new(algorithm, counters) })
    }
}

/// Writes one output row for each run of equal indices in `order`, which pairs them with input
/// rows, and counts the reductions.
fn merge(queue: &mut dyn Queue, order: &[(u64, usize)], row_bytes: usize) -> allfold_device::Result<u64> {
    let row = |area, row: usize| Span { area, offset: row * row_bytes, len: row_bytes };
    let mut reductions = 0;
    for (merged, run) in order.chunk_by(|a, b| a.0 == b.0).enumerate().filter(|_| row_bytes > 0) {
        let (to, operand) =
            (row(Area::Output(0), merged), |at: usize| Operand::Local(row(Area::Input, run[at].1)));
        if run.len() == 1 {
            queue.copy(to, operand(0))?;
        } else {
            queue.reduce(to, Operands::new(run.len(), &operand), None)?;
            reductions += 1;
        }
    }
    Ok(reductions)
}

impl<'s, T: Element, D: RankDevice<T> + Clone + 'static, S: Lends<'s>> NonBlocking<'_, T, D, S> {
    /// Starts [`DeviceCollective::all_reduce_sparse`].
    pub fn all_reduce_sparse<I>(&self, indices: &[u64], rows: I, row_len: usize) -> Work<I, Sparse<D::Owned>>
    where
        I: Borrow<D::Buffer> + Send + 's,
    {
        let indices = indices.to_vec();
        self.start(rows, move |on, rows, _| {
            let rows = I::borrow(rows);
            Box::pin(async move { on.sum_sparse(&indices, rows, row_len).await })
        })
    }
}
