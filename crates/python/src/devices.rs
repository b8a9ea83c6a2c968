//! The devices that Python's arrays can be on, and their buffers.
//!
//! Every [`Region`] here comes from [`Borrows`](crate::borrows::Borrows). That has checked that what is
//! written is writable and overlaps nothing else in the call, keeps it alive until the call
//! ends, and has claimed it against other calls. As with any NumPy routine, other code must leave the
//! arrays alone meanwhile.
#![allow(unsafe_code)]

use std::borrow::{Borrow, BorrowMut};

use allfold::{Host, RankDevice, bytemuck};

use crate::memory::{Allocation, Region};

pub trait Device: RankDevice<u8> + Clone + 'static {
    type Span: BorrowMut<Self::Buffer> + Send + Sync + 'static;

    fn span(region: Region) -> Self::Span;

    fn keep(result: Self::Owned) -> Allocation;
}

pub struct HostSpan(Region);

impl Borrow<[u8]> for HostSpan {
    #[inline]
    fn borrow(&self) -> &[u8] {
        // SAFETY: see the top of this file.
        unsafe { self.0.as_slice() }
    }
}

impl BorrowMut<[u8]> for HostSpan {
    #[inline]
    fn borrow_mut(&mut self) -> &mut [u8] {
        // SAFETY: see the top of this file.
        unsafe { self.0.as_mut_slice() }
    }
}

/// The locations of a call that finds extremes, which are aligned unless there are none.
pub struct Locations(pub Region);

impl Borrow<[u64]> for Locations {
    fn borrow(&self) -> &[u64] {
        // SAFETY: see the top of this file.
        bytemuck::try_cast_slice(unsafe { self.0.as_slice() }).unwrap_or_default()
    }
}

impl BorrowMut<[u64]> for Locations {
    fn borrow_mut(&mut self) -> &mut [u64] {
        // SAFETY: see the top of this file.
        bytemuck::try_cast_slice_mut(unsafe { self.0.as_mut_slice() }).unwrap_or_default()
    }
}

impl Device for Host {
    type Span = HostSpan;

    #[inline]
    fn span(region: Region) -> HostSpan {
        HostSpan(region)
    }

    fn keep(result: Vec<u8>) -> Allocation {
        Allocation::on_host(result)
    }
}

#[cfg(feature = "cuda")]
pub use cuda::settle;

#[cfg(not(feature = "cuda"))]
pub fn settle(_: crate::memory::Place) {}

#[cfg(feature = "cuda")]
pub mod cuda {
    use std::{collections::BTreeMap, ptr};

    use allfold::{
        Cuda, CudaBuffer, CudaPointer, Result,
        cudarc::driver::{CudaSlice, result::ctx, sys},
    };
    use allfold_device::{free_after_all_streams, wait_for_stream};
    use parking_lot::Mutex;

    use super::Device;
    use crate::memory::{Allocation, Place, Region};

    /// Runs `call` on a GPU's primary context, which is the one that array libraries use.
    pub fn with<T>(ordinal: usize, stream: usize, call: impl FnOnce(&Cuda) -> Result<T>) -> Result<T> {
        static GPUS: Mutex<BTreeMap<usize, Cuda>> = Mutex::new(BTreeMap::new());
        let known = GPUS.lock().get(&ordinal).cloned();
        if known.is_none() {
            // With no driver, cudarc would panic below.
            Cuda::count()?;
        }
        let _restore = CurrentContext::save();
        let gpu = match known {
            Some(gpu) => gpu,
            None => {
                let gpu = Cuda::new(ordinal)?;
                GPUS.lock().entry(ordinal).or_insert(gpu).clone()
            }
        };
        // SAFETY: the caller named it as a stream of this device.
        let stream =
            unsafe { gpu.stream().context().wrap_borrowed_stream(ptr::with_exposed_provenance_mut(stream)) };
        call(&Cuda::on_stream(stream)?)
    }

    /// Waits for what a failed call has left on the GPU. Its arrays' library would reuse their memory
    /// on other streams.
    pub fn settle(place: Place) {
        if let Place::Cuda { ordinal, stream } = place {
            let _ = with(ordinal, stream, |cuda| Ok(wait_for_stream(cuda.stream())));
        }
    }

    /// Puts the thread's context back when dropped: it is also PyTorch's current device.
    struct CurrentContext(Option<sys::CUcontext>);

    impl CurrentContext {
        fn save() -> Self {
            Self(ctx::get_current().ok().flatten())
        }
    }

    impl Drop for CurrentContext {
        fn drop(&mut self) {
            // SAFETY: it was this thread's context a moment ago.
            let _ = self.0.map(|context| unsafe { ctx::set_current(context) });
        }
    }

    /// A result, which its users may still be reading on streams of their own when they let it go.
    struct Shared(Option<CudaSlice<u8>>);

    impl Drop for Shared {
        fn drop(&mut self) {
            let _restore = CurrentContext::save();
            let _ = self.0.take().map(free_after_all_streams);
        }
    }

    impl Device for Cuda {
        type Span = CudaPointer<u8>;

        fn span(region: Region) -> CudaPointer<u8> {
            // SAFETY: see the top of this file.
            unsafe { CudaPointer::new(region.address as u64, region.bytes) }
        }

        fn keep(result: CudaSlice<u8>) -> Allocation {
            // A slice refers to its stream, which the caller may have destroyed by then.
            let (home, len) = (result.context().default_stream(), result.len());
            // SAFETY: it is the same allocation, and the call's work on it has ended.
            let result = unsafe { home.upgrade_device_ptr::<u8>(result.leak(), len) };
            let region = Region { address: CudaBuffer::address(&result) as usize, bytes: result.len() };
            let place = Place::Cuda { ordinal: result.ordinal(), stream: 0 };
            Allocation { region, place, _owner: Box::new(Shared(Some(result))) }
        }
    }
}
