//! The collectives on buffers that the caller provides.

use std::borrow::{Borrow, BorrowMut};

use allfold_algorithms::Collective::{
    AllGather, AllGatherV, AllReduce, AllToAll, Barrier, Broadcast, ExclusiveScan, Gather, Reduce,
    ReduceScatter, Scan, Scatter,
};
use allfold_device::{Element, RankDevice};
use allfold_runtime::Shape;

use super::{CollectiveStats, DeviceCollective, NonBlocking, execute::Operation, scope::Lends};
use crate::{Reduction, Result, Work};

/// Declares each collective once, for its blocking and its non-blocking form.
///
/// The buffers stand in brackets. `by op` is the reduction argument.
macro_rules! collectives {
    ($(
        $(#[$doc:meta])*
        fn $name:ident([$($buffers:ident),+] $(by $op:ident)? $(, $argument:ident: $type:ty)*) = $operation:expr;
    )*) => {
        impl<T: Element, D: RankDevice<T>> DeviceCollective<'_, T, D> {
            $(collectives!(@blocking $(#[$doc])* $name ($($buffers)+) ($($op)?) ($($argument: $type),*) $operation);)*
        }

        impl<'s, T: Element, D: RankDevice<T> + Clone + 'static, S: Lends<'s>> NonBlocking<'_, T, D, S> {
            $(collectives!(
                @non_blocking #[doc = concat!("Starts [`DeviceCollective::", stringify!($name), "`].")]
                $name ($($buffers)+) ($($op)?) ($($argument: $type),*) $operation
            );)*
        }
    };

    (@blocking $(#[$doc:meta])* $name:ident ($buffer:ident) ($($op:ident)?) ($($argument:ident: $type:ty),*) $operation:expr) => {
        $(#[$doc])*
        #[inline]
        #[allow(clippy::extra_unused_lifetimes)]
        pub fn $name<'r>(
            &self, $buffer: &mut D::Buffer, $($op: impl Into<Reduction<'r, T, D>>,)? $($argument: $type),*
        ) -> Result<CollectiveStats> {
            self.execute_now(&$operation, self.bind(None, Some($buffer)))
        }
    };
    (@blocking $(#[$doc:meta])* $name:ident ($input:ident $output:ident) ($($op:ident)?) ($($argument:ident: $type:ty),*) $operation:expr) => {
        $(#[$doc])*
        #[inline]
        #[allow(clippy::extra_unused_lifetimes)]
        pub fn $name<'r>(
            &self, $input: &D::Buffer, $output: &mut D::Buffer,
            $($op: impl Into<Reduction<'r, T, D>>,)? $($argument: $type),*
        ) -> Result<CollectiveStats> {
            self.execute_now(&$operation, self.bind(Some($input), Some($output)))
        }
    };

    (@non_blocking $(#[$doc:meta])* $name:ident ($buffer:ident) ($($op:ident)?) ($($argument:ident: $type:ty),*) $operation:expr) => {
        $(#[$doc])*
        pub fn $name<B>(
            &self, $buffer: B, $($op: impl Into<Reduction<'s, T, D>>,)? $($argument: $type),*
        ) -> Work<B>
        where
            B: BorrowMut<D::Buffer> + Send + 's,
        {
            self.start_in_place($operation.into_static(), $buffer)
        }
    };
    (@non_blocking $(#[$doc:meta])* $name:ident ($input:ident $output:ident) ($($op:ident)?) ($($argument:ident: $type:ty),*) $operation:expr) => {
        $(#[$doc])*
        pub fn $name<I, O>(
            &self, $input: I, $output: O, $($op: impl Into<Reduction<'s, T, D>>,)? $($argument: $type),*
        ) -> Work<(I, O)>
        where
            I: Borrow<D::Buffer> + Send + 's,
            O: BorrowMut<D::Buffer> + Send + 's,
        {
            self.start_into($operation.into_static(), $input, $output)
        }
    };
}

collectives! {
    /// Replaces `buffer` with the reduction of all ranks' buffers. Every rank gets the same bits.
    fn all_reduce([buffer] by op) = Operation::reducing(Shape::of(AllReduce), op);
    /// Fills `output` with the reduction of all ranks' inputs.
    fn all_reduce_into([input, output] by op) = Operation::reducing(Shape::of(AllReduce), op);

    /// Replaces the root's `buffer` with the reduction of all ranks' buffers. The others' stay.
    fn reduce([buffer] by op, root: usize) = Operation::reducing(Shape::of(Reduce).root(root), op);
    /// Fills the root's `output` with the reduction of all ranks' inputs. The others' may be empty.
    fn reduce_into([input, output] by op, root: usize) = Operation::reducing(Shape::of(Reduce).root(root), op);

    /// Replaces this rank's block of `buffer`, which has an equal block for each rank, with the
    /// reduction of that block over all ranks.
    fn reduce_scatter([buffer] by op) = Operation::reducing(Shape::of(ReduceScatter), op);
    /// Fills `output` with this rank's block of the reduction of all ranks' inputs.
    fn reduce_scatter_into([input, output] by op) = Operation::reducing(Shape::of(ReduceScatter), op);
    /// [`reduce_scatter`](Self::reduce_scatter), where rank `r`'s block has `counts[r]` elements.
    fn reduce_scatter_v([buffer] by op, counts: &[usize]) =
        Operation::reducing(Shape::of(ReduceScatter).counts(counts), op);
    /// [`reduce_scatter_into`](Self::reduce_scatter_into), where rank `r`'s block has `counts[r]` elements.
    fn reduce_scatter_v_into([input, output] by op, counts: &[usize]) =
        Operation::reducing(Shape::of(ReduceScatter).counts(counts), op);

    /// Replaces `buffer` with the reduction of the buffers of this rank and those before it. There is no
    /// `Avg`.
    fn scan([buffer] by op) = Operation::reducing(Shape::of(Scan), op);
    /// Fills `output` with the reduction of the inputs of this rank and those before it.
    fn scan_into([input, output] by op) = Operation::reducing(Shape::of(Scan), op);
    /// Replaces `buffer` with the reduction of the buffers of the ranks before this one. Rank 0's stays.
    fn exclusive_scan([buffer] by op) = Operation::reducing(Shape::of(ExclusiveScan), op);
    /// Fills `output` with the reduction of the inputs of the ranks before this one. Rank 0's stays.
    fn exclusive_scan_into([input, output] by op) = Operation::reducing(Shape::of(ExclusiveScan), op);

    /// Copies the root's `buffer` to every other rank's.
    fn broadcast([buffer], root: usize) = Operation::moving(Shape::of(Broadcast).root(root));
    /// Copies the root's `input` to every rank's `output`. The others' inputs may be empty.
    fn broadcast_into([input, output], root: usize) = Operation::moving(Shape::of(Broadcast).root(root));

    /// Fills every other block of `buffer`, which has an equal block for each rank, from its rank.
    fn all_gather([buffer]) = Operation::moving(Shape::of(AllGather));
    /// Fills `output` with all ranks' inputs.
    fn all_gather_into([input, output]) = Operation::moving(Shape::of(AllGather));
    /// [`all_gather`](Self::all_gather), where rank `r`'s block has `counts[r]` elements.
    fn all_gather_v([buffer], counts: &[usize]) = Operation::moving(Shape::of(AllGatherV).counts(counts));
    /// [`all_gather_into`](Self::all_gather_into), where rank `r`'s input has `counts[r]` elements.
    fn all_gather_v_into([input, output], counts: &[usize]) = Operation::moving(Shape::of(AllGatherV).counts(counts));

    /// Fills the root's `buffer`, which has an equal block for each rank with its own in place, from
    /// the others' buffers, which hold one block.
    fn gather([buffer], root: usize) = Operation::moving(Shape::of(Gather).root(root));
    /// Fills the root's `output` with all ranks' inputs. The others' outputs may be empty.
    fn gather_into([input, output], root: usize) = Operation::moving(Shape::of(Gather).root(root));
    /// [`gather`](Self::gather), where rank `r`'s block has `counts[r]` elements. Every rank gives them all.
    fn gather_v([buffer], root: usize, counts: &[usize]) =
        Operation::moving(Shape::of(Gather).root(root).counts(counts));
    /// [`gather_into`](Self::gather_into), where rank `r`'s input has `counts[r]` elements.
    fn gather_v_into([input, output], root: usize, counts: &[usize]) =
        Operation::moving(Shape::of(Gather).root(root).counts(counts));

    /// Fills each other rank's `buffer` with its block of the root's, which has one for each rank.
    fn scatter([buffer], root: usize) = Operation::moving(Shape::of(Scatter).root(root));
    /// Fills `output` with this rank's block of the root's `input`. The others' inputs may be empty.
    fn scatter_into([input, output], root: usize) = Operation::moving(Shape::of(Scatter).root(root));
    /// [`scatter`](Self::scatter), where rank `r`'s block has `counts[r]` elements. Every rank gives them all.
    fn scatter_v([buffer], root: usize, counts: &[usize]) =
        Operation::moving(Shape::of(Scatter).root(root).counts(counts));
    /// [`scatter_into`](Self::scatter_into), where rank `r`'s output has `counts[r]` elements.
    fn scatter_v_into([input, output], root: usize, counts: &[usize]) =
        Operation::moving(Shape::of(Scatter).root(root).counts(counts));

    /// Swaps block `r` of `buffer`, which has an equal block for each rank, with this rank's block
    /// of rank `r`'s.
    fn all_to_all([buffer]) = Operation::moving(Shape::of(AllToAll));
    /// Sends block `r` of `input` to rank `r`, and fills block `r` of `output` from it.
    fn all_to_all_into([input, output]) = Operation::moving(Shape::of(AllToAll));
    /// [`all_to_all_into`](Self::all_to_all_into) with `send_counts[r]` elements for rank `r`, and
    /// `receive_counts[r]` from it.
    fn all_to_all_v_into([input, output], send_counts: &[usize], receive_counts: &[usize]) =
        Operation::moving(Shape::of(AllToAll).pair_counts(send_counts, receive_counts));
}

impl<T: Element, D: RankDevice<T>> DeviceCollective<'_, T, D> {
    /// [`all_reduce`](Self::all_reduce) of many buffers as one, without copying them together.
    pub fn all_reduce_coalesced<'r>(
        &self,
        buffers: &mut [&mut D::Buffer],
        op: impl Into<Reduction<'r, T, D>>,
    ) -> Result<CollectiveStats> {
        let operation = Operation::reducing(Shape::of(AllReduce), op);
        self.execute_now(&operation, self.bind(None, buffers.iter_mut().map(|buffer| &mut **buffer)))
    }

    /// Returns once every rank has called it, and its device has done the work given to it before.
    pub fn barrier(&self) -> Result<CollectiveStats> {
        self.untyped().execute_now(&Operation::moving(Shape::of(Barrier)), self.bind(None, None))
    }

    /// Ranks that name different types are still at the same barrier.
    #[inline]
    fn untyped(mut self) -> Self {
        self.options.names.element = "";
        self
    }
}

impl<'s, T: Element, D: RankDevice<T> + Clone + 'static, S: Lends<'s>> NonBlocking<'_, T, D, S> {
    /// Starts [`DeviceCollective::all_reduce_coalesced`].
    pub fn all_reduce_coalesced<B>(&self, buffers: Vec<B>, op: impl Into<Reduction<'s, T, D>>) -> Work<Vec<B>>
    where
        B: BorrowMut<D::Buffer> + Send + 's,
    {
        let operation = Operation::reducing(Shape::of(AllReduce), op);
        self.start(buffers, move |on, buffers, _| {
            let outputs: Vec<&mut D::Buffer> = buffers.iter_mut().map(B::borrow_mut).collect();
            Box::pin(async move {
                let bindings = on.bind(None, outputs.into_iter().map(|buffer| &mut *buffer));
                on.execute(&operation, bindings).await
            })
        })
    }

    /// Starts [`DeviceCollective::barrier`].
    pub fn barrier(&self) -> Work<()> {
        self.start((), |on, (), _| {
            Box::pin(async move {
                on.untyped().execute(&Operation::moving(Shape::of(Barrier)), on.bind(None, None)).await
            })
        })
    }

    fn start_in_place<B>(&self, operation: Operation<'static, 's, T, D>, buffer: B) -> Work<B>
    where
        B: BorrowMut<D::Buffer> + Send + 's,
    {
        self.start(buffer, move |on, buffer, _| {
            let buffer = B::borrow_mut(buffer);
            Box::pin(async move { on.execute(&operation, on.bind(None, Some(buffer))).await })
        })
    }

    fn start_into<I, O>(&self, operation: Operation<'static, 's, T, D>, input: I, output: O) -> Work<(I, O)>
    where
        I: Borrow<D::Buffer> + Send + 's,
        O: BorrowMut<D::Buffer> + Send + 's,
    {
        self.start((input, output), move |on, (input, output), _| {
            let (input, output) = (I::borrow(input), O::borrow_mut(output));
            Box::pin(async move { on.execute(&operation, on.bind(Some(input), Some(output))).await })
        })
    }
}
