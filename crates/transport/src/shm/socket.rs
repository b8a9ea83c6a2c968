//! Small messages, each with at most one descriptor, over abstract Unix sockets. Nothing blocks.

use std::{
    io::{self, IoSlice, IoSliceMut},
    mem::MaybeUninit,
    os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd},
};

use rustix::{
    cmsg_space,
    io::Errno,
    net::{
        self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
        SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
    },
    process::geteuid,
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};

const MAX_MESSAGE: usize = 128;
const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);

/// The name of a [`Door`]. It is no secret: every local user can list it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Name(pub [u8; 16]);

impl Name {
    fn address(self) -> io::Result<SocketAddrUnix> {
        let name = format!("allfold-{:032x}", u128::from_le_bytes(self.0));
        Ok(SocketAddrUnix::new_abstract_name(name.as_bytes())?)
    }
}

fn socket() -> io::Result<OwnedFd> {
    Ok(net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)?)
}

/// Any user can take a name that is free on this host, such as that of a remote rank, and would
/// be told that rank's token. So other users count as absent.
#[allow(unsafe_code)]
fn is_same_user(socket: &OwnedFd) -> bool {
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

/// A listening socket.
pub struct Door(OwnedFd);

impl Door {
    pub fn open(name: Name) -> io::Result<Self> {
        let socket = socket()?;
        net::bind(&socket, &name.address()?)?;
        // The kernel lowers this to its own limit.
        net::listen(&socket, i32::MAX)?;
        Ok(Self(socket))
    }

    /// The next waiting connection, if there is one and it is this user's.
    pub fn accept(&self) -> io::Result<Option<Connection>> {
        match net::accept_with(&self.0, FLAGS) {
            Ok(socket) => Ok(is_same_user(&socket).then_some(Connection(socket))),
            Err(Errno::AGAIN | Errno::INTR | Errno::CONNABORTED) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }
}

pub struct Connection(OwnedFd);

pub enum Dialled {
    Connected(Connection),
    /// The door exists, but its queue is full.
    Busy,
    Absent,
}

pub enum Sent {
    Done,
    Closed,
    /// This user's processes have more descriptors on their way than this one may have open.
    Congested,
}

pub enum Received<M> {
    Message(M, Option<OwnedFd>),
    NotYet,
    /// The connection was closed, or carried junk.
    Closed,
}

impl Connection {
    pub fn dial(name: Name) -> io::Result<Dialled> {
        let socket = socket()?;
        match net::connect(&socket, &name.address()?) {
            Ok(()) if is_same_user(&socket) => Ok(Dialled::Connected(Self(socket))),
            Ok(()) | Err(Errno::CONNREFUSED | Errno::NOENT | Errno::ACCESS | Errno::PERM) => {
                Ok(Dialled::Absent)
            }
            Err(Errno::AGAIN | Errno::INTR) => Ok(Dialled::Busy),
            Err(error) => Err(error.into()),
        }
    }

    pub fn send(&self, message: &impl Serialize, file: Option<BorrowedFd<'_>>) -> io::Result<Sent> {
        let mut bytes = [0; MAX_MESSAGE];
        let bytes = postcard::to_slice(message, &mut bytes).map_err(io::Error::other)?;
        let mut space = [MaybeUninit::uninit(); cmsg_space!(ScmRights(1))];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if file.is_some() {
            control.push(SendAncillaryMessage::ScmRights(file.as_slice()));
        }
        match net::sendmsg(&self.0, &[IoSlice::new(bytes)], &mut control, SendFlags::NOSIGNAL) {
            Ok(_) => Ok(Sent::Done),
            Err(Errno::PIPE | Errno::CONNRESET | Errno::NOTCONN) => Ok(Sent::Closed),
            Err(Errno::TOOMANYREFS) => Ok(Sent::Congested),
            Err(error) => Err(error.into()),
        }
    }

    /// The next message. The kernel drops its descriptor if this process has no room for one.
    pub fn receive<M: DeserializeOwned>(&self) -> Received<M> {
        let mut bytes = [0; MAX_MESSAGE];
        let mut space = [MaybeUninit::uninit(); cmsg_space!(ScmRights(1))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let len = match net::recvmsg(
            &self.0,
            &mut [IoSliceMut::new(&mut bytes)],
            &mut control,
            RecvFlags::CMSG_CLOEXEC,
        ) {
            Ok(received) => received.bytes,
            Err(Errno::AGAIN | Errno::INTR) => return Received::NotYet,
            Err(_) => return Received::Closed,
        };
        let file = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut files) => files.next(),
            _ => None,
        });
        postcard::from_bytes(&bytes[..len])
            .map_or(Received::Closed, |message| Received::Message(message, file))
    }
}

impl AsFd for Door {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl AsFd for Connection {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
