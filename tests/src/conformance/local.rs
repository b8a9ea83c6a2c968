//! The suite's local collectives. Their inputs have any bits, so they test a device's arithmetic too.

use std::borrow::{Borrow, BorrowMut};

use allfold::{
    DType, Element, ElementType, Local, ReduceOp, Reduction, bf16,
    bytemuck::{self, CheckedBitPattern},
    device::LocalCollective,
    f16,
};

use super::numbers;
use crate::{Random, TypedDevice};

/// Exact in every float type, but its products are not.
const FACTOR: f64 = -0.75;

macro_rules! every_type {
    ($($type:ty),*) => {
        /// A [`TypedDevice`] for each built-in type.
        pub trait EveryType: $(TypedDevice<$type> +)* Sized {}
        impl<D: $(TypedDevice<$type> +)* Sized> EveryType for D {}

        /// Checks each local collective and operation on each of `types`, and returns how many calls
        /// that was. Each of `devices`, which may repeat, holds one buffer of `len` elements.
        pub fn check_local<D: EveryType>(devices: &[&D], types: &[DType], len: usize) -> Result<usize, String> {
            let mut calls = 0;
            $(for &dtype in types.iter().filter(|&&dtype| ElementType::from(dtype) == <$type>::TYPE) {
                calls += check_type::<$type, D>(devices, dtype, len)?;
            })*
            Ok(calls)
        }
    };
}

every_type!(i8, i16, i32, i64, u8, u16, u32, u64, f16, bf16, f32, f64, bool);

#[derive(Clone, Copy, Debug)]
struct Call {
    collective: LocalCollective,
    dtype: DType,
    op: ReduceOp,
    root: usize,
}

fn check_type<T, D>(devices: &[&D], dtype: DType, len: usize) -> Result<usize, String>
where
    T: Element + CheckedBitPattern,
    D: TypedDevice<T>,
{
    let mut random = Random::new(&[dtype as u64, devices.len() as u64, len as u64]);
    let mut calls = vec![(LocalCollective::Broadcast, ReduceOp::Sum)];
    for &op in ReduceOp::ALL.iter().filter(|&&op| numbers::is_defined(op, dtype)) {
        calls.extend([(LocalCollective::AllReduce, op), (LocalCollective::Reduce, op)]);
    }
    for &(collective, op) in &calls {
        let root = if collective == LocalCollective::AllReduce { 0 } else { random.below(devices.len()) };
        let call = Call { collective, dtype, op, root };
        let rows: Vec<_> = (0..len).map(|_| shares(dtype, devices.len(), &mut random)).collect();
        let inputs = (0..devices.len()).map(|index| rows.iter().map(|row| row[index]).collect());
        run(devices, call, inputs)
            .and_then(|outputs| verify(call, &rows, &outputs))
            .map_err(|fault| format!("{fault}, in {call:?} on {} buffers of {len}", devices.len()))?;
    }
    Ok(calls.len())
}

/// The bytes of each buffer after `call`.
fn run<T, D>(
    devices: &[&D],
    call: Call,
    inputs: impl Iterator<Item = Vec<u64>>,
) -> Result<Vec<Vec<u8>>, String>
where
    T: Element + CheckedBitPattern,
    D: TypedDevice<T>,
{
    let put = |device: &D, bits: Vec<u64>| {
        let bytes = numbers::to_bytes(call.dtype, bits);
        let elements = bytes.chunks(size_of::<T>()).map(bytemuck::checked::pod_read_unaligned);
        device.put(&elements.collect::<Vec<T>>())
    };
    let mut buffers: Vec<D::Owned> =
        devices.iter().zip(inputs).map(|(device, bits)| put(device, bits)).collect();
    let factor;
    let reduction: Reduction<T, D> = match (call.op, call.collective) {
        (ReduceOp::PremulSum(_), LocalCollective::Reduce) => {
            factor = put(devices[call.root], vec![numbers::from_float(call.dtype, FACTOR)]);
            Reduction::premul_sum(Borrow::<D::Buffer>::borrow(&factor))
        }
        (ReduceOp::PremulSum(_), _) => ReduceOp::PremulSum(FACTOR).into(),
        (op, _) => op.into(),
    };
    let lent = buffers.iter_mut().map(BorrowMut::<D::Buffer>::borrow_mut);
    let mut local = Local::<T, D>::new(devices.iter().copied().zip(lent));
    match call.collective {
        LocalCollective::AllReduce => local.all_reduce(reduction),
        LocalCollective::Reduce => local.reduce(reduction, call.root),
        LocalCollective::Broadcast => local.broadcast(call.root),
    }
    .map_err(|error| format!("the call failed with {error:?}"))?;
    let get =
        |(device, buffer): (&&D, &D::Owned)| bytemuck::cast_slice(&device.get(buffer.borrow())).to_vec();
    Ok(devices.iter().zip(&buffers).map(get).collect())
}

fn verify(call: Call, rows: &[Vec<u64>], outputs: &[Vec<u8>]) -> Result<(), String> {
    let size = call.dtype.size();
    for (position, row) in rows.iter().enumerate() {
        let result = match call.collective {
            LocalCollective::Broadcast => row[call.root],
            _ => reference(call, row) & mask(call.dtype),
        };
        for (index, output) in outputs.iter().enumerate() {
            let stays = call.collective == LocalCollective::Reduce && index != call.root;
            let expected = if stays { row[index] } else { result };
            let ours = numbers::from_bytes(&output[position * size..][..size]);
            if ours != expected {
                return Err(format!(
                    "element {position} of buffer {index} is {ours:#x}, not {expected:#x}, from {row:#x?}"
                ));
            }
        }
    }
    Ok(())
}

fn reference(Call { dtype, op, .. }: Call, shares: &[u64]) -> u64 {
    let bits = match (op, shares) {
        (ReduceOp::PremulSum(_), _) => {
            let wide = if dtype == DType::F64 { DType::F64 } else { DType::F32 };
            let widen = |&bits| numbers::from_float(wide, numbers::to_float(dtype, bits));
            let sum = numbers::reduce(wide, ReduceOp::Sum, shares.iter().map(widen));
            numbers::from_float(dtype, numbers::to_float(wide, sum) * FACTOR)
        }
        (_, &[only]) => return only,
        _ => numbers::reduce(dtype, op, shares.iter().copied()),
    };
    let is_nan = dtype.is_float() && numbers::to_float(dtype, bits).is_nan();
    if is_nan { numbers::from_float(dtype, f64::NAN) } else { bits }
}

fn mask(dtype: DType) -> u64 {
    if dtype == DType::Bool { 1 } else { u64::MAX >> (64 - 8 * dtype.size()) }
}

/// Each buffer's element at one position. As floats they often cancel, tie, overflow or go subnormal.
fn shares(dtype: DType, count: usize, random: &mut Random) -> Vec<u64> {
    let (mask, width) = (mask(dtype), 8 * dtype.size());
    let sign = 1 << (width - 1);
    let [one, infinity] = [1.0, f64::INFINITY].map(|number| numbers::from_float(dtype, number));
    let (anywhere, spread) = (random.bits(), mask >> random.below(width));
    let centre = random.pick(&[0, one, one, infinity - 1, anywhere, anywhere]);
    let mut share = || match random.below(16) {
        _ if !dtype.is_float() => random.bits(),
        0 => random.pick(&[0, 1, one, infinity - 1, infinity, infinity + 1]) | (random.bits() & sign),
        1 => random.bits(),
        _ => centre ^ (random.bits() & (spread | sign)),
    };
    (0..count).map(|_| share() & mask).collect()
}
