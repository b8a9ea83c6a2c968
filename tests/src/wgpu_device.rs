//! The suite's adapters for wgpu.

use allfold::{Element, Wgpu, WgpuBuffer};

use crate::{TestDevice, TypedDevice};

impl TestDevice for Wgpu {
    type Device = Self;

    fn device(&self) -> &Self {
        self
    }

    fn upload(&self, bytes: &[u8]) -> WgpuBuffer<u8> {
        self.put(bytes)
    }

    fn download(&self, buffer: &WgpuBuffer<u8>) -> Vec<u8> {
        self.get(buffer)
    }
}

impl<T: Element> TypedDevice<T> for Wgpu {
    fn put(&self, elements: &[T]) -> WgpuBuffer<T> {
        self.upload(elements).expect("an upload")
    }

    fn get(&self, buffer: &WgpuBuffer<T>) -> Vec<T> {
        self.download(buffer).expect("a download")
    }
}
