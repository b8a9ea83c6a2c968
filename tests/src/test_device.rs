//! What the conformance suite needs of a device.

use allfold::{Element, Host, RankDevice, device::LocalDevice};

/// A device, with a way to put bytes on it and to read them back.
///
/// The suite names its element types at run time, so it needs only buffers of bytes.
pub trait TestDevice {
    /// The device under test.
    type Device: RankDevice<u8, Owned: Sync> + Clone + 'static;

    /// The device that calls are made on.
    fn device(&self) -> &Self::Device;

    /// A new buffer that holds exactly `bytes`, which may be empty or of any length.
    fn upload(&self, bytes: &[u8]) -> Owned<Self>;

    /// The bytes of `buffer`, which came from [`TestDevice::upload`] or from a `_new` call.
    fn download(&self, buffer: &Buffer<Self>) -> Vec<u8>;
}

/// What calls on a [`TestDevice`] borrow.
pub type Buffer<D> = <<D as TestDevice>::Device as RankDevice<u8>>::Buffer;

/// What a [`TestDevice`] allocates.
pub type Owned<D> = <<D as TestDevice>::Device as RankDevice<u8>>::Owned;

impl TestDevice for Host {
    type Device = Self;

    fn device(&self) -> &Self {
        self
    }

    fn upload(&self, bytes: &[u8]) -> Vec<u8> {
        bytes.to_vec()
    }

    fn download(&self, buffer: &[u8]) -> Vec<u8> {
        buffer.to_vec()
    }
}

/// A device with a way to put elements of `T` on it, for calls that name their type in Rust.
pub trait TypedDevice<T: Element>: LocalDevice<T> {
    /// A new buffer that holds exactly `elements`.
    fn put(&self, elements: &[T]) -> Self::Owned;

    /// The elements of `buffer`, after the work that the device has been given.
    fn get(&self, buffer: &Self::Buffer) -> Vec<T>;
}

impl<T: Element> TypedDevice<T> for Host {
    fn put(&self, elements: &[T]) -> Vec<T> {
        elements.to_vec()
    }

    fn get(&self, buffer: &[T]) -> Vec<T> {
        buffer.to_vec()
    }
}
