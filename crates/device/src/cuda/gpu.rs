//! What all calls in one CUDA context share.
#![allow(unsafe_code)]

use std::{collections::HashMap, ffi::CString, mem, sync::Arc};

use cudarc::driver::{CudaContext, CudaStream};
use parking_lot::Mutex;

use super::{
    driver::{self, Function, Module},
    library::Driver,
    pool::{PeerPools, Pools},
    scratch::ScratchList,
    workspace::Workspace,
};
use crate::{DType, Result, error::unsupported};

/// What the built-in PTX was compiled for.
const OLDEST_GPU: (i32, i32) = (7, 5);

/// One context's kernels and spare memory.
///
/// It lasts until the process ends. Freeing any of it would wait for the whole device, and a call
/// that failed may have left work that uses it, in this process or a peer's.
pub struct Gpu {
    pub context: Arc<CudaContext>,
    /// By [`DType`].
    typed: Vec<Function>,
    /// The bitwise operations of every integer type, and copies.
    pub bitwise: Function,
    /// Users' kernels, by their whole source.
    pub compiled: Mutex<HashMap<String, Function>>,
    pub pools: Pools,
    pub peer_pools: PeerPools,
    pub local_scratch: ScratchList,
    /// Frees wait here for the whole context, so that no other stream has to.
    pub free_stream: Arc<CudaStream>,
    spare: Mutex<Vec<Workspace>>,
}

impl Gpu {
    pub fn of(context: &Arc<CudaContext>) -> Result<&'static Self> {
        static ALL: Mutex<Vec<(u64, &Gpu)>> = Mutex::new(Vec::new());
        let id = Driver::get()?.context_id(context)?;
        let mut all = ALL.lock();
        if let Some((_, gpu)) = all.iter().find(|(known, _)| *known == id) {
            return Ok(gpu);
        }
        let gpu = Box::leak(Box::new(Self::load(context.clone())?));
        all.push((id, gpu));
        Ok(gpu)
    }

    fn load(context: Arc<CudaContext>) -> Result<Self> {
        let capability @ (major, minor) = context.compute_capability()?;
        if capability < OLDEST_GPU {
            let name = context.name()?;
            return Err(unsupported(format!(
                "{name} has compute capability {major}.{minor}; 7.5 or more is needed"
            )));
        }
        let ptx = [allfold_kernels::cuda::BUILTIN_PTX.as_bytes(), b"\0"].concat();
        // SAFETY: that is NVRTC's whole output, with its zero byte.
        let module = unsafe { Module::load(&context, &ptx) }?;
        let function =
            |dtype: &DType| module.function(&CString::new(format!("fold_{dtype}")).expect("a name"));
        // Making or opening a pool takes a short wait, which must not be for a call's work.
        let pool_stream = driver::new_stream(&context)?;
        Ok(Self {
            typed: DType::ALL.iter().map(function).collect::<Result<_>>()?,
            bitwise: module.function(c"fold_bits")?,
            compiled: Mutex::default(),
            pools: Pools::new(pool_stream.clone()),
            peer_pools: PeerPools::new(pool_stream),
            local_scratch: ScratchList::default(),
            free_stream: driver::new_stream(&context)?,
            spare: Mutex::default(),
            context,
        })
    }

    pub fn kernel(&self, dtype: DType) -> Function {
        self.typed[dtype as usize]
    }

    /// A workspace with no work in flight: the last one used, which is the most likely to be grown.
    pub fn take_workspace(&self) -> Result<Workspace> {
        let mut spare = self.spare.lock();
        // A failed call's pool comes back once its work has ended. The loop below sees any error again.
        spare
            .iter_mut()
            .filter(|workspace| workspace.uses_pools())
            .for_each(|workspace| _ = workspace.reclaim());
        for index in (0..spare.len()).rev() {
            match spare[index].reclaim() {
                Ok(true) => return Ok(spare.remove(index)),
                Ok(false) => {}
                // It would fail every later call. Its work may never end, so its memory is not freed.
                Err(_) => mem::forget(spare.remove(index)),
            }
        }
        drop(spare);
        Workspace::new(&self.context)
    }

    pub fn return_workspace(&self, mut workspace: Workspace) {
        if workspace.uses_pools() {
            let _ = workspace.reclaim();
        }
        self.spare.lock().push(workspace);
    }
}
