//! Collectives over several wgpu buffers of one process.
//!
//! The root's device folds in one pass, into all of its own buffers. wgpu has no path between two
//! devices, so the others' operands and results go through the host, a chunk at a time.

use std::collections::VecDeque;

use super::{
    context::CALL_SLOTS,
    device::Wgpu,
    errors::lost,
    reducer::{Epilogue, Reducer},
    region::{Place, Region},
    step::Source,
    stream::{CHUNKS_AHEAD, Deadline, Stream},
};
use crate::{Download, Element, Factor, LocalCall, LocalCollective, LocalDevice, Result};

impl<T: Element> LocalDevice<T> for Wgpu {
    fn run_local(call: LocalCall<'_, T, Self>) -> Result<()> {
        let buffers: Vec<_> = call.buffers.iter().map(|(gpu, buffer)| (*gpu, &buffer.region)).collect();
        let mut local = Local::new(&buffers, call.root, Deadline::after(call.timeout))?;
        let context = local.root_stream.context;
        if let Some(combine) = &call.combine {
            let slots = local.places_on(ROOT_DEVICE).len().clamp(CALL_SLOTS, context.limits.slots);
            let reducer = Reducer::new(context, T::TYPE, combine, slots)?;
            let epilogue = match call.factor {
                Some(Factor::Number(factor)) => reducer.multiplying(factor)?,
                Some(Factor::Buffer(factor)) => {
                    factor.region.check_device(context)?;
                    reducer.multiplying_by(Some(&factor.region))?
                }
                None => reducer.dividing(call.divisor)?,
            };
            let to = match call.collective {
                LocalCollective::AllReduce => local.places_on(ROOT_DEVICE),
                _ => vec![local.root.start()],
            };
            local.reduce(&reducer, &to, epilogue)?;
        } else {
            local.copy_on_root_device()?;
        }
        if call.collective != LocalCollective::Reduce {
            local.copy_to_other_devices()?;
        }
        local.finish(buffers.iter().any(|(gpu, _)| gpu.is_blocking))
    }
}

/// An index of [`Local::other_streams`], or [`ROOT_DEVICE`].
type DeviceIndex = Option<usize>;
/// The root's device.
const ROOT_DEVICE: DeviceIndex = None;

struct Local<'a> {
    root_stream: Stream<'a>,
    /// One for each other device.
    other_streams: Vec<Stream<'a>>,
    buffers: Vec<(DeviceIndex, &'a Region)>,
    root: &'a Region,
    deadline: Deadline,
}

impl<'a> Local<'a> {
    fn new(buffers: &[(&'a Wgpu, &'a Region)], root: usize, deadline: Deadline) -> Result<Self> {
        Region::check_apart(buffers.iter().map(|(_, region)| *region))?;
        let (root_gpu, root) = buffers[root];
        let mut local = Self {
            root_stream: Stream::new(&root_gpu.context),
            other_streams: Vec::new(),
            buffers: Vec::new(),
            root,
            deadline,
        };
        for &(gpu, region) in buffers {
            region.check_device(&gpu.context)?;
            let device = (gpu.device() != root_gpu.device()).then(|| {
                local
                    .other_streams
                    .iter()
                    .position(|stream| stream.context.device == *gpu.device())
                    .unwrap_or_else(|| {
                        local.other_streams.push(Stream::new(&gpu.context));
                        local.other_streams.len() - 1
                    })
            });
            local.buffers.push((device, region));
        }
        Ok(local)
    }

    fn places_on(&self, device: DeviceIndex) -> Vec<Place<'a>> {
        self.buffers.iter().filter(|(at, _)| *at == device).map(|(_, region)| region.start()).collect()
    }

    /// Folds every buffer into `to`, which are on the root's device.
    fn reduce(&mut self, reducer: &Reducer, to: &[Place<'_>], epilogue: Epilogue<'_>) -> Result<()> {
        let (total, unit) = (self.root.len, reducer.unit_bytes());
        let chunk_bytes = if self.other_streams.is_empty() {
            total
        } else {
            self.root_stream.context.limits.batch_bytes.next_multiple_of(unit)
        };
        let mut chunks =
            (0..total).step_by(chunk_bytes as usize).map(|offset| (offset, chunk_bytes.min(total - offset)));
        let mut started = VecDeque::new();
        loop {
            for (offset, len) in chunks.by_ref().take(CHUNKS_AHEAD - started.len()) {
                started.push_back((offset, len, self.fetch(offset, len)?));
            }
            let Some((offset, len, downloads)) = started.pop_front() else { return Ok(()) };
            for &(device, download) in downloads.iter().flatten() {
                self.deadline.wait(|| self.other_streams[device].has_arrived(download))?;
            }
            self.deadline.wait(|| self.root_stream.has_room())?;
            let source =
                |((_, region), download): (&(DeviceIndex, &'a Region), &Option<(usize, Download)>)| {
                    match *download {
                        Some((device, download)) => {
                            self.other_streams[device].downloaded(download).map(Source::Host)
                        }
                        None => Some(Source::Device(region.start().skip(offset))),
                    }
                };
            let from: Vec<_> =
                self.buffers.iter().zip(&downloads).map(source).collect::<Option<_>>().ok_or_else(lost)?;
            let to: Vec<_> = to.iter().map(|place| place.skip(offset)).collect();
            self.root_stream.fold(reducer, &to, &from, len, epilogue)?;
            for &(device, download) in downloads.iter().flatten() {
                self.other_streams[device].end_download(download);
            }
        }
    }

    /// Starts downloading a chunk of each buffer on another device.
    fn fetch(&mut self, offset: u64, len: u64) -> Result<Vec<Option<(usize, Download)>>> {
        let mut downloads = Vec::new();
        for &(device, region) in &self.buffers {
            downloads.push(match device {
                Some(device) => Some((
                    device,
                    self.other_streams[device].start_download(region.start().skip(offset), len)?,
                )),
                ROOT_DEVICE => None,
            });
        }
        self.other_streams.iter_mut().try_for_each(Stream::submit)?;
        Ok(downloads)
    }

    fn copy_on_root_device(&mut self) -> Result<()> {
        let mut to = self.places_on(ROOT_DEVICE);
        to.retain(|place| *place != self.root.start());
        self.root_stream.copy(&to, Source::Device(self.root.start()), self.root.len)
    }

    fn copy_to_other_devices(&mut self) -> Result<()> {
        if self.other_streams.is_empty() {
            return Ok(());
        }
        let places: Vec<_> =
            (0..self.other_streams.len()).map(|device| self.places_on(Some(device))).collect();
        self.root_stream.read_in_chunks(self.root, &self.deadline, |offset, bytes| {
            for (stream, places) in self.other_streams.iter_mut().zip(&places) {
                self.deadline.wait(|| stream.has_room())?;
                let to: Vec<_> = places.iter().map(|place| place.skip(offset)).collect();
                stream.copy(&to, Source::Host(bytes), bytes.len() as u64)?;
            }
            Ok(())
        })
    }

    fn finish(mut self, is_blocking: bool) -> Result<()> {
        self.other_streams.push(self.root_stream);
        self.other_streams.iter_mut().try_for_each(Stream::submit)?;
        for stream in &mut self.other_streams {
            self.deadline.wait(|| Ok(stream.is_finished()? || !is_blocking))?;
        }
        Ok(())
    }
}
