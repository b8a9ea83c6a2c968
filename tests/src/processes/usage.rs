//! What this process takes of the system.

use std::{fs, time::Duration};

use rustix::time::{ClockId, clock_gettime};

/// What a process holds at one moment.
#[derive(Clone, Copy, Debug)]
pub struct Usage {
    /// Open descriptors.
    pub descriptors: usize,
    /// Running threads.
    pub threads: usize,
    /// Mapped pieces of shared memory.
    pub shared_mappings: usize,
    /// Resident memory, shared memory included.
    pub resident_kib: usize,
}

impl Usage {
    /// This process's, now.
    pub fn now() -> Self {
        let entries = |folder| fs::read_dir(folder).unwrap().count();
        let status = fs::read_to_string("/proc/self/status").unwrap();
        let resident = status.lines().find_map(|line| line.strip_prefix("VmRSS:")).unwrap();
        Self {
            descriptors: entries("/proc/self/fd"),
            threads: entries("/proc/self/task"),
            shared_mappings: fs::read_to_string("/proc/self/maps").unwrap().matches("/memfd:").count(),
            resident_kib: resident.trim_end_matches("kB").trim().parse().unwrap(),
        }
    }

    /// The counts that must return exactly: descriptors, threads and shared mappings.
    pub fn handles(self) -> [usize; 3] {
        [self.descriptors, self.threads, self.shared_mappings]
    }
}

/// The processor time of all this process's threads so far.
pub fn cpu_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap()
}
