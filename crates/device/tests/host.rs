//! The host device through its public API: users' kernels, `bool`, and wrong requests.

use allfold_device::{
    Area, Bindings, Combine, DType, DeviceErrorKind, Element, ElementType, Host, HostKernel, HostQueue,
    Operand, Operands, PlainData, Queue, RankDevice, ReduceOp, Result, Span,
};
use bytemuck::{Pod, Zeroable};
use half::f16;

const SCRATCH_BYTES: usize = 64;

fn begin<'a, T: Element>(output: &'a mut [T], combine: Combine<'a, HostKernel<T>>) -> HostQueue<'a> {
    let mut bindings = Bindings::new(T::TYPE, None, [output]);
    bindings.scratch_bytes = SCRATCH_BYTES;
    bindings.combine = Some(combine);
    Host.begin(bindings).unwrap()
}

fn output(offset: usize, len: usize) -> Span {
    Span { area: Area::Output(0), offset, len }
}

fn reduce(queue: &mut HostQueue<'_>, to: Span, operands: &[Operand<'_>]) -> Result<()> {
    queue.reduce(to, Operands::new(operands.len(), &|index| operands[index]), None)
}

#[track_caller]
fn assert_invalid<T>(result: Result<T>, words: &str) {
    let error = result.err().expect("the request is refused");
    assert_eq!(error.kind(), DeviceErrorKind::InvalidArgument);
    assert!(error.to_string().contains(words), "{error}");
}

#[test]
fn allocation_gives_zeros_or_an_error() {
    assert_eq!(RankDevice::<f32>::allocate(&Host, 3).unwrap(), [0.0; 3]);
    for len in [usize::MAX, isize::MAX as usize / 8] {
        assert_eq!(RankDevice::<u64>::allocate(&Host, len).unwrap_err().kind(), DeviceErrorKind::Failed);
    }
    let mut bindings = Bindings::<[u8], _>::new(u8::TYPE, None, []);
    bindings.scratch_bytes = usize::MAX;
    assert_eq!(Host.begin(bindings).err().unwrap().kind(), DeviceErrorKind::Failed);
}

#[test]
fn scratch_is_reused_and_never_shared() {
    let scratch = Span { area: Area::Scratch, offset: 0, len: 2 };
    let mut first = begin::<u8>(&mut [], Combine::Op(ReduceOp::Sum));
    first.copy(scratch, Operand::Remote(&[7, 9])).unwrap();
    let address = first.memory(scratch).unwrap().as_ptr();
    let second = begin::<u8>(&mut [], Combine::Op(ReduceOp::Sum));
    assert_ne!(second.memory(scratch).unwrap().as_ptr(), address);

    drop(first);
    let third = begin::<u8>(&mut [], Combine::Op(ReduceOp::Sum));
    assert_eq!(third.memory(scratch).unwrap().as_ptr(), address);
    assert_eq!(third.memory(scratch).unwrap(), [7, 9]);
}

#[test]
fn no_byte_becomes_an_invalid_bool() {
    let junk = Operand::Remote(&[0, 1, 2, 255]);
    let scratch = Span { area: Area::Scratch, offset: 0, len: 4 };
    begin::<u8>(&mut [], Combine::Op(ReduceOp::Sum)).copy(scratch, junk).unwrap();

    let and = HostKernel::new(|all: &mut [bool], next: &[bool]| {
        all.iter_mut().zip(next).for_each(|(all, next)| *all &= *next);
    });
    for combine in [Combine::Op(ReduceOp::Band), Combine::Kernel(&and)] {
        let mut flags = [false; 16];
        let mut queue = begin(&mut flags, combine);
        queue.copy(output(0, 4), junk).unwrap();
        queue.copy(output(4, 4), Operand::Local(scratch)).unwrap();
        reduce(&mut queue, output(8, 4), &[junk, Operand::Remote(&[4; 4])]).unwrap();
        reduce(&mut queue, output(12, 4), &[Operand::Local(scratch), junk, junk]).unwrap();
        assert_eq!(queue.memory(output(0, 16)).unwrap(), [0, 1, 1, 1].repeat(4));
    }
}

#[test]
fn only_bytes_take_another_type() {
    let mut flags = [false; 4];
    assert_invalid(Host.begin(Bindings::new(u8::TYPE, None, [&mut flags[..]])), "bool cannot be used as u8");
    assert_invalid(Host.begin(Bindings::<[u8], _>::new(ElementType::Plain(0), None, [])), "one byte");
    let mut bindings = Bindings::<[u8], _>::new(DType::F32.into(), None, []);
    bindings.combine = Some(Combine::Op(ReduceOp::Bxor));
    assert_invalid(Host.begin(bindings), "bxor needs an integer type");
}

#[test]
fn wrong_requests_are_errors_that_change_nothing() {
    let mut values = [1_i32, 2, 3, 4];
    let mut queue = begin(&mut values, Combine::Op(ReduceOp::Sum));
    let (to, remote) = (output(4, 8), Operand::Remote(&[9; 8]));
    for area in [Area::Input, Area::Output(1), Area::Output(usize::MAX)] {
        assert_invalid(queue.copy(Span { area, ..to }, remote), "not within");
        assert_invalid(queue.copy(to, Operand::Local(Span { area, ..to })), "outside");
    }
    for offset in [12, 20, usize::MAX] {
        assert_invalid(queue.copy(output(offset, 8), remote), "not within");
        assert_invalid(queue.copy(to, Operand::Local(output(offset, 8))), "outside");
        assert_eq!(queue.memory(output(offset, 8)), None);
    }
    for overlapping in [output(0, 8), output(8, 8)].map(Operand::Local) {
        assert_invalid(reduce(&mut queue, to, &[remote, overlapping]), "overlaps");
        assert_invalid(reduce(&mut queue, to, &[remote, remote, overlapping]), "overlaps");
    }
    assert_invalid(reduce(&mut queue, to, &[remote, Operand::Remote(&[9; 4])]), "4 bytes do not match");
    assert_invalid(reduce(&mut queue, to, &[remote]), "two operands");
    assert_invalid(reduce(&mut queue, output(0, 3), &[Operand::Remote(&[9; 3]); 2]), "whole elements");
    let get = |_| remote;
    let operands = Operands::new(2, &get);
    assert_invalid(queue.reduce(to, operands, Some(2.0)), "cannot divide i32");
    assert_invalid(queue.reduce_and_forward(to, operands, None, &mut [0; 4]), "4 bytes do not match");
    assert_invalid(queue.scale(to, to, Some(2.0)), "cannot scale i32");
    drop(queue);
    assert_eq!(values, [1, 2, 3, 4]);
}

#[test]
fn scaling_takes_the_bound_factor() {
    let mut values = [1.0, -3.0].map(f16::from_f32);
    let factor = [f16::from_f32(0.5)];
    let mut bindings = Bindings::new(f16::TYPE, None, [&mut values[..]]);
    bindings.factor = Some(&factor);
    Host.begin(bindings).unwrap().scale(output(0, 4), output(0, 4), None).unwrap();
    assert_eq!(values, [0.5, -1.5].map(f16::from_f32));

    let mut without_factor = begin(&mut values, Combine::Op(ReduceOp::Sum));
    assert_invalid(without_factor.scale(output(0, 4), output(0, 4), None), "must be one f16");
}

/// Over-aligned, and of a size that does not divide a tile.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C, align(128))]
struct Digits([u64; 48]);

impl PlainData for Digits {}

#[test]
fn a_kernel_folds_aligned_elements_in_order_wherever_the_destination_is() {
    let append = HostKernel::new(|accumulated: &mut [Digits], next: &[Digits]| {
        assert!(accumulated.as_ptr().is_aligned() && next.as_ptr().is_aligned());
        for (number, digit) in accumulated.iter_mut().zip(next) {
            *number = Digits([number.0[0] * 1000 + digit.0[47]; 48]);
        }
    });
    let operand = |first: u64| (first..first + 50).map(|value| Digits([value; 48])).collect::<Vec<_>>();
    let operands = [operand(100), operand(200), operand(300)];
    let misaligned = operands.each_ref().map(|digits| [&[0], bytemuck::cast_slice::<_, u8>(digits)].concat());
    let expected: Vec<_> = (0..50).map(|index| Digits([100_200_300 + index * 1_001_001; 48])).collect();

    for (destination, mut values) in operands.into_iter().enumerate() {
        let to = output(0, size_of_val(&values[..]));
        let mut slot = vec![0; to.len];
        let get = |index: usize| match index == destination {
            true => Operand::Local(to),
            false => Operand::Remote(&misaligned[index][1..]),
        };
        let mut queue = begin(&mut values, Combine::Kernel(&append));
        queue.reduce_and_forward(to, Operands::new(3, &get), None, &mut slot).unwrap();
        drop(queue);
        assert_eq!(values, expected);
        assert_eq!(slot, bytemuck::cast_slice::<_, u8>(&expected));
    }
}

#[test]
fn a_panic_in_a_kernel_is_an_error() {
    let broken = HostKernel::new(|_: &mut [u8], next: &[u8]| panic!("no split for {}", next[0]));
    let mut values = [1];
    let mut queue = begin(&mut values, Combine::Kernel(&broken));
    let error = reduce(&mut queue, output(0, 1), &[Operand::Remote(&[5]); 2]).unwrap_err();
    assert_eq!(error.kind(), DeviceErrorKind::Failed);
    assert_eq!(error.to_string(), "the reduction kernel panicked: no split for 5");
}
