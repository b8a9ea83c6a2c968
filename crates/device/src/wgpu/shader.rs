//! Joining WGSL fragments into a shader, and compiling it.

use std::collections::{HashMap, HashSet};

use allfold_kernels::wgsl;
use parking_lot::Mutex;

use super::errors::checked;
use crate::{DType, Result, error::failed};

/// The most that every Vulkan device allows. A GPU starts only so many workgroups a second.
pub const WORKGROUP_SIZE: u32 = 128;
/// Every name that the fragments declare gets this prefix, so that a user's source may have any other.
const PREFIX: &str = "allfold_";

/// The shader of one type and arithmetic, compiled for each number of slots on first use.
pub struct Shader {
    element_bytes: usize,
    fragments: String,
    /// A user's source, and the code that joins it to the fragments.
    user_source: String,
    pipelines: Mutex<HashMap<usize, Pipeline>>,
}

/// A compiled [`Shader`]. Binding 0 is its step, and the next `slots` are buffers.
#[derive(Clone)]
pub struct Pipeline {
    pub compute: wgpu::ComputePipeline,
    pub layout: wgpu::BindGroupLayout,
    pub slots: usize,
    /// The bytes that one invocation writes: a word, or an element if that is longer.
    pub unit_bytes: u64,
}

/// The fragment that says how `dtype` is stored.
pub fn format_of(dtype: DType) -> &'static str {
    match dtype {
        DType::I8 | DType::I16 | DType::I32 => wgsl::SIGNED,
        DType::U8 | DType::U16 | DType::U32 | DType::F32 => wgsl::UNSIGNED,
        DType::I64 => wgsl::SIGNED_LONG,
        DType::U64 | DType::F64 => wgsl::UNSIGNED_LONG,
        DType::F16 => wgsl::F16,
        DType::Bf16 => wgsl::BF16,
        DType::Bool => wgsl::BOOL,
    }
}

impl Shader {
    pub fn builtin(dtype: DType) -> Self {
        let arithmetic = match dtype {
            DType::F64 => wgsl::DOUBLE,
            _ if dtype.is_float() => wgsl::SINGLE,
            _ => wgsl::INTEGER,
        };
        Self::new(dtype.size(), &[format_of(dtype), arithmetic], String::new())
    }

    /// `user_source` comes first, so that errors have its line numbers. It uses and declares the
    /// fragments' names with their prefix.
    pub fn new(element_bytes: usize, fragments: &[&str], user_source: String) -> Self {
        Self { element_bytes, fragments: fragments.join("\n"), user_source, pipelines: Mutex::default() }
    }

    pub fn pipeline(&self, device: &wgpu::Device, slots: usize) -> Result<Pipeline> {
        let mut pipelines = self.pipelines.lock();
        if let Some(pipeline) = pipelines.get(&slots) {
            return Ok(pipeline.clone());
        }
        let pipeline = self.compile(device, slots)?;
        pipelines.insert(slots, pipeline.clone());
        Ok(pipeline)
    }

    fn compile(&self, device: &wgpu::Device, slots: usize) -> Result<Pipeline> {
        let (lanes, words) = (4usize.div_ceil(self.element_bytes), self.element_bytes.div_ceil(4));
        let constants = format!(
            "const LANES = {lanes}u;\nconst WORDS = {words}u;\nconst WORKGROUP_SIZE = {WORKGROUP_SIZE}u;"
        );
        let own = [&constants, wgsl::FOLD, &bindings(slots), &self.fragments].join("\n");
        let module = create_module(device, format!("{}\n{}", self.user_source, prefixed(&own)))?;
        checked(device, || {
            let compute = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
                label: Some("allfold"),
                layout: None,
                module: &module,
                entry_point: Some(&format!("{PREFIX}fold")),
                compilation_options: Default::default(),
                cache: None,
            });
            Pipeline {
                layout: compute.get_bind_group_layout(0),
                compute,
                slots,
                unit_bytes: 4 * words as u64,
            }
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

/// Declares `slots` buffers, and `read_word` and `write_word`, which choose among them.
///
/// All are writable, since wgpu refuses one buffer that is bound both ways. An operand that is
/// shifted into line reaches one word outside its binding; those bits are never stored.
fn bindings(slots: usize) -> String {
    let each = |line: &dyn Fn(usize) -> String| (1..=slots).map(line).collect::<Vec<_>>().join("\n");
    let buffers = each(&|n| format!("@group(0) @binding({n}) var<storage, read_write> slot{n}: array<u32>;"));
    let reads = each(&|n| format!("case {n}u: {{ return slot{n}[min(word, arrayLength(&slot{n}) - 1u)]; }}"));
    let writes = each(&|n| format!("case {n}u: {{ slot{n}[word] = bits; }}"));
    format!(
        "{buffers}
fn read_word(slot: u32, word: u32) -> u32 {{
    switch slot {{
        {reads}
        default: {{ return job.words[min(word, arrayLength(&job.words) - 1u)]; }}
    }}
}}
fn write_word(slot: u32, word: u32, bits: u32) {{
    switch slot {{
        {writes}
        default: {{}}
    }}
}}"
    )
}

/// `source`, with [`PREFIX`] on each name that it declares or leaves for others to declare.
fn prefixed(source: &str) -> String {
    let is_separator = |c: char| !c.is_ascii_alphanumeric() && c != '_';
    let mut names = HashSet::from(["Value", "widen", "narrow", "operate", "finish"]);
    for line in source.lines().filter(|line| !line.starts_with([' ', '/'])) {
        let mut words = line.split(is_separator).filter(|word| !word.is_empty());
        names.extend(match words.find(|word| ["alias", "const", "fn", "struct", "var"].contains(word)) {
            // Its address space and its access come first.
            Some("var") => words.nth(2),
            _ => words.next(),
        });
    }
    let is_name = |token: &str| names.contains(token.trim_end_matches(is_separator));
    let tokens = source.split_inclusive(is_separator);
    tokens.flat_map(|token| [if is_name(token) { PREFIX } else { "" }, token]).collect()
}
