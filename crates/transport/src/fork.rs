//! Tells a forked child from its parent, cheaply enough to ask before every read and write.

/// The process that made something. A forked child shares that thing's sockets and keys, and may
/// have copied a lock that was held, so it must touch none of them.
#[derive(Clone, Copy)]
pub(crate) struct Owner(u32);

impl Owner {
    pub fn this_process() -> Self {
        Self(generation())
    }

    #[inline]
    pub fn is_forked(self) -> bool {
        self.0 != generation()
    }
}

/// A number that differs between a process and its children, with no system call.
#[cfg(target_os = "linux")]
#[allow(unsafe_code)]
#[inline]
fn generation() -> u32 {
    use std::sync::{
        LazyLock,
        atomic::{AtomicU32, Ordering::Relaxed},
    };

    static FORKS: AtomicU32 = AtomicU32::new(0);
    extern "C" fn count_fork() {
        FORKS.fetch_add(1, Relaxed);
    }
    // SAFETY: the handler only adds to an atomic, which a child of any process may do.
    static IS_COUNTING: LazyLock<bool> =
        LazyLock::new(|| unsafe { libc::pthread_atfork(None, None, Some(count_fork)) } == 0);
    if *IS_COUNTING { FORKS.load(Relaxed) } else { std::process::id() }
}

#[cfg(not(target_os = "linux"))]
fn generation() -> u32 {
    std::process::id()
}
