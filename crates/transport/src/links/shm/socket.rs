//! Abstract Unix sockets, over which the ranks of one user find each other. Nothing blocks.

use std::{
    fmt::Display,
    io::{self, IoSlice, IoSliceMut},
    mem::MaybeUninit,
    os::fd::{AsRawFd, BorrowedFd, OwnedFd},
};

use rustix::{
    cmsg_space,
    io::Errno,
    net::{
        self, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
        SendAncillaryMessage, SendFlags,
    },
    process::geteuid,
};
use socket2::{Domain, SockAddr, Socket, Type};

use crate::sockets::system::Acceptor;

fn socket_for(id: impl Display) -> io::Result<(Socket, SockAddr)> {
    let socket = Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?;
    Ok((socket, SockAddr::unix(format!("\0allfold-{id}"))?))
}

pub(crate) fn listen(id: impl Display) -> io::Result<Acceptor> {
    let (socket, address) = socket_for(id)?;
    socket.bind(&address)?;
    Acceptor::new(socket)
}

/// The next connection of this user's that waits, if any.
pub(crate) fn accept(acceptor: &Acceptor) -> io::Result<Option<Socket>> {
    loop {
        match acceptor.accept()? {
            Some(socket) if !is_same_user(&socket) => {}
            socket => return Ok(socket),
        }
    }
}

/// Connects to the rank that listens as `id`, or gives `None` if it is not on this host.
pub(crate) fn connect(id: impl Display) -> io::Result<Option<Socket>> {
    let (socket, address) = socket_for(id)?;
    match socket.connect(&address) {
        Ok(()) => Ok(is_same_user(&socket).then_some(socket)),
        Err(error) => match Errno::from_io_error(&error) {
            Some(Errno::CONNREFUSED | Errno::NOENT | Errno::ACCESS | Errno::PERM) => Ok(None),
            _ => Err(error),
        },
    }
}

/// Any user can take a name that is free on this host, such as that of a remote rank, and would
/// be sent this rank's memory. So other users count as absent.
#[allow(unsafe_code)]
fn is_same_user(socket: &Socket) -> bool {
    // rustix's credentials cannot hold the process number 0, which a peer in another container has.
    let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
    let mut len = size_of_val(&peer) as libc::socklen_t;
    // SAFETY: the kernel writes at most `len` bytes to `peer`, which is plain integers.
    let status = unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::SOL_SOCKET,
            libc::SO_PEERCRED,
            (&raw mut peer).cast(),
            &mut len,
        )
    };
    status == 0 && peer.uid == geteuid().as_raw()
}

/// Sends one byte, and `file` with it.
pub fn send_file(socket: BorrowedFd, file: BorrowedFd) -> io::Result<()> {
    let (mut space, files) = ([MaybeUninit::uninit(); cmsg_space!(ScmRights(1))], [file]);
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&files));
    net::sendmsg(socket, &[IoSlice::new(&[0])], &mut control, SendFlags::NOSIGNAL)?;
    Ok(())
}

/// What [`send_file`] sent, once it has come. After `EMFILE` it can be tried again.
pub fn receive_file(socket: BorrowedFd) -> io::Result<Option<OwnedFd>> {
    let mut space = [MaybeUninit::uninit(); cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    // A plain read would lose the file if this process has no descriptor to spare.
    let flags = RecvFlags::CMSG_CLOEXEC | RecvFlags::PEEK;
    match net::recvmsg(socket, &mut [IoSliceMut::new(&mut [0])], &mut control, flags) {
        Ok(received) if received.flags.contains(ReturnFlags::CTRUNC) => return Err(Errno::MFILE.into()),
        Ok(_) => net::recv(socket, &mut [0], RecvFlags::empty())?,
        Err(Errno::AGAIN | Errno::INTR) => return Ok(None),
        Err(error) => return Err(error.into()),
    };
    let file = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    file.map(Some).ok_or(io::ErrorKind::UnexpectedEof.into())
}
