//! Stands in for two of the C library's calls, so that a process can meet a less helpful system.

#![allow(unsafe_code)]

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use libc::{c_int, c_void, msghdr, socklen_t, ssize_t};

/// Half of what Linux grants by default. It doubles a request, to allow for its bookkeeping.
const SMALL_BUFFER: c_int = 104 << 10;

/// Whether sockets get buffers of 208 KiB, whatever they ask for.
pub static SMALL_BUFFERS: Fault = Fault::new();

/// Whether sends that use segmentation offload fail.
pub static BROKEN_OFFLOAD: Fault = Fault::new();

/// Something wrong with the system, for this whole process.
pub struct Fault {
    is_on: AtomicBool,
    strikes: AtomicUsize,
}

impl Fault {
    const fn new() -> Self {
        Self { is_on: AtomicBool::new(false), strikes: AtomicUsize::new(0) }
    }

    pub fn start(&self) {
        self.is_on.store(true, Relaxed);
    }

    pub fn has_struck(&self) -> bool {
        self.strikes.load(Relaxed) > 0
    }

    fn strikes(&self) -> bool {
        self.is_on.load(Relaxed) && self.strikes.fetch_add(1, Relaxed) < usize::MAX
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn setsockopt(
    fd: c_int,
    level: c_int,
    name: c_int,
    value: *const c_void,
    len: socklen_t,
) -> c_int {
    let is_buffer = level == libc::SOL_SOCKET && [libc::SO_RCVBUF, libc::SO_SNDBUF].contains(&name);
    let small: *const c_int = &SMALL_BUFFER;
    let value = if is_buffer && SMALL_BUFFERS.strikes() { small.cast() } else { value };
    // SAFETY: these are the caller's arguments, or a constant in place of its own integer.
    unsafe { libc::syscall(libc::SYS_setsockopt, fd, level, name, value, len) as c_int }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn sendmsg(fd: c_int, message: *const msghdr, flags: c_int) -> ssize_t {
    // SAFETY: the caller's message is valid, with its control messages, and `errno` is this thread's.
    unsafe {
        let mut control = libc::CMSG_FIRSTHDR(message);
        while let Some(header) = control.as_ref() {
            let is_offloaded = (header.cmsg_level, header.cmsg_type) == (libc::SOL_UDP, libc::UDP_SEGMENT);
            if is_offloaded && BROKEN_OFFLOAD.strikes() {
                *libc::__errno_location() = libc::EIO;
                return -1;
            }
            control = libc::CMSG_NXTHDR(message, control);
        }
        libc::syscall(libc::SYS_sendmsg, fd, message, flags) as ssize_t
    }
}
