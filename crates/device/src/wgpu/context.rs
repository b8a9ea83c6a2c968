//! What all calls on one wgpu device share.

use std::{collections::HashMap, sync::Arc};

use parking_lot::Mutex;
use wgpu::BufferUsages;

use super::{
    errors::catch_panic,
    pool::{Pool, create_buffer},
    shader::Shader,
    source::{ShaderSource, VECTOR_BYTES, WORKGROUP_SIZE},
};
use crate::{
    DType, Result,
    error::{failed, unsupported},
};

/// The buffers that a call's own shaders bind: its input, an output and its scratch.
pub const CALL_SLOTS: usize = 3;
/// Each further slot is one more case in every read and write of the shader.
pub const MAX_SLOTS: usize = 16;
/// The bytes that a batch usually uploads at most: several frames, and a short wait for the first.
const BATCH_BYTES: u64 = 1 << 20;
/// Keeps a shader's addresses within 32 bits.
const MAX_WINDOW_BYTES: u64 = 1 << 30;
const MIN_WINDOW_BYTES: u64 = 64 << 10;
const MIN_POOLED_BYTES: u64 = 4 << 10;

pub struct Context {
    pub device: wgpu::Device,
    pub queue: wgpu::Queue,
    pub limits: Limits,
    pub pool: Pool,
    /// Fills the slots that a dispatch does not use, each with a range of its own.
    pub placeholder: wgpu::Buffer,
    shaders: Mutex<HashMap<DType, Arc<Shader>>>,
}

/// The device's limits, as they bear on steps.
pub struct Limits {
    /// The most buffers that one dispatch binds, besides its step.
    pub slots: usize,
    /// What a binding's offset is a multiple of.
    pub alignment: u64,
    /// The largest binding.
    pub window_bytes: u64,
    /// The most bytes of a destination that one dispatch writes.
    pub dispatch_bytes: u64,
    /// The most workgroups in a row, and the most rows.
    pub workgroups: u32,
    /// The usual capacity of a batch.
    pub batch_bytes: u64,
    /// The largest buffer.
    pub buffer_bytes: u64,
}

impl Limits {
    fn of(limits: &wgpu::Limits) -> Result<Self> {
        let bindings = limits.max_storage_buffers_per_shader_stage as usize;
        let window_bytes =
            limits.max_storage_buffer_binding_size.min(limits.max_buffer_size).min(MAX_WINDOW_BYTES);
        let workgroup = limits.max_compute_invocations_per_workgroup.min(limits.max_compute_workgroup_size_x);
        let workgroups = limits.max_compute_workgroups_per_dimension.min(u16::MAX.into());
        if bindings <= CALL_SLOTS
            || window_bytes < MIN_WINDOW_BYTES
            || workgroup < WORKGROUP_SIZE
            || workgroups == 0
        {
            return Err(unsupported(format!(
                "the wgpu device's limits must allow compute shaders with {WORKGROUP_SIZE} invocations a \
                 workgroup and {} storage buffers of {MIN_WINDOW_BYTES} bytes",
                CALL_SLOTS + 1
            )));
        }
        Ok(Self {
            slots: (bindings - 1).min(MAX_SLOTS),
            alignment: VECTOR_BYTES.max(limits.min_storage_buffer_offset_alignment.into()),
            window_bytes,
            // A destination that starts within a word takes one more invocation.
            dispatch_bytes: (4 * (u64::from(workgroups).pow(2) * u64::from(WORKGROUP_SIZE) - 1))
                .min(window_bytes / 2),
            workgroups,
            // A batch's arena is twice as large, and is bound whole.
            batch_bytes: BATCH_BYTES.min(1 << (window_bytes / 2).ilog2()),
            buffer_bytes: limits.max_buffer_size,
        })
    }
}

impl Context {
    pub fn new(device: wgpu::Device, queue: wgpu::Queue) -> Result<Self> {
        let limits = Limits::of(&device.limits())?;
        let placeholder = create_buffer(
            &device,
            "allfold placeholder",
            MAX_SLOTS as u64 * limits.alignment,
            BufferUsages::STORAGE,
        )?;
        Ok(Self { device, queue, limits, pool: Pool::default(), placeholder, shaders: Mutex::default() })
    }

    /// A pooled buffer of `bytes` or more, with any contents.
    pub fn borrow_buffer(&self, usage: BufferUsages, bytes: u64) -> Result<wgpu::Buffer> {
        let class = bytes.max(MIN_POOLED_BYTES).next_power_of_two();
        let size = if class <= self.limits.buffer_bytes { class } else { bytes.next_multiple_of(4) };
        self.pool.take_or_create(&self.device, usage, size)
    }

    /// The shader of the built-in operations on `dtype`.
    pub fn shader(&self, dtype: DType) -> Arc<Shader> {
        let new = || Arc::new(Shader::new(ShaderSource::builtin(dtype)));
        self.shaders.lock().entry(dtype).or_insert_with(new).clone()
    }

    /// Fails unless the device has the `features` that reducing `what` needs.
    pub fn require(&self, features: wgpu::Features, what: impl std::fmt::Display) -> Result<()> {
        let missing = features - self.device.features();
        if missing.is_empty() {
            return Ok(());
        }
        let names: Vec<&str> = missing.iter_names().map(|(name, _)| name).collect();
        Err(unsupported(format!(
            "reducing {what} needs the wgpu feature {}, which this device on {} was made without",
            names.join(" and "),
            self.device.adapter_info().name
        )))
    }

    /// Runs the callbacks of the work that has completed, without waiting.
    pub fn poll(&self) -> Result<()> {
        let polled = catch_panic(|| self.device.poll(wgpu::PollType::Poll))?;
        polled.map(drop).map_err(|error| failed(format!("wgpu: {error}")))
    }
}
