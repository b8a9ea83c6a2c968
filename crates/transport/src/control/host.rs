//! Which host and process a rank is. Host names are no guide: containers share and invent them.

use aws_lc_rs::digest;
use serde::{Deserialize, Serialize};

/// A process, as a peer needs to know it to notice its exit.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Process {
    pub pid: u32,
    /// Equal for processes that see each other's ids.
    pub pid_space: Option<u64>,
    /// When it started, in the system's ticks.
    pub started: Option<u64>,
}

impl Process {
    pub fn current() -> Self {
        let pid = std::process::id();
        Self { pid, pid_space: namespace("pid"), started: start_time(pid) }
    }

    /// This, for a peer that has just answered. If its id is not its own here, its exit is never seen:
    /// machines that were cloned while running pass for one.
    pub fn verified(self) -> Self {
        Self { pid_space: self.pid_space.filter(|_| start_time(self.pid) == self.started), ..self }
    }

    /// Whether this process can see `other`, and finds that it has ended.
    pub fn has_seen_exit_of(&self, other: &Self) -> bool {
        self.pid_space.is_some()
            && self.pid_space == other.pid_space
            && self.pid != other.pid
            && has_exited(other.pid)
    }
}

fn start_time(pid: u32) -> Option<u64> {
    let fields = std::fs::read_to_string(format!("/proc/{pid}/stat")).ok()?;
    fields.rsplit_once(") ")?.1.split(' ').nth(19)?.parse().ok()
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
    if let Some(label) = label {
        return hash(&format!("label {label}"));
    }
    // Clones of a running machine differ only in their addresses. Later interfaces come and go.
    let interfaces = if_addrs::get_if_addrs().unwrap_or_default();
    let first = interfaces.iter().filter(|interface| !interface.is_loopback() && !interface.is_link_local());
    let first = first.min_by_key(|interface| (interface.ip().is_ipv6(), interface.index));
    hash(&format!("{:?} {:?}", namespace("net"), first.map(if_addrs::Interface::ip)))
}

/// Equal for processes of one `host` that can reach each other's Unix sockets, as one user.
pub(crate) fn memory_domain(host: u64) -> u64 {
    hash(&format!("{host} {:?} {:?} {}", namespace("net"), namespace("user"), user()))
}

#[cfg(target_os = "linux")]
pub(crate) fn user() -> u32 {
    rustix::process::geteuid().as_raw()
}

#[cfg(not(target_os = "linux"))]
pub(crate) fn user() -> u32 {
    0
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
