//! Binding ranks to cores.

#[cfg(target_os = "linux")]
pub use linux::Cores;

#[cfg(target_os = "linux")]
mod linux {
    use std::fs;

    use anyhow::{Context, Result};
    use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

    /// The processors that this process may use.
    pub struct Cores {
        allowed: CpuSet,
        /// One thread of every core first, then their siblings.
        order: Vec<usize>,
    }

    impl Cores {
        pub fn allowed() -> Result<Self> {
            let allowed = sched_getaffinity(None).context("cannot list this process's cores")?;
            let mut order: Vec<usize> = (0..CpuSet::MAX_CPU).filter(|cpu| allowed.is_set(*cpu)).collect();
            order.sort_by_cached_key(|&cpu| first_sibling(cpu).is_some_and(|first| first != cpu));
            Ok(Self { allowed, order })
        }

        /// Runs `spawn` on the core of `rank`, so that the child has it from its first instruction.
        /// Ranks beyond the last core start again from the first.
        pub fn bound<T>(&self, rank: usize, spawn: impl FnOnce() -> T) -> Result<T> {
            let cpu = self.order[rank % self.order.len()];
            let mut only = CpuSet::new();
            only.set(cpu);
            sched_setaffinity(None, &only)
                .with_context(|| format!("cannot bind rank {rank} to core {cpu}"))?;
            let spawned = spawn();
            sched_setaffinity(None, &self.allowed).context("cannot unbind the launcher")?;
            Ok(spawned)
        }
    }

    /// The lowest hardware thread of the core that `cpu` belongs to.
    fn first_sibling(cpu: usize) -> Option<usize> {
        let path = format!("/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list");
        fs::read_to_string(path).ok()?.trim().split([',', '-']).next()?.parse().ok()
    }
}

/// Other systems cannot bind a process.
#[cfg(not(target_os = "linux"))]
pub enum Cores {}

#[cfg(not(target_os = "linux"))]
impl Cores {
    pub fn allowed() -> anyhow::Result<Self> {
        anyhow::bail!("--bind needs Linux")
    }

    pub fn bound<T>(&self, _rank: usize, _spawn: impl FnOnce() -> T) -> anyhow::Result<T> {
        match *self {}
    }
}
