//! The adapters that wgpu finds.

use allfold::{
    Local, ReduceOp, Wgpu,
    wgpu::{Adapter, AdapterInfo, DeviceType, Features},
};
use anyhow::{Result, ensure};

use super::Finding;

const GET_A_DRIVER: &str = "install the GPU's Vulkan driver and the loader (libvulkan1); a container on an \
                            NVIDIA GPU needs NVIDIA_DRIVER_CAPABILITIES=all";

pub fn adapters() -> Vec<Finding> {
    let adapters = Wgpu::adapters();
    if adapters.is_empty() {
        let fix = format!("{GET_A_DRIVER}; mesa-vulkan-drivers has an adapter in software");
        return vec![Finding::good("adapters", "none was found").note(fix)];
    }
    adapters.iter().enumerate().flat_map(|(index, adapter)| examine(index, adapter)).collect()
}

fn examine(index: usize, adapter: &Adapter) -> [Finding; 3] {
    let AdapterInfo { name, backend, device_type, driver_info, .. } = adapter.get_info();
    let (subject, model) = (format!("adapter {index}"), format!("{name}, {backend}, {driver_info}"));
    let works = match sum_on(index) {
        Err(error) => Finding::good(subject, format!("{model}: {error}")).broken("update its driver"),
        // Hardware comes first in the list, so there is none.
        Ok(()) if device_type == DeviceType::Cpu && index == 0 => {
            Finding::good(subject, format!("{model}: in software, so it is slow")).note(GET_A_DRIVER)
        }
        Ok(()) => Finding::good(subject, model),
    };
    let types = match adapter.features().contains(Features::SHADER_INT64) {
        true => Finding::good("  types", "all"),
        false => Finding::good("  types", "it moves i64, u64 and f64, but cannot reduce them")
            .note("reduce those on the host, or use a driver that has SHADER_INT64"),
    };
    let limits = adapter.limits();
    let (buffer, binding) = (limits.max_buffer_size >> 20, limits.max_storage_buffer_binding_size >> 20);
    [works, types, Finding::good("  limits", format!("{buffer} MiB a buffer, {binding} MiB a binding"))]
}

fn sum_on(index: usize) -> Result<()> {
    let gpu = Wgpu::open(index)?;
    let (mut a, mut b) = (gpu.upload(&[1.5f32, -2.0])?, gpu.upload(&[0.25f32, 8.0])?);
    Local::new([(&gpu, &mut a), (&gpu, &mut b)]).all_reduce(ReduceOp::Sum)?;
    ensure!(gpu.download(&b)? == [1.75, 6.0], "a sum was wrong");
    Ok(())
}
