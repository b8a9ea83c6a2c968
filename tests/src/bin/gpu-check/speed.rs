//! The rows that measure, each against the plainest way to move as many bytes.

use std::{
    borrow::{Borrow, BorrowMut},
    collections::VecDeque,
    time::{Duration, Instant},
};

use allfold::{
    Communicator, DType, Host, Local, RankDevice, ReduceOp,
    device::{Area, Bindings, Combine, Operand, Operands, Queue, Span},
};
use allfold_tests::TypedDevice;

use crate::{
    gloo,
    row::{Direction, Finding, Floats, Gpu, Result, Verdict},
};

/// A staged call moves frames of this size, and has this many on their way to one peer.
const FRAME_BYTES: usize = 128 << 10;
const FRAMES_IN_FLIGHT: usize = 8;
const LOCAL_BUFFERS: usize = 4;
/// Long enough to hide the cost of starting and of waiting.
const BATCH: Duration = Duration::from_millis(100);

/// The seconds of one piece of work: the median of three batches. `work` does as many as it is
/// told, and waits for them.
pub fn seconds(mut work: impl FnMut(usize) -> Result<()>) -> Result<f64> {
    let mut time = |times: usize| -> Result<f64> {
        let start = Instant::now();
        work(times)?;
        Ok(start.elapsed().as_secs_f64() / times as f64)
    };
    // The first compiles kernels and makes staging buffers.
    let once = time(1)?.min(time(1)?);
    let times = ((BATCH.as_secs_f64() / once) as usize).clamp(1, 200);
    let mut batches = [time(times)?, time(times)?, time(times)?];
    batches.sort_by(f64::total_cmp);
    Ok(batches[1])
}

/// Small whole numbers, whose sums are exact.
fn ramp(gpu: &impl Gpu, times: f32) -> impl Iterator<Item = f32> {
    (0..gpu.bytes() / size_of::<f32>()).map(move |at| (at % 1021 + 1) as f32 * times)
}

fn put<G: Gpu>(gpu: &G, times: f32) -> Floats<G> {
    TypedDevice::<f32>::put(gpu, &ramp(gpu, times).collect::<Vec<_>>())
}

fn expect<G: Gpu>(gpu: &G, buffer: &Floats<G>, times: f32) -> Result<()> {
    let is_right = TypedDevice::<f32>::get(gpu, buffer.borrow()).into_iter().eq(ramp(gpu, times));
    if is_right { Ok(()) } else { Err("a value is wrong".into()) }
}

/// Compares two rates, in bytes a second.
fn share(ours: f64, theirs: f64, goal: f64) -> Finding {
    let text = format!("{:.1}%: {:.2} against {:.2} GB/s", 100.0 * ours / theirs, ours / 1e9, theirs / 1e9);
    Finding::new(Verdict::of_goal(ours >= goal * theirs), text)
}

/// The bytes that a device-to-device copy reads and writes in a second.
fn copy_rate<G: Gpu>(gpu: &G) -> Result<f64> {
    let (mut to, from) = (put(gpu, 0.0), put(gpu, 1.0));
    let copy =
        seconds(|times| (0..times).try_for_each(|_| gpu.copy(&mut to, &from)).and_then(|()| gpu.finish()));
    Ok(2.0 * gpu.bytes() as f64 / copy?)
}

fn span(output: usize, offset: usize, len: usize) -> Span {
    Span { area: Area::Output(output), offset, len }
}

/// Gives `work` the queue of a sum on `buffers`, and waits for what it enqueues.
fn with_queue<G: Gpu>(
    gpu: &G,
    buffers: &mut [Floats<G>],
    work: impl FnOnce(&mut dyn Queue) -> Result<()>,
) -> Result<()> {
    let mut bindings = Bindings::new(DType::F32.into(), None, buffers.iter_mut().map(BorrowMut::borrow_mut));
    bindings.combine = Some(Combine::Op(ReduceOp::Sum));
    let mut queue = RankDevice::<f32>::begin(gpu, bindings)?;
    work(&mut queue)?;
    while !queue.is_finished()? {}
    Ok(())
}

pub fn reduce_kernel<G: Gpu>(_: &Communicator) -> Result<Finding> {
    let gpu = G::open()?;
    let (mut buffers, bytes) = ([0.0, 1.0, 2.0].map(|times| put(&gpu, times)), gpu.bytes());
    let operand = |index| Operand::Local(span(index + 1, 0, bytes));
    let reduce = |queue: &mut dyn Queue| queue.reduce(span(0, 0, bytes), Operands::new(2, &operand), None);
    let sum = seconds(|times| {
        with_queue(&gpu, &mut buffers, |queue| Ok((0..times).try_for_each(|_| reduce(queue))?))
    })?;
    expect(&gpu, &buffers[0], 3.0)?;
    Ok(share(3.0 * bytes as f64 / sum, copy_rate(&gpu)?, 0.9))
}

pub fn local_all_reduce<G: Gpu>(_: &Communicator) -> Result<Finding> {
    let gpu = G::open()?;
    // A plain sum would overflow as it is repeated, so each is multiplied by a quarter.
    let mut buffers: [_; LOCAL_BUFFERS] = [1.0, 2.0, 3.0, 6.0].map(|times| put(&gpu, times));
    let mut local = Local::<f32, G>::new(buffers.iter_mut().map(|buffer| (&gpu, buffer)));
    let all_reduce = seconds(|times| {
        (0..times).try_for_each(|_| local.all_reduce(ReduceOp::PremulSum(0.25)))?;
        gpu.finish()
    })?;
    drop(local);
    buffers.iter().try_for_each(|buffer| expect(&gpu, buffer, 3.0))?;
    Ok(share((2 * LOCAL_BUFFERS * gpu.bytes()) as f64 / all_reduce, copy_rate(&gpu)?, 0.9))
}

/// Moves a buffer through a queue's staging, frame by frame, as a call does.
pub fn staged<G: Gpu>(direction: Direction) -> Result<Finding> {
    let gpu = G::open()?;
    let (mut buffers, bytes) = ([put(&gpu, 1.0)], gpu.bytes());
    let pass = match direction {
        Direction::ToHost => download_frames,
        Direction::FromHost => upload_frames,
    };
    let staged = seconds(|times| {
        with_queue(&gpu, &mut buffers, |queue| (0..times).try_for_each(|_| pass(queue, bytes)))
    })?;
    let pinned = gpu.time_pinned_copy(&mut buffers[0], direction)?;
    Ok(share(bytes as f64 / staged, bytes as f64 / pinned, 0.8))
}

fn frames(bytes: usize) -> impl Iterator<Item = Span> {
    (0..bytes).step_by(FRAME_BYTES).map(|offset| span(0, offset, FRAME_BYTES))
}

fn download_frames(queue: &mut dyn Queue, bytes: usize) -> Result<()> {
    let (mut frames, mut in_flight) = (frames(bytes), VecDeque::new());
    loop {
        for frame in frames.by_ref().take(FRAMES_IN_FLIGHT - in_flight.len()) {
            in_flight.push_back(queue.start_download(frame)?);
        }
        if in_flight.is_empty() {
            return Ok(());
        }
        while let Some(&oldest) = in_flight.front()
            && queue.poll_download(oldest)?.is_some()
        {
            queue.end_download(oldest);
            in_flight.pop_front();
        }
    }
}

fn upload_frames(queue: &mut dyn Queue, bytes: usize) -> Result<()> {
    let payload = vec![1; FRAME_BYTES];
    for frame in frames(bytes) {
        while !queue.has_room()? {}
        queue.copy(frame, Operand::Remote(&payload))?;
    }
    Ok(())
}

pub fn all_reduce<G: Gpu>(world: &Communicator) -> Result<Finding> {
    let gpu = G::open()?;
    let mut buffer = put(&gpu, world.rank() as f32 + 1.0);
    let mut calls = [0.0; 4];
    for call in &mut calls {
        gpu.finish()?;
        world.barrier()?;
        let start = Instant::now();
        world.on::<f32, G>(&gpu).all_reduce(buffer.borrow_mut(), ReduceOp::Sum)?;
        gpu.finish()?;
        *call = start.elapsed().as_secs_f64();
    }
    // The first sum is 3, and each later one doubles it.
    expect(&gpu, &buffer, 24.0)?;
    world.on(&Host).all_reduce(&mut calls, ReduceOp::Max)?;
    calls[1..].sort_by(f64::total_cmp);
    let ours = calls[2];
    let measured = format!("{} MiB in {:.1} ms", gpu.bytes() >> 20, 1e3 * ours);
    if world.rank() != 0 {
        return Ok(Finding::new(Verdict::Passed, measured));
    }
    Ok(match gloo::all_reduce_seconds(gpu.bytes()) {
        Ok(gloo) => {
            let text = format!("{:.1} times: {measured} against {:.1} ms", gloo / ours, 1e3 * gloo);
            Finding::new(Verdict::of_goal(gloo >= 10.0 * ours), text)
        }
        Err(reason) => Finding::new(Verdict::Skipped, format!("{measured}, but Gloo did not run: {reason}")),
    })
}
