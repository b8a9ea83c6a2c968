//! A peer's ordinary memory, which `process_vm_readv` copies from.
#![allow(unsafe_code)]

use std::{
    io, ptr,
    sync::{
        LazyLock,
        atomic::{AtomicBool, Ordering},
    },
};

use bytemuck::{Pod, Zeroable};

/// Set once the system has refused, as Yama and seccomp may. They also log each attempt.
static IS_FORBIDDEN: AtomicBool = AtomicBool::new(false);

/// A process that can be read.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Process {
    /// Random, and read with every copy: the number may be another's in this container, or by now.
    id: [u64; 2],
    id_address: u64,
    number: i64,
    /// A byte of the buffer. The system cannot copy from all kinds of memory.
    sample_address: u64,
}

impl Process {
    /// This one, for a peer that is to read `buffer`.
    pub(crate) fn own(buffer: &[u8]) -> Option<Self> {
        static ID: LazyLock<[u64; 2]> = LazyLock::new(crate::sharing::random_id);
        (!IS_FORBIDDEN.load(Ordering::Relaxed)).then(|| Self {
            id: *ID,
            id_address: ID.as_ptr().expose_provenance() as u64,
            number: std::process::id().into(),
            sample_address: buffer.as_ptr().expose_provenance() as u64,
        })
    }

    pub(crate) fn from_handle(handle: &[u8]) -> Option<Self> {
        bytemuck::try_pod_read_unaligned(handle).ok().filter(|_| !IS_FORBIDDEN.load(Ordering::Relaxed))
    }

    /// Whether the system lets this process read it.
    pub fn is_readable(&self) -> bool {
        let outcome = self.read(self.sample_address, &mut [0]);
        if outcome
            .as_ref()
            .is_err_and(|error| matches!(error.raw_os_error(), Some(libc::EPERM | libc::ENOSYS)))
        {
            IS_FORBIDDEN.store(true, Ordering::Relaxed);
        }
        outcome.unwrap_or(false)
    }

    /// Fills `to` from `address`, and tells whether the process still runs.
    pub(crate) fn read(&self, address: u64, to: &mut [u8]) -> io::Result<bool> {
        let mut id = [0u64; 2];
        let piece = |start: *mut u8, len| libc::iovec { iov_base: start.cast(), iov_len: len };
        let theirs = |address: u64, len| piece(ptr::without_provenance_mut(address as usize), len);
        let local = [piece(id.as_mut_ptr().cast(), size_of_val(&id)), piece(to.as_mut_ptr(), to.len())];
        let remote = [theirs(self.id_address, size_of_val(&id)), theirs(address, to.len())];
        // SAFETY: the kernel writes only to `id` and `to`, and checks the other addresses.
        let copied =
            unsafe { libc::process_vm_readv(self.number as i32, local.as_ptr(), 2, remote.as_ptr(), 2, 0) };
        match usize::try_from(copied).map_err(|_| io::Error::last_os_error()) {
            Err(error) if error.raw_os_error() == Some(libc::ESRCH) => Ok(false),
            Err(error) => Err(error),
            Ok(_) if id != self.id => Ok(false),
            Ok(copied) if copied < size_of_val(&id) + to.len() => {
                Err(io::Error::from_raw_os_error(libc::EFAULT))
            }
            Ok(_) => Ok(true),
        }
    }
}
