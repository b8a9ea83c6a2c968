//! Collectives over several wgpu buffers of one process.
//!
//! The root's device folds in one pass, into all of its own buffers. wgpu has no path between two
//! devices, so the others' operands and results go through the host, a chunk at a time.

use std::collections::VecDeque;

use super::{
    context::CALL_SLOTS,
    device::Wgpu,
    errors::lost,
    reducer::{Ending, Reducer},
    region::{Place, Region},
    step::Source,
    stream::{CHUNKS_AHEAD, Deadline, Stream},
};
use crate::{Download, Element, Factor, LocalCall, LocalCollective, LocalDevice, Result};

impl<T: Element> LocalDevice<T> for Wgpu {
    fn run_local(call: LocalCall<'_, T, Self>) -> Result<()> {
        let buffers: Vec<_> = call.buffers.iter().map(|(gpu, buffer)| (*gpu, &buffer.region)).collect();
        let mut local = Local::new(&buffers, call.root, Deadline::after(call.timeout))?;
        let context = local.home.context;
        if let Some(combine) = &call.combine {
            let slots = local.places_on(HOME).len().clamp(CALL_SLOTS, context.limits.slots);
            let reducer = Reducer::new(context, T::TYPE, combine, slots)?;
            let ending = match call.factor {
                Some(Factor::Number(factor)) => reducer.multiplying(factor)?,
                Some(Factor::Buffer(factor)) => {
                    factor.region.check_device(context)?;
                    reducer.multiplying_by(Some(&factor.region))?
                }
                None => reducer.dividing(call.divisor)?,
            };
            let to = match call.collective {
                LocalCollective::AllReduce => local.places_on(HOME),
                _ => vec![local.root.start()],
            };
            local.reduce(&reducer, &to, ending)?;
        } else {
            local.copy_at_home()?;
        }
        if call.collective != LocalCollective::Reduce {
            local.copy_abroad()?;
        }
        local.finish(buffers.iter().any(|(gpu, _)| gpu.waits))
    }
}

/// An index of [`Local::abroad`], or [`HOME`].
type Site = Option<usize>;
/// The root's device.
const HOME: Site = None;

struct Local<'a> {
    home: Stream<'a>,
    /// One for each other device.
    abroad: Vec<Stream<'a>>,
    buffers: Vec<(Site, &'a Region)>,
    root: &'a Region,
    deadline: Deadline,
}

impl<'a> Local<'a> {
    fn new(buffers: &[(&'a Wgpu, &'a Region)], root: usize, deadline: Deadline) -> Result<Self> {
        Region::check_apart(buffers.iter().map(|(_, region)| *region))?;
        let (home, root) = buffers[root];
        let mut local = Self {
            home: Stream::new(&home.context),
            abroad: Vec::new(),
            buffers: Vec::new(),
            root,
            deadline,
        };
        for &(gpu, region) in buffers {
            region.check_device(&gpu.context)?;
            let site = (gpu.device() != home.device()).then(|| {
                local.abroad.iter().position(|stream| stream.context.device == *gpu.device()).unwrap_or_else(
                    || {
                        local.abroad.push(Stream::new(&gpu.context));
                        local.abroad.len() - 1
                    },
                )
            });
            local.buffers.push((site, region));
        }
        Ok(local)
    }

    fn places_on(&self, site: Site) -> Vec<Place<'a>> {
        self.buffers.iter().filter(|(at, _)| *at == site).map(|(_, region)| region.start()).collect()
    }

    /// Folds every buffer into `to`, which are at home.
    fn reduce(&mut self, reducer: &Reducer, to: &[Place<'_>], ending: Ending<'_>) -> Result<()> {
        let (total, unit) = (self.root.len, reducer.pipeline.unit_bytes);
        let chunk_bytes = if self.abroad.is_empty() {
            total
        } else {
            self.home.context.limits.batch_bytes.next_multiple_of(unit)
        };
        let mut chunks =
            (0..total).step_by(chunk_bytes as usize).map(|offset| (offset, chunk_bytes.min(total - offset)));
        let mut started = VecDeque::new();
        loop {
            for (offset, len) in chunks.by_ref().take(CHUNKS_AHEAD - started.len()) {
                started.push_back((offset, len, self.fetch(offset, len)?));
            }
            let Some((offset, len, downloads)) = started.pop_front() else { return Ok(()) };
            for &(site, download) in downloads.iter().flatten() {
                self.deadline.wait(|| self.abroad[site].has_arrived(download))?;
            }
            self.deadline.wait(|| self.home.has_room())?;
            let source = |((_, region), download): (&(Site, &'a Region), &Option<(usize, Download)>)| {
                match *download {
                    Some((site, download)) => self.abroad[site].downloaded(download).map(Source::Host),
                    None => Some(Source::Device(region.start().skip(offset))),
                }
            };
            let from: Vec<_> =
                self.buffers.iter().zip(&downloads).map(source).collect::<Option<_>>().ok_or_else(lost)?;
            let to: Vec<_> = to.iter().map(|place| place.skip(offset)).collect();
            self.home.fold(reducer, &to, &from, len, ending)?;
            for &(site, download) in downloads.iter().flatten() {
                self.abroad[site].end_download(download);
            }
        }
    }

    /// Starts downloading a chunk of each buffer that is abroad.
    fn fetch(&mut self, offset: u64, len: u64) -> Result<Vec<Option<(usize, Download)>>> {
        let mut downloads = Vec::new();
        for &(site, region) in &self.buffers {
            downloads.push(match site {
                Some(site) => {
                    Some((site, self.abroad[site].start_download(region.start().skip(offset), len)?))
                }
                HOME => None,
            });
        }
        self.abroad.iter_mut().try_for_each(Stream::submit)?;
        Ok(downloads)
    }

    fn copy_at_home(&mut self) -> Result<()> {
        let mut to = self.places_on(HOME);
        to.retain(|place| *place != self.root.start());
        if to.is_empty() {
            Ok(())
        } else {
            self.home.copy(&to, Source::Device(self.root.start()), self.root.len)
        }
    }

    fn copy_abroad(&mut self) -> Result<()> {
        if self.abroad.is_empty() {
            return Ok(());
        }
        let places: Vec<_> = (0..self.abroad.len()).map(|site| self.places_on(Some(site))).collect();
        self.home.read_in_chunks(self.root, &self.deadline, |offset, bytes| {
            for (stream, places) in self.abroad.iter_mut().zip(&places) {
                self.deadline.wait(|| stream.has_room())?;
                let to: Vec<_> = places.iter().map(|place| place.skip(offset)).collect();
                stream.copy(&to, Source::Host(bytes), bytes.len() as u64)?;
            }
            Ok(())
        })
    }

    fn finish(mut self, waits: bool) -> Result<()> {
        self.abroad.push(self.home);
        self.abroad.iter_mut().try_for_each(Stream::submit)?;
        for stream in &mut self.abroad {
            self.deadline.wait(|| Ok(stream.is_finished()? || !waits))?;
        }
        Ok(())
    }
}
