//! Host memory that a call refers to only once it has its turn.
//!
//! [`Host`] takes slices when a call is made, so two queued collectives on one array would hold two
//! `&mut` to it. This device holds addresses, and makes the slices when the call first writes.
#![allow(unsafe_code)]

use std::{
    borrow::{Borrow, BorrowMut},
    sync::Arc,
};

use allfold::{
    Host, RankDevice,
    device::{Area, Bindings, Combine, Operand, Operands, Queue, Result, Span},
};

use crate::{
    devices::Device,
    memory::{Allocation, QueuedCopies, Region},
};

/// It has the call's copies, if that is a queued collective.
#[derive(Clone)]
pub struct LateHost(pub Option<Arc<QueuedCopies>>);

/// A result in new memory.
pub struct NewBuffer {
    region: Region,
    bytes: Vec<u8>,
}

impl Borrow<Region> for NewBuffer {
    fn borrow(&self) -> &Region {
        &self.region
    }
}

impl BorrowMut<Region> for NewBuffer {
    fn borrow_mut(&mut self) -> &mut Region {
        &mut self.region
    }
}

impl Device for LateHost {
    type Span = Region;

    #[inline]
    fn span(region: Region) -> Region {
        region
    }

    fn keep(result: NewBuffer) -> Allocation {
        Allocation::on_host(result.bytes)
    }
}

impl RankDevice<u8> for LateHost {
    type Buffer = Region;
    type Owned = NewBuffer;
    type Kernel = ();
    type Queue<'a> = LateQueue<'a>;

    #[inline]
    fn len(&self, buffer: &Region) -> usize {
        buffer.bytes
    }

    fn allocate(&self, len: usize) -> Result<NewBuffer> {
        let mut bytes: Vec<u8> = Host.allocate(len)?;
        Ok(NewBuffer {
            region: Region { address: bytes.as_mut_ptr().expose_provenance(), bytes: len },
            bytes,
        })
    }

    #[inline]
    fn begin<'a>(&'a self, bindings: Bindings<'a, Region, ()>) -> Result<LateQueue<'a>> {
        if let Some(Combine::Op(op)) = bindings.combine {
            op.check(bindings.element)?;
        }
        Ok(LateQueue { bindings, bound: None, copies: self.0.as_ref() })
    }
}

type HostQueue<'a> = <Host as RankDevice<u8>>::Queue<'a>;

pub struct LateQueue<'a> {
    bindings: Bindings<'a, Region, ()>,
    bound: Option<HostQueue<'a>>,
    copies: Option<&'a Arc<QueuedCopies>>,
}

impl<'a> LateQueue<'a> {
    /// The call's regions, with their values in them.
    #[inline]
    fn ready(&self) -> &Bindings<'a, Region, ()> {
        self.copies.inspect(|copies| copies.begin());
        &self.bindings
    }

    #[inline]
    fn bound(&mut self) -> Result<&mut HostQueue<'a>> {
        match self.bound {
            Some(ref mut queue) => Ok(queue),
            None => self.bind(),
        }
    }

    fn bind(&mut self) -> Result<&mut HostQueue<'a>> {
        let late = self.ready();
        // SAFETY: the call has claimed these regions, and shares them only with its group's other
        // collectives. It is at work, so those have ended or have not begun.
        let mut bindings = unsafe {
            let (input, outputs) =
                (late.input.map(|it| it.as_slice()), late.outputs.iter().map(|it| it.as_mut_slice()));
            let mut bindings = Bindings::new(late.element, input, outputs);
            bindings.factor = late.factor.map(|it| it.as_slice());
            bindings
        };
        bindings.scratch_bytes = late.scratch_bytes;
        if let Some(Combine::Op(op)) = late.combine {
            bindings.combine = Some(Combine::Op(op));
        }
        Ok(self.bound.insert(Host.begin(bindings)?))
    }
}

impl Queue for LateQueue<'_> {
    fn copy(&mut self, to: Span, from: Operand<'_>) -> Result<()> {
        self.bound()?.copy(to, from)
    }

    fn reduce(&mut self, to: Span, operands: Operands<'_>, divisor: Option<f64>) -> Result<()> {
        self.bound()?.reduce(to, operands, divisor)
    }

    fn scale(&mut self, to: Span, from: Span, factor: Option<f64>) -> Result<()> {
        self.bound()?.scale(to, from, factor)
    }

    fn reduce_and_forward(
        &mut self,
        to: Span,
        operands: Operands<'_>,
        divisor: Option<f64>,
        slot: &mut [u8],
    ) -> Result<()> {
        self.bound()?.reduce_and_forward(to, operands, divisor, slot)
    }

    /// Reading binds nothing, so a broadcast's root never holds a `&mut`.
    fn memory(&self, span: Span) -> Option<&[u8]> {
        if let Some(queue) = &self.bound {
            return queue.memory(span);
        }
        let region = match span.area {
            Area::Input => *self.ready().input?,
            Area::Output(index) => **self.ready().outputs.get(index)?,
            Area::Scratch => return None,
        };
        // SAFETY: as in `bind`.
        unsafe { region.as_slice() }.get(span.offset..)?.get(..span.len)
    }

    #[cfg(target_os = "linux")]
    fn sharing(&mut self) -> Option<&mut dyn allfold_device::Sharing> {
        Some(self)
    }
}

#[cfg(target_os = "linux")]
mod sharing {
    use allfold::Route;
    use allfold_device::{Export, Import, Process, Sharing, export_host_memory, locate_host_memory};

    use super::{LateQueue, Operand, Queue, Result, Span};

    /// Lending only reads, so it binds nothing either.
    impl Sharing for LateQueue<'_> {
        fn export(&mut self, allows_single_copy: bool) -> Result<Option<Export>> {
            if let Some(queue) = &mut self.bound {
                return queue.export(allows_single_copy);
            }
            let late = self.ready();
            let regions = late.input.into_iter().chain(late.outputs.iter().map(|region| &**region));
            // SAFETY: as in `bind`.
            let buffers = regions.map(|region| unsafe { region.as_slice() });
            Ok(export_host_memory(buffers, allows_single_copy && late.combine.is_none()))
        }

        fn locate(&self, span: Span, route: Route) -> Option<u64> {
            locate_host_memory(self.memory(span)?, route)
        }

        fn grow_scratch(&mut self, bytes: usize) -> Result<()> {
            self.bound()?.grow_scratch(bytes)
        }

        fn import(&mut self, handle: &[u8]) -> Option<Import> {
            self.bound().ok()?.import(handle)
        }

        fn read(&mut self, to: Span, process: &Process, address: u64) -> Result<bool> {
            self.bound()?.read(to, process, address)
        }

        fn stream(&mut self, to: Span, from: Operand<'_>) -> Result<()> {
            self.bound()?.stream(to, from)
        }
    }
}
