//! Device memory that other ranks read directly: through CUDA IPC, or within the process.
#![allow(unsafe_code)]

use std::{
    collections::VecDeque,
    hash::{BuildHasher, RandomState},
    sync::{Arc, LazyLock},
};

use bytemuck::{Pod, Zeroable};
use cudarc::driver::{CudaContext, CudaStream, result, sys};
use parking_lot::Mutex;

use super::driver::{self, Region};
use crate::Result;

const ALLOCATION_BYTES: usize = 64 << 20;
/// The rest of an allocation holds its id.
const POOL_BYTES: usize = ALLOCATION_BYTES - size_of::<PoolId>();
/// Calls in flight beyond this many stage, so that a batch of sends cannot take all memory.
const POOLS_IN_USE: usize = 8;
/// Pools that stay open though no call uses them. Each may keep a dead peer's memory allocated.
const IDLE_IMPORTS: usize = 16;

/// Random, so that no two pools anywhere have the same.
type PoolId = [u64; 2];

/// What a peer needs to open a pool.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct IpcHandle {
    id: PoolId,
    boot_id: [u8; 32],
    /// All zeros where the driver has no IPC.
    memory: [u8; 64],
}

/// The start of this boot's random id, where the system has one.
static BOOT_ID: LazyLock<[u8; 32]> = LazyLock::new(|| {
    let id = std::fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    id.first_chunk().copied().unwrap_or_default()
});

/// The driver does not open a handle in the process that made it.
static EXPORTS: Mutex<Vec<&Export>> = Mutex::new(Vec::new());

/// A pool of this process. It is never freed.
pub struct Export {
    pub region: Region,
    context: Arc<CudaContext>,
    ipc_handle: IpcHandle,
}

impl Export {
    /// Allocates a pool. This waits for `stream`, which should be idle.
    fn new(stream: &CudaStream) -> Result<&'static Self> {
        stream.context().bind_to_thread()?;
        let id = [0, 1].map(|half| RandomState::new().hash_one(half));
        // SAFETY: the memory is only read after it was written. Stream-ordered memory has no handle.
        let address = unsafe { result::malloc_sync(ALLOCATION_BYTES) }?;
        // SAFETY: the id's place is within the allocation, and `id` outlives the wait.
        unsafe { result::memcpy_htod_async(address + POOL_BYTES as u64, &id, stream.cu_stream()) }?;
        stream.synchronize()?;
        let mut handle = sys::CUipcMemHandle { reserved: [0; 64] };
        // SAFETY: the address starts an allocation, and it writes one handle.
        let has_handle = unsafe { sys::cuIpcGetMemHandle(&mut handle, address) }.result().is_ok();
        let handle = if has_handle { bytemuck::cast(handle.reserved) } else { [0; 64] };
        let export = Box::leak(Box::new(Self {
            region: Region { address, len: POOL_BYTES },
            context: stream.context().clone(),
            ipc_handle: IpcHandle { id, boot_id: *BOOT_ID, memory: handle },
        }));
        EXPORTS.lock().push(export);
        Ok(export)
    }

    pub fn ipc_handle(&self) -> &[u8] {
        bytemuck::bytes_of(&self.ipc_handle)
    }
}

/// The pools of one context. Each serves one call at a time.
#[derive(Default)]
pub struct Exports(Mutex<FreeList>);

#[derive(Default)]
struct FreeList {
    spare: Vec<&'static Export>,
    in_use: usize,
}

impl Exports {
    /// A pool, unless too many are in use or memory is short. This may wait for `stream`.
    pub fn take(&self, stream: &CudaStream) -> Option<&'static Export> {
        let mut free = self.0.lock();
        if free.in_use == POOLS_IN_USE {
            return None;
        }
        let export = free.spare.pop().or_else(|| Export::new(stream).ok())?;
        free.in_use += 1;
        Some(export)
    }

    /// One that is still lent is never used again: a slow peer would take later bytes for its own.
    pub fn give_back(&self, export: &'static Export, is_lent: bool) {
        let mut free = self.0.lock();
        free.in_use -= 1;
        free.spare.extend((!is_lent).then_some(export));
    }
}

/// A peer's pool, which kernels of one context can read.
pub struct Import {
    pub region: Region,
    /// The context that has it mapped, if it is another process's.
    mapped_in: Option<Arc<CudaContext>>,
}

impl Import {
    /// This waits for `stream`, which should be idle.
    fn open(stream: &CudaStream, ipc_handle: &IpcHandle) -> Option<Self> {
        let context = stream.context();
        if let Some(export) = EXPORTS.lock().iter().find(|export| export.ipc_handle.id == ipc_handle.id) {
            let reaches = export.context == *context || driver::enable_peer_access(context, &export.context);
            return reaches.then_some(Self { region: export.region, mapped_in: None });
        }
        if ipc_handle.memory == [0; 64] {
            return None;
        }
        context.bind_to_thread().ok()?;
        let (mut address, handle) = (0, sys::CUipcMemHandle { reserved: bytemuck::cast(ipc_handle.memory) });
        let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
        // SAFETY: the driver checks the handle, and it writes one address.
        unsafe { sys::cuIpcOpenMemHandle_v2(&mut address, handle, flags) }.result().ok()?;
        let import = Self { region: Region { address, len: POOL_BYTES }, mapped_in: Some(context.clone()) };

        // A handle from a cloned machine could open something else. The id proves the size too.
        let mut id = PoolId::default();
        // SAFETY: the driver checks the range, and a copy to pageable memory has ended on return.
        unsafe { result::memcpy_dtoh_async(&mut id, address + POOL_BYTES as u64, stream.cu_stream()) }
            .ok()?;
        stream.synchronize().ok()?;
        (id == ipc_handle.id).then_some(import)
    }
}

impl Drop for Import {
    fn drop(&mut self) {
        if self.mapped_in.as_ref().is_some_and(|context| context.bind_to_thread().is_ok()) {
            // SAFETY: a workspace holds each import until its work has completed.
            let _ = unsafe { sys::cuIpcCloseMemHandle(self.region.address) };
        }
    }
}

/// The pools that one context has tried to open, the latest used last. Opening takes milliseconds.
#[derive(Default)]
pub struct Imports(Mutex<VecDeque<(PoolId, Option<Arc<Import>>)>>);

impl Imports {
    pub fn open(&self, stream: &CudaStream, ipc_handle: &[u8]) -> Option<Arc<Import>> {
        let ipc_handle: IpcHandle = bytemuck::try_pod_read_unaligned(ipc_handle).ok()?;
        if ipc_handle.boot_id != *BOOT_ID {
            return None;
        }
        let mut known = self.0.lock();
        let cached =
            known.iter().position(|(id, _)| *id == ipc_handle.id).and_then(|index| known.remove(index));
        let import =
            cached.map_or_else(|| Import::open(stream, &ipc_handle).map(Arc::new), |(_, import)| import);
        known.push_back((ipc_handle.id, import.clone()));

        let is_idle = |import: &Option<Arc<Import>>| {
            import.as_ref().is_none_or(|import| Arc::strong_count(import) == 1)
        };
        if known.iter().filter(|(_, import)| is_idle(import)).count() > IDLE_IMPORTS
            && let Some(oldest) = known.iter().position(|(_, import)| is_idle(import))
        {
            known.remove(oldest);
        }
        import
    }
}
