//! The wgpu device, on the first adapter. Without a GPU that is lavapipe, which runs on the CPU.

mod cases;
mod conformance;
mod kernels;
mod local;
mod own_device;
mod queue;

use std::sync::LazyLock;

use allfold::{Element, ErrorKind, Wgpu, WgpuBuffer, wgpu};

/// Ranks share it, so that each shader is compiled once.
static GPU: LazyLock<Wgpu> = LazyLock::new(|| Wgpu::open(0).unwrap());

/// A device as a user would make it: no optional feature, and these limits.
fn own_device(required_limits: wgpu::Limits) -> Wgpu {
    let adapter = Wgpu::adapters().into_iter().next().expect("a wgpu adapter, such as lavapipe");
    let descriptor = wgpu::DeviceDescriptor { required_limits, ..Default::default() };
    let (device, queue) = pollster::block_on(adapter.request_device(&descriptor)).unwrap();
    Wgpu::new(&device, &queue).unwrap()
}

/// The least that allfold works with, so that short buffers need several bindings and dispatches.
fn least_limits() -> wgpu::Limits {
    wgpu::Limits {
        max_storage_buffers_per_shader_stage: 4,
        max_storage_buffer_binding_size: 64 << 10,
        max_compute_workgroups_per_dimension: 7,
        ..Default::default()
    }
}

/// `elements` of the buffer behind `whole`.
fn part<T: Element>(gpu: &Wgpu, whole: &WgpuBuffer<T>, elements: std::ops::Range<usize>) -> WgpuBuffer<T> {
    gpu.view(whole.buffer(), elements).unwrap()
}

#[track_caller]
fn assert_refused<R>(outcome: Result<R, impl Into<allfold::Error>>, kind: ErrorKind, words: &str) {
    let error: allfold::Error = outcome.err().expect("a refusal").into();
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
}
