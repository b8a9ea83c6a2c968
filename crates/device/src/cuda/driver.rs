//! The calls of the driver that cudarc has no safe form of.
#![allow(unsafe_code)]

use std::{
    ffi::{CStr, c_void},
    ptr::NonNull,
    slice,
    sync::Arc,
};

use cudarc::driver::{CudaContext, CudaSlice, CudaStream, DevicePtr, DriverError, result, sys};

use super::{capture::RelaxedCapture, parameters::Pass};
use crate::{DeviceError, Result, error::failed};

/// Beyond the range of every GPU, so the driver takes its most urgent.
const URGENT: i32 = -100;

impl From<DriverError> for DeviceError {
    #[cold]
    fn from(error: DriverError) -> Self {
        let reason = error.error_string().map_or("unknown error".into(), |text| text.to_string_lossy());
        failed(format!("CUDA failed: {reason} ({:?})", error.0))
    }
}

/// Lets kernels of `context` read the plain allocations of `peer`, and tells whether they now can.
pub fn enable_peer_access(context: &CudaContext, peer: &CudaContext) -> bool {
    use sys::CUresult::{CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED, CUDA_SUCCESS};
    // SAFETY: both contexts are alive.
    let enable = || unsafe { sys::cuCtxEnablePeerAccess(peer.cu_ctx(), 0) };
    context.bind_to_thread().is_ok()
        && matches!(enable(), CUDA_SUCCESS | CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED)
}

/// A stream for the rest of the process, ahead of the user's kernels since peers wait for its work.
///
/// cudarc's own would wait for the whole device, and make it track events on all the user's buffers.
pub fn new_stream(context: &Arc<CudaContext>) -> Result<Arc<CudaStream>> {
    context.bind_to_thread()?;
    let stream = result::stream::create_with_priority(result::stream::StreamKind::NonBlocking, URGENT)?;
    // SAFETY: the stream is of this context, and is never destroyed.
    Ok(unsafe { context.wrap_borrowed_stream(stream) })
}

/// Blocks until `stream` has done its work: the last resort where no stream can be made to wait for it.
pub fn wait(stream: &CudaStream) -> Result<()> {
    // An error that cudarc has kept from earlier would stop the wait.
    let kept_error = stream.context().check_err();
    let outcome = stream.synchronize();
    stream.context().record_err(kept_error);
    Ok(outcome?)
}

/// Device memory with any contents, which comes and goes in the order of `stream`.
pub fn allocate(stream: &Arc<CudaStream>, bytes: usize) -> Result<(CudaSlice<u8>, Region)> {
    // SAFETY: any byte is a valid `u8`.
    let slice = unsafe { stream.alloc(bytes) }?;
    let region = Region { address: slice.device_ptr(stream).0, len: bytes };
    Ok((slice, region))
}

/// Bytes that a GPU can address. It is only a pair of numbers, as a raw pointer is.
///
/// A region is *valid* for some work if it stays allocated until that work has completed, the host
/// leaves it alone meanwhile, and the work leaves valid elements in it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Region {
    pub address: u64,
    pub len: usize,
}

impl Region {
    /// The `len` bytes at `offset`, if they lie within this region.
    pub fn part(self, offset: usize, len: usize) -> Option<Self> {
        (offset.checked_add(len)? <= self.len).then(|| Self { address: self.address + offset as u64, len })
    }

    pub fn overlaps(self, other: Self) -> bool {
        self.address < other.address + other.len as u64 && other.address < self.address + self.len as u64
    }
}

/// Enqueues `to = from`, each on the device or in [`Pinned`] memory.
///
/// # Safety
///
/// Both regions must be valid for the copy.
pub unsafe fn copy(stream: &CudaStream, to: Region, from: Region) -> Result<()> {
    assert_eq!(to.len, from.len);
    stream.context().bind_to_thread()?;
    // SAFETY: the caller's promise, and both have that many bytes.
    Ok(unsafe { sys::cuMemcpyAsync(to.address, from.address, to.len, stream.cu_stream()) }.result()?)
}

/// Enqueues `to = from` between two contexts. The driver goes through the host if it has to.
///
/// # Safety
///
/// Both regions must be in their contexts, and valid for the copy.
pub unsafe fn copy_between(
    stream: &CudaStream,
    to: (&CudaContext, Region),
    from: (&CudaContext, Region),
) -> Result<()> {
    let ((to_context, to), (from_context, from)) = ((to.0.cu_ctx(), to.1), (from.0.cu_ctx(), from.1));
    assert_eq!(to.len, from.len);
    stream.context().bind_to_thread()?;
    // SAFETY: the caller's promise, and both have that many bytes.
    Ok(unsafe {
        result::memcpy_peer_async(
            to_context,
            to.address,
            from_context,
            from.address,
            to.len,
            stream.cu_stream(),
        )
    }?)
}

/// Page-locked host memory, which the GPU reaches at the same address. It is never freed, since
/// freeing waits for the whole device.
pub struct Pinned(NonNull<u8>, usize);

// SAFETY: it owns its memory, as a `Box<[u8]>` does.
unsafe impl Send for Pinned {}

impl Pinned {
    pub fn new(context: &CudaContext, len: usize) -> Result<Self> {
        context.bind_to_thread()?;
        // SAFETY: the memory is zeroed before any use. With no flags it is cached, so quick to read.
        let start = unsafe { result::malloc_host(len, 0) }?.cast::<u8>();
        let start = NonNull::new(start).ok_or_else(|| failed("CUDA gave no pinned memory"))?;
        // SAFETY: `len` bytes were just allocated there.
        unsafe { start.write_bytes(0, len) };
        Ok(Self(start, len))
    }

    pub fn region(&self) -> Region {
        Region { address: self.0.as_ptr().expose_provenance() as u64, len: self.1 }
    }

    /// The first `len` bytes.
    ///
    /// # Safety
    ///
    /// No work may write them while they are borrowed.
    pub unsafe fn read(&self, len: usize) -> &[u8] {
        assert!(len <= self.1);
        // SAFETY: they are within the allocation, and initialised.
        unsafe { slice::from_raw_parts(self.0.as_ptr(), len) }
    }

    /// Puts `bytes` at `offset`, and tells where they are.
    ///
    /// # Safety
    ///
    /// No work in flight may use that place.
    pub unsafe fn write(&mut self, offset: usize, bytes: &[u8]) -> Region {
        let region = self.region().part(offset, bytes.len()).expect("the bytes fit the block");
        // SAFETY: the destination is within the allocation, which `bytes` cannot borrow from.
        unsafe { self.0.as_ptr().add(offset).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        region
    }
}

/// Kernels that stay loaded until the process ends, so that no launch can outlive them.
pub struct Module(sys::CUmodule);

impl Module {
    /// Loads a cubin, or PTX that ends in a zero byte.
    ///
    /// # Safety
    ///
    /// It must be a compiler's whole output, since the driver is given no length.
    pub unsafe fn load(context: &CudaContext, image: &[u8]) -> Result<Self> {
        context.bind_to_thread()?;
        let _mode = RelaxedCapture::enter();
        // SAFETY: the caller's promise.
        Ok(Self(unsafe { result::module::load_data(image.as_ptr().cast()) }?))
    }

    pub fn function(&self, name: &CStr) -> Result<Function> {
        // The driver may load a kernel only now.
        let _mode = RelaxedCapture::enter();
        // SAFETY: the module is loaded.
        Ok(Function(unsafe { result::module::get_function(self.0, name.to_owned()) }?))
    }
}

/// A kernel whose one parameter is a [`Pass`].
#[derive(Clone, Copy)]
pub struct Function(sys::CUfunction);

// SAFETY: the handle never changes or ends, and the driver takes it from any thread.
unsafe impl Send for Function {}
// SAFETY: as above.
unsafe impl Sync for Function {}

impl Function {
    /// Enqueues the kernel on a stream of its own context.
    ///
    /// # Safety
    ///
    /// It must be built on `fold.cu`, and all that `pass` points at must be valid for it.
    pub unsafe fn launch(
        self,
        stream: &CudaStream,
        blocks: u32,
        threads: u32,
        pass: &mut Pass,
    ) -> Result<()> {
        stream.context().bind_to_thread()?;
        let parameters = &mut [std::ptr::from_mut(pass).cast::<c_void>()];
        // SAFETY: the caller's promise, and no thread goes beyond `pass.bytes`.
        Ok(unsafe {
            result::launch_kernel(self.0, (blocks, 1, 1), (threads, 1, 1), 0, stream.cu_stream(), parameters)
        }?)
    }
}
