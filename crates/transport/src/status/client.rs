//! The asking end: it dials ranks until one answers, and then reads that one's answer.

use std::{
    collections::VecDeque,
    net::{IpAddr, Ipv4Addr, SocketAddr},
    sync::Arc,
    time::{Duration, Instant},
};

use super::{Answer, LocalJob, Query, local::Name, proof};
use crate::{
    Config, Result, WIRE_VERSION,
    bootstrap::{NO_SECRET, address, failed, random_id},
    config::invalid,
    error::refused,
    links::shm,
    sockets::{Connection, End, Endpoint, Protocol, ProtocolId, Seconds, quic::Udp, system::SystemSocket},
};

/// The head start that a rank has over the next. A stopped one accepts, but never answers.
const STAGGER: Duration = Duration::from_millis(100);

/// A connection to a running job, on which it answers one query.
pub struct Client {
    /// Before `endpoint`, so that they hang up while its socket is open.
    connections: Vec<Connection>,
    endpoint: Running,
    /// Those that are yet to be dialed.
    targets: VecDeque<Target>,
    secret: Option<String>,
    /// The connections whose handshakes have not ended.
    dialing: Vec<Connection>,
    first_part: Option<Vec<u8>>,
    started: Instant,
}

struct Running(Arc<Endpoint>);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.stop();
    }
}

enum Target {
    Local(Name),
    Remote(SocketAddr),
}

impl Client {
    /// Asks `job` on this host, and waits at most `timeout` for the start of its answer.
    pub fn local(job: &LocalJob, secret: Option<String>, timeout: Duration) -> Result<Self> {
        let targets = job.names.iter().copied().map(Target::Local).collect();
        Self::new(Ipv4Addr::LOCALHOST.into(), targets, secret)?.ask(timeout)?.ok_or_else(|| {
            failed(format!("no rank on this host answered within {}: all may be stopped", Seconds(timeout)))
        })
    }

    /// Asks the rank at the `master_addr` and `master_port` of `config`.
    pub fn remote(config: &Config, timeout: Duration) -> Result<Self> {
        let (host, port) = match (&config.master_addr, config.master_port) {
            (Some(host), Some(port)) => (host, port),
            (Some(_), None) => return Err(invalid("MASTER_ADDR is set but MASTER_PORT is not")),
            (None, _) => return Err(invalid("MASTER_PORT is set but MASTER_ADDR is not")),
        };
        let ips = address::look_up("MASTER_ADDR", host)?;
        let ips = ips.map_err(|reason| invalid(format!("MASTER_ADDR is {host:?}: {reason}")))?;
        let is_loopback = ips.iter().all(IpAddr::is_loopback);
        if !is_loopback && config.secret.is_none() {
            return Err(invalid("ALLFOLD_SECRET is not set: give it the job's secret"));
        }
        let targets = || ips.iter().map(|&ip| Target::Remote((ip, port).into())).collect();
        let open = |ip| Self::new(ip, targets(), config.secret.clone());
        let client = match is_loopback {
            true => open(address::LOOPBACK[usize::from(ips[0].is_ipv6())]),
            false => open(address::EVERYWHERE[0]).or_else(|_| open(address::EVERYWHERE[1])),
        }?;
        let secret = config.secret.as_deref().unwrap_or(NO_SECRET);
        let identity = client.endpoint.0.set_identity(secret, random_id()?);
        identity.map_err(|error| failed(format!("cannot set up TLS: {error}")))?;
        client.ask(timeout)?.ok_or_else(|| {
            failed(format!(
                "no job answered at {host}, UDP port {port}, within {}. If it runs, rank 0 may be stopped or \
                 still setting up, UDP may be closed, or its ranks met through a store, as PyTorch's do. On a \
                 host of the job, `allfold status` with no MASTER_ADDR and MASTER_PORT needs none of that",
                Seconds(timeout)
            ))
        })
    }

    /// The next part of the answer, unless none comes by `deadline` or the rank has hung up.
    pub fn next(&mut self, deadline: Instant) -> Result<Option<Vec<u8>>> {
        let (mut outcome, bell) = (Ok(self.first_part.take()), self.endpoint.0.reactor.has_run.clone());
        while matches!(outcome, Ok(None))
            && !(self.connections.is_empty() && self.dialing.is_empty())
            && let Some(left) = deadline.checked_duration_since(Instant::now())
        {
            bell.sleep_unless(left.min(STAGGER), || {
                outcome = self.read();
                !matches!(outcome, Ok(None))
            });
        }
        outcome
    }

    /// The time since just before the query was sent.
    pub fn elapsed(&self) -> Duration {
        self.started.elapsed()
    }

    fn new(ip: IpAddr, targets: VecDeque<Target>, secret: Option<String>) -> Result<Self> {
        let endpoint = Udp::bind((ip, 0).into()).and_then(|udp| Endpoint::start(udp, None));
        let endpoint = Running(endpoint.map_err(|error| refused("cannot open a socket", &error))?);
        Ok(Self {
            connections: Vec::new(),
            endpoint,
            targets,
            secret,
            dialing: Vec::new(),
            first_part: None,
            started: Instant::now(),
        })
    }

    /// `None` if nobody has answered in time.
    fn ask(mut self, timeout: Duration) -> Result<Option<Self>> {
        self.started = Instant::now();
        while self.first_part.is_none()
            && let Some(left) = timeout.checked_sub(self.elapsed())
        {
            let target = self.targets.pop_front();
            let wait = if target.is_some() { STAGGER.min(left) } else { left };
            self.dialing.extend(target.as_ref().and_then(|target| self.dial(target)));
            self.first_part = self.next(Instant::now() + wait)?;
            if target.is_none() {
                break;
            }
        }
        Ok(self.first_part.is_some().then_some(self))
    }

    fn dial(&self, target: &Target) -> Option<Connection> {
        let Running(endpoint) = &self.endpoint;
        match *target {
            Target::Remote(address) => {
                endpoint.dial(Protocol::Quic, address, ProtocolId::STATUS, false).ok()?
            }
            Target::Local(name) => {
                let socket = SystemSocket::new(shm::connect(name).ok()??, &endpoint.reactor).ok()?;
                Some(Connection::over_unix(socket, &endpoint.reactor))
            }
        }
    }

    /// A part, if one has come. The first connection that gives one is then the only one.
    fn read(&mut self) -> Result<Option<Vec<u8>>> {
        for connection in std::mem::take(&mut self.dialing) {
            match connection.handshake() {
                Ok(false) => self.dialing.push(connection),
                Ok(true) => {
                    let secret = self.secret.as_deref().filter(|_| connection.protocol() == Protocol::Unix);
                    connection.send(&Query { wire: WIRE_VERSION, proof: secret.map(proof) });
                    self.connections.push(connection);
                }
                Err(End::WrongSecret) => return Err(failed("wrong secret: ALLFOLD_SECRET is not the job's")),
                Err(_) => {}
            }
        }
        for mut connection in std::mem::take(&mut self.connections) {
            match connection.receive() {
                Ok(None) => self.connections.push(connection),
                Ok(Some(Answer::Refusal(reason))) => return Err(failed(reason)),
                Ok(Some(Answer::Part(part))) => {
                    (self.connections, self.dialing) = (vec![connection], Vec::new());
                    return Ok(Some(part));
                }
                Err(_) => {}
            }
        }
        Ok(None)
    }
}
