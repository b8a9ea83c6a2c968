//! The collectives that return their result in a new buffer.

use std::borrow::{Borrow, BorrowMut, Cow};

use allfold_algorithms::{Collective, Counts};
use allfold_device::{Element, RankDevice};
use allfold_planner::Overrides;
use allfold_runtime::{ActiveCall, CallName, Descriptor, Options, Shape};

use super::{CollectiveStats, DeviceCollective, NonBlocking, execute::Operation, scope::Lends};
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

/// Who gets a rank's input.
enum Targets<'a> {
    Root(usize),
    All,
    /// Each rank gets a block with this many elements.
    Each(Cow<'a, [usize]>),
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

    /// Returns the root's `input`, whose length the others need not know. Their inputs are ignored.
    pub fn broadcast_new(&self, input: &D::Buffer, root: usize) -> Result<(D::Owned, CollectiveStats)> {
        self.group.block_on(self.broadcast_to_new(input, root))
    }

    /// [`all_gather_v_new`](Self::all_gather_v_new) to the root alone. The others get empty blocks.
    pub fn gather_v_new(&self, input: &D::Buffer, root: usize) -> Result<Gathered<D::Owned>> {
        self.group.block_on(self.gather_to_new(input, Targets::Root(root)))
    }

    /// Returns all ranks' inputs, of any lengths, after exchanging those.
    pub fn all_gather_v_new(&self, input: &D::Buffer) -> Result<Gathered<D::Owned>> {
        self.group.block_on(self.gather_to_new(input, Targets::All))
    }

    /// Sends `send_counts[r]` elements of `input` to rank `r`, and returns what every rank sent here.
    pub fn all_to_all_v_new(&self, input: &D::Buffer, send_counts: &[usize]) -> Result<Gathered<D::Owned>> {
        self.group.block_on(self.gather_to_new(input, Targets::Each(send_counts.into())))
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

    async fn broadcast_to_new(&self, input: &D::Buffer, root: usize) -> Result<(D::Owned, CollectiveStats)> {
        let (shape, mut len) = (Shape::of(Collective::Broadcast).root(root), [0]);
        let own_len = [self.count(input)? as u64];
        let mut active = self.enter(CallName::BroadcastNew, &shape, input)?;
        active.exchange(shape.clone(), &own_len, &mut len).await?;

        let mut buffer = active.require(self.allocate(len[0].try_into().ok()))?;
        let algorithm = self.phase(&mut active, Operation::moving(shape), input, buffer.borrow_mut()).await?;
        Ok((buffer, CollectiveStats::new(algorithm, active.finish())))
    }

    /// A gather, an all-gather or an all-to-all that first exchanges its counts.
    async fn gather_to_new(&self, input: &D::Buffer, targets: Targets<'_>) -> Result<Gathered<D::Owned>> {
        use Collective::{AllGather, AllGatherV, AllToAll, Gather};
        let (len, size) = ([self.count(input)?], self.group.size());
        let (name, shape, exchange, sent) = match &targets {
            Targets::Root(root) => (CallName::GatherNew, Shape::of(Gather).root(*root), AllGather, &len[..]),
            Targets::All => (CallName::AllGatherNew, Shape::of(AllGatherV), AllGather, &len[..]),
            Targets::Each(counts) => (CallName::AllToAllNew, Shape::of(AllToAll), AllToAll, &counts[..]),
        };
        if exchange == AllToAll {
            shape.expect("input", len[0], Some(shape.total(sent, size)?))?;
        }
        let mut active = self.enter(name, &shape, input)?;
        let counts = active.exchange_counts(exchange, sent).await?;

        active.require(shape.total(&counts, size))?;
        let is_target = shape.collective != Gather || shape.root == self.group.position();
        let ends = counts.iter().scan(0, |end, &count| {
            *end += if is_target { count } else { 0 };
            Some(*end)
        });
        let offsets: Vec<usize> = [0].into_iter().chain(ends).collect();
        let mut buffer = active.require(self.allocate(Some(offsets[size])))?;
        let shape =
            if exchange == AllToAll { shape.pair_counts(sent, &counts) } else { shape.counts(&counts) };
        let algorithm = self.phase(&mut active, Operation::moving(shape), input, buffer.borrow_mut()).await?;
        Ok(Gathered { buffer, offsets, stats: CollectiveStats::new(algorithm, active.finish()) })
    }

    /// Enters a call that exchanges counts and then moves `input` as `shape` says, unless that would be refused.
    fn enter(&self, name: CallName, shape: &Shape, input: &D::Buffer) -> Result<ActiveCall<'_>> {
        shape.check_root(self.group.size())?;
        self.check_overrides(shape.collective)?;
        self.check_input(input)?;
        Ok(ActiveCall::enter_composite(self.group, name, shape.root, &self.options))
    }

    /// Refuses a codec, or a forced algorithm that cannot move such blocks, before counts are exchanged.
    pub(super) fn check_overrides(&self, collective: Collective) -> Result<()> {
        if self.options.overrides == Overrides::default() && self.options.codec.is_none() {
            return Ok(());
        }
        let (zeros, shape) = (vec![0; self.group.size()], Shape::of(collective));
        let shape = match collective {
            Collective::Broadcast => shape,
            Collective::AllToAll => shape.pair_counts(&zeros, &zeros),
            _ => shape.counts(&zeros),
        };
        let options = Options { reproducible: false, ..self.options };
        self.group.plan(&Descriptor::new(&shape, &options, Some(0), 0)).map(drop)
    }
}

impl<'s, T: Element, D: RankDevice<T> + Clone + 'static, S: Lends<'s>> NonBlocking<'_, T, D, S> {
    /// Starts [`DeviceCollective::reduce_new`].
    pub fn reduce_new<I>(
        &self,
        input: I,
        op: impl Into<Reduction<'s, T, D>>,
        root: usize,
    ) -> Work<I, (D::Owned, CollectiveStats)>
    where
        I: Borrow<D::Buffer> + Send + 's,
    {
        self.start_reduce_to_new(Operation::reducing(Shape::of(Collective::Reduce).root(root), op), input)
    }

    /// Starts [`DeviceCollective::reduce_scatter_new`].
    pub fn reduce_scatter_new<I>(
        &self,
        input: I,
        op: impl Into<Reduction<'s, T, D>>,
    ) -> Work<I, (D::Owned, CollectiveStats)>
    where
        I: Borrow<D::Buffer> + Send + 's,
    {
        self.start_reduce_to_new(Operation::reducing(Shape::of(Collective::ReduceScatter), op), input)
    }

    /// Starts [`DeviceCollective::reduce_scatter_v_new`].
    pub fn reduce_scatter_v_new<I>(
        &self,
        input: I,
        op: impl Into<Reduction<'s, T, D>>,
        counts: &[usize],
    ) -> Work<I, (D::Owned, CollectiveStats)>
    where
        I: Borrow<D::Buffer> + Send + 's,
    {
        let operation = Operation::reducing(Shape::of(Collective::ReduceScatter).counts(counts), op);
        self.start_reduce_to_new(operation.into_static(), input)
    }

    /// Starts [`DeviceCollective::broadcast_new`].
    pub fn broadcast_new<I>(&self, input: I, root: usize) -> Work<I, (D::Owned, CollectiveStats)>
    where
        I: Borrow<D::Buffer> + Send + 's,
    {
        self.start(input, move |on, input, _| {
            let input = I::borrow(input);
            Box::pin(async move { on.broadcast_to_new(input, root).await })
        })
    }

    /// Starts [`DeviceCollective::gather_v_new`].
    pub fn gather_v_new<I>(&self, input: I, root: usize) -> Work<I, Gathered<D::Owned>>
    where
        I: Borrow<D::Buffer> + Send + 's,
    {
        self.start_gather_to_new(input, Targets::Root(root))
    }

    /// Starts [`DeviceCollective::all_gather_v_new`].
    pub fn all_gather_v_new<I>(&self, input: I) -> Work<I, Gathered<D::Owned>>
    where
        I: Borrow<D::Buffer> + Send + 's,
    {
        self.start_gather_to_new(input, Targets::All)
    }

    /// Starts [`DeviceCollective::all_to_all_v_new`].
    pub fn all_to_all_v_new<I>(&self, input: I, send_counts: &[usize]) -> Work<I, Gathered<D::Owned>>
    where
        I: Borrow<D::Buffer> + Send + 's,
    {
        self.start_gather_to_new(input, Targets::Each(send_counts.to_vec().into()))
    }

    fn start_reduce_to_new<I>(
        &self,
        operation: Operation<'static, 's, T, D>,
        input: I,
    ) -> Work<I, (D::Owned, CollectiveStats)>
    where
        I: Borrow<D::Buffer> + Send + 's,
    {
        self.start(input, move |on, input, _| {
            let input = I::borrow(input);
            Box::pin(async move { on.reduce_to_new(operation, input).await })
        })
    }

    fn start_gather_to_new<I>(&self, input: I, targets: Targets<'static>) -> Work<I, Gathered<D::Owned>>
    where
        I: Borrow<D::Buffer> + Send + 's,
    {
        self.start(input, move |on, input, _| {
            let input = I::borrow(input);
            Box::pin(async move { on.gather_to_new(input, targets).await })
        })
    }
}
