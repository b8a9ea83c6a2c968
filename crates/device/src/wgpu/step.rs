//! From a copy or a fold of any length, at any offsets, to commands within the device's limits.

use smallvec::SmallVec;

use super::{
    batch::{Dispatch, Window},
    context::{CALL_SLOTS, Limits},
    reducer::{Epilogue, Reducer},
    region::Place,
    shader::WORKGROUP_SIZE,
    stream::Stream,
};
use crate::Result;

/// The words of the shader's `Step` before its array, and of each `Place` in that.
const HEADER_WORDS: usize = 9;
const PLACE_WORDS: usize = 3;
/// The most by which whole words exceed the bytes that they cover.
const EDGE_BYTES: u64 = 8;

/// Where an operand is.
#[derive(Clone, Copy)]
pub enum Source<'a> {
    Device(Place<'a>),
    Host(&'a [u8]),
}

impl Source<'_> {
    fn skip(self, bytes: u64) -> Self {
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
    limits: &'a Limits,
}

impl Slots<'_> {
    /// Widens a window of the place's buffer, or opens another, if either can be done.
    fn bind(&mut self, place: Place<'_>, len: u64) -> Option<Route<'static>> {
        let start = place.offset - place.offset % self.limits.alignment;
        let end = (place.offset + len).next_multiple_of(4);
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
    fn plan(limits: &Limits, reducer: &Reducer, to: &[Place<'a>], from: &[Source<'a>], len: u64) -> Self {
        let unit = reducer.pipeline.unit_bytes;
        let whole_units = |bytes: u64| (bytes - bytes % unit).max(unit);
        let (len, phase) = (len.min(whole_units(limits.dispatch_bytes)), to[0].phase());
        let mut slots = Slots { windows: SmallVec::new(), capacity: reducer.pipeline.slots, limits };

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
            let in_line = place.phase() == phase && !to[..index].iter().any(may_share_a_word);
            match in_line.then(|| slots.bind(place, len)).flatten() {
                Some(route) => destinations.push(route),
                None => left_out.push(place),
            }
        }
        Self { len, phase, windows: slots.windows, operands, destinations, left_out }
    }
}

impl Stream<'_> {
    /// Enqueues a copy of `len` bytes to each of `to`, which lie apart from `from` and each other.
    pub fn copy(&mut self, to: &[Place<'_>], from: Source<'_>, len: u64) -> Result<()> {
        // A copy command moves only whole words, and only between different buffers.
        if let [to] = *to
            && to.phase() == 0
            && len.is_multiple_of(4)
        {
            match from {
                Source::Host(bytes) => {
                    let chunk_bytes = self.context.limits.batch_bytes;
                    for (index, chunk) in (0..).zip(bytes[..len as usize].chunks(chunk_bytes as usize)) {
                        self.batch(chunk.len() as u64)?.upload(to.skip(index * chunk_bytes), chunk);
                    }
                    return Ok(());
                }
                Source::Device(from) if from.phase() == 0 && from.buffer != to.buffer => {
                    self.batch(0)?.copy(to, from, len);
                    return Ok(());
                }
                Source::Device(_) => {}
            }
        }
        let slots = (to.len() + 1).clamp(CALL_SLOTS, self.context.limits.slots);
        self.fold(&Reducer::copier(self.context, slots)?, to, &[from], len, Epilogue::Keep)
    }

    /// Enqueues a fold of `len` bytes of `from` into each of `to`. An operand is a destination, or
    /// lies apart from them all.
    pub fn fold<'p>(
        &mut self,
        reducer: &Reducer,
        to: &[Place<'p>],
        from: &[Source<'p>],
        len: u64,
        epilogue: Epilogue<'_>,
    ) -> Result<()> {
        let mut done = 0;
        while done < len {
            let to: SmallVec<[_; 1]> = to.iter().map(|place| place.skip(done)).collect();
            let from: SmallVec<[_; 4]> = from.iter().map(|source| source.skip(done)).collect();
            let mut step = Step::plan(&self.context.limits, reducer, &to, &from, len - done);
            let (step_len, left_out) = (step.len, std::mem::take(&mut step.left_out));
            self.enqueue(reducer, step, epilogue)?;
            if !left_out.is_empty() {
                self.copy(&left_out, Source::Device(to[0]), step_len)?;
            }
            done += step_len;
        }
        Ok(())
    }

    /// Writes the shader's `Step`, stages the operands that it does not bind, and dispatches it.
    fn enqueue(&mut self, reducer: &Reducer, step: Step<'_>, epilogue: Epilogue<'_>) -> Result<()> {
        let Step { len, phase, windows, operands, destinations, .. } = step;
        let (unit, alignment) = (reducer.pipeline.unit_bytes, self.context.limits.alignment);
        // Each with its length, and how far before it the shader starts reading.
        let mut routes: SmallVec<[_; 6]> =
            operands.iter().chain(&destinations).map(|&route| (route, len, phase)).collect();
        if let Epilogue::MultiplyByElement(factor) = epilogue {
            routes.push((Route::Spilled(factor.start()), factor.len, 0));
        }
        let step_bytes = 4 * (HEADER_WORDS + PLACE_WORDS * routes.len()) as u64;
        let staged = routes.iter().filter(|(route, ..)| !matches!(route, Route::Bound(..)));
        let staged_bytes: u64 = staged.map(|(_, len, _)| len + EDGE_BYTES).sum();
        let batch = self.batch(alignment + step_bytes + staged_bytes)?;
        let start = batch.reserve(step_bytes, alignment);

        let units = (phase + len).div_ceil(unit) as u32;
        let (first_mask, last_mask) =
            (u32::MAX << (8 * phase), u32::MAX >> (8 * ((phase + len).wrapping_neg() % 4)));
        let (epilogue, number) = epilogue.encode();
        let mut words = SmallVec::<[u32; 32]>::from_slice(&[
            units,
            first_mask,
            last_mask,
            reducer.operation,
            epilogue,
            number as u32,
            (number >> 32) as u32,
            operands.len() as u32,
            destinations.len() as u32,
        ]);
        // Slot 0 is the step's own array.
        let (array_start, mut next_spill) = (start + 4 * HEADER_WORDS as u64, batch.spill_start());
        for (route, len, lead) in routes {
            let (slot, byte) = match route {
                Route::Bound(window, offset) => (window as u32 + 1, offset - windows[window].bytes.start),
                Route::Uploaded(bytes) => {
                    let offset = batch.reserve(len, 4);
                    batch.write(offset, &bytes[..len as usize]);
                    (0, offset - array_start)
                }
                Route::Spilled(place) => {
                    let (offset, (first_word, whole_len)) = (next_spill, place.words(len));
                    batch.spill(offset, first_word, whole_len);
                    next_spill += whole_len;
                    (0, offset + place.phase() - array_start)
                }
            };
            // It can be in the word before the binding, which the shader's sums wrap back from.
            let origin = byte as i64 - lead as i64;
            words.extend([slot, origin.div_euclid(4) as u32, 8 * origin.rem_euclid(4) as u32]);
        }
        batch.write(start, bytemuck::cast_slice(&words));
        let (pipeline, workgroups) = (reducer.pipeline.clone(), units.div_ceil(WORKGROUP_SIZE));
        batch.dispatch(Dispatch { pipeline, step: start, windows, workgroups });
        Ok(())
    }
}
