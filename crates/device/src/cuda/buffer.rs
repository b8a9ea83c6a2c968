//! The user's memory on a GPU, and how work on it is ordered with theirs.
#![allow(unsafe_code)]

use std::{
    borrow::{Borrow, BorrowMut},
    marker::PhantomData,
    mem,
    sync::Arc,
};

use cudarc::driver::{
    CudaEvent, CudaSlice, CudaStream, CudaView, CudaViewMut, DevicePtr, DevicePtrMut, DeviceSlice,
};

use super::{
    capture::{RelaxedCapture, refuse_capture},
    device::Cuda,
    driver::Region,
};
use crate::{Element, Result, error::invalid};

/// Elements on a GPU, as calls on [`Cuda`] take them.
///
/// Pass a reference to a [`CudaSlice`] or a [`CudaPointer`], or the result of [`Cuda::view`] or
/// [`Cuda::view_mut`]. A non-blocking call takes the first two by value, and an input in an `Arc` too.
pub trait CudaBuffer<T>: Memory {
    /// The number of elements.
    fn len(&self) -> usize;

    /// Whether there is no element.
    fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The device address of the first element.
    fn address(&self) -> u64;
}

/// A [`CudaBuffer`] without its type. It cannot be named outside this crate, which seals both.
pub trait Memory: Send + Sync {
    /// The stream that frees this memory, if cudarc owns it.
    #[doc(hidden)]
    fn owner_stream(&self) -> Option<&Arc<CudaStream>>;

    /// Puts `stream` after the writes that cudarc has tracked, and tracks its work so far as a read.
    #[doc(hidden)]
    fn read_on(&self, stream: &CudaStream) -> Region;

    /// [`Memory::read_on`] for writing, or `None` for a view that only reads.
    #[doc(hidden)]
    fn write_on(&mut self, stream: &CudaStream) -> Option<Region>;
}

macro_rules! cudarc_buffers {
    ($($type:ty: |$buffer:pat_param, $stream:pat_param| $writable:expr;)*) => {$(
        impl<T: Element> CudaBuffer<T> for $type {
            fn len(&self) -> usize {
                DeviceSlice::len(self)
            }

            fn address(&self) -> u64 {
                let (address, tracked_read) = self.device_ptr(DeviceSlice::stream(self));
                mem::forget(tracked_read);
                address
            }
        }

        impl<T: Element> Memory for $type {
            fn owner_stream(&self) -> Option<&Arc<CudaStream>> {
                Some(DeviceSlice::stream(self))
            }

            fn read_on(&self, stream: &CudaStream) -> Region {
                Region { address: self.device_ptr(stream).0, len: self.num_bytes() }
            }

            fn write_on(&mut self, stream: &CudaStream) -> Option<Region> {
                let (len, $buffer, $stream) = (self.num_bytes(), self, stream);
                $writable.map(|address| Region { address, len })
            }
        }
    )*};
}

cudarc_buffers! {
    CudaSlice<T>: |slice, stream| Some(slice.device_ptr_mut(stream).0);
    CudaViewMut<'_, T>: |view, stream| Some(view.device_ptr_mut(stream).0);
    CudaView<'_, T>: |_, _| None::<u64>;
}

/// Elements at a device address that something other than cudarc owns, such as a tensor.
#[derive(Debug)]
pub struct CudaPointer<T> {
    address: u64,
    len: usize,
    element: PhantomData<fn(T) -> T>,
}

impl<T: Element> CudaPointer<T> {
    /// The `len` elements at `address`, at any alignment.
    ///
    /// # Safety
    ///
    /// They must be in the context of the [`Cuda`] that they are used with. While a call has this
    /// value nothing else may write them, or read them if the call writes. Afterwards they may be
    /// used or freed only in the order of that device's stream: a call that failed, or a local one,
    /// can still have work in flight.
    pub unsafe fn new(address: u64, len: usize) -> Self {
        Self { address, len, element: PhantomData }
    }
}

impl<T: Element> CudaBuffer<T> for CudaPointer<T> {
    fn len(&self) -> usize {
        self.len
    }

    fn address(&self) -> u64 {
        self.address
    }
}

impl<T: Element> Memory for CudaPointer<T> {
    fn owner_stream(&self) -> Option<&Arc<CudaStream>> {
        None
    }

    fn read_on(&self, _: &CudaStream) -> Region {
        Region { address: self.address, len: self.len * size_of::<T>() }
    }

    fn write_on(&mut self, stream: &CudaStream) -> Option<Region> {
        Some(self.read_on(stream))
    }
}

macro_rules! lend_as_buffer {
    ($($owner:ident)*) => {$(
        impl<T: Element> Borrow<dyn CudaBuffer<T>> for $owner<T> {
            fn borrow(&self) -> &(dyn CudaBuffer<T> + 'static) {
                self
            }
        }

        impl<T: Element> BorrowMut<dyn CudaBuffer<T>> for $owner<T> {
            fn borrow_mut(&mut self) -> &mut (dyn CudaBuffer<T> + 'static) {
                self
            }
        }

        impl<T: Element> Borrow<dyn CudaBuffer<T>> for Arc<$owner<T>> {
            fn borrow(&self) -> &(dyn CudaBuffer<T> + 'static) {
                &**self
            }
        }
    )*};
}

lend_as_buffer!(CudaSlice CudaPointer);

impl Cuda {
    /// Part of a slice, as the input of a blocking call.
    pub fn view<'a, T: Element>(view: &'a CudaView<'_, T>) -> &'a (dyn CudaBuffer<T> + 'static) {
        // SAFETY: only the object's lifetime bound changes. The reference still ends with the view,
        // and an unsized object with these methods gives no way to keep anything of it for longer.
        unsafe { mem::transmute::<&'a (dyn CudaBuffer<T> + 'a), _>(view) }
    }

    /// Part of a slice, as the output of a blocking call.
    pub fn view_mut<'a, T: Element>(
        view: &'a mut CudaViewMut<'_, T>,
    ) -> &'a mut (dyn CudaBuffer<T> + 'static) {
        // SAFETY: as in `view`; nor can an unsized object be replaced through the reference.
        unsafe { mem::transmute::<&'a mut (dyn CudaBuffer<T> + 'a), _>(view) }
    }
}

/// A new slice of `len` zeros. cudarc's own call takes only the types that it knows.
pub fn zeros<T: Element>(stream: &Arc<CudaStream>, len: usize) -> Result<CudaSlice<T>> {
    let bytes = len.checked_mul(size_of::<T>());
    let bytes = bytes.ok_or_else(|| invalid(format!("{len} elements of {} are too many", T::TYPE)))?;
    refuse_capture(stream)?;
    let _mode = RelaxedCapture::enter();
    // The driver refuses to allocate nothing.
    let address = stream.alloc_zeros::<u8>(bytes.max(1))?.leak();
    // SAFETY: this stream has just allocated that many bytes, and zeros are a valid `T`.
    let mut slice = unsafe { stream.upgrade_device_ptr(address, len) };
    slice.write_on(stream);
    Ok(slice)
}

/// A buffer of a call, as it is used.
pub enum Access<'a> {
    Read(&'a dyn Memory),
    Write(&'a mut dyn Memory),
}

impl Access<'_> {
    fn owner_stream(&self) -> Option<&Arc<CudaStream>> {
        match self {
            Self::Read(memory) => memory.owner_stream(),
            Self::Write(memory) => memory.owner_stream(),
        }
    }

    /// Orders the user's `stream` with the work that cudarc has tracked, and finds the bytes.
    pub fn acquire(&mut self, stream: &CudaStream) -> Result<Region> {
        if let Some(owner_stream) =
            self.owner_stream().filter(|owner_stream| owner_stream.context() != stream.context())
        {
            let (found, expected) = (owner_stream.context().ordinal(), stream.context().ordinal());
            return Err(invalid(format!(
                "a buffer is in another CUDA context (on device {found}) than the call (on device {expected})"
            )));
        }
        self.refuse_captured_owner(stream)?;
        self.untracked_owner_stream(stream).map_or(Ok(()), |owner_stream| stream.join(owner_stream))?;
        self.track(stream)
    }

    /// Keeps the buffer until `done`, which the user's `stream` has been made to wait for.
    pub fn release(&mut self, stream: &CudaStream, done: &CudaEvent) -> Result<()> {
        self.refuse_captured_owner(stream)?;
        self.track(stream)?;
        // cudarc keeps the errors of its tracking for later.
        stream.context().check_err()?;
        Ok(self.untracked_owner_stream(stream).map_or(Ok(()), |owner_stream| owner_stream.wait(done))?)
    }

    fn refuse_captured_owner(&self, stream: &CudaStream) -> Result<()> {
        let other = self.owner_stream().filter(|owner_stream| ***owner_stream != *stream);
        other.map_or(Ok(()), |owner_stream| refuse_capture(owner_stream))
    }

    fn track(&mut self, stream: &CudaStream) -> Result<Region> {
        match self {
            Self::Read(memory) => Ok(memory.read_on(stream)),
            Self::Write(memory) => {
                memory.write_on(stream).ok_or_else(|| invalid("a `CudaView` cannot be written"))
            }
        }
    }

    /// The other stream that fills and frees this buffer, where cudarc does not order the two.
    fn untracked_owner_stream(&self, stream: &CudaStream) -> Option<&Arc<CudaStream>> {
        let tracks = |stream: &CudaStream| stream.context().is_managing_stream_synchronization();
        self.owner_stream()
            .filter(|owner_stream| ***owner_stream != *stream && !(tracks(stream) && tracks(owner_stream)))
    }
}
