//! Which host and process a rank is. Host names are no guide: containers share and invent them.

use aws_lc_rs::digest;
use serde::{Deserialize, Serialize};

/// A process, as a peer needs to know it to notice its exit.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Process {
    pub pid: u32,
    /// Equal for processes that see each other's ids.
    pid_space: Option<u64>,
}

impl Process {
    pub fn current() -> Self {
        Self { pid: std::process::id(), pid_space: namespace("pid") }
    }

    /// The id under which this process can watch `other`.
    pub fn watchable(&self, other: &Self) -> Option<u32> {
        (self.pid_space.is_some() && self.pid_space == other.pid_space && self.pid != other.pid)
            .then_some(other.pid)
    }
}

/// Equal for ranks with the same `label`, or with none, under one kernel and network namespace.
pub(super) fn id(label: Option<&str>) -> u64 {
    label.map(|label| hash(&format!("label {label}"))).or_else(|| namespace("net")).unwrap_or_else(|| {
        let interfaces = if_addrs::get_if_addrs().unwrap_or_default();
        hash(&interfaces.iter().map(|interface| format!("{} ", interface.ip())).collect::<String>())
    })
}

/// Identifies this thread's Linux namespace of one `kind`, among those of all machines.
fn namespace(kind: &str) -> Option<u64> {
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    let link = |owner: &str| std::fs::read_link(format!("/proc/{owner}/ns/{kind}"));
    let namespace = link("thread-self").or_else(|_| link("self")).ok()?;
    Some(hash(&format!("{boot} {}", namespace.display())))
}

/// A hash that is the same in every build, as the standard library's need not be.
pub(super) fn hash(text: &str) -> u64 {
    bytemuck::pod_read_unaligned::<u64>(&digest::digest(&digest::SHA256, text.as_bytes()).as_ref()[..8])
        .to_le()
}
