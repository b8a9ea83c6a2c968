//! What Linux knows of a TCP connection, and how it retries. No library has these options.
#![allow(unsafe_code)]

use std::time::Duration;

/// All zeros where the system does not tell.
#[derive(Default)]
pub(crate) struct TcpState {
    pub round_trip: Duration,
    /// How often in a row the oldest unacknowledged bytes were sent again, with no answer.
    pub retries: u8,
    /// It was reset, or both ends have closed it.
    pub is_closed: bool,
}

#[cfg(target_os = "linux")]
pub(super) fn read(socket: &socket2::Socket) -> TcpState {
    use std::os::fd::AsRawFd;

    const TCP_CLOSE: u8 = 7;
    // SAFETY: it is plain integers.
    let mut info: libc::tcp_info = unsafe { std::mem::zeroed() };
    let mut len = size_of_val(&info) as libc::socklen_t;
    // SAFETY: the kernel writes at most `len` bytes to `info`, and none if it fails.
    unsafe {
        libc::getsockopt(socket.as_raw_fd(), libc::SOL_TCP, libc::TCP_INFO, (&raw mut info).cast(), &mut len)
    };
    TcpState {
        round_trip: Duration::from_micros(info.tcpi_rtt.into()),
        retries: info.tcpi_retransmits,
        is_closed: info.tcpi_state == TCP_CLOSE,
    }
}

/// Has `socket` outlast any outage, since the liveness timeout decides when a peer is lost. From
/// Linux 6.15 it also retries at least every second, where the pauses would otherwise double, and
/// first after 20 ms, not 200: a call waits for its last packet, whose loss only that timer finds.
#[cfg(target_os = "linux")]
pub(super) fn keep_retrying(socket: &socket2::Socket) {
    use std::os::fd::AsRawFd;

    const TCP_RTO_MAX_MS: libc::c_int = 44;
    const TCP_RTO_MIN_US: libc::c_int = 45;
    if socket.set_tcp_user_timeout(Some(Duration::from_millis(i32::MAX as u64))).is_ok() {
        for (option, pause) in [(TCP_RTO_MAX_MS, 1000), (TCP_RTO_MIN_US, 20_000 as libc::c_int)] {
            let len = size_of_val(&pause) as libc::socklen_t;
            // SAFETY: the kernel reads `len` bytes of `pause`.
            unsafe {
                libc::setsockopt(socket.as_raw_fd(), libc::SOL_TCP, option, (&raw const pause).cast(), len)
            };
        }
    }
}

#[cfg(not(target_os = "linux"))]
pub(super) fn read(_: &socket2::Socket) -> TcpState {
    TcpState::default()
}

#[cfg(not(target_os = "linux"))]
pub(super) fn keep_retrying(_: &socket2::Socket) {}
