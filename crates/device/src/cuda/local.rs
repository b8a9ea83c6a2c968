//! Collectives over the buffers of one process, enqueued on the user's streams.
#![allow(unsafe_code)]

use std::{
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use cudarc::driver::{CudaEvent, CudaStream};

use super::{
    buffer::Access,
    capture::{RelaxedCapture, refuse_capture},
    device::Cuda,
    driver,
    launch::{Epilogue, Fold},
    shard::{Member, Shard},
};
use crate::{Combine, Element, Factor, LocalCall, LocalCollective, LocalDevice, Result, error::failed};

/// How long a wait yields before it sleeps, and then how long each sleep is.
const YIELD_FOR: Duration = Duration::from_millis(1);
const SLEEP: Duration = Duration::from_micros(50);

impl<T: Element> LocalDevice<T> for Cuda {
    fn run_local(call: LocalCall<'_, T, Self>) -> Result<()> {
        let root = call.buffers[call.root].0;
        let mut other_streams: Vec<&Arc<CudaStream>> = Vec::new();
        for (device, _) in &call.buffers {
            if device.stream != root.stream && !other_streams.contains(&&device.stream) {
                other_streams.push(&device.stream);
            }
        }
        other_streams.iter().chain([&&root.stream]).try_for_each(|stream| refuse_capture(stream))?;
        let _mode = RelaxedCapture::enter();

        let fold_on = |device: &Cuda| match &call.combine {
            Some(combine) => Fold::new(device.gpu, T::TYPE, combine),
            None => Ok(Fold::copy(device.gpu, T::TYPE)),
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
        fold_on(root)?.check(epilogue)?;

        let mut members = Vec::new();
        for (index, (device, buffer)) in call.buffers.into_iter().enumerate() {
            let mut buffer = Access::Write(buffer);
            let (is_read, is_written) = match call.collective {
                LocalCollective::Reduce => (true, index == call.root),
                LocalCollective::Broadcast => (index == call.root, index != call.root),
                LocalCollective::AllReduce => (true, true),
            };
            members.push(Member { device, region: buffer.acquire(&device.stream)?, is_read, is_written });
            uses.push((device, buffer));
        }
        // A user's kernel and a factor's buffer are on the root's GPU alone.
        let needs_root =
            matches!(call.combine, Some(Combine::Kernel(_))) || matches!(epilogue, Epilogue::MultiplyBy(_));
        let shards = Shard::split(&members, call.root, size_of::<T>(), needs_root)?;
        let helpers = || shards[1..].iter().map(|shard| &shard.owner.stream);
        other_streams.iter().try_for_each(|stream| root.stream.join(stream))?;
        helpers().try_for_each(|stream| stream.join(&root.stream))?;

        // SAFETY: the buffers are kept below, even after a failure.
        let enqueued =
            shards.iter().try_for_each(|shard| unsafe { shard.enqueue(fold_on(shard.owner)?, epilogue) });
        let mut keep_buffers = || -> Result<CudaEvent> {
            helpers().try_for_each(|stream| root.stream.join(stream))?;
            let done = root.stream.record_event(None)?;
            other_streams.iter().try_for_each(|stream| stream.wait(&done))?;
            uses.iter_mut().try_for_each(|(device, buffer)| buffer.release(&device.stream, &done))?;
            Ok(done)
        };
        let done = keep_buffers()
            .inspect_err(|_| shards.iter().for_each(|shard| _ = driver::wait(&shard.owner.stream)))?;
        drop(shards);
        enqueued?;
        if members.iter().any(|member| member.device.is_blocking) {
            wait(&done, call.timeout)
        } else {
            Ok(())
        }
    }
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
