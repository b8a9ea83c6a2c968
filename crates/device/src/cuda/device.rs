//! A GPU with the user's stream, and their settings.

use std::{
    env, fmt,
    sync::{Arc, LazyLock},
};

use cudarc::driver::{CudaContext, CudaStream};

use super::{gpu::Gpu, library::Driver};
use crate::{Result, error::invalid};

/// The driver's handle for the calling thread's own default stream.
const PER_THREAD_STREAM: usize = 2;

/// Buffers on one NVIDIA GPU, reduced there. It needs the driver of CUDA 12 or later, and no toolkit.
///
/// Calls take any [`CudaBuffer`](super::CudaBuffer). Each runs after the work that its [`stream`](Self::stream) already
/// has. When it ends, even with an error, later work on that stream comes after all of its own.
///
/// A clone is cheap. A context's kernels and staging memory are kept until the process ends.
///
/// ```no_run
/// use allfold_device::Cuda;
///
/// let cuda = Cuda::new(0)?;
/// let gradients = cuda.stream().clone_htod(&[1.0f32, 2.0])?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
pub struct Cuda {
    pub(super) gpu: &'static Gpu,
    pub(super) stream: Arc<CudaStream>,
    /// Whether local collectives wait for their results, since the caller named no stream.
    pub(super) is_blocking: bool,
    pub(super) is_direct: bool,
}

impl Cuda {
    /// How many GPUs the driver shows. With no driver the error says so, where cudarc would panic.
    pub fn count() -> Result<usize> {
        Driver::get()?;
        Ok(CudaContext::device_count()? as usize)
    }

    /// The GPU with this number, on its default stream. With no driver, the error says so.
    pub fn new(ordinal: usize) -> Result<Self> {
        let count = Self::count()?;
        if ordinal >= count {
            return Err(invalid(format!("there is no CUDA device {ordinal}: the driver shows {count}")));
        }
        Ok(Self { is_blocking: true, ..Self::on_stream(CudaContext::new(ordinal)?.default_stream())? })
    }

    /// The GPU of your `stream`, with calls ordered on it. Local collectives return without waiting.
    ///
    /// For a stream from outside cudarc, see [`CudaContext::wrap_borrowed_stream`].
    pub fn on_stream(stream: Arc<CudaStream>) -> Result<Self> {
        Driver::get()?;
        if stream.cu_stream().addr() == PER_THREAD_STREAM {
            return Err(invalid("a per-thread default stream cannot order calls that run on another thread"));
        }
        let (gpu, is_direct) = (Gpu::of(stream.context())?, direct_by_default()?);
        if is_direct {
            gpu.pools.reserve();
        }
        Ok(Self { gpu, stream, is_blocking: false, is_direct })
    }

    /// Sets whether long calls go from GPU to GPU among the ranks of a host, where the driver allows
    /// it. They do unless `ALLFOLD_CUDA_DIRECT` is `0`. A rank that says no stages with all its peers.
    #[must_use]
    pub fn direct(self, is_direct: bool) -> Self {
        Self { is_direct, ..self }
    }

    /// The stream that calls are ordered on, and that new buffers belong to.
    pub fn stream(&self) -> &Arc<CudaStream> {
        &self.stream
    }
}

fn direct_by_default() -> Result<bool> {
    static SETTING: LazyLock<Result<bool>> = LazyLock::new(|| {
        let value = env::var_os("ALLFOLD_CUDA_DIRECT").unwrap_or_default();
        match value.to_string_lossy().trim().to_ascii_lowercase().as_str() {
            "" | "1" | "true" | "yes" | "on" => Ok(true),
            "0" | "false" | "no" | "off" => Ok(false),
            _ => Err(invalid(format!("ALLFOLD_CUDA_DIRECT is {value:?}; it must be 0 or 1"))),
        }
    });
    SETTING.clone()
}

impl fmt::Debug for Cuda {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Cuda({})", self.stream.context().ordinal())
    }
}
