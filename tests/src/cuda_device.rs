//! The suite's adapters for CUDA. cudarc's own copies take only the types that it knows.
#![allow(unsafe_code)]

use allfold::{
    Cuda, CudaBuffer, Element, RankDevice,
    cudarc::driver::{CudaSlice, DevicePtrMut, result},
};

use crate::{TestDevice, TypedDevice};

impl TestDevice for Cuda {
    type Device = Self;

    fn device(&self) -> &Self {
        self
    }

    fn upload(&self, bytes: &[u8]) -> CudaSlice<u8> {
        self.put(bytes)
    }

    fn download(&self, buffer: &(dyn CudaBuffer<u8> + 'static)) -> Vec<u8> {
        self.get(buffer)
    }
}

impl<T: Element> TypedDevice<T> for Cuda {
    /// This does not wait, so a call that is not ordered after the stream reads the wrong bytes.
    fn put(&self, elements: &[T]) -> CudaSlice<T> {
        let mut slice = self.allocate(elements.len()).expect("device memory");
        if !elements.is_empty() {
            let (address, _tracked) = slice.device_ptr_mut(self.stream());
            // SAFETY: the slice is as long, and pageable memory has been read when this returns.
            unsafe { result::memcpy_htod_async(address, elements, self.stream().cu_stream()) }
                .expect("an upload");
        }
        slice
    }

    fn get(&self, buffer: &Self::Buffer) -> Vec<T> {
        let (stream, mut elements) = (self.stream(), allfold::bytemuck::zeroed_vec(buffer.len()));
        if !elements.is_empty() {
            stream.context().bind_to_thread().expect("the context");
            // SAFETY: the buffer is as long and holds valid elements, and the copy is waited for.
            unsafe { result::memcpy_dtoh_async(&mut elements, buffer.address(), stream.cu_stream()) }
                .expect("a download");
            stream.synchronize().expect("a download");
        }
        elements
    }
}
