//! A minimum or a maximum with its location: an all-reduce of the values, then one of the locations.

use std::borrow::BorrowMut;

use allfold_algorithms::Collective::AllReduce;
use allfold_device::{Area, Combine, Element, Host, Operand, Operands, Queue, ReduceOp, Span};
use allfold_runtime::{ActiveCall, CallName, Shape};

use super::{CallOptions, CollectiveStats, DeviceCollective, NonBlocking, execute::Operation, scope::Lends};
use crate::{Error, Result, Work};

impl<T: Element> DeviceCollective<'_, T, Host> {
    /// [`all_reduce`](Self::all_reduce) by `Min` or `Max`, which also replaces each of `locations` with
    /// that of the rank whose value won. Among equal values, or NaNs, the least location wins.
    ///
    /// ```
    /// use allfold::{Communicator, Host, ReduceOp};
    ///
    /// Communicator::run_local(3, |world| {
    ///     let (mut error, mut row) = ([[0.5, 2.5, 1.5][world.rank()]], [100 * world.rank() as u64]);
    ///     world.on(&Host).all_reduce_loc(&mut error, &mut row, ReduceOp::Max).unwrap();
    ///     assert_eq!((error, row), ([2.5], [100]));
    /// })?;
    /// # Ok::<(), allfold::Error>(())
    /// ```
    pub fn all_reduce_loc(
        &self,
        values: &mut [T],
        locations: &mut [u64],
        op: ReduceOp,
    ) -> Result<CollectiveStats> {
        self.group.block_on(self.locate(values, locations, op))
    }

    async fn locate(&self, values: &mut [T], locations: &mut [u64], op: ReduceOp) -> Result<CollectiveStats> {
        let refuse = |reason| Err(Error::invalid(format!("all_reduce_loc: {reason}")));
        let name = match op {
            ReduceOp::Min => CallName::MinLoc,
            ReduceOp::Max => CallName::MaxLoc,
            _ => return refuse(format!("the operation is min or max, not {op}")),
        };
        op.check(self.options.element)?;
        let count = self.count(values)?;
        if locations.len() != count {
            return refuse(format!("there are {} locations for {count} values", locations.len()));
        }
        let (own, extreme) = (self.reduced_alone(values, op)?, Operation::reducing(Shape::of(AllReduce), op));
        self.dry_run(&extreme, self.bind(Some(&own), Some(&mut *values)))?;
        let mut active = ActiveCall::enter_composite(self.group, name, count, &self.options);
        let algorithm = self.phase(&mut active, extreme, &own, values).await?;

        let elements = |all| bytemuck::cast_slice::<T, u8>(all).chunks(self.options.element.size());
        let has_won = elements(&own).zip(elements(values)).map(|(own, winner)| own == winner);
        let bids: Vec<u64> =
            has_won.zip(&*locations).map(|(won, &at)| if won { at } else { u64::MAX }).collect();
        let on_locations = CallOptions { group: self.group, options: self.options }.on(&Host);
        let least = Operation::reducing(Shape::of(AllReduce), ReduceOp::Min);
        on_locations.phase(&mut active, least, &bids, locations).await?;
        Ok(CollectiveStats::new(algorithm, active.finish()))
    }

    /// `values`, each reduced with itself, which gives a NaN the bits that it has in a result.
    fn reduced_alone(&self, values: &[T], op: ReduceOp) -> Result<Vec<T>> {
        let mut reduced = self.allocate(Some(self.count(values)?))?;
        let mut bindings = self.bind(Some(values), Some(&mut reduced[..]));
        bindings.combine = Some(Combine::Op(op));
        let whole = |area| Span { area, offset: 0, len: size_of_val(values) };
        let operand = |_| Operand::Local(whole(Area::Input));
        self.begin(bindings)?.reduce(whole(Area::Output(0)), Operands::new(2, &operand), None)?;
        Ok(reduced)
    }
}

impl<'s, T: Element, S: Lends<'s>> NonBlocking<'_, T, Host, S> {
    /// Starts [`DeviceCollective::all_reduce_loc`].
    pub fn all_reduce_loc<B, L>(&self, values: B, locations: L, op: ReduceOp) -> Work<(B, L)>
    where
        B: BorrowMut<[T]> + Send + 's,
        L: BorrowMut<[u64]> + Send + 's,
    {
        self.start((values, locations), move |on, (values, locations), _| {
            let (values, locations) = (B::borrow_mut(values), L::borrow_mut(locations));
            Box::pin(async move { on.locate(values, locations, op).await })
        })
    }
}
