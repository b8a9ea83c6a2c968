//! How a call combines the ranks' elements.

use std::{borrow::Borrow, sync::Arc};

use allfold_device::{Combine, Element, RankDevice, ReduceOp};
use allfold_runtime::Reducer;

/// A [`ReduceOp`], or a reduction that needs something on the device.
///
/// Calls take anything that converts into one: a `ReduceOp`, or a `Reduction` by value or by
/// reference. A non-blocking call needs one that owns its kernel or its factor.
///
/// ```
/// use allfold::{Communicator, Host, HostKernel, Reduction};
///
/// let gcd = |mut a: u32, mut b: u32| {
///     while b != 0 {
///         (a, b) = (b, a % b);
///     }
///     a
/// };
/// let common_divisor = Reduction::kernel(HostKernel::new(move |so_far: &mut [u32], next: &[u32]| {
///     so_far.iter_mut().zip(next).for_each(|(a, b)| *a = gcd(*a, *b));
/// }));
/// let mut periods = [12, 18];
/// Communicator::from_env()?.on(&Host).all_reduce(&mut periods, &common_divisor)?;
/// # Ok::<(), allfold::Error>(())
/// ```
pub struct Reduction<'a, T: Element, D: RankDevice<T>>(Kind<'a, D::Buffer, D::Kernel>);

enum Kind<'a, B: ?Sized, K> {
    Op(ReduceOp),
    Factor(Arc<dyn Borrow<B> + Send + Sync + 'a>),
    Kernel(Arc<dyn Borrow<K> + Send + Sync + 'a>),
}

impl<'a, T: Element, D: RankDevice<T>> Reduction<'a, T, D> {
    /// Your own reduction. It must be associative and commutative, unless the call is
    /// reproducible: then it is applied from left to right in rank order.
    pub fn kernel(kernel: impl Borrow<D::Kernel> + Send + Sync + 'a) -> Self {
        Self(Kind::Kernel(Arc::new(kernel)))
    }

    /// [`ReduceOp::PremulSum`] with its factor in a one-element buffer, read when the call runs.
    pub fn premul_sum(factor: impl Borrow<D::Buffer> + Send + Sync + 'a) -> Self {
        Self(Kind::Factor(Arc::new(factor)))
    }

    /// The built-in operation, unless this is a user's kernel.
    pub(crate) fn op(&self) -> Option<ReduceOp> {
        match self.0 {
            Kind::Op(op) => Some(op),
            Kind::Factor(_) => Some(ReduceOp::PremulSum(1.0)),
            Kind::Kernel(_) => None,
        }
    }

    pub(crate) fn reducer(&self) -> Reducer {
        self.op().map_or(Reducer::KERNEL, Reducer::of)
    }

    pub(crate) fn scalar_factor(&self) -> Option<f64> {
        match self.0 {
            Kind::Op(ReduceOp::PremulSum(factor)) => Some(factor),
            _ => None,
        }
    }

    pub(crate) fn combine(&self) -> Option<Combine<'_, D::Kernel>> {
        match &self.0 {
            Kind::Kernel(kernel) => Some(Combine::Kernel((**kernel).borrow())),
            _ => self.op().map(Combine::Op),
        }
    }

    pub(crate) fn factor(&self) -> Option<&D::Buffer> {
        match &self.0 {
            Kind::Factor(factor) => Some((**factor).borrow()),
            _ => None,
        }
    }
}

impl<T: Element, D: RankDevice<T>> Clone for Reduction<'_, T, D> {
    fn clone(&self) -> Self {
        Self(match &self.0 {
            Kind::Op(op) => Kind::Op(*op),
            Kind::Factor(factor) => Kind::Factor(factor.clone()),
            Kind::Kernel(kernel) => Kind::Kernel(kernel.clone()),
        })
    }
}

impl<T: Element, D: RankDevice<T>> From<ReduceOp> for Reduction<'_, T, D> {
    fn from(op: ReduceOp) -> Self {
        Self(Kind::Op(op))
    }
}

impl<'a, T: Element, D: RankDevice<T>> From<&Reduction<'a, T, D>> for Reduction<'a, T, D> {
    fn from(reduction: &Reduction<'a, T, D>) -> Self {
        reduction.clone()
    }
}
