//! Tests that run at every instruction set of this processor. Those that need only the public API
//! are in the crate's `tests` folder.

mod against_reference;
mod encodings;
mod numbers;
mod reference;

use super::{HostQueue, kernels::Level};
use crate::{Area, Bindings, Combine, DType, Operand, Operands, Queue, ReduceOp, Span};

/// Fills the bytes around a destination, which must stay as they are.
const GUARD: u8 = 0xa5;

/// Where a test puts an operand.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Place {
    Remote,
    Input,
    Scratch,
    OtherOutput,
    BeforeDestination,
    AfterDestination,
    Destination,
}

/// One reduction of bytes, with every operand at an odd place if `skew` is odd.
#[derive(Clone, Copy, Debug)]
struct Reduction {
    dtype: DType,
    op: ReduceOp,
    divisor: Option<f64>,
    forward: bool,
    skew: usize,
}

impl Reduction {
    fn new(dtype: DType, op: ReduceOp) -> Self {
        Self { dtype, op, divisor: None, forward: false, skew: 0 }
    }

    /// The result. All operands at [`Place::Destination`] must be equal.
    fn run(self, level: Level, operands: &[(Place, Vec<u8>)]) -> Vec<u8> {
        let (len, count) = (operands[0].1.len(), operands.len());
        let span = |area, block| Span { area, offset: self.skew + block * len, len };
        let to = span(Area::Output(1), count);
        let mut buffers = [(); 4].map(|()| vec![GUARD; self.skew + (2 * count + 1) * len]);
        let mut spans = Vec::new();
        for (index, (place, bytes)) in operands.iter().enumerate() {
            let (buffer, span) = match place {
                Place::Remote | Place::Scratch => (0, span(Area::Scratch, index)),
                Place::Input => (1, span(Area::Input, index)),
                Place::OtherOutput => (2, span(Area::Output(0), index)),
                Place::BeforeDestination => (3, span(to.area, index)),
                Place::AfterDestination => (3, span(to.area, count + 1 + index)),
                Place::Destination => (3, to),
            };
            buffers[buffer][span.offset..][..len].copy_from_slice(bytes);
            spans.push(span);
        }
        let mut expected_buffers = buffers.clone();

        let [link, input, other, output] = &mut buffers;
        let remote = |index: usize| Operand::Remote(&link[spans[index].offset..][..len]);
        let mut bindings = Bindings::new(self.dtype.into(), Some(&input[..]), [&mut other[..], output]);
        bindings.scratch_bytes = link.len();
        bindings.combine = Some(Combine::Op(self.op));
        let mut queue = HostQueue::new(bindings, level).unwrap();
        for index in (0..count).filter(|index| operands[*index].0 == Place::Scratch) {
            queue.copy(spans[index], remote(index)).unwrap();
        }
        let get = |index: usize| match operands[index].0 {
            Place::Remote => remote(index),
            _ => Operand::Local(spans[index]),
        };
        if self.forward {
            let slot = &mut vec![GUARD; self.skew + len][self.skew..];
            queue.reduce_and_forward(to, Operands::new(count, &get), self.divisor, slot).unwrap();
            assert!(queue.memory(to).unwrap() == slot, "the slot differs from the destination");
        } else {
            queue.reduce(to, Operands::new(count, &get), self.divisor).unwrap();
        }
        let result = queue.memory(to).unwrap().to_vec();
        drop(queue);

        expected_buffers[3][to.offset..][..len].copy_from_slice(&result);
        assert!(buffers == expected_buffers, "bytes outside the destination changed");
        result
    }
}

/// `from × factor`, in place or not, with `from` at an odd address.
fn scale(level: Level, dtype: DType, from: &[u8], factor: f64, in_place: bool) -> Vec<u8> {
    let input = [&[GUARD], from].concat();
    let mut output = if in_place { input.clone() } else { vec![GUARD; input.len()] };
    let to = Span { area: Area::Output(0), offset: 1, len: from.len() };
    let from = if in_place { to } else { Span { area: Area::Input, ..to } };
    let bindings = Bindings::new(dtype.into(), Some(&input[..]), [&mut output[..]]);
    HostQueue::new(bindings, level).unwrap().scale(to, from, Some(factor)).unwrap();
    assert_eq!(output.remove(0), GUARD);
    output
}
