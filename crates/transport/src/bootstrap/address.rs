//! Where the ranks meet, where this one listens, and which addresses it gives out.

use std::{
    collections::BTreeSet,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs},
    sync::Arc,
    thread,
    time::{Duration, Instant},
};

use super::job_store::JobStore;
use crate::{
    Config, Result, Store, config::invalid, control::peers::MAX_ADDRESSES, error::refused, warn_once,
};

/// Lists of addresses to listen on, of which the first that the host has is taken.
pub(crate) const LOOPBACK: [IpAddr; 2] = [IpAddr::V4(Ipv4Addr::LOCALHOST), IpAddr::V6(Ipv6Addr::LOCALHOST)];
pub(crate) const EVERYWHERE: [IpAddr; 2] =
    [IpAddr::V6(Ipv6Addr::UNSPECIFIED), IpAddr::V4(Ipv4Addr::UNSPECIFIED)];

/// How often a name is looked up again.
const LOOKUP_PAUSE: Duration = Duration::from_millis(100);

/// How the other ranks find rank 0.
pub(crate) enum Bootstrap {
    Addresses(Vec<SocketAddr>),
    Store(Arc<dyn Store>, Scope),
}

/// Whether a rank that meets the others through a store takes all of them to be on its host.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Scope {
    Local,
    /// Only `MASTER_ADDR` says so. Some launchers set that to `localhost` on rank 0's host alone.
    SeemsLocal,
    Wide,
}

/// What the settings mean for one rank.
pub(crate) struct Placement {
    pub bootstrap: Bootstrap,
    /// The first of these that the host has is taken.
    pub listen: Vec<IpAddr>,
    /// Rank 0's port, if the others know it beforehand.
    pub master_port: Option<u16>,
}

impl Placement {
    /// With `must_widen`, `MASTER_ADDR` does not confine the rank to loopback.
    pub fn new(config: &Config, rank: usize, started: Instant, must_widen: bool) -> Result<Self> {
        // Newcomers may come from hosts that the launcher does not know.
        let single_host = config.single_host && !(config.growth.is_some() && config.secret.is_some());
        let config = &Config { single_host, ..config.clone() };
        let interface = config.interface.as_deref().map(interface_addresses).transpose()?;
        let store: Arc<dyn Store> = match (
            &config.store,
            &config.master_addr,
            config.master_port,
            &config.job,
        ) {
            (Some(store), ..) => store.clone(),
            (_, Some(host), Some(port), _) => {
                return Self::at_address(config, rank, (host, port), interface, started);
            }
            (_, Some(_), None, _) => return Err(invalid("MASTER_ADDR is set but MASTER_PORT is not")),
            (_, None, Some(_), _) => return Err(invalid("MASTER_PORT is set but MASTER_ADDR is not")),
            (.., Some(job)) => Arc::new(JobStore::new(job, rank == 0)),
            _ => {
                return Err(invalid(
                    "MASTER_ADDR and MASTER_PORT are not set: give every rank the address of rank 0's host \
                     and a free port there, and across hosts ALLFOLD_SECRET too",
                ));
            }
        };
        let scope = match config.master_addr.as_deref() {
            _ if store.is_local() || config.single_host => Scope::Local,
            Some(host) if means_loopback(host) && !must_widen && interface.is_none() => Scope::SeemsLocal,
            _ => Scope::Wide,
        };
        let listen =
            interface.unwrap_or_else(|| if scope == Scope::Wide { EVERYWHERE } else { LOOPBACK }.to_vec());
        Ok(Self { bootstrap: Bootstrap::Store(store, scope), listen, master_port: None })
    }

    fn at_address(
        config: &Config,
        rank: usize,
        (host, port): (&str, u16),
        interface: Option<Vec<IpAddr>>,
        started: Instant,
    ) -> Result<Self> {
        if port == 0 {
            return Err(invalid("MASTER_PORT is 0: expected a port from 1 to 65535"));
        }
        // Launchers give this host's public name even to a job that never leaves it.
        let stays_here = config.single_host && interface.is_none() && config.advertise.is_none();
        let host = if stays_here && !means_loopback(host) { "localhost" } else { host };
        let mut master = resolve(config, started, "MASTER_ADDR", host)?;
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
        Ok(Self { bootstrap, listen, master_port: (rank == 0).then_some(port) })
    }
}

/// The addresses at which peers should try a socket that is bound to `bound`, likeliest first.
pub(crate) fn candidates(config: &Config, started: Instant, bound: SocketAddr) -> Result<Vec<SocketAddr>> {
    let (ips, port) = match &config.advertise {
        Some(advertised) => {
            let (host, port) = split_port(advertised)?;
            (resolve(config, started, "ALLFOLD_ADVERTISE", host)?, port.unwrap_or(bound.port()))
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
        let names: BTreeSet<_> = interfaces.iter().map(|interface| &interface.name).collect();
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
///
/// The inner error says why a name that is well formed has none, which may change.
pub(crate) fn look_up(setting: &str, host: &str) -> Result<Result<Vec<IpAddr>, String>> {
    if let Some(ip) = literal(host) {
        return Ok(Ok(vec![ip]));
    } else if means_loopback(host) {
        return Ok(Ok(LOOPBACK.to_vec()));
    } else if host.contains([':', '/', ' ']) {
        return Err(invalid(format!("{setting} is {host:?}: expected a host name or an IP address")));
    }
    Ok(match (host, 0).to_socket_addrs().map(|found| BTreeSet::from_iter(found.map(|at| at.ip()))) {
        Ok(ips) if !ips.is_empty() => Ok(ips.into_iter().collect()),
        Ok(_) => Err("it has no address".into()),
        Err(error) => Err(error.to_string()),
    })
}

/// [`look_up`] until set-up's deadline, since a scheduler may publish a name only once its host is up.
fn resolve(config: &Config, started: Instant, setting: &str, host: &str) -> Result<Vec<IpAddr>> {
    loop {
        let reason = match look_up(setting, host)? {
            Ok(ips) => return Ok(ips),
            Err(reason) => reason,
        };
        if let Some(within) = config.expired(started) {
            return Err(invalid(format!("{setting} is {host:?}: it did not resolve {within}: {reason}")));
        }
        config.check_interrupt()?;
        warn_once(&format!("{setting} is {host:?}: {reason}; trying again until the timeout"));
        thread::sleep(LOOKUP_PAUSE);
    }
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

    fn place(config: &Config, rank: usize) -> Result<Placement> {
        Placement::new(config, rank, Instant::now(), false)
    }

    /// Where `rank` would listen. It opens no socket.
    fn listens(config: &Config, rank: usize) -> String {
        place(config, rank).unwrap().listen[0].to_string()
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
            let Bootstrap::Addresses(called) = place(&config, 1).unwrap().bootstrap else {
                panic!("a store")
            };
            assert!(called.iter().all(|address| address.ip().is_loopback()));
        }
    }

    #[test]
    fn without_a_secret_only_loopback_is_accepted() {
        for master in ["198.51.100.7", "0.0.0.0", "::"] {
            let error = place(&Config { secret: None, ..at(master) }, 0).err().unwrap();
            assert!(error.to_string().contains("ALLFOLD_SECRET"), "{error}");
        }
    }

    #[test]
    fn an_advertised_address_may_have_a_port() {
        let advertise = |text: &str| {
            let config = Config { advertise: Some(text.into()), ..Config::default() };
            candidates(&config, Instant::now(), (Ipv4Addr::UNSPECIFIED, 5).into())
                .map(|addresses| addresses[0].to_string())
        };
        assert_eq!(advertise("198.51.100.7").unwrap(), "198.51.100.7:5");
        assert_eq!(advertise("198.51.100.7:6").unwrap(), "198.51.100.7:6");
        assert_eq!(advertise("2001:db8::1").unwrap(), "[2001:db8::1]:5");
        assert_eq!(advertise("[2001:db8::1]:6").unwrap(), "[2001:db8::1]:6");
        assert!(advertise("198.51.100.7:x").unwrap_err().to_string().contains("ALLFOLD_ADVERTISE"));
    }
}
