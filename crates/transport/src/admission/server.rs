//! Serving the bootstrap address, and finding who does. One process of each host binds its port; in a
//! store, the last to post its own address serves.

use std::{
    io::{self, ErrorKind::AddrInUse},
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Instant,
};

use crate::{
    Config, Result, Store,
    bootstrap::{
        NO_SECRET,
        address::{self, Bootstrap, Placement},
        failed,
        message::Posting,
        random_secret,
    },
    config::invalid,
    control::peers::Contact,
    error::refused,
    sockets::{Endpoint, ProtocolId, decode, encode, quic::Udp, system::Acceptor},
};

/// What the server answers as at an address. Rank 0 of a job that cannot grow answers as 0.
const ADDRESS_ID: ProtocolId = ProtocolId(1);

const STORE_KEY: &str = "allfold-admission";

/// This process's sockets at the bootstrap address, which are apart from those of its rank.
pub(super) struct Server {
    pub endpoint: Arc<Endpoint>,
    /// Where to dial whoever serves, once that is known.
    pub target: Option<Contact>,
    /// With a store and no given secret, it is the last that was posted.
    pub secret: String,
    /// Such a secret may be replaced by a later one at any moment.
    pub is_secret_posted: bool,
    place: Place,
    listen: Vec<IpAddr>,
    /// Whether TCP is wanted, and not yet served.
    lacks_tcp: bool,
}

enum Place {
    Port { port: u16, is_bound: bool },
    Store { store: Arc<dyn Store>, own: Contact, is_secret_given: bool },
}

impl Server {
    /// The process's rank answers as `id`, and listens on one of `rank_listen`.
    pub fn new(
        config: &Config,
        placement: Placement,
        rank_listen: Vec<IpAddr>,
        id: ProtocolId,
    ) -> Result<Self> {
        let mut listen = placement.listen;
        if config.interface.is_some() {
            listen.retain(|ip| !ip.is_unspecified());
            listen.extend(rank_listen);
        }
        if config.port.is_some() && config.port == placement.master_port {
            return Err(invalid("in a job that can grow, ALLFOLD_PORT must differ from MASTER_PORT"));
        }
        let cannot_listen = |error| refused("cannot listen for newcomers", &error);
        let needs_tcp = config.links().iter().any(|kind| kind.is_over_tcp());
        // In a store, one number has to serve both protocols, and more of TCP's are taken.
        let (udp, tcp) = on_first(&listen, |ip| {
            let tcp =
                (needs_tcp && placement.master_port.is_none()).then(|| Acceptor::tcp((ip, 0).into(), false));
            let tcp = tcp.and_then(io::Result::ok);
            let port = tcp.as_ref().map_or(0, Acceptor::port);
            Ok((Udp::bind((ip, port).into()).or_else(|_| Udp::bind((ip, 0).into()))?, tcp))
        })
        .map_err(cannot_listen)?;
        let (place, target, secret) = match placement.bootstrap {
            Bootstrap::Addresses(addresses) => {
                let place = Place::Port { port: addresses[0].port(), is_bound: false };
                (place, Some(Contact { id: ADDRESS_ID, addresses }), NO_SECRET.to_owned())
            }
            Bootstrap::Store(store, _) => {
                let mut addresses = address::candidates(config, Instant::now(), udp.address())?;
                addresses.iter_mut().for_each(|address| address.set_port(udp.address().port()));
                let (own, is_secret_given) = (Contact { id, addresses }, config.secret.is_some());
                (Place::Store { store, own, is_secret_given }, None, random_secret()?)
            }
        };
        let (endpoint, secret) =
            (Endpoint::start(udp, None).map_err(cannot_listen)?, config.secret.clone().unwrap_or(secret));
        let server =
            Self { endpoint, target, secret, is_secret_posted: false, place, listen, lacks_tcp: needs_tcp };
        tcp.map(|tcp| server.endpoint.tcp.listen(tcp)).transpose().map_err(cannot_listen)?;
        server.set_identity().map(|()| server)
    }

    pub fn has_port(&self) -> bool {
        matches!(self.place, Place::Port { is_bound: true, .. })
    }

    pub fn is_in_store(&self) -> bool {
        matches!(self.place, Place::Store { .. })
    }

    /// Binds the port on this host if it is free, or if this `takes_over` from a process that is lost.
    /// Tells whether the endpoint is a new one.
    pub fn bind(&mut self, takes_over: bool) -> Result<bool> {
        let Place::Port { port, is_bound } = &mut self.place else { return Ok(false) };
        let (port, was_bound) = (*port, *is_bound);
        if !was_bound {
            let bind = |ip| Udp::bind_replaceable((ip, port).into(), takes_over);
            let Ok(endpoint) = on_first(&self.listen, bind).and_then(|udp| Endpoint::start(udp, None)) else {
                return Ok(false);
            };
            *is_bound = true;
            std::mem::replace(&mut self.endpoint, endpoint).stop();
            self.set_identity()?;
        }
        // A launcher's store may have this port, or a process that is still exiting.
        let address = SocketAddr::new(self.endpoint.quic.address().ip(), port);
        self.lacks_tcp = self.lacks_tcp
            && Acceptor::tcp(address, false).and_then(|tcp| self.endpoint.tcp.listen(tcp)).is_err();
        Ok(!was_bound)
    }

    /// Leaves this process's address in the store.
    pub fn post(&self) -> Result<()> {
        let Place::Store { store, own, is_secret_given } = &self.place else { return Ok(()) };
        let posting =
            Posting { contact: own.clone(), secret: (!is_secret_given).then(|| self.secret.clone()) };
        store
            .set(STORE_KEY, &encode(&posting))
            .map_err(|error| failed(format!("cannot write to the store: {error}")))
    }

    /// What the store holds.
    pub fn posting(&self) -> Result<Option<Posting>> {
        let Place::Store { store, .. } = &self.place else { return Ok(None) };
        let entry =
            store.get(STORE_KEY).map_err(|error| failed(format!("cannot read the store: {error}")))?;
        Ok(entry.and_then(|entry| decode(&entry)))
    }

    /// Makes whoever has posted last the target, and tells whether that is a change.
    pub fn follow_posting(&mut self) -> Result<bool> {
        let posting = self.posting()?.filter(|posting| Some(&posting.contact) != self.target.as_ref());
        let Some(Posting { contact, secret }) = posting else { return Ok(false) };
        let secret = secret.filter(|_| matches!(self.place, Place::Store { is_secret_given: false, .. }));
        self.is_secret_posted = secret.is_some();
        if let Some(secret) = secret {
            self.secret = secret;
            self.set_identity()?;
        }
        self.target = Some(contact);
        Ok(true)
    }

    fn set_identity(&self) -> Result<()> {
        let id = if let Place::Store { own, .. } = &self.place { own.id } else { ADDRESS_ID };
        self.endpoint
            .set_identity(&self.secret, id)
            .map_err(|error| failed(format!("cannot set up TLS: {error}")))
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.endpoint.stop();
    }
}

/// Binds the first of `ips` that this host has.
fn on_first<T>(ips: &[IpAddr], bind: impl Fn(IpAddr) -> io::Result<T>) -> io::Result<T> {
    let is_settled =
        |outcome: &io::Result<T>| !outcome.as_ref().is_err_and(|error| error.kind() != AddrInUse);
    ips.iter().map(|&ip| bind(ip)).find(is_settled).unwrap_or_else(|| bind(ips[0]))
}
