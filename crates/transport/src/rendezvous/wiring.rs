//! Gives each pair of ranks a TCP connection, once all are connected over QUIC.

use std::{
    collections::BTreeMap,
    io,
    net::SocketAddr,
    time::{Duration, Instant},
};

use mio::net::TcpStream;

use super::{failed, list_ranks, meeting::Meeting, message::Message, refused};
use crate::{Config, DEFAULT_LIVENESS, Result, quic::Seconds, tcp::Handshakes};

/// How late a ticket can be noticed, since those come over QUIC.
const TICKET_INTERVAL: Duration = Duration::from_millis(1);

/// The connections to all other ranks. `udp` is the address of this rank's UDP socket.
pub(super) fn connect_all(
    meeting: &mut Meeting,
    config: &Config,
    udp: SocketAddr,
    is_shrunk: bool,
) -> Result<BTreeMap<usize, TcpStream>> {
    let (rank, world_size) = (meeting.rank(), meeting.guests.own.world_size);
    let cannot_connect = |error| refused("cannot make a TCP connection", &error);
    let mut handshakes = Handshakes::new(is_shrunk).map_err(cannot_connect)?;
    let mut port = 0;
    if rank + 1 < world_size {
        port = listen(&mut handshakes, config, udp)?;
        // What is forwarded to the fixed port for UDP must be for TCP too.
        if config.port == Some(udp.port()) {
            port = meeting.guests.own.contact.addresses.first().map_or(port, SocketAddr::port);
        }
    }
    for caller in rank + 1..world_size {
        let ticket = handshakes.invite(caller, port).map_err(cannot_connect)?;
        meeting.guests.tell(caller, &Message::Ticket(ticket));
    }

    // A rank that hands out a ticket is listening, so a call that takes long will never get through.
    let patience = config.liveness.unwrap_or_default().max(DEFAULT_LIVENESS);
    let mut last_ticket = Instant::now();
    loop {
        while let Some((peer, ticket)) = meeting.tickets.pop() {
            handshakes.call(peer, meeting.guests.peers[&peer].address, ticket);
            last_ticket = Instant::now();
        }
        handshakes.advance().map_err(cannot_connect)?;
        if handshakes.sockets.len() + 1 == world_size {
            return Ok(handshakes.sockets);
        }
        let stuck = || (last_ticket.elapsed() >= patience).then(|| format!("within {}", Seconds(patience)));
        let hint = "both TCP and UDP must be open between the hosts (ALLFOLD_PORT fixes the port of both)";
        if let Some(within) = meeting.expired().or_else(stuck)
            && let Some((peer, tried)) = handshakes.unanswered()
        {
            return Err(failed(format!(
                "rank {rank} could not reach rank {peer} over TCP {within}: tried {tried}; {hint}"
            )));
        } else if let Some(within) = meeting.expired() {
            let absent = meeting.guests.peers.keys().filter(|peer| !handshakes.sockets.contains_key(peer));
            let absent = list_ranks(absent.copied());
            return Err(failed(format!("{absent} did not connect to rank {rank} over TCP {within}: {hint}")));
        }
        meeting.step(Duration::ZERO)?;
        if meeting.tickets.is_empty() {
            handshakes.wait(TICKET_INTERVAL);
        }
    }
}

/// Listens as widely as UDP does. The port is never `MASTER_PORT`, where a launcher's store may be.
fn listen(handshakes: &mut Handshakes, config: &Config, udp: SocketAddr) -> Result<u16> {
    let address = SocketAddr::new(udp.ip(), config.port.unwrap_or(0));
    handshakes.listen(address).map_err(|error| match config.port {
        Some(port) if error.kind() == io::ErrorKind::AddrInUse => {
            failed(format!("TCP port {port} (ALLFOLD_PORT) is taken on {}", udp.ip()))
        }
        _ => refused(format!("cannot listen on TCP address {address}"), &error),
    })
}
