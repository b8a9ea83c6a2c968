//! Which host and process a rank is. Host names are no guide: containers share and invent them.

use aws_lc_rs::digest;
use serde::{Deserialize, Serialize};

/// A process, as a peer needs to know it to notice its exit.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Process {
    pub pid: u32,
    /// Equal for processes that see each other's ids.
    pub pid_space: Option<u64>,
}

impl Process {
    pub fn current() -> Self {
        Self { pid: std::process::id(), pid_space: namespace("pid") }
    }

    /// Whether this process can see `other`, and finds that it has ended.
    pub fn has_seen_exit_of(&self, other: &Self) -> bool {
        self.pid_space.is_some()
            && self.pid_space == other.pid_space
            && self.pid != other.pid
            && has_exited(other.pid)
    }
}

/// Asks about the process itself, since a forked child may keep its sockets open. Holding no
/// descriptor between checks leaves them to the program.
#[cfg(target_os = "linux")]
fn has_exited(pid: u32) -> bool {
    use rustix::{
        event::{PollFd, PollFlags, Timespec, poll},
        io::Errno,
        process::{Pid, PidfdFlags, pidfd_open, test_kill_process},
    };

    let Some(pid) = i32::try_from(pid).ok().and_then(Pid::from_raw) else { return false };
    match pidfd_open(pid, PidfdFlags::empty()) {
        Ok(process) => poll(&mut [PollFd::new(&process, PollFlags::IN)], Some(&Timespec::default())) == Ok(1),
        // Where the kernel or a sandbox has no pidfd, an exit shows once the process is reaped.
        Err(_) => test_kill_process(pid) == Err(Errno::SRCH),
    }
}

#[cfg(not(target_os = "linux"))]
fn has_exited(_: u32) -> bool {
    false
}

/// Equal for ranks with the same `label`, or with none, under one kernel and network namespace.
pub(crate) fn id(label: Option<&str>) -> u64 {
    label.map(|label| hash(&format!("label {label}"))).or_else(|| namespace("net")).unwrap_or_else(|| {
        let interfaces = if_addrs::get_if_addrs().unwrap_or_default();
        hash(&interfaces.iter().map(|interface| format!("{} ", interface.ip())).collect::<String>())
    })
}

/// Identifies this thread's Linux namespace of one `kind`, among those of all machines.
pub(crate) fn namespace(kind: &str) -> Option<u64> {
    let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?;
    let link = |owner: &str| std::fs::read_link(format!("/proc/{owner}/ns/{kind}"));
    let namespace = link("thread-self").or_else(|_| link("self")).ok()?;
    Some(hash(&format!("{boot} {}", namespace.display())))
}

/// A hash that is the same in every build, as the standard library's need not be.
pub(crate) fn hash(text: &str) -> u64 {
    bytemuck::pod_read_unaligned::<u64>(&digest::digest(&digest::SHA256, text.as_bytes()).as_ref()[..8])
        .to_le()
}
