//! The two steps that keep each rank's copy of a Burn module the same. Both are for `f32` parameters.
//!
//! A `ParamId` is random, so ranks pair their parameters by the order in which the module visits them.

use allfold::{CollectiveStats, Communicator, Host, ReduceOp};
use anyhow::Result;
use burn::{
    module::{Module, ModuleMapper, ModuleVisitor, Param},
    optim::GradientsParams,
    tensor::Tensor,
};

/// Replaces each gradient with its average over all ranks. A rank that has none counts as zeros.
pub fn average_gradients(
    world: &Communicator,
    module: &impl Module,
    gradients: &mut GradientsParams,
) -> Result<()> {
    let mut average = Average { world, gradients, outcome: Ok(()) };
    module.visit(&mut average);
    average.outcome
}

/// Gives each parameter the values that it has on `root`.
pub fn broadcast_parameters<M: Module>(world: &Communicator, module: M, root: usize) -> Result<M> {
    let mut broadcast = Broadcast { world, root, outcome: Ok(()) };
    let module = module.map(&mut broadcast);
    broadcast.outcome.map(|()| module)
}

struct Average<'a> {
    world: &'a Communicator,
    gradients: &'a mut GradientsParams,
    outcome: Result<()>,
}

impl ModuleVisitor for Average<'_> {
    fn visit_float<const D: usize>(&mut self, parameter: &Param<Tensor<D>>) {
        if self.outcome.is_err() || !parameter.is_require_grad() {
            return;
        }
        let own = self.gradients.remove(parameter.id).unwrap_or_else(|| parameter.val().inner().zeros_like());
        self.outcome = on_host(own, |values| self.world.on(&Host).all_reduce(values, ReduceOp::Avg))
            .map(|average| self.gradients.register(parameter.id, average));
    }
}

struct Broadcast<'a> {
    world: &'a Communicator,
    root: usize,
    outcome: Result<()>,
}

impl ModuleMapper for Broadcast<'_> {
    fn map_float<const D: usize>(&mut self, parameter: Param<Tensor<D>>) -> Param<Tensor<D>> {
        if self.outcome.is_err() {
            return parameter;
        }
        let broadcast = |values: &mut [f32]| self.world.on(&Host).broadcast(values, self.root);
        parameter.map(|own| match on_host(own.clone(), broadcast) {
            Ok(received) => received.set_require_grad(own.is_require_grad()),
            Err(error) => {
                self.outcome = Err(error);
                own
            }
        })
    }
}

/// Makes `call` on the tensor's values in host memory, and puts the result on the tensor's device.
fn on_host<const D: usize>(
    tensor: Tensor<D>,
    call: impl FnOnce(&mut [f32]) -> allfold::Result<CollectiveStats>,
) -> Result<Tensor<D>> {
    let device = tensor.device();
    let mut data = tensor.try_into_data()?;
    call(data.as_mut_slice()?)?;
    Ok(Tensor::from_data(data, &device))
}
