//! The system's own stream sockets: TCP, and Unix sockets between the ranks of a host.

use std::{
    io::{self, IoSlice, Read},
    net::{Shutdown, SocketAddr},
    sync::{Arc, OnceLock},
    time::Duration,
};

use mio::{
    Interest, Token,
    net::{TcpListener, TcpStream},
};
use socket2::{Domain, SockRef, TcpKeepalive, Type};

use super::{
    End, Socket,
    tcp_state::{self, TcpState},
};
use crate::reactor::Reactor;

/// The sockets' buffers when a test has shrunk the links.
const SHRUNK_BUFFER_BYTES: usize = 4 << 10;

/// Often enough that no firewall forgets a connection while the ranks compute.
const KEEPALIVE: Duration = Duration::from_secs(30);

/// A write to a closed socket must raise no `SIGPIPE`, which may end a program that is not Rust's.
#[cfg(target_os = "linux")]
const SEND_FLAGS: i32 = libc::MSG_NOSIGNAL;
#[cfg(not(target_os = "linux"))]
const SEND_FLAGS: i32 = 0;

/// A connected socket. Clones share it.
#[derive(Clone)]
pub(crate) struct SystemSocket {
    /// What it signals.
    pub token: Token,
    connected: Arc<Connected>,
}

/// mio's TCP types serve for Unix sockets too, as long as nothing asks those for an address.
struct Connected(TcpStream, Refusal);

/// The system reports a refused connection only once, and perhaps to a write.
type Refusal = OnceLock<End>;

impl SystemSocket {
    pub fn new(socket: socket2::Socket, reactor: &Reactor) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        // A Unix socket would signal room after every message, and is too seldom full to need it.
        let is_tcp = socket.set_tcp_nodelay(true).is_ok();
        let interest = if is_tcp { Interest::READABLE | Interest::WRITABLE } else { Interest::READABLE };
        tcp_state::keep_retrying(&socket);
        let (mut socket, token) = (TcpStream::from_std(socket.into()), reactor.token());
        reactor.register(&mut socket, token, interest)?;
        Ok(Self { token, connected: Arc::new(Connected(socket, Refusal::new())) })
    }

    /// The other end of a TCP socket, while the system has it connected.
    pub fn remote_address(&self) -> Option<SocketAddr> {
        self.connected.0.peer_addr().ok()
    }

    pub fn state(&self) -> TcpState {
        tcp_state::read(&SockRef::from(&self.connected.0))
    }

    #[cfg(target_os = "linux")]
    pub fn descriptor(&self) -> std::os::fd::BorrowedFd<'_> {
        std::os::fd::AsFd::as_fd(&self.connected.0)
    }
}

impl Socket for SystemSocket {
    fn read(&mut self, room: &mut [u8]) -> Result<Option<usize>, End> {
        match (&self.connected.0).read(room) {
            Ok(0) => self.connected.1.get().cloned().map_or(Ok(None), Err),
            Ok(count) => Ok(Some(count)),
            Err(error) if is_transient(&error) => Ok(Some(0)),
            Err(error) => Err(End::Failed(error.to_string())),
        }
    }

    fn write_in_place(&mut self, parts: &[IoSlice]) -> usize {
        let socket = SockRef::from(&self.connected.0);
        let sent = self.connected.0.try_io(|| match parts {
            [only] => socket.send_with_flags(only, SEND_FLAGS),
            _ => socket.send_vectored_with_flags(parts, SEND_FLAGS),
        });
        sent.unwrap_or_else(|error| {
            if error.kind() == io::ErrorKind::ConnectionRefused {
                self.connected.1.get_or_init(|| End::Failed(error.to_string()));
            }
            if is_transient(&error) {
                return 0;
            }
            // The system is out of buffers for now.
            #[cfg(unix)]
            if matches!(error.raw_os_error(), Some(libc::ENOBUFS | libc::ENOMEM)) {
                return 0;
            }
            // A later write that succeeded would leave a gap in the stream.
            let _ = self.connected.0.shutdown(Shutdown::Write);
            parts.iter().map(|part| part.len()).sum()
        })
    }

    fn finish(&mut self) {
        let _ = self.connected.0.shutdown(Shutdown::Write);
    }
}

impl Drop for Connected {
    fn drop(&mut self) {
        // Closing alone tells the peer nothing while a forked child holds the socket.
        let _ = self.0.shutdown(Shutdown::Both);
    }
}

/// Some systems say that a socket is not connected while it is connecting.
fn is_transient(error: &io::Error) -> bool {
    use io::ErrorKind::{Interrupted, NotConnected, WouldBlock};
    matches!(error.kind(), WouldBlock | Interrupted | NotConnected)
}

/// A listening socket.
pub(crate) struct Acceptor(TcpListener);

impl Acceptor {
    /// Listens on `socket`, which is bound.
    pub fn new(socket: socket2::Socket) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        // The system lowers this to its own limit.
        socket.listen(i32::MAX)?;
        Ok(Self(TcpListener::from_std(socket.into())))
    }

    /// Listens for TCP at `address`. The unspecified IPv6 address serves IPv4 as well.
    pub fn tcp(address: SocketAddr, is_shrunk: bool) -> io::Result<Self> {
        let socket = tcp_socket(address, is_shrunk)?;
        if address.is_ipv6() && address.ip().is_unspecified() {
            socket.set_only_v6(false)?;
        }
        // The last job's connections to a fixed port may linger. On Windows this would share the port.
        socket.set_reuse_address(cfg!(unix))?;
        socket.bind(&address.into())?;
        Self::new(socket)
    }

    /// The port of a TCP socket.
    pub fn port(&self) -> u16 {
        self.0.local_addr().map_or(0, |address| address.port())
    }

    pub fn register(&mut self, reactor: &Reactor, token: Token) -> io::Result<()> {
        reactor.register(&mut self.0, token, Interest::READABLE)
    }

    /// Refuses all later connections, even while a forked child holds the socket.
    pub fn refuse_all(&self) {
        let _ = SockRef::from(&self.0).shutdown(Shutdown::Both);
    }

    /// The next connection that waits, if any.
    pub fn accept(&self) -> io::Result<Option<socket2::Socket>> {
        loop {
            // mio's own call fails on a Unix socket's address, but Windows needs it to signal again.
            #[cfg(unix)]
            let accepted = SockRef::from(&self.0).accept().map(|(socket, _)| socket);
            #[cfg(not(unix))]
            let accepted = self.0.accept().map(|(socket, _)| std::net::TcpStream::from(socket).into());
            match accepted {
                Ok(socket) => return Ok(Some(socket)),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(None),
                Err(error) if error.kind() == io::ErrorKind::ConnectionAborted => {}
                Err(error) => return Err(error),
            }
        }
    }
}

/// Starts a TCP connection. `is_shrunk` gives it the smallest buffers.
pub(super) fn connect_tcp(address: SocketAddr, is_shrunk: bool) -> io::Result<socket2::Socket> {
    let socket = tcp_socket(address, is_shrunk)?;
    match socket.connect(&address.into()) {
        #[cfg(unix)]
        Err(error) if error.raw_os_error() == Some(libc::EINPROGRESS) => Ok(socket),
        Err(error) if !is_transient(&error) => Err(error),
        _ => Ok(socket),
    }
}

fn tcp_socket(address: SocketAddr, is_shrunk: bool) -> io::Result<socket2::Socket> {
    let socket = socket2::Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    socket.set_nonblocking(true)?;
    socket.set_tcp_keepalive(&TcpKeepalive::new().with_time(KEEPALIVE))?;
    // Otherwise the system sizes them to the path, beyond what a program may ask for.
    if is_shrunk {
        socket.set_send_buffer_size(SHRUNK_BUFFER_BYTES)?;
        socket.set_recv_buffer_size(SHRUNK_BUFFER_BYTES)?;
    }
    Ok(socket)
}
