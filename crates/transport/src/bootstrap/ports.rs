//! Opens a rank's ports. UDP and TCP get the same number, so that one address serves for both.

use std::{
    io::{self, ErrorKind::AddrInUse},
    net::{IpAddr, SocketAddr},
};

use super::{address::Placement, failed};
use crate::{
    Config, Result,
    error::refused,
    sockets::{quic::Udp, system::Acceptor},
};

/// How often to look for a number that is free for both protocols.
const TRIES: usize = 16;

pub(super) struct Ports {
    pub udp: Udp,
    /// This rank's own TCP port, if a link may need it.
    pub tcp: Option<Result<Acceptor>>,
    /// Rank 0's at `MASTER_PORT`, if that is another. It serves only set-up, since a launcher's store
    /// may want it later, or have it already.
    pub master_tcp: Option<Acceptor>,
}

impl Ports {
    pub fn open(config: &Config, placement: &Placement) -> Result<Self> {
        let mut first_failure = None;
        for &ip in &placement.listen {
            let open = || Self::open_on(config, ip, placement.master_port);
            let is_taken =
                |outcome: &io::Result<Self>| outcome.as_ref().is_err_and(|error| error.kind() == AddrInUse);
            let port = placement.master_port.or(config.port);
            let retries = std::iter::repeat_with(open).take(if port.is_some() { 0 } else { TRIES });
            match ({ retries }.find(|outcome| !is_taken(outcome)).unwrap_or_else(open), port) {
                (Ok(ports), _) => return Ok(ports),
                (Err(error), Some(port)) if error.kind() == AddrInUse => {
                    let setting =
                        if placement.master_port.is_some() { "MASTER_PORT" } else { "ALLFOLD_PORT" };
                    return Err(failed(format!(
                        "UDP port {port} ({setting}) is taken on {ip}: another job or an earlier world still uses \
                         it, or two processes claim the same rank"
                    )));
                }
                (Err(error), _) => {
                    first_failure.get_or_insert((SocketAddr::new(ip, port.unwrap_or(0)), error))
                }
            };
        }
        let (address, error) = first_failure.expect("no list of addresses to listen on is empty");
        Err(refused(format!("cannot listen on UDP address {address}"), &error))
    }

    /// Fails only for UDP.
    fn open_on(config: &Config, ip: IpAddr, master_port: Option<u16>) -> io::Result<Self> {
        let listen = |port| Acceptor::tcp((ip, port).into(), config.max_payload.is_some());
        let needs_tcp = config.links().iter().any(|kind| kind.is_over_tcp());
        // TCP chooses, since far more of its ports are taken.
        let tcp = needs_tcp.then(|| listen(config.port.unwrap_or(0)));
        let chosen = tcp.as_ref().and_then(|tcp| tcp.as_ref().ok()).map(Acceptor::port);
        let udp = Udp::bind((ip, master_port.or(config.port).or(chosen).unwrap_or(0)).into())?;
        let master_tcp = master_port.filter(|_| needs_tcp).and_then(|port| listen(port).ok());
        let explain = |error: io::Error| match config.port {
            Some(port) if error.kind() == AddrInUse => {
                failed(format!("TCP port {port} (ALLFOLD_PORT) is taken on {ip}"))
            }
            _ => refused(format!("cannot listen for TCP on {ip}"), &error),
        };
        Ok(Self { udp, tcp: tcp.map(|tcp| tcp.map_err(explain)), master_tcp })
    }
}
