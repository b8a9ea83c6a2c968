//! One call's work on a GPU: checks each request, and enqueues it.
#![allow(unsafe_code)]

use std::sync::Arc;

use cudarc::driver::{CudaEvent, CudaStream};
use smallvec::SmallVec;

use super::{
    buffer::{Access, CudaBuffer},
    capture::{RelaxedCapture, refuse_capture},
    device::Cuda,
    driver::{self, Region},
    kernel::CudaKernel,
    launch::{Epilogue, Fold},
    workspace::Workspace,
};
use crate::{
    Area, Bindings, Combine, DType, Download, Element, ElementType, Export, Import, Operand, Operands, Queue,
    ReduceOp, Result, Route, Scoped, Sharing, Span, check, error::invalid,
};

/// The work of one call on [`Cuda`].
///
/// A kernel reads a peer's bytes straight from pinned memory, so a step is one launch. The user's stream
/// and the buffers' owners wait for each step, or in allfold's own calls for what is in flight at the end.
pub struct CudaQueue<'a> {
    device: &'a Cuda,
    element: ElementType,
    reducer: Option<Fold>,
    is_exact: bool,
    /// Whether it is sure to be dropped.
    is_scoped: bool,
    buffers: SmallVec<[Access<'a>; 2]>,
    input: Region,
    /// The call's outputs, then the pools.
    outputs: SmallVec<[Region; 10]>,
    factor: Option<Region>,
    scratch_bytes: usize,
    /// The user's work before the call, until the workspace has been made to wait for it.
    earlier_work: Option<CudaEvent>,
    /// Taken at the first work, so that calls that wait for their turn hold nothing.
    workspace: Option<Workspace>,
}

impl<'a> CudaQueue<'a> {
    pub(super) fn new<T: Element>(
        device: &'a Cuda,
        bindings: Bindings<'a, dyn CudaBuffer<T>, CudaKernel<T>>,
        scoped: Option<Scoped>,
    ) -> Result<Self> {
        let element = bindings.element;
        if !T::can_be_read_as(element) {
            return Err(invalid(format!("a buffer of {} cannot be used as {element}", T::TYPE)));
        }
        let reducer =
            bindings.combine.as_ref().map(|combine| Fold::new(device.gpu, element, combine)).transpose()?;
        refuse_capture(&device.stream)?;
        let mut buffers = SmallVec::new();
        let mut acquire = |mut buffer: Access<'a>| {
            let region = buffer.acquire(&device.stream);
            buffers.push(buffer);
            region
        };
        let input = bindings.input.map(|input| acquire(Access::Read(input))).transpose()?.unwrap_or_default();
        let factor = bindings.factor.map(|factor| acquire(Access::Read(factor))).transpose()?;
        let outputs = bindings
            .outputs
            .into_buffers()
            .map(|output| acquire(Access::Write(output)))
            .collect::<Result<_>>()?;
        Ok(Self {
            device,
            element,
            reducer,
            // Nothing says that a snippet rounds as its twin on the host, or on another GPU, does.
            is_exact: !matches!(bindings.combine, Some(Combine::Kernel(_))),
            is_scoped: scoped.is_some(),
            buffers,
            input,
            outputs,
            factor,
            scratch_bytes: bindings.scratch_bytes,
            earlier_work: Some(device.stream.record_event(None)?),
            workspace: None,
        })
    }

    /// The workspace, which need not be behind the user's work yet.
    fn hold_workspace(&mut self) -> Result<&mut Workspace> {
        match &mut self.workspace {
            Some(workspace) => Ok(workspace),
            none => Ok(none.insert(self.device.gpu.take_workspace()?)),
        }
    }

    fn workspace(&mut self) -> Result<&mut Workspace> {
        let earlier_work = self.earlier_work.take();
        let workspace = self.hold_workspace()?;
        if let Some(event) = earlier_work {
            workspace.work.enqueue().wait(&event)?;
        }
        Ok(workspace)
    }

    /// Valid for the work of [`Self::step`], which no buffer is freed before.
    fn region(&mut self, span: Span) -> Result<Region> {
        let area = match (span.area, self.scratch_bytes) {
            (Area::Input, _) => Some(self.input),
            (Area::Output(index), _) => self.outputs.get(index).copied(),
            (Area::Scratch, bytes) => Some(self.workspace()?.scratch(bytes)?),
        };
        let region = area.and_then(|area| area.part(span.offset, span.len));
        region.ok_or_else(|| check::outside(span))
    }

    fn source(&mut self, operand: Operand<'_>, to: Region) -> Result<Region> {
        let from = match operand {
            Operand::Local(span) => self.region(span)?,
            Operand::Remote(bytes) => self.workspace()?.stage(bytes, to)?,
        };
        // Raw pointers can make two of a call's buffers overlap.
        if from != to && from.overlaps(to) {
            return Err(invalid("an operand overlaps part of its destination"));
        }
        Ok(from)
    }

    fn fold<'o>(
        &mut self,
        fold: Fold,
        to: Span,
        operands: impl IntoIterator<Item = Operand<'o>>,
        epilogue: Epilogue,
    ) -> Result<()> {
        let _mode = RelaxedCapture::enter();
        let to = self.region(to)?;
        let mut addresses = SmallVec::<[u64; 64]>::new();
        for operand in operands {
            addresses.push(self.source(operand, to)?.address);
        }
        let sources = addresses.len();
        addresses.push(to.address);
        // SAFETY: all are the call's own regions or freshly staged, and as long as `to`.
        self.write(to, |stream| unsafe { fold.launch(stream, &addresses, sources, to.len, epilogue) })
    }

    fn add_pool(&mut self, pool: Region) -> Span {
        self.outputs.push(pool);
        Span { area: Area::Output(self.outputs.len() - 1), offset: 0, len: pool.len }
    }

    /// Enqueues work on the call's buffers. Even after a failure, some of it may be in flight.
    fn step<R>(&mut self, enqueue: impl FnOnce(&mut Workspace) -> Result<R>) -> Result<R> {
        let outcome = enqueue(self.workspace()?);
        if !self.is_scoped {
            self.keep_buffers();
        }
        outcome
    }

    fn write(&mut self, to: Region, enqueue: impl FnOnce(&Arc<CudaStream>) -> Result<()>) -> Result<()> {
        self.step(|workspace| workspace.write(to, |work| enqueue(work.enqueue())))
    }

    /// Orders the user's stream and buffers after the work that is still in flight.
    fn keep_buffers(&mut self) {
        let (Some(workspace), stream) = (&mut self.workspace, &self.device.stream) else { return };
        let mut order = || -> Result<()> {
            let Some(end) = workspace.end()? else { return Ok(()) };
            refuse_capture(stream)?;
            stream.wait(end)?;
            self.buffers.iter_mut().try_for_each(|buffer| buffer.release(stream, end))
        };
        // A wait fails only if the work will never run.
        let _ = order().or_else(|_| workspace.wait());
    }
}

impl Queue for CudaQueue<'_> {
    fn copy(&mut self, to: Span, from: Operand<'_>) -> Result<()> {
        check::copy(to, from)?;
        if self.element == DType::Bool.into() {
            return self.fold(Fold::copy(self.device.gpu, self.element), to, [from], Epilogue::Keep);
        }
        let _mode = RelaxedCapture::enter();
        let to = self.region(to)?;
        match self.source(from, to)? {
            from if from == to => Ok(()),
            // SAFETY: both are the call's own regions or freshly staged.
            from => self.write(to, |stream| unsafe { driver::copy(stream, to, from) }),
        }
    }

    fn reduce(&mut self, to: Span, operands: Operands<'_>, divisor: Option<f64>) -> Result<()> {
        let reducer = self.reducer.ok_or_else(|| invalid("the call was begun with no reduction"))?;
        check::reduce(self.element, to, operands)?;
        self.fold(reducer, to, operands.iter(), divisor.map_or(Epilogue::Keep, Epilogue::Divide))
    }

    fn scale(&mut self, to: Span, from: Span, factor: Option<f64>) -> Result<()> {
        check::scale(self.element, to, from)?;
        let epilogue = factor.map(Epilogue::Multiply).or(self.factor.map(Epilogue::MultiplyBy));
        let epilogue = epilogue.ok_or_else(|| invalid("the call was begun with no factor"))?;
        let product = Fold::builtin(self.device.gpu, self.element, ReduceOp::Prod)?;
        self.fold(product, to, [Operand::Local(from)], epilogue)
    }

    fn is_staged(&self) -> bool {
        true
    }

    fn is_exact(&self) -> bool {
        self.is_exact
    }

    fn start_download(&mut self, from: Span) -> Result<Download> {
        let _mode = RelaxedCapture::enter();
        let from = self.region(from)?;
        // SAFETY: it is one of the call's own regions.
        self.step(|workspace| unsafe { workspace.start_download(from) })
    }

    fn poll_download(&mut self, download: Download) -> Result<Option<&[u8]>> {
        let _mode = RelaxedCapture::enter();
        self.workspace()?.poll_download(download)
    }

    fn end_download(&mut self, download: Download) {
        if let Some(workspace) = &mut self.workspace {
            workspace.end_download(download);
        }
    }

    fn has_room(&mut self) -> Result<bool> {
        let _mode = RelaxedCapture::enter();
        self.workspace.as_mut().map_or(Ok(true), Workspace::has_room)
    }

    fn is_finished(&mut self) -> Result<bool> {
        let _mode = RelaxedCapture::enter();
        match &self.earlier_work {
            Some(event) => Ok(event.try_is_complete()?),
            None => self.workspace()?.is_idle(),
        }
    }

    fn sharing(&mut self) -> Option<&mut dyn Sharing> {
        if self.device.is_direct { Some(self) } else { None }
    }
}

impl Sharing for CudaQueue<'_> {
    fn grow_scratch(&mut self, bytes: usize) -> Result<()> {
        self.scratch_bytes = self.scratch_bytes.max(bytes);
        Ok(())
    }

    fn has_pools(&self) -> bool {
        true
    }

    fn export(&mut self, _: bool) -> Result<Option<Export>> {
        let _mode = RelaxedCapture::enter();
        let (gpu, workspace) = (self.device.gpu, self.hold_workspace()?);
        if workspace.pool.is_none() {
            workspace.pool = gpu.pools.take()?;
        }
        let Some((region, handle)) =
            workspace.pool.as_ref().map(|pool| (pool.region, pool.ipc_handle().to_vec()))
        else {
            return Ok(None);
        };
        Ok(Some(Export { route: Route::DeviceToDevice, handle, pool: Some(self.add_pool(region)) }))
    }

    fn import(&mut self, ipc_handle: &[u8]) -> Option<Import> {
        let _mode = RelaxedCapture::enter();
        let gpu = self.device.gpu;
        let workspace = self.hold_workspace().ok()?;
        let pool = gpu.peer_pools.open(ipc_handle)?;
        workspace.peer_pools.push(pool.clone());
        Some(Import::Pool(self.add_pool(pool.region), pool))
    }

    fn mark(&mut self) -> Result<u64> {
        let _mode = RelaxedCapture::enter();
        self.workspace()?.work.mark()
    }

    fn has_passed(&mut self, mark: u64) -> Result<bool> {
        let _mode = RelaxedCapture::enter();
        self.workspace()?.work.has_passed(mark)
    }
}

impl Drop for CudaQueue<'_> {
    fn drop(&mut self) {
        // cudarc may free the buffers on this thread next, and binds no context for that. An error
        // that it has kept from earlier would stop what follows here.
        let context = self.device.stream.context().clone();
        let kept_error = context.check_err();
        let _ = context.bind_to_thread();
        let _mode = RelaxedCapture::enter();
        self.keep_buffers();
        if let Some(workspace) = self.workspace.take() {
            self.device.gpu.return_workspace(workspace);
        }
        context.record_err(kept_error);
    }
}
