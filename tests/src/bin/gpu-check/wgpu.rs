//! The rows' device on wgpu's first adapter.

use allfold::{
    DType, Wgpu, WgpuBuffer,
    wgpu::{self, BufferUsages},
};

use crate::{
    row::{Direction, Gpu, MEASURED_BYTES, Result},
    speed,
};

impl Gpu for Wgpu {
    const NAME: &str = "wgpu";

    fn open() -> Result<Self> {
        let opened = Wgpu::open(0)?;
        Ok(Wgpu::new(opened.device(), opened.queue())?)
    }

    fn describe(&self) -> Result<String> {
        let wgpu::AdapterInfo { name, device_type, backend, driver_info, .. } = self.device().adapter_info();
        let note = if device_type == wgpu::DeviceType::Cpu { "NOT A GPU: " } else { "" };
        Ok(format!("{note}{name}, {backend}, {driver_info}"))
    }

    fn types(&self) -> Vec<DType> {
        let has_long_types = self.device().features().contains(wgpu::Features::SHADER_INT64);
        DType::ALL.iter().copied().filter(|dtype| has_long_types || dtype.size() < 8).collect()
    }

    /// An adapter in software only shows that the rows work, and would take minutes.
    fn bytes(&self) -> usize {
        if self.device().adapter_info().device_type == wgpu::DeviceType::Cpu {
            4 << 20
        } else {
            MEASURED_BYTES
        }
    }

    fn copy(&self, to: &mut WgpuBuffer<f32>, from: &WgpuBuffer<f32>) -> Result<()> {
        submit_copy(self, to.buffer(), from.buffer());
        Ok(())
    }

    fn finish(&self) -> Result<()> {
        self.device().poll(wgpu::PollType::wait_indefinitely())?;
        Ok(())
    }

    /// A mappable buffer is wgpu's pinned memory.
    fn time_pinned_copy(&self, buffer: &mut WgpuBuffer<f32>, direction: Direction) -> Result<f64> {
        let (buffer, size) = (buffer.buffer(), buffer.buffer().size());
        let pinned = |usage| {
            self.device().create_buffer(&wgpu::BufferDescriptor {
                label: None,
                size,
                usage,
                mapped_at_creation: false,
            })
        };
        let (to, from) = match direction {
            Direction::ToHost => (pinned(BufferUsages::MAP_READ | BufferUsages::COPY_DST), buffer.clone()),
            Direction::FromHost => (buffer.clone(), pinned(BufferUsages::MAP_WRITE | BufferUsages::COPY_SRC)),
        };
        speed::seconds(|times| {
            (0..times).for_each(|_| submit_copy(self, &to, &from));
            self.finish()
        })
    }
}

fn submit_copy(gpu: &Wgpu, to: &wgpu::Buffer, from: &wgpu::Buffer) {
    let mut encoder = gpu.device().create_command_encoder(&Default::default());
    encoder.copy_buffer_to_buffer(from, 0, to, 0, from.size());
    gpu.queue().submit([encoder.finish()]);
}
