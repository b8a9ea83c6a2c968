//! A user's own device, queue and buffers.

use std::{
    sync::{
        Arc, Barrier,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    time::Duration,
};

use allfold::{
    ErrorKind, Host, Local, RankDevice, ReduceOp, Wgpu, WgpuBuffer,
    wgpu::{self, BufferUsages},
};
use allfold_tests::{Links, TypedDevice};

use crate::{GPU, assert_refused, own_device};

const USAGES: BufferUsages =
    BufferUsages::STORAGE.union(BufferUsages::COPY_SRC).union(BufferUsages::COPY_DST);

fn create_buffer(gpu: &Wgpu, size: u64, usage: BufferUsages) -> wgpu::Buffer {
    gpu.device().create_buffer(&wgpu::BufferDescriptor {
        label: None,
        size,
        usage,
        mapped_at_creation: false,
    })
}

/// Submits the user's own shader, which triples each element, and does not wait for it.
fn triple(gpu: &Wgpu, buffer: &wgpu::Buffer) {
    let source = "@group(0) @binding(0) var<storage, read_write> values: array<u32>;
        @compute @workgroup_size(64) fn main(@builtin(global_invocation_id) id: vec3u) { values[id.x] *= 3; }";
    let device = gpu.device();
    let source = wgpu::ShaderSource::Wgsl(source.into());
    let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
        label: None,
        layout: None,
        module: &device.create_shader_module(wgpu::ShaderModuleDescriptor { label: None, source }),
        entry_point: None,
        compilation_options: Default::default(),
        cache: None,
    });
    let bindings = device.create_bind_group(&wgpu::BindGroupDescriptor {
        label: None,
        layout: &pipeline.get_bind_group_layout(0),
        entries: &[wgpu::BindGroupEntry { binding: 0, resource: buffer.as_entire_binding() }],
    });
    let mut encoder = device.create_command_encoder(&Default::default());
    let mut pass = encoder.begin_compute_pass(&Default::default());
    pass.set_pipeline(&pipeline);
    pass.set_bind_group(0, &bindings, &[]);
    pass.dispatch_workgroups(buffer.size() as u32 / 256, 1, 1);
    drop(pass);
    gpu.queue().submit([encoder.finish()]);
}

fn ramp(times: u32) -> Vec<u32> {
    (1..=1 << 18).map(|at| at * times).collect()
}

/// A user's buffer, with a write of `values` that has not been submitted.
fn written(gpu: &Wgpu, values: &[u32]) -> WgpuBuffer<u32> {
    let buffer = create_buffer(gpu, size_of_val(values) as u64, USAGES);
    gpu.queue().write_buffer(&buffer, 0, bytemuck::cast_slice(values));
    gpu.view(&buffer, ..).unwrap()
}

#[test]
fn calls_are_ordered_with_the_users_work() {
    Links::Shm.run(2, |world| {
        let gpu = own_device(Default::default());
        let mut view = written(&gpu, &ramp(world.rank() as u32 + 1));
        world.on(&gpu).all_reduce(&mut view, ReduceOp::Sum).unwrap();
        triple(&gpu, view.buffer());
        let (mut view, _) = world.on(&gpu).non_blocking().all_reduce(view, ReduceOp::Sum).wait().unwrap();
        let mut other = written(&gpu, &ramp(2));
        triple(&gpu, view.buffer());
        Local::new([(&gpu, &mut view), (&gpu, &mut other)]).all_reduce(ReduceOp::Sum).unwrap();
        triple(&gpu, other.buffer());
        assert!(gpu.get(&view) == ramp(56) && gpu.get(&other) == ramp(168));
    });
}

/// A flag that is set when the queue is next seen to have done the work that it has now.
fn completion(gpu: &Wgpu) -> Arc<AtomicBool> {
    let done = Arc::new(AtomicBool::new(false));
    let flag = done.clone();
    gpu.queue().on_submitted_work_done(move || flag.store(true, SeqCst));
    done
}

#[test]
fn a_barrier_waits_for_the_devices_work() {
    let gpu = own_device(Default::default());
    let view = written(&gpu, &ramp(1));
    triple(&gpu, view.buffer());
    let done = completion(&gpu);
    Links::Memory.run(2, |world| {
        if world.rank() == 0 { world.on::<u32, _>(&gpu).barrier().map(drop) } else { world.barrier() }
            .unwrap();
        assert!(done.load(SeqCst));
    });
}

#[test]
fn a_local_call_waits_only_on_a_device_that_allfold_opened() {
    // No work is as quick as this deadline, and a call that does not wait never looks at it.
    let sum_at_once = |gpu: &Wgpu| {
        let (mut a, mut b) = (gpu.put(&ramp(1).repeat(8)), gpu.put(&ramp(2).repeat(8)));
        let outcome =
            Local::new([(gpu, &mut a), (gpu, &mut b)]).timeout(Duration::ZERO).all_reduce(ReduceOp::Sum);
        // The work in flight still reads it.
        drop(a);
        assert!(gpu.get(&b) == ramp(3).repeat(8));
        outcome
    };
    sum_at_once(&own_device(Default::default())).unwrap();
    // A fast GPU, or a busy CPU, can finish before the first look.
    let late = (0..20).map(|_| sum_at_once(&GPU)).find(Result::is_err).expect("a call that waits");
    assert_refused(late, ErrorKind::Device, "did not finish within");
}

#[test]
fn a_buffer_dropped_after_a_timeout_harms_no_other() {
    let (gpu, timed_out) = (own_device(Default::default()), Barrier::new(2));
    Links::Shm.run(2, |world| {
        let doomed = world.group("doomed", &[0, 1]).unwrap();
        if world.rank() == 0 {
            let on = doomed.on(&gpu).timeout(Duration::from_millis(1));
            assert_refused(
                on.all_reduce(&mut gpu.put(&ramp(5).repeat(8)), ReduceOp::Sum),
                ErrorKind::Timeout,
                "",
            );
        }
        timed_out.wait();
        let mut fresh = gpu.put(&ramp(world.rank() as u32 + 1));
        world.on(&gpu).all_reduce(&mut fresh, ReduceOp::Sum).unwrap();
        assert!(gpu.get(&fresh) == ramp(3));
    });
}

#[test]
fn a_destroyed_device_fails_the_call_on_every_rank() {
    Links::Memory.run(2, |world| {
        let gpu = own_device(Default::default());
        let mut buffer = gpu.put(&[1u32, 2]);
        world.on(&gpu).all_reduce(&mut buffer, ReduceOp::Sum).unwrap();
        world.barrier().unwrap();
        if world.rank() == 1 {
            gpu.device().destroy();
        }
        let outcome = world.barrier().and_then(|()| world.on(&gpu).all_reduce(&mut buffer, ReduceOp::Sum));
        assert_refused(outcome, ErrorKind::Device, "wgpu");
    });
}

/// Staging buffers are numbered as they are made, and the latest is always kept.
fn staging_buffers_made(gpu: &Wgpu) -> usize {
    let report = gpu.device().generate_allocator_report().expect("a back end that lists its memory");
    let numbers = report.allocations.iter().filter_map(|found| found.name.strip_prefix("allfold staging "));
    numbers.map(|number| number.parse::<usize>().unwrap() + 1).max().unwrap()
}

#[test]
fn staging_buffers_are_reused_from_step_to_step() {
    let gpu = own_device(Default::default());
    Links::Shm.run(2, |world| {
        // Each call downloads 256 segments, and uploads as many.
        for _ in 0..4 {
            if world.rank() == 0 {
                world.on(&gpu).segment_bytes(4096).all_reduce(&mut gpu.put(&ramp(1)), ReduceOp::Sum)
            } else {
                world.on(&Host).segment_bytes(4096).all_reduce(&mut ramp(2), ReduceOp::Sum)
            }
            .unwrap();
        }
    });
    let made = staging_buffers_made(&gpu);
    assert!(made <= 32, "{made} buffers were made");
}

#[test]
fn a_missing_type_is_named_and_can_still_be_moved() {
    let gpu = own_device(Default::default());
    Links::Memory.run(2, |world| {
        let mut doubles = gpu.put(&[world.rank() as f64 + 0.1]);
        let outcome = world.on(&gpu).all_reduce(&mut doubles, ReduceOp::Sum);
        assert_refused(outcome, ErrorKind::Unsupported, "reducing f64 needs the wgpu feature SHADER_INT64");
        let outcome = world.on(&gpu).all_reduce(&mut gpu.put(&[1u64]), ReduceOp::Max);
        assert_refused(outcome, ErrorKind::Unsupported, "reducing u64 needs");
        world.on(&gpu).broadcast(&mut doubles, 1).unwrap();
        assert_eq!(gpu.get(&doubles), [1.1]);
    });
}

#[test]
fn buffers_that_cannot_serve_are_refused() {
    let (gpu, invalid) = (own_device(Default::default()), ErrorKind::InvalidArgument);
    let view = |size, usage, elements| gpu.view::<u8>(&create_buffer(&gpu, size, usage), elements);
    assert_refused(view(8, BufferUsages::STORAGE, 0..8), invalid, "lacks the usage COPY_SRC | COPY_DST");
    assert_refused(view(8, USAGES, 4..9), invalid, "4..9 is not within a buffer of 8 u8");
    assert_refused(view(7, USAGES, 0..7), invalid, "multiple of 4");
    assert_refused(gpu.view::<u8>(&create_buffer(&GPU, 8, USAGES), ..), invalid, "cannot use the buffer");
    assert_refused(Wgpu::new(gpu.device(), GPU.queue()), invalid, "another device");
    assert_refused(RankDevice::<u8>::allocate(&gpu, 1 << 30), ErrorKind::Unsupported, "max_buffer_size");
    Links::Memory.run(1, |world| {
        let outcome = world.on(&gpu).all_reduce(&mut GPU.put(&[1u32]), ReduceOp::Sum);
        assert_refused(outcome, invalid, "another wgpu device");
    });
}
