//! One call's work on the host: checks each request, and hands it to a kernel.

use half::{bf16, f16};
use smallvec::SmallVec;

use super::{
    areas::{Areas, wrong_length},
    builtin, cast,
    custom::{HostKernel, UntypedKernel},
    invalid,
    kernels::{Kernels, Level, Pass, stream_bytes},
    scratch::Scratch,
};
use crate::{
    Area, Bindings, Combine, DType, Element, ElementType, Operand, Operands, Queue, ReduceOp, Result, Span,
};

/// An output this large has left the cache before it is read again.
const UNCACHED_BYTES: usize = 8 << 20;

/// The work of one call on [`Host`](super::Host), all of it done at once.
///
/// A span outside its buffer, or an operand that overlaps part of its destination, is an error.
pub struct HostQueue<'a> {
    pub(super) areas: Areas<'a>,
    pub(super) element: ElementType,
    pub(super) reducer: Option<Reducer<'a>>,
    factor: Option<&'a [u8]>,
    level: Level,
}

#[derive(Clone, Copy)]
pub(super) enum Reducer<'a> {
    Builtin(&'static Kernels),
    /// A sum that stays within `f16`'s range, even where it is not asked to divide.
    F16Average(&'static Kernels),
    Custom(&'a UntypedKernel),
}

impl<'a> HostQueue<'a> {
    #[inline(always)]
    #[allow(unsafe_code)]
    pub(super) fn new<T: Element>(
        mut bindings: Bindings<'a, [T], HostKernel<T>>,
        level: Level,
    ) -> Result<Self> {
        let element = bindings.element;
        if !T::can_be_read_as(element) {
            return Err(invalid(format_args!("a buffer of {} cannot be used as {element}", T::TYPE)));
        }
        if element.size() == 0 {
            return Err(invalid(format_args!("an element must have at least one byte")));
        }
        let reducer = match bindings.combine {
            None => None,
            Some(Combine::Op(op)) => Some(Reducer::builtin(level, element, op)?),
            Some(Combine::Kernel(kernel)) => Some(Reducer::Custom(&kernel.untyped)),
        };
        let scratch = Scratch::new(bindings.scratch_bytes, 1)?;
        // SAFETY: if `T` is `bool` then so is `element`, checked above. Every write to an output is
        // then by `copy_valid` or by a `bool` kernel, and those write only 0 and 1.
        let bytes = |output: &mut &'a mut [T]| unsafe { cast::bytes_mut(std::mem::take(output)) };
        let outputs = match &mut *bindings.outputs {
            // The usual case, spared the general loop.
            [only] => SmallVec::from_buf([bytes(only)]),
            outputs => outputs.iter_mut().map(bytes).collect(),
        };
        let input = bindings.input.map_or(&[][..], bytemuck::cast_slice);
        let areas = Areas { input, outputs, scratch };
        Ok(Self { areas, element, reducer, factor: bindings.factor.map(bytemuck::cast_slice), level })
    }

    fn fold(
        &mut self,
        to: Span,
        operands: Operands<'_>,
        mut divisor: Option<f64>,
        slot: Option<&mut [u8]>,
    ) -> Result<()> {
        self.check_whole_elements(to)?;
        if divisor.is_some() {
            self.float_type("divide")?;
        }
        let mut each = operands.iter();
        let count = each.len();
        if count < 2 {
            return Err(invalid(format_args!("a reduction needs two operands or more, not {count}")));
        }
        let (to, sources) = self.areas.split(to)?;
        let kernels = match self.reducer {
            Some(Reducer::Builtin(kernels)) => kernels,
            Some(Reducer::F16Average(kernels)) => {
                divisor = divisor.or(Some(1.0));
                kernels
            }
            Some(Reducer::Custom(kernel)) if divisor.is_none() => {
                return kernel.fold(self.element, to, &sources, operands, slot);
            }
            Some(Reducer::Custom(_)) => return Err(invalid(format_args!("a kernel cannot divide"))),
            None => return Err(invalid(format_args!("the call was begun with no reduction"))),
        };
        if count == 2
            && let (Some(left), Some(right)) = (each.next(), each.next())
        {
            let (left, right) = (sources.get(left)?, sources.get(right)?);
            kernels.pair.run(&mut Pass { to, left, right, divisor, slot });
            return Ok(());
        }
        builtin::fold(kernels, to, &sources, operands, divisor, slot)
    }

    #[inline(always)]
    pub(super) fn copy_with(&mut self, to: Span, from: Operand<'_>, streams: bool) -> Result<()> {
        let (to, sources) = self.areas.split(to)?;
        match sources.get(from)? {
            Some(from) if streams && self.element != cast::BOOL => stream_bytes(to, from),
            Some(from) => cast::copy_valid(self.element, to, from),
            None => {}
        }
        Ok(())
    }

    /// Whether `to` is in a large output, and is not there to be reduced or has just been sent.
    #[inline]
    fn is_uncached(&self, to: Span) -> bool {
        let Area::Output(index) = to.area else { return false };
        self.reducer.is_none() && self.areas.outputs.get(index).is_some_and(|all| all.len() >= UNCACHED_BYTES)
    }

    #[inline]
    fn check_whole_elements(&self, span: Span) -> Result<()> {
        let whole = match self.element {
            // A mask, because a division would be a good part of a short reduction's time.
            ElementType::Builtin(dtype) => span.len & (dtype.size() - 1) == 0,
            ElementType::Plain(size) => span.len.is_multiple_of(size),
        };
        if whole {
            Ok(())
        } else {
            Err(invalid(format_args!("{} bytes are not whole elements of {}", span.len, self.element)))
        }
    }

    fn float_type(&self, verb: &str) -> Result<DType> {
        match self.element {
            ElementType::Builtin(dtype) if dtype.is_float() => Ok(dtype),
            element => Err(invalid(format_args!("cannot {verb} {element}, which is not a float type"))),
        }
    }

    fn bound_factor(&self, dtype: DType) -> Result<f64> {
        let bytes = self.factor.filter(|bytes| bytes.len() == dtype.size());
        let bytes = bytes.ok_or_else(|| invalid(format_args!("the factor must be one {dtype}")))?;
        Ok(match dtype {
            DType::F16 => bytemuck::pod_read_unaligned::<f16>(bytes).into(),
            DType::Bf16 => bytemuck::pod_read_unaligned::<bf16>(bytes).into(),
            DType::F32 => bytemuck::pod_read_unaligned::<f32>(bytes).into(),
            _ => bytemuck::pod_read_unaligned(bytes),
        })
    }
}

impl Reducer<'_> {
    #[inline(always)]
    fn builtin(level: Level, element: ElementType, op: ReduceOp) -> Result<Self> {
        op.check(element)?;
        let ElementType::Builtin(dtype) = element else { unreachable!("`check` refuses plain data") };
        let kernels = level.kernels(dtype, op);
        Ok(match (dtype, op) {
            (DType::F16, ReduceOp::Avg) => Self::F16Average(kernels),
            _ => Self::Builtin(kernels),
        })
    }
}

impl Queue for HostQueue<'_> {
    fn copy(&mut self, to: Span, from: Operand<'_>) -> Result<()> {
        self.copy_with(to, from, self.is_uncached(to))
    }

    #[inline]
    fn reduce(&mut self, to: Span, operands: Operands<'_>, divisor: Option<f64>) -> Result<()> {
        self.fold(to, operands, divisor, None)
    }

    fn scale(&mut self, to: Span, from: Span, factor: Option<f64>) -> Result<()> {
        self.check_whole_elements(to)?;
        let dtype = self.float_type("scale")?;
        let factor = factor.map_or_else(|| self.bound_factor(dtype), Ok)?;
        let product = self.level.kernels(dtype, ReduceOp::Prod);
        let (to, sources) = self.areas.split(to)?;
        let from = sources.get(Operand::Local(from))?;
        match dtype {
            DType::F64 => builtin::scale(product, to, from, factor),
            _ => builtin::scale(product, to, from, factor as f32),
        }
        Ok(())
    }

    /// `None` only for a span outside the call's buffers.
    #[inline]
    fn memory(&self, span: Span) -> Option<&[u8]> {
        self.areas.get(span)
    }

    #[inline]
    fn reduce_and_forward(
        &mut self,
        to: Span,
        operands: Operands<'_>,
        divisor: Option<f64>,
        slot: &mut [u8],
    ) -> Result<()> {
        if slot.len() != to.len {
            return Err(wrong_length(slot.len(), to.len));
        }
        self.fold(to, operands, divisor, Some(slot))
    }

    #[cfg(target_os = "linux")]
    fn sharing(&mut self) -> Option<&mut dyn crate::Sharing> {
        Some(self)
    }
}
