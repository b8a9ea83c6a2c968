//! Collectives over several buffers of one process.

use std::{
    borrow::BorrowMut,
    time::{Duration, Instant},
};

use allfold_algorithms::Collective;
use allfold_device::{DType, Element, Factor, Host, LocalCall, LocalCollective, LocalDevice, ReduceOp};
use allfold_runtime::Shape;
use allfold_transport::DEFAULT_TIMEOUT;

use super::{CollectiveStats, execute::Operation};
use crate::{Communicator, Error, Reduction, Result};

/// Equally long buffers of one process, each with the device that it is on: one GPU or several.
///
/// ```
/// use allfold::{Communicator, Host, Local, ReduceOp};
///
/// let (mut a, mut b) = (vec![1.0f32, 2.0], vec![3.0f32, 6.0]);
/// Local::new([(&Host, &mut a), (&Host, &mut b)]).all_reduce(ReduceOp::Avg)?;
/// assert_eq!((&a[..], &b[..]), (&[2.0, 4.0][..], &[2.0, 4.0][..]));
///
/// let world = Communicator::from_env()?;
/// Local::new([(&Host, &mut a), (&Host, &mut b)]).all_reduce_across(&world, ReduceOp::Sum)?;
/// # Ok::<(), allfold::Error>(())
/// ```
///
/// A reduction is the left fold in the buffers' order, rounded once. A pre-multiplied sum multiplies
/// that by its one factor. A kernel or a factor buffer belongs to the root's device, which in an
/// all-reduce is the first.
///
/// Buffers that share a device take one fused pass. If the devices were made from your own streams
/// or queues, a call returns once its work is in them. Otherwise it waits for the work.
#[must_use]
pub struct Local<'a, T: Element, D: LocalDevice<T>> {
    buffers: Vec<(&'a D, &'a mut D::Buffer)>,
    timeout: Option<Duration>,
    label: &'a str,
}

/// What a local sum is divided by: 1, unless it is part of an average.
#[derive(Clone, Copy)]
struct Divisor(usize);

impl<'a, T: Element, D: LocalDevice<T>> Local<'a, T, D> {
    /// Gathers one buffer or more. A root is an index among them.
    pub fn new<B>(buffers: impl IntoIterator<Item = (&'a D, &'a mut B)>) -> Self
    where
        B: BorrowMut<D::Buffer> + ?Sized + 'a,
    {
        let buffers = buffers.into_iter().map(|(device, buffer)| (device, B::borrow_mut(buffer)));
        Self { buffers: buffers.collect(), timeout: None, label: "" }
    }

    /// Sets the deadline of each call, in place of 10 minutes or the communicator's.
    pub fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = Some(timeout);
        self
    }

    /// Gives the calls across ranks a [label](crate::DeviceCollective::label).
    pub fn label(mut self, label: &'a str) -> Self {
        self.label = label;
        self
    }

    /// Replaces every buffer with the reduction of all.
    pub fn all_reduce<'r>(&mut self, op: impl Into<Reduction<'r, T, D>>) -> Result<()> {
        self.reduce_alone(LocalCollective::AllReduce, &op.into(), 0)
    }

    /// Replaces the root's buffer with the reduction of all. The others stay.
    pub fn reduce<'r>(&mut self, op: impl Into<Reduction<'r, T, D>>, root: usize) -> Result<()> {
        self.reduce_alone(LocalCollective::Reduce, &op.into(), root)
    }

    /// Copies the root's buffer to every other.
    pub fn broadcast(&mut self, root: usize) -> Result<()> {
        self.check(None, root)?;
        self.run(LocalCollective::Broadcast, None, root, self.timeout.unwrap_or(DEFAULT_TIMEOUT))
    }

    /// Replaces every buffer of every rank with the reduction of all: reduces into the first, then
    /// across `world`, then broadcasts the first.
    ///
    /// Ranks may hold different numbers of buffers. An average divides by their total, which takes
    /// one small collective more, so every rank must then make this call. Otherwise a rank with one
    /// buffer may call [`all_reduce`](crate::DeviceCollective::all_reduce) instead.
    pub fn all_reduce_across<'r>(
        &mut self,
        world: &Communicator,
        op: impl Into<Reduction<'r, T, D>>,
    ) -> Result<CollectiveStats> {
        let reduction = op.into();
        self.check(Some(&reduction), 0)?;
        let on = world.on(self.buffers[0].0).label(self.label);
        let (start, timeout) = (Instant::now(), self.timeout.unwrap_or(on.options.timeout));
        let time_left = || timeout.saturating_sub(start.elapsed());
        // The local step has applied the factor.
        let across = match reduction.op() {
            Some(ReduceOp::PremulSum(_)) => ReduceOp::Sum.into(),
            _ => reduction.clone(),
        };
        let mut operation = Operation::reducing(Shape::of(Collective::AllReduce), across);
        // A refusal must come before the local step changes the first buffer.
        on.dry_run(&operation, on.bind(None, [&mut *self.buffers[0].1]))?;

        let mut divisor = self.divisor_of(&reduction);
        if reduction.op() == Some(ReduceOp::Avg) && world.world_size() > 1 {
            let mut counts = vec![0; world.world_size()];
            world
                .on(&Host)
                .label(self.label)
                .timeout(time_left())
                .all_gather_into(&[self.buffers.len() as u64], &mut counts)?;
            // A power of two keeps each rank's f16 sum in range without rounding it.
            let most = counts.iter().max().filter(|_| T::TYPE == DType::F16.into());
            divisor = Divisor(most.map_or(1, |&most| (most as usize).next_power_of_two()));
            operation.shares = Some(counts.iter().sum::<u64>() as f64 / divisor.0 as f64);
        }
        self.run(LocalCollective::Reduce, Some((&reduction, divisor)), 0, time_left())?;
        let (on, first) = (on.timeout(time_left()), &mut *self.buffers[0].1);
        let stats = on.execute_now(&operation, on.bind(None, [first]))?;
        self.run(LocalCollective::Broadcast, None, 0, time_left())?;
        Ok(stats)
    }

    fn reduce_alone(
        &mut self,
        collective: LocalCollective,
        reduction: &Reduction<'_, T, D>,
        root: usize,
    ) -> Result<()> {
        self.check(Some(reduction), root)?;
        let timeout = self.timeout.unwrap_or(DEFAULT_TIMEOUT);
        self.run(collective, Some((reduction, self.divisor_of(reduction))), root, timeout)
    }

    fn divisor_of(&self, reduction: &Reduction<'_, T, D>) -> Divisor {
        Divisor(if reduction.op() == Some(ReduceOp::Avg) { self.buffers.len() } else { 1 })
    }

    fn check(&self, reduction: Option<&Reduction<'_, T, D>>, root: usize) -> Result<()> {
        let Some((device, buffer)) = self.buffers.get(root) else {
            return Err(Error::invalid(format!(
                "root {root} is not among {} local buffers",
                self.buffers.len()
            )));
        };
        if size_of::<T>() == 0 {
            return Err(Error::invalid("an element must have at least one byte"));
        }
        let len = device.len(buffer);
        let mut lens = self.buffers.iter().map(|(device, buffer)| device.len(buffer)).enumerate();
        if let Some((index, other)) = lens.find(|(_, other)| *other != len) {
            return Err(Error::invalid(format!(
                "local buffer {index} has {other} elements but buffer {root} has {len}"
            )));
        }
        if let Some(len) =
            reduction.and_then(Reduction::factor).map(|factor| device.len(factor)).filter(|len| *len != 1)
        {
            return Err(Error::invalid(format!("the factor has {len} elements but needs 1")));
        }
        Ok(reduction.and_then(Reduction::op).map_or(Ok(()), |op| op.check(T::TYPE))?)
    }

    /// Runs a call that has been checked, unless it would change nothing.
    fn run(
        &mut self,
        collective: LocalCollective,
        reduction: Option<(&Reduction<'_, T, D>, Divisor)>,
        root: usize,
        timeout: Duration,
    ) -> Result<()> {
        let (is_alone, (device, first)) = (self.buffers.len() == 1, &self.buffers[0]);
        let is_empty = device.len(first) == 0;
        let buffers = self.buffers.iter_mut().map(|(device, buffer)| (*device, &mut **buffer)).collect();
        let mut call = LocalCall::new(collective, buffers, root, timeout);
        if let Some((reduction, Divisor(divisor))) = reduction {
            call.combine = reduction.combine();
            call.factor =
                reduction.factor().map(Factor::Buffer).or(reduction.scalar_factor().map(Factor::Number));
            match divisor {
                1 => {}
                // One buffer is divided only by a power of two.
                _ if is_alone => call.factor = Some(Factor::Number((divisor as f64).recip())),
                _ => call.divisor = Some(divisor as f64),
            }
        }
        if is_empty || (is_alone && call.factor.is_none()) { Ok(()) } else { Ok(D::run_local(call)?) }
    }
}
