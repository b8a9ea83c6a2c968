//! Finding and opening a GPU, for users who have no device yet.

use wgpu::{Backends, DeviceType, Features};

use super::device::Wgpu;
use crate::{
    Result,
    error::{failed, unsupported},
};

impl Wgpu {
    /// This machine's adapters: discrete GPUs, then integrated ones, and software last.
    ///
    /// wgpu's own variables apply, such as `WGPU_BACKEND`.
    pub fn adapters() -> Vec<wgpu::Adapter> {
        let instance = wgpu::Instance::new(wgpu::InstanceDescriptor::new_without_display_handle_from_env());
        let mut adapters = pollster::block_on(instance.enumerate_adapters(Backends::all()));
        adapters.sort_by_cached_key(|adapter| match adapter.get_info().device_type {
            DeviceType::DiscreteGpu => 0,
            DeviceType::IntegratedGpu => 1,
            DeviceType::VirtualGpu | DeviceType::Other => 2,
            DeviceType::Cpu => 3,
        });
        adapters
    }

    /// Opens a new device on [`Wgpu::adapters`]`()[index]`, with its full limits and features.
    ///
    /// Local collectives on it have finished when they return.
    pub fn open(index: usize) -> Result<Self> {
        let adapters = Self::adapters();
        let adapter = adapters.get(index).ok_or_else(|| match adapters.len() {
            0 => unsupported(
                "wgpu found no adapter; install the GPU's Vulkan driver, or one in software \
                 (on Debian and Ubuntu: apt-get install mesa-vulkan-drivers libvulkan1)",
            ),
            count => unsupported(format!("there is no wgpu adapter {index}; the last is {}", count - 1)),
        })?;
        // The first needs an unsafe opt-in. wgpu warns of the second on a discrete GPU.
        let unwanted = Features::all_experimental_mask() | Features::MAPPABLE_PRIMARY_BUFFERS;
        let descriptor = wgpu::DeviceDescriptor {
            label: Some("allfold"),
            required_features: adapter.features() - unwanted,
            required_limits: adapter.limits(),
            ..Default::default()
        };
        let (device, queue) = pollster::block_on(adapter.request_device(&descriptor))
            .map_err(|error| failed(format!("cannot open {}: {error}", adapter.get_info().name)))?;
        Ok(Self { is_blocking: true, ..Self::new(&device, &queue)? })
    }
}
