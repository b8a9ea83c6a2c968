//! Threads that encrypt and decrypt large frames, where a rank has cores to spare.

use std::sync::{Arc, OnceLock};

use rayon_core::{ThreadPool, ThreadPoolBuilder};

/// Left to the caller, and to the system's own work on packets.
const RESERVED_CORES: usize = 2;

/// The caller copies every byte once, and cannot feed more than this many.
const MAX_WORKERS: usize = 4;

/// They start when first needed, and end when this is dropped.
pub(crate) struct Workers {
    count: usize,
    /// `None` if the system gave no threads.
    pool: OnceLock<Option<ThreadPool>>,
}

impl Workers {
    /// Those of a rank that has `cores` to itself, if that leaves any.
    pub fn for_cores(cores: usize) -> Option<Arc<Self>> {
        let count = cores.saturating_sub(RESERVED_CORES).min(MAX_WORKERS);
        (count > 0).then(|| Arc::new(Self { count, pool: OnceLock::new() }))
    }

    pub fn spawn(&self, job: impl FnOnce() + Send + 'static) {
        let builder =
            || ThreadPoolBuilder::new().num_threads(self.count).thread_name(|_| "allfold-cipher".into());
        match self.pool.get_or_init(|| builder().build().ok()) {
            Some(pool) => pool.spawn_fifo(job),
            None => job(),
        }
    }
}
