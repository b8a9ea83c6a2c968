//! A call with no Python object in it, and how it runs on any device.

use std::{
    borrow::{Borrow, BorrowMut},
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use allfold::{
    Algorithm, Codec, CollectiveStats, Communicator, DType, DeviceCollective, ErrorFeedback, Gathered,
    Message, ReduceOp, Reduction, Result, Sparse,
};
use pyo3::{IntoPyObjectExt, prelude::*};

use crate::{
    devices::Device,
    memory::{Allocation, Array, Item, Region},
    values,
};

#[derive(Clone, Default)]
pub struct Options {
    pub timeout: Option<Duration>,
    pub algorithm: Option<Algorithm>,
    pub reproducible: Option<bool>,
    pub channels: Option<usize>,
    /// The type to read all arrays as, in place of their own.
    pub dtype: Option<DType>,
    pub stream: usize,
    pub label: Option<Arc<str>>,
    pub compress: Option<(Codec, Option<ErrorFeedback>)>,
}

#[derive(Clone, Copy)]
pub enum Buffers {
    InPlace(Region),
    Into(Region, Region),
}

#[derive(Clone, Copy)]
pub enum Op {
    Builtin(ReduceOp),
    PremulSum(Region),
}

pub struct SparseRows {
    pub indices: Vec<u64>,
    pub index_type: DType,
    pub rows: Region,
    pub row_shape: Vec<usize>,
}

pub enum Call {
    AllReduce(Buffers, Op),
    Coalesced(Vec<Region>, Op),
    Sparse(Box<SparseRows>),
    Reduce(Buffers, Op, usize),
    ReduceScatter(Buffers, Op, Option<Vec<usize>>),
    /// With whether it is exclusive.
    Scan(Buffers, Op, bool),
    /// The values and their locations. It runs only on [`Host`](allfold::Host).
    Locate(Region, Region, ReduceOp),
    Broadcast(Buffers, usize),
    BroadcastNew(Region, usize),
    AllGather(Buffers, Option<Vec<usize>>),
    AllGatherNew(Region),
    Gather(Buffers, usize, Option<Vec<usize>>),
    GatherNew(Region, usize),
    Scatter(Buffers, usize, Option<Vec<usize>>),
    AllToAll(Buffers),
    AllToAllV(Region, Region, Vec<usize>, Vec<usize>),
    AllToAllNew(Region, Vec<usize>),
    Barrier,
    Send(Message<Region>),
    Receive(Region, Option<usize>, u64),
    ReceiveNew(Option<usize>, u64),
    Batch(Vec<Message<Region>>, Vec<Message<Region>>),
}

#[derive(Clone)]
pub enum Outcome {
    Stats(CollectiveStats),
    Sender(usize),
    Array(Box<Array>),
    Received(Box<(Array, usize)>),
    Sparse(Box<(Array, Array)>),
    Blocks(Box<(Array, Vec<usize>)>),
}

impl Outcome {
    /// The result for Python, by way of `finish` if there is one.
    #[inline(always)]
    pub fn finish(self, py: Python<'_>, finish: Option<&Py<PyAny>>) -> PyResult<Py<PyAny>> {
        match finish {
            None => self.into_python(py),
            Some(finish) => finish.call1(py, (self.into_python(py)?,)),
        }
    }

    #[inline]
    fn into_python(self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        match self {
            Self::Stats(stats) => values::CollectiveStats(stats).into_py_any(py),
            Self::Sender(rank) => rank.into_py_any(py),
            Self::Array(array) => (*array).into_py_any(py),
            Self::Received(pair) => (*pair).into_py_any(py),
            Self::Sparse(pair) => (*pair).into_py_any(py),
            Self::Blocks(pair) => (*pair).into_py_any(py),
        }
    }

    fn blocks<D: Device>(gathered: Gathered<D::Owned>, item: Item) -> Self {
        Self::Blocks(Box::new((flat::<D>(gathered.buffer, item), gathered.offsets)))
    }

    fn sparse<D: Device>(sum: Sparse<D::Owned>, item: Item, index_type: DType, row_shape: &[usize]) -> Self {
        let count = vec![sum.indices.len()];
        let rows = Array::new(D::keep(sum.rows), item, [&count, row_shape].concat());
        Self::Sparse(Box::new((
            Array::new(Allocation::on_host(sum.indices), Item::Number(index_type), count),
            rows,
        )))
    }
}

fn flat<D: Device>(result: D::Owned, item: Item) -> Array {
    let memory = D::keep(result);
    let shape = vec![memory.region.bytes / item.size()];
    Array::new(memory, item, shape)
}

/// A non-blocking call. Polling it only looks whether the progress thread has ended it.
pub trait Running: Send {
    fn poll(&mut self, context: &mut Context<'_>) -> Poll<Result<Outcome>>;

    fn cancel(&self) -> bool;
}

/// The library's handle, and what turns its result into an outcome.
impl<B: Send, R: Send, F: Fn(R) -> Outcome + Send> Running for (allfold::Work<B, R>, F) {
    fn poll(&mut self, context: &mut Context<'_>) -> Poll<Result<Outcome>> {
        Pin::new(&mut self.0).poll(context).map(|ended| Ok(self.1(ended?.1)))
    }

    fn cancel(&self) -> bool {
        self.0.cancel()
    }
}

/// Makes `$call` on `$on`, which has the same methods whether it blocks or not. `$read` and `$write`
/// turn a span into what they take, and `$end` turns what they return into an outcome.
macro_rules! dispatch {
    ($call:expr, $on:ident, $item:ident, $read:ident, $write:ident, $end:ident, $($special:tt)*) => {{
        use Buffers::{InPlace, Into};
        let stats = Outcome::Stats;
        match $call {
            Call::AllReduce(InPlace(b), op) => $end($on.all_reduce($write!(b), op.on::<D>()), stats),
            Call::AllReduce(Into(i, o), op) => $end($on.all_reduce_into($read!(i), $write!(o), op.on::<D>()), stats),
            Call::Reduce(InPlace(b), op, root) => $end($on.reduce($write!(b), op.on::<D>(), root), stats),
            Call::Reduce(Into(i, o), op, root) => {
                $end($on.reduce_into($read!(i), $write!(o), op.on::<D>(), root), stats)
            }
            Call::ReduceScatter(buffers, op, counts) => match (buffers, op.on::<D>(), counts) {
                (InPlace(b), op, None) => $end($on.reduce_scatter($write!(b), op), stats),
                (Into(i, o), op, None) => $end($on.reduce_scatter_into($read!(i), $write!(o), op), stats),
                (InPlace(b), op, Some(counts)) => $end($on.reduce_scatter_v($write!(b), op, &counts), stats),
                (Into(i, o), op, Some(counts)) => {
                    $end($on.reduce_scatter_v_into($read!(i), $write!(o), op, &counts), stats)
                }
            },
            Call::Scan(buffers, op, is_exclusive) => match (buffers, op.on::<D>(), is_exclusive) {
                (InPlace(b), op, false) => $end($on.scan($write!(b), op), stats),
                (Into(i, o), op, false) => $end($on.scan_into($read!(i), $write!(o), op), stats),
                (InPlace(b), op, true) => $end($on.exclusive_scan($write!(b), op), stats),
                (Into(i, o), op, true) => $end($on.exclusive_scan_into($read!(i), $write!(o), op), stats),
            },
            Call::Locate(..) => unreachable!("it is made apart, on the host"),
            Call::BroadcastNew(i, root) => $end($on.broadcast_new($read!(i), root), move |(result, _)| {
                Outcome::Array(Box::new(flat::<D>(result, $item)))
            }),
            Call::Broadcast(InPlace(b), root) => $end($on.broadcast($write!(b), root), stats),
            Call::Broadcast(Into(i, o), root) => $end($on.broadcast_into($read!(i), $write!(o), root), stats),
            Call::AllGather(InPlace(b), None) => $end($on.all_gather($write!(b)), stats),
            Call::AllGather(Into(i, o), None) => $end($on.all_gather_into($read!(i), $write!(o)), stats),
            Call::AllGather(InPlace(b), Some(counts)) => $end($on.all_gather_v($write!(b), &counts), stats),
            Call::AllGather(Into(i, o), Some(counts)) => {
                $end($on.all_gather_v_into($read!(i), $write!(o), &counts), stats)
            }
            Call::Gather(buffers, root, counts) => match (buffers, counts) {
                (InPlace(b), None) => $end($on.gather($write!(b), root), stats),
                (Into(i, o), None) => $end($on.gather_into($read!(i), $write!(o), root), stats),
                (InPlace(b), Some(counts)) => $end($on.gather_v($write!(b), root, &counts), stats),
                (Into(i, o), Some(counts)) => $end($on.gather_v_into($read!(i), $write!(o), root, &counts), stats),
            },
            Call::GatherNew(i, root) => {
                $end($on.gather_v_new($read!(i), root), move |blocks| Outcome::blocks::<D>(blocks, $item))
            }
            Call::Scatter(buffers, root, counts) => match (buffers, counts) {
                (InPlace(b), None) => $end($on.scatter($write!(b), root), stats),
                (Into(i, o), None) => $end($on.scatter_into($read!(i), $write!(o), root), stats),
                (InPlace(b), Some(counts)) => $end($on.scatter_v($write!(b), root, &counts), stats),
                (Into(i, o), Some(counts)) => $end($on.scatter_v_into($read!(i), $write!(o), root, &counts), stats),
            },
            Call::AllToAll(InPlace(b)) => $end($on.all_to_all($write!(b)), stats),
            Call::AllToAll(Into(i, o)) => $end($on.all_to_all_into($read!(i), $write!(o)), stats),
            Call::AllToAllV(i, o, sent, received) => {
                $end($on.all_to_all_v_into($read!(i), $write!(o), &sent, &received), stats)
            }
            Call::AllGatherNew(i) => {
                $end($on.all_gather_v_new($read!(i)), move |blocks| Outcome::blocks::<D>(blocks, $item))
            }
            Call::AllToAllNew(i, sent) => {
                $end($on.all_to_all_v_new($read!(i), &sent), move |blocks| Outcome::blocks::<D>(blocks, $item))
            }
            Call::Sparse(sparse) => {
                let SparseRows { indices, index_type, rows, row_shape } = *sparse;
                let sum = $on.all_reduce_sparse(&indices, $read!(rows), row_shape.iter().product());
                $end(sum, move |sum| Outcome::sparse::<D>(sum, $item, index_type, &row_shape))
            }
            Call::Barrier => $end($on.barrier(), stats),
            Call::Send(Message { buffer, peer, tag, .. }) => $end($on.send($read!(buffer), peer, tag), stats),
            Call::Receive(b, Some(from), tag) => {
                $end($on.receive($write!(b), from, tag), move |_| Outcome::Sender(from))
            }
            Call::Receive(b, None, tag) => $end($on.receive_any($write!(b), tag), |(from, _)| Outcome::Sender(from)),
            Call::ReceiveNew(from, tag) => $end($on.receive_new(from, tag), move |received| {
                Outcome::Received(Box::new((flat::<D>(received.buffer, $item), received.from)))
            }),
            $($special)*
        }
    }};
}

impl Op {
    #[inline]
    fn on<D: Device>(self) -> Reduction<'static, u8, D> {
        match self {
            Self::Builtin(op) => op.into(),
            Self::PremulSum(factor) => Reduction::premul_sum(D::span(factor)),
        }
    }
}

impl Options {
    #[inline]
    pub fn on<'a, D: Device>(
        &'a self,
        world: &'a Communicator,
        device: &'a D,
        item: Item,
    ) -> DeviceCollective<'a, u8, D> {
        let mut on = item.apply_to(world.on(device));
        on = self.timeout.map_or(on, |timeout| on.timeout(timeout));
        on = self.algorithm.map_or(on, |algorithm| on.algorithm(algorithm));
        on = self.reproducible.map_or(on, |reproducible| on.reproducible(reproducible));
        on = self.label.as_deref().map_or(on, |label| on.label(label));
        on = match &self.compress {
            None => on,
            Some((codec, None)) => on.compress(*codec),
            Some((codec, Some(feedback))) => on.compress_with_feedback(*codec, feedback),
        };
        self.channels.map_or(on, |channels| on.channels(channels))
    }
}

fn spans<D: Device>(messages: Vec<Message<Region>>) -> Vec<Message<D::Span>> {
    messages
        .into_iter()
        .map(|message| Message::new(D::span(message.buffer), message.peer, message.tag))
        .collect()
}

impl Call {
    #[inline]
    pub fn is_collective(&self) -> bool {
        !self.is_receive() && !matches!(self, Self::Send(..) | Self::Batch(..))
    }

    #[inline]
    pub fn is_receive(&self) -> bool {
        matches!(self, Self::Receive(..) | Self::ReceiveNew(..))
    }

    /// Makes the call on this thread.
    #[inline]
    pub fn run<D: Device>(self, on: DeviceCollective<'_, u8, D>, item: Item) -> Result<Outcome> {
        macro_rules! read {
            ($region:expr) => {
                Borrow::<D::Buffer>::borrow(&D::span($region))
            };
        }
        macro_rules! write {
            ($region:expr) => {
                BorrowMut::<D::Buffer>::borrow_mut(&mut D::span($region))
            };
        }
        fn end<R>(result: Result<R>, outcome: impl FnOnce(R) -> Outcome) -> Result<Outcome> {
            result.map(outcome)
        }
        dispatch! { self, on, item, read, write, end,
            Call::Coalesced(regions, op) => {
                let mut spans: Vec<D::Span> = regions.into_iter().map(D::span).collect();
                let mut buffers: Vec<&mut D::Buffer> = spans.iter_mut().map(D::Span::borrow_mut).collect();
                end(on.all_reduce_coalesced(&mut buffers, op.on::<D>()), Outcome::Stats)
            }
            Call::Batch(sends, receives) => {
                let (sends, mut receives) = (spans::<D>(sends), spans::<D>(receives));
                let sends: Vec<Message<&D::Buffer>> =
                    sends.iter().map(|it| Message::new(it.buffer.borrow(), it.peer, it.tag)).collect();
                let mut receives: Vec<Message<&mut D::Buffer>> =
                    receives.iter_mut().map(|it| Message::new(it.buffer.borrow_mut(), it.peer, it.tag)).collect();
                end(on.batch(&sends, &mut receives), Outcome::Stats)
            }
        }
    }

    /// Hands the call to the progress thread.
    pub fn start<D: Device>(self, on: DeviceCollective<'_, u8, D>, item: Item) -> Box<dyn Running> {
        macro_rules! own {
            ($region:expr) => {
                D::span($region)
            };
        }
        fn end<B: Send + 'static, R: Send + 'static>(
            work: allfold::Work<B, R>,
            outcome: impl Fn(R) -> Outcome + Send + 'static,
        ) -> Box<dyn Running> {
            Box::new((work, outcome))
        }
        let on = on.non_blocking();
        dispatch! { self, on, item, own, own, end,
            Call::Coalesced(regions, op) => {
                let spans: Vec<D::Span> = regions.into_iter().map(D::span).collect();
                end(on.all_reduce_coalesced(spans, op.on::<D>()), Outcome::Stats)
            }
            Call::Batch(sends, receives) => end(on.batch(spans::<D>(sends), spans::<D>(receives)), Outcome::Stats),
        }
    }
}
