//! The UDP socket, with segmentation and receive offload where the system has them.

use std::{
    io,
    net::{IpAddr, SocketAddr},
};

use quinn_proto::Transmit;
use quinn_udp::{EcnCodepoint, UdpSocketState};
use socket2::{Domain, Type};

use super::batch::Batch;

/// The most that one read or write carries, offloaded or not: 64 KiB less the IP and UDP headers.
pub(super) const MAX_DATAGRAM: usize = 65_487;

/// What we ask for in each direction. Linux often grants a twentieth of it.
const BUFFER_BYTES: usize = 4 << 20;

pub(crate) struct Udp {
    udp: mio::net::UdpSocket,
    state: UdpSocketState,
    address: SocketAddr,
    receive_buffer_bytes: usize,
}

impl Udp {
    /// Binds `address`. The unspecified IPv6 address serves IPv4 as well.
    pub fn bind(address: SocketAddr) -> io::Result<Self> {
        Self::bind_socket(address, false)
    }

    /// Binds `address` in such a way that another socket can take its packets over, or `takes_over` itself.
    pub fn bind_replaceable(address: SocketAddr, takes_over: bool) -> io::Result<Self> {
        let udp = Self::bind_socket(address, takes_over)?;
        // Set this late, it does not let this socket share a port. Linux delivers to the last that was bound.
        #[cfg(target_os = "linux")]
        socket2::SockRef::from(&udp.udp).set_reuse_address(true)?;
        Ok(udp)
    }

    fn bind_socket(address: SocketAddr, takes_over: bool) -> io::Result<Self> {
        let socket = socket2::Socket::new(Domain::for_address(address), Type::DGRAM, None)?;
        socket.set_reuse_address(takes_over && cfg!(target_os = "linux"))?;
        if address.is_ipv6() && address.ip().is_unspecified() {
            socket.set_only_v6(false)?;
        }
        // Smaller buffers only cost speed.
        let _ = socket.set_recv_buffer_size(BUFFER_BYTES);
        let _ = socket.set_send_buffer_size(BUFFER_BYTES);
        socket.bind(&address.into())?;
        let state = UdpSocketState::new((&socket).into())?;
        let receive_buffer_bytes = socket.recv_buffer_size()?;
        let udp = mio::net::UdpSocket::from_std(socket.into());
        Ok(Self { address: udp.local_addr()?, udp, state, receive_buffer_bytes })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub(super) fn register(&mut self, registry: &mio::Registry, token: mio::Token) -> io::Result<()> {
        registry.register(&mut self.udp, token, mio::Interest::READABLE)
    }

    pub(super) fn receive_buffer_bytes(&self) -> usize {
        self.receive_buffer_bytes
    }

    pub(super) fn may_fragment(&self) -> bool {
        self.state.may_fragment()
    }

    /// `remote` in the form in which this socket will see it, if it can send there at all.
    pub(super) fn route_to(&self, remote: SocketAddr) -> Option<SocketAddr> {
        match (self.address.ip(), remote.ip()) {
            (IpAddr::V6(own), IpAddr::V4(ip)) if own.is_unspecified() => {
                Some((ip.to_ipv6_mapped(), remote.port()).into())
            }
            (own, ip) => (own.is_ipv4() == ip.is_ipv4()).then_some(remote),
        }
    }

    /// How many packets of `mtu` bytes one write takes. It falls to 1 if offload starts failing.
    pub(super) fn packets_per_write(&self, mtu: u16) -> usize {
        self.state.max_gso_segments().min(MAX_DATAGRAM / usize::from(mtu)).max(1)
    }

    /// Sends the packets in `bytes`, and tells whether the system had room for them.
    pub(super) fn send(&self, transmit: &Transmit, bytes: &[u8]) -> bool {
        let datagrams = quinn_udp::Transmit {
            destination: transmit.destination,
            ecn: transmit.ecn.and_then(|ecn| EcnCodepoint::from_bits(ecn as u8)),
            contents: &bytes[..transmit.size],
            segment_size: transmit.segment_size,
            src_ip: transmit.src_ip,
        };
        match self.state.try_send((&self.udp).into(), &datagrams) {
            Ok(()) => {}
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => return false,
            // To QUIC this is a lost packet, and a path that stays broken is a silent peer.
            Err(error) => tracing::trace!(%error, to = %transmit.destination, "a send failed"),
        }
        true
    }

    /// Reads what is waiting, up to a full batch, and counts the reads. `None` means that nothing was.
    pub(super) fn receive(&self, batch: &mut Batch) -> Option<usize> {
        let (mut slots, reads) = batch.room();
        match self.udp.try_io(|| self.state.recv((&self.udp).into(), &mut slots, reads)) {
            Ok(count) => Some(count),
            // Windows reports here that an earlier send found no listener; more may be waiting.
            Err(error) => (error.kind() == io::ErrorKind::ConnectionReset).then_some(0),
        }
    }
}
