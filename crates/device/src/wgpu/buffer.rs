//! Runs of elements in wgpu buffers, and moving them to and from the host.

use std::{
    fmt,
    marker::PhantomData,
    ops::{Bound, RangeBounds},
    time::Duration,
};

use super::{
    context::Context,
    device::Wgpu,
    errors::checked,
    pool::{STORAGE, create_buffer},
    region::Region,
    step::Source,
    stream::{Deadline, Stream},
};
use crate::{
    Area, Bindings, Element, Host, Operand, Queue, RankDevice, Result, Span,
    error::{invalid, unsupported},
};

/// How long [`Wgpu::upload`] and [`Wgpu::download`] wait: the default deadline of a collective.
const TIMEOUT: Duration = Duration::from_secs(600);

/// A run of `T` in a wgpu buffer, from [`Wgpu::view`] or [`Wgpu::upload`].
///
/// The buffer's memory lives until the last work on it has completed, even if every handle to it is
/// dropped after a call that failed.
pub struct WgpuBuffer<T> {
    pub(super) region: Region,
    element: PhantomData<fn(T) -> T>,
}

impl<T: Element> WgpuBuffer<T> {
    /// The number of elements.
    pub fn len(&self) -> usize {
        self.region.len as usize / size_of::<T>()
    }

    /// Whether there are no elements.
    pub fn is_empty(&self) -> bool {
        self.region.len == 0
    }

    /// The buffer that holds the elements.
    pub fn buffer(&self) -> &wgpu::Buffer {
        &self.region.buffer
    }

    /// The byte of [`WgpuBuffer::buffer`] at which they start.
    pub fn byte_offset(&self) -> u64 {
        self.region.offset
    }

    fn new(context: &Context, buffer: wgpu::Buffer, offset: u64, len: u64) -> Self {
        Self { region: Region { device: context.device.clone(), buffer, offset, len }, element: PhantomData }
    }

    pub(super) fn zeroed(context: &Context, len: usize) -> Result<Self> {
        let (bytes, limit) =
            ((len as u64).saturating_mul(element_bytes::<T>()?), context.limits.buffer_bytes);
        if bytes > limit - limit % 4 {
            return Err(unsupported(format!(
                "{len} elements of {} exceed the wgpu device's max_buffer_size of {limit} bytes",
                T::TYPE
            )));
        }
        let buffer = create_buffer(&context.device, "allfold", bytes.next_multiple_of(4).max(4), STORAGE)?;
        Ok(Self::new(context, buffer, 0, bytes))
    }
}

impl<T: Element> fmt::Debug for WgpuBuffer<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "WgpuBuffer<{}>({} elements from byte {})", T::TYPE, self.len(), self.region.offset)
    }
}

fn element_bytes<T>() -> Result<u64> {
    match size_of::<T>() {
        0 => Err(invalid("an element must have at least one byte")),
        bytes => Ok(bytes as u64),
    }
}

impl Wgpu {
    /// These `elements` of your own buffer, with no copy. Calls leave the bytes around them alone.
    ///
    /// The buffer needs the usages `STORAGE`, `COPY_SRC` and `COPY_DST`. Shaders reach whole 4-byte
    /// words, so if the view ends in the buffer's last word, the buffer must have all of that word.
    pub fn view<T: Element>(
        &self,
        buffer: &wgpu::Buffer,
        elements: impl RangeBounds<usize>,
    ) -> Result<WgpuBuffer<T>> {
        let missing: Vec<&str> = (STORAGE - buffer.usage()).iter_names().map(|(name, _)| name).collect();
        if !missing.is_empty() {
            return Err(invalid(format!("the wgpu buffer lacks the usage {}", missing.join(" | "))));
        }
        let (size, element_bytes) = (buffer.size(), element_bytes::<T>()?);
        let capacity = size / element_bytes;
        let start = match elements.start_bound() {
            Bound::Included(&first) => first as u64,
            Bound::Excluded(&before) => (before as u64).saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match elements.end_bound() {
            Bound::Included(&last) => (last as u64).saturating_add(1),
            Bound::Excluded(&end) => end as u64,
            Bound::Unbounded => capacity,
        };
        if start > end || end > capacity {
            return Err(invalid(format!("{start}..{end} is not within a buffer of {capacity} {}", T::TYPE)));
        }
        if start < end && (end * element_bytes).next_multiple_of(4) > size {
            return Err(invalid(format!(
                "wgpu cannot reach the end of a buffer of {size} bytes; round its size up to a multiple of 4"
            )));
        }
        // wgpu tells whose a buffer is only by refusing it. This command is never submitted.
        checked(self.device(), || {
            let mut encoder = self.device().create_command_encoder(&Default::default());
            encoder.clear_buffer(buffer, 0, Some(0));
            encoder.finish()
        })
        .map_err(|error| invalid(format!("this device cannot use the buffer: {error}")))?;
        Ok(WgpuBuffer::new(
            &self.context,
            buffer.clone(),
            start * element_bytes,
            (end - start) * element_bytes,
        ))
    }

    /// A new buffer that holds `elements`.
    pub fn upload<T: Element>(&self, elements: &[T]) -> Result<WgpuBuffer<T>> {
        let buffer = WgpuBuffer::zeroed(&self.context, elements.len())?;
        let (mut stream, deadline) = (Stream::new(&self.context), Deadline::after(TIMEOUT));
        let chunk_bytes = self.context.limits.batch_bytes as usize;
        for (index, chunk) in bytemuck::cast_slice::<T, u8>(elements).chunks(chunk_bytes).enumerate() {
            deadline.wait(|| stream.has_room())?;
            let to = buffer.region.start().skip((index * chunk_bytes) as u64);
            stream.copy(&[to], Source::Host(chunk), chunk.len() as u64)?;
        }
        stream.submit()?;
        Ok(buffer)
    }

    /// Waits for the work that has been submitted, and returns the elements of `buffer`.
    pub fn download<T: Element>(&self, buffer: &WgpuBuffer<T>) -> Result<Vec<T>> {
        buffer.region.check_device(&self.context)?;
        let mut elements = Host.allocate(buffer.len())?;
        // The host's queue knows how to make valid elements of any bytes.
        let mut host = Host.begin(Bindings::new(T::TYPE, None, [&mut elements[..]]))?;
        let (mut stream, deadline) = (Stream::new(&self.context), Deadline::after(TIMEOUT));
        stream.read_in_chunks(&buffer.region, &deadline, |offset, bytes| {
            let to = Span { area: Area::Output(0), offset: offset as usize, len: bytes.len() };
            host.copy(to, Operand::Remote(bytes))
        })?;
        drop(host);
        Ok(elements)
    }
}
