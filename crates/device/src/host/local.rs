//! Collectives over several host buffers of one process.

use half::{bf16, f16};

use super::{Host, HostQueue, builtin::tiles, invalid};
use crate::{
    Area, Bindings, DType, Element, ElementType, Factor, LocalCall, LocalCollective, LocalDevice, Operand,
    Operands, Queue, RankDevice, Result, Span,
};

/// A result this long is still in the cache when it is copied to the other buffers.
const TILE_BYTES: usize = 32 << 10;

impl<T: Element> LocalDevice<T> for Host {
    fn run_local(call: LocalCall<'_, T, Self>) -> Result<()> {
        let LocalCall { collective, buffers, root, combine, divisor, factor, .. } = call;
        let (count, bytes) = (buffers.len(), size_of_val(&*buffers[root].1));
        let mut bindings = Bindings::new(T::TYPE, None, buffers.into_iter().map(|(_, buffer)| buffer));
        bindings.combine = combine;
        let factor = factor.map(|factor| match factor {
            Factor::Number(number) => Ok(number),
            Factor::Buffer(buffer) => number_in(T::TYPE, bytemuck::cast_slice(buffer)),
        });
        let (factor, mut queue) = (factor.transpose()?, Host.begin(bindings)?);

        for tile in tiles(bytes, TILE_BYTES.next_multiple_of(size_of::<T>())) {
            let span = |index| Span { area: Area::Output(index), offset: tile.start, len: tile.len() };
            let operand = |index| Operand::Local(span(index));
            match (T::TYPE, factor) {
                _ if collective == LocalCollective::Broadcast => {}
                (ElementType::Builtin(dtype @ (DType::F16 | DType::Bf16)), Some(factor)) => {
                    scaled_sum_of_halves(&mut queue, dtype, span(root), (0..count).map(span), factor as f32)?;
                }
                _ => {
                    if count > 1 {
                        queue.reduce(span(root), Operands::new(count, &operand), divisor)?;
                    }
                    if factor.is_some() {
                        queue.scale(span(root), span(root), factor)?;
                    }
                }
            }
            if collective != LocalCollective::Reduce {
                (0..count).try_for_each(|index| queue.copy(span(index), operand(root)))?;
            }
        }
        Ok(())
    }
}

fn number_in(element: ElementType, bytes: &[u8]) -> Result<f64> {
    let number = match element {
        ElementType::Builtin(DType::F16) => {
            bytemuck::try_pod_read_unaligned::<f16>(bytes).map(f64::from).ok()
        }
        ElementType::Builtin(DType::Bf16) => {
            bytemuck::try_pod_read_unaligned::<bf16>(bytes).map(f64::from).ok()
        }
        ElementType::Builtin(DType::F32) => {
            bytemuck::try_pod_read_unaligned::<f32>(bytes).map(f64::from).ok()
        }
        _ => bytemuck::try_pod_read_unaligned(bytes).ok(),
    };
    number.ok_or_else(|| invalid(format_args!("the factor must be one {element}")))
}

/// The queue would round the sum before it scales it, and an `f16` sum could overflow there.
fn scaled_sum_of_halves(
    queue: &mut HostQueue<'_>,
    dtype: DType,
    to: Span,
    operands: impl Iterator<Item = Span>,
    factor: f32,
) -> Result<()> {
    let is_f16 = dtype == DType::F16;
    // Adding to -0 changes no number.
    let mut sums = vec![-0.0f32; to.len / 2];
    for operand in operands {
        let (halves, _) = queue.memory(operand).unwrap_or_default().as_chunks();
        for (sum, &half) in sums.iter_mut().zip(halves) {
            *sum +=
                if is_f16 { f16::from_ne_bytes(half).to_f32() } else { bf16::from_ne_bytes(half).to_f32() };
        }
    }
    let products = sums.iter().map(|sum| sum * factor).map(|product| match (is_f16, product.is_nan()) {
        (true, true) => f16::NAN.to_bits(),
        (true, false) => f16::from_f32(product).to_bits(),
        (false, true) => bf16::NAN.to_bits(),
        (false, false) => bf16::from_f32(product).to_bits(),
    });
    queue.copy(to, Operand::Remote(bytemuck::cast_slice(&products.collect::<Vec<_>>())))
}
