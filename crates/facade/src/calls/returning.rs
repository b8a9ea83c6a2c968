//! The collectives that return their result in a new buffer.

use std::borrow::{Borrow, BorrowMut};

use allfold_algorithms::{Collective, Counts};
use allfold_device::{Element, RankDevice};
use allfold_planner::Overrides;
use allfold_runtime::{ActiveCall, CallName, Descriptor, Options, Shape};

use super::{CollectiveStats, DeviceCollective, NonBlocking, execute::Operation};
use crate::{Reduction, Result, Work};

/// Blocks from every rank, whose lengths were not known before the call.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Gathered<B> {
    /// The blocks, in rank order.
    pub buffer: B,
    /// Rank `r`'s block is the elements `offsets[r]..offsets[r + 1]`.
    pub offsets: Vec<usize>,
    /// What the call did, with its exchange of counts.
    pub stats: CollectiveStats,
}

impl<T: Element, D: RankDevice<T>> DeviceCollective<'_, T, D> {
    /// [`reduce_into`](Self::reduce_into) a new buffer, which is empty except on the root.
    pub fn reduce_new<'r>(
        &self,
        input: &D::Buffer,
        op: impl Into<Reduction<'r, T, D>>,
        root: usize,
    ) -> Result<(D::Owned, CollectiveStats)> {
        self.group.block_on(
            self.reduce_to_new(Operation::reducing(Shape::of(Collective::Reduce).root(root), op), input),
        )
    }

    /// [`reduce_scatter_into`](Self::reduce_scatter_into) a new buffer.
    pub fn reduce_scatter_new<'r>(
        &self,
        input: &D::Buffer,
        op: impl Into<Reduction<'r, T, D>>,
    ) -> Result<(D::Owned, CollectiveStats)> {
        self.group.block_on(
            self.reduce_to_new(Operation::reducing(Shape::of(Collective::ReduceScatter), op), input),
        )
    }

    /// [`reduce_scatter_v_into`](Self::reduce_scatter_v_into) a new buffer.
    pub fn reduce_scatter_v_new<'r>(
        &self,
        input: &D::Buffer,
        op: impl Into<Reduction<'r, T, D>>,
        counts: &[usize],
    ) -> Result<(D::Owned, CollectiveStats)> {
        self.group.block_on(self.reduce_to_new(
            Operation::reducing(Shape::of(Collective::ReduceScatter).counts(counts), op),
            input,
        ))
    }

    /// Returns all ranks' inputs, of any lengths, after exchanging those.
    pub fn all_gather_v_new(&self, input: &D::Buffer) -> Result<Gathered<D::Owned>> {
        self.group.block_on(self.gather_to_new(input, None))
    }

    /// Sends `send_counts[r]` elements of `input` to rank `r`, and returns what every rank sent here.
    pub fn all_to_all_v_new(&self, input: &D::Buffer, send_counts: &[usize]) -> Result<Gathered<D::Owned>> {
        self.group.block_on(self.gather_to_new(input, Some(send_counts)))
    }

    async fn reduce_to_new(
        &self,
        operation: Operation<'_, '_, T, D>,
        input: &D::Buffer,
    ) -> Result<(D::Owned, CollectiveStats)> {
        let (shape, len) = (&operation.shape, self.count(input)?);
        let (position, size) = (self.group.position(), self.group.size());
        let count = match &shape.counts {
            Some(Counts::PerRank(counts)) => {
                shape.expect("input", len, Some(shape.total(counts, size)?))?;
                counts[position]
            }
            _ if shape.collective == Collective::ReduceScatter => len / size,
            _ if shape.root == position => len,
            _ => 0,
        };
        let mut output = self.allocate(Some(count))?;
        let stats = self.execute(&operation, self.bind(Some(input), Some(output.borrow_mut()))).await?;
        Ok((output, stats))
    }

    /// An all-gather, or with `send_counts` an all-to-all, that first exchanges its counts.
    async fn gather_to_new(
        &self,
        input: &D::Buffer,
        send_counts: Option<&[usize]>,
    ) -> Result<Gathered<D::Owned>> {
        let (len, size) = (self.count(input)?, self.group.size());
        let (name, exchange, shape) = match send_counts {
            Some(_) => (CallName::AllToAllNew, Collective::AllToAll, Shape::of(Collective::AllToAll)),
            None => (CallName::AllGatherNew, Collective::AllGather, Shape::of(Collective::AllGatherV)),
        };
        if let Some(counts) = send_counts {
            shape.expect("input", len, Some(shape.total(counts, size)?))?;
        }
        self.check_overrides(shape.collective)?;
        self.check_input(input)?;
        let mut active = ActiveCall::enter_composite(self.group, name, 0, &self.options);
        let counts = active.exchange_counts(exchange, send_counts.unwrap_or(&[len])).await?;

        let mut buffer =
            active.require(shape.total(&counts, size).and_then(|total| self.allocate(Some(total))))?;
        let shape = match send_counts {
            Some(send_counts) => shape.pair_counts(send_counts, &counts),
            None => shape.counts(&counts),
        };
        let algorithm = self.phase(&mut active, shape, input, buffer.borrow_mut()).await?;
        let ends = counts.iter().scan(0, |end, count| {
            *end += count;
            Some(*end)
        });
        let offsets = [0].into_iter().chain(ends).collect();
        Ok(Gathered { buffer, offsets, stats: CollectiveStats::new(algorithm, active.finish()) })
    }

    /// Refuses a forced algorithm before counts are exchanged, if it cannot move such blocks.
    pub(super) fn check_overrides(&self, collective: Collective) -> Result<()> {
        if self.options.overrides == Overrides::default() {
            return Ok(());
        }
        let (zeros, shape) = (vec![0; self.group.size()], Shape::of(collective));
        let shape = if collective == Collective::AllToAll {
            shape.pair_counts(&zeros, &zeros)
        } else {
            shape.counts(&zeros)
        };
        let options = Options { reproducible: false, ..self.options };
        self.group.plan(&Descriptor::new(&shape, &options, Some(0), 0)).map(drop)
    }
}

impl<T: Element, D: RankDevice<T> + Clone + 'static> NonBlocking<'_, T, D> {
    /// Starts [`DeviceCollective::reduce_new`].
    pub fn reduce_new<I>(
        &self,
        input: I,
        op: impl Into<Reduction<'static, T, D>>,
        root: usize,
    ) -> Work<I, (D::Owned, CollectiveStats)>
    where
        I: Borrow<D::Buffer> + Send + 'static,
    {
        self.start_reduce_to_new(Operation::reducing(Shape::of(Collective::Reduce).root(root), op), input)
    }

    /// Starts [`DeviceCollective::reduce_scatter_new`].
    pub fn reduce_scatter_new<I>(
        &self,
        input: I,
        op: impl Into<Reduction<'static, T, D>>,
    ) -> Work<I, (D::Owned, CollectiveStats)>
    where
        I: Borrow<D::Buffer> + Send + 'static,
    {
        self.start_reduce_to_new(Operation::reducing(Shape::of(Collective::ReduceScatter), op), input)
    }

    /// Starts [`DeviceCollective::reduce_scatter_v_new`].
    pub fn reduce_scatter_v_new<I>(
        &self,
        input: I,
        op: impl Into<Reduction<'static, T, D>>,
        counts: &[usize],
    ) -> Work<I, (D::Owned, CollectiveStats)>
    where
        I: Borrow<D::Buffer> + Send + 'static,
    {
        let operation = Operation::reducing(Shape::of(Collective::ReduceScatter).counts(counts), op);
        self.start_reduce_to_new(operation.into_static(), input)
    }

    /// Starts [`DeviceCollective::all_gather_v_new`].
    pub fn all_gather_v_new<I>(&self, input: I) -> Work<I, Gathered<D::Owned>>
    where
        I: Borrow<D::Buffer> + Send + 'static,
    {
        self.start_gather_to_new(input, None)
    }

    /// Starts [`DeviceCollective::all_to_all_v_new`].
    pub fn all_to_all_v_new<I>(&self, input: I, send_counts: &[usize]) -> Work<I, Gathered<D::Owned>>
    where
        I: Borrow<D::Buffer> + Send + 'static,
    {
        self.start_gather_to_new(input, Some(send_counts.to_vec()))
    }

    fn start_reduce_to_new<I>(
        &self,
        operation: Operation<'static, 'static, T, D>,
        input: I,
    ) -> Work<I, (D::Owned, CollectiveStats)>
    where
        I: Borrow<D::Buffer> + Send + 'static,
    {
        self.start(input, move |on, input| {
            let input = I::borrow(input);
            Box::pin(async move { on.reduce_to_new(operation, input).await })
        })
    }

    fn start_gather_to_new<I>(&self, input: I, send_counts: Option<Vec<usize>>) -> Work<I, Gathered<D::Owned>>
    where
        I: Borrow<D::Buffer> + Send + 'static,
    {
        self.start(input, move |on, input| {
            let input = I::borrow(input);
            Box::pin(async move { on.gather_to_new(input, send_counts.as_deref()).await })
        })
    }
}
