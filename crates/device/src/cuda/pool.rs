//! Device memory that other ranks read directly: through CUDA IPC, or within the process.
#![allow(unsafe_code)]

use std::{
    collections::HashMap,
    ops::Deref,
    sync::{Arc, Once, Weak},
};

use bytemuck::{Pod, Zeroable};
use cudarc::driver::{CudaContext, CudaStream, result, sys};
use parking_lot::Mutex;

use super::{
    capture::RelaxedCapture,
    driver::{self, Region},
};
use crate::{Result, sharing::random_id};

const ALLOCATION_BYTES: usize = 64 << 20;
/// The rest of an allocation holds its id.
const POOL_BYTES: usize = ALLOCATION_BYTES - size_of::<PoolId>();
/// Calls in flight beyond this many stage, so that a batch of sends cannot take all memory.
const MAX_POOLS: usize = 8;

type PoolId = [u64; 2];

/// What a peer needs to open a pool.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct IpcHandle {
    id: PoolId,
    /// All zeros where the driver has no IPC.
    memory: [u8; 64],
}

/// The driver does not open a handle in the process that made it.
static ALL: Mutex<Vec<&Pool>> = Mutex::new(Vec::new());

/// A pool of this process. It is never freed, so a peer's late read finds other bytes at worst.
pub struct Pool {
    pub region: Region,
    context: Arc<CudaContext>,
    ipc_handle: IpcHandle,
}

impl Pool {
    fn new(stream: &CudaStream) -> Result<&'static Self> {
        stream.context().bind_to_thread()?;
        let id = random_id();
        // SAFETY: the memory is only read after it was written. Stream-ordered memory has no handle.
        let address = unsafe { result::malloc_sync(ALLOCATION_BYTES) }?;
        // SAFETY: the id's place is within the allocation, and `id` outlives the wait.
        unsafe { result::memcpy_htod_async(address + POOL_BYTES as u64, &id, stream.cu_stream()) }?;
        stream.synchronize()?;
        let mut handle = sys::CUipcMemHandle { reserved: [0; 64] };
        // SAFETY: the address starts an allocation, and it writes one handle.
        let has_handle = unsafe { sys::cuIpcGetMemHandle(&mut handle, address) }.result().is_ok();
        let memory = if has_handle { bytemuck::cast(handle.reserved) } else { [0; 64] };
        let pool = Box::leak(Box::new(Self {
            region: Region { address, len: POOL_BYTES },
            context: stream.context().clone(),
            ipc_handle: IpcHandle { id, memory },
        }));
        ALL.lock().push(pool);
        Ok(pool)
    }

    pub fn ipc_handle(&self) -> &[u8] {
        bytemuck::bytes_of(&self.ipc_handle)
    }
}

/// The pools of one context. Each serves one call at a time.
pub struct Pools {
    stream: Arc<CudaStream>,
    /// Those that are spare, and how many have been made.
    free: Mutex<(Vec<&'static Pool>, usize)>,
    reserved: Once,
}

impl Pools {
    pub fn new(stream: Arc<CudaStream>) -> Self {
        Self { stream, free: Mutex::default(), reserved: Once::new() }
    }

    /// Makes the first pool, before a caching allocator has taken all memory. If that fails, the first
    /// call that wants one tries again, and warns.
    pub fn reserve(&'static self) {
        self.reserved.call_once(|| {
            let _mode = RelaxedCapture::enter();
            drop(self.take());
        });
    }

    /// A pool, unless too many are in use.
    pub fn take(&'static self) -> Result<Option<PoolGuard>> {
        let (spare, made) = &mut *self.free.lock();
        if spare.is_empty() && *made < MAX_POOLS {
            spare.push(Pool::new(&self.stream)?);
            *made += 1;
        }
        Ok(spare.pop().map(|pool| PoolGuard { pool, home: self }))
    }
}

/// A pool that is in use.
pub struct PoolGuard {
    pool: &'static Pool,
    home: &'static Pools,
}

impl Deref for PoolGuard {
    type Target = Pool;

    fn deref(&self) -> &Pool {
        self.pool
    }
}

impl Drop for PoolGuard {
    fn drop(&mut self) {
        self.home.free.lock().0.push(self.pool);
    }
}

/// A peer's pool, which kernels of one context can read.
pub struct PeerPool {
    pub region: Region,
    /// The context that has it mapped, if it is another process's.
    mapped_in: Option<Arc<CudaContext>>,
}

impl PeerPool {
    fn open(stream: &CudaStream, ipc_handle: &IpcHandle) -> Option<Self> {
        let context = stream.context();
        if let Some(pool) = ALL.lock().iter().find(|pool| pool.ipc_handle.id == ipc_handle.id) {
            let reaches = pool.context == *context || driver::enable_peer_access(context, &pool.context);
            return reaches.then_some(Self { region: pool.region, mapped_in: None });
        }
        if ipc_handle.memory == [0; 64] {
            return None;
        }
        context.bind_to_thread().ok()?;
        let (mut address, handle) = (0, sys::CUipcMemHandle { reserved: bytemuck::cast(ipc_handle.memory) });
        let flags = sys::CUipcMem_flags::CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS as u32;
        // SAFETY: the driver checks the handle, and it writes one address.
        unsafe { sys::cuIpcOpenMemHandle_v2(&mut address, handle, flags) }.result().ok()?;
        let pool = Self { region: Region { address, len: POOL_BYTES }, mapped_in: Some(context.clone()) };

        // A handle from another container could open something else. The id proves the size too.
        let mut id = PoolId::default();
        // SAFETY: the driver checks the range, and a copy to pageable memory has ended on return.
        unsafe { result::memcpy_dtoh_async(&mut id, address + POOL_BYTES as u64, stream.cu_stream()) }
            .ok()?;
        stream.synchronize().ok()?;
        (id == ipc_handle.id).then_some(pool)
    }
}

impl Drop for PeerPool {
    fn drop(&mut self) {
        if self.mapped_in.as_ref().is_some_and(|context| context.bind_to_thread().is_ok()) {
            let _mode = RelaxedCapture::enter();
            // SAFETY: a workspace holds each pool until its work has completed.
            let _ = unsafe { sys::cuIpcCloseMemHandle(self.region.address) };
        }
    }
}

/// The pools that one context has tried to open, since that takes milliseconds. `None` is a refusal.
pub struct PeerPools {
    stream: Arc<CudaStream>,
    known: Mutex<HashMap<PoolId, Option<Weak<PeerPool>>>>,
}

impl PeerPools {
    pub fn new(stream: Arc<CudaStream>) -> Self {
        Self { stream, known: Mutex::default() }
    }

    pub fn open(&self, ipc_handle: &[u8]) -> Option<Arc<PeerPool>> {
        let ipc_handle: IpcHandle = bytemuck::try_pod_read_unaligned(ipc_handle).ok()?;
        let mut known = self.known.lock();
        if let Some(earlier) = known.get(&ipc_handle.id)
            && let Some(pool) = earlier.as_ref()?.upgrade()
        {
            return Some(pool);
        }
        let pool = PeerPool::open(&self.stream, &ipc_handle).map(Arc::new);
        known.insert(ipc_handle.id, pool.as_ref().map(Arc::downgrade));
        pool
    }
}
