//! Compiling the variants of a shader, and keeping them.

use std::collections::HashMap;

use parking_lot::Mutex;

use super::{
    errors::checked,
    source::{ENTRY_POINT, ShaderSource, Variant},
};
use crate::{Result, error::failed};

/// The shader of one type and arithmetic. Each variant is compiled on first use.
pub struct Shader {
    pub source: ShaderSource,
    pipelines: Mutex<HashMap<Variant, Pipeline>>,
}

/// A compiled [`Variant`]. Binding 0 is its step, and the next `slots` are buffers.
#[derive(Clone)]
pub struct Pipeline {
    pub compute: wgpu::ComputePipeline,
    pub layout: wgpu::BindGroupLayout,
    pub slots: usize,
}

impl Shader {
    pub fn new(source: ShaderSource) -> Self {
        Self { source, pipelines: Mutex::default() }
    }

    pub fn pipeline(&self, device: &wgpu::Device, variant: Variant) -> Result<Pipeline> {
        let mut pipelines = self.pipelines.lock();
        if let Some(pipeline) = pipelines.get(&variant) {
            return Ok(pipeline.clone());
        }
        let pipeline = self.compile(device, &variant)?;
        pipelines.insert(variant, pipeline.clone());
        Ok(pipeline)
    }

    fn compile(&self, device: &wgpu::Device, variant: &Variant) -> Result<Pipeline> {
        let module = create_module(device, self.source.text(variant))?;
        checked(device, || {
            let compute = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
                label: Some("allfold"),
                layout: None,
                module: &module,
                entry_point: Some(ENTRY_POINT),
                compilation_options: Default::default(),
                cache: None,
            });
            Pipeline { layout: compute.get_bind_group_layout(0), compute, slots: variant.slots() }
        })
    }
}

/// Compiles `source`, or fails with the compiler's text, which wgpu's own error leaves out.
fn create_module(device: &wgpu::Device, source: String) -> Result<wgpu::ShaderModule> {
    let (label, source) = (Some("allfold"), wgpu::ShaderSource::Wgsl(source.into()));
    let mut messages = Vec::new();
    let module = checked(device, || {
        let module = device.create_shader_module(wgpu::ShaderModuleDescriptor { label, source });
        messages = pollster::block_on(module.get_compilation_info()).messages;
        module
    });
    let text: String = messages.into_iter().map(|message| message.message).collect();
    module.map_err(|error| if text.is_empty() { error } else { failed(text.trim()) })
}
