//! A job's bootstrap address and secret.

use std::{
    env,
    io::{self, ErrorKind},
    net::{Ipv4Addr, TcpListener, UdpSocket},
    ops::Range,
};

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::{Master, Node};

const ADDRESS: Ipv4Addr = Ipv4Addr::LOCALHOST;
const SECRET: &str = "ALLFOLD_SECRET";
const PORT: &str = "ALLFOLD_PORT";

/// Below the ports that systems hand to sockets that ask for any, so that no such socket takes the
/// job's port before rank 0 binds it.
const PORTS: Range<u16> = 16384..32768;

/// What ranks need to find each other.
pub struct Bootstrap {
    master: Master,
    /// `None` if the user has set one, or if other machines would not know it.
    secret: Option<String>,
    /// The port of this machine's first rank, if the user has fixed that for a firewall.
    first_port: Option<u16>,
    /// A port that the launcher picks has to stay free for rank 0. So jobs use even ports, and claim
    /// one by holding the odd port above it.
    _claim: Option<UdpSocket>,
}

impl Bootstrap {
    pub fn new(node: &Node, ranks: usize) -> Result<Self> {
        let (master, _claim) = match &node.master {
            Some(master) => (master.clone(), None),
            None => {
                free_port().map(|(port, claim)| (Master { host: ADDRESS.to_string(), port }, Some(claim)))?
            }
        };
        let has_secret = env::var_os(SECRET).is_some_and(|secret| !secret.is_empty());
        ensure!(
            has_secret || node.count == 1 || master.is_loopback(),
            "{SECRET} is not set: give every machine the same, such as the output of `openssl rand -hex 32`"
        );
        let secret = if has_secret || node.count > 1 {
            None
        } else {
            Some(format!("{:016x}{:016x}", random()?, random()?))
        };
        // The ranks report any other value.
        let first_port = env::var(PORT).ok().and_then(|text| text.trim().parse::<u16>().ok());
        let first_port = first_port.filter(|&port| port != 0 && node.master.is_some());
        if let Some(port) = first_port {
            ensure!(usize::from(port) + ranks <= 1 << 16, "{PORT} is {port}, which leaves no {ranks} ports");
        }
        Ok(Self { master, secret, first_port, _claim })
    }

    /// The variables that give a rank the address, the secret and its port.
    pub fn variables(&self, local_rank: usize) -> impl Iterator<Item = (&'static str, String)> {
        let place =
            [("MASTER_ADDR", self.master.host.clone()), ("MASTER_PORT", self.master.port.to_string())];
        let port = self.first_port.map(|first| (PORT, (usize::from(first) + local_rank).to_string()));
        place.into_iter().chain(self.secret.clone().map(|secret| (SECRET, secret))).chain(port)
    }
}

fn free_port() -> Result<(u16, UdpSocket)> {
    let ports = PORTS.step_by(2);
    let start = random()? as usize % ports.len();
    for port in ports.clone().cycle().skip(start).take(ports.len()) {
        match claim(port) {
            Ok(claim) => return Ok((port, claim)),
            Err(error) if error.kind() == ErrorKind::AddrInUse => {}
            Err(error) => return Err(error).context(format!("cannot use port {port} of {ADDRESS}")),
        }
    }
    bail!("no port of {ADDRESS} from {} to {} is free", PORTS.start, PORTS.end - 1)
}

fn claim(port: u16) -> io::Result<UdpSocket> {
    let claim = UdpSocket::bind((ADDRESS, port + 1))?;
    UdpSocket::bind((ADDRESS, port))?;
    // PyTorch's store listens on the same number.
    TcpListener::bind((ADDRESS, port))?;
    Ok(claim)
}

fn random() -> Result<u64> {
    getrandom::u64().map_err(|error| anyhow!("the system gives no random numbers: {error}"))
}
