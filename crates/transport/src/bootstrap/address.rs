//! Where the ranks meet, where this one listens, and which addresses it gives out.

use std::{
    io,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs},
    sync::Arc,
};

use super::{failed, job_store::JobStore};
use crate::{
    Config, Result, Store, config::invalid, control::peers::MAX_ADDRESSES, error::refused, sockets::quic::Udp,
};

/// Lists of addresses to listen on, of which the first that the host has is taken.
const LOOPBACK: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];
const EVERYWHERE: [IpAddr; 2] = [IpAddr::V6(Ipv6Addr::UNSPECIFIED), IpAddr::V4(Ipv4Addr::UNSPECIFIED)];

/// How the other ranks find rank 0.
pub(super) enum Bootstrap {
    Addresses(Vec<SocketAddr>),
    Store(Arc<dyn Store>),
}

/// What the settings mean for one rank.
pub(super) struct Placement {
    pub bootstrap: Bootstrap,
    listen: Vec<IpAddr>,
    port: u16,
    /// The variable that fixed `port`.
    port_setting: &'static str,
}

impl Placement {
    pub fn new(config: &Config, rank: usize) -> Result<Self> {
        let interface = config.interface.as_deref().map(interface_addresses).transpose()?;
        let store: Arc<dyn Store> = match (
            &config.store,
            &config.master_addr,
            config.master_port,
            &config.job,
        ) {
            (Some(store), ..) => store.clone(),
            (_, Some(host), Some(port), _) => return Self::at_address(config, rank, host, port, interface),
            (_, Some(_), None, _) => return Err(invalid("MASTER_ADDR is set but MASTER_PORT is not")),
            (_, None, Some(_), _) => return Err(invalid("MASTER_PORT is set but MASTER_ADDR is not")),
            (.., Some(job)) => Arc::new(JobStore::new(job, rank == 0)),
            _ => {
                return Err(invalid(
                    "MASTER_ADDR and MASTER_PORT are not set: give every rank the address of rank 0's host \
                     and a free UDP port there, and across hosts ALLFOLD_SECRET too",
                ));
            }
        };
        let is_local = store.is_local()
            || config.single_host
            || config.master_addr.as_deref().is_some_and(means_loopback);
        let listen = interface.unwrap_or_else(|| if is_local { LOOPBACK } else { EVERYWHERE }.to_vec());
        Ok(Self::on_own_port(config, Bootstrap::Store(store), listen))
    }

    fn on_own_port(config: &Config, bootstrap: Bootstrap, listen: Vec<IpAddr>) -> Self {
        Self { bootstrap, listen, port: config.port.unwrap_or(0), port_setting: "ALLFOLD_PORT" }
    }

    fn at_address(
        config: &Config,
        rank: usize,
        host: &str,
        port: u16,
        interface: Option<Vec<IpAddr>>,
    ) -> Result<Self> {
        if port == 0 {
            return Err(invalid("MASTER_PORT is 0: expected a port from 1 to 65535"));
        }
        // Launchers give this host's public name even to a job that never leaves it.
        let stays_here = config.single_host && interface.is_none() && config.advertise.is_none();
        let host = if stays_here && !means_loopback(host) { "localhost" } else { host };
        let mut master = resolve("MASTER_ADDR", host)?;
        let is_loopback = master.iter().all(IpAddr::is_loopback);
        if !is_loopback && config.secret.is_none() {
            return Err(invalid(format!(
                "ALLFOLD_SECRET is not set, and MASTER_ADDR ({host}) is not a loopback address: give every \
                 rank the same secret of 16 characters or more"
            )));
        }
        // Many hosts resolve their own name to loopback, while other hosts know better.
        let is_local = is_loopback && (means_loopback(host) || config.secret.is_none());
        let listen = match (rank, interface) {
            _ if is_local => master.clone(),
            // An address that this host does not have is forwarded to it.
            (0, _) => literal(host).into_iter().chain(EVERYWHERE).collect(),
            (_, Some(mut own)) => {
                own.sort_by_key(|own| !master.iter().any(|ip| ip.is_ipv4() == own.is_ipv4()));
                own
            }
            (_, None) => EVERYWHERE.to_vec(),
        };
        for ip in master.iter_mut().filter(|ip| ip.is_unspecified()) {
            *ip = LOOPBACK[usize::from(ip.is_ipv6())];
        }
        let bootstrap = Bootstrap::Addresses(master.into_iter().map(|ip| (ip, port).into()).collect());
        Ok(match rank {
            0 => Self { bootstrap, listen, port, port_setting: "MASTER_PORT" },
            _ => Self::on_own_port(config, bootstrap, listen),
        })
    }

    /// Opens this rank's socket.
    pub fn bind(&self) -> Result<Udp> {
        let mut first_failure = None;
        for &ip in &self.listen {
            let address = SocketAddr::new(ip, self.port);
            match Udp::bind(address) {
                Ok(socket) => return Ok(socket),
                Err(error) if error.kind() == io::ErrorKind::AddrInUse && self.port != 0 => {
                    let Self { port, port_setting, .. } = self;
                    return Err(failed(format!(
                        "UDP port {port} ({port_setting}) is taken on {ip}: another job or an earlier world \
                         still uses it, or two processes claim the same rank"
                    )));
                }
                Err(error) => first_failure.get_or_insert((address, error)),
            };
        }
        let (address, error) = first_failure.expect("no list of addresses to listen on is empty");
        Err(refused(format!("cannot listen on UDP address {address}"), &error))
    }
}

/// The addresses at which peers should try a socket that is bound to `bound`, likeliest first.
pub(super) fn candidates(config: &Config, bound: SocketAddr) -> Result<Vec<SocketAddr>> {
    let (ips, port) = match &config.advertise {
        Some(advertised) => {
            let (host, port) = split_port(advertised)?;
            (resolve("ALLFOLD_ADVERTISE", host)?, port.unwrap_or(bound.port()))
        }
        None if bound.ip().is_unspecified() => {
            let mut interfaces = usable_interfaces()?;
            interfaces.retain(|interface| bound.is_ipv6() || interface.ip().is_ipv4());
            if !interfaces.iter().all(if_addrs::Interface::is_loopback) {
                interfaces.retain(|interface| !interface.is_loopback());
            }
            (interfaces.iter().map(if_addrs::Interface::ip).collect(), bound.port())
        }
        None => (vec![bound.ip()], bound.port()),
    };
    Ok(ips.into_iter().take(MAX_ADDRESSES).map(|ip| (ip, port).into()).collect())
}

/// Every address of this host that means the same to another, those of live interfaces first.
fn usable_interfaces() -> Result<Vec<if_addrs::Interface>> {
    let mut interfaces =
        if_addrs::get_if_addrs().map_err(|error| refused("cannot list the network interfaces", &error))?;
    interfaces.retain(|interface| !matches!(interface.ip(), IpAddr::V6(ip) if ip.is_unicast_link_local()));
    interfaces.sort_by_key(|interface| (!interface.is_oper_up(), interface.ip().is_ipv6()));
    Ok(interfaces)
}

fn interface_addresses(name: &str) -> Result<Vec<IpAddr>> {
    let interfaces = usable_interfaces()?;
    let named = interfaces.iter().filter(|interface| interface.name.eq_ignore_ascii_case(name));
    let addresses: Vec<_> = named.map(if_addrs::Interface::ip).collect();
    if addresses.is_empty() {
        let names: std::collections::BTreeSet<_> =
            interfaces.iter().map(|interface| &interface.name).collect();
        return Err(invalid(format!(
            "ALLFOLD_INTERFACE is {name:?}: the interfaces with an address are {names:?}"
        )));
    }
    Ok(addresses)
}

fn literal(host: &str) -> Option<IpAddr> {
    let bare = host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(host);
    bare.parse().ok().map(|ip: IpAddr| ip.to_canonical())
}

/// Whether `host` is loopback wherever it is read.
fn means_loopback(host: &str) -> bool {
    host.eq_ignore_ascii_case("localhost") || literal(host).is_some_and(|ip| ip.is_loopback())
}

/// The addresses of `host`, at least one, in an order that is the same for every rank.
fn resolve(setting: &str, host: &str) -> Result<Vec<IpAddr>> {
    if let Some(ip) = literal(host) {
        return Ok(vec![ip]);
    } else if means_loopback(host) {
        return Ok(LOOPBACK.to_vec());
    }
    let unknown = |reason: &dyn std::fmt::Display| invalid(format!("{setting} is {host:?}: {reason}"));
    if host.contains([':', '/', ' ']) {
        return Err(unknown(&"expected a host name or an IP address"));
    }
    let mut ips: Vec<_> =
        (host, 0).to_socket_addrs().map_err(|error| unknown(&error))?.map(|a| a.ip()).collect();
    ips.sort_unstable();
    ips.dedup();
    if ips.is_empty() { Err(unknown(&"it has no address")) } else { Ok(ips) }
}

fn split_port(advertised: &str) -> Result<(&str, Option<u16>)> {
    match advertised.rsplit_once(':').filter(|_| literal(advertised).is_none()) {
        None => Ok((advertised, None)),
        Some((host, port)) => match port.parse() {
            Ok(port @ 1..) => Ok((host, Some(port))),
            _ => Err(invalid(format!("ALLFOLD_ADVERTISE is {advertised:?}: expected host or host:port"))),
        },
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{FolderStore, MemoryStore};

    /// Where `rank` would listen. It opens no socket.
    fn listens(config: &Config, rank: usize) -> String {
        Placement::new(config, rank).unwrap().listen[0].to_string()
    }

    fn at(master: &str) -> Config {
        let secret = Some("sixteen letters!".into());
        Config { master_addr: Some(master.into()), master_port: Some(1), secret, ..Config::default() }
    }

    #[test]
    fn nothing_listens_wider_than_it_needs() {
        for (master, ranks) in [
            ("127.0.0.1", ["127.0.0.1", "127.0.0.1"]),
            ("LocalHost", ["127.0.0.1", "127.0.0.1"]),
            ("[::1]", ["::1", "::1"]),
            ("198.51.100.7", ["198.51.100.7", "::"]),
        ] {
            assert_eq!([listens(&at(master), 0), listens(&at(master), 1)], ranks);
        }
        let memory = Config { store: Some(Arc::new(MemoryStore::new())), ..Config::default() };
        assert_eq!(listens(&memory, 0), "127.0.0.1");
        let folder = Config { store: Some(Arc::new(FolderStore::new("unused"))), ..Config::default() };
        assert_eq!(listens(&folder, 0), "::");
        assert_eq!(listens(&Config { single_host: true, ..folder }, 0), "127.0.0.1");
    }

    #[test]
    fn a_job_on_one_host_stays_on_loopback_whatever_the_address() {
        for secret in [None, at("").secret] {
            let config = Config { single_host: true, secret, ..at("198.51.100.7") };
            assert_eq!([listens(&config, 0), listens(&config, 1)], ["127.0.0.1"; 2]);
            let Bootstrap::Addresses(called) = Placement::new(&config, 1).unwrap().bootstrap else {
                panic!("a store")
            };
            assert!(called.iter().all(|address| address.ip().is_loopback()));
        }
    }

    #[test]
    fn without_a_secret_only_loopback_is_accepted() {
        for master in ["198.51.100.7", "0.0.0.0", "::"] {
            let error = Placement::new(&Config { secret: None, ..at(master) }, 0).err().unwrap();
            assert!(error.to_string().contains("ALLFOLD_SECRET"), "{error}");
        }
    }

    #[test]
    fn an_advertised_address_may_have_a_port() {
        let advertise = |text: &str| {
            let config = Config { advertise: Some(text.into()), ..Config::default() };
            candidates(&config, (Ipv4Addr::UNSPECIFIED, 5).into()).map(|addresses| addresses[0].to_string())
        };
        assert_eq!(advertise("198.51.100.7").unwrap(), "198.51.100.7:5");
        assert_eq!(advertise("198.51.100.7:6").unwrap(), "198.51.100.7:6");
        assert_eq!(advertise("2001:db8::1").unwrap(), "[2001:db8::1]:5");
        assert_eq!(advertise("[2001:db8::1]:6").unwrap(), "[2001:db8::1]:6");
        assert!(advertise("198.51.100.7:x").unwrap_err().to_string().contains("ALLFOLD_ADVERTISE"));
    }
}
