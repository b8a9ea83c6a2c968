//! What only CUDA has to get right. Each check panics if it fails.
//!
//! The tests run them on a stand-in for the driver, and the GPU check runs them on a GPU.
#![allow(unsafe_code)]

use allfold::{
    Communicator, Cuda, CudaBuffer, CudaKernel, CudaPointer, DType, Host, Local, Message, PlainData,
    ReduceOp, Reduction,
    bytemuck::{self, Pod, Zeroable},
    cudarc::driver::{CudaContext, CudaSlice, result},
    f16,
};

use crate::{Random, TestDevice, TypedDevice};

/// Lengths of calls that are staged, and that go from device to device.
const LENS: [usize; 2] = [1001, 70_001];

/// `times` a pattern that differs by position.
pub fn ramp(len: usize, times: usize) -> Vec<u32> {
    (1..=len as u32).map(|at| at.wrapping_mul(times as u32)).collect()
}

/// The sum of each rank's [`ramp`] of its rank plus one.
pub fn sum_of_ramps(len: usize, world: &Communicator) -> Vec<u32> {
    ramp(len, (1..=world.world_size()).sum())
}

/// Gives the device's stream enough work that a call which ignored it would overtake it.
fn keep_busy(cuda: &Cuda) -> CudaSlice<u8> {
    let mut ballast = cuda.stream().alloc_zeros::<u8>(4 << 20).unwrap();
    (0..16).for_each(|_| cuda.stream().memset_zeros(&mut ballast).unwrap());
    ballast
}

/// Views at any byte give the host's bits, and leave their neighbours alone.
pub fn unaligned_views(world: &Communicator, cuda: &Cuda) {
    let (mut shared, mut own) = (Random::new(&[1]), Random::new(&[2, world.rank() as u64]));
    for &dtype in DType::ALL {
        for &op in ReduceOp::ALL.iter().filter(|op| op.check(dtype).is_ok()) {
            let count = if shared.below(16) == 0 { 140_001 / dtype.size() } else { 1 + shared.below(90) };
            let [input, output] = [(); 2].map(|()| own.below(17)).map(|at| at..at + count * dtype.size());
            let mask = if dtype == DType::Bool { 1 } else { u8::MAX };
            let mut bytes =
                |end: usize| -> Vec<u8> { (0..end + 17).map(|_| own.bits() as u8 & mask).collect() };
            let (source, mut expected) = (bytes(input.end), bytes(output.end));
            let (from, mut to) = (cuda.upload(&source), cuda.upload(&expected));

            let (from_view, mut to_view) = (from.slice(input.clone()), to.slice_mut(output.clone()));
            let on = world.on(cuda).as_type(dtype).reproducible(true);
            on.all_reduce_into(Cuda::view(&from_view), Cuda::view_mut(&mut to_view), op).unwrap();
            let on_host = world.on(&Host).as_type(dtype).reproducible(true);
            on_host.all_reduce_into(&source[input.clone()], &mut expected[output.clone()], op).unwrap();
            assert!(cuda.download(&to) == expected, "{op} of {dtype} from {input:?} to {output:?}");
            assert!(cuda.download(&from) == source, "{op} of {dtype} changed its input");
        }
    }
}

/// Passes messages round the ring: one longer than a pool, and more at once than there are pools.
pub fn long_messages(world: &Communicator, cuda: &Cuda) {
    let (rank, size) = (world.rank(), world.world_size());
    let (next, previous) = ((rank + 1) % size, (rank + size - 1) % size);
    for lens in [vec![18_000_001], Vec::from_iter(LENS[1]..LENS[1] + 11)] {
        let sent = Vec::from_iter(lens.iter().map(|&len| cuda.put(&ramp(len, rank + len))));
        let mut received = Vec::from_iter(lens.iter().map(|&len| cuda.put(&vec![0_u32; len])));
        let sends = sent.iter().zip(0..).map(|(buffer, tag)| Message::new(buffer as _, next, tag));
        let receives =
            received.iter_mut().zip(0..).map(|(buffer, tag)| Message::new(buffer as _, previous, tag));
        world.on::<u32, _>(cuda).batch(&Vec::from_iter(sends), &mut Vec::from_iter(receives)).unwrap();
        assert!(received.iter().zip(lens).all(|(buffer, len)| cuda.get(buffer) == ramp(len, previous + len)));
    }
}

/// A call on a bare address comes after the work of a stream that cudarc knows nothing of.
pub fn foreign_memory(world: &Communicator, ordinal: usize) {
    let context = CudaContext::new(ordinal).unwrap();
    let handle = result::stream::create(result::stream::StreamKind::NonBlocking).unwrap();
    // SAFETY: the stream is of this context, and is never destroyed.
    let cuda = Cuda::on_stream(unsafe { context.wrap_borrowed_stream(handle) }).unwrap();
    for len in LENS {
        let (share, mut tensor) = (cuda.put(&ramp(len, world.rank() + 1)), cuda.put(&vec![0_u32; len]));
        let _ballast = keep_busy(&cuda);
        cuda.stream().memcpy_dtod(&share, &mut tensor).unwrap();
        // SAFETY: `tensor` has these elements, and is used only on that stream.
        let mut pointer = unsafe { CudaPointer::<u32>::new(tensor.address(), len) };
        world.on(&cuda).all_reduce(&mut pointer, ReduceOp::Sum).unwrap();
        assert!(cuda.get(&tensor) == sum_of_ramps(len, world));
    }
}

/// A buffer is freed right after a non-blocking call on a side stream, and its memory is used again.
pub fn freed_and_reused(world: &Communicator, cuda: &Cuda) {
    let side = Cuda::on_stream(cuda.stream().context().new_stream().unwrap()).unwrap();
    for (round, len) in LENS.into_iter().cycle().take(8).enumerate() {
        let _ballast = keep_busy(cuda);
        let buffer = cuda.put(&ramp(len, world.rank() + 1));
        let work = world.on(&side).non_blocking().all_reduce(buffer, ReduceOp::Sum);
        if round < 4 {
            assert!(side.get(&work.wait().unwrap().0) == sum_of_ramps(len, world));
        } else {
            drop(work);
        }
        let successors = [(); 3].map(|()| cuda.put(&ramp(len, 77)));
        world.on::<u8, _>(&side).barrier().unwrap();
        assert!(successors.iter().all(|successor| cuda.get(successor) == ramp(len, 77)));
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[bytemuck(crate = "bytemuck")]
#[repr(C)]
struct Best {
    value: f32,
    rank: u32,
    seen: u32,
}

impl PlainData for Best {}

/// Good snippets compile, and faulty ones show the compiler's text.
pub fn snippets_compile(cuda: &Cuda) {
    kernels(cuda);
    let faulty = CudaKernel::<f32>::new(cuda, "\n__device__ T combine(T a, T b) { return a + tpyo; }");
    let text = faulty.unwrap_err().to_string();
    assert!(text.contains("tpyo") && (text.contains("snippet(2)") || text.contains("snippet:2")), "{text}");
    let too_small =
        CudaKernel::<Best>::new(cuda, "typedef int T; __device__ T combine(T a, T) { return a; }");
    assert!(too_small.unwrap_err().to_string().contains("not as large as the Rust type"));
}

fn kernels(cuda: &Cuda) -> (CudaKernel<u32>, CudaKernel<f16>, CudaKernel<Best>) {
    let digits =
        CudaKernel::<u32>::new(cuda, "__device__ T combine(T a, T b) { return 10 * a + b; }").unwrap();
    let magnitude = "__device__ T combine(T a, T b) { return fabsf(a) < fabsf(b) ? b : a; }";
    let magnitude = CudaKernel::<f16>::new(cuda, magnitude).unwrap();
    let best = "struct T { float value; unsigned rank, seen; };
        __device__ T combine(T a, T b) { T c = b.value > a.value ? b : a; c.seen = a.seen + b.seen; return c; }";
    let best = CudaKernel::<Best>::new(cuda, best).unwrap();
    (digits, magnitude, best)
}

/// Snippets reduce built-in types, in rank order too, and a struct.
pub fn snippets_reduce(world: &Communicator, cuda: &Cuda) {
    let (rank, size) = (world.rank(), world.world_size());
    let (digits, magnitude, best) = kernels(cuda);
    for len in LENS {
        let mut numbers = cuda.put(&ramp(len, rank + 1));
        world.on(cuda).reproducible(true).all_reduce(&mut numbers, Reduction::kernel(&digits)).unwrap();
        assert!(cuda.get(&numbers) == ramp(len, (1..=size).fold(0, |a, b| 10 * a + b)));

        // Each position has another winner.
        let strength = |rank: usize, at: usize| ((rank + at) % size) as f32;
        let winner = |at: usize| size - 1 - at % size;
        let signed = |rank, at| f16::from_f32(if rank % 2 == 0 { 1.0 } else { -1.0 } * strength(rank, at));
        let mut halves = cuda.put(&Vec::from_iter((0..len).map(|at| signed(rank, at))));
        world.on(cuda).all_reduce(&mut halves, Reduction::kernel(&magnitude)).unwrap();
        assert!(cuda.get(&halves).into_iter().eq((0..len).map(|at| signed(winner(at), at))));

        let entry = |rank, at, seen| Best { value: strength(rank, at), rank: rank as u32, seen };
        let mut entries = cuda.put(&Vec::from_iter((0..len).map(|at| entry(rank, at, 1))));
        world.on(cuda).all_reduce(&mut entries, Reduction::kernel(&best)).unwrap();
        assert!(cuda.get(&entries).into_iter().eq((0..len).map(|at| entry(winner(at), at, size as u32))));
    }
}

/// Each rank holds one buffer on each of `devices`, which may be on several streams and GPUs.
pub fn several_buffers_a_rank(world: &Communicator, devices: &[Cuda]) {
    let (first, total) = (world.rank() * devices.len(), world.world_size() * devices.len());
    for len in LENS {
        let put =
            |(index, device): (usize, &Cuda)| (keep_busy(device), device.put(&ramp(len, first + index + 1)));
        let (_ballast, mut buffers): (Vec<_>, Vec<_>) = devices.iter().enumerate().map(put).unzip();
        Local::<u32, Cuda>::new(devices.iter().zip(&mut buffers))
            .all_reduce_across(world, ReduceOp::Sum)
            .unwrap();
        for (device, buffer) in devices.iter().zip(&buffers).rev() {
            assert!(device.get(buffer) == ramp(len, (1..=total).sum()));
        }
    }
}
