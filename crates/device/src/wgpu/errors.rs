//! Turns wgpu's error callbacks and panics into results.

use std::panic::{AssertUnwindSafe, catch_unwind};

use wgpu::ErrorFilter;

use crate::{DeviceError, Result, error::failed};

/// Runs `work`, and returns the errors that wgpu would have given to the device's handler, which
/// by default panics.
pub fn checked<R>(device: &wgpu::Device, work: impl FnOnce() -> R) -> Result<R> {
    let filters = [ErrorFilter::Validation, ErrorFilter::Internal, ErrorFilter::OutOfMemory];
    let scopes = filters.map(|filter| device.push_error_scope(filter));
    let outcome = catch_panic(work);
    // Every scope is popped, innermost first. Lack of memory comes first, as the cause of the rest.
    let errors = scopes.into_iter().rev().map(|scope| pollster::block_on(scope.pop()));
    match errors.fold(None, Option::or) {
        Some(error) => Err(failed(format!("wgpu: {}", error.to_string().trim_end()))),
        None => outcome,
    }
}

/// wgpu panics when it finds that the driver has lost a device.
pub fn catch_panic<R>(work: impl FnOnce() -> R) -> Result<R> {
    catch_unwind(AssertUnwindSafe(work)).map_err(|panic| {
        failed(format!(
            "wgpu: {}",
            panic.downcast_ref::<String>().map_or("a fatal error", |text| text.trim_end())
        ))
    })
}

/// wgpu reports the loss of a device only to a callback that belongs to its owner. Here it shows as
/// a staging buffer that cannot be mapped.
pub fn lost() -> DeviceError {
    failed("the wgpu device was lost or destroyed")
}
