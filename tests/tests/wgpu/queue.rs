//! The device's queue, driven as the executor drives it.

use allfold::{
    DType, ErrorKind, Host, RankDevice, ReduceOp, Wgpu,
    device::{Area, Bindings, Combine, Operand, Operands, Queue, Result, Span},
};
use allfold_tests::{Random, TypedDevice};

use crate::{GPU, assert_refused, least_limits, own_device};

fn output(offset: usize, len: usize) -> Span {
    Span { area: Area::Output(0), offset, len }
}

fn reduce(queue: &mut dyn Queue, to: Span, operands: &[Operand<'_>]) -> Result<()> {
    queue.reduce(to, Operands::new(operands.len(), &|index| operands[index]), None)
}

#[test]
fn bad_spans_are_refused() {
    let (input, mut values) = (GPU.put(&[0f32; 4]), GPU.put(&[1f32, 2.0, 3.0, 4.0]));
    let mut bindings = Bindings::new(DType::F32.into(), Some(&input), [&mut values]);
    (bindings.combine, bindings.scratch_bytes) = (Some(Combine::Op(ReduceOp::Sum)), 8);
    let mut queue = GPU.begin(bindings).unwrap();
    let refused = |outcome: Result<()>, words| assert_refused(outcome, ErrorKind::InvalidArgument, words);
    let (to, remote) = (output(4, 8), Operand::Remote(&[9; 8]));
    for overlapping in [output(0, 8), output(8, 8)] {
        refused(queue.copy(to, Operand::Local(overlapping)), "overlaps");
        refused(reduce(&mut queue, to, &[remote, Operand::Local(overlapping)]), "overlaps");
        refused(queue.scale(to, overlapping, Some(2.0)), "overlaps");
    }
    let elsewhere = [Area::Output(1), Area::Scratch].map(|area| Span { area, ..to });
    for outside in elsewhere.into_iter().chain([output(12, 8), output(usize::MAX, 8)]) {
        refused(queue.copy(outside, remote), "outside");
        refused(queue.copy(to, Operand::Local(outside)), "outside");
    }
    refused(queue.copy(Span { area: Area::Input, ..to }, remote), "cannot be written");
    refused(reduce(&mut queue, to, &[remote, Operand::Remote(&[9; 4])]), "4 bytes do not match");
    refused(reduce(&mut queue, to, &[remote]), "two operands");
    refused(reduce(&mut queue, output(0, 3), &[Operand::Remote(&[9; 3]); 2]), "whole elements");
    queue.is_finished().unwrap();
    drop(queue);
    assert_eq!(GPU.get(&values), [1.0, 2.0, 3.0, 4.0]);
}

/// Bytes enough for the middle of a step to go by vectors or by a plain copy.
const LONG: usize = 17 << 10;

/// Copies and sums `len` bytes as `dtype`, from `from` in one buffer to `to` in another and in the same.
/// The buffers end with the operand's last word.
fn check_offsets(gpu: &Wgpu, dtype: DType, to: usize, from: usize, len: usize) {
    let mut random = Random::new(&[to as u64, from as u64]);
    let stride = len.next_multiple_of(16) + 32;
    let mut bytes = |len: usize| (0..len).map(|_| random.bits() as u8).collect::<Vec<_>>();
    let (input, mut expected, remote) = (bytes(from + len), bytes(5 * stride + from + len), bytes(len));
    let (on_gpu, mut values) = (gpu.put(&input), gpu.put(&expected));

    let parts = [0, 1, 2, 3, 4].map(|index| output(index * stride + to, len));
    let (apart, beside) = (Span { area: Area::Input, offset: from, len }, output(5 * stride + from, len));
    let operands = [Operand::Local(apart), Operand::Local(beside), Operand::Remote(&remote)];
    let work = |queue: &mut dyn Queue| {
        parts.iter().zip(operands).for_each(|(&to, from)| queue.copy(to, from).unwrap());
        reduce(queue, parts[3], &[Operand::Local(parts[3]), operands[0]]).unwrap();
        reduce(queue, parts[4], &[operands[1], operands[2], operands[2], operands[0], operands[0]]).unwrap();
        queue.is_finished().unwrap();
    };
    let mut bindings = Bindings::new(dtype.into(), Some(&on_gpu), [&mut values]);
    bindings.combine = Some(Combine::Op(ReduceOp::Sum));
    work(&mut gpu.begin(bindings).unwrap());
    let mut bindings = Bindings::new(dtype.into(), Some(&input[..]), [&mut expected[..]]);
    bindings.combine = Some(Combine::Op(ReduceOp::Sum));
    work(&mut Host.begin(bindings).unwrap());
    assert!(gpu.get(&values) == expected, "{len} bytes of {dtype} from byte {from} to byte {to}");
}

#[test]
fn long_steps_have_the_hosts_bits_at_every_offset() {
    for (dtype, step) in [(DType::U8, 1), (DType::F16, 2), (DType::F32, 4), (DType::I64, 4)] {
        for (to, from) in (0..16).step_by(step).flat_map(|to| (0..16).step_by(step).map(move |at| (to, at))) {
            check_offsets(&GPU, dtype, to, from, LONG + (to + 2 * from) / step % 5 * dtype.size());
        }
    }
}

#[test]
fn long_steps_are_cut_to_the_least_limits() {
    let gpu = own_device(least_limits());
    for (to, from) in [(0, 0), (3, 7), (12, 1)] {
        check_offsets(&gpu, DType::U8, to, from, 5 * LONG + 1);
    }
}
