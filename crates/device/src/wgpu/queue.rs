//! One call's work on a wgpu device: checks each request, and hands it to the stream.

use smallvec::SmallVec;

use super::{
    areas::Areas,
    buffer::WgpuBuffer,
    context::{CALL_SLOTS, Context},
    custom::WgpuKernel,
    reducer::Reducer,
    region::Region,
    stream::Stream,
};
use crate::{
    Bindings, Combine, DType, Download, Element, ElementType, Operand, Operands, Queue, Result, Sharing,
    Span, check, error::invalid,
};

/// Large segments need more scratch. A device with less than wgpu's default limit keeps the small ones.
const LARGE_SCRATCH_BYTES: u64 = 256 << 20;

/// The work of one call on [`Wgpu`](super::Wgpu), submitted in batches.
pub struct WgpuQueue<'a> {
    stream: Stream<'a>,
    areas: Areas<'a>,
    element: ElementType,
    reducer: Option<Reducer>,
    factor: Option<&'a Region>,
    is_exact: bool,
}

impl<'a> WgpuQueue<'a> {
    pub(super) fn new<T: Element>(
        context: &'a Context,
        bindings: Bindings<'a, WgpuBuffer<T>, WgpuKernel<T>>,
    ) -> Result<Self> {
        let element = bindings.element;
        if !T::can_be_read_as(element) {
            return Err(invalid(format!("a buffer of {} cannot be used as {element}", T::TYPE)));
        }
        let (input, factor) =
            (bindings.input.map(|input| &input.region), bindings.factor.map(|factor| &factor.region));
        let outputs: SmallVec<[&Region; 1]> =
            bindings.outputs.into_buffers().map(|output| &output.region).collect();
        let regions = || outputs.iter().copied().chain(input);
        Region::check_apart(regions())?;
        for region in regions().chain(factor) {
            region.check_device(context)?;
            if bindings.combine.is_some() && !region.offset.is_multiple_of(element.size().min(4) as u64) {
                return Err(invalid(format!(
                    "a view at byte {} is not aligned for {element}",
                    region.offset
                )));
            }
        }
        // Compiled now, so that no step waits for the compiler.
        let reducer =
            bindings.combine.as_ref().map(|combine| Reducer::new(context, element, combine, CALL_SLOTS));
        let reducer = reducer.transpose()?;
        let mut stream = Stream::new(context);
        if regions().next().is_some() {
            Reducer::copier(context)?;
        } else {
            // A barrier: an empty batch completes when all earlier work has.
            stream.batch(0)?;
        }
        Ok(Self {
            stream,
            areas: Areas::new(context, input, outputs, bindings.scratch_bytes)?,
            element,
            reducer,
            factor,
            is_exact: !matches!(bindings.combine, Some(Combine::Kernel(_))),
        })
    }
}

fn reducer(reducer: &Option<Reducer>) -> Result<&Reducer> {
    reducer.as_ref().ok_or_else(|| invalid("the call was begun with no reduction"))
}

impl Queue for WgpuQueue<'_> {
    fn copy(&mut self, to: Span, from: Operand<'_>) -> Result<()> {
        check::copy(to, from)?;
        if let Operand::Remote(bytes) = from
            && self.element == DType::Bool.into()
            && bytes.iter().any(|&byte| byte > 1)
        {
            let valid: Vec<u8> = bytes.iter().map(|&byte| byte.min(1)).collect();
            return self.copy(to, Operand::Remote(&valid));
        }
        self.stream.copy(&[self.areas.place(to)?], self.areas.source(from)?, to.len as u64)
    }

    fn reduce(&mut self, to: Span, operands: Operands<'_>, divisor: Option<f64>) -> Result<()> {
        check::reduce(self.element, to, operands)?;
        let reducer = reducer(&self.reducer)?;
        let from: SmallVec<[_; 4]> =
            operands.iter().map(|operand| self.areas.source(operand)).collect::<Result<_>>()?;
        self.stream.fold(reducer, &[self.areas.place(to)?], &from, to.len as u64, reducer.dividing(divisor)?)
    }

    fn scale(&mut self, to: Span, from: Span, factor: Option<f64>) -> Result<()> {
        check::scale(self.element, to, from)?;
        let reducer = reducer(&self.reducer)?;
        let epilogue = match factor {
            Some(factor) => reducer.multiplying(factor)?,
            None => reducer.multiplying_by(self.factor)?,
        };
        let from = self.areas.source(Operand::Local(from))?;
        self.stream.fold(reducer, &[self.areas.place(to)?], &[from], to.len as u64, epilogue)
    }

    fn is_staged(&self) -> bool {
        true
    }

    /// The built-in reductions compute on integers. A user's kernel has the adapter's own floats.
    fn is_exact(&self) -> bool {
        self.is_exact
    }

    fn start_download(&mut self, from: Span) -> Result<Download> {
        self.stream.start_download(self.areas.place(from)?, from.len as u64)
    }

    fn poll_download(&mut self, download: Download) -> Result<Option<&[u8]>> {
        self.stream.has_arrived(download)?;
        Ok(self.stream.downloaded(download))
    }

    fn end_download(&mut self, download: Download) {
        self.stream.end_download(download);
    }

    fn has_room(&mut self) -> Result<bool> {
        self.stream.has_room()
    }

    fn is_finished(&mut self) -> Result<bool> {
        self.stream.is_finished()
    }

    fn sharing(&mut self) -> Option<&mut dyn Sharing> {
        let has_room = self.stream.context.limits.buffer_bytes >= LARGE_SCRATCH_BYTES;
        if has_room { Some(&mut self.areas) } else { None }
    }
}
