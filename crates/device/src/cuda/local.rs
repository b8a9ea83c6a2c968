//! Collectives over the buffers of one process, all enqueued on the root's stream.

use std::{
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use cudarc::driver::{CudaEvent, CudaStream};

use super::{
    buffer::Access,
    device::Cuda,
    driver::{self, Region},
    launch::{Epilogue, Fold},
    parameters::PACK_BYTES,
};
use crate::{Element, Factor, LocalCall, LocalCollective, LocalDevice, Result, error::failed};

/// How much of each buffer on another GPU is brought to the root's at a time.
const PIECE_BYTES: usize = 16 << 20;
/// How long a wait yields before it sleeps, and then how long each sleep is.
const YIELD_FOR: Duration = Duration::from_millis(1);
const SLEEP: Duration = Duration::from_micros(50);

impl<T: Element> LocalDevice<T> for Cuda {
    fn run_local(call: LocalCall<'_, T, Self>) -> Result<()> {
        let root = call.buffers[call.root].0;
        let fold = match &call.combine {
            Some(combine) => Fold::new(root.gpu, T::TYPE, combine)?,
            None => Fold::copy(root.gpu, T::TYPE),
        };
        let mut uses = Vec::new();
        let epilogue = match call.factor {
            Some(Factor::Number(factor)) => Epilogue::Multiply(factor),
            Some(Factor::Buffer(factor)) => {
                uses.push((root, Access::Read(factor)));
                Epilogue::MultiplyBy(uses[0].1.acquire(&root.stream)?)
            }
            None => call.divisor.map_or(Epilogue::Keep, Epilogue::Divide),
        };
        fold.check(epilogue)?;

        let mut members = Vec::new();
        let mut other_streams: Vec<&Arc<CudaStream>> = Vec::new();
        for (index, (device, buffer)) in call.buffers.into_iter().enumerate() {
            let mut buffer = Access::Write(buffer);
            let (is_read, is_written) = match call.collective {
                LocalCollective::Reduce => (true, index == call.root),
                LocalCollective::Broadcast => (index == call.root, index != call.root),
                LocalCollective::AllReduce => (true, true),
            };
            members.push(Member { device, region: buffer.acquire(&device.stream)?, is_read, is_written });
            uses.push((device, buffer));
            if device.stream != root.stream && !other_streams.contains(&&device.stream) {
                other_streams.push(&device.stream);
            }
        }
        other_streams.iter().try_for_each(|stream| root.stream.join(stream))?;

        // Even after a failure, some of the work may be in flight.
        let enqueued = enqueue(&members, call.root, size_of::<T>(), fold, epilogue);
        let done = root.stream.record_event(None)?;
        other_streams.iter().try_for_each(|stream| stream.wait(&done))?;
        uses.iter_mut().try_for_each(|(device, buffer)| buffer.release(&device.stream, &done))?;
        enqueued?;
        if members.iter().any(|member| member.device.is_blocking) {
            wait(&done, call.timeout)
        } else {
            Ok(())
        }
    }
}

struct Member<'a> {
    device: &'a Cuda,
    region: Region,
    is_read: bool,
    is_written: bool,
}

/// One pass if all buffers are on the root's GPU. Others are copied, piece by piece: stream-ordered
/// memory is closed to a peer's kernels, and not every pair of GPUs has peer access at all.
fn enqueue(
    members: &[Member],
    root: usize,
    element_bytes: usize,
    fold: Fold,
    epilogue: Epilogue,
) -> Result<()> {
    let Member { device: Cuda { gpu, stream, .. }, region: result, .. } = members[root];
    let is_on_root_gpu = |member: &&Member| std::ptr::eq(member.device.gpu, *gpu);
    let remote = || members.iter().filter(|member| !is_on_root_gpu(member));
    remote().for_each(|member| _ = driver::enable_peer_access(&gpu.context, &member.device.gpu.context));

    let remote_sources = remote().filter(|member| member.is_read).count();
    let longest_piece = (PIECE_BYTES / element_bytes).max(1) * element_bytes;
    let piece_len = if remote_sources == 0 { result.len } else { result.len.min(longest_piece) };
    let stride = piece_len.next_multiple_of(PACK_BYTES);
    let staging =
        (remote_sources > 0).then(|| driver::allocate(stream, remote_sources * stride)).transpose()?;
    let staging = staging.as_ref().map_or(0, |(_, region)| region.address);

    for offset in (0..result.len).step_by(piece_len) {
        let len = piece_len.min(result.len - offset);
        let piece = |region: Region| region.part(offset, len).expect("the buffers are equally long");
        let mut addresses = Vec::new();
        let mut copy = Region { address: staging, len };
        for member in members.iter().filter(|member| member.is_read) {
            if is_on_root_gpu(&member) {
                addresses.push(piece(member.region).address);
            } else {
                driver::copy_between(
                    stream,
                    (&gpu.context, copy),
                    (&member.device.gpu.context, piece(member.region)),
                )?;
                addresses.push(copy.address);
                copy.address += stride as u64;
            }
        }
        let sources = addresses.len();
        let local_destinations = members.iter().filter(is_on_root_gpu).filter(|member| member.is_written);
        addresses.extend(local_destinations.map(|member| piece(member.region).address));
        if addresses.len() > sources {
            fold.launch(stream, &addresses, sources, len, epilogue)?;
        }
        for member in remote().filter(|member| member.is_written) {
            let to = (&*member.device.gpu.context, piece(member.region));
            driver::copy_between(stream, to, (&gpu.context, piece(result)))?;
        }
    }
    Ok(())
}

/// The driver's own wait has no deadline.
fn wait(done: &CudaEvent, timeout: Duration) -> Result<()> {
    let start = Instant::now();
    while !done.try_is_complete()? {
        match start.elapsed() {
            waited if waited >= timeout => {
                return Err(failed(format!("the GPU has not finished within {timeout:?}")));
            }
            waited if waited < YIELD_FOR => thread::yield_now(),
            _ => thread::sleep(SLEEP),
        }
    }
    Ok(())
}
