//! What a caller says about a call, with no Rust type in it.

use std::time::Duration;

use allfold_device::{Codec, DType, ElementType};
use allfold_planner::Overrides;

use crate::{Error, ErrorFeedback, Result, describe::Reducer, names::Names, shape::Shape};

/// The largest element, which is what a frame of every built-in link can carry.
const MAX_ELEMENT_BYTES: usize = 16 << 10;

/// What every call is given, be it a collective or a message.
#[derive(Clone, Copy)]
pub struct Options<'a> {
    /// The type of the elements.
    pub element: ElementType,
    /// The type of the numbers in each element, if that is an array. Built-in reductions work on those.
    pub scalar: Option<DType>,
    /// The deadline, from the call's start.
    pub timeout: Duration,
    /// Whether a reduction is the left fold in rank order.
    pub reproducible: bool,
    /// How values are rounded between hosts, if they are.
    pub codec: Option<Codec>,
    /// Where the codec's errors are kept.
    pub feedback: Option<&'a ErrorFeedback>,
    /// What the caller decides in place of the planner.
    pub overrides: Overrides,
    /// The label, and the name of a user's type.
    pub names: Names<'a>,
    /// Whether the caller's thread stays in the call until it ends.
    pub is_blocking: bool,
}

impl Options<'_> {
    /// The same options, which borrow this label and feedback in place of their own.
    #[inline]
    pub fn borrowing<'b>(self, label: &'b str, feedback: Option<&'b ErrorFeedback>) -> Options<'b> {
        let Self { element, scalar, timeout, reproducible, codec, overrides, names, is_blocking, .. } = self;
        let names = Names { label, element: names.element };
        Options { element, scalar, timeout, reproducible, codec, feedback, overrides, names, is_blocking }
    }

    /// The number of elements in `bytes`.
    #[inline]
    pub fn count(&self, bytes: usize) -> Result<usize> {
        let size = self.element.size();
        if size.is_power_of_two() && size <= MAX_ELEMENT_BYTES && bytes & (size - 1) == 0 {
            return Ok(bytes >> size.trailing_zeros());
        }
        self.divide(bytes)
    }

    #[inline(never)]
    fn divide(&self, bytes: usize) -> Result<usize> {
        let (element, size) = (self.element, self.element.size());
        if !(1..=MAX_ELEMENT_BYTES).contains(&size) {
            return Err(Error::invalid(format!("an element has 1 to {MAX_ELEMENT_BYTES} bytes, not {size}")));
        }
        if !bytes.is_multiple_of(size) {
            return Err(Error::invalid(format!("a buffer of {bytes} bytes is no whole number of {element}")));
        }
        Ok(bytes / size)
    }
}

/// One collective, apart from the queue that holds its buffers.
pub struct Descriptor<'a> {
    /// The collective, its root and its counts.
    pub shape: &'a Shape<'a>,
    /// Its type and options.
    pub options: &'a Options<'a>,
    /// The elements of the input, which an in-place call lacks.
    pub input: Option<usize>,
    /// The elements of all outputs.
    pub output: usize,
    /// Where each output ends, in bytes, if there are several.
    pub output_ends: Vec<usize>,
    /// The reduction.
    pub reducer: Reducer,
    /// The factor of a pre-multiplied sum, unless it is on the device.
    pub factor: Option<f64>,
    /// What an average divides by in place of the number of ranks, if each holds a sum already.
    pub shares: Option<f64>,
}

impl<'a> Descriptor<'a> {
    /// A collective with one output that reduces nothing.
    #[inline]
    pub fn new(shape: &'a Shape<'a>, options: &'a Options<'a>, input: Option<usize>, output: usize) -> Self {
        let (output_ends, reducer) = (Vec::new(), Reducer::NONE);
        Self { shape, options, input, output, output_ends, reducer, factor: None, shares: None }
    }
}
