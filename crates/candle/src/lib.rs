//! Data-parallel training for Candle models.
//!
//! Call [`broadcast_variables`] once, and [`average_gradients`] between `backward` and the optimiser's
//! `step`. Every rank then has the same model, bit for bit. `examples/train.rs` is a whole program.

use std::{cell::Cell, collections::BTreeMap};

use allfold::{Communicator, Element, Error, ErrorKind, Host, ReduceOp, Result};
use candle_core::{CpuStorage, Device, InplaceOp1, Layout, Tensor, Var, backprop::GradStore};
use candle_nn::VarMap;

/// Replaces the gradient of each of `variables` with its average over all ranks.
///
/// A rank that has no gradient for a variable counts as zeros, and a variable for which no rank has one is
/// left without. Variables are paired by name. A contiguous gradient on the CPU is averaged where it lies,
/// and any other by way of a copy.
pub fn average_gradients(world: &Communicator, variables: &VarMap, gradients: &mut GradStore) -> Result<()> {
    let variables = by_name(variables);
    let mut is_used = Vec::from_iter(variables.values().map(|variable| gradients.get(variable).is_some()));
    world.on(&Host).label("the variables that have gradients").all_reduce(&mut is_used, ReduceOp::Bor)?;
    for ((name, variable), _) in variables.iter().zip(is_used).filter(|&(_, is_used)| is_used) {
        let own = gradients.remove(variable).map_or_else(|| variable.zeros_like(), Ok);
        let call = Call::new(world, name, None);
        let average = call.run(call.check(own)?)?;
        gradients.insert(variable, average);
    }
    Ok(())
}

/// Gives each of `variables` the values that it has on `root`, so that all ranks start alike.
pub fn broadcast_variables(world: &Communicator, variables: &VarMap, root: usize) -> Result<()> {
    for (name, variable) in by_name(variables) {
        let call = Call::new(world, &name, Some(root));
        let values = call.run(call.check(variable.detach().copy())?)?;
        call.check(variable.set(&values))?;
    }
    Ok(())
}

/// A `VarMap`'s own order differs from process to process.
fn by_name(variables: &VarMap) -> BTreeMap<String, Var> {
    let variables = variables.data().lock().unwrap_or_else(|poisoned| poisoned.into_inner());
    variables.iter().map(|(name, variable)| (name.clone(), variable.clone())).collect()
}

/// An average of one tensor, or its broadcast from `root`.
struct Call<'a> {
    world: &'a Communicator,
    name: &'a str,
    root: Option<usize>,
    /// Candle's own errors would not keep its kind and ranks.
    error: Cell<Option<Error>>,
}

impl<'a> Call<'a> {
    fn new(world: &'a Communicator, name: &'a str, root: Option<usize>) -> Self {
        Self { world, name, root, error: Cell::new(None) }
    }

    fn run(&self, tensor: Tensor) -> Result<Tensor> {
        let on_host = self.check(tensor.to_device(&Device::Cpu).and_then(|tensor| tensor.contiguous()))?;
        self.check(on_host.inplace_op1(self))?;
        self.error.take().map_or_else(|| self.check(on_host.to_device(tensor.device())), Err)
    }

    /// An error of Candle's fails the group, since the others would wait for this rank.
    fn check<T>(&self, result: candle_core::Result<T>) -> Result<T> {
        result.map_err(|error| {
            let reason = format!("variable {:?}: {error}", self.name);
            self.world.abort(&reason);
            Error::new(ErrorKind::Device, reason)
        })
    }

    fn on<T: Element>(&self, storage: &mut [T], layout: &Layout) -> candle_core::Result<()> {
        let values = &mut storage[layout.start_offset()..][..layout.shape().elem_count()];
        let label = format!("{} {:?}", self.name, layout.dims());
        let calls = self.world.on(&Host).label(&label);
        let outcome = match self.root {
            Some(root) => calls.broadcast(values, root),
            None => calls.all_reduce(values, ReduceOp::Avg),
        };
        self.error.set(outcome.err());
        Ok(())
    }
}

impl InplaceOp1 for Call<'_> {
    fn name(&self) -> &'static str {
        "allfold"
    }

    fn cpu_fwd(&self, storage: &mut CpuStorage, layout: &Layout) -> candle_core::Result<()> {
        match storage {
            CpuStorage::F16(values) => self.on(values, layout),
            CpuStorage::BF16(values) => self.on(values, layout),
            CpuStorage::F32(values) => self.on(values, layout),
            CpuStorage::F64(values) => self.on(values, layout),
            CpuStorage::U8(values) => self.on(values, layout),
            CpuStorage::U32(values) => self.on(values, layout),
            CpuStorage::I16(values) => self.on(values, layout),
            CpuStorage::I32(values) => self.on(values, layout),
            CpuStorage::I64(values) => self.on(values, layout),
            _ => candle_core::bail!("allfold has no floats of 8 bits or fewer"),
        }
    }
}
