//! QUIC's settings for a cluster. Its defaults suit the internet.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use quinn_proto::{
    AckFrequencyConfig, EndpointConfig, MtuDiscoveryConfig, TransportConfig, VarInt, congestion::CubicConfig,
};

use super::{
    congestion::{self, Exemption},
    udp::MAX_DATAGRAM,
};
use crate::Link;

/// The rate that a link's window allows on a long path: 2.5 Gbit/s.
const FAR_BYTES_PER_US: usize = 320;

/// Enough for that rate through a round trip of 100 ms.
const MAX_LINK_WINDOW: usize = 32 << 20;

/// The bytes of one stream that may be on their way or unread. It is fixed before the distance is
/// known, so it suits the longest path; on shorter ones the link's window keeps memory low.
pub(super) const STREAM_WINDOW: usize = MAX_LINK_WINDOW + MAX_LINK_WINDOW / 4;

/// Every path carries packets of this size.
const MIN_PACKET: usize = 1200;

/// What fits an Ethernet frame, over IPv6 too.
const ETHERNET_PACKET: usize = 1452;

/// A route that takes larger packets than this stays within the host.
const JUMBO_PACKET: usize = 10_000;

/// The window of a link whose round trip takes `rtt`.
pub(crate) fn link_window(rtt: Duration) -> usize {
    let microseconds = rtt.min(Duration::from_secs(1)).as_micros() as usize;
    (microseconds * FAR_BYTES_PER_US).clamp(Link::WINDOW, MAX_LINK_WINDOW)
}

pub(super) fn endpoint() -> Arc<EndpointConfig> {
    let mut config = EndpointConfig::default();
    config.max_udp_payload_size(MAX_DATAGRAM as u16).expect("within QUIC's limit");
    Arc::new(config)
}

/// The settings for a connection to `remote`. The peer's socket buffer is taken to be like ours.
pub(super) fn connection(
    remote: SocketAddr,
    buffer_bytes: usize,
    window: usize,
    may_carry_data: bool,
) -> (Arc<TransportConfig>, Exemption) {
    let route_packet = largest_packet(remote).unwrap_or(ETHERNET_PACKET);
    let within_host = route_packet > JUMBO_PACKET;
    // A buffer that holds only a few packets overflows at the slightest burst.
    let packet = route_packet.min(buffer_bytes / 16).clamp(MIN_PACKET, MAX_DATAGRAM);
    // The system charges its own bookkeeping to the buffer.
    let burst = (buffer_bytes / 2).max(4 * packet);

    let mut discovery = MtuDiscoveryConfig::default();
    // Congestion can pass for a path that drops large packets, so look again soon.
    discovery.upper_bound(packet as u16).interval(Duration::from_secs(10));
    discovery.black_hole_cooldown(Duration::from_secs(1));

    let mut acks = AckFrequencyConfig::default();
    acks.max_ack_delay(Some(Duration::from_millis(1)));

    let (mut config, mut cubic) = (TransportConfig::default(), CubicConfig::default());
    if within_host {
        // A step of over half the range makes the search one probe, at the top.
        discovery.minimum_change((packet.saturating_sub(MIN_PACKET) * 2 / 3).max(20) as u16);
        // Nothing is stored on the way, so whatever the peer's buffer cannot hold is lost.
        config.send_window(burst as u64);
        cubic.initial_window(burst as u64);
        acks.ack_eliciting_threshold(VarInt::from_u32(1));
    } else {
        config.send_window(STREAM_WINDOW as u64);
        acks.ack_eliciting_threshold(VarInt::from_u32(15));
    }
    let exemption = Exemption::default();
    let congestion = congestion::Settings { cubic: Arc::new(cubic), exemption: exemption.clone() };
    config
        .max_concurrent_bidi_streams(VarInt::from_u32(0))
        .max_concurrent_uni_streams(VarInt::from_u32(2))
        .datagram_receive_buffer_size(None)
        .stream_receive_window(VarInt::from_u32(window as u32))
        // QUIC's own idle timer would count the time for which this process was stopped.
        .max_idle_timeout(None)
        // This only paces the first retries, which matter when the peer is a moment late.
        .initial_rtt(Duration::from_millis(10))
        // The probes of every rank at once would overflow rank 0's buffer during set-up.
        .mtu_discovery_config(may_carry_data.then_some(discovery))
        .ack_frequency_config(Some(acks))
        .congestion_controller_factory(Arc::new(congestion));
    (Arc::new(config), exemption)
}

/// The largest UDP payload that the first hop to `remote` takes. Asking sends nothing.
#[cfg(target_os = "linux")]
fn largest_packet(remote: SocketAddr) -> Option<usize> {
    use rustix::net::{AddressFamily, SocketFlags, SocketType, connect, socket_with, sockopt};

    let remote = SocketAddr::new(remote.ip().to_canonical(), remote.port());
    let family = if remote.is_ipv4() { AddressFamily::INET } else { AddressFamily::INET6 };
    let probe = socket_with(family, SocketType::DGRAM, SocketFlags::CLOEXEC, None).ok()?;
    connect(&probe, &remote).ok()?;
    let (mtu, headers) =
        if remote.is_ipv4() { (sockopt::ip_mtu(&probe), 28) } else { (sockopt::ipv6_mtu(&probe), 48) };
    (mtu.ok()? as usize).checked_sub(headers)
}

#[cfg(not(target_os = "linux"))]
fn largest_packet(_: SocketAddr) -> Option<usize> {
    None
}
