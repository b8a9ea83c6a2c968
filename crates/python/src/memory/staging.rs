//! Plain copies of host arrays that have gaps, another order of axes, or another byte order.
#![allow(unsafe_code)]

use std::{mem, ptr};

use allfold::{Host, RankDevice, bytemuck};

use super::{Footprint, Region};

/// Where the elements of an array are. It has at least one.
pub struct Strided {
    /// The address of the first.
    first: usize,
    /// The length and the step in bytes of each axis outside `run`, the slowest first.
    axes: Vec<(usize, isize)>,
    /// How many bytes lie side by side, in order.
    run: usize,
    /// The width of the numbers whose bytes are reversed, if they are.
    swapped: Option<usize>,
}

impl Strided {
    /// `None` for an array that calls can use where it lies. `axes` are as in the struct, from the last.
    #[inline]
    pub fn new(
        first: usize,
        item_bytes: usize,
        axes_from_last: impl Iterator<Item = (usize, isize)> + Clone,
        swapped: Option<usize>,
    ) -> Option<Box<Self>> {
        if item_bytes == 0 || axes_from_last.clone().any(|(len, _)| len == 0) {
            return None;
        }
        let (mut run, mut axes) = (item_bytes, Vec::new());
        for (len, step) in axes_from_last.filter(|&(len, _)| len > 1) {
            if axes.is_empty() && step == run as isize {
                run = run.saturating_mul(len);
            } else {
                axes.insert(0, (len, step));
            }
        }
        (!axes.is_empty() || swapped.is_some()).then(|| Box::new(Self { first, axes, run, swapped }))
    }

    /// Whether several of its elements are the same memory, as in an array that was broadcast.
    pub fn repeats(&self) -> bool {
        self.axes.iter().any(|&(_, step)| step == 0)
    }

    pub fn footprint(&self) -> Footprint {
        Footprint::of_runs(self.first, self.run, &self.axes)
    }

    fn bytes(&self) -> usize {
        self.axes.iter().fold(self.run, |bytes, &(len, _)| bytes.saturating_mul(len))
    }

    /// Shows `visit` each run of `copy`, with the address of that run in the array.
    fn each_run(axes: &[(usize, isize)], first: usize, copy: &mut [u8], visit: &impl Fn(&mut [u8], usize)) {
        let Some((&(len, step), inner)) = axes.split_first() else { return visit(copy, first) };
        for (part, index) in copy.chunks_exact_mut(copy.len() / len).zip(0..) {
            let first = first.wrapping_add_signed(index * step);
            if inner.is_empty() { visit(part, first) } else { Self::each_run(inner, first, part, visit) }
        }
    }
}

/// A copy in C order and in this machine's byte order, which a call uses in place of an array.
pub struct Staging {
    array: Box<Strided>,
    /// Words, so that it is aligned for any number.
    words: Vec<u64>,
    /// Whether the call writes to it, until it is written back.
    pub is_written: bool,
}

impl Staging {
    /// A copy that is not filled yet, and its memory.
    pub fn new(array: Box<Strided>, is_written: bool) -> allfold::device::Result<(Self, Region)> {
        let bytes = array.bytes();
        let mut words: Vec<u64> = Host.allocate(bytes.div_ceil(size_of::<u64>()))?;
        let region = Region { address: words.as_mut_ptr().expose_provenance(), bytes };
        Ok((Self { array, words, is_written }, region))
    }

    /// Fills the copy from the array, which must still be alive.
    pub fn fill(&mut self) {
        self.each_run(|run, address| {
            // SAFETY: the array's exporter has said that a run is there, and the copy is other memory.
            unsafe {
                ptr::copy_nonoverlapping(ptr::with_exposed_provenance(address), run.as_mut_ptr(), run.len())
            }
        });
        self.swap();
    }

    /// Brings what the call wrote to the array, once. That must still be alive. It needs no interpreter lock.
    pub fn write_back(&mut self) {
        if !mem::take(&mut self.is_written) {
            return;
        }
        self.swap();
        self.each_run(|run, address| {
            // SAFETY: as in `fill`.
            unsafe {
                ptr::copy_nonoverlapping(run.as_ptr(), ptr::with_exposed_provenance_mut(address), run.len())
            }
        });
    }

    fn each_run(&mut self, visit: impl Fn(&mut [u8], usize)) {
        let copy = &mut bytemuck::cast_slice_mut(&mut self.words)[..self.array.bytes()];
        Strided::each_run(&self.array.axes, self.array.first, copy, &visit);
    }

    fn swap(&mut self) {
        fn each<W: bytemuck::Pod>(words: &mut [u64], swap: fn(W) -> W) {
            bytemuck::cast_slice_mut(words).iter_mut().for_each(|number| *number = swap(*number));
        }
        match self.array.swapped {
            Some(2) => each(&mut self.words, u16::swap_bytes),
            Some(4) => each(&mut self.words, u32::swap_bytes),
            Some(8) => each(&mut self.words, u64::swap_bytes),
            _ => {}
        }
    }
}
