//! From a fold of any length to dispatches within the device's limits.

use std::ops::Range;

use smallvec::SmallVec;

use super::{
    batch::{Dispatch, Window},
    context::Limits,
    reducer::{Epilogue, Reducer},
    region::Place,
    source::{Load, VECTOR_BYTES, Variant, VectorFold, WORKGROUP_SIZE},
    stream::Stream,
};
use crate::Result;

/// The shader's `Step` before its array.
const HEADER_BYTES: u64 = 48;
/// The most by which a staged operand exceeds its bytes, once it is aligned and made whole words.
const PADDING_BYTES: u64 = 2 * VECTOR_BYTES;

/// What a shader reads and writes its buffers in.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Width {
    Word = 4,
    Vector = VECTOR_BYTES as isize,
}

/// Where an operand is.
#[derive(Clone, Copy)]
pub enum Source<'a> {
    Device(Place<'a>),
    Host(&'a [u8]),
}

impl Source<'_> {
    pub fn skip(self, bytes: u64) -> Self {
        match self {
            Self::Device(place) => Self::Device(place.skip(bytes)),
            Self::Host(all) => Self::Host(&all[bytes as usize..]),
        }
    }
}

/// How a dispatch reaches an operand or a destination.
#[derive(Clone, Copy)]
enum Route<'a> {
    /// At this byte of the buffer of the window with this index.
    Bound(usize, u64),
    Spilled(Place<'a>),
    Uploaded(&'a [u8]),
}

/// The windows of one dispatch.
struct Slots<'a> {
    windows: SmallVec<[Window; 3]>,
    capacity: usize,
    width: Width,
    limits: &'a Limits,
}

impl Slots<'_> {
    /// Widens a window of the place's buffer, or opens another, if either can be done.
    fn bind(&mut self, place: Place<'_>, len: u64) -> Option<Route<'static>> {
        let start = place.offset - place.offset % self.limits.alignment;
        let end = (place.offset + len).next_multiple_of(self.width as u64);
        for (index, window) in self.windows.iter_mut().enumerate() {
            let both = window.bytes.start.min(start)..window.bytes.end.max(end);
            if window.buffer == *place.buffer && both.end - both.start <= self.limits.window_bytes {
                window.bytes = both;
                return Some(Route::Bound(index, place.offset));
            }
        }
        (self.windows.len() < self.capacity).then(|| {
            self.windows.push(Window { buffer: place.buffer.clone(), bytes: start..end });
            Route::Bound(self.windows.len() - 1, place.offset)
        })
    }
}

/// One dispatch: a fold of the first `len` bytes.
struct Step<'a> {
    len: u64,
    width: Width,
    unit_bytes: u64,
    /// How far into their first word the destinations start.
    phase: u64,
    windows: SmallVec<[Window; 3]>,
    operands: SmallVec<[Route<'a>; 4]>,
    destinations: SmallVec<[Route<'a>; 1]>,
    /// The destinations that must be copied from the first afterwards.
    left_out: SmallVec<[Place<'a>; 1]>,
}

impl<'a> Step<'a> {
    /// Takes as much of `len` as one dispatch can.
    fn plan(
        limits: &Limits,
        reducer: &Reducer,
        width: Width,
        to: &[Place<'a>],
        from: &[Source<'a>],
        len: u64,
    ) -> Self {
        let unit = reducer.unit_bytes().max(width as u64);
        let whole_units = |bytes: u64| (bytes - bytes % unit).max(unit);
        let (len, phase) = (len.min(whole_units(limits.dispatch_bytes)), to[0].phase());
        let mut slots = Slots { windows: SmallVec::new(), capacity: reducer.words.slots, width, limits };

        let mut destinations: SmallVec<_> = slots.bind(to[0], len).into_iter().collect();
        let route = |source: &Source<'a>| match *source {
            Source::Device(place) => slots.bind(place, len).unwrap_or(Route::Spilled(place)),
            Source::Host(bytes) => Route::Uploaded(bytes),
        };
        let operands: SmallVec<_> = from.iter().map(route).collect();
        let staged = operands.iter().filter(|route| !matches!(route, Route::Bound(..))).count() as u64;
        let len = (limits.batch_bytes / 2).checked_div(staged).map_or(len, |room| len.min(whole_units(room)));

        let mut left_out = SmallVec::new();
        for (index, &place) in to.iter().enumerate().skip(1) {
            // Two invocations must not write parts of the same word.
            let may_share_a_word = |other: &Place<'_>| {
                let distance = other.offset.abs_diff(place.offset);
                other.buffer == place.buffer && distance < (phase + len).next_multiple_of(4)
            };
            let in_line = place.offset % width as u64 == phase && !to[..index].iter().any(may_share_a_word);
            match in_line.then(|| slots.bind(place, len)).flatten() {
                Some(route) => destinations.push(route),
                None => left_out.push(place),
            }
        }
        Self { len, width, unit_bytes: unit, phase, windows: slots.windows, operands, destinations, left_out }
    }
}

impl Stream<'_> {
    /// Enqueues [`Stream::fold`] on the `bytes` of each place, all in one `width`. For vectors,
    /// those of the first destination must be whole.
    pub fn dispatch<'p>(
        &mut self,
        reducer: &Reducer,
        (width, bytes): (Width, Range<u64>),
        to: &[Place<'p>],
        from: &[Source<'p>],
        epilogue: Epilogue<'_>,
    ) -> Result<()> {
        let mut done = bytes.start;
        while done < bytes.end {
            let to: SmallVec<[_; 1]> = to.iter().map(|place| place.skip(done)).collect();
            let from: SmallVec<[_; 4]> = from.iter().map(|source| source.skip(done)).collect();
            let mut step = Step::plan(&self.context.limits, reducer, width, &to, &from, bytes.end - done);
            let (step_len, left_out) = (step.len, std::mem::take(&mut step.left_out));
            self.enqueue(reducer, step, epilogue)?;
            self.copy(&left_out, Source::Device(to[0]), step_len)?;
            done += step_len;
        }
        Ok(())
    }

    /// Writes the shader's `Step`, stages the operands that it does not bind, and dispatches it.
    fn enqueue(&mut self, reducer: &Reducer, step: Step<'_>, epilogue: Epilogue<'_>) -> Result<()> {
        let Step { len, width, unit_bytes, phase, windows, operands, destinations, .. } = step;
        let (device, alignment) = (&self.context.device, self.context.limits.alignment);
        // Each with its length, and how far before it the shader starts reading.
        let mut routes: SmallVec<[_; 6]> =
            operands.iter().chain(&destinations).map(|&route| (route, len, phase)).collect();
        if let Epilogue::MultiplyByElement(factor) = epilogue {
            routes.push((Route::Spilled(factor.start()), factor.len, 0));
        }
        let step_bytes = HEADER_BYTES + VECTOR_BYTES * routes.len() as u64;
        let staged = routes.iter().filter(|(route, ..)| !matches!(route, Route::Bound(..)));
        let staged_bytes: u64 = staged.map(|(_, len, _)| len + PADDING_BYTES).sum();
        let batch = self.batch(alignment + step_bytes + staged_bytes)?;
        let start = batch.reserve(step_bytes, alignment);

        let units = (phase + len).div_ceil(unit_bytes) as u32;
        let (first_mask, last_mask) =
            (u32::MAX << (8 * phase), u32::MAX >> (8 * ((phase + len).wrapping_neg() % 4)));
        let (ending, number) = epilogue.encode();
        let mut words = SmallVec::<[u32; 32]>::from_slice(&[
            units,
            first_mask,
            last_mask,
            reducer.operation,
            ending,
            number as u32,
            (number >> 32) as u32,
            operands.len() as u32,
            destinations.len() as u32,
        ]);
        words.resize(HEADER_BYTES as usize / 4, 0);
        let mut loads = SmallVec::<[Load; 4]>::new();
        // Slot 0 is the step's own array.
        let (array_start, mut next_spill) = (start + HEADER_BYTES, batch.spill_start());
        for (route, len, lead) in routes {
            let (slot, byte) = match route {
                Route::Bound(window, offset) => (window + 1, offset - windows[window].bytes.start),
                Route::Uploaded(bytes) => {
                    let offset = batch.reserve(len, VECTOR_BYTES);
                    batch.write(offset, &bytes[..len as usize]);
                    (0, offset - array_start)
                }
                Route::Spilled(place) => {
                    let (offset, (first_word, whole_len)) = (next_spill, place.words(len));
                    batch.spill(offset, first_word, whole_len);
                    next_spill += whole_len.next_multiple_of(VECTOR_BYTES);
                    (0, offset + place.phase() - array_start)
                }
            };
            // It can be in the word before the binding, which the shader's sums wrap back from.
            let origin = byte as i64 - lead as i64;
            let (index, shift) = (origin.div_euclid(width as i64), 8 * origin.rem_euclid(width as i64));
            words.extend([slot as u32, index as u32, shift as u32, 0]);
            loads.push(Load { slot, is_shifted: shift != 0 });
        }
        batch.write(start, bytemuck::cast_slice(&words));
        let pipeline = match width {
            Width::Word => reducer.words.clone(),
            Width::Vector => {
                let stores = loads.drain(operands.len()..).take(destinations.len());
                let destinations = stores.map(|store| store.slot).collect();
                let fold = VectorFold { operation: reducer.operation, ending, operands: loads, destinations };
                reducer.shader.pipeline(device, Variant::Vectors(fold))?
            }
        };
        let workgroups = units.div_ceil(WORKGROUP_SIZE);
        batch.dispatch(Dispatch { pipeline, step: start, windows, workgroups });
        Ok(())
    }
}
