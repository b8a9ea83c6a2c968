//! The device's queue, driven as the executor drives it.

use allfold::{
    DType, ErrorKind, RankDevice, ReduceOp,
    device::{Area, Bindings, Combine, Operand, Operands, Queue, Result, Span},
};
use allfold_tests::TypedDevice;

use crate::{GPU, assert_refused};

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
